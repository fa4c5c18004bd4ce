"""What it takes to declare an op."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from meshfold.folds import Dims
from meshfold.mesh.layout import Layout
from meshfold.mesh.rule import Rule
from meshfold.mesh.site import Site

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]
Dim = int | Sequence[int] | None


@dataclass(frozen=True)
class Operand:
    """A tensor argument, as far as planning may know it."""

    position: int  # among the tensors of the call
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dims(self, dim: Dim) -> Dims:
        """`dim` as ascending dims. None and an empty list mean all."""
        listed = dim if isinstance(dim, Sequence) else () if dim is None else [dim]
        return tuple(sorted(operator.index(d) % self.ndim for d in listed or range(self.ndim))) if self.ndim else ()

    def dim(self, dim: int) -> int:
        return operator.index(dim) % max(self.ndim, 1)


@dataclass
class Saved:
    """What `backward` may read, by position. The rest was not kept."""

    inputs: dict[int, Tensor]
    outputs: dict[int, Tensor]
    needs_gradient: Sequence[bool]


class Op(ABC):
    """One call's rule, forward and backward. The last two see only this rank's tensors.

    They run when a dim that the op works along is split; otherwise PyTorch's own op runs on the shards.
    Outputs are cast and reshaped to what PyTorch would give, so they may stay wide and keep their dims.
    The rule may list more outputs than the user gets: those are for `backward`, which is written in
    differentiable ops and so serves higher orders too.
    """

    operands: tuple[Operand, ...]
    reads_inputs: tuple[int, ...] = ()
    reads_outputs: tuple[int, ...] = ()
    always_forward = False  # run `forward` whenever anything is split, because it beats PyTorch's op
    native_when_empty = True  # False if PyTorch's op objects to an empty shard

    @abstractmethod
    def rule(self, dtype: torch.dtype) -> Rule:
        """`dtype` is that of the first output."""

    def validate(self, site: Site, inputs: Sequence[tuple[Tensor, Layout]]) -> None:  # noqa: B027
        """Note bad values with `site`. The inputs are as the user laid them out."""

    @abstractmethod
    def forward(self, site: Site, *inputs: Tensor) -> Tensors: ...

    @abstractmethod
    def backward(self, site: Site, saved: Saved, *gradients: Any) -> Gradients:
        """The gradient of an unused output is None. Where ranks hold an input alike, each returns its own share."""


@dataclass(frozen=True)
class Declaration:
    """`parse` takes the call's arguments with an `Operand` for each tensor, and gives None to leave it to DTensor."""

    name: str
    parse: Callable[..., Op | None]
    rehearse: Callable[..., Any] | None


REGISTRY: dict[str, Declaration] = {}

Parser = TypeVar("Parser", bound=Callable[..., Op | None])


def owns(*names: str, rehearse: Callable[..., Any] | None = None) -> Callable[[Parser], Parser]:
    """Take over every spelling of these PyTorch functions.

    A call is first tried on miniature tensors. Give `rehearse(function, *args, **kwargs)` if an
    argument that is not a tensor must shrink with them.
    """

    def register(parse: Parser) -> Parser:
        REGISTRY.update({name: Declaration(name, parse, rehearse) for name in names})
        return parse

    return register

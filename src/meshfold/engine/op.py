"""What it takes to declare an op."""

import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from meshfold.folds import Dims
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule

Tensors = Sequence[Tensor]
Gradients = Sequence[Tensor | None]
Native = Callable[[Tensors], Tensor | Tensors | None]
Dim = int | Sequence[int] | None


@dataclass(frozen=True)
class Operand:
    """A tensor argument, as far as planning may know it."""

    position: int  # among the tensors of the call
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool
    sharded: frozenset[int] = frozenset()  # its dims that some mesh dim divides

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

    Without a `backward`, autograd follows `forward`, which must then communicate through `context.group()`
    and record the same steps on every rank. With one, the rule may list more outputs than the user gets,
    for `backward` to read. It is written in differentiable ops, and so serves higher orders too.
    """

    operands: tuple[Operand, ...]
    reads_inputs: tuple[int, ...] = ()
    reads_outputs: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()  # operands that the op changes in place
    copied_gradients: tuple[int, ...] = ()  # operands whose gradient is another's very tensor
    always_forward = False  # run `forward` whenever anything is split, because it beats PyTorch's op
    even_if_unsplit = False  # and also when nothing is
    native_when_empty = True  # False if PyTorch's op objects to an empty shard
    keeps_channels_last = False
    moves_most: str | None = None  # `prepare` may say here why one rank gets most of the first operand
    looks_at_values = False  # True if this call, unlike others of the op, cannot be traced by torch.compile
    may_fail = False  # True if the data can make it raise, after its last collective

    @abstractmethod
    def rule(self, dtype: torch.dtype) -> Rule:
        """`dtype` is that of the first output."""

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:  # noqa: B027
        """Note bad values with `context`. The inputs are as the user laid them out."""

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        """`call` is the user's call, as a function of the operands."""
        result = call(inputs)
        return [result] if isinstance(result, Tensor) else result or []

    def prepare(self, context: RankContext) -> None:  # noqa: B027
        """Work out, once for all calls, what the plan alone decides. Not called if the op runs natively."""

    def around(self, context: RankContext, call: Native, inputs: Tensors) -> Tensors:
        """Override this instead of `forward` to use the user's call as one of the steps."""
        return self.forward(context, *inputs)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        raise NotImplementedError("an op with folded or indexed dims needs a forward")

    def backward(self, context: RankContext, saved: Saved, *gradients: Any) -> Gradients:
        """The gradient of an unused output is None. Where ranks hold an input alike, each returns its own share."""
        raise NotImplementedError

    @property
    def has_backward(self) -> bool:
        return type(self).backward is not Op.backward


def linear_in_first(rule: Rule, operands: Sequence[Operand], dtype: torch.dtype) -> Rule:
    """Let a pending sum pass, unless the op casts it: a cast of each rank's share is not that of their sum."""
    return replace(rule, linear=frozenset({0} if dtype == operands[0].dtype else ()))


Shrink = Callable[[Any, Mapping[int, int]], Any]
Shapes = Callable[[Sequence[Sequence[int]]], Sequence[Sequence[int]]]


@dataclass(frozen=True)
class Declaration:
    """`parse` takes the call's arguments with an `Operand` for each tensor, and gives None to leave it to DTensor."""

    name: str
    parse: Callable[..., Op | None]
    family: str
    along: str | None = None
    shrink: Mapping[str, Shrink] = field(default_factory=dict)
    shapes: Shapes | None = None
    well_posed: bool = False
    eager: bool = False
    rehearsal: Callable[..., Any] | None = None
    aliases: bool = True  # whether keywords have other names too, as PyTorch's own have

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.parse).parameters


REGISTRY: dict[str, Declaration] = {}

Parser = TypeVar("Parser", bound=Callable[..., Op | None])


def owns(
    *names: str,
    along: str | None,
    also: Sequence[str] = (),
    shrink: Mapping[str, Shrink] | None = None,
    shapes: Shapes | None = None,
    well_posed: bool = False,
    eager: bool = False,
    rehearsal: Callable[..., Any] | None = None,
) -> Callable[[Parser], Parser]:
    """Take over every spelling of these PyTorch functions.

    along: for the docs, what is sent along a sharded dim. The docs leave out `also`, and ops without it.
    shrink: a call is first tried on miniature tensors. For each argument that must shrink with them, a
        function of its value and of the map from real sizes to small ones.
    shapes: from the shapes of the call's tensors to those to try, where miniatures would not fit the arguments.
    rehearsal: what to try instead of the function, where shrinking arguments is not enough.
    well_posed: make the miniatures identity matrices rather than zeros.
    eager: the op looks at values, so torch.compile cannot trace it.
    """

    def register(parse: Parser) -> Parser:
        family = (parse.func if isinstance(parse, partial) else parse).__module__
        for name in (*names, *also):
            listed = along if name in names else None
            REGISTRY[name] = Declaration(
                name, parse, family, listed, shrink or {}, shapes, well_posed, eager, rehearsal
            )
        return parse

    return register

"""An op as the engine runs it: a rule, a forward and a backward, on one rank's tensors."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold.folds import Dims
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import detour
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Gather, Plan, decide
from meshfold.mesh.plan.rule import BoundRule, Rule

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
    layout: Layout | None = None
    on_accelerator: bool = False
    repeated: frozenset[int] = frozenset()  # its dims of over one element that `expand` has made, if it is a DTensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dims(self, dim: Dim) -> Dims:
        """`dim` as ascending dims. None and an empty list mean all."""
        listed = dim if isinstance(dim, Sequence) else () if dim is None else [dim]
        return tuple(sorted(operator.index(d) % self.ndim for d in listed or range(self.ndim))) if self.ndim else ()

    def dim(self, dim: int) -> int:
        return operator.index(dim) % max(self.ndim, 1)


class Runs(Enum):
    """When `forward` runs, rather than PyTorch's own op on the shards. Each case includes those before it."""

    WHEN_NEEDED = auto()  # a dim that the op works along is split
    ON_EMPTY_SHARD = auto()  # PyTorch's op objects to one
    WHEN_SPLIT = auto()  # any dim is, because `forward` beats PyTorch's op
    ALWAYS = auto()


class Saves(NamedTuple):
    """The positions of the tensors that a backward reads, be it the op's own or PyTorch's."""

    inputs: Sequence[int] = ()
    outputs: Sequence[int] = ()


@dataclass
class Saved:
    """What `backward` may read, by position. The rest was not kept."""

    inputs: dict[int, Tensor]
    outputs: dict[int, Tensor]
    needs_gradient: Sequence[bool]


class Choice(NamedTuple):
    plan: Plan
    returned: Sequence[Layout]  # in which the user gets the outputs
    gathers: tuple[Gather, ...]  # to report


class Op(ABC):
    """One call's rule, forward and backward. The last two see only this rank's tensors.

    Outputs are cast and reshaped to what PyTorch would give, so they may stay wide and keep their dims.

    Without a `backward`, autograd follows `forward`, which must then communicate through `context.group()`
    and record the same steps on every rank. With one, the rule may list more outputs than the user gets,
    for `backward` to read. It is written in differentiable ops, and so serves higher orders too.

    If the outputs have a list whose length depends on values, `forward` sets `context.found_length`, and returns this
    rank's even shard of the list. No plan depends on that length.
    """

    operands: tuple[Operand, ...]
    runs = Runs.WHEN_NEEDED
    saves = Saves()
    guards: Saves | None = None  # what PyTorch's own op saves, if the dry run cannot show that
    writes: tuple[int, ...] = ()  # operands that the op changes in place
    copied_gradients: tuple[int, ...] = ()  # operands whose gradient is another's very tensor
    uniform_gradient: Dims = ()  # dims along which the first operand's gradient is constant, and so is not stored
    keeps_channels_last = False
    keeps_memory_order = False  # whichever its first operand has
    traceable = True  # by torch.compile; not if its traffic depends on values
    may_fail = False  # True if the data can make it raise, after its last collective
    reads_given = False  # Its forward may look at the operands as they were before they were moved.
    work: detour.Work | None = None  # if the planner should weigh its launches on an accelerator against resharding

    @abstractmethod
    def rule(self, dtype: torch.dtype) -> Rule:
        """`dtype` is that of the first output."""

    def plan(
        self, rule: BoundRule, sources: Sequence[Layout], comm: Communicator, dtypes: Sequence[torch.dtype]
    ) -> Choice:
        """What each mesh dim splits. Only an op whose cost its rule cannot tell has to choose for itself."""
        direct, gathers = decide(rule, sources, comm.prices)
        plan = detour.cheaper_detour(direct, self.work, dtypes) if self.work else direct
        return Choice(plan, [direct.output(n, dtype) for n, dtype in enumerate(dtypes)], gathers)

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:  # noqa: B027
        """Note bad values with `context`. The inputs are as the user laid them out."""

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        """`call` is the user's call, as a function of the operands."""
        result = call(inputs)
        return [result] if isinstance(result, Tensor) else result or []

    def prepare(self, context: RankContext) -> str | None:
        """Work out, once for all calls of `forward`, what the plan alone decides.

        If one rank will get most of the first operand, return why.
        """
        return None

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        raise NotImplementedError("an op with folded or indexed dims needs a forward")

    def backward(self, context: RankContext, saved: Saved, *gradients: Any) -> Gradients:
        """The gradient of an unused output is None. Where ranks hold an input alike, each returns its own share."""
        raise NotImplementedError

    @property
    def has_backward(self) -> bool:
        return type(self).backward is not Op.backward


def linear_in_first(rule: Rule, operands: Sequence[Operand], dtype: torch.dtype) -> Rule:
    """Let a `Partial` sum pass, unless the op casts it: a cast of each rank's share is not that of their sum."""
    return replace(rule, linear=frozenset({0} if dtype == operands[0].dtype else ()))

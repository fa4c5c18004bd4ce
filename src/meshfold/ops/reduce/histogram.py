"""histc and bincount."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import Extreme, Sum, may_defer_sum, state_dtype
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term
from meshfold.ops.reduce.base import local_state


@op(
    "histc",
    sends="the counts; if min equals max, first the range",
    sample="torch.OP(x, 4)",
)
class Histogram(Op):
    traceable = False

    def __init__(self, input: Operand, bins: int = 100, min: float = 0, max: float = 0) -> None:
        self.operands, self.input, self.bins, self.range = (input,), input, bins, (min, max)

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim, defers = self.input.ndim, may_defer_sum(dtype) and self.range[0] != self.range[1]
        sizes, folded = {"bin": self.bins}, dim_names(range(ndim))
        return Rule([term(ndim)], [["bin"]], folded, sizes=sizes, state_bytes=8 * self.bins, defers_sum=defers)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, (low, high) = inputs[0], self.range
        if low == high and 0 not in self.input.shape:
            folds = [Extreme(x.dtype, largest) for largest in (False, True)]
            states = context.merge_all([(fold, local_state(x.detach(), fold, tuple(range(x.ndim)))) for fold in folds])
            low, high = (extreme.item() for (extreme,) in states)
        if low == high:
            low, high = low - 1, high + 1
        return context.group().sum(torch.histc(x, self.bins, low, high).to(state_dtype(x.dtype)))


@op("bincount of known length", dry_run=shrinking(minlength=lambda n, _: min(n, 1)))
class Bincount(Op):
    """For a `minlength` that is the result's length."""

    traceable = False

    def __init__(self, input: Operand, weights: Operand | None, minlength: int) -> None:
        self.operands, self.length = (input, weights) if weights else (input,), minlength

    def rule(self, dtype: torch.dtype) -> Rule:
        inputs = [["n"]] * len(self.operands)
        return Rule(inputs, [["bin"]], frozenset("n"), sizes={"bin": self.length}, state_bytes=8 * self.length)

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        x, layout = inputs[0]
        context.note_faults(x, x < 0, layout, lambda bad: RuntimeError(f"bincount needs no negative input, got {bad}"))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        fold = Sum(context.dtypes[0])
        weights = inputs[1].detach().double() if inputs[1:] else None
        counts = torch.bincount(inputs[0].clamp(min=0), weights, self.length)
        return context.merge(fold, (counts.to(state_dtype(fold.dtype)),))


@op("bincount", sends="the largest value, and then the counts", sample="torch.OP(counted, row.detach())")
@Recipe
def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if (length := int(minlength)) >= 0 and input.numel() and not (input.is_floating_point() or input.is_complex()):
        length = max(length, int(input.max()) + 1)
    return calls.by_name("bincount of known length", torch.bincount, input, weights, length)

"""histc and bincount."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.op import Declaration, Op, Operand, Tensors, owns
from meshfold.folds import Extreme, Sum, state_dtype
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term
from meshfold.ops.reduce.base import local_state


@owns("histc", along="the counts; first the range, if min equals max", eager=True)
class Histogram(Op):
    def __init__(self, input: Operand, bins: int = 100, min: float = 0, max: float = 0) -> None:
        self.operands, self.input, self.bins, self.range = (input,), input, bins, (min, max)

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim = self.input.ndim
        return Rule(f"{term(ndim)} -> bin", dim_names(range(ndim)), sizes={"bin": self.bins}, state_bytes=8 * self.bins)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, (low, high) = inputs[0], self.range
        if low == high and 0 not in self.input.shape:
            folds = [Extreme(x.dtype, largest) for largest in (False, True)]
            states = context.merge_all([(fold, local_state(x.detach(), fold, tuple(range(x.ndim)))) for fold in folds])
            low, high = (extreme.item() for (extreme,) in states)
        if low == high:
            low, high = low - 1, high + 1
        return context.group().sum(torch.histc(x, self.bins, low, high).to(state_dtype(x.dtype)))


BINCOUNT_ALONG = "the largest value, and then the counts"


class Bincount(Op):
    """For a `minlength` that is the result's length."""

    def __init__(self, input: Operand, weights: Operand | None, minlength: int) -> None:
        self.operands, self.length = (input, weights) if weights else (input,), minlength

    def rule(self, dtype: torch.dtype) -> Rule:
        pattern = f"{', '.join('n' * len(self.operands))} -> bin"
        return Rule(pattern, frozenset("n"), sizes={"bin": self.length}, state_bytes=8 * self.length)

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        x, layout = inputs[0]
        context.note_faults(x, x < 0, layout, lambda bad: RuntimeError(f"bincount needs no negative input, got {bad}"))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        fold = Sum(context.dtypes[0])
        weights = inputs[1].detach().double() if inputs[1:] else None
        counts = torch.bincount(inputs[0].clamp(min=0), weights, self.length)
        return context.merge(fold, (counts.to(state_dtype(fold.dtype)),))


_BINCOUNT = Declaration("bincount", Bincount, __name__, shrink={"minlength": lambda n, _: min(n, 1)}, eager=True)


def _bincount(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "weights", "minlength"), args, strict=False)) | arguments.canonical(kwargs)
    x, length = given["input"], int(given.get("minlength", 0))
    if "out" in given:
        return NotImplemented
    if length >= 0 and x.numel() and not (x.is_floating_point() or x.is_complex()):
        length = max(length, int(x.max()) + 1)
    return calls.call(_BINCOUNT, torch.bincount, (x, given.get("weights"), length), {})


def handlers() -> Iterator[tuple[hook.Function, hook.Handler]]:
    yield from ((function, _bincount) for function in spellings.spellings("bincount"))

"""var, std, var_mean and std_mean."""

import math
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Dim, Gradients, Operand, Runs, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import TypedFold, Welford, compute_dtype, reusing
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.detour import Work
from meshfold.mesh.plan.rule import dim_names
from meshfold.ops.reduce.base import Reduction, broadcast_gradient, centered


@local_kernel
def _gradient(x: Tensor, mean: Tensor, slope: Tensor, offset: Tensor | None) -> Tensor:
    if offset is None:
        return reusing(centered(x, mean), "mul", slope, dtype=x.dtype)
    return reusing(reusing(centered(x, mean), "mul", slope), "add", offset, dtype=x.dtype)


class Spread(Reduction):
    """Sends a count, a mean and a sum of squares for each output element. The mean is always the second output."""

    outputs = 2
    runs = Runs.ON_EMPTY_SHARD  # it warns of too few degrees of freedom

    def __init__(
        self,
        root: bool,
        input: Operand,
        dim: Dim = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> None:
        if isinstance(dim, bool):  # var(x, unbiased)
            unbiased = dim
            dim = None
        super().__init__(input, dim, keepdim)
        self.root, self.work = root, Work(dim_names(self.dims), launches=18, passes=2)
        self.correction = int(unbiased) if correction is None else correction
        self.saves = Saves(inputs=(0,), outputs=(0, 1) if root else (1,))
        # For a shard of one constant row, PyTorch's op leaves a rounding error, which the gradient would divide by.
        self.runs = Runs.WHEN_SPLIT if root and input.needs_gradient else self.runs

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Welford(self.input.dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        state = self.merged_state(context, inputs[0])
        variance = Welford(self.input.dtype, self.correction).finish(state)
        return variance.sqrt() if self.root else variance, state[1] if self.count else state[1] * math.nan

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        of_spread, of_mean = gradients
        x, dtype = saved.inputs[0], compute_dtype(self.input.dtype)
        offset = None if of_mean is None else (of_mean / self.count).to(dtype)
        if of_spread is None:
            return [None if offset is None else broadcast_gradient(offset, x.shape, x.dtype)]
        if self.root:
            deviation = saved.outputs[0]
            of_spread = (of_spread / (2 * deviation)).masked_fill(deviation == 0, 0)
        freedom = self.count - self.correction
        slope = of_spread * (2 / freedom if freedom else math.inf)
        return [_gradient(x, saved.outputs[1].to(dtype), slope.to(dtype), offset)]


_ALONG = "a count, a mean and a sum of squares for each output"
# A large correction would leave a miniature no degrees of freedom, and PyTorch would warn.
_DRY_RUN = shrinking(correction=lambda correction, _: correction and min(correction, 1))

op("var", "var_mean", sends=_ALONG, sample="torch.OP(x, 1)", dry_run=_DRY_RUN)(partial(Spread, False))
op("std", "std_mean", sends=_ALONG, sample="torch.OP(x, 1)", dry_run=_DRY_RUN)(partial(Spread, True))

"""logsumexp, softmax, log_softmax and safe softmax. Each sends two numbers a row, however long it is."""

import math
from functools import partial

import torch
from torch import Tensor

from meshfold._torch import dtensor
from meshfold.engine.op import Gradients, Op, Operand, Saved, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.folds import Dims, LogSumExp, State, Sum, TypedFold, compute_dtype, reusing, uses_library
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.detour import Work
from meshfold.mesh.plan.rule import Rule, dim_names, term
from meshfold.ops.reduce.base import Reduction, centered, converted, local_state, state_bytes, widened


@local_kernel
def _logsumexp_gradient(x: Tensor, result: Tensor, gradient: Tensor) -> Tensor:
    return reusing(reusing(centered(x, result), "exp").conj(), "mul", gradient, dtype=x.dtype)


@op("logsumexp", sends="two numbers a row", sample="torch.OP(x, 1)")
class LogSumExpOp(Reduction):
    saves = Saves(inputs=(0,), outputs=(0,))

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return LogSumExp(self.input.dtype if self.input.dtype.is_floating_point else dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        fold = self.fold(context.dtypes[0])
        return [fold.finish(self.merged_state(context, inputs[0])).to(compute_dtype(fold.dtype))]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        return [_logsumexp_gradient(saved.inputs[0], saved.outputs[0], gradients[0])]


@local_kernel
def _softmax(x: Tensor, peak: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.exp(widened(x.to(dtype)) - peak) * total.reciprocal()).to(dtype)


@local_kernel
def _log_softmax(x: Tensor, peak: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    return reusing(centered(converted(x, dtype), peak), "sub", total.log(), dtype=dtype)


@local_kernel
def _weighted_total(gradient: Tensor, weights: Tensor | None, dims: Dims) -> Tensor:
    terms = gradient if weights is None else widened(gradient) * weights
    return fold_state(Sum(gradient.dtype), dims, terms)[0]


@local_kernel
def _softmax_gradient(y: Tensor, gradient: Tensor, total: Tensor, log: bool, dtype: torch.dtype) -> Tensor:
    if log:
        return reusing(reusing(widened(y).exp(), "mul", -total), "add", gradient, dtype=dtype)
    return reusing(centered(gradient, total), "mul", y, dtype=dtype)


def _through_softmax(
    context: RankContext, y: Tensor, gradient: Tensor, dims: Dims, log: bool, dtype: torch.dtype
) -> Tensor:
    if uses_library(y, gradient) and not log:  # the product is rounded, as in PyTorch's own CUDA kernel
        product = gradient * y
        total = context.total(_weighted_total(product, None, dims)).to(compute_dtype(y.dtype))
        return reusing(product, "addcmul", y, total, value=-1, dtype=dtype)
    total = context.total(_weighted_total(gradient, None if log else y, dims))
    return _softmax_gradient(y, gradient, total.to(compute_dtype(y.dtype)), log, dtype)


class Softmax(Op):
    """One collective forward and one backward. `kind` is "plain", "log", or "safe": zeros for a row of -inf."""

    saves = Saves(outputs=(0,))

    def __init__(
        self, kind: str, input: Operand, dim: int, dtype: torch.dtype | bool | None = None, half_to_float: bool = False
    ) -> None:
        self.kind, self.operands, self.input, self.dims = kind, (input,), input, input.dims(dim)
        self.work = Work(dim_names(self.dims), launches=18, passes=6)

    def rule(self, dtype: torch.dtype) -> Rule:
        same = term(self.input.ndim)
        return Rule([same], [same], folded=dim_names(self.dims), state_bytes=state_bytes(LogSumExp(dtype)))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x,), fold = inputs, LogSumExp(context.dtypes[0])
        if self.kind != "log" and uses_library(x) and x.numel() and self.dims:
            return [self._rescaled(context, fold, converted(x, fold.dtype))]
        peak, total = self._terms(context, fold, local_state(x, fold, self.dims))
        return [(_log_softmax if self.kind == "log" else _softmax)(x, peak, total, fold.dtype)]

    def _terms(self, context: RankContext, fold: LogSumExp, own: State) -> tuple[Tensor, Tensor]:
        peak, total = fold.softmax_terms(context.merge(fold, own))
        if self.kind != "safe":
            return peak, total
        masked = peak == -math.inf
        return peak.masked_fill(masked, 0), total.masked_fill(masked, 1)

    def _rescaled(self, context: RankContext, fold: LogSumExp, x: Tensor) -> Tensor:
        """A shard's own softmax is one kernel, and differs from the true one by a factor for each row."""
        y, own = fold.local_softmax(x, self.dims)
        peak, total = self._terms(context, fold, own)
        share = (own[1] * torch.exp(own[0] - peak) / total).to(peak.dtype)
        return reusing(y.nan_to_num_(0), "mul", share, dtype=fold.dtype)  # a row that is masked here has no share

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        log = self.kind == "log"
        return [_through_softmax(context, saved.outputs[0], gradients[0], self.dims, log, self.input.dtype)]


class SoftmaxBackward(Op):
    saves = Saves(inputs=(0, 1))

    def __init__(self, log: bool, grad_output: Operand, output: Operand, dim: int, input_dtype: torch.dtype) -> None:
        self.log, self.operands, self.dims = log, (grad_output, output), output.dims(dim)

    def rule(self, dtype: torch.dtype) -> Rule:
        same = term(self.operands[1].ndim)
        rule = Rule([same, same], [same], folded=dim_names(self.dims), state_bytes=state_bytes(Sum(dtype)))
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        gradient, y = inputs
        return [_through_softmax(context, y, gradient, self.dims, self.log, context.dtypes[0])]


op("_softmax_backward_data")(partial(SoftmaxBackward, False))
op("_log_softmax_backward_data")(partial(SoftmaxBackward, True))

_ALONG = "two numbers a row, and one in the backward"


def _may_cross_ranks(x: object = None, dim: object = None, *dtype: object, **options: object) -> bool:
    """Otherwise the ATen op takes the short path, which costs less than a crossing to the shard and back."""
    return type(dim) is not int or not dtensor.is_whole_along(x, dim)


for _name, _kind in ("softmax", "plain"), ("log_softmax", "log"):
    op(_name, when=_may_cross_ranks, sends=_ALONG, sample="torch.OP(x, 1)")(partial(Softmax, _kind))
    op(f"_{_name}")(partial(Softmax, _kind))
op("_safe_softmax", sends=_ALONG, sample="torch.OP(x, 1)")(partial(Softmax, "safe"))

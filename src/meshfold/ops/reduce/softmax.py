"""logsumexp, softmax, log_softmax and safe softmax. Each sends two numbers a row, however long it is."""

import math
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.op import Gradients, Op, Operand, Saved, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.folds import Dims, Fold, LogSumExp, Sum, compute_dtype
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term
from meshfold.ops.reduce.base import Reduction, local_state, state_bytes, widened


@local_kernel
def _logsumexp_gradient(x: Tensor, result: Tensor, gradient: Tensor) -> Tensor:
    return (gradient * torch.exp(widened(x) - result).conj()).to(x.dtype)


@op("logsumexp", sends="two numbers a row", sample="torch.OP(x, 1)")
class LogSumExpOp(Reduction):
    saves = Saves(inputs=(0,), outputs=(0,))

    def fold(self, dtype: torch.dtype) -> Fold:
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
    return (widened(x.to(dtype)) - peak - total.log()).to(dtype)


@local_kernel
def _weighted_total(gradient: Tensor, weights: Tensor | None, dims: Dims) -> Tensor:
    terms = gradient if weights is None else widened(gradient) * weights
    return fold_state(Sum(gradient.dtype), dims, terms)[0]


@local_kernel
def _softmax_gradient(y: Tensor, gradient: Tensor, total: Tensor, log: bool, dtype: torch.dtype) -> Tensor:
    y, gradient = widened(y), widened(gradient)
    return (gradient - y.exp() * total if log else y * (gradient - total)).to(dtype)


def _through_softmax(
    context: RankContext, y: Tensor, gradient: Tensor, dims: Dims, log: bool, dtype: torch.dtype
) -> Tensor:
    total = context.total(_weighted_total(gradient, None if log else y, dims))
    return _softmax_gradient(y, gradient, total.to(compute_dtype(y.dtype)), log, dtype)


class Softmax(Op):
    """One collective forward and one backward. `kind` is "plain", "log", or "safe": zeros for a row of -inf."""

    saves = Saves(outputs=(0,))

    def __init__(
        self, kind: str, input: Operand, dim: int, dtype: torch.dtype | bool | None = None, half_to_float: bool = False
    ) -> None:
        self.kind, self.operands, self.input, self.dims = kind, (input,), input, input.dims(dim)

    def rule(self, dtype: torch.dtype) -> Rule:
        same = term(self.input.ndim)
        return Rule([same], [same], folded=dim_names(self.dims), state_bytes=state_bytes(LogSumExp(dtype)))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        fold = LogSumExp(context.dtypes[0])
        peak, total = fold.softmax_terms(context.merge(fold, local_state(inputs[0], fold, self.dims)))
        if self.kind == "safe":
            masked = peak == -math.inf
            peak, total = peak.masked_fill(masked, 0), total.masked_fill(masked, 1)
        return [(_log_softmax if self.kind == "log" else _softmax)(inputs[0], peak, total, fold.dtype)]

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

op("softmax", also=["_softmax"], sends=_ALONG, sample="torch.OP(x, 1)")(partial(Softmax, "plain"))
op("log_softmax", also=["_log_softmax"], sends=_ALONG, sample="torch.OP(x, 1)")(partial(Softmax, "log"))
op("_safe_softmax", sends=_ALONG, sample="torch.OP(x, 1)")(partial(Softmax, "safe"))

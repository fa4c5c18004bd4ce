"""sum, nansum, mean, nanmean, prod, any and all."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshfold._torch import dtensor
from meshfold.engine.op import Dim, Gradients, Operand, Saved, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.folds import Dims, Extreme, Product, State, Sum, TensorBlock, TypedFold, may_defer_sum
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.reduce.base import Reduction

_ALONG = "one number for each output"
PENDING = "one number for each output; or nothing yet, for a float32 or float64 result of over 64 kB"


def _may_cross_ranks(x: object = None, dim: object = None, keepdim: object = False, **options: object) -> bool:
    """Otherwise DTensor's own op and its backward serve, and cost less than a crossing to the shard and back."""
    return type(dim) is not int or "dtype" in options or not dtensor.is_whole_along(x, dim)


class _Total(Reduction):
    def __init__(
        self, input: Operand, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input, dim, keepdim)

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Sum(dtype)


@op("sum", when=_may_cross_ranks, sends=PENDING, sample="torch.OP(x, 1)")
class SumOp(_Total):
    @property
    def uniform_gradient(self) -> Dims:  # type: ignore[override]
        return self.dims

    def _expanded(self, context: RankContext, gradient: Tensor) -> Tensor:
        dtype = self.input.dtype
        return (gradient if dtype.is_complex else gradient.real).to(dtype).expand(context.local_shape())

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = replace(super().rule(dtype), defers_sum=may_defer_sum(dtype))
        return linear_in_first(rule, self.operands, dtype)

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        return [self._expanded(context, gradients[0])]


@op("mean", when=_may_cross_ranks, sends=PENDING, sample="torch.OP(x, 1)")
class MeanOp(SumOp):
    """The total over the global count, never a mean of means."""

    def finish(self, state: State) -> Tensor:
        return state[0] / self.count

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        return [self._expanded(context, gradients[0] / self.count)]


@local_kernel
def _sum_of_numbers(x: Tensor, fold: TypedFold, dims: Dims) -> State:
    return fold_state(fold, dims, x.masked_fill(x != x, 0).to(fold.dtype))


@local_kernel
def _where_number(x: Tensor, gradient: Tensor) -> Tensor:
    return (gradient * (x == x)).to(x.dtype)


@op("nansum", sends=PENDING, sample="torch.OP(x, 1)")
class NanSum(_Total):
    saves = Saves(inputs=(0,))

    def rule(self, dtype: torch.dtype) -> Rule:
        return replace(super().rule(dtype), defers_sum=may_defer_sum(dtype))

    def lift(self, x: Tensor, dtype: torch.dtype) -> State:
        return _sum_of_numbers(x, self.fold(dtype), self.dims)

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        return [_where_number(saved.inputs[0], gradients[0].to(self.input.dtype))]


@op("nanmean", sends="two numbers for each output", sample="torch.OP(x, 1)")
class NanMean(NanSum):
    has_backward = False

    def rule(self, dtype: torch.dtype) -> Rule:
        return replace(super().rule(dtype), defers_sum=False)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, dtype = inputs[0], context.dtypes[0]
        total, count = context.group().sum(*self.lift(x, dtype), (x == x).sum(self.dims, keepdim=True))
        return [total / count]


@op("prod", sends=_ALONG, sample="torch.OP(x, 1)")
class ProductOp(_Total):
    saves = Saves(inputs=(0,), outputs=(0,))

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Product(dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        if not self.input.needs_gradient:
            return super().forward(context, *inputs)
        # Dividing the product by a factor fails at zeros, which PyTorch's own derivative handles to any order.
        (own,) = Product(context.dtypes[0]).lift(TensorBlock(self.dims), inputs[0].to(context.dtypes[0]))
        return [context.group().gather(own).prod(0)]


@local_kernel
def _truth(x: Tensor, fold: TypedFold, dims: Dims) -> State:
    return fold_state(fold, dims, x != 0)


class Truth(Reduction):
    def __init__(self, any_: bool, input: Operand, dim: Dim = None, keepdim: bool = False) -> None:
        super().__init__(input, dim, keepdim)
        self.any = any_
        if isinstance(dim, list | tuple) and not dim:  # unlike in other reductions, no dims means none
            self.dims = ()

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Extreme(torch.bool, self.any)

    def rule(self, dtype: torch.dtype) -> Rule:
        return replace(super().rule(dtype), state_bytes=1)

    def lift(self, x: Tensor, dtype: torch.dtype) -> State:
        return ((_truth(x, self.fold(dtype), self.dims)[0] > 0).to(torch.uint8),)

    def finish(self, state: State) -> Tensor:
        return state[0] > 0


op("any", sends="one byte for each output", sample="torch.OP(ties > 0, 1)")(partial(Truth, True))
op("all", sends="one byte for each output", sample="torch.OP(ties > 0, 1)")(partial(Truth, False))

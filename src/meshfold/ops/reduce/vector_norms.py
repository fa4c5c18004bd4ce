"""vector_norm, norm and powsum."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.op import Dim, Gradients, Op, Operand, Saved, Saves
from meshfold.engine.registry import op
from meshfold.folds import Dims, Extreme, State, Sum, TypedFold, compute_dtype, may_defer_sum, reusing, uses_library
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.reduce.base import Reduction, widened
from meshfold.ops.reduce.sums import PENDING

_ALONG = "one number for each output"


def _size(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.abs().to(compute_dtype(dtype)) if x.is_complex() else x.to(compute_dtype(dtype)).abs()


def state_from_norm(norm: Tensor, fold: TypedFold, order: float) -> Tensor:
    state = norm.to(fold.identity()[0][1])
    return state if isinstance(fold, Extreme) or order in (0, 1) else state**order


@local_kernel
def norm_state(x: Tensor, fold: TypedFold, order: float, dims: Dims) -> State:
    if uses_library(x) and x.numel() and dims and (isinstance(fold, Extreme) or not math.isinf(order)):
        norm = torch.linalg.vector_norm(x, order, dims, keepdim=True, dtype=compute_dtype(fold.dtype))
        return (state_from_norm(norm, fold, order),)
    size = _size(x, fold.dtype)
    return fold_state(
        fold, dims, size if isinstance(fold, Extreme) else size**order if order else (size != 0).to(size.dtype)
    )


@local_kernel
def _power_gradient(x: Tensor, order: float, scale: Tensor, slope: Tensor) -> Tensor:
    """`sgn(x) * |x / scale| ** (order - 1) * slope`, which is 0 at 0."""
    scaled = x / scale if scale.ndim else widened(x) / scale
    if order == 2:
        return reusing(scaled, "mul", slope, dtype=x.dtype)
    power = 1 if order == 1 else torch.where(scaled == 0, 1, scaled.abs()) ** (order - 1)
    return (scaled.sgn() * power * slope).to(x.dtype)


class VectorNorm(Reduction):
    """Without `root`, the sum of the powers."""

    saves = Saves(inputs=(0,), outputs=(0,))

    def __init__(
        self,
        root: bool,
        input: Operand,
        ord: float = 2,
        dim: Dim = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(input, dim, keepdim)
        self.order, self.root = ord, root and ord not in (0, 1)
        self.is_extreme = root and math.isinf(ord)

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Extreme(dtype, self.order > 0) if self.is_extreme else Sum(dtype)

    def rule(self, dtype: torch.dtype) -> Rule:
        return replace(super().rule(dtype), defers_sum=may_defer_sum(dtype) and not self.root)

    def lift(self, x: Tensor, dtype: torch.dtype) -> State:
        return norm_state(x, self.fold(dtype), self.order, self.dims)

    def finish(self, state: State) -> Tensor:
        if self.is_extreme:
            return state[0].clamp(min=0)  # the share of an empty shard
        return state[0] ** (1 / self.order) if self.root else state[0]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        x, dtype = saved.inputs[0], compute_dtype(context.dtypes[0])
        norm, gradient = saved.outputs[0].to(dtype), gradients[0].to(dtype)
        if self.order == 0:
            return [torch.zeros_like(x)]
        if self.is_extreme:
            hits = (_size(x, dtype) == norm) | (x != x)
            return [x.sgn() * (gradient / context.total(hits.sum(self.dims, keepdim=True)) * hits)]
        if not self.root:
            return [_power_gradient(x, self.order, torch.ones_like(norm), gradient * self.order)]
        return [_power_gradient(x, self.order, norm.masked_fill(norm == 0, 1), gradient.masked_fill(norm == 0, 0))]


op("linalg_vector_norm", sends=_ALONG, sample="torch.OP(x, 3, 1)")(partial(VectorNorm, True))
op("linalg__powsum", sends=PENDING, sample="torch.OP(x, 3, 1)")(partial(VectorNorm, False))


@op("linalg_norm", sends="vector and Frobenius norms: one number for each output", sample="torch.OP(x, 3, 1)")
def _linalg_norm(
    input: Operand,
    ord: float | str | None = None,
    dim: Dim = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Op | None:
    if ord is None or ord == "fro":
        return VectorNorm(True, input, 2, dim, keepdim)
    return None if isinstance(ord, str) or len(input.dims(dim)) > 1 else VectorNorm(True, input, ord, dim, keepdim)


@op("linalg_matrix_norm", sends="the Frobenius norm: one number for each output", sample="torch.OP(tall)")
def _matrix_norm(
    input: Operand,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Op | None:
    return VectorNorm(True, input, 2, dim, keepdim) if ord == "fro" else None


@op("norm", sends=_ALONG, sample="torch.OP(x, 3, 1)")
def _norm(
    input: Operand, p: float | None = 2, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Op:
    return VectorNorm(True, input, 2 if p is None else p, dim, keepdim)


@op("frobenius_norm")
def _frobenius_norm(input: Operand, dim: Dim, keepdim: bool = False) -> Op:
    return VectorNorm(True, input, 2, dim, keepdim)

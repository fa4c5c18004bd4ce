"""What ops that reduce some dims of one tensor have in common."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.engine.op import Dim, Op, Operand, Tensors
from meshfold.folds import Dims, State, TypedFold, compute_dtype
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term


def widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def centered(x: Tensor, center: Tensor) -> Tensor:
    """`x - center`, for a center that is wide already. Promotion spares a wide copy of `x`."""
    return x - center if center.ndim else widened(x) - center


def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, unless that only widens 16-bit floats, which those who read them do without a copy."""
    return x if x.is_floating_point() and x.itemsize == 2 and dtype == torch.float32 else x.to(dtype)


def state_bytes(fold: TypedFold) -> int:
    return sum(dtype.itemsize for _, dtype in fold.identity())


@local_kernel
def local_state(x: Tensor, fold: TypedFold, dims: Dims) -> State:
    return fold_state(fold, dims, converted(x, fold.dtype))


@local_kernel
def _expanded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).contiguous()


def broadcast_gradient(gradient: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    gradient = gradient if dtype.is_complex else gradient.real
    return _expanded(gradient.to(dtype).expand(shape), dtype)


class Reduction(Op):
    """An op that is one fold. Its outputs all have the reduced shape."""

    outputs = 1

    def __init__(self, input: Operand, dim: Dim = None, keepdim: bool = False) -> None:
        self.operands, self.input = (input,), input
        self.dims, self.keepdim = input.dims(dim), keepdim
        self.count = math.prod(input.shape[d] for d in self.dims)

    def fold(self, dtype: torch.dtype) -> TypedFold:
        raise NotImplementedError

    def rule(self, dtype: torch.dtype) -> Rule:
        reduced = term(self.input.ndim, dict.fromkeys(self.dims, "1" if self.keepdim else ""))
        size = state_bytes(self.fold(dtype))
        return Rule([term(self.input.ndim)], [reduced] * self.outputs, dim_names(self.dims), state_bytes=size)

    def lift(self, x: Tensor, dtype: torch.dtype) -> State:
        return local_state(x, self.fold(dtype), self.dims)

    def finish(self, state: State) -> Tensor:
        return state[0]

    def merged_state(self, context: RankContext, x: Tensor) -> State:
        return context.merge(self.fold(context.dtypes[0]), self.lift(x, context.dtypes[0]))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return [self.finish(self.merged_state(context, inputs[0]))]

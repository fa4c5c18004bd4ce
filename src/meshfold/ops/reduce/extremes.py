"""amax, amin, aminmax, max, min, argmax and argmin."""

from functools import partial

import torch
from torch import Tensor

from meshfold.engine.op import Dim, Gradients, Op, Operand, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Best, Dims, Extreme, State, Sum, TypedFold
from meshfold.kernel.frontend.folding import fold_state, positions
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.algorithms.owned import add_owned
from meshfold.mesh.plan.context import RankContext
from meshfold.ops.reduce.base import Reduction, local_state


def _hits(x: Tensor, extreme: Tensor, nan_hits: bool) -> Tensor:
    return (x == extreme) | ((x != x) & (extreme != extreme)) if nan_hits else x == extreme


@local_kernel
def _count_hits(x: Tensor, extreme: Tensor, nan_hits: bool, dims: Dims) -> Tensor:
    return fold_state(Sum(torch.bool), dims, _hits(x, extreme, nan_hits))[0]


@local_kernel
def _share_among_hits(x: Tensor, extreme: Tensor, nan_hits: bool, share: Tensor) -> Tensor:
    hits, share = _hits(x, extreme, nan_hits), share.to(x.dtype)
    return torch.where(hits, share, 0) if nan_hits else share * hits


class ExtremeOp(Reduction):
    """Ties share the gradient evenly. As in PyTorch, NaNs tie for `max()`, but not for `amax`."""

    saves = Saves(inputs=(0,), outputs=(0,))

    def __init__(self, largest: bool, nan_hits: bool, input: Operand, dim: Dim = None, keepdim: bool = False) -> None:
        super().__init__(input, dim, keepdim)
        self.largest, self.nan_hits = largest, nan_hits

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Extreme(self.input.dtype, self.largest)

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        x, extreme = saved.inputs[0].detach(), saved.outputs[0].detach()
        count = context.total(_count_hits(x, extreme, self.nan_hits, self.dims))
        return [_share_among_hits(x, extreme, self.nan_hits, gradients[0] / count)]


@op("aminmax", sends="two numbers for each output", sample="torch.OP(ties, dim=1)")
class BothExtremes(Reduction):
    outputs = 2
    saves = Saves(inputs=(0,), outputs=(0, 1))

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Extreme(self.input.dtype, largest=True)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        folds = [Extreme(self.input.dtype, largest) for largest in (False, True)]
        states = context.merge_all([(fold, local_state(inputs[0], fold, self.dims)) for fold in folds])
        return [extreme for (extreme,) in states]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        x = saved.inputs[0].detach()
        used = [(saved.outputs[n].detach(), gradient) for n, gradient in enumerate(gradients) if gradient is not None]
        counts = context.group().total(*(_count_hits(x, extreme, False, self.dims) for extreme, _ in used))
        first, *others = (
            _share_among_hits(x, extreme, False, gradient / count)
            for (extreme, gradient), count in zip(used, counts, strict=True)
        )
        return [sum(others, first)]


@local_kernel
def _local_best(x: Tensor, fold: TypedFold, dims: Dims) -> State:
    return fold_state(fold, dims, x, positions(x, dims))


class BestOp(Reduction):
    """The extreme and its index. The first global index wins a tie."""

    outputs = 2
    saves = Saves(outputs=(1,))

    def __init__(self, largest: bool, input: Operand, dim: Dim = None, keepdim: bool = False) -> None:
        super().__init__(input, dim, keepdim)
        self.largest = largest

    def fold(self, dtype: torch.dtype) -> TypedFold:
        return Best(self.input.dtype, self.largest)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, fold = inputs[0], self.fold(self.input.dtype)
        value, position = _local_best(x, fold, self.dims)
        # Local order is global order on every layout, so only the winner needs translating.
        if x.numel() and len(self.dims) == 1:
            position = context.held(self.dims[0]).to_global(position)
        elif x.numel():
            local, position, stride = position, torch.zeros_like(position), 1
            for dim in reversed(self.dims):
                position += context.held(dim).to_global(local % x.shape[dim]) * stride
                local, stride = local // x.shape[dim], stride * self.input.shape[dim]
        return context.merge(fold, (value, position))

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        (dim,) = self.dims
        return [
            add_owned(
                gradients[0].to(self.input.dtype), dim, context.held(dim), saved.outputs[1], context.local_shape()
            )
        ]


class BestIndexOp(BestOp):
    saves = Saves()

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return super().forward(context, *inputs)[1:]


def _max_or_min(
    largest: bool, input: Operand, dim: int | Operand | None = None, keepdim: bool = False, other: Operand | None = None
) -> Op | None:
    if other is not None or isinstance(dim, Operand):
        return None  # the pointwise one
    return ExtremeOp(largest, True, input) if dim is None else BestOp(largest, input, dim, keepdim)


for _name, _largest in (("max", True), ("min", False)):
    _declare = partial(op, sends="one number for each output, and its index if asked", sample="torch.OP(ties, 1)")
    _declare(_name)(partial(_max_or_min, _largest))
    _declare(f"a{_name}")(partial(ExtremeOp, _largest, False))
    _declare(f"arg{_name}")(partial(BestIndexOp, _largest))

"""cdist."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.dry_run import with_shapes
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Native, Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Extreme, compute_dtype
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.reduce.base import widened

_MANY_ROWS = 26  # from here on PyTorch uses a matmul, which rounds differently and takes more dtypes
_BY_MATMUL = 1


def _small_shapes(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    sizes = sorted({0, 1, *(size for shape in shapes for size in shape)})
    return [
        [min(size, _MANY_ROWS) if dim == len(shape) - 2 else sizes.index(size) for dim, size in enumerate(shape)]
        for shape in shapes
    ]


def _power(x: Tensor, exponent: float) -> Tensor:
    """With no gradient at zero, like a distance."""
    return x if exponent == 1 else (x.masked_fill(x == 0, 1) ** exponent).masked_fill(x == 0, 0)


@op(
    "cdist",
    also=["_cdist_forward"],
    sends="the rows of one operand cost nothing; features send one number for each pair",
    sample="torch.OP(x, chances, 3.0)",
    dry_run=with_shapes(_small_shapes),
)
class Distances(Op):
    runs = Runs.ON_EMPTY_SHARD
    saves = Saves(inputs=(0, 1), outputs=(0,))

    def __init__(self, input: Operand, other: Operand, p: float = 2, compute_mode: int | None = None) -> None:
        self.operands, self.p = (input, other), p
        self.mode = compute_mode or (_BY_MATMUL if max(input.shape[-2], other.shape[-2]) >= _MANY_ROWS else None)

    def rule(self, dtype: torch.dtype) -> Rule:
        terms = parse("... row feature, ... column feature -> ... row column")
        return Rule(*terms, folded=frozenset({"feature"}), state_bytes=compute_dtype(dtype).itemsize)

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return [torch.ops.aten.cdist(*inputs, self.p, self.mode)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (own,) = on_nonempty(context, [*map(widened, inputs)], partial(self.native, context.call))
        group = context.group()
        if not group.mesh_dims:
            return [own]
        if self.p != math.inf:
            return [_power(group.sum(_power(own, self.p or 1))[0], 1 / (self.p or 1))]
        (largest,) = context.merge(Extreme(own.dtype, largest=True), (own.detach(),))
        if not any(x.needs_gradient for x in self.operands):
            return [largest]
        # Zeros that carry the gradient: each feature that ties for the largest difference gets all of it.
        return [largest + group.sum(torch.where((own == largest) & own.isfinite(), own - own.detach(), 0))[0]]

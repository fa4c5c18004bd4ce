"""The cosine of two vectors, as a similarity and as a loss."""

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Sum, may_defer_sum
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, ellipsis, parse
from meshfold.ops.losses.classes import REDUCTIONS
from meshfold.ops.reduce.base import widened


@local_kernel
def _products(x: Tensor, y: Tensor, dtype: torch.dtype, dim: int) -> list[Tensor]:
    x, y = torch.broadcast_tensors(widened(x.to(dtype)), widened(y.to(dtype)))
    return [fold_state(Sum(dtype), (dim,), terms)[0] for terms in (x * y, x * x, y * y)]


@op("cosine_similarity", sends="three numbers for each output", sample="F.OP(x, chances)")
class CosineSimilarity(Op):
    saves = Saves(inputs=(0, 1))

    def __init__(self, input: Operand, other: Operand, dim: int = 1, eps: float = 1e-8) -> None:
        self.operands, self.ndim, self.eps = (input, other), max(input.ndim, other.ndim), eps
        self.dim = dim % max(self.ndim, 1)

    def rule(self, dtype: torch.dtype) -> Rule:
        labels = ellipsis(self.ndim)
        kept = labels[: self.dim] + labels[self.dim + 1 :]
        return Rule([["..."]] * 2, [kept], frozenset(labels) - {*kept}, state_bytes=24)

    def _norm(self, squares: Tensor) -> Tensor:
        """As in PyTorch, the gradient does not see the floor, and is zero for a zero vector."""
        norm = squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)
        return norm + (self.eps - norm.detach()).clamp(min=0)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        product, *squares = context.group().sum(*_products(inputs[0], inputs[1], context.dtypes[0], self.dim))
        return [product / self._norm(squares[0]) / self._norm(squares[1])]


@op(
    "cosine_embedding_loss",
    sends="three numbers for each pair, and one for the loss",
    sample="F.OP(x, chances, diagonal.detach().sign(), margin=-0.5)",
)
class CosineEmbeddingLoss(Op):
    saves = Saves(inputs=(0, 1, 2))
    _FLOOR = 1e-12  # PyTorch adds this to each sum of squares

    def __init__(
        self, input1: Operand, input2: Operand, target: Operand, margin: float = 0, reduction: int = REDUCTIONS["mean"]
    ) -> None:
        self.operands, self.margin, self.reduction = (input1, input2, target), margin, reduction
        self.pairs = torch.broadcast_shapes(input1.shape[:-1], input2.shape[:-1], target.shape)

    def rule(self, dtype: torch.dtype) -> Rule:
        pair, reduces = "pair" * len(self.pairs), self.reduction != REDUCTIONS["none"]
        folded = {"feature", pair} if reduces and pair else {"feature"}
        pattern = f"{pair} feature, {pair} feature, {pair} -> {'' if reduces else pair}"
        defers = may_defer_sum(dtype) and not any(x.ndim - 1 in x.sharded for x in self.operands[:2])
        return Rule(*parse(pattern), frozenset(folded), state_bytes=24, defers_sum=defers)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        first, second, target = inputs
        sums = context.group(["feature"]).sum(*_products(first, second, context.dtypes[0], first.ndim - 1))
        product, *squares = (each.squeeze(-1) for each in sums)
        cosine = product / ((squares[0] + self._FLOOR) * (squares[1] + self._FLOOR)).sqrt()
        losses = (1 - cosine).where(target == 1, 0) + (cosine - self.margin).clamp(min=0).where(target == -1, 0)
        if self.reduction == REDUCTIONS["none"]:
            return [losses]
        (total,) = context.group(["pair"]).sum(losses.sum())
        return [total / self.pairs.numel() if self.reduction == REDUCTIONS["mean"] else total]

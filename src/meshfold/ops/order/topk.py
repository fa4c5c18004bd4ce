"""topk."""

import operator

import torch
from torch import Tensor

from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Gradients, Op, Operand, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import TopK
from meshfold.local.top import local_top
from meshfold.mesh.algorithms.owned import add_owned
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term
from meshfold.ops.reduce.base import state_bytes


@op("topk", sends="k values and indices a row", sample="torch.OP(x, 2)", dry_run=shrinking(k=lambda k, _: min(k, 1)))
class TopKOp(Op):
    """Sends k values and indices for each row. The result is sorted, and the first global index wins a tie."""

    saves = Saves(outputs=(1,))

    def __init__(self, input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
        self.operands, self.input, self.dim = (input,), input, input.dim(dim)
        self.fold = TopK(input.dtype, largest, operator.index(k))
        if input.ndim and k > input.shape[self.dim]:
            raise RuntimeError("selected index k out of range")

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim, k = self.input.ndim, self.fold.k
        top = term(ndim, {self.dim: "k"})
        folded = frozenset([dim_name(self.dim)] if ndim else [])
        return Rule([term(ndim)], [top, top], folded, sizes={"k": k}, state_bytes=k * state_bytes(self.fold))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        held = context.held(self.dim)
        values, local = local_top(inputs[0].movedim(self.dim, -1), self.fold)
        if held.size >= self.fold.k:
            position = held.to_global(local)
        else:
            padding = local >= held.size
            position = torch.where(padding, local, held.to_global(local.masked_fill(padding, 0)))
        return [part.movedim(-1, self.dim) for part in context.merge(self.fold, (values, position))]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        gradient = gradients[0].to(self.input.dtype)
        return [add_owned(gradient, self.dim, context.held(self.dim), saved.outputs[1], context.local_shape())]

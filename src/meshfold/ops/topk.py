"""topk."""

import math
import operator

import torch
from torch import Tensor

from meshfold.folds import Extreme, State, TopK
from meshfold.kernel.folding import fold_state, positions
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.rule import Rule, dim_name, term
from meshfold.mesh.site import Site
from meshfold.ops.lookup import add_owned
from meshfold.ops.op import Gradients, Op, Operand, Saved, Tensors, owns
from meshfold.ops.reduction import state_bytes

_SHORTEST_BLOCK = 32


def _best_of(x: Tensor, position: Tensor, fold: TopK) -> State:
    return fold_state(fold, (x.ndim - 1,), x, position)


@local_kernel
def _block_extremes(blocks: Tensor, largest: bool) -> Tensor:
    dims = (blocks.ndim - 1,)
    if largest or not blocks.is_floating_point():
        return fold_state(Extreme(blocks.dtype, largest), dims, blocks)[0].squeeze(-1)
    # NaN is the worst value here: it must not hide the rest of its block, nor tie with infinity.
    missing = blocks != blocks
    (smallest,) = fold_state(Extreme(blocks.dtype, False), dims, torch.where(missing, math.inf, blocks))
    (all_missing,) = fold_state(Extreme(torch.bool, False), dims, missing)
    return torch.where(all_missing != 0, math.nan, smallest).squeeze(-1)


def _candidates(x: Tensor, fold: TopK, block: int) -> tuple[Tensor, Tensor]:
    """Shrink long rows in one read: the best k elements all lie in the k blocks with the best extremes."""
    whole = x.shape[-1] // block * block
    blocks = x[..., :whole].unflatten(-1, (-1, block))
    extremes = _block_extremes(blocks, fold.largest)
    chosen = _best_of(extremes, positions(extremes, (x.ndim - 1,)), fold)[1].sort(-1).values
    position = (chosen.unsqueeze(-1) * block + torch.arange(block, device=x.device)).flatten(-2)
    rest = torch.arange(whole, x.shape[-1], device=x.device).expand(*x.shape[:-1], -1)
    position = torch.cat([position, rest], -1)
    return x.gather(-1, position), position


def _local_top(x: Tensor, fold: TopK) -> State:
    length = x.shape[-1]
    block = max(_SHORTEST_BLOCK, math.isqrt(length // max(fold.k, 1)) // _SHORTEST_BLOCK * _SHORTEST_BLOCK)
    if x.numel() and 0 < 4 * fold.k * block <= length:
        return _best_of(*_candidates(x, fold, block), fold)
    return _best_of(x, positions(x, (x.ndim - 1,)), fold)


@owns("topk", along="k values and indices a row", shrink={"k": lambda k, _: min(k, 1)})
class TopKOp(Op):
    """Sends k values and indices for each row. The result is sorted, and the first global index wins a tie."""

    reads_outputs = (1,)

    def __init__(self, input: Operand, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
        self.operands, self.input, self.dim = (input,), input, input.dim(dim)
        self.fold = TopK(input.dtype, largest, operator.index(k))
        if input.ndim and k > input.shape[self.dim]:
            raise RuntimeError("selected index k out of range")

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim, k = self.input.ndim, self.fold.k
        top = term(ndim, {self.dim: "k"})
        folded = frozenset([dim_name(self.dim)] if ndim else [])
        return Rule(f"{term(ndim)} -> {top}, {top}", folded, sizes={"k": k}, state_bytes=k * state_bytes(self.fold))

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        span = site.span(self.dim)
        values, local = _local_top(inputs[0].movedim(self.dim, -1), self.fold)
        padding = local >= span.size
        position = torch.where(padding, local, span.to_global(local.masked_fill(padding, 0)))
        return [part.movedim(-1, self.dim) for part in site.merge(self.fold, (values, position))]

    def backward(self, site: Site, saved: Saved, *gradients: Tensor) -> Gradients:
        gradient = gradients[0].to(self.input.dtype)
        return [add_owned(gradient, self.dim, site.span(self.dim), saved.outputs[1], site.local_shape())]

"""The best k elements of each row of one shard."""

import math

import torch
from torch import Tensor

from meshfold.folds import Extreme, State, TopK, compute_dtype, is_accelerator
from meshfold.kernel.frontend.folding import fold_state, positions
from meshfold.kernel.fused import local_kernel
from meshfold.local.sort import as_bits, first_largest, keys_between, keys_of, may_filter, sort_keys

_SHORTEST_BLOCK = 64
_SHORTEST_ON_ACCELERATOR = 32  # what is kept gets sorted there, rather than filtered


@local_kernel
def _block_bests(bits: Tensor, blocks: Tensor, largest: bool) -> Tensor:
    keys = keys_of(bits, blocks, not largest)
    return fold_state(Extreme(keys.dtype, True), (keys.ndim - 1,), keys)[0].squeeze(-1)


def _ranks_of(x: Tensor, largest: bool) -> Tensor:
    """What `first_largest` takes."""
    return x.detach() if largest and is_accelerator(x.device.type) else sort_keys(x, not largest)


def _blocks_at(x: Tensor, blocks: Tensor, chosen: Tensor) -> Tensor:
    leading = tuple(range(x.ndim - 1))
    if not x.is_contiguous():
        return blocks[(*(positions(chosen, (dim,)) for dim in leading), chosen)]
    starts = positions(chosen, leading).long() * x.shape[-1] + chosen * blocks.shape[-1]
    return x.view(-1).unfold(0, blocks.shape[-1], 1).index_select(0, starts.flatten())  # whole blocks at a time


def _among_best_blocks(x: Tensor, fold: TopK, block: int) -> Tensor:
    """Shrink long rows in one read: the best k elements all lie in the k blocks with the best extremes."""
    count = x.shape[-1] // block
    blocks, rest = x[..., : count * block].unflatten(-1, (count, block)), x[..., count * block :]
    if fold.largest and is_accelerator(x.device.type):
        bests = blocks.amax(-1)  # NaN wins here, as it does in a sort
    else:
        bests = _block_bests(as_bits(blocks), blocks, fold.largest)
    ranked = first_largest(bests, fold.k)
    chosen = ranked.sort(-1).values
    kept = _blocks_at(x, blocks, chosen).reshape(*x.shape[:-1], -1)
    kept = (torch.cat([kept, rest], -1) if rest.numel() else kept).reshape(math.prod(x.shape[:-1]), -1)
    if may_filter(kept):  # few elements reach the best of the last block
        floor = bests.gather(-1, ranked[..., -1:]).view(-1, 1)
        keys, columns = keys_between(kept, floor, None, not fold.largest)
        keys = keys.masked_fill(columns < 0, torch.iinfo(keys.dtype).min)
        best = columns.gather(-1, first_largest(keys, fold.k)).view(chosen.shape)
    else:
        best = first_largest(_ranks_of(kept, fold.largest), fold.k).view(chosen.shape)
    chosen = torch.cat([chosen, chosen.new_full((*chosen.shape[:-1], 1), count)], -1)
    return chosen.gather(-1, best // block) * block + best % block


def local_top(x: Tensor, fold: TopK) -> State:
    """Along the last dim. Where that is shorter than k, the state is padded with positions past its end."""
    length = x.shape[-1]
    if not (x.numel() and 0 < fold.k <= length):
        return fold_state(fold, (x.ndim - 1,), x, positions(x, (x.ndim - 1,)))
    shortest = _SHORTEST_ON_ACCELERATOR if is_accelerator(x.device.type) else _SHORTEST_BLOCK
    block = max(shortest, math.isqrt(length // fold.k) // shortest * shortest)
    if 2 * fold.k * block <= length:
        best = _among_best_blocks(x, fold, block)
    else:
        best = first_largest(_ranks_of(x, fold.largest), fold.k)
    return x.gather(-1, best).to(compute_dtype(x.dtype)), best

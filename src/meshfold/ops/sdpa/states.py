"""Turn what a kernel gives for one tile into a state that can be merged with other tiles'.

A row is *blind* in a tile if all its scores there are -inf, be it through the bias, infinite keys or an overflow. It
must then count for nothing. But some kernels give it an output and a log-sum-exp of 0, just as they do for a row that
sees one key and one value of zeros. So such rows are looked at again.
"""

import math

import torch
from torch import Tensor

from meshfold._torch.attention import Block, Kernel, fused_kernel, is_swallowed
from meshfold.folds import State, compute_dtype
from meshfold.local.sort import may_filter
from meshfold.ops.reduce.base import widened
from meshfold.ops.sdpa.unfused import Unfused

_NEARLY_INFINITE = -1e30  # a kernel may overflow where our own product does not, as it scales at another step


def _score_of_one_key(block: Block, places: Tensor | None) -> Tensor:
    """For each query and without the bias: of the key at `places`, or else of one that the query sees."""
    query, key = block.query.unflatten(1, (block.key.shape[1], -1)), block.key
    if places is None and not block.causal and key.dtype != torch.float16:  # whose product would overflow too soon
        return torch.matmul(query, key[:, :, None, :1].mT).flatten(1, 2) * block.scale
    query = widened(query)
    if places is None:
        picked = (key if block.causal else key[:, :, :1]).unsqueeze(2)
    else:
        places = places.expand(*block.query.shape[:3], 1).reshape(*key.shape[:2], -1, 1)
        picked = key.gather(2, places.expand(-1, -1, -1, key.shape[3])).view(query.shape)
    return torch.mul(query, picked).sum(-1, keepdim=True).flatten(1, 2) * block.scale


def _with_blind_rows(kernel: Kernel, block: Block, output: Tensor, peak: Tensor) -> Tensor:
    """The log-sum-exp, with -inf for the blind rows."""
    may_look = may_filter(peak)
    if may_look and peak.all():
        return peak
    places = None
    if block.bias is not None:
        top, places = block.bias.max(-1, keepdim=True)
        peak = peak.masked_fill(top == -math.inf, -math.inf)
    is_blind = (peak == 0) & (_score_of_one_key(block, places) < _NEARLY_INFINITE) & ~output.any(-1, keepdim=True)
    if may_look and is_blind.any():
        # One score is strong evidence, and this is proof: the weights of any other row add up to 1.
        totals = kernel.forward(block._replace(value=torch.ones_like(block.value), dropout=0.0))[0]
        is_blind = is_blind & (totals[..., :1] == 0)
    return peak.masked_fill(is_blind, -math.inf)


def state_of(kernel: Kernel, block: Block, output: Tensor, log_total: Tensor) -> State:
    """A state of `folds.Attention`. A peak of -inf leaves the row out of a merge."""
    peak = log_total.unsqueeze(-1).to(compute_dtype(block.query.dtype))
    peak = _with_blind_rows(kernel, block, output, peak) if kernel.hides_blind_rows else peak
    if block.bias is None or block.top is None:
        return output, peak, torch.ones_like(peak)
    # A huge bias has swallowed the logarithm of the number of keys, too.
    ties = (block.bias == block.top).sum(-1, keepdim=True)
    return output, peak, torch.where(is_swallowed(block.top), ties, torch.ones_like(peak))


def state_of_block(block: Block) -> State:
    """The state of one block without dropout, from whichever kernel takes it."""
    kernel = fused_kernel(block, None if block.bias is None else block.bias.dtype)
    return state_of(kernel, block, *kernel.forward(block)[:2]) if kernel else Unfused(None).state(block)

"""Work on a shard in chunks of steps, a block of chunks at a time.

Within a chunk a recurrence is a few matrix products, whose temporaries are many times larger than its operands. So
they are made for one block at a time, and made again in the backward.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.folds import is_accelerator

Tensors = Sequence[Tensor]
Steps = Sequence[int | None]

# The elements of a block's largest temporary. A CPU wants it in its cache, and an accelerator wants few launches.
_ON_HOST, _ON_ACCELERATOR = 1 << 19, 1 << 26


def chunks_in_block(elements_in_chunk: int, device: torch.device) -> int:
    return max(1, (_ON_ACCELERATOR if is_accelerator(device.type) else _ON_HOST) // max(elements_in_chunk, 1))


def chunked(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """From `[batch, length, ...]` to `[batch, chunks, size, ...]`. Zeros fill the last chunk, and change no state."""
    count = max(1, -(-x.shape[1] // size))
    if missing := count * size - x.shape[1]:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing))
    return torch.unflatten(x.to(dtype), 1, (count, size))


def unchunked(x: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    x = x.to(dtype).flatten(1, 2)
    return x if x.shape[1] == length else x[:, :length]


def forgetting(log_decay: Tensor, starts: Tensor | None) -> Tensor:
    """`log_decay`, with nothing left of the state where a document starts. `starts` has its leading dims."""
    if starts is None:
        return log_decay
    return log_decay.masked_fill(starts[(..., *[None] * (log_decay.ndim - starts.ndim))], -torch.inf)


def decay_between(log_decay: Tensor, dim: int) -> Tensor:
    """At `[i, j]`, in place of `dim`: what is left after step `i` of what step `j` has added. It is 1 where `j >= i`.

    Each entry has a sum of its own. A difference of running sums would lose digits after a strong decay.
    """
    size, others = log_decay.shape[dim], log_decay.ndim - 1 - dim
    is_later = torch.ones(size, size, dtype=torch.bool, device=log_decay.device).tril(-1)
    return torch.where(is_later[(..., *[None] * others)], log_decay.unsqueeze(dim + 1), 0).cumsum(dim).exp()


def sums_after(x: Tensor, dim: int) -> Tensor:
    """For each step, the sum over the later ones."""
    later = x.narrow(dim, 1, x.shape[dim] - 1).flip(dim).cumsum(dim).flip(dim)
    return F.pad(later, (0, 0) * (x.ndim - 1 - dim) + (0, 1))


def _blocks(tensors: Sequence[Tensor | None], steps: Steps) -> Iterator[list[Any]]:
    pieces = {
        n: x.split(step, 1) for n, (x, step) in enumerate(zip(tensors, steps, strict=True)) if step and x is not None
    }
    for block in range(max(map(len, pieces.values()), default=1)):
        yield [pieces[n][block] if n in pieces else x for n, x in enumerate(tensors)]


def _joined(pieces: Tensors) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat([*pieces], 1)


class _InBlocks(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensors], steps: Steps, *tensors: Any) -> tuple[Tensor, ...]:
        with torch.autocast(tensors[0].device.type, enabled=False):
            results = [function(*block) for block in _blocks(tensors, steps)]
        ctx.function, ctx.steps, ctx.sizes = function, steps, [x.shape[1] for x in results[0]]
        ctx.save_for_backward(*tensors)
        return tuple(_joined(pieces).contiguous().detach() for pieces in zip(*results, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted, again = ctx.saved_tensors, ctx.needs_input_grad[2:], torch.is_grad_enabled()
        steps = [*compress(ctx.steps, wanted)]
        found: list[list[Tensor]] = [[] for _ in steps]
        with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            for block, own in zip(_blocks(tensors, ctx.steps), _blocks(gradients, ctx.sizes), strict=True):
                # One tensor may stand at two places, each of which needs its own gradient.
                block = [
                    x if x is None else x.view_as(x) if again else x.detach().requires_grad_(each)
                    for x, each in zip(block, wanted, strict=True)
                ]
                pairs = [(x, g) for x, g in zip(ctx.function(*block), own, strict=True) if x.requires_grad]
                inputs = [*compress(block, wanted)]
                results, seeds = [x for x, _ in pairs], [g for _, g in pairs]
                pieces = torch.autograd.grad(results, inputs, seeds, create_graph=again, materialize_grads=True)
                for kept, piece, step in zip(found, pieces, steps, strict=True):
                    kept.append(piece if step or not kept else kept.pop() + piece)
        return None, None, *(_joined(found.pop(0)) if each else None for each in wanted)


def in_blocks(function: Callable[..., Tensors], *arguments: tuple[Tensor | None, int | None]) -> Tensors:
    """`function` on blocks of its arguments, with its results joined along dim 1. Only the arguments are saved.

    Each argument comes with the length of its blocks along dim 1, or with None if all blocks get the whole.
    """
    tensors, steps = zip(*arguments, strict=True)
    results: Tensors = _InBlocks.apply(function, steps, *tensors)
    return results

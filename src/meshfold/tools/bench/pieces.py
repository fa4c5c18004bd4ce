"""`across` on local logits, against a vocabulary-parallel loss written by hand in the manner of Megatron."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from meshfold._across import across
from meshfold.tools.bench.race import Contender, Row, race, require_agreement
from meshfold.tools.bench.sharded import Arena


class _ByHand(torch.autograd.Function):
    """Three all-reduces, and the probabilities are kept for the backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        dist.all_reduce(peak := logits.max(1, keepdim=True).values, dist.ReduceOp.MAX)
        shifted, words = logits - peak, logits.shape[1]
        column = labels[:, None] - dist.get_rank() * words
        is_own = (column >= 0) & (column < words)
        column = column * is_own
        dist.all_reduce(picked := shifted.gather(1, column) * is_own)
        dist.all_reduce(total := shifted.exp_().sum(1, keepdim=True))
        ctx.save_for_backward(shifted.div_(total), column, is_own)
        return (total.log() - picked).mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        chances, column, is_own = ctx.saved_tensors
        return chances.scatter_add_(1, column, -is_own.to(chances.dtype)).mul_(gradient / len(chances)), None


def _steps(count: int, loss: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> list[Tensor]:
    for _ in range(count):
        value = loss(leaf := logits.detach().requires_grad_(), labels)
        (gradient,) = torch.autograd.grad(value, leaf)
    return [value, gradient]


def measured(arena: Arena) -> Iterator[Row]:
    settings, ranks = arena.settings, arena.mesh.size()
    losses: dict[str, Callable[..., Tensor]] = {"by hand": _ByHand.apply}
    losses["across"] = across(None, F.cross_entropy, dims=(-1, None))
    for rows, words, count in (512, 65536, 1), (8, 1024, max(200 // settings.shrink, 1)):
        logits = settings.randn(rows, words // ranks) + dist.get_rank()
        labels = torch.randint(logits.shape[1] * ranks, (len(logits),), device=logits.device)
        calls = {name: partial(_steps, count, loss, logits, labels) for name, loss in losses.items()}
        require_agreement("across", calls["across"](), calls["by hand"]())
        seconds = race({name: Contender(call) for name, call in calls.items()}, settings.rounds, arena.wait)
        times = {f"{name} seconds": each / count for name, each in seconds.items()}
        work = f"[{len(logits)}, {logits.shape[1] * ranks}]"
        yield {"cross entropy + backward": work, **times, "ratio": seconds["by hand"] / seconds["across"]}

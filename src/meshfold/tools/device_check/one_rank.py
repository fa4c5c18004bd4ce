"""Time what the first of 8 ranks does by itself, with collectives that move nothing, and what the planner assumes.

Ranks that share a device wait for each other. This one has the device and the interpreter to itself, as in a real job.
Its results are meaningless, and other stages check the values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.profiler import ProfilerActivity, profile

import meshfold
from meshfold._torch.comm import groups
from meshfold.tools.bench.race import Contender, Settings, race
from meshfold.tools.device_check.hot_ops import LARGE, Function
from meshfold.tools.device_check.paths import PYTORCH_OPS, never_resharding, taking
from meshfold.tools.device_check.workers import Record, Seat
from meshfold.tools.simulation import first_ranks

RANKS = 8
OPS = ("softmax", "var", "logsumexp", "argmax", "layer_norm", "rms_norm", "topk", "cross_entropy")

_CALLS_IN_A_ROW = 5
_SLOWEST_SHOWN, _LONGEST_NAME = 12, 200


def _seconds(call: Callable[[], Any], settings: Settings, in_a_row: int = _CALLS_IN_A_ROW) -> float:
    def calls() -> None:
        for _ in range(in_a_row):
            call()

    return race({"": Contender(calls)}, settings.rounds, settings.wait)[""] / in_a_row


def _on_the_gpu(call: Callable[[], Any]) -> Record:
    """The time for which a call keeps the GPU busy, and what takes most of it."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = [each for each in profiler.events() or () if each.device_type.name == "CUDA"]
    kernels = sorted(((each.device_time / 1e6, each.name[:_LONGEST_NAME]) for each in events), reverse=True)
    busy = sum(seconds for seconds, _ in kernels)
    return {"busy_seconds": busy, "gpu_kernels": len(kernels), "slowest": kernels[:_SLOWEST_SHOWN]}


def _step(function: Function, args: Sequence[Tensor]) -> None:
    if (result := function(*args)).requires_grad:
        torch.autograd.grad(result, [x for x in args if x.requires_grad], result.detach())


def timing(settings: Settings, op: str, paths: Sequence[str], shard: tuple[int, int], seat: Seat) -> Record:
    """Forward and backward in bfloat16. `eager` is PyTorch's op on a plain tensor of the shard's size."""
    hot, contenders = LARGE[op], {}
    args = hot.arguments(*shard, torch.bfloat16, settings.device)
    with (
        groups.imagined_mesh([RANKS], None),
        meshfold.enabled(),
        never_resharding(),
        torch.autograd.set_multithreading_enabled(False),  # the imagined world belongs to this thread
    ):
        mesh, pairs = first_ranks((RANKS,), settings.device), zip(args, hot.placements(), strict=True)
        shards = [DTensor.from_local(x.detach(), mesh, placed).requires_grad_(x.requires_grad) for x, placed in pairs]
        for who in ("eager", *paths):
            step = partial(_step, hot.function, args if who == "eager" else shards)
            with taking(PYTORCH_OPS if who == "eager" else who, settings.shrink):
                contenders[who] = {"seconds": _seconds(step, settings)}
                contenders[who] |= _on_the_gpu(step) if settings.device == "cuda" else {}
    return {"contenders": contenders}


def prices(settings: Settings, shard: tuple[int, int], seat: Seat) -> Record:
    """The planner's three prices for one device."""
    tiny, large = (torch.randn(shape, device=settings.device) for shape in ((8,), shard))
    square = torch.randn(side := min(shard), side, device=settings.device).bfloat16()
    return {
        "launch_seconds": _seconds(tiny.neg, settings, in_a_row=1000),
        "memory_bytes_a_second": 2 * large.nbytes / _seconds(large.clone, settings),
        "flops_a_second": 2 * side**3 / _seconds(partial(torch.mm, square, square), settings),
    }

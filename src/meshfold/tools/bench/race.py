"""Time contenders in turn, and report them."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch

Row = dict[str, Any]  # of a table. A column's name ends in its unit: seconds, bytes or ratio

_LEAST_SHARE = 1e-5  # A gradient that is this much smaller than another is mostly rounding, in one process too.


class Settings(NamedTuple):
    device: str
    rounds: int
    shrink: int  # divides the sizes

    def wait(self) -> None:
        if self.device != "cpu":
            torch.accelerator.synchronize()

    def randn(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """The longest dim shrinks."""
        sizes = list(shape)
        sizes[sizes.index(max(sizes))] = max(max(sizes) // self.shrink // 2 * 2, 2) if self.shrink > 1 else max(sizes)
        return torch.randn(sizes, device=self.device).to(dtype)


class Contender(NamedTuple):
    call: Callable[[], Any]
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


def race(contenders: Mapping[str, Contender], rounds: int, wait: Callable[[], Any]) -> dict[str, float]:
    """The median seconds of each. An untimed call comes before each timed one."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (call, context) in contenders.items():
            with context():
                call()
                wait()
                started = time.perf_counter()
                call()
                wait()
                seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in seconds.items()}


def peak_bytes(call: Callable[[], Any], device: str = "cpu") -> int:
    """The most that the allocator hands out during a call. Unlike a `Meter`, it sees inside library ops."""
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        call()
        return torch.accelerator.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    changes = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.name() == "[memory]")
    return int(max(accumulate((change for _, change in changes), initial=0)))


def tensors_of(result: Any) -> list[Tensor]:
    return [x for x in dispatch.tree_flatten(result)[0] if isinstance(x, Tensor)]


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Errors are measured against the size of the whole tensor, unless that is lost beside the largest one."""
    least = _LEAST_SHARE * max((float(x.detach().float().norm()) for x in theirs if x.is_floating_point()), default=0)

    def close(a: Tensor, b: Tensor) -> bool:
        if not a.is_floating_point():
            return torch.equal(a, b)
        tolerance = 1e-3 if a.element_size() > 2 else 5e-2
        return bool(torch.dist(a.float(), b.float()) <= tolerance * b.float().norm().clamp(min=least))

    return all(a.shape == b.shape and close(a.detach(), b.detach()) for a, b in zip(ours, theirs, strict=True))


def require_agreement(work: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    if not agree(ours, theirs):
        raise AssertionError(f"{work}: meshfold's result is not that of PyTorch")

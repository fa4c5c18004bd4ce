"""Ranks as threads of this process: real DTensors and collectives, with no cluster."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshfold._torch.comm import groups

MeshShape = tuple[int, ...]

_SECONDS_FOR_JOB = 300  # only for a rank that is stuck outside a collective: others are found at once
_SECONDS_BETWEEN_LOOKS = 0.1


class HangError(RuntimeError):
    """A rank was still waiting for the others when they had stopped."""


class Ranks(Protocol):
    def run(self, mesh_shape: MeshShape, job: Callable[[DeviceMesh], Any]) -> list[Any]:
        """What `job` returned or raised on each rank of a mesh, in row-major order."""


def first_ranks(shape: MeshShape, device: str = "cpu") -> DeviceMesh:
    """A mesh of the first ranks. All ranks must call this, whether they are in it or not."""
    return DeviceMesh(device, torch.arange(math.prod(shape)).view(shape))


def _stuck_among(jobs: Sequence[Future[Any]]) -> set[Future[Any]]:
    """Wait until each job has ended, or waits for a rank that will never come. A slow rank is not stuck."""
    deadline = time.monotonic() + _SECONDS_FOR_JOB
    while running := wait(jobs, _SECONDS_BETWEEN_LOOKS).not_done:
        # The first rank does a collective's copies. If the device fails there, the others would wait for ever.
        device_failed = any(isinstance(each.exception(), torch.AcceleratorError) for each in jobs if each.done())
        if device_failed or groups.ranks_in_open_collectives() >= len(running) or time.monotonic() > deadline:
            break
    return running


class _Threads:
    def __init__(self, threads: Sequence[ThreadPoolExecutor], mesh_shapes: Sequence[MeshShape], device: str) -> None:
        self._threads, store = threads, dist.HashStore()  # type: ignore[attr-defined]
        gpu = torch.cuda.current_device() if device == "cuda" else None

        def join(rank: int) -> dict[MeshShape, DeviceMesh]:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # or DeviceMesh would deal out GPUs, whose streams nothing here orders
            dist.init_process_group("threaded", rank=rank, world_size=len(threads), store=store)
            torch.autograd.set_multithreading_enabled(False)  # or all ranks would wait on a GPU's one backward thread
            return {shape: first_ranks(shape, device) for shape in mesh_shapes}

        self._meshes = [joined.result() for joined in [thread.submit(join, n) for n, thread in enumerate(threads)]]

    def run(self, mesh_shape: MeshShape, job: Callable[[DeviceMesh], Any]) -> list[Any]:
        jobs = [
            self._threads[rank].submit(job, self._meshes[rank][mesh_shape]) for rank in range(math.prod(mesh_shape))
        ]
        stuck: set[Future[Any]] = set(jobs)
        try:
            stuck = _stuck_among(jobs)
        finally:
            if stuck:
                with groups.interrupting_collectives():
                    wait(jobs, _SECONDS_FOR_JOB)
        return [HangError("it hangs") if each in stuck else each.exception() or each.result() for each in jobs]


@contextmanager
def simulated_ranks(mesh_shapes: Sequence[MeshShape], device: str = "cpu") -> Iterator[Ranks]:
    """While this is open, `torch.distributed` belongs to the simulation; any real group comes back afterwards."""
    groups.make_overloads()
    with groups.threaded_world(), ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(max(map(math.prod, mesh_shapes)))]
        ranks = _Threads(threads, mesh_shapes, device)
        try:
            yield ranks
        finally:
            wait([thread.submit(dist.destroy_process_group) for thread in threads])

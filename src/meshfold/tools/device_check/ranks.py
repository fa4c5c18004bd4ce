"""The ranks that a worker runs on: its own threads, or the processes of its team."""

import datetime
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import meshfold
from meshfold.tools.device_check.workers import Seat
from meshfold.tools.launch import use_loopback
from meshfold.tools.shards import Piece
from meshfold.tools.simulation import MeshShape, Ranks, first_ranks, simulated_ranks
from meshfold.tools.trial import Observation

SIMULATED_MESHES: tuple[MeshShape, ...] = ((2,), (4,), (2, 2))

_COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=60)

_until_exit = ExitStack()


def _on_cpu(seen: Observation) -> Observation:
    """A pickled CUDA tensor would open a context on its sender's GPU."""
    moved = {name: x._replace(local=x.local.cpu()) for name, x in seen.values.items() if isinstance(x, Piece)}
    return replace(seen, values=seen.values | moved)


def _take_gpu(seat: Seat) -> None:
    """NCCL refuses two ranks on one GPU of a host. As hosts of their own, they talk over loopback sockets."""
    if seat.size > (gpus := torch.cuda.device_count()):
        os.environ["NCCL_HOSTID"] = f"{seat.folder.name}-{seat.rank}"
        os.environ["NCCL_NET"] = "Socket"
    torch.cuda.set_device(seat.rank % gpus)


class _Processes:
    """Each process runs the trial, and then learns what all others saw."""

    def __init__(self, device: str, seat: Seat) -> None:
        use_loopback()
        if device == "cuda":
            _take_gpu(seat)
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            init_method=(seat.folder / "store").as_uri(),
            rank=seat.rank,
            world_size=seat.size,
            timeout=_COLLECTIVE_TIMEOUT,
        )
        self.mesh = first_ranks((seat.size,), device)
        self._observers = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)

    def run(self, mesh_shape: MeshShape, job: Callable[[DeviceMesh], Any]) -> list[Any]:
        assert mesh_shape == self.mesh.shape
        # An error ends the task at once, since the others may be inside a collective.
        own, seen = _on_cpu(job(self.mesh)), [None] * self.mesh.size()
        dist.all_gather_object(seen, own, self._observers)
        return seen


@cache
def ranks_at(seat: Seat, device: str) -> Ranks:
    """Set this process up for good, with meshfold enabled. Call it before anything touches the device."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN would round float32 to 10 bits, more than checks allow
    torch.backends.cudnn.deterministic = True  # replicas must have the same bits
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "meshfold runs PyTorch ops")  # instead of a kernel that did not compile
    meshfold.enable()
    if seat.size > 1:
        return _Processes(device, seat)
    return _until_exit.enter_context(simulated_ranks(SIMULATED_MESHES, device))


def mesh_at(seat: Seat, device: str) -> DeviceMesh:
    """The mesh of a team's processes, for a task that each of them runs as a script."""
    ranks = ranks_at(seat, device)
    assert isinstance(ranks, _Processes)
    return ranks.mesh

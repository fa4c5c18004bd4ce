"""Average many tensors over the ranks in place, a few large collectives at a time, while other work goes on."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold._torch.comm import collectives
from meshfold.folds import compute_dtype
from meshfold.mesh.comm.communicator import Communicator, mechanism

BUCKET_BYTES = 25 << 20
_MOST_UNDER_WAY = 2  # Each holds a copy of its tensors.


class _UnderWay(NamedTuple):
    tensors: Sequence[Tensor]
    flat: Tensor
    wait: Callable[[], object]


class Buckets:
    """All ranks must add tensors of the same shapes, in the same order."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._mesh_dims = comm, [m for m, ranks in enumerate(comm.shape) if ranks > 1]
        self._open: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
        self._open_bytes, self._under_way = 0, deque[_UnderWay]()
        self._known: set[int] = set()

    def add(self, key: int, x: Tensor) -> None:
        if not self._mesh_dims:
            return
        if x.nbytes >= BUCKET_BYTES:
            self._start([x])
        else:
            self._open.setdefault((x.dtype, x.device), {})[key] = x
            self._open_bytes += x.nbytes
            if self._open_bytes >= BUCKET_BYTES:
                self._start_open()
        self._known.add(key)

    def take_back(self, key: int) -> None:
        """The tensor that was added under `key` is about to change, and will then be added again."""
        if key in self._known:
            self._known.remove(key)
            if bucket := next((each for each in self._open.values() if key in each), None):
                self._open_bytes -= bucket.pop(key).nbytes
            else:
                self._wait(0)

    def finish(self) -> None:
        self._start_open()
        self.abandon()

    def abandon(self) -> None:
        """Wait for what is under way, and leave the other tensors as they are."""
        self._open, self._open_bytes = {}, 0
        self._known.clear()
        self._wait(0)

    def _start_open(self) -> None:
        buckets, self._open, self._open_bytes = self._open.values(), {}, 0
        for bucket in filter(None, buckets):
            self._start([*bucket.values()])

    @mechanism("averaging gradients")
    @torch.no_grad()
    def _start(self, tensors: Sequence[Tensor]) -> None:
        self._wait(_MOST_UNDER_WAY - 1)
        flat = collectives.flattened(tensors)
        # On the CPU, as everywhere in meshfold, 16-bit numbers are added up in 32 bits.
        flat = flat if self._comm.prices.is_accelerator else flat.to(compute_dtype(flat.dtype))
        for mesh_dim in self._mesh_dims[:-1]:
            self._comm.start_average(flat, mesh_dim)()
        self._under_way.append(_UnderWay(tensors, flat, self._comm.start_average(flat, self._mesh_dims[-1])))

    @torch.no_grad()
    def _wait(self, left: int) -> None:
        while len(self._under_way) > left:
            tensors, flat, wait = self._under_way.popleft()
            wait()
            if flat.untyped_storage() is not tensors[0].untyped_storage():
                collectives.unflatten_into(tensors, flat)

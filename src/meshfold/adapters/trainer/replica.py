"""The ranks that stand in for one process of a data-parallel run, and how they stay alike."""

import copy
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterDataPipe

Value = TypeVar("Value")


class Replica:
    """Rank r is in replica `r // ranks`, so that a replica's heavy traffic stays within a host."""

    def __init__(self, device: torch.device, ranks: int) -> None:
        self.device, self.count = device, dist.get_world_size() // ranks
        self.index, place = divmod(dist.get_rank(), ranks)
        grid = init_device_mesh(device.type, (self.count, ranks), mesh_dim_names=("replica", "input"))
        self.mesh, self._one_of_each = grid["input"], grid.get_group("replica")
        self.is_first_rank = place == 0

    def from_first_rank(self, make: Callable[[], Value]) -> Value:
        """Only the replica's first rank calls `make`. All of its ranks get the result, or raise."""
        group, message = self.mesh.get_group(), [None, None]
        if not self.is_first_rank:
            dist.broadcast_object_list(message, group=group, group_src=0)
            if message[1]:
                raise RuntimeError(f"the first rank of this replica raised {message[1]}")
            return message[0]  # type: ignore[return-value]
        try:
            value = make()
        except Exception as error:
            dist.broadcast_object_list([None, f"{type(error).__name__}: {error}"], group=group, group_src=0)
            raise
        dist.broadcast_object_list([value, None], group=group, group_src=0)
        return value

    def share_generators(self) -> None:
        """A trainer's own code may draw noise outside the model, where nothing else would keep the ranks alike."""
        device = None if self.device.type == "cpu" else torch.get_device_module(self.device)

        def states() -> tuple[Any, ...]:
            return random.getstate(), np.random.get_state(), torch.get_rng_state(), device and device.get_rng_state()

        of_python, of_numpy, of_host, of_device = self.from_first_rank(states)
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_host)
        if device:
            device.set_rng_state(of_device)

    def gather(self, x: Tensor) -> Tensor:
        """Join the replicas' tensors along the first dim."""
        x = torch.atleast_1d(whole(x)).contiguous()
        parts = [torch.empty_like(x) for _ in range(self.count)]
        dist.all_gather(parts, x, self._one_of_each)
        return torch.cat(parts)


def whole(x: Value) -> Value | Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


class StateOfReplica:
    """accelerate's state, with other values for `num_processes` and perhaps `process_index`.

    All else is the real state's, so there is still one main process.
    """

    def __init__(self, state: Any, replica: Replica, takes_index: bool) -> None:
        self.real: Any = state.real if isinstance(state, StateOfReplica) else state
        self.num_processes = replica.count
        self.process_index = replica.index if takes_index else state.process_index

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.real,)  # Saved arguments must open without meshfold.


class RelayedLoader:
    """A loader that only a replica's first rank reads. The others get its batches.

    That keeps them alike whatever the dataset or collator draws, and starts no workers on the other ranks.
    """

    def __init__(self, loader: "DataLoader[Any]", replica: Replica) -> None:
        self._loader, self._replica = loader, replica

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._loader)  # accelerate's wrapper reports this as its own class.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # To start reading a DataPipe is a collective of all ranks.
        reads = self._replica.is_first_rank or isinstance(self._loader.dataset, IterDataPipe)
        return self._relayed(iter(self._loader if reads else ()))

    def _relayed(self, batches: Iterator[Any]) -> Iterator[Any]:
        from accelerate.utils import recursively_apply

        def read() -> list[Any]:
            for batch in batches:
                return [recursively_apply(_fit_to_pickle, batch)]
            return []

        while found := self._replica.from_first_rank(read):
            yield found[0]


def _fit_to_pickle(x: Tensor) -> Tensor:
    """A pickle holds a view's whole base, and opens on the sender's device."""
    return x.to("cpu", copy=x.untyped_storage().nbytes() > x.nbytes)

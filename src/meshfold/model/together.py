"""Start a forward on all ranks together: with the same batch, and with the first rank's random numbers."""

import hashlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, hook, stack
from meshfold._torch.comm import data_parallel
from meshfold._torch.lazy.identity import without_transforms
from meshfold.dtensor.boundary import communicator
from meshfold.dtensor.plain import equality
from meshfold.engine.arguments import Args, Kwargs
from meshfold.model import trees
from meshfold.model.ranks import is_pretence, ranks_of


class _Source(NamedTuple):
    """One of the process's random generators."""

    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    draw: Callable[[], object]


def _of_torch(device: torch.device) -> _Source:
    generator = dispatch.default_generator(device)
    return _Source(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        lambda: torch.rand((), generator=generator, device=generator.device),
    )


def _of_library(get: Callable[[], Any], put: Callable[[Any], object], draw: Callable[[], object]) -> _Source:
    return _Source(lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)), draw)


_OF_LIBRARIES = (
    _of_library(random.getstate, random.setstate, random.random),
    _of_library(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.random),
)


def _device(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type in ("cpu", "meta") or is_pretence(mesh):
        return torch.device("cpu")
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())


class Noise:
    """The ranks of one mesh, which are one replica of the model."""

    def __init__(self, mesh: DeviceMesh, data_parallel_ranks: set[int]) -> None:
        self._mesh, self._others = mesh, data_parallel_ranks - ranks_of(mesh) and data_parallel_ranks
        self._device = _device(mesh)
        self._sources = [*map(_of_torch, dict.fromkeys([self._device, torch.device("cpu")])), *_OF_LIBRARIES]
        self._needs_own_stream: bool | None = None if self._others and not is_pretence(mesh) else False

    def _is_seeded_like_first_replica(self) -> bool:
        """Each replica asks once, whenever it first trains. The first one waits for nobody."""
        store, ranks = data_parallel.default_store(), sorted(self._others)
        subject = f"meshfold seed of {hashlib.blake2b(str(ranks).encode(), digest_size=8).hexdigest()}"
        key = f"{subject} {store.add(f'{subject} asked by {dist.get_rank()}', 1)}"
        seed = str(dispatch.default_generator(self._device).initial_seed()).encode()
        if dist.get_rank() == ranks[0]:
            store.set(key, seed)
        return ranks[0] not in ranks_of(self._mesh) and store.get(key) == seed

    @stack.entrance
    def _agree(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, states: list[bytes]) -> list[bytes]:
        comm = communicator(self._mesh)
        with hook.unhooked():
            plain = [x for x in trees.tensors((args, kwargs)) if not isinstance(x, DTensor)]
            equality.enter(equality.notes_of(stack.function_name(func), _readable(plain), self._mesh), [self._mesh])
        return comm.start_together(states)

    @contextmanager
    def shared(self, func: Callable[..., Any], args: Args, kwargs: Kwargs, is_training: bool = False) -> Iterator[None]:
        """Raise on all ranks unless they make the same call. Inside, all draw the first rank's numbers.

        Afterwards each rank has its own seeds again. A generator that the call has used has moved on.
        """
        with dispatch.unobserved(), without_transforms():
            own = [source.get() for source in self._sources]
        with without_transforms():
            lent = self._agree(func, args, kwargs, own)
        with dispatch.unobserved(), without_transforms():
            for source, old, new in zip(self._sources, own, lent, strict=True):
                if new != old:
                    source.set(new)
            if is_training and self._needs_own_stream is None:
                self._needs_own_stream = self._is_seeded_like_first_replica()
            if is_training and self._needs_own_stream:
                # Only the device's generator changes. The others may choose layers, which FSDP2 needs to be alike.
                salt = min(ranks_of(self._mesh)).to_bytes(8)
                seed = int.from_bytes(hashlib.blake2b(lent[0], digest_size=7, salt=salt).digest())
                dispatch.default_generator(self._device).manual_seed(seed)
                lent = [self._sources[0].get(), *lent[1:]]
        try:
            yield
        finally:
            with dispatch.unobserved(), without_transforms():
                for source, old, new in zip(self._sources, own, lent, strict=True):
                    if new != old:
                        has_drawn = source.get() != new
                        source.set(old)
                        if has_drawn:
                            source.draw()


def _readable(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.numel() and not x.is_meta and not dispatch.is_transformed(x)]

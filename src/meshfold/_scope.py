"""The call of a model from `shard_input` that this thread is in, as one value that all layers read."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch.distributed.device_mesh import DeviceMesh


@dataclass(eq=False)
class Scope:
    """Each forward has its own. A checkpoint enters that again when it recomputes."""

    mesh: DeviceMesh
    low_memory: bool
    listening: Callable[[], AbstractContextManager[object]]  # Inside, meshfold also sees calls on plain tensors.
    checked: dict[int, tuple[Callable[[], object], int]] = field(default_factory=dict)  # tensors and versions, by id
    # DTensor's hook tries these handlers first, by the function that is called. Each may give NotImplemented.
    handlers: Mapping[Callable[..., Any], Callable[..., Any]] = field(default_factory=dict)

    @contextmanager
    def entered(self) -> Iterator[None]:
        before = running.set(self)
        try:
            with self.listening():
                yield
        finally:
            running.reset(before)


running = ContextVar[Scope | None]("running", default=None)

"""Collectives that tracers can follow, on process groups given by name."""

import atexit
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives

_CPU = torch.device("cpu")
_SECONDS_AT_EXIT = 0.05


@cache
def _op(name: str) -> Callable[..., Tensor]:
    found: Callable[..., Tensor] = getattr(torch.ops._c10d_functional, name).default._op
    return found


def _start(name: str, *args: object) -> Callable[[], Tensor]:
    """Gives a function that waits for the result."""
    return partial(_unrecorded, _op("wait_tensor"), _unrecorded(_op(name), *args))


def _unrecorded(op: Callable[..., Tensor], data: Any, *args: object) -> Tensor:
    """The derivatives of these ops are written in Python, and cost more than the op even where none is wanted."""
    if data.requires_grad:
        return op(data, *args)
    with torch._C._AutoDispatchBelowAutograd():
        return op(data, *args)


def all_reduce(data: Tensor, reduction: str, group: str) -> Tensor:
    return _start("all_reduce", data, reduction, group)()


def start_average(data: Tensor, group: str) -> Callable[[], Tensor]:
    """In place."""
    return _start("all_reduce_", torch.view_as_real(data) if data.is_complex() else data, "avg", group)


def all_gather(data: Tensor, ranks: int, group: str) -> Tensor:
    return _start("all_gather_into_tensor", data, ranks, group)()


def start_all_to_all(data: Tensor, received: list[int], sent: list[int], group: str | None) -> Callable[[], Tensor]:
    return _start("all_to_all_single", data, received, sent, group or process_group(None).group_name)


def recorded_all_to_all(pieces: Tensor) -> Tensor:
    """Among all ranks, as a program written by hand would make it. Autograd follows this."""
    started = _functional_collectives.all_to_all_single_autograd(pieces, None, None, process_group(None))
    found: Tensor = _functional_collectives.wait_tensor(started)
    return found


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    """All their elements in one vector, which may be a view of a single tensor."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def unflatten_into(tensors: Sequence[Tensor], flat: Tensor) -> None:
    """The reverse of `flattened`, which on an accelerator takes one launch for all."""
    torch._foreach_copy_([*tensors], torch._utils._unflatten_dense_tensors(flat, tensors))


def process_group(name: str | None) -> dist.ProcessGroup:
    """None is the default group."""
    c10d = dist.distributed_c10d
    return c10d._get_default_group() if name is None else c10d._resolve_process_group(name)  # type: ignore[arg-type]


def store_of(group: dist.ProcessGroup) -> Any:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: dist.ProcessGroup) -> float | None:
    """The seconds that the group's collectives on the CPU may take, or None if there is no limit."""
    backend: Any = group._get_backend(_CPU)
    return float(backend.options._timeout.total_seconds()) or None


@cache
def let_threads_finish_at_exit() -> None:
    """gloo's thread needs the GIL to free a collective's tensors, and aborts the process if Python is exiting by then.

    Nothing tells when it has done so. It is ready to run, so a few time slices without the GIL are enough.
    """
    atexit.register(time.sleep, _SECONDS_AT_EXIT)

"""PyTorch's stand-in process groups, and how its collectives appear to a dispatch mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from meshfold._torch import dispatch


@contextmanager
def threaded_world() -> Iterator[None]:
    """Inside, each thread may join a process group of the backend "threaded" as a rank of its own."""
    from torch.testing._internal.distributed import multi_threaded_pg

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    try:
        yield
    finally:
        multi_threaded_pg._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


@contextmanager
def interrupting_collectives() -> Iterator[None]:
    """Inside, threaded ranks that wait in a collective get SystemExit."""
    from torch.testing._internal.distributed.multi_threaded_pg import ProcessLocalGroup

    ProcessLocalGroup.exception_handle(None)
    try:
        yield
    finally:
        ProcessLocalGroup.reset()


class Transfer(NamedTuple):
    name: str
    sent: int
    received: int


def _nbytes(data: Any) -> int:
    return sum(x.numel() * x.element_size() for x in dispatch.tree_flatten(data)[0] if isinstance(x, torch.Tensor))


def transfer(op: dispatch.Overload, args: tuple[Any, ...]) -> Transfer | None:
    """What this rank moves in a functional collective, by the usual ring algorithms. None for any other op."""
    namespace, _, name = dispatch.op_name(op).partition("::")
    if namespace not in ("_c10d_functional", "_dtensor") or not name.startswith(
        ("all_", "reduce_", "shard_", "broadcast")
    ):
        return None
    group = (
        args[-1] if isinstance(args[-1], dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(args[-1])
    )
    size, ranks = _nbytes(args[0]), group.size()
    if name == "all_to_all_single":
        row = size // max(len(args[0]), 1)
        received, sent = (row * (sum(lengths) - lengths[group.rank()]) for lengths in args[1:3])
        return Transfer("all_to_all", sent, received)
    name = name.partition("_into")[0].partition("_tensor")[0].removesuffix("_")
    moved = size * (ranks - 1) * {"all_gather": ranks, "all_reduce": 2}.get(name, 1) // ranks
    return Transfer(name, moved, moved)

"""PyTorch's stand-in process groups, and how its collectives appear to a dispatch mode."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from meshfold._torch import dispatch


@contextmanager
def threaded_world() -> Iterator[None]:
    """Inside, each thread may join a process group of the backend "threaded" as a rank of its own."""
    from torch.testing._internal.distributed import multi_threaded_pg

    # Without a GPU, PyTorch 2.11 keeps a pointer into the first thread that gets here, so that must be no rank's.
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    world = multi_threaded_pg._install_threaded_pg()
    if not hasattr(world, "comms"):  # PyTorch 2.11 needs this to destroy a group, but gives threads none
        world.comms = []
    try:
        yield
    finally:
        multi_threaded_pg._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def make_overloads() -> None:
    """Each is made on first use. If two threads make one at once, the dispatcher may point at the one that is freed."""
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def ranks_in_open_collectives() -> int:
    """How many threaded ranks wait, at one instant, in a collective that some other rank has not entered."""
    from torch.testing._internal.distributed.multi_threaded_pg import ProcessLocalGroup

    def arrivals() -> dict[Any, int]:
        return {each: each._count for each in list(ProcessLocalGroup._cur_coll_on_pgs.values())}

    while (counts := arrivals()) != arrivals():  # counts only grow, so two equal readings are of one instant
        pass
    return sum(count for each, count in counts.items() if count < each._world_size)


@contextmanager
def interrupting_collectives() -> Iterator[None]:
    """Inside, threaded ranks that wait in a collective get SystemExit."""
    from torch.testing._internal.distributed.multi_threaded_pg import ProcessLocalGroup

    ProcessLocalGroup.exception_handle(None)
    try:
        yield
    finally:
        ProcessLocalGroup.reset()


_imagined = itertools.count(1)


@contextmanager
def imagined_mesh(shape: Sequence[int], names: Sequence[str] | None, device: str = "cuda") -> Iterator[DeviceMesh]:
    """The first rank of a mesh of GPUs that do not exist, for tensors on the meta device."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    with threaded_world():
        dist.init_process_group("fake", rank=0, world_size=math.prod(shape), store=FakeStore())
        try:
            mesh = init_device_mesh(device, tuple(shape), mesh_dim_names=tuple(names) if names else None)
            mesh._thread_id, mesh._hash = -next(_imagined), None  # or DTensor's caches would take it for a real one
            yield mesh
        finally:
            dist.destroy_process_group()


@contextmanager
def pretending(ranks: int, rank: int) -> Iterator[None]:
    """This process is one of several CPU ranks, and its collectives send nothing. An all-to-all gives zeros."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def arrived(x: torch.Tensor, received: Sequence[int], *others: object) -> torch.Tensor:
        return x.new_zeros(sum(received), *x.shape[1:])

    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    try:
        with torch.library._scoped_library("_c10d_functional", "IMPL") as library:
            library.impl("all_to_all_single", arrived, "CPU")  # The fake group's own refuses uneven pieces.
            yield
    finally:
        dist.destroy_process_group()


class Transfer(NamedTuple):
    name: str
    sent: int
    received: int


def _nbytes(data: Any) -> int:
    return sum(x.numel() * x.element_size() for x in dispatch.tree_flatten(data)[0] if isinstance(x, torch.Tensor))


# For each collective of `torch.distributed`: its plain name, and the argument that holds what this rank brings.
_DIRECT = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_"], ("all_reduce", 0)),
    **dict.fromkeys(["allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"], ("all_gather", 1)),
    **dict.fromkeys(
        ["reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"], ("reduce_scatter", 1)
    ),
    **dict.fromkeys(["alltoall_", "alltoall_base_"], ("all_to_all", 1)),
    **{f"{name}_": (name, 0) for name in ("broadcast", "reduce", "scatter", "recv")},
    "gather_": ("gather", 1),
    "send": ("send", 0),
}


def _by_ring(name: str, size: int, ranks: int) -> Transfer:
    moved = size * (ranks - 1) * {"all_gather": ranks, "all_reduce": 2}.get(name, 1) // ranks
    return Transfer(name, moved, moved)


def _uneven(data: torch.Tensor, received: Sequence[int], sent: Sequence[int], rank: int) -> Transfer:
    row = math.prod(data.shape[1:]) * data.element_size()
    return Transfer("all_to_all", *(row * (sum(lengths) - lengths[rank]) for lengths in (sent, received)))


def _direct(op: str, args: tuple[Any, ...]) -> Transfer:
    name, brought = _DIRECT[op]
    place = next(n for n, each in enumerate(args) if isinstance(each, torch.ScriptObject))
    group, size = dist.ProcessGroup.unbox(args[place]), _nbytes(args[brought])
    if op == "alltoall_base_" and args[3] and args[4]:
        return _uneven(args[1], args[3], args[4], group.rank())
    if name in ("send", "recv"):
        return Transfer(name, size * (name == "send"), size * (name == "recv"))
    if name not in ("broadcast", "scatter", "reduce", "gather"):
        return _by_ring(name, size, group.size())
    is_root = args[place + 1 + (name == "reduce")] == group.rank()
    moved = size * (group.size() - 1 if is_root else 1)
    return Transfer(name, moved, 0) if is_root == (name in ("broadcast", "scatter")) else Transfer(name, 0, moved)


def is_functional_collective(op: dispatch.Overload) -> bool:
    namespace, _, name = dispatch.op_name(op).partition("::")
    return namespace in ("_c10d_functional", "_dtensor") and name.startswith(("all_", "reduce_", "shard_", "broadcast"))


def arrived(result: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective, once it is complete."""
    waited: torch.Tensor = torch.ops._c10d_functional.wait_tensor(result)
    return waited


def transfer(op: dispatch.Overload, args: tuple[Any, ...]) -> Transfer | None:
    """What this rank moves in a collective, by the usual algorithms. None for any other op."""
    namespace, _, name = dispatch.op_name(op).partition("::")
    if namespace == "c10d" and name in _DIRECT:
        return _direct(name, args)
    if not is_functional_collective(op):
        return None
    group = args[-1]
    group = group if isinstance(group, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(group)
    if name == "all_to_all_single":
        return _uneven(args[0], args[1], args[2], group.rank())
    name = name.partition("_into")[0].partition("_tensor")[0].removesuffix("_")
    return _by_ring("all_to_all" if name == "shard_dim_alltoall" else name, _nbytes(args[0]), group.size())

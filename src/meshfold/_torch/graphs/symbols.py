"""Sizes that torch.compile leaves open. Each is a `SymInt`, with the value of the call being compiled for its hint."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from meshfold._torch import dispatch, dtensor
from meshfold._torch.patches import Patch, replacing, wrapping

Size = Any  # an int or a `SymInt`


def is_open(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def hint(size: Size) -> int:
    """It adds no guard, unless the size depends on values: that raises."""
    return int(size) if not is_open(size) or size.node.hint is None else int(size.node.hint)


def are_same(first: Size, second: Size) -> bool:
    """For all lengths that the graph will serve."""
    if is_open(first) and is_open(second):
        return bool(first.node.expr == second.node.expr)
    return not (is_open(first) or is_open(second)) and int(first) == int(second)


def among(size: Size, known: Iterable[Size]) -> Size | None:
    """The object of which the tracer knows how the graph finds it."""
    return next((each for each in known if are_same(each, size)), None) if is_open(size) else int(size)


def chunk(size: Size, ranks: int, rank: int) -> tuple[Size, Size]:
    """The length and the start of a rank's piece, as `torch.chunk` cuts it.

    The graph's one guard is whether the last piece is empty. That changes plans, and is the same on all ranks.
    """
    most = (size + ranks - 1) // ranks
    if (last := size - most * (ranks - 1)) > 0:
        return last if rank == ranks - 1 else most, most * rank
    start = torch.sym_min(most * rank, size)
    return torch.sym_min(size - start, most), start


def chunking_without_guards() -> Patch:
    """DTensor asks whether the ranks divide a size, and so would need a graph for either answer."""
    stock = Shard.local_shard_size_and_offset

    def size_and_offset(size: Size, ranks: int, rank: Any) -> Any:
        return chunk(size, ranks, rank) if is_open(size) and type(rank) is int else stock(size, ranks, rank)

    return replacing(Shard, "local_shard_size_and_offset", staticmethod(size_and_offset))


def opening_shards() -> Patch:
    """A shard's size is left open whenever the tensor's is. From 12 rows to 13, one of two shards stays the same."""

    def choose(stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
        whole = stock(x, *args, **kwargs)
        if isinstance(x, DTensor) and (shard := getattr(whole, "inner_contexts", {}).get("_local_tensor")):
            pairs = zip(whole.dynamic_sizes, shard.dynamic_sizes, strict=True)
            shard.dynamic_sizes[:] = [outer if inner.name == "STATIC" else inner for outer, inner in pairs]
        return whole

    return wrapping(torch._dynamo.variables.builder, "_automatic_dynamic", choose)


def at_hints(x: Any) -> Any:
    """An argument with numbers for its sizes. A tensor is good only for making a plan."""
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return hint(x) if isinstance(x, torch.SymInt) else float(x)
    if not isinstance(x, Tensor):
        return x
    shape, strides = [*map(hint, x.shape)], tuple(map(hint, x.stride()))
    with dispatch.without_dispatch_modes():
        made = torch.empty((), dtype=x.dtype, device=x.device)
        if isinstance(x, DTensor):
            order = dtensor.strided_means_order(x)
            made = dtensor.wrap(made, dtensor.make_spec(x.device_mesh, x.placements, shape, strides, x.dtype, order))
            return made.requires_grad_(x.requires_grad)
        return made.expand(shape).requires_grad_(x.requires_grad)


def on_whole_tensors(call: Callable[[list[Tensor]], Any], tensors: Sequence[Tensor]) -> Any:
    """The call as one process would trace it, which shows the shapes of its results. The graph gets only its guards."""
    mode = torch._guards.detect_fake_mode()
    assert mode
    with dispatch.without_dispatch_modes(), mode, torch.no_grad():
        return call([torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors])


def real_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """A tracer may have put a stand-in around it."""
    return getattr(mesh, "real_obj", mesh)

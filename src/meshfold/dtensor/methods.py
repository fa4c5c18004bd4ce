"""DTensor's own methods that reach its data, which the hook does not see. Each gets the method that it replaces."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfold._torch import compiling, dispatch, dtensor, hook, stack, watched
from meshfold._torch.saved import selective
from meshfold.dtensor import history
from meshfold.dtensor.boundary import communicator, is_here, layout_of, relayout
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.dispatch import stock as stock_ways
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.dtensor.plain import equality
from meshfold.dtensor.views import copies
from meshfold.folds import is_accelerator

Method = Callable[..., Any]


def _up_to_date(stock: Method, x: DTensor, *args: Any, **kwargs: Any) -> Any:
    if not copies.alive:
        return stock(x, *args, **kwargs)
    with watched.unwatched(x):
        return copies.watch(stock, (x,), {}, lambda: stock(x, *args, **kwargs))


def _read(stock: Method, x: DTensor, *args: Any, **kwargs: Any) -> Any:
    equality.before_read(x)
    return _up_to_date(stock, x, *args, **kwargs)


def _without_offset(method: Method) -> Method:
    """PyTorch tells a wrapper by its null address, which the offset of a view would spoil."""

    def copying(stock: Method, x: torch.Tensor, *args: Any) -> Any:
        if x.storage_offset():
            x = x.detach().clone().requires_grad_(x.requires_grad) if x.is_leaf else x.clone()
        return method(stock, x, *args)

    return copying


def _repr(stock: Method, x: DTensor) -> Any:
    """One rank may print alone, so this neither computes a deferred tensor nor finishes a `Partial` one."""
    if deferred.Deferred.of(x):
        return f"DTensor(deferred {layout_of(x)}, device_mesh={x.device_mesh}, placements={x.placements})"
    return _read(stock, x)


def _to_local(stock: Method, x: DTensor, **kwargs: Any) -> Any:
    deferred.compute([x])
    equality.before_read(x, is_on_host=False)
    return copies.lend(x, _up_to_date(stock, x, **kwargs))


def _redistribute(
    stock: Method,
    x: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> Any:
    mesh = x.device_mesh
    with hook.unhooked():
        fits = placements and is_here(x) and device_mesh in (None, mesh) and len(placements) == mesh.ndim
        if not (
            placements
            and fits
            and all(
                -x.ndim <= getattr(each, "dim", 0) < max(x.ndim, 1) or not hasattr(each, "dim") for each in placements
            )
        ):
            return _up_to_date(stock, x, device_mesh, placements, **options)
        if tuple(placements) != x.placements and (doubts := history.doubts_of([x])):
            equality.enter(doubts, [mesh])
        is_special = isinstance(mesh, GroupMesh) or hasattr(x.placements[0], "split_factor")
        may_be_hard = is_special or mesh.ndim > 1 or x.dtype not in stock_ways.PORTABLE
        is_plain_call = not any(options.values()) and all(getattr(each, "dim", 0) >= 0 for each in placements)
        if may_be_hard and is_plain_call and stock_ways.is_hard_to_move(layout_of(x), tuple(placements)):
            return relayout(x, layout_of(x).placed(placements))
        stock_ways.announce_move(mesh, x.placements, placements, dtensor.local_of(x))
    return _up_to_date(stock, x, device_mesh, placements, **options)


def _redistribute_with_history(stock: Method, x: DTensor, *args: Any, **kwargs: Any) -> Any:
    result = _redistribute(stock, x, *args, **kwargs)
    if not compiling.is_active():
        history.record(stock, (x,), {}, [x], result, history.doubts_of([x]))
    return result


def _full_tensor(stock: Method, x: DTensor, **kwargs: Any) -> Any:
    """What becomes of the result is out of sight, so nothing that it depends on may stay unchecked."""
    x = found.for_reading(x) if (found := deferred.Deferred.of(x)) else x
    result = stock(x, **kwargs)
    if is_here(x) and not dtensor.is_replicated(x) and is_accelerator(x.device_mesh.device_type):
        communicator(x.device_mesh).compare()
    else:
        equality.before_read(x, is_on_host=dtensor.is_on_cpu(x))
    return result


def set_state(x: DTensor, state: Any) -> None:
    """For unpickling. A file holds one rank's shard, and that rank's view of the mesh."""
    dtensor.restore_state(x, state)
    mesh, saved_at = x.device_mesh, x.device_mesh.get_coordinate()
    if not dist.is_initialized() or saved_at is None or (here := dtensor.coordinate_of(mesh, dist.get_rank())) is None:
        return
    if any(old != new and not each.is_replicate() for old, new, each in zip(saved_at, here, x.placements, strict=True)):
        raise RuntimeError(
            f"This DTensor of shape {list(dtensor.shape(x))} is {x.placements}, and was saved with the part of the "
            f"rank at {list(saved_at)} in its mesh. The rank at {list(here)} cannot take that for its own. Save "
            ".full_tensor(), or use torch.distributed.checkpoint."
        )
    if tuple(saved_at) != here:
        dtensor.move_to_this_rank(x)


def flatten(stock: Method, x: DTensor) -> Any:
    """Dynamo calls this when it first sees `x`. A graph that may not break at its use needs a formula's values."""
    must_read = compiling.is_in_frame() and not compiling.may_leave_frame()
    if must_read and getattr(watched.watcher(x), "holds_no_data", False):
        with deferred.needed_by(torch.compile), dispatch.without_dispatch_modes():
            watched.read_for_graph(x)
    return stock(x)


def _entering(own: Method) -> Method:
    @stack.entrance
    def method(func: Method, *args: Any, **kwargs: Any) -> Any:
        if copies.alive and compiling.is_active():
            deferred.before_tracing(args[:1])
        with selective.shielded() if selective.count_modes() else nullcontext():
            return own(func, *args, **kwargs)

    return method


METHODS: dict[str, Method] = {
    name: _entering(own)
    for name, own in {
        "__repr__": _repr,
        "__reduce_ex__": _without_offset(_read),
        "__deepcopy__": _without_offset(_up_to_date),
        "to_local": _to_local,
        "redistribute": _redistribute_with_history,
        "full_tensor": _full_tensor,
    }.items()
}

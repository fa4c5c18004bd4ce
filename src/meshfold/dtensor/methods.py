"""DTensor's own methods that read its data. Each function here gets the method that it replaces."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfold._torch import hook, watched
from meshfold.dtensor import pending, shuffles, view_copies
from meshfold.dtensor.boundary import is_here, layout_of, relayout
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.dtensor.net.stock import PORTABLE, is_hard_to_move

Method = Callable[..., Any]


def _read(stock: Method, x: DTensor, *args: Any, **kwargs: Any) -> Any:
    if not view_copies.alive:
        return stock(x, *args, **kwargs)
    with watched.unwatched(x):
        return view_copies.watch(stock, (x,), {}, lambda: stock(x, *args, **kwargs))


def _to_local(stock: Method, x: DTensor, **kwargs: Any) -> Any:
    shuffles.send([x])
    view_copies.lend(x)
    return _read(stock, x, **kwargs)


def _redistribute(
    stock: Method,
    x: DTensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    **options: Any,
) -> Any:
    mesh = x.device_mesh
    with hook.unhooked():
        is_special = isinstance(mesh, GroupMesh) or hasattr(x.placements[0], "split_factor")
        may_be_hard = is_special or mesh.ndim > 1 or x.dtype not in PORTABLE
        if may_be_hard and placements and is_here(x) and device_mesh in (None, mesh) and not any(options.values()):
            fits = len(placements) == mesh.ndim and all(
                0 <= each.dim < x.ndim for each in placements if hasattr(each, "dim")
            )
            if fits and is_hard_to_move(layout_of(x), tuple(placements)):
                return relayout(x, layout_of(x).placed(placements))
    return _read(stock, x, device_mesh, placements, **options)


METHODS: dict[str, Method] = {
    "__repr__": lambda stock, x: _read(stock, pending.shown(x)),
    "__reduce_ex__": _read,
    "__deepcopy__": _read,
    "to_local": _to_local,
    "redistribute": _redistribute,
}

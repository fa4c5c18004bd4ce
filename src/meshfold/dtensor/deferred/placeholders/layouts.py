"""The placements that a tensor should have so that what is written into it, or meets it, can stay where it is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import is_here, layout_of, layout_on
from meshfold.dtensor.deferred.permuted import shuffle_of
from meshfold.dtensor.deferred.placeholders import calls
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.engine.arguments import Args, Kwargs, canonical, tensors_in
from meshfold.mesh.layout import Layout


class Placing(NamedTuple):
    mesh: DeviceMesh
    layout: Layout


def sharded_among(tensors: Sequence[Tensor]) -> list[DTensor]:
    """The largest first."""
    with hook.unhooked():
        found = [x for x in tensors if isinstance(x, DTensor) and is_here(x) and any(layout_of(x).cuts)]
        return sorted((x for x in found if not isinstance(x.device_mesh, GroupMesh)), key=lambda x: -x.numel())


def _dim_of_base(base: Tensor, view: Tensor, dim: int) -> int | None:
    """The dim of `base`, which is row-major, that is cut when a dim of its view is. Both are on the meta device."""
    span = view.stride(dim) * (view.shape[dim] - 1)
    return next((d for d in range(base.ndim) if base.shape[d] > 1 and base.stride(d) <= span), None)


def _like(operand: DTensor, dim_in_view: Callable[[int], int], base: Tensor, view: Tensor) -> Placing | None:
    mesh, layout = operand.device_mesh, layout_of(operand)
    if (shuffle := shuffle_of(operand)) and view.shape[:1] == shuffle.home.shape[:1]:
        layout = shuffle.home  # Picked rows are going back to where they came from.
    placements, room = list[Placement](), list(base.shape)
    for placement, ranks in zip(layout.placements, mesh.shape, strict=True):
        own, factor = dtensor.sharding(placement) or (None, 1)
        shown = -1 if own is None else dim_in_view(own)
        dim = _dim_of_base(base, view, shown) if 0 <= shown < view.ndim else None
        if own is None or dim is None or room[dim] < ranks:
            placements.append(Replicate())
        else:
            placements.append(dtensor.make_shard(dim, factor if base.shape[dim] == layout.shape[own] else 1))
            room[dim] //= ranks
    found = layout_on(mesh, base.shape, base.dtype, placements)
    return Placing(mesh, found) if any(found.cuts) else None


def _from_the_right(operand: DTensor, base: Tensor, view: Tensor) -> Placing | None:
    return _like(operand, lambda dim: dim + view.ndim - operand.ndim, base, view)


def for_subscript(base: Tensor, view: Tensor, subscript: Any, value: Any) -> Placing | None:
    """For `view[subscript] = value`."""
    kept: list[Any] = []  # the subscript with whole dims for its tensors and lists
    indexed: list[tuple[Any, int]] = []  # each of those, and how many entries come before it
    for entry in subscript if isinstance(subscript, tuple) else (subscript,):
        if calls.is_basic(entry):
            kept.append(entry)
        else:
            indexed.append((entry, len(kept)))
            kept += [slice(None)] * (entry.ndim if isinstance(entry, Tensor) and entry.dtype == torch.bool else 1)
    try:
        box = view[tuple(kept)]
    except (IndexError, ValueError):  # The write itself will raise this.
        return None

    def dim_at(entries: int) -> int:
        """The dim of `box` that follows so many entries."""
        if ... in kept[:entries]:
            return box.ndim - sum(type(each) is not int for each in kept[entries:])
        return sum(type(each) is not int for each in kept[:entries])

    for index, place in indexed:
        if sharded_among(tensors_in(index)) and index.dtype == torch.bool:
            return _like(index, lambda dim: dim_at(place) + dim, base, box)  # noqa: B023
    first, last = (dim_at(indexed[0][1]), dim_at(indexed[-1][1])) if indexed else (box.ndim, -1)
    if sharded_among(tensors_in(value)):

        def dim_in_box(dim: int) -> int:
            from_the_right = dim + box.ndim - value.ndim
            return from_the_right if from_the_right > last or value.ndim == box.ndim else min(dim, first)

        return _like(value, dim_in_box, base, box)
    indices = sharded_among(tensors_in([index for index, _ in indexed]))
    return _like(indices[0], lambda _: first, base, box) if indices else None


def for_write(base: Tensor, view: Tensor, name: str, args: Args, kwargs: Kwargs) -> Placing | None:
    """For a call that writes to `view`, or gives a changed copy of it."""
    named = canonical(kwargs)
    if name == "setitem":
        return for_subscript(base, view, *args[1:])
    if name == "index_put":
        given = dict(zip(("input", "indices", "values"), args, strict=False)) | named
        subscript = tuple(slice(None) if each is None else each for each in given["indices"])
        return for_subscript(base, view, subscript, given["values"])
    if not (operands := sharded_among(tensors_in(*args, *kwargs.values()))):
        return None
    dim = named.get("dim", next((each for each in args[1:] if type(each) is int), 0)) % max(view.ndim, 1)
    if name.startswith("index_") and operands[0].ndim == 1:
        return _like(operands[0], lambda _: dim, base, view)
    if name == "select_scatter":
        return _like(operands[0], lambda own: own + (own >= dim), base, view)
    return _from_the_right(operands[0], base, view)


def beside(like: Tensor, operands: Sequence[Tensor]) -> Placing | None:
    """For a tensor that is only read, beside operands with as many dims."""
    base = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return next((_from_the_right(x, base, base) for x in sharded_among(operands) if x.ndim == like.ndim), None)

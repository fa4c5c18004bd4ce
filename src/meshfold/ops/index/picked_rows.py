"""The calls that leave rows unsent, from `x[index]` until they are picked back (see `dtensor.deferred.permuted`)."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from meshfold import _options
from meshfold._options import NOTABLE_BYTES
from meshfold._torch import compiling, dispatch, dtensor, hook
from meshfold.dtensor import boundary
from meshfold.dtensor.boundary import Entry, Exit, enter, layout_of, leave, on_mesh, relayout
from meshfold.dtensor.deferred import permuted
from meshfold.dtensor.deferred.packing import Packing
from meshfold.dtensor.deferred.permuted import Shuffle, shuffle_of
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.layout import Layout
from meshfold.ops.linalg.grouped_mm import aligned_product

_ROW_BYTES_FOR_EACH_RANK = 32  # every rank gets the whole index, which must cost much less than its share of the rows
_ONLY_IN_PART = ("max", "min", "where", "frexp")  # pointwise in some overloads alone, or with two results
_CASTS = frozenset({"to", "float", "half", "bfloat16", "double", "type_as", "contiguous"})
_PRODUCTS = ("linear", "matmul", "mm")


def _is_list(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 1 and index.dtype in (torch.int64, torch.int32)


def _is_within(index: Tensor, start: int, stop: int) -> bool:
    """If not, the usual way raises the error."""
    return bool(((index >= start) & (index < stop)).all())


def _is_cut_by_rows(x: Tensor) -> bool:
    layout = layout_of(x)
    return bool(layout.cuts[0]) and not (any(layout.cuts[1:]) or layout.is_pending)


def pick(x: DTensor, index: Any) -> Any:
    """`x[index]`, unsent. Only for whole models: a program of DTensors may read the result on one rank alone."""
    if not (
        _options.current.replicate_plain
        and isinstance(index, DTensor)
        and _is_list(index)
        and x.ndim > 1
        and _is_cut_by_rows(x)
    ):
        return NotImplemented
    mesh, row_bytes = x.device_mesh, layout_of(x).resized(0, 1).nbytes
    is_worth_it = len(index) * row_bytes >= NOTABLE_BYTES and row_bytes >= _ROW_BYTES_FOR_EACH_RANK * mesh.size()
    fits = len(x) and index.device_mesh == mesh and _is_cut_by_rows(index) and not isinstance(mesh, GroupMesh)
    if not (is_worth_it and fits) or x.is_meta or compiling.is_active():
        return NotImplemented
    if not _is_within(whole := boundary.whole(index, mesh), -len(x), len(x)):
        return NotImplemented
    shuffle, packing = Shuffle(x, whole), Packing(mesh, layout_of(x))
    rows = torch.ops.aten.index(packing.packed(x), [shuffle.sharded(packing.renumbered(whole[shuffle.places]))])
    return shuffle.restored(shuffle.sharded(rows))


def _home_of(shuffle: Shuffle, x: Tensor) -> Layout:
    """Sharded like the table that the rows came from."""
    stretches = max(cut.split_factor for cut in shuffle.home.cuts[0])
    placements = shuffle.placements if len(x) % stretches else shuffle.home.placements
    return layout_of(x, shuffle.mesh.shape).placed(placements)


def _at_home(shuffle: Shuffle, x: Tensor) -> DTensor:
    return relayout(on_mesh(x, shuffle.mesh), _home_of(shuffle, x))


def _picked_back(shuffle: Shuffle, x: Tensor, index: Any, *others: Any) -> Any:
    if others or not _is_list(index) or 4 * len(index) < len(x):
        return NotImplemented
    slots = _at_home(shuffle, shuffle.slots[_at_home(shuffle, index)])
    packing = Packing(shuffle.mesh, layout_of(slots))
    return packing.unpacked(torch.ops.aten.index(shuffle.stored(x), [packing.packed(slots)]))


def _scattered(shuffle: Shuffle, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    target, dim, index, rows = args
    if not (dim == 0 and _is_list(index) and shuffle_of(rows) is shuffle and len(index) == len(rows)):
        return NotImplemented
    if not (target.ndim and _is_cut_by_rows(target) and target.device_mesh == shuffle.mesh):
        return NotImplemented
    whole, name = boundary.whole(index, shuffle.mesh), function.__name__
    if not _is_within(whole, 0, len(target)) or ("copy" in name and len(whole.unique()) < len(whole)):
        return NotImplemented  # the last write to a place wins
    packing = Packing(shuffle.mesh, layout_of(target))
    index, rows = shuffle.sharded(packing.renumbered(whole[shuffle.places]).to(whole.dtype)), shuffle.stored(rows)
    if (packed := packing.packed(target)) is target:
        return function(target, dim, index, rows, **kwargs)
    written = packing.unpacked(getattr(torch, name.removesuffix("_"))(packed, dim, index, rows, **kwargs))
    return target.copy_(written) if name.endswith("_") else written


def _grouped(shuffle: Shuffle, x: Tensor, matrices: Tensor, offs: Tensor | None = None, **others: Any) -> Any:
    """Each rank's rows still ascend, and so are still in their groups."""
    if any(each is not None for each in others.values()) or not (_is_list(offs) and (x.ndim, matrices.ndim) == (2, 3)):
        return NotImplemented
    assert offs is not None
    source, weights = layout_of(x), layout_of(matrices, shuffle.mesh.shape)
    fits = (len(offs), x.shape[1], x.dtype, offs.dtype) == (*matrices.shape[:2], matrices.dtype, torch.int32)
    if not fits or weights != weights.replicated() or source.has_empty_shard:
        return NotImplemented
    mesh, data = shuffle.mesh, shuffle.sharded(shuffle.stored(x))
    source, places = layout_of(data), dtensor.local_of(shuffle.sharded(shuffle.places))
    summed = weights.placed([Replicate() if each.is_replicate() else Partial() for each in source.placements])
    product = aligned_product(
        enter(data, Entry(source, Exit(mesh, source, source))),
        enter(on_mesh(matrices, mesh), Entry(weights, Exit(mesh, summed, summed))),
        torch.searchsorted(places, boundary.whole(offs, mesh).contiguous(), out_int32=True),
    )
    result = source.resized(1, matrices.shape[2])
    return shuffle.restored(leave([product], [Exit(mesh, result, result)])[0])


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and "_" not in (name[0], name[-1]) else None
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    return name not in _ONLY_IN_PART and any(map(dispatch.is_pointwise, overloads))


def _pointwise(shuffle: Shuffle, function: hook.Function, x: Tensor, args: Args, kwargs: Kwargs) -> Any:
    """An operand with rows of its own is sent to these, if it is much smaller."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    with_rows = [each for each in tensors if each.ndim >= x.ndim and each.shape[: each.ndim - x.ndim + 1] != (1,)]
    if not all(
        (each.ndim, len(each)) == (x.ndim, len(x)) and (shuffle_of(each) is shuffle or 4 * each.numel() <= x.numel())
        for each in with_rows
    ):
        return NotImplemented
    stored = [shuffle.stored(each) if any(each is own for own in with_rows) else each for each in args]
    return shuffle.restored(function(*stored, **kwargs))


def _is_matrix_and_bias(operands: list[Tensor]) -> bool:
    return [each.ndim for each in operands] in ([2], [2, 1])


def _without_sending(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    name, x = getattr(function, "__name__", ""), next((each for each in args if shuffle_of(each)), None)
    if x is None or not (shuffle := shuffle_of(x)) or kwargs.get("inplace") or "out" in kwargs:
        return NotImplemented
    if name.removesuffix("_") in ("index_add", "index_copy") and len(args) == 4:
        return _scattered(shuffle, function, args, kwargs)
    if _is_pointwise(name) and not tensors_in(*kwargs.values()):
        return _pointwise(shuffle, function, x, args, kwargs)
    if x is not args[0] or any(map(shuffle_of, args[1:])):
        return NotImplemented
    if name == "__getitem__":
        return _picked_back(shuffle, *args)
    if function is torch._grouped_mm and len(args) in (2, 3):
        return _grouped(shuffle, *args, **kwargs)
    if name in ("empty_like", "zeros_like") and kwargs.keys() <= {"dtype"}:
        return function(boundary.empty(shuffle.mesh, _home_of(shuffle, x), x.device), *args[1:], **kwargs)
    if name in _CASTS or (name in _PRODUCTS and _is_matrix_and_bias(tensors_in(*args[1:], *kwargs.values()))):
        result = function(data := shuffle.stored(x), *args[1:], **kwargs)
        return x if result is data else shuffle.restored(result) if result.device == x.device else NotImplemented
    dim = kwargs.get("dim", args[2] if len(args) > 2 else 0)
    if name in ("chunk", "split") and dim in (-1, x.ndim - 1) and _is_cut_by_rows(x):
        return tuple(shuffle.restored(each, x) for each in function(shuffle.stored(x), *args[1:], **kwargs))
    return NotImplemented


permuted.handlers.append(_without_sending)

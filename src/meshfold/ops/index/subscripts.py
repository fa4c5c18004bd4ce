"""`x[...]` and `x[...] = value`, taken apart as PyTorch does: first numbers and slices, then tensors."""

import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook
from meshfold.dtensor import partials
from meshfold.dtensor.boundary import is_here, on_mesh
from meshfold.engine.registry import Recipe, op
from meshfold.ops.index import masked, masks
from meshfold.ops.shape.slice_scatter import ASSIGNMENT, assign

_EVERYTHING = slice(None)


Entry = int | slice | Tensor | None


def _entry(given: Any, device: torch.device) -> Any:
    if given is None or given is ... or type(given) in (int, slice):
        return given
    if not isinstance(given, Tensor):
        if hasattr(given, "__index__") and not isinstance(given, bool) and not getattr(given, "ndim", 0):
            return operator.index(given)
        if isinstance(given, str) or not (isinstance(given, bool) or hasattr(given, "__len__")):
            torch.empty(1)[cast(Any, given)]  # raises PyTorch's error
        given = torch.as_tensor(given, device=device)
        return given.long() if given.is_floating_point() else given
    is_number = (
        not given.ndim and given.dtype not in masks.DTYPES and not (given.is_floating_point() or given.is_complex())
    )
    return int(given) if is_number else given


def _dims_taken(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype in masks.DTYPES:
        return entry.ndim
    return 0 if entry is None or entry is ... else 1


def _entries(x: Tensor, subscript: Any) -> list[Entry]:
    """With the ellipsis spelled out, so that they cover all dims."""
    nested = isinstance(subscript, list) and len(subscript) < 32
    if nested and any(each is None or each is ... or isinstance(each, slice | Sequence | Tensor) for each in subscript):
        subscript = tuple(subscript)
    entries = [_entry(each, x.device) for each in (subscript if isinstance(subscript, tuple) else [subscript])]
    if (spare := x.ndim - sum(map(_dims_taken, entries))) < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    place = next((n for n, each in enumerate(entries) if each is ...), len(entries))
    return [*entries[:place], *[_EVERYTHING] * spare, *(each for each in entries[place:] if each is not ...)]


def _by_dim(x: Tensor, entries: Sequence[Entry]) -> list[int | range | None]:
    """An index or a run for each dim of `x`, and None for each new dim. Tensors leave their dims as they are."""
    sizes, found = enumerate(x.shape), list[int | range | None]()
    for entry in entries:
        if not _dims_taken(entry):
            found.append(None)
        for _ in range(_dims_taken(entry)):
            dim, size = next(sizes)
            if isinstance(entry, int) and not -size <= entry < size:
                raise IndexError(f"index {entry} is out of bounds for dimension {dim} with size {size}")
            if isinstance(entry, slice) and entry.step is not None and entry.step <= 0:
                raise ValueError("step must be greater than zero")
            found.append(range(size)[_EVERYTHING if isinstance(entry, Tensor) else cast(slice, entry)])
    return found


def _viewed(x: DTensor, places: Sequence[int | range | None]) -> DTensor:
    """True views come first: they leave less to send."""
    sizes, is_sharded = iter(x.shape), (dtensor.shards(x, dim) for dim in range(x.ndim))
    free: list[int | slice | None] = []
    due: list[tuple[int, int | range]] = []
    for place in places:
        if place is None:
            free.append(None)
        elif (next(is_sharded), place != range(next(sizes))) == (True, True):
            due.append((sum(not isinstance(each, int) for each in free), place))
            free.append(_EVERYTHING)
        else:
            free.append(place if isinstance(place, int) else slice(place.start, place.stop, place.step))
    with hook.unhooked():
        result = x[(*free, ...)]
    for dim, place in reversed(due):
        result = (
            result.select(dim, place)
            if isinstance(place, int)
            else torch.ops.aten.slice(result, dim, place.start, place.stop, place.step)
        )
    return cast(DTensor, result)


def _indices(entries: Sequence[Entry]) -> list[Tensor | None]:
    """For the dims that numbers and slices have left."""
    return [each if isinstance(each, Tensor) else None for each in entries if not isinstance(each, int)]


def _is_whole(entries: Sequence[Entry], places: Sequence[int | range | None]) -> bool:
    return all(isinstance(each, Tensor) or each == _EVERYTHING for each in entries) and None not in places


def _touches_shards(x: Any, subscript: Any) -> bool:
    """A quick test that leaves the commonest calls to DTensor's own views."""
    if not isinstance(x, DTensor):
        return False
    entries, dim = subscript if type(subscript) is tuple else (subscript,), 0
    for n, entry in enumerate(entries):
        if type(entry) is slice or type(entry) is int:
            if entry != _EVERYTHING and dtensor.shards(x, dim):
                return True
            dim += 1
        elif entry is ...:
            dim = dtensor.ndim(x) - sum(each is not None for each in entries[n + 1 :])
        elif entry is not None:
            return True
    return False


@op("__getitem__", when=_touches_shards)
@Recipe
def _get(x: DTensor, subscript: Any) -> Any:
    entries = _entries(x, subscript)
    places = _by_dim(x, entries)
    if masks.are_among(indices := _indices(entries)):
        return masked.read(x if _is_whole(entries, places) else _viewed(x, places), indices)
    if not any(isinstance(each, Tensor) for each in entries):
        return _viewed(x, places)
    viewed = x if _is_whole(entries, places) else _viewed(x, places)
    return torch.ops.aten.index(viewed, masks.as_positions(viewed, entries))


def _as_tensor(value: Any, x: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    number = torch.empty((), dtype=x.dtype, device=x.device)
    number[...] = value
    return number


def _fill_masked(x: DTensor, mask: Tensor, trailing: int, value: Tensor) -> None:
    with hook.unhooked():
        mask, value = on_mesh(mask, x.device_mesh), on_mesh(value, x.device_mesh)
    filled = torch.where(mask.bool()[(..., *[None] * trailing)], value.squeeze().to(x.dtype), partials.settled(x))
    partials.assign(ASSIGNMENT, x, filled)


@op("__setitem__")
@Recipe
def _set(x: DTensor, subscript: Any, value: Any) -> Any:
    if not is_here(x):
        return NotImplemented
    entries, value = _entries(x, subscript), _as_tensor(value, x)
    places = _by_dim(x, entries)
    tensors = [(n, each) for n, each in enumerate(entries) if isinstance(each, Tensor)]
    if not tensors:
        return assign(x, places, value)
    viewed = x if _is_whole(entries, places) else _viewed(x, places)
    (place, first), *others = tensors
    trailing = sum(not isinstance(each, int) for each in entries[place + 1 :])
    fits = first.shape == viewed.shape[: viewed.ndim - trailing][viewed.ndim - trailing - first.ndim :]
    if first.dtype in masks.DTYPES and first.ndim and fits and not others and value.numel() == 1:
        _fill_masked(viewed, first, trailing, value)
    elif masks.are_among(indices := _indices(entries)):
        source = viewed.clone() if partials.is_recorded(viewed, value) else viewed  # the backward may need it
        partials.assign(ASSIGNMENT, viewed, masked.written(source, indices, value))
    else:
        torch.ops.aten.index_put_(viewed, masks.as_positions(viewed, entries), value)
    return None

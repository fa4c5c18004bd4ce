"""The calls that leave rows unsent, from `x[index]` until they are picked back (see `dtensor.deferred.permuted`)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _options
from meshfold._options import NOTABLE_BYTES
from meshfold._torch import dispatch, dtensor, hook, stack
from meshfold.dtensor import boundary
from meshfold.dtensor.boundary import is_here, layout_of, on_mesh, relayout
from meshfold.dtensor.deferred import lookup
from meshfold.dtensor.deferred.base import STARTS, at_once
from meshfold.dtensor.deferred.packing import Packing, is_cut_by_rows
from meshfold.dtensor.deferred.permuted import Permuted, Piece, Reorderable, Shuffle, first_shuffle, shuffle_of
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs, canonical, replaced, tensors_in
from meshfold.mesh.layout import Layout
from meshfold.ops.index import edges, row_pieces
from meshfold.ops.index.rowwise import RowWise, declaration_of, row_wise
from meshfold.ops.linalg.grouped_mm import fits_rows, of_stored_rows

_ROW_BYTES_FOR_EACH_RANK = 32  # every rank gets the whole index, which must cost much less than its share of the rows
_MUCH = 4  # An operand that is this many times smaller than the rows is sent to them.


def _is_list(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 1 and index.dtype in (torch.int64, torch.int32)


def _is_within(index: Tensor, start: int, stop: int) -> bool:
    """If not, the usual way raises the error. A device asserts it instead, so that the host need not wait."""
    holds = ((index >= start) & (index < stop)).all()
    if not index.is_cpu:
        dispatch.assert_on_device(holds, "meshfold: an index is out of bounds")
    return not index.is_cpu or bool(holds)


def _has_ordered_repeats(index: Tensor) -> bool:
    """Whether the last of several writes to a place must win. By default, an accelerator does not promise that."""
    return (index.is_cpu or torch.are_deterministic_algorithms_enabled()) and len(index.unique()) < len(index)


class _Pick(NamedTuple):
    table: Any
    dim: int
    places: Any


def _indexed(input: Any, indices: Any) -> _Pick | None:
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    return _Pick(input, dims[0], indices[dims[0]]) if len(dims) == 1 and len(indices) <= input.ndim else None


def _selected(input: Any, dim: Any, index: Any) -> _Pick | None:
    return _Pick(input, dim % input.ndim, index) if type(dim) is int and -input.ndim <= dim < input.ndim else None


def _embedded(weight: Any, indices: Any, padding_idx: int = -1, *options: Any, **named_options: Any) -> _Pick | None:
    """An option changes the gradient, and a sharded table has an op of its own."""
    is_plain = padding_idx == -1 and not any((*options, *named_options.values()))
    return _Pick(weight, 0, indices) if is_plain and is_here(weight) and dtensor.is_replicated(weight) else None


_PICKS: dict[str, Callable[..., _Pick | None]] = {
    "index": _indexed,
    "index_select": _selected,
    "embedding": _embedded,
}


def _operands_of_pick(name: str, args: Args, kwargs: Kwargs) -> _Pick | None:
    """None unless the call picks rows by a list."""
    found = None if "out" in kwargs else _PICKS[name](*args, **canonical(kwargs))
    return found if found and _is_list(found.places) else None


def _pick(name: str, usual: hook.Handler, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`x[index]`, unsent. Only for whole models: a program of DTensors may read the result on one rank alone."""
    if not (_options.current.replicate_plain and (pick := _operands_of_pick(name, args, kwargs))):
        return NotImplemented
    x, dim, index = pick
    if name != "embedding" and edges.is_graph(x, dim, index):
        return edges.picked(x, dim, index, wraps=name == "index")
    if dim or not (is_here(x) and is_here(index) and x.ndim > 1 and len(x) and is_cut_by_rows(index)):
        return NotImplemented
    mesh, home = x.device_mesh, layout_of(x)
    picked, is_wide = home.resized(0, len(index)), home.resized(0, 1).nbytes >= _ROW_BYTES_FOR_EACH_RANK * mesh.size()
    if not is_wide or index.device_mesh != mesh or isinstance(mesh, GroupMesh) or x.is_meta:
        return NotImplemented
    if home == home.replicated() and _MUCH * picked.nbytes >= NOTABLE_BYTES and len(x) <= len(index):
        return lookup.looked_up(usual(function, args, kwargs), x, index)
    if not (is_cut_by_rows(x) and picked.nbytes >= NOTABLE_BYTES):
        return NotImplemented
    whole = boundary.whole(lookup.narrowed(index, len(x)), mesh).long()
    if not _is_within(whole, -len(x) if name == "index" else 0, len(x)):
        return NotImplemented
    packing, whole = Packing(mesh, home), whole % len(x)
    shuffle = Shuffle(mesh, home, packing.holders(whole.device)[whole])
    return shuffle.restored(shuffle.taken(packing.packed(x), packing.renumbered(whole[shuffle.places])))


def _home_of(shuffle: Shuffle, x: Tensor) -> Layout:
    """Sharded like the table that the rows came from."""
    stretches = max(cut.split_factor for cut in shuffle.home.cuts[0])
    placements = shuffle.placements if len(x) % stretches else shuffle.home.placements
    return layout_of(x, shuffle.mesh).placed(placements)


def _at_home(shuffle: Shuffle, x: Tensor) -> DTensor:
    return relayout(on_mesh(x, shuffle.mesh), _home_of(shuffle, x))


def _picked_back(name: str, args: Args, kwargs: Kwargs) -> Any:
    if not (pick := _operands_of_pick(name, args, kwargs)):
        return NotImplemented
    x, dim, index = pick
    if dim or not (shuffle := shuffle_of(x)) or getattr(index, "device_mesh", shuffle.mesh) != shuffle.mesh:
        return NotImplemented
    is_long, table = _MUCH * len(index) >= len(x), on_mesh(shuffle.slots, shuffle.mesh)
    index = _at_home(shuffle, index) if is_long else index
    slots = table[index] if name == "index" else table.index_select(0, index)  # These raise as the call would.
    if not is_long:
        return at_once(torch.index_select, shuffle.stored(x), 0, slots)
    packing = Packing(shuffle.mesh, layout_of(slots := _at_home(shuffle, slots)))
    return packing.unpacked(at_once(torch.index_select, shuffle.stored(x), 0, packing.packed(slots)))


def _scattered(name: str, target: Any, dim: Any, index: Any, source: Any, **options: Any) -> Any:
    """`index_add` or `index_copy` of unsent rows, perhaps in place."""
    if not (dim == 0 and _is_list(index) and (shuffle := shuffle_of(source)) and len(index) == len(source)):
        return NotImplemented
    if not (is_cut_by_rows(target) and target.device_mesh == shuffle.mesh) or "out" in options:
        return NotImplemented
    whole = boundary.whole(lookup.narrowed(on_mesh(index, shuffle.mesh), len(target)), shuffle.mesh).long()
    if not _is_within(whole, 0, len(target)) or ("copy" in name and _has_ordered_repeats(whole)):
        return NotImplemented
    packing = Packing(shuffle.mesh, layout_of(target))
    index, rows = shuffle.sharded(packing.renumbered(whole[shuffle.places]).to(index.dtype)), shuffle.stored(source)
    if (packed := packing.packed(target)) is target:
        return getattr(target, name)(dim, index, rows, **options)
    written = packing.unpacked(getattr(packed, name.removesuffix("_"))(dim, index, rows, **options))
    return target.copy_(written) if name.endswith("_") else written


def _put(name: str, input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    pick = _indexed(input, indices)
    if not (pick and _is_list(pick.places)) or (values.shape[1:], values.dtype) != (input.shape[1:], input.dtype):
        return NotImplemented
    return _scattered(name.replace("put", "add" if accumulate else "copy"), input, pick.dim, pick.places.long(), values)


def _grouped(x: Tensor, matrices: Tensor, offs: Tensor | None = None, **others: Any) -> Any:
    """Each rank's rows still ascend, and so are still in their groups."""
    if any(each is not None for each in others.values()) or not fits_rows(x, matrices, offs):
        return NotImplemented
    if not (shuffle := shuffle_of(x)):
        return NotImplemented
    assert offs is not None
    source, weights = layout_of(x), layout_of(matrices, shuffle.mesh)
    if weights != weights.replicated() or source.has_empty_shard:
        return NotImplemented
    rows, places = shuffle.sharded(shuffle.stored(x)), shuffle.sharded(shuffle.places)
    return shuffle.restored(of_stored_rows(rows, on_mesh(matrices, shuffle.mesh), offs, places))


def _along_rows(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """The ops that work along the rows, and can do so in the stored order."""
    name, declaration = stack.function_name(function), declaration_of(function)
    if declaration and name in ("index", "index_select"):
        return _picked_back(name, args, kwargs)
    if declaration and name in ("cat", "concat", "concatenate") and "out" not in kwargs:
        return row_pieces.cat(*args, **canonical(kwargs))
    if (result := edges.scattered(function, args, kwargs)) is not NotImplemented:
        return result
    if name.removesuffix("_") in ("index_add", "index_copy") and len(args) == 4:
        return _scattered(name, *args, **kwargs)
    if name.removesuffix("_") == "index_put" and len(args) >= 3 and "out" not in kwargs:
        return _put(name, *args, **kwargs)
    if name == "_grouped_mm" and len(args) in (2, 3):
        return _grouped(*args, **kwargs)
    if (
        name in ("empty_like", "zeros_like", "rand_like", "randn_like")
        and args
        and kwargs.keys() <= {"dtype"}
        and (shuffle := shuffle_of(args[0]))
    ):
        # Rows are about to be written back into it, so it is sharded like their table. Noise must be in its places.
        return function(boundary.empty(shuffle.mesh, _home_of(shuffle, args[0]), args[0].device), *args[1:], **kwargs)
    return NotImplemented


def _gives_rows(x: Tensor, dim: int) -> bool:
    """In any order, and without sending them."""
    return (found := Reorderable.of(x)) is not None and found.dim == dim


def _is_cheap_to_reorder(x: Tensor, dim: int, shuffle: Shuffle, largest: int) -> bool:
    layout = layout_of(x, shuffle.mesh)
    if shuffle.is_of_edges:  # Once they were in their places, nearly every message would have to travel.
        return True
    return _gives_rows(x, dim) or not layout.cuts[dim] or _MUCH * layout.nbytes <= max(largest, shuffle.bytes_saved)


def _in_stored_order(function: hook.Function, args: Args, kwargs: Kwargs) -> tuple[Shuffle, RowWise] | None:
    """The order in which a call can run, if it treats each row by itself."""
    given = tensors_in(*args, *kwargs.values())
    shuffle = first_shuffle(given)
    if not shuffle or any(isinstance(x, DTensor) and x.device_mesh != shuffle.mesh for x in given):
        return None
    permuted = {n: own.dim for n, x in enumerate(given) if (own := Permuted.of(x)) and own.shuffle.count > 1}
    if any(given[n].shape[dim] != shuffle.count for n, dim in permuted.items()) or not (
        found := row_wise(function, args, kwargs, permuted)
    ):
        return None
    if found.writes:
        target = Permuted.of(given[0])
        if not target or target.has_pieces or isinstance(target, Piece):
            return None
        shuffle = target.shuffle
    largest = max((given[n].nbytes for n in permuted), default=0)
    is_cheap = all(_is_cheap_to_reorder(given[n], dim, shuffle, largest) for n, dim in found.operands.items())
    return (shuffle, found) if is_cheap else None


def _stored_operands(shuffle: Shuffle, found: RowWise, given: list[Tensor]) -> list[Tensor]:
    orders = {n: (own.shuffle, own.dim) for n, x in enumerate(given) if (own := Permuted.of(x))}
    orders |= {n: (shuffle, dim) for n, dim in found.operands.items()}
    made: dict[object, Tensor] = {}  # An op may treat `x * x` in its own way.
    for n, (order, dim) in sorted(orders.items()):
        if (key := (id(given[n]), order, dim)) not in made:
            made[key] = order.stored(given[n], dim)
    return [made[id(x), *orders[n]] if n in orders else x for n, x in enumerate(given)]


def _run(shuffle: Shuffle, found: RowWise, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = tensors_in(*args, *kwargs.values())
    stored = _stored_operands(shuffle, found, given)
    args, kwargs = replaced(args, kwargs, stored)
    result, dims = at_once(partial(function, *args, **kwargs)), iter(found.results)
    if any(x.device != shuffle.slots.device for x in tensors_in(result)):
        return NotImplemented
    originals = {id(new): old for new, old in zip(stored, given, strict=True)}

    def restored(x: DTensor) -> Tensor:
        dim = next(dims, None)
        return originals[id(x)] if id(x) in originals else x if dim is None else shuffle.restored(x, dim)

    return dispatch.tree_map_only(Tensor, restored, result)


def _row_by_row(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    with hook.unhooked():
        if not (plan := _in_stored_order(function, args, kwargs)):
            return NotImplemented
    shuffle, found = plan
    if not found.writes:
        return _run(shuffle, found, function, args, kwargs)
    # The write itself happens below autograd, where only unsent operands may need a gradient.
    given = tensors_in(*args, *kwargs.values())
    if not (behind := {n: dim for n, dim in found.operands.items() if not _gives_rows(given[n], dim)}):
        return NotImplemented
    for n, dim in behind.items():
        given[n] = shuffle.restored(shuffle.stored(given[n], dim), dim)
    args, kwargs = replaced(args, kwargs, given)
    return function(*args, **kwargs)


def _dispatched(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """Autograd has recorded the op as it was called, so its derivative will give unsent gradients to the operands."""
    given = tensors_in(*args, *kwargs.values())
    recorded = {n for n, x in enumerate(given) if torch.is_grad_enabled() and x.requires_grad and not Reorderable.of(x)}
    with copies.below_autograd():
        if not (plan := _in_stored_order(op, args, kwargs)):
            return (
                row_pieces.cat(*args, **kwargs) if op is torch.ops.aten.cat.default and not recorded else NotImplemented
            )
        shuffle, found = plan
        if recorded & found.operands.keys():
            return NotImplemented
        if found.writes and (target := Permuted.of(given[0])):
            target.before_write()
        return _run(shuffle, found, op, args, kwargs)


STARTS.update({name: partial(_pick, name) for name in _PICKS})
Reorderable.uses += [_along_rows, _row_by_row]
Reorderable.dispatched_uses += [row_pieces.view, _dispatched]

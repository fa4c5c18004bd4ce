"""Decide what becomes of a call: it starts a formula, adds to one, or needs a formula's values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold._torch import compiling, dispatch, dtensor, hook, spellings
from meshfold._torch.saved import selective
from meshfold.dtensor.boundary import is_here
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.deferred import observers
from meshfold.dtensor.deferred.permuted import Permuted, shuffle_of
from meshfold.dtensor.plain import equality
from meshfold.dtensor.views import bases
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.local.matmul import fewest_elements
from meshfold.model.rows import steps
from meshfold.model.rows.cuts import Survey
from meshfold.model.rows.graph import Node, Rows
from meshfold.model.rows.steps import Call, Operand, Returns
from meshfold.model.rows.tensors import InBlocks, OfRows, settle, stored, tensor_of
from meshfold.model.scope import CALLS

# By the name of a call, other ways to spell it. Each gets the function and its arguments, and may give NotImplemented.
RESPELLINGS: dict[str, hook.Function] = {}

# A formula starts at a wide product, or at the first call of a norm, whose steps would each store all rows.
_PRODUCTS = F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm, torch.addmm
_NORMS: frozenset[Any] = frozenset(
    {Tensor.to, Tensor.float, Tensor.pow, Tensor.__pow__, torch.pow, Tensor.square}
    | {F.layer_norm, F.rms_norm, torch.layer_norm, torch.rms_norm}
)
_STARTS: frozenset[Any] = _NORMS | {*_PRODUCTS}
_ABOUT_LAYOUT = frozenset({"size", "dim", "numel", "stride", "__len__", "is_contiguous", "is_floating_point"})
_LIKE_ANOTHER = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_READERS = frozenset({"item", "tolist", "__float__", "__format__"})
_RESHAPES = frozenset({"reshape", "reshape_as", "flatten", "ravel"})


def followed(x: object) -> OfRows | None:
    """The watcher of `x`, if a formula may take the place of `x`."""
    found = OfRows.of(x)
    with hook.unhooked():
        return found if found and found.is_as_made(cast(Tensor, x)) else None


def is_whole(x: Tensor) -> bool:
    return not isinstance(x, DTensor) or (dtensor.is_replicated(x) and not OfRows.of(x))


def _readings(given: Sequence[Tensor], rows: Rows) -> Iterator[list[Operand]]:
    """Ways to see the operands. A whole one that has the leading dims may have rows, or be a weight that fits."""
    count = len(rows.shape)

    def operand(x: Tensor, has_rows: bool) -> Operand:
        spans = tuple(own == length for own, length in zip(x.shape, rows.shape, strict=False))
        return Operand(spans, tuple(x.shape[count:]), x.dtype) if has_rows else Operand(None, tuple(x.shape), x.dtype)

    fits = [x.ndim >= count and all(a in (1, b) for a, b in zip(x.shape, rows.shape, strict=False)) for x in given]
    needed = [not is_whole(x) for x in given]
    if all(own or not each for own, each in zip(fits, needed, strict=True)):
        for choice in dict.fromkeys([tuple(needed), tuple(fits)]):
            yield [*map(operand, given, choice)]


def _is_worth_starting(function: hook.Function, operands: Sequence[Operand], found: steps.Found, rows: Rows) -> bool:
    (features, dtype), own = found.results[0], [x for x in operands if x.spans is not None]
    before, after = rows.layout(own[0].features, own[0].dtype), rows.layout(features, dtype)
    if len(own) > 1 or after.largest_shard <= fewest_elements(rows.mesh.device_type):
        return False
    if function in _PRODUCTS:
        return after.largest_shard > before.largest_shard
    return dtype.is_floating_point and (function not in (Tensor.to, Tensor.float) or after.nbytes > before.nbytes)


def _rows_of(function: hook.Function, given: Sequence[Tensor], nodes: Sequence[Node | None]) -> Rows | None:
    if known := [node.rows for node in nodes if node and node.rows]:
        is_alike = all(each == known[0] for each in known)
        return known[0] if is_alike else None
    x = next((x for x in given if not is_whole(x)), None)
    if function not in _STARTS or not (isinstance(x, DTensor) and x.ndim > 1 and x.is_floating_point()):
        return None
    rows, order = Rows.of(x, x.ndim - 1), shuffle_of(x)
    if order and (x.ndim != 2 or order.placements != x.placements):
        return None
    return replace(rows, order=order) if rows.placements == x.placements else None


def record(function: hook.Function, args: Args, kwargs: Kwargs, writes: bool = False) -> Any:
    """Write a call down. NotImplemented if it does not treat each row by itself, or is better made at once."""
    given = tensors_in(*args, *kwargs.values())
    nodes = [watcher.node() if (watcher := followed(x)) else None for x in given]
    if any(followed(x) and not node for x, node in zip(given, nodes, strict=True)):
        return NotImplemented
    if not (rows := _rows_of(function, given, nodes)):
        return NotImplemented
    device = next(x.device for x in given if isinstance(x, DTensor))
    if not all(may_be_leaf(x, rows, device) for x in given):
        return NotImplemented
    if function not in _PRODUCTS and not all(_is_row_major(x) for x in given if not is_whole(x)):
        return NotImplemented
    call, count = Call.of(function, args, kwargs, device, writes), len(rows.shape)
    tries = ((each, steps.row_by_row(call, each, count, device)) for each in _readings(given, rows))
    operands, found = next((each for each in tries if each[1]), ([], None))
    if not found or (writes and found.results != [(operands[0].features, operands[0].dtype)]):
        return NotImplemented

    def is_worthwhile() -> bool:
        is_pending = writes or any(node and not node.leaf for node in nodes)
        return is_pending or (function in _STARTS and _is_worth_starting(function, operands, found, rows))

    if not is_worthwhile():
        return NotImplemented
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    inputs = [
        node or Node.of_operand(x, rows, operand.spans is not None, is_recorded)
        for x, node, operand in zip(given, nodes, operands, strict=True)
    ]
    results = [
        Node(rows, features, dtype, steps.step_of(call, operands, count, n, is_recorded), inputs)
        for n, (features, dtype) in enumerate(found.results)
    ]
    for node in Survey(results[0]).operands_to_store():
        stored(node)
    if not is_worthwhile() or (writes and not followed(given[0])):  # The target may just have been stored.
        return NotImplemented
    made = [tensor_of(node, is_recorded, cast(DTensor, given[0]) if writes else None) for node in results]
    if any(x.leaf and x.rows and not x.is_dense and x.dtype != torch.bool for x in inputs):
        for x in made:  # A bad index raises at its call, and on all ranks.
            settle(x)
    return made[0] if found.container is None else found.container(made)


def _is_row_major(x: Tensor) -> bool:
    """A formula's tensors are. Otherwise PyTorch would keep the order of `x`, and a later `view` may rely on that."""
    strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if stride and size != 1]
    return strides == sorted(strides, reverse=True)


def may_be_leaf(x: Tensor, rows: Rows, device: torch.device) -> bool:
    if isinstance(x, DTensor):
        return x.device_mesh == rows.mesh and is_here(x)
    return type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and (x.device == device or not x.ndim)


def _observe(function: hook.Function, args: Args, kwargs: Kwargs, found: OfRows) -> Any:
    if (of_fsdp := observers.hook_of_fsdp(function, args, kwargs)) and found.may_be_returned and (node := found.node()):
        node.hooks.append(of_fsdp)
        return function(*args, **kwargs)
    settle(args[0])
    return NotImplemented


def _with_values(function: hook.Function, args: Args, kwargs: Kwargs, skipped: int = 0) -> Any:
    """Make the call on ordinary tensors, but for the first ones that are `skipped`."""
    given = tensors_in(*args, *kwargs.values())
    with hook.unhooked():
        ordinary = [found.ordinary() if n >= skipped and (found := followed(x)) else x for n, x in enumerate(given)]
    if all(new is old for new, old in zip(ordinary, given, strict=True)):
        return NotImplemented
    args, kwargs = replaced(args, kwargs, ordinary)
    return function(*args, **kwargs)


def _write(function: hook.Function, args: Args, kwargs: Kwargs, written: Sequence[Tensor]) -> Any:
    if len(written) > 1 or written[0] is not args[0] or "out" in kwargs:
        return NotImplemented
    with hook.unhooked():
        target = followed(args[0])
        is_alone = isinstance(target, InBlocks) and not target.has_views
        may_record = is_alone and (torch.is_grad_enabled() or not args[0].requires_grad)
        if may_record and (result := record(function, args, kwargs, writes=True)) is not NotImplemented:
            return result
        settle(args[0])
    return _with_values(function, args, kwargs, skipped=1)


def _view(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    result = function(*args, **kwargs)
    made = [x for x in tensors_in(result) if x is not args[0]]
    for x in made:
        if found := OfRows.of(x):
            found.note_origin(x)
    bases.attach(made)
    return result


def _without_values(function: hook.Function, args: Args, kwargs: Kwargs, places: slice) -> Any:
    """For a call that takes only the shape, dtype or device of the tensors in these places."""
    given = tensors_in(*args, *kwargs.values())
    if not any(map(OfRows.of, given[places])):
        return NotImplemented
    given[places] = [dtensor.alias(cast(DTensor, x)) if OfRows.of(x) else x for x in given[places]]
    args, kwargs = replaced(args, kwargs, given)
    return function(*args, **kwargs)


def _use(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if (name := getattr(function, "__name__", "")) in _ABOUT_LAYOUT:
        return NotImplemented
    first = followed(args[0]) if args else None
    if function in observers.OBSERVERS:
        with hook.unhooked():
            return _observe(function, args, kwargs, first) if first else NotImplemented
    if name.endswith("_like") and first and (node := first.node()) and node.rows and node.rows.order:
        return _with_values(function, args, kwargs)  # Unsent rows know where the new tensor should lie.
    if name.startswith("new_") or name.endswith("_like"):
        return _without_values(function, args, kwargs, slice(1))
    if name in _LIKE_ANOTHER and any(map(OfRows.of, tensors_in(*args[1:], *kwargs.values()))):
        return _without_values(function, args, kwargs, slice(1, None))
    if first and name in RESPELLINGS and (result := RESPELLINGS[name](function, *args, **kwargs)) is not NotImplemented:
        return result
    if name in _READERS:
        return _with_values(function, args, kwargs)
    if written := tensors_in(*spellings.written(function, args, kwargs)):
        return _write(function, args, kwargs, written)
    with hook.unhooked():
        if (returns := steps.what_it_returns(function, args, kwargs)) is Returns.VIEWS:
            return _view(function, args, kwargs) if first else NotImplemented
        if (result := record(function, args, kwargs)) is not NotImplemented:
            return result
    if returns is not Returns.NEW_TENSORS:
        return NotImplemented
    if first and name in _RESHAPES and (dense := args[0].contiguous()) is not args[0]:
        return function(dense, *args[1:], **kwargs)
    return _with_values(function, args, kwargs)


def start(write_down: hook.Handler, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    scope = _scope.running.get()
    if not (scope and scope.low_memory) or compiling.is_active() or dispatch.is_transforming():
        return NotImplemented
    given = tensors_in(*args, *kwargs.values())
    if not hook.is_heard() or not any(isinstance(x, DTensor) for x in given):
        return NotImplemented
    if not all(kind is Permuted and function not in _NORMS for kind in deferred.kinds_among(given)):
        return NotImplemented

    def work() -> Any:
        with hook.unhooked():
            return write_down(function, args, kwargs)

    with selective.shielded():
        return equality.around(function, args, kwargs, given, work)


OfRows.uses.append(_use)
for _function in _STARTS:
    CALLS.setdefault(_function, []).append(partial(start, record))

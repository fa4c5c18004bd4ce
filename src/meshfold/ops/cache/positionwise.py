"""Calls that treat each position of a cache by itself run where the rows lie, and their results lie in the same way.

Models repeat the heads of cached keys, expand latent ones, or multiply them with a query themselves. Only a model's
forward takes these ways. A result that needs the usual shards after all has more rows to send with each token. So the
next call gives the cache those shards instead.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold._torch import dispatch, hook
from meshfold.dtensor.boundary import as_meta, memory_order
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs, replaced, replaying, tensors_in
from meshfold.mesh.comm.reshard import resized
from meshfold.ops.cache.appended import Appended, Rows, View, appended, is_traced, needs_gradient, plain
from meshfold.ops.formulas.calls import spelled
from meshfold.ops.index.rowwise import follow_view

MATMUL = spelled("matmul", "bmm") | {Tensor.__matmul__}
_BADDBMM, _CAT = spelled("baddbmm"), spelled("cat", "concat", "concatenate")
_RESHAPES, _RUNS = frozenset({"view", "_unsafe_view", "squeeze"}), frozenset({"slice", "split", "split_with_sizes"})
_VIEWS = _RESHAPES | _RUNS | {"alias", "detach", "expand", "permute", "select", "t", "transpose", "unbind", "unsqueeze"}


class Derived(Appended):
    """A result with memory of its own."""

    is_writable = True


def dealt(x: object) -> Rows | None:
    """The rows of `x`, if calls may run on them. The hook must be off."""
    if not ((found := Appended.of(x)) and _scope.running.get()) or needs_gradient(cast(Tensor, x)) or is_traced():
        return None
    rows = found.rows
    return rows if rows.end - rows.begin > 1 and not rows.dealing.was_in_vain else None


def _own_parts(given: Sequence[Tensor], with_positions: Sequence[Tensor]) -> tuple[Rows, int, list[Tensor]] | None:
    """The rows of an operand, the dim of the positions from the end, and this rank's part of each operand.

    with_positions: the operands that have the positions in that dim, or broadcast along it.
    """
    if not (rows := next(filter(None, map(dealt, with_positions)), None)):
        return None
    dim, parts = rows.dim - rows.local.ndim, []
    for x in given:
        has_positions = any(x is each for each in with_positions) and x.ndim >= -dim and x.shape[dim] != 1
        if has_positions and (own := dealt(x)) and own.lies_like(rows) and own.dim - x.ndim == dim:
            parts.append(own.local)
        elif (whole := plain(x)) is None or (has_positions and x.shape[dim] != rows.end - rows.begin):
            return None
        else:
            parts.append(rows.take(whole, x.ndim + dim, rows.begin, rows.end) if has_positions else whole)
    return rows, dim, parts


def _made(function: Any, args: Args, kwargs: Kwargs, with_positions: Sequence[Tensor], order: Any = None) -> Any:
    if not (found := _own_parts(tensors_in(*args, *kwargs.values()), with_positions)):
        return NotImplemented
    rows, dim, parts = found
    args, kwargs = replaced(args, kwargs, parts)
    local = function(*args, **kwargs)
    return Derived(rows.with_local(local, local.ndim + dim), order).tensor()


def _is_along(x: Any, dim: int) -> bool:
    return (rows := dealt(x)) is not None and rows.dim - x.ndim == dim


def _multiplied(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A product that does not sum over the positions."""
    if function is F.linear:
        is_fit = len(args) > 1 and args[1].ndim == 2 and not _is_along(args[0], -1)
        return _made(function, args, kwargs, args[:1]) if is_fit else NotImplemented
    given = dict(zip(("input", "batch1", "batch2"), args, strict=False)) | kwargs
    *bias, left, right = map(given.get, ("input", "batch1", "batch2")) if function in _BADDBMM else (None, None, *args)
    if not (isinstance(left, Tensor) and isinstance(right, Tensor) and min(left.ndim, right.ndim) > 1):
        return NotImplemented
    if left is right or not (_is_along(left, -2) or _is_along(right, -1)):
        return NotImplemented
    return _made(function, args, kwargs, [left if _is_along(left, -2) else right, *tensors_in(*bias)])


def _joined(tensors: Any = (), dim: Any = 0, **others: Any) -> Any:
    if others or type(dim) is not int or not (rows := next(filter(None, map(dealt, tensors)), None)):
        return NotImplemented
    ndim = rows.local.ndim
    if not -ndim <= dim < ndim or any(x.ndim != ndim or x.device != rows.local.device for x in tensors):
        return NotImplemented
    if dim % ndim != rows.dim:
        fits = all(x.shape[rows.dim] == rows.end - rows.begin for x in tensors)
        return _made(torch.cat, (tensors, dim), {}, tensors) if fits else NotImplemented
    return appended(rows, tensors[1]) if len(tensors) == 2 else NotImplemented


def _whole_call(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if "out" in kwargs:
        return NotImplemented
    with hook.unhooked():
        if function in _CAT:
            return _joined(*args, **kwargs)
        is_product = function in MATMUL or function in _BADDBMM or function is F.linear
        return _multiplied(function, args, kwargs) if is_product else NotImplemented


def _view(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    x, name = args[0], dispatch.op_name(op)
    if not ((base := Appended.of(x)) and (rows := dealt(x))):
        return NotImplemented
    with dispatch.without_dispatch_modes():
        if not (found := follow_view(op, args, kwargs, rows.dim)) or not all(each.rows for each in found):
            return NotImplemented
        likes = op(as_meta(x), *args[1:], **kwargs)
    views = []
    for n, (each, like) in enumerate(zip(found, tensors_in(likes), strict=True)):
        own, again = rows.narrowed(each.rows.start, each.rows.stop), replaying(op, args[1:], kwargs, n)
        shape = resized(like, each.dim, own.local.shape[own.dim])
        if name in _RESHAPES:
            local = own.local.reshape(shape)
        elif name == "expand":
            local = own.local.expand(shape)
        else:  # A run of the positions has been taken already.
            local = own.local if name in _RUNS and own.local.shape == shape else again(own.local)
        is_writable = base.is_writable and name not in _RESHAPES  # A reshape of a rank's part may be a copy.
        views.append(View(own.with_local(local, each.dim), x, again, is_writable).tensor(like.stride(), view_of=x))
    return views[0] if isinstance(likes, Tensor) else views


def _blank(op: dispatch.Overload, x: Tensor, size: Sequence[int], kwargs: Kwargs) -> Any:
    rows = dealt(x)
    if not rows or len(size) != x.ndim or size[rows.dim] != x.shape[rows.dim] or min(size) < 1:
        return NotImplemented
    shape = [rows.local.shape[dim] if dim == rows.dim else each for dim, each in enumerate(size)]
    return Derived(rows.with_local(op(rows.local, shape, **kwargs), rows.dim)).tensor()


def _copy_into(target: DTensor, source: Tensor) -> Any:
    is_writable = (found := Appended.of(target)) is not None and found.is_writable and dealt(target)
    if not (is_writable and (own := _own_parts([target, source], [target, source]))):
        return NotImplemented
    own[2][0].copy_(own[2][1])
    return target


def _dispatched(op: Any, args: Args, kwargs: Kwargs) -> Any:
    name, given = dispatch.op_name(op), tensors_in(*args, *kwargs.values())
    if dispatch.is_composite(op) or kwargs.get("device") not in (None, given[0].device) or kwargs.get("pin_memory"):
        return NotImplemented
    with copies.below_autograd():
        if name in _VIEWS and op is not torch.ops.aten.view.dtype:
            return _view(op, args, kwargs)
        if op in (torch.ops.aten.new_empty.default, torch.ops.aten.new_zeros.default):
            return _blank(op, args[0], args[1], kwargs)
        if op is torch.ops.aten.copy_.default:
            return _copy_into(args[0], args[1])
        # An op on integers may raise for a value that only one rank has.
        first = next((x for x in given if dealt(x) and x.is_floating_point()), None)
        wanted = kwargs.get("memory_format") or torch.preserve_format
        is_pointwise = (dispatch.is_pointwise(op) and dispatch.fresh_tensors_returned(op) == 1) or name == "_to_copy"
        if first is None or not is_pointwise or wanted not in (torch.preserve_format, torch.contiguous_format):
            return NotImplemented
        keeps_order = wanted is torch.preserve_format and all(x.ndim <= first.ndim for x in given)
        return _made(op, args, kwargs, given, memory_order(first) if keeps_order else None)


Appended.uses.append(_whole_call)
Appended.dispatched_uses.append(_dispatched)

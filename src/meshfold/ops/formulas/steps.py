"""The ATen ops that can be written down as an expression. Each raises `Inexpressible` for a call that cannot."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.dtensor.deferred.formulas import expressions
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf, Table, cast, constant, places, step
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.formulas.views import Inexpressible, Reshape, Take, has_two_long_dims, is_large
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.ops.formulas import score_steps
from meshfold.ops.formulas.operands import Described, aligned, expression_of, is_sharded, refuse
from meshfold.ops.formulas.reductions import holds_anywhere

aten = torch.ops.aten


def _miniature(x: Tensor) -> Tensor:
    return torch.ones([1] * min(x.ndim, 1), dtype=x.dtype, device="cpu")


def dtype_of(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> torch.dtype:
    """For a pointwise op. A wrong call gets PyTorch's own error here, on all ranks."""
    args, kwargs = replaced(args, kwargs, map(_miniature, tensors_in(*args, *kwargs.values())))
    with dispatch.unobserved():
        dtype: torch.dtype = op(*args, **kwargs).dtype
    return dtype


def _pointwise(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Described:
    given = tensors_in(*args)
    if tensors_in(*kwargs.values()) or len({x.device for x in given if x.ndim}) > 1:
        raise Inexpressible
    dtype, shape = dtype_of(op, args, kwargs), torch.broadcast_shapes(*(x.shape for x in given))
    if dtype.is_complex or any(x.is_complex() for x in given):
        raise Inexpressible
    args, _ = replaced(args, {}, [aligned(x, len(shape)) for x in given])
    return Described(step(op, dtype, *args, **kwargs), shape)


def _dtype_for(x: Tensor, options: Kwargs) -> torch.dtype:
    """Of a tensor that is made like `x`."""
    device, dtype = options.get("device") or x.device, options.get("dtype") or x.dtype
    if device.type != x.device.type or device.index not in (None, x.device.index) or dtype.is_complex:
        raise Inexpressible
    if options.get("layout") not in (None, torch.strided) or options.get("pin_memory"):
        raise Inexpressible
    return dtype


def _copy(x: Tensor, **options: Any) -> Described:
    dtype = _dtype_for(x, options)
    if Formula.of(x) and isinstance(keys := expression_of(x), Factor):
        return Described(keys.converted(dtype), x.shape)
    return Described(cast(aligned(x, x.ndim), dtype), x.shape)


def _overwritten(x: Tensor, source: Tensor, non_blocking: bool = False) -> Described:
    if torch.broadcast_shapes(x.shape, source.shape) != x.shape or (source.ndim and source.device != x.device):
        raise Inexpressible
    if not source.ndim:
        source = refuse() if source.requires_grad else source.to(x.device).view(1)
    return Described(cast(aligned(source, x.ndim), x.dtype), x.shape)


def _filled(x: Tensor, value: Any = 0, **options: Any) -> Described:
    if isinstance(value, Tensor):
        return _overwritten(x, value)
    return Described(constant(value, _dtype_for(x, options), x.ndim, x.device), x.shape)


def _put(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Described:
    """`x[mask] = number`, where whole dims may come before the mask."""
    *whole, mask = indices
    if accumulate or mask is None or mask.dtype != torch.bool or any(each is not None for each in whole):
        raise Inexpressible
    if mask.shape != x.shape[len(whole) :][: mask.ndim] or value.ndim or value.requires_grad or value.dtype != x.dtype:
        raise Inexpressible
    if not mask.ndim or mask.device != x.device:
        raise Inexpressible
    shape = (*[1] * len(whole), *mask.shape, *[1] * (x.ndim - len(whole) - mask.ndim))
    where = aligned(mask, mask.ndim).viewed([Reshape(tuple(mask.shape), shape)] if mask.ndim < x.ndim else [])
    parts = aligned(x, x.ndim), where, aligned(value, x.ndim)
    return Described(step(aten.masked_fill.Tensor, x.dtype, *parts), x.shape)


def chosen(conditions: Sequence[Expression], one: Expression, other: Expression) -> Expression:
    """`one` where all conditions hold."""
    if not conditions:
        return one
    condition = reduce(lambda a, b: step(aten.logical_and.default, torch.bool, a, b), conditions)
    return step(aten.where.self, one.dtype, condition, one, other)


def _triangle(compare: dispatch.Overload) -> Callable[..., Described]:
    def describe(x: Tensor, diagonal: int = 0) -> Described:
        if x.ndim < 2:
            raise Inexpressible
        is_kept = step(compare, torch.bool, places(-1, x.shape, x.device), places(-2, x.shape, x.device, diagonal))
        return Described(chosen([is_kept], aligned(x, x.ndim), constant(0, x.dtype, x.ndim, x.device)), x.shape)

    return describe


def box_along(dim: int, run: range, shape: Sequence[int], device: torch.device) -> tuple[Take, Leaf]:
    """For a box that has only `run` of a dim: the view that puts its elements in their places, and where those are."""
    ramp = places(dim, shape, device, -run.start).snapshot
    back = Take(dim, range(-run.start, shape[dim] - run.start), len(shape))
    return back, Leaf((), torch.bool, (ramp >= 0) & (ramp < len(run)))


def _placed(
    inner: Expression, outer: Expression, box: dict[int, range], shape: Sequence[int], device: torch.device
) -> Expression:
    """`outer`, which has `shape`, with `inner` in place of a box."""
    sides = [box_along(dim, run, shape, device) for dim, run in box.items()]
    return chosen([within for _, within in sides], inner.viewed([back for back, _ in sides]), outer)


def _joined(tensors: Sequence[Tensor], dim: int = 0) -> Described:
    first, dtype = tensors[0], reduce(torch.promote_types, (x.dtype for x in tensors))
    if not -first.ndim <= dim < first.ndim or not all(x.numel() and x.device == first.device for x in tensors):
        raise Inexpressible
    dim %= first.ndim
    if len({(x.ndim, *x.shape[:dim], *x.shape[dim + 1 :]) for x in tensors}) > 1:
        raise Inexpressible
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in tensors), *first.shape[dim + 1 :])
    parts = [cast(aligned(x, x.ndim), dtype) for x in tensors]
    if any(part.has_product for part in parts):
        if len(parts) != 2 or dim != first.ndim - 1 or tensors[1].shape[-1] != 1 or parts[1].has_product:
            raise Inexpressible
        return Described(expressions.WithSink(tuple(parts), dtype), shape)
    found, start = parts[0].viewed([Take(dim, range(shape[dim]), first.ndim)]), first.shape[dim]
    for x, part in zip(tensors[1:], parts[1:], strict=True):
        found = _placed(part, found, {dim: range(start, start := start + x.shape[dim])}, shape, x.device)
    return Described(found, shape)


def _padded(x: Tensor, pad: Sequence[int], value: Any = 0) -> Described:
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise Inexpressible
    shape, box = list(x.shape), {}
    for n, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), 1):
        if before or after:
            shape[-n], box[x.ndim - n] = shape[-n] + before + after, range(before, before + shape[-n])
    if min(shape) < 1:
        raise Inexpressible
    outside = constant(value, x.dtype, x.ndim, x.device)
    return Described(_placed(aligned(x, x.ndim), outside, box, shape, x.device), shape)


def _flipped(x: Tensor, dims: Sequence[int]) -> Described:
    torch.empty(x.shape, device="meta").flip(tuple(dims))
    views = [Take(dim % x.ndim, range(x.shape[dim] - 1, -1, -1), x.ndim) for dim in dims]
    return Described(aligned(x, x.ndim).viewed(views), x.shape)


def _repeated(x: Tensor, counts: Sequence[int]) -> Described:
    """Each dim gets one before it for the copies, and the two are then merged."""
    if len(counts) < x.ndim or min(counts) < 1 or not x.ndim:
        raise Inexpressible
    sizes = (1,) * (len(counts) - x.ndim) + tuple(x.shape)
    found, shape = aligned(x, len(counts)), list(sizes)
    for dim, count in enumerate(counts):
        if count > 1 and sizes[dim] > 1:
            apart, many = ((*shape[:dim], n, *shape[dim:]) for n in (1, count))
            merged = (*shape[:dim], count * shape[dim], *shape[dim + 1 :])
            found = found.viewed([Reshape(tuple(shape), apart), Reshape(many, merged)])
        shape[dim] *= count
    return Described(found, shape)


def elements_at(table: Tensor, *indices: Tensor) -> Tensor:
    return table[indices]


def features_at(table: Tensor, rows: Tensor, features: Tensor) -> Tensor:
    """Its backward is quicker than that of a subscript."""
    flat = rows * table.shape[1] + features
    return table.reshape(-1).index_select(0, flat.reshape(-1)).view(flat.shape)


def _looked_up(table: Tensor, indices: Sequence[Tensor | None], read: Callable[..., Tensor] = elements_at) -> Described:
    given = [x for x in indices if x is not None and x.dtype in (torch.int32, torch.int64) and x.device == table.device]
    if not len(given) == len(indices) <= table.ndim or Formula.of(table) or (is_sharded(table) and is_large(table)):
        raise Inexpressible
    outer, inner = tuple(torch.broadcast_shapes(*(x.shape for x in given))), tuple(table.shape[len(given) :])
    shape = outer + inner
    if not has_two_long_dims(outer):
        raise Inexpressible
    parts = [aligned(x, len(outer)) for x in given]
    for part, size in zip(parts, table.shape, strict=False):
        # Later, only the ranks that compute such an element would raise.
        below = step(aten.lt.Scalar, torch.bool, part, -size if read is elements_at else 0)
        outside = step(aten.logical_or.default, torch.bool, below, step(aten.ge.Scalar, torch.bool, part, size))
        if not table.is_meta and holds_anywhere(outside, outer, table.device):
            raise IndexError(f"an index is out of bounds for a dimension with size {size}")
    parts = [x.viewed([Reshape(outer, outer + (1,) * len(inner))] if inner else []) for x in parts]
    parts += [places(dim, shape, table.device) for dim in range(len(outer), len(shape))]
    return Described(step(read, table.dtype, Table.of(table), *parts), shape)


def _embedded(
    table: Tensor, rows: Tensor, padding: int = -1, by_count: bool = False, sparse: bool = False
) -> Described:
    if table.ndim != 2 or (table.requires_grad and (padding >= 0 or by_count or sparse)):
        raise Inexpressible
    return _looked_up(table, [rows], features_at)


_BY_OP: dict[dispatch.Overload, Callable[..., Any]] = {
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
    aten.copy.default: _overwritten,
    **dict.fromkeys((aten.fill.Scalar, aten.fill.Tensor, aten.zero.default, aten.full_like.default), _filled),
    **dict.fromkeys((aten.zeros_like.default, aten.empty_like.default), _filled),
    aten.ones_like.default: lambda x, **options: _filled(x, 1, **options),
    aten.tril.default: _triangle(aten.le.Tensor),
    aten.triu.default: _triangle(aten.ge.Tensor),
    aten.cat.default: _joined,
    aten.constant_pad_nd.default: _padded,
    aten.flip.default: _flipped,
    aten.repeat.default: _repeated,
    aten.index_put.default: _put,
    aten.index.Tensor: _looked_up,
    aten.embedding.default: _embedded,
    **score_steps.BY_OP,
}


def described(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> list[Described]:
    """The results of an op that writes to nothing."""
    if describe := _BY_OP.get(op):
        found = describe(*args, **kwargs)
        return [found] if isinstance(found, Described) else [*found]
    is_pointwise = dispatch.is_pointwise(op) or dispatch.op_name(op) == "masked_fill"
    if not is_pointwise or dispatch.fresh_tensors_returned(op) != 1 or torch.Tag.nondeterministic_seeded in op.tags:
        raise Inexpressible
    return [_pointwise(op, args, kwargs)]

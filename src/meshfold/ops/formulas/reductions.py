"""Reduce a formula along its rows or columns without storing it, as in `mask.all(-1)` or `mask.sum()`.

Squares whose bounds show one value are not computed. So a usual mask costs little more than its edges.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.dtensor.boundary import replicated
from meshfold.dtensor.deferred.formulas import bounds
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf, Table, cast
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.formulas.storing import BLOCK
from meshfold.dtensor.deferred.formulas.views import Inexpressible, Permute, Reshape, has_two_long_dims
from meshfold.engine.arguments import Args, Kwargs

aten = torch.ops.aten

_MOST_SQUARES = 1024  # along each side
_SMALLEST_SQUARE = 64

Fold = Callable[..., Tensor]  # takes a tensor, dims and `keepdim`

_FOLDS: dict[dispatch.Overload, Fold] = {
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), torch.all),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), torch.any),
    **dict.fromkeys((aten.max.default, aten.amax.default), torch.amax),
    **dict.fromkeys((aten.min.default, aten.amin.default), torch.amin),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim), torch.sum),
    **dict.fromkeys((aten.count_nonzero.default, aten.count_nonzero.dim_IntList), torch.sum),
}
# These need whole rows, so each element is computed once.
_OF_WHOLE_ROWS = (aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.logsumexp.default)


def _box(expression: Expression, rows: slice, columns: slice) -> Tensor:
    def read(leaf: Leaf) -> Tensor:
        x = leaf.values
        if isinstance(leaf, Table) or not x.ndim:
            return x
        return x[..., rows if x.shape[-2] > 1 else slice(None), columns if x.shape[-1] > 1 else slice(None)]

    return expression.evaluate(read)


def _runs(flags: Sequence[bool], most: int) -> Iterator[range]:
    """Of the places whose flag is not set."""
    for is_set, group in itertools.groupby(range(len(flags)), flags.__getitem__):
        run = list(group)
        yield from (range(n, min(n + most, run[-1] + 1)) for n in (() if is_set else run[::most]))


def _of_each_row(x: Expression, shape: Sequence[int], fold: Fold, device: torch.device) -> Tensor:
    """`x` has four dims."""
    batch, heads, height, width = shape
    size = max(_SMALLEST_SQUARE, math.ceil(max(height, width) / _MOST_SQUARES))
    found, grid = bounds.of_squares(x, size), (batch, 1, math.ceil(height / size), math.ceil(width / size))
    values, is_one_value = found.low.expand(grid), found.is_one_value.expand(grid).all((0, 1))
    widths = (width - size * torch.arange(grid[3], device=device)).clamp(max=size)
    values = values * widths if fold is torch.sum else values
    results = []
    for row, flags in enumerate(is_one_value.tolist()):
        rows = range(height)[row * size : (row + 1) * size]
        pieces = [fold(values[:, :, row : row + 1, is_one_value[row]], -1, keepdim=True)] if any(flags) else []
        for run in _runs(flags, max(BLOCK // (batch * heads * size * size), 1)):
            columns = range(width)[run.start * size : run.stop * size]
            box = _box(x, slice(rows.start, rows.stop), slice(columns.start, columns.stop))
            pieces.append(fold(box.expand(-1, -1, -1, len(columns)), -1, keepdim=True))
        results.append(
            fold(torch.cat([each.expand(batch, heads, len(rows), 1) for each in pieces], -1), -1, keepdim=True)
        )
    return torch.cat(results, -2)


def holds_anywhere(x: Expression, shape: Sequence[int], device: torch.device) -> bool:
    old = tuple(shape) or (1,)
    four = (1, math.prod(old[:-2]), *(1, *old)[-2:])
    with torch.no_grad():
        return bool(_of_each_row(x.viewed([Reshape(old, four)]), four, torch.any, device).any())


def _folded(op: dispatch.Overload, x: Expression, like: Tensor, dims: set[int], dtype: torch.dtype) -> Tensor:
    """With a size of 1 along `dims`."""
    fold, name, (*leading, height, width) = _FOLDS[op], dispatch.op_name(op), like.shape
    if like.ndim - 1 not in dims:
        x, height, width = x.viewed([Permute((*range(like.ndim - 2), like.ndim - 1, like.ndim - 2))]), width, height
    if name in ("all", "any", "count_nonzero"):
        x = cast(x, torch.bool)
    elif fold is torch.sum:  # As in PyTorch, narrow floats are added up in float32.
        x = cast(cast(x, dtype), torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype)
    shape = (math.prod(leading[:1]), math.prod(leading[1:]), height, width)
    found = _of_each_row(x.viewed([Reshape((*leading, height, width), shape)]), shape, fold, like.device)
    found = found.view(*leading, height, 1)
    found = fold(found if like.ndim - 1 in dims else found.mT, tuple(dims), keepdim=True)
    return found / math.prod(like.shape[dim] for dim in dims) if name == "mean" else found


def _by_whole_rows(op: dispatch.Overload, x: Expression, like: Tensor, args: Args, kwargs: Kwargs) -> list[Tensor]:
    *leading, height, width = like.shape
    count, pieces = max(BLOCK // (math.prod(leading) * width), 1), []
    for start in range(0, height, count):
        box = _box(x, slice(start, start + count), slice(None)).expand(*leading, min(count, height - start), width)
        made = op(box, *args[1:], **kwargs)
        pieces.append([each.view(*leading, -1) for each in (made if isinstance(made, tuple) else [made])])
    return [torch.cat(each, -1) for each in zip(*pieces, strict=True)]


def reduced(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """The result is replicated. NotImplemented for any other op, and where a backward would need the values."""
    if not (op in _FOLDS or op in _OF_WHOLE_ROWS) or not (found := Formula.of(x := args[0])):
        return NotImplemented
    expression = found.expression.detached()
    if expression.has_product or isinstance(expression, Factor) or (x.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    with dispatch.unobserved():  # This raises PyTorch's errors.
        likes = op(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args[1:], **kwargs)
    named = args[1] if len(args) > 1 else kwargs.get("dim")
    dims = {dim % x.ndim for dim in ([named] if isinstance(named, int) else named or range(x.ndim))}
    if not has_two_long_dims(x.shape[-2:]) or max(dims) < x.ndim - 2 or (op in _OF_WHOLE_ROWS and dims != {x.ndim - 1}):
        return NotImplemented
    shapes = likes if isinstance(likes, tuple) else [likes]
    with suppress(Inexpressible), torch.no_grad():
        if x.is_meta:
            results = shapes
        elif op in _FOLDS:
            results = [_folded(op, expression, x, dims, likes.dtype)]
        else:
            results = _by_whole_rows(op, expression, x, args, kwargs)
        pairs = zip(results, shapes, strict=True)
        made = tuple(replicated(y.to(like.dtype).reshape(like.shape).contiguous(), x.device_mesh) for y, like in pairs)
        return made if isinstance(likes, tuple) else made[0]
    return NotImplemented

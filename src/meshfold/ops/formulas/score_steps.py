"""The steps that only scores can take: those that need whole rows, and sums over the heads."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.dtensor.deferred.formulas import expressions
from meshfold.dtensor.deferred.formulas.expressions import Expression, cast, step
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.formulas.views import Inexpressible, Reshape, Take
from meshfold.ops.formulas.operands import Described, expression_of, has_scores

aten = torch.ops.aten

_MOST_HEADS = 128  # in a sum, which has steps for each


def _scores_of(x: Tensor, dim: int) -> Expression:
    if not Formula.of(x) or dim not in (-1, x.ndim - 1) or not (found := expression_of(x)).has_product:
        raise Inexpressible
    return found


def _softmax(x: Tensor, dim: int, half_to_float: bool = False) -> Described:
    return Described(expressions.Softmax((_scores_of(x, dim),), torch.float32 if half_to_float else x.dtype), x.shape)


def _largest(x: Tensor, dims: Sequence[int] = (), keepdim: bool = False) -> Described:
    if len(dims) != 1 or not keepdim:
        raise Inexpressible
    return Described(expressions.RowMaximum((_scores_of(x, dims[0]),), x.dtype), (*x.shape[:-1], 1))


def _largest_and_where(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Described, Described]:
    values = _largest(x, [dim], keepdim)
    return values, Described(
        expressions.RowMaximum((values.expression.parts[0].detached(),), torch.int64), values.shape
    )


def _over_heads(
    is_mean: bool, x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Described:
    """`nn.MultiheadAttention` takes the mean of its weights by default, although most callers drop that."""
    if dtype or not (has_scores(x) and dims and len(dims) == 1 and -x.ndim <= dims[0] < x.ndim):
        raise Inexpressible
    dim, wide = dims[0] % x.ndim, torch.promote_types(x.dtype, torch.float32)
    if dim >= x.ndim - 2 or x.shape[dim] > _MOST_HEADS or not x.is_floating_point():
        raise Inexpressible
    kept, found = (*x.shape[:dim], 1, *x.shape[dim + 1 :]), cast(expression_of(x), wide)
    shape = kept if keepdim else kept[:dim] + kept[dim + 1 :]
    heads = (found.viewed([Take(dim, range(n, n + 1), x.ndim), Reshape(kept, shape)]) for n in range(x.shape[dim]))
    total = reduce(partial(step, aten.add.Tensor, wide), heads)
    return Described(cast(step(aten.div.Scalar, wide, total, x.shape[dim]) if is_mean else total, x.dtype), shape)


def _summed(
    x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Described:
    """Along the keys, only the divisor of a softmax that is written out is recorded."""
    if dims and len(dims) == 1 and dims[0] in (-1, x.ndim - 1) and keepdim and not dtype:
        powers = _scores_of(x, dims[0])
        if isinstance(powers, expressions.Step) and powers.name == "exp":
            return Described(expressions.RowSum((powers,), x.dtype), (*x.shape[:-1], 1))
    return _over_heads(False, x, dims, keepdim, dtype)


BY_OP: dict[dispatch.Overload, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten.sum.dim_IntList: _summed,
    aten.mean.dim: partial(_over_heads, True),
    aten.amax.default: _largest,
    aten.max.dim: _largest_and_where,
}

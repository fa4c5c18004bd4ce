"""Keys and values whose heads a model repeats for its groups of queries are a formula, so that each head travels once.

    key.repeat_interleave(4, 1)
    key[:, :, None].expand(-1, -1, 4, -1, -1).reshape(batch, -1, length, features)  # or `flatten`, or `contiguous`
    key[:, :, None].repeat(1, 1, 4, 1, 1)

Any use other than attention stores them. That is no more than the model asked for, so it is not reported.
"""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, dtensor, hook
from meshfold.dtensor.boundary import is_here, layout_of, layout_on
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.deferred.formulas.expressions import Factor
from meshfold.dtensor.deferred.formulas.formula import Formula, moved
from meshfold.dtensor.deferred.formulas.views import Repeat
from meshfold.engine.arguments import Args, Kwargs
from meshfold.ops.formulas.calls import spelled

_INTERLEAVE, _REPEAT, _COPY = spelled("repeat_interleave"), spelled("repeat"), spelled("contiguous", "clone")
FUNCTIONS = _INTERLEAVE | _REPEAT | _COPY | spelled("reshape", "flatten")


class _Repeated(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: DTensor, keys: Factor, count: int) -> DTensor:
        ctx.count, shape = count, (x.shape[0], x.shape[1] * count, *x.shape[2:])
        ctx.set_materialize_grads(False)
        layout = layout_on(x.device_mesh, shape, x.dtype, moved(x.placements, []))
        return Formula.tensor(replace(keys, views=(Repeat(count),)), x.device_mesh, layout, x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return gradient if gradient is None else gradient.unflatten(1, (-1, ctx.count)).sum(2), None, None


def _repeated(x: Tensor, count: int) -> Tensor:
    made: Tensor = _Repeated.apply(x, Factor.of(x), count)
    return made


def _sizes(args: Args) -> list[Any]:
    return [*args[1]] if len(args) == 2 and isinstance(args[1], tuple | list) else [*args[1:]]


def _is_expanded(x: Tensor) -> bool:
    """Its copies must also be one to autograd."""
    is_own_leaf = x.requires_grad and not dtensor.is_view(x)
    return x.shape[2] > 1 and not x.stride(2) and not is_own_leaf


def _merges_copies(function: hook.Function, x: Tensor, args: Args, kwargs: Kwargs) -> bool:
    like = function(torch.empty(x.shape, device="meta"), *args[1:], **kwargs)
    return tuple(like.shape) == (x.shape[0], math.prod(x.shape[1:3]), *x.shape[3:])


def start(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if compiling.is_active() or not args:
        return NotImplemented
    if type(x := args[0]) is not DTensor or dtensor.ndim(x) != (4 if function in _INTERLEAVE else 5):
        return NotImplemented
    with hook.unhooked():
        if dispatch.is_transforming() or not is_here(x) or Deferred.of(x):
            return NotImplemented
        layout = layout_of(x)
        if not (x.is_floating_point() and x.numel() and layout.cuts[-2]) or layout.is_pending:
            return NotImplemented
        is_expanded = x.ndim == 5 and _is_expanded(x)
    if function in _INTERLEAVE:
        given = dict(zip(("repeats", "dim"), args[1:], strict=False)) | kwargs
        fits = given.keys() == {"repeats", "dim"} and given["dim"] in (1, -3) and type(given["repeats"]) is int
        return _repeated(x, given["repeats"]) if fits and given["repeats"] > 1 else NotImplemented
    if function in _REPEAT:
        sizes = _sizes(args)
        if len(sizes) != 5 or sizes != [1, 1, sizes[2], 1, 1] or x.shape[2] != 1 or cast(int, sizes[2]) < 2:
            return NotImplemented
        return _repeated(x.squeeze(2), sizes[2]).unflatten(1, (-1, sizes[2]))
    if not is_expanded or not (function in _COPY or _merges_copies(function, x, args, kwargs)):
        return NotImplemented
    made = _repeated(x.select(2, 0), x.shape[2])
    return made.unflatten(1, x.shape[1:3]) if function in _COPY else made

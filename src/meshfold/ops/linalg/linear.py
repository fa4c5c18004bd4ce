"""`F.linear` of sharded rows and plain weights, as one autograd node.

It is a model's commonest call. Through DTensor it is four ops, and eight more in the backward, of which all but three
are views that only cost the host time. It sends nothing and needs no plan, so a new length costs it nothing either.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from meshfold._cache import BoundedCache
from meshfold._torch import autograd, dispatch, dtensor, hook, watched
from meshfold.dtensor import handlers, keys
from meshfold.dtensor.boundary import Entry, Exit, enter, layout_of, layout_on, leave
from meshfold.engine.arguments import Args, Kwargs

_PLAIN = Tensor, torch.nn.Parameter
_AUTOCAST = torch.float16, torch.bfloat16, torch.float32  # It leaves other dtypes as they are.


class _Crossings(NamedTuple):
    rows: Entry
    weight: Entry
    bias: Entry
    result: Exit


_known: BoundedCache[_Crossings | bool] = keys.plan_cache(512)  # False where the call needs the general way


def _crossings(x: DTensor, weight: Tensor, dtype: torch.dtype) -> _Crossings | bool:
    """Every mesh dim must divide the rows. A gradient could otherwise be `Partial` there, and would have to be sent."""
    mesh, shardings = x.device_mesh, map(dtensor.sharding, x.placements)
    fits = weight.ndim == 2 and x.shape[-1:] == weight.shape[1:] and weight.numel() and dtype.is_floating_point
    if not (fits and x.is_contiguous() and all(own and own[0] < x.ndim - 1 for own in shardings)):
        return False

    def shared(shape: torch.Size) -> Entry:
        whole = layout_on(mesh, shape, weight.dtype)
        shares = whole.placed([Partial()] * mesh.ndim)
        return Entry(whole, Exit(mesh, shares, shares), fills_in=False)

    rows = replace(layout_of(x), dtype=dtype)
    result = rows.resized(x.ndim - 1, len(weight))
    entry = Entry(rows, Exit(mesh, rows, rows), fills_in=False)
    return _Crossings(entry, shared(weight.shape), shared(weight.shape[:1]), Exit(mesh, result, result))


class _Linear(dispatch.AutogradFunction):
    """Its result gets its values afterwards, so that a checkpoint which has all that it saved stops before that."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, weight: Tensor, bias: Tensor | None, crossings: _Crossings) -> DTensor:
        ctx.crossings, ctx.of_weight, ctx.label = crossings, weight.grad_fn, "linear"
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        return dtensor.wrap(dtensor.local_of(x).detach(), crossings.result.spec)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, weight), (entry, _, _, result) = ctx.saved_tensors, ctx.crossings
        of_x = of_weight = of_bias = None
        if gradient is not None:
            with hook.unhooked():
                local = enter(gradient, result.reverse)
                rows = local.flatten(0, -2)
                if weight is not None:
                    of_x = leave([rows.mm(weight).view(*local.shape[:-1], weight.shape[1])], [entry.reverse])[0]
                if x is not None and autograd.will_run(ctx.of_weight):
                    of_weight = rows.t().mm(enter(x, entry).flatten(0, -2))
                of_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return of_x, of_weight, of_bias, None


def _dtype_of_result(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype | None:
    """None unless the operands fit together."""
    device, dtype = weight.device, weight.dtype
    if type(weight) not in _PLAIN or weight.layout != torch.strided or x.device != device:
        return None
    if bias is not None and not (
        type(bias) in _PLAIN and (bias.shape, bias.dtype, bias.device) == (weight.shape[:1], dtype, device)
    ):
        return None
    if dispatch.autocast_dtypes() and not weight.is_meta and torch.is_autocast_enabled(device.type):
        is_cast = x.dtype in _AUTOCAST and dtype in _AUTOCAST
        return torch.get_autocast_dtype(device.type) if is_cast else None
    return dtype if x.dtype == dtype else None


def _with_plain_weights(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or type(args[0]) is not DTensor or watched.is_marked(args[0]):
        return NotImplemented
    x: Any = args[0]
    weight, bias = args[1], args[2] if len(args) > 2 else None
    with hook.unhooked():
        if not (dtype := _dtype_of_result(x, weight, bias)):
            return NotImplemented
        if (crossings := _known.get(key := (dtensor.cache_key(x), weight.shape, weight.dtype, dtype))) is None:
            crossings = _known.store(key, _crossings(x, weight, dtype))
        if isinstance(crossings, bool):
            return NotImplemented
        needs_gradient = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
        if not (needs_gradient and torch.is_grad_enabled()):
            return dtensor.wrap(function(crossings.rows.unwrap(x), weight, bias), crossings.result.spec)
        weight, bias = enter(weight, crossings.weight), None if bias is None else enter(bias, crossings.bias)
        if not x.dtype == weight.dtype == dtype:
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        result = _Linear.apply_directly(x, weight, bias, crossings)
        dtensor.fill_in(result, autograd.unrecorded(function, dtensor.local_of(x), weight, bias))
        return result


handlers.TAKE_PLAIN[F.linear] = _with_plain_weights

"""view, reshape, flatten and unflatten, where DTensor's own would raise or gather: shards that do not line up."""

import operator
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook
from meshfold.dtensor import keys, view_copies
from meshfold.dtensor.boundary import communicator, is_here, layout_of, relayout
from meshfold.dtensor.reshape import Reshape, stock_can_view
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import Recipe, View, op
from meshfold.mesh.plan import reports


class _Verdict(NamedTuple):
    shape: tuple[int, ...]
    is_view: bool  # as PyTorch promises
    by_stock: bool


_plans: BoundedCache[Reshape] = keys.plan_cache(256)
_verdicts: BoundedCache[_Verdict | None] = keys.plan_cache(2048)


def _reshaped(shape: tuple[int, ...], x: Tensor) -> Tensor:
    assert isinstance(x, DTensor)
    with hook.unhooked():
        if x.numel() < 2 or not dtensor.can_reduce_twice(x):
            layout = layout_of(x)
            x = relayout(x, layout.replicated() if x.numel() < 2 else layout.settled())
        plan = _plans.get(key := (dtensor.cache_key(x), shape))
        mesh = x.device_mesh
        return (plan or _plans.store(key, Reshape(mesh, layout_of(x), shape)))(x)


def _verdict(function: hook.Function, args: Args, kwargs: Kwargs) -> _Verdict | None:
    """None if the call is no change of shape."""
    tensors = arguments.tensors_in(*args, *kwargs.values())
    if not is_here(x := cast(DTensor, tensors[0])):
        return None
    with dispatch.without_dispatch_modes():
        metas = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta") for each in tensors]
        args, kwargs = arguments.replaced(args, kwargs, metas)
        result = function(*args, **kwargs)
        if result.dtype != x.dtype or result.shape == x.shape:
            return None
        shape = tuple(result.shape)
        return _Verdict(shape, result.untyped_storage() is metas[0].untyped_storage(), stock_can_view(x, shape))


def _viewable(
    shape: tuple[int, ...], placements: Sequence[Placement], gradients: Sequence[Any]
) -> tuple[Tensor] | None:
    """A gradient may be sharded where the result was not, so that DTensor cannot view it as `shape`."""
    (gradient,) = gradients
    if not isinstance(gradient, DTensor) or gradient.placements == placements:
        return None
    with hook.unhooked():
        if (verdict := _cached_verdict(Tensor.reshape, (gradient, shape), {})) is None or verdict.by_stock:
            return None
        mesh = gradient.device_mesh
        source = layout_of(gradient)
        target = source.placed(placements).settled()
        reports.report_move("the gradient of a view", source, target, communicator(mesh))
        return (relayout(gradient, target),)


def _quick_key(function: hook.Function, args: Args, kwargs: Kwargs) -> Hashable:
    """For `x.view(2, -1)` and its like, which programs call all the time; None for any other call."""
    if kwargs or type(args[0]) is not DTensor:
        return None
    sizes = args[1:] if len(args) != 2 or type(args[1]) not in (tuple, list, torch.Size) else tuple(args[1])
    return (function, dtensor.cache_key(args[0]), sizes) if {*map(type, sizes)} <= {int} else None


def _cached_verdict(function: hook.Function, args: Args, kwargs: Kwargs) -> _Verdict | None:
    if (key := _quick_key(function, args, kwargs)) is None:
        key, (x, *others) = keys.described(function, args, kwargs)
        if others and "_as" not in function.__name__:  # tensors that stand for sizes
            return _cached_verdict(function, *arguments.replaced(args, kwargs, [x, *map(operator.index, others)]))
    try:
        return _verdicts[key]
    except KeyError:
        pass
    except TypeError:
        return None  # sizes that torch.compile keeps symbolic
    return _verdicts.store(key, _verdict(function, args, kwargs))


def _reshape(function: hook.Function, input: DTensor, *sizes: Any, **kwargs: Any) -> Any:
    with hook.unhooked():
        if (verdict := _cached_verdict(function, (x := input, *sizes), kwargs)) is None:
            return NotImplemented
        if verdict.by_stock:
            # DTensor's `unflatten` fails in inference mode.
            result = x.view(verdict.shape) if verdict.is_view else x.reshape(verdict.shape)
            if result.grad_fn:
                result.grad_fn.register_prehook(partial(_viewable, tuple(x.shape), cast(DTensor, result).placements))
            return result
    read = partial(_reshaped, verdict.shape)
    view = View(read, lambda base, new: _reshaped(tuple(base.shape), new))
    return view_copies.make("view", x, view) if verdict.is_view else read(x)


_ALONG = "nothing where DTensor can name the result's layout. Otherwise the elements that change hands, in one exchange"
for _name, _sample in {
    "view": "x.OP(-1)",
    "reshape": "x.OP(x.shape[::-1])",
    "flatten": "image.OP(0, 1)",
    "unflatten": "pairs.OP(1, (2, -1))",
    **dict.fromkeys(["view_as", "reshape_as", "ravel"]),
}.items():
    op(_name, sends=_sample and _ALONG, sample=_sample)(Recipe(partial(_reshape, getattr(Tensor, _name))))

"""Let `.item()`, printing, casts and in-place ops see the true value of a Partial tensor, not one rank's share."""

import numbers
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from meshfold._torch import dispatch, dtensor, hook
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, leave, relayout
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.plan import reports

_READS = ("item", "__float__", "__int__", "__index__", "__complex__", "__bool__", "is_nonzero")
_CASTS = ("to", "type", "type_as", "long", "int", "short", "char", "byte", "bool")


def _is_pending(x: object) -> bool:
    if isinstance(x, DTensor):
        for placement in x.placements:
            if placement.is_partial():
                return x.device_mesh.get_coordinate() is not None
    return False


def settled(x: DTensor) -> DTensor:
    """`x` with its pending reductions carried out. All ranks that share them must take part."""
    with hook.unhooked():
        return relayout(x, layout_of(x).settled()) if _is_pending(x) else x


def shown(x: DTensor) -> DTensor:
    """What to print for `x`. A masked embedding can be reduced only once, so printing must leave it alone."""
    with torch.no_grad():
        return settled(x) if dtensor.can_reduce_twice(x) else x


class _FirstRankOnly(dispatch.AutogradFunction):
    """Spread a value as a pending sum, exactly. Every term of a sum has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: bool) -> Tensor:
        return x.clone() if first else torch.full_like(x, -0.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def is_recorded(*tensors: Tensor) -> bool:
    """Whether autograd or a tracer must see a write, so that it cannot go straight to the local tensor."""
    return dispatch.is_recording() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def overwrite(target: DTensor, value: DTensor) -> None:
    """Write `value` into `target`, which keeps its placements, so that its views stay right."""
    mesh = target.device_mesh
    layout = layout_of(target)
    whole = layout_of(value, mesh.shape).placed(layout.settled().placements)
    local = enter(value, Entry(whole, Exit(mesh, whole, whole))).to(target.dtype)
    for placement, rank in zip(layout.placements, mesh.get_coordinate() or (), strict=True):
        if isinstance(placement, Partial) and placement.reduce_op not in ("avg", "max", "min"):
            if placement.reduce_op != "sum" or not dtensor.can_reduce_twice(target):
                raise RuntimeError(f"cannot write in place to a tensor that is {placement!r}; redistribute it first")
            local = _FirstRankOnly.apply(local, rank == 0)
    if is_recorded(target, local):
        pending = frozenset(m for m, placement in enumerate(layout.placements) if placement.is_partial())
        target.copy_(leave([local], [Exit(mesh, layout, layout, passed_through=pending)])[0])
    else:
        own = dtensor.local_of(target)
        if own.data_ptr() != local.data_ptr() or not (own.is_contiguous() and local.is_contiguous()):
            own.copy_(local.clone() if own.untyped_storage() is local.untyped_storage() else local)
        torch.autograd.graph.increment_version(target)


def assign(op: str, target: DTensor, value: Tensor) -> None:
    """`overwrite` for a result of `op`, which may be sharded where the target is not."""
    with hook.unhooked():
        mesh = target.device_mesh
        reports.report_move(f"the result of {op}", layout_of(value, mesh.shape), layout_of(target), communicator(mesh))
        overwrite(target, cast(DTensor, value))


def _read(function: hook.Function, input: DTensor) -> Any:
    """From the local tensor, since DTensor's own way fails in inference mode."""
    with hook.unhooked(), torch.no_grad():
        if (x := input).numel() != 1:
            return NotImplemented
        if not all(placement.is_replicate() for placement in x.placements):
            x = relayout(x, layout_of(x).replicated())
        return function(dtensor.local_of(x).detach())


def _as_template(x: Any) -> Any:
    return dtensor.local_of(x).new_empty(0) if isinstance(x, DTensor) else x


def _may_round_shares(x: object, *args: Any, **kwargs: Any) -> bool:
    return isinstance(x, DTensor) and (torch.is_inference_mode_enabled() or _is_pending(x))


def _cast(function: hook.Function, *args: Any, **kwargs: Any) -> Any:
    """In inference mode, and in some versions outside it, DTensor would round each rank's share to an integer.

    It would also reshard the tensor that only names the dtype, which can make that one a float.
    """
    x = args[0]
    with hook.unhooked():
        named = {key: _as_template(each) for key, each in kwargs.items() if key != "memory_format"}
        probe = function(*map(_as_template, args), **named)
        if not isinstance(probe, Tensor):
            return NotImplemented
        if probe.dtype != x.dtype and not (probe.is_floating_point() or probe.is_complex()):
            x = settled(x)
        if not any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values())):
            return function(x, *args[1:], **kwargs)
        options = {key: each for key, each in kwargs.items() if not isinstance(each, Tensor)}
        return x.to(probe.device, probe.dtype, *args[2:], **options)


@op("__format__")
@Recipe
def _format(x: Tensor, format_spec: str) -> Any:
    return format(x.item(), format_spec) if format_spec and x.ndim == 0 else NotImplemented


_SCALINGS = {"mul_", "div_", "__imul__", "__idiv__", "__itruediv__", "neg_", "zero_"}
_COMBINATIONS = {"add_", "sub_", "__iadd__", "__isub__", "copy_"}


def _is_linear(name: str, target: DTensor, others: Args, kwargs: Kwargs) -> bool:
    """Whether doing it to each rank's share does it to the sum. Gradient accumulation and clipping rely on this."""
    pending = [p for p in target.placements if isinstance(p, Partial)]
    if kwargs.keys() - {"alpha", "non_blocking"} or any(p not in (Partial("sum"), Partial("avg")) for p in pending):
        return False
    if name in _COMBINATIONS:
        return isinstance(others[0], DTensor) and others[0].placements == target.placements
    return name in _SCALINGS and all(isinstance(x, numbers.Number | Tensor) and not _is_pending(x) for x in others)


def write(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if not (args and _is_pending(target := args[0])):
        return NotImplemented
    with hook.unhooked():
        if _is_linear(function.__name__, target, args[1:], kwargs):
            return NotImplemented
        value = cast(DTensor, settled(target).clone())
        result = function(value, *args[1:], **kwargs)
        overwrite(target, value)
    return target if result is value else result


for _name in _READS:
    op(_name)(Recipe(partial(_read, getattr(Tensor, _name))))
for _name in _CASTS:
    op(_name, when=_may_round_shares)(Recipe(partial(_cast, getattr(Tensor, _name))))

"""`Partial` tensors: finish them where a rank's share will not do, and write to a tensor in its own layout."""

import cmath
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from meshfold._torch import autograd, dispatch, dtensor, hook, stack, watched
from meshfold._torch.proposal import Proposal
from meshfold.dtensor.boundary import (
    Entry,
    Exit,
    communicator,
    enter,
    is_here,
    layout_of,
    leave,
    memory_order,
    relayout,
)
from meshfold.dtensor.deferred import base as deferred
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports

finding_shares: set[autograd.Node] = set()  # These nodes lead to weights whose gradients are averaged later.


def is_pending(x: object) -> bool:
    if isinstance(x, DTensor):
        for placement in x.placements:
            if placement.is_partial():
                return dtensor.is_ordinary(x)
    return False


def settled(x: DTensor) -> DTensor:
    """`x` with its `Partial` shares reduced. All ranks that share them must take part."""
    with hook.unhooked():
        return relayout(x, layout_of(x).settled()) if is_pending(x) else x


class _FirstRankOnly(dispatch.AutogradFunction):
    """Spread a value as a `Partial` sum, exactly. Every term of a sum has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: bool) -> Tensor:
        return x.clone() if first else torch.full_like(x, -0.0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def is_recorded(*tensors: Tensor) -> bool:
    """Whether autograd or a tracer must see a write, so that it cannot go straight to the local tensor."""
    return dispatch.is_recording() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def local_share(value: Tensor, layout: Layout, mesh: DeviceMesh) -> Tensor:
    """This rank's part of `value` under `layout`. A reduction stays pending where both have it."""
    source = layout_of(value, mesh)
    kept = [
        old == new and value.dtype == layout.dtype
        for old, new in zip(source.placements, layout.placements, strict=True)
    ]
    whole = source.placed(
        [
            new if keeps or not new.is_partial() else Replicate()
            for new, keeps in zip(layout.placements, kept, strict=True)
        ]
    )
    local = enter(value, Entry(whole, Exit(mesh, whole.settled(), whole.settled()))).to(layout.dtype)
    for placement, rank, keeps in zip(layout.placements, mesh.get_coordinate() or (), kept, strict=True):
        if isinstance(placement, Partial) and not keeps and placement.reduce_op not in ("avg", "max", "min"):
            if placement.reduce_op not in ("sum", "norm") or hasattr(placement, "mask_buffer"):
                raise RuntimeError(f"cannot write in place to a tensor that is {placement!r}; redistribute it first")
            local = _FirstRankOnly.apply(local, rank == 0)
    return local


def overwrite(target: DTensor, value: Tensor) -> None:
    """Write `value` into `target`, which keeps its placements, so that its views stay right."""
    mesh, layout = target.device_mesh, layout_of(target)
    local = local_share(value, layout, mesh)
    if is_recorded(target, local):
        pending = frozenset(m for m, placement in enumerate(layout.placements) if placement.is_partial())
        target.copy_(leave([local], [Exit(mesh, layout, layout, passed_through=pending)])[0])
    else:
        own = dtensor.local_of(target)
        if own.data_ptr() != local.data_ptr() or not (own.is_contiguous() and local.is_contiguous()):
            own.copy_(local.clone() if own.untyped_storage() is local.untyped_storage() else local)
        torch.autograd.graph.increment_version(target)
        if watcher := watched.watcher(target):
            watcher.after_write(target)


def replace(target: DTensor, value: Tensor) -> None:
    """`overwrite`; or if the shapes differ, resize `target` as `out=` does."""
    deferred.compute([target])
    if target.shape == value.shape:
        overwrite(target, value)
    elif watched.is_marked(target):
        raise RuntimeError(
            f"a piece of a sharded dim cannot be resized from {list(target.shape)} to {list(value.shape)}"
        )
    else:
        dtensor.become(target, cast(DTensor, value.to(target.dtype)))


def assign(op: str, target: DTensor, value: Tensor) -> None:
    """`overwrite` for a result of `op`, which may be sharded where the target is not."""
    with hook.unhooked():
        mesh = target.device_mesh
        reports.report_move(f"the result of {op}", layout_of(value, mesh), layout_of(target), communicator(mesh))
        replace(target, value)


def is_finding_share() -> bool:
    """A hook or a recomputation may run as a part of such a node, and its results are the user's."""
    return bool(finding_shares) and stack.running_node() in finding_shares and stack.is_called_by_engine()


def sums_across_ranks(call: Proposal) -> bool:
    """The derivative of a broadcast is such a sum."""
    if call.op is not torch.ops.aten.sum.dim_IntList and call.op is not torch.ops.aten.sum.default:
        return False
    layout = layout_of(call.args[0])
    return not layout.is_pending and any(layout.cuts[dim] for dim in _summed_dims(*call.args))


def _summed_dims(x: Tensor, dims: Sequence[int] | None = None, keepdim: bool = False) -> list[int]:
    return [dim for dim in range(x.ndim) if not dims or dim in dims or dim - x.ndim in dims]


def exit_of_share(args: Args, kwargs: Kwargs) -> Exit:
    """For the result of such a sum, if each rank keeps its share."""
    x, dims, keeps_dims = args[0], _summed_dims(*args), any(args[2:])
    kept = [dim for dim in range(x.ndim) if keeps_dims or dim not in dims]
    placements = [
        each if not own else Partial() if own[0] in dims else dtensor.make_shard(kept.index(own[0]), own[1])
        for each, own in zip(x.placements, map(dtensor.sharding, x.placements), strict=True)
    ]
    shape = [1 if dim in dims else x.shape[dim] for dim in kept]
    layout = layout_of(x).beside(placements, shape, kwargs.get("dtype") or x.dtype)
    return Exit(x.device_mesh, layout, layout)


def sum_as_share(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    if not is_finding_share():
        return NotImplemented
    return exit_of_share(args, kwargs).wrap(op(dtensor.local_of(args[0]), *args[1:], **kwargs))


def fitted_to(target: Tensor, value: Any) -> Any:
    """`value`, gathered across the ranks that each have all of `target`, if that is less than the result would send."""
    with hook.unhooked():
        if not (isinstance(target, DTensor) and is_here(value) and value.device_mesh == target.device_mesh):
            return value
        own, pairs = layout_of(value), zip(value.placements, target.placements, strict=True)
        wanted = own.placed([new if new.is_replicate() and dtensor.sharding(old) else old for old, new in pairs])
        if wanted == own or own.nbytes >= layout_of(target).nbytes:
            return value
        reports.report_move("a write to a whole tensor", own, wanted, communicator(value.device_mesh))
        return relayout(value, wanted)


def for_user(result: Any) -> Any:
    """The result of an op, with its small `Partial` tensors finished."""
    if isinstance(result, list | tuple):
        return type(result)(map(for_user, result)) if any(map(is_pending, result)) else result
    if not (is_pending(result) and layout_of(result).is_small_partial) or is_finding_share():
        return result
    layout, mesh = layout_of(result), result.device_mesh
    finished = Exit(mesh, layout, layout.settled(), memory_order(result))
    return finished.wrap(dtensor.local_of(result))


def total_norm(
    stock: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`get_total_norm`. Taken one by one, each norm of a sharded tensor would cost a collective of its own."""
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    is_sharded = any(isinstance(x, DTensor) for x in listed)
    return stock(listed, norm_type, error_if_nonfinite, foreach or None if is_sharded else foreach)


_SCALINGS = ("mul", "div", "_foreach_mul", "_foreach_div")


def is_at_risk(call: Proposal) -> bool:
    """Whether doing this op to each rank's share could give another result than doing it to their sum."""
    name, given = dispatch.op_name(call.op), tensors_in(*call.args)
    return name in (*_SCALINGS, "_to_copy") and any(map(is_pending, given))


def finishing_if_needed(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """Shares that cancel lose their sum if each is rounded, and give NaN if each is scaled to an infinity."""
    name, x = dispatch.op_name(op), args[0]
    if name == "_to_copy":
        new = kwargs.get("dtype") or x.dtype
        is_safe = new == x.dtype or (
            (new.is_floating_point or new.is_complex) and torch.promote_types(x.dtype, new) == new
        )
    else:
        factors = args[1] if isinstance(args[1], list | tuple) else args[1:2]
        is_safe = all(_keeps_finite(each, divides=name.endswith("div")) for each in factors)
    if is_safe:
        return NotImplemented
    given = tensors_in(*args, *kwargs.values())
    args, kwargs = replaced(args, kwargs, [settled(x) if isinstance(x, DTensor) else x for x in given])
    return op(*args, **kwargs)


def _keeps_finite(factor: Any, divides: bool) -> bool:
    """A tensor of factors is taken to be finite, but one of divisors may well hold a zero."""
    if isinstance(factor, Tensor):
        return not divides
    return bool(factor) if divides else cmath.isfinite(factor)

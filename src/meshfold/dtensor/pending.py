"""Read the true value of a Partial tensor, not one rank's share, and write to a tensor in its own layout."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold.dtensor import shuffles
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, leave, relayout
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports


def is_pending(x: object) -> bool:
    if isinstance(x, DTensor):
        for placement in x.placements:
            if placement.is_partial():
                return dtensor.is_ordinary(x)
    return False


def settled(x: DTensor) -> DTensor:
    """`x` with its pending reductions carried out. All ranks that share them must take part."""
    with hook.unhooked():
        return relayout(x, layout_of(x).settled()) if is_pending(x) else x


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


def local_share(value: Tensor, layout: Layout, mesh: DeviceMesh) -> Tensor:
    """This rank's part of `value` under `layout`. A reduction stays pending where both have it."""
    source = layout_of(value, mesh.shape)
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
    shuffles.send([target])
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
        reports.report_move(f"the result of {op}", layout_of(value, mesh.shape), layout_of(target), communicator(mesh))
        replace(target, value)

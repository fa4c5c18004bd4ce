"""Ops that need the true values of a tensor, not one rank's share of them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook
from meshfold.dtensor import pending
from meshfold.dtensor.boundary import communicator, layout_of, relayout
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.plan import reports


def _whole(name: str, x: DTensor) -> Tensor:
    with hook.unhooked(), torch.no_grad():
        layout = layout_of(x)
        reports.report_move(name, layout, layout.replicated(), communicator(x.device_mesh))
        return dtensor.local_of(relayout(x, layout.replicated())).detach()


op("_local_scalar_dense")(Recipe(lambda input: _whole("item", input).item()))
op("tolist")(Recipe(lambda input: _whole("tolist", input).tolist()))
op("_is_all_true")(Recipe(lambda input: input.all()))  # `torch.distributions` checks its arguments with these
op("_is_any_true")(Recipe(lambda input: input.any()))


@op("numpy")
@Recipe
def _numpy(input: DTensor, *, force: bool = False) -> Any:
    """Read-only, since a write could not reach the other ranks."""
    whole = _whole("numpy", input).requires_grad_(input.requires_grad)
    array = whole.numpy(force=force)
    array.flags.writeable = False
    return array


@op("__format__")
@Recipe
def _format(input: Tensor, format_spec: str) -> Any:
    return format(input.item(), format_spec) if format_spec and input.ndim == 0 else NotImplemented


@op("equal")
@Recipe
def _equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


op("allclose")(Recipe(lambda input, other, *args, **kwargs: bool(input.isclose(other, *args, **kwargs).all())))


def _rounds_shares(x: object = None, *, dtype: torch.dtype | None = None, **_: object) -> bool:
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex) and pending.is_pending(x)


@op("_to_copy", when=_rounds_shares)
@Recipe
def _cast(input: DTensor, **options: Any) -> Any:
    return (
        NotImplemented
        if options["dtype"] == input.dtype
        else torch.ops.aten._to_copy(pending.settled(input), **options)
    )

"""Ops that need the true values of a tensor, not one rank's share of them."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import communicator, layout_of, relayout
from meshfold.dtensor.plain import equality
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.plan import reports


def _whole(name: str, x: DTensor) -> Tensor:
    with hook.unhooked(), torch.no_grad():
        if dtensor.is_replicated(x):
            whole = dtensor.local_of(x)
        else:
            layout = layout_of(x)
            reports.report_move(name, layout, layout.replicated(), communicator(x.device_mesh))
            whole = dtensor.local_of(relayout(x, layout.replicated()))
        equality.before_read(x)
        return whole.detach()


def _number(convert: Callable[[Tensor], object], input: DTensor) -> Any:
    return convert(_whole("item", input)) if input.numel() == 1 else NotImplemented


# `torch.tensor` of a list calls these while it has turned the dispatcher's way to DTensor off.
for _convert in (float, int, complex, bool, operator.index):
    op(f"__{_convert.__name__}__")(Recipe(partial(_number, _convert), only_reads=True))
op("item", "_local_scalar_dense")(Recipe(partial(_number, Tensor.item), only_reads=True))
op("tolist")(Recipe(lambda input: _whole("tolist", input).tolist(), only_reads=True))
op("_is_all_true")(Recipe(lambda input: input.all()))  # `torch.distributions` checks its arguments with these
op("_is_any_true")(Recipe(lambda input: input.any()))


def _numpy(input: DTensor, *, force: bool = False) -> Any:
    """Read-only, since a write could not reach the other ranks."""
    whole = _whole("numpy", input).requires_grad_(input.requires_grad)
    array = whole.numpy(force=force)
    array.flags.writeable = False
    return array


op("numpy")(Recipe(_numpy, only_reads=True))
op("__array__")(Recipe(lambda input, dtype=None: np.asarray(_numpy(input), dtype), only_reads=True))


@op("__format__")
@Recipe
def _format(input: Tensor, format_spec: str) -> Any:
    return format(input.item(), format_spec) if format_spec and input.ndim == 0 else NotImplemented


@op("equal")
@Recipe
def _equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


op("allclose")(Recipe(lambda input, other, *args, **kwargs: bool(input.isclose(other, *args, **kwargs).all())))

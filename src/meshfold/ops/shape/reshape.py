"""view, and so reshape, flatten and unflatten, where DTensor's own would raise or gather."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dtensor
from meshfold.dtensor import keys, partials
from meshfold.dtensor.boundary import communicator, layout_of
from meshfold.dtensor.views.reshape import Reshape, keeps_elements, nearest_layout
from meshfold.engine.op import Operand
from meshfold.engine.registry import View, op
from meshfold.mesh.layout import Layout

_plans: BoundedCache[Reshape] = keys.plan_cache(256)


def _reshaped(shape: tuple[int, ...], x: Any) -> DTensor:
    plan = _plans.get(key := (dtensor.cache_key(x), shape))
    return (plan or _plans.store(key, Reshape(x.device_mesh, layout_of(x), shape)))(x)


def _viewed(layout: Layout, x: Any) -> DTensor:
    local = dtensor.local_of(x).view(layout.local_shape(communicator(x.device_mesh).coordinate))
    strides = torch.empty_strided(x.shape, x.stride(), device="meta").view(layout.shape).stride()
    return dtensor.wrap(
        local, dtensor.make_spec(x.device_mesh, layout.placements, layout.shape, strides, x.dtype, False)
    )


def _write(base: Any, new: Any) -> None:
    partials.overwrite(base, _reshaped(tuple(base.shape), new))


_SENDS = "nothing where DTensor can name the result's layout. Otherwise the elements that change hands, in one exchange"


@op("view", also=["_unsafe_view"], sends=_SENDS, sample="x.OP(-1)")
def _view(input: Operand, size: Sequence[int] | torch.dtype) -> View | None:
    if isinstance(size, torch.dtype) or input.layout is None or max(input.shape, default=1) == 1:
        return None
    shape = tuple(torch.empty(input.shape, device="meta").view(size).shape)
    if keeps_elements(input.layout, viewed := nearest_layout(input.layout, shape)):
        return View(partial(_viewed, viewed), None)
    return View(partial(_reshaped, shape), _write)


for _name, _sample in (
    ("reshape", "x.OP(x.shape[::-1])"),
    ("flatten", "image.OP(0, 1)"),
    ("unflatten", "pairs.OP(1, (2, -1))"),
):
    op(_name, sends=_SENDS, sample=_sample)(_view)  # PyTorch makes these of `view`

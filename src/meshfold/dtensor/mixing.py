"""Calls in which DTensor has objected to a plain tensor."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, hook, propagation
from meshfold.dtensor.boundary import is_here
from meshfold.dtensor.net.writes import each_by_itself
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs


def again(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """NotImplemented if the user has mixed them. But the op may have made the plain tensor itself."""
    given = arguments.tensors_in(*args, *kwargs.values())
    spread = [x for x in given if isinstance(x, DTensor)]
    if not all(map(is_here, spread)):
        return NotImplemented
    if all(isinstance(x, DTensor) or not x.ndim for x in given):
        with propagation.plain_as_replicated():
            result = function(*args, **kwargs)
        mesh = spread[0].device_mesh
        return dispatch.tree_map_only(
            Tensor, lambda x: x if isinstance(x, DTensor) else DTensor.from_local(x, mesh), result
        )
    if getattr(function, "__name__", "").startswith("_foreach_") and len(args[0]) > 1:
        results = each_by_itself(function, args, kwargs)
        return results and tuple(results)
    if not any(x.ndim for x in spread):  # they count as numbers, as plain tensors without dims do beside DTensors
        args, kwargs = arguments.replaced(
            args, kwargs, [x.full_tensor() if isinstance(x, DTensor) else x for x in given]
        )
        return function(*args, **kwargs)
    return NotImplemented

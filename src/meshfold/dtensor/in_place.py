"""The in-place forms of declared ops."""

from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, hook, spellings
from meshfold.dtensor import calls, partials
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import Declaration


def call(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """The in-place form of one of our ops. Where PyTorch's own op runs on the shards, it writes to them."""
    name = declaration.name
    if not (args and isinstance(target := args[0], DTensor)):
        return NotImplemented
    if kwargs.get("dtype") not in (None, target.dtype):
        raise RuntimeError(f"{name}_ needs dtype to be that of the tensor, {target.dtype}; got {kwargs['dtype']}")
    args = (target, *dispatch.tree_map_only(DTensor, partial(partials.fitted_to, target), args[1:]))
    if partials.is_recorded(*arguments.tensors_in(*args, *kwargs.values())):
        source = target.clone()  # the backward may need the old values
        result = calls.call(declaration, spellings.out_of_place(function, name), (source, *args[1:]), kwargs)
    else:
        result = calls.call(declaration, function, args, kwargs)
    if result is NotImplemented:
        return NotImplemented
    partials.assign(f"{name}_", target, result)
    return target

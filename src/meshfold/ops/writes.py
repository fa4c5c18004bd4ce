"""In-place calls on DTensors."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import hook, spellings
from meshfold.ops import pending
from meshfold.ops.arguments import Args, Kwargs


def assign(target: DTensor, value: Tensor) -> None:
    with hook.unhooked():
        pending.overwrite(target, cast(DTensor, value))


def _through_copy(name: str, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """The in-place form of one of our ops."""
    if not (args and isinstance(target := args[0], DTensor)):
        return NotImplemented
    if kwargs.get("dtype") not in (None, target.dtype):
        raise RuntimeError(f"{name}_ needs dtype to be that of the tensor, {target.dtype}; got {kwargs['dtype']}")
    source = target.clone() if target.requires_grad else target  # the backward may need the old values
    assign(target, getattr(torch, name)(source, *args[1:], **kwargs))
    return target


def handlers(owned: list[str]) -> Iterator[tuple[hook.Function, hook.Handler]]:
    yield from ((function, pending.write) for function in spellings.in_place_functions())
    for name in owned:
        yield from ((function, partial(_through_copy, name)) for function in spellings.spellings(f"{name}_"))

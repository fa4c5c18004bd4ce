"""Functions that PyTorch builds from our ops in C++, where the hook does not see those. Here they are built again.

A recipe gives NotImplemented for input that PyTorch refuses, which then raises its own error.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.ops.shape import views


def _expand_as(input: Tensor, other: Tensor) -> Any:
    """In inference mode, DTensor's own gives shards of the wrong size. `F.normalize` calls it."""
    return input.expand(other.shape)


def _is_all_true(input: Tensor) -> Any:
    """`torch.distributions` checks its arguments with this, which DTensor lacks."""
    return input.all()


def _msort(input: Tensor) -> Any:
    return input.sort(0).values


def _narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Any:
    if dim >= input.ndim:
        return NotImplemented
    return input.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


def _squeeze_copy(input: Tensor, *dims: Any, **named: Any) -> Any:
    """DTensor's own also drops a dim of which this rank happens to hold one element."""
    return input.squeeze(*dims, **named).clone(memory_format=torch.contiguous_format)


def _trace(input: Tensor) -> Any:
    return torch.diagonal_copy(input).sum() if input.ndim == 2 and input.dtype != torch.bool else NotImplemented


def _stacked(dim: int, new_dims: dict[int, Sequence[int]], tensors: Sequence[Tensor]) -> Any:
    """`new_dims` tells where a tensor with few dims gets more."""

    def raised(x: Tensor) -> Tensor:
        for place in new_dims.get(x.ndim, ()):
            x = x.unsqueeze(place)
        return x

    tensors = [*map(raised, tensors)]
    return torch.cat(tensors, min(dim, tensors[0].ndim - 1))


_ROWS = partial(_stacked, 0, {0: (0, 0), 1: (0,)})

RECIPES: dict[str, tuple[Callable[..., Any], str | None]] = {
    "trace": (_trace, "as diagonal_copy"),
    "msort": (_msort, "as sort"),
    "narrow_copy": (_narrow_copy, "as narrow"),
    "hstack": (partial(_stacked, 1, {0: (0,)}), "as cat"),
    "vstack": (_ROWS, "as cat"),
    "row_stack": (_ROWS, None),
    "dstack": (partial(_stacked, 2, {0: (0, 0, 0), 1: (0, 2), 2: (2,)}), "as cat"),
    "column_stack": (partial(_stacked, 1, {0: (0, 0), 1: (1,)}), "as cat"),
    "expand_as": (_expand_as, None),
    "squeeze_copy": (_squeeze_copy, None),
    "_is_all_true": (_is_all_true, None),
}


def _follow(name: str, recipe: Callable[..., Any], function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = arguments.canonical(kwargs)
    out = given.pop("out", None)
    if not any(map(views.is_ours, arguments.tensors_in(*args, *given.values()))):
        return NotImplemented
    result = recipe(*args, **given)
    if out is None or result is NotImplemented:
        return result
    calls.write_out(name, [result], [out])
    return out


def handlers() -> Iterator[tuple[hook.Function, hook.Handler]]:
    for name, (recipe, _) in RECIPES.items():
        yield from ((function, partial(_follow, name, recipe)) for function in spellings.spellings(name))

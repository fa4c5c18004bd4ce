"""Functions that PyTorch builds from our ops in C++, where the hook does not see those. Here they are built again.

A recipe gives NotImplemented for input that PyTorch refuses, which then raises its own error.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold.engine.registry import Recipe, op


@op("expand_as")
@Recipe
def _expand_as(input: Tensor, other: Tensor) -> Any:
    """In inference mode, DTensor's own gives shards of the wrong size. `F.normalize` calls it."""
    return input.expand(other.shape)


op("_is_all_true")(Recipe(lambda input: input.all()))  # `torch.distributions` checks its arguments with this
op("msort", sends="as sort", sample="torch.OP(x)")(Recipe(lambda input: input.sort(0).values))


@op("narrow_copy", sends="as narrow", sample="torch.OP(x, 1, 1, 2)")
@Recipe
def _narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Any:
    if dim >= input.ndim:
        return NotImplemented
    return input.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@op("squeeze_copy")
@Recipe
def _squeeze_copy(input: Tensor, *dims: Any, **named: Any) -> Any:
    """DTensor's own also drops a dim of which this rank happens to hold one element."""
    return input.squeeze(*dims, **named).clone(memory_format=torch.contiguous_format)


@op("trace", sends="as diagonal_copy", sample="torch.OP(x)")
@Recipe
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


_stack = partial(op, sends="as cat", sample="torch.OP([x, ties])")
_stack("hstack")(Recipe(partial(_stacked, 1, {0: (0,)})))
_stack("vstack", also=["row_stack"])(Recipe(partial(_stacked, 0, {0: (0, 0), 1: (0,)})))
_stack("dstack")(Recipe(partial(_stacked, 2, {0: (0, 0, 0), 1: (0, 2), 2: (2,)})))
_stack("column_stack")(Recipe(partial(_stacked, 1, {0: (0, 0), 1: (1,)})))

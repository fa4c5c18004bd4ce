"""Folds inside a function that may be traced or run as it is."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from meshfold.folds import (
    Dims,
    PartialWelford,
    State,
    TensorBlock,
    TypedFold,
    integer_holding,
    kept_shape,
    uses_library,
)
from meshfold.kernel.frontend.traced import Traced, folded

# As PyTorch ops, a fold makes temporaries as large as what it lifts at once.
_BLOCK_ELEMENTS = {"cpu": 1 << 19}
_ACCELERATOR_BLOCK_ELEMENTS = 1 << 26


def fold_state(fold: TypedFold, dims: Dims, *inputs: Tensor) -> State:
    """The state of `fold` over `dims`, which are kept with size 1. Later inputs broadcast to the first."""
    x = inputs[0]
    if isinstance(x, Traced):
        return folded(fold, dims, cast(tuple[Traced, ...], inputs))
    if not torch.compiler.is_compiling() and has_torch_function_unary(None):  # a mode is on, perhaps a tape
        return handle_torch_function(fold_state, (), fold, dims, *inputs)
    if x.numel() == 0 and not (x.requires_grad and torch.is_grad_enabled()):  # ranks must record alike
        return fold.empty(kept_shape(x.shape, dims), x.device)
    if dims and uses_library(*inputs) and type(fold).lift_by_library is not TypedFold.lift_by_library:
        return fold.lift_by_library(dims, *inputs)
    limit = _BLOCK_ELEMENTS.get(x.device.type, _ACCELERATOR_BLOCK_ELEMENTS)
    if x.numel() <= limit:
        return fold.lift(TensorBlock(dims), *inputs)
    outermost = max((dim for dim in range(x.ndim) if x.shape[dim] > 1), key=x.stride)
    length = max(1, x.shape[outermost] * limit // x.numel())
    pieces = zip(*(each.expand(x.shape).split(length, outermost) for each in inputs), strict=True)
    states = (fold_state(fold, dims, *piece) for piece in pieces)
    if outermost in dims:
        return reduce(fold.merge, states)
    return tuple(torch.cat(parts, outermost) for parts in zip(*states, strict=True))


def positions(x: Tensor, dims: Dims) -> Tensor:
    """The row-major position of each element of `x` within `dims`, as a tensor that broadcasts to `x`."""
    shape = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    count = math.prod(shape)
    return torch.arange(count, dtype=integer_holding(count), device=x.device).view(shape)


def welford(mean: Tensor, m2: Tensor, count: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> State:
    """Merge partial statistics along `dim`: `(mean, m2, count)`, where `m2` sums the squared deviations.

    A part with a count of 0 is ignored. Inside `fuse` this is one Welford reduction.
    """
    if not mean.is_floating_point():
        raise TypeError(f"welford needs mean to be floating point, got {mean.dtype}")
    parts = torch.broadcast_tensors(mean, m2, count)
    indices = range(parts[0].ndim)
    dims = tuple(sorted({indices[each] for each in (dim if isinstance(dim, Sequence) else [dim])}))
    total, merged, squares = fold_state(PartialWelford(mean.dtype), dims, *parts)
    results = merged.to(mean.dtype), squares.to(m2.dtype), total.to(count.dtype)
    return results if keepdim else tuple(each.squeeze(dims) for each in results)

"""Folds that pick elements. NaN ranks as in PyTorch, and the lowest position wins a tie."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold.folds.base import Block, Dims, Identity, State, TensorBlock, TypedFold, as_rows, kept_shape
from meshfold.folds.precision import compute_dtype, integer_holding

NOWHERE = torch.iinfo(torch.int64).max


def _worst(dtype: torch.dtype, largest: bool) -> tuple[float, torch.dtype]:
    dtype = compute_dtype(dtype)
    if dtype.is_floating_point:
        return -math.inf if largest else math.inf, dtype
    return torch.iinfo(dtype).min if largest else torch.iinfo(dtype).max, dtype


def _equal(x: Tensor, y: Tensor) -> Tensor:
    return (x == y) | ((x != x) & (y != y))


@dataclass(frozen=True)
class Extreme(TypedFold):
    """State: the largest or smallest value; NaN if there is one."""

    largest: bool

    def identity(self) -> Identity:
        return (_worst(self.dtype, self.largest),)

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x = inputs[0].to(compute_dtype(self.dtype))
        return (block.max(x) if self.largest else block.min(x),)

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        return (self._along(inputs[0], dims).to(compute_dtype(self.dtype)),)

    def merge(self, left: State, right: State) -> State:
        return ((torch.maximum if self.largest else torch.minimum)(left[0], right[0]),)

    def merge_by_library(self, stacked: State) -> State:
        return (self._along(stacked[0], (0,)).squeeze(0),)

    def _along(self, x: Tensor, dims: Dims) -> Tensor:
        return (torch.amax if self.largest else torch.amin)(x, dims, keepdim=True)


@dataclass(frozen=True)
class Best(TypedFold):
    """Takes values and their positions. State: the extreme and its position. Finishes as the position."""

    largest: bool

    def identity(self) -> Identity:
        return _worst(self.dtype, self.largest), (NOWHERE, torch.int64)

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x, position = inputs
        x = x.to(compute_dtype(self.dtype))
        best = block.max(x) if self.largest else block.min(x)
        first = block.min(torch.where((x == best) | (x != x), position, torch.iinfo(position.dtype).max))
        return best, first.to(torch.int64)

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        """The positions must be those within `dims`."""
        best, first = (torch.max if self.largest else torch.min)(*as_rows(inputs[0], dims), keepdim=True)
        return tuple(
            part.view(kept_shape(inputs[0].shape, dims)) for part in (best.to(compute_dtype(self.dtype)), first)
        )

    def merge_by_library(self, stacked: State) -> State:
        return tuple(part.squeeze(0) for part in self.lift(TensorBlock((0,)), *stacked))

    def merge(self, left: State, right: State) -> State:
        ahead = (right[0] > left[0]) if self.largest else (right[0] < left[0])
        wins = torch.where(_equal(left[0], right[0]), right[1] < left[1], ahead | (right[0] != right[0]))
        return torch.where(wins, right[0], left[0]), torch.where(wins, right[1], left[1])

    def finish(self, state: State) -> Tensor:
        return state[1]


@dataclass(frozen=True)
class TopK(TypedFold):
    """Takes values and ascending positions, along the last dim. State: the best `k` of them, in order.

    NaN counts as the largest value. The state is a list, so kernels cannot hold it.
    """

    largest: bool
    k: int
    list_dims = 1

    def identity(self) -> Identity:
        worst, dtype = _worst(self.dtype, self.largest)
        return (math.nan if worst == math.inf else worst, dtype), (NOWHERE, torch.int64)

    def empty(self, shape: Sequence[int], device: torch.device) -> State:
        return super().empty((*shape[:-1], self.k), device)

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x, position = inputs
        x, position = x.to(compute_dtype(self.dtype)), position.expand(x.shape)
        if x.shape[-1] <= self.k or self.k == 0:
            return self.merge((x, position.to(torch.int64)), self.empty(x.shape, x.device))
        values, chosen = x.topk(self.k, largest=self.largest)
        # `topk` picks arbitrarily among the values that tie for last place: take the first ones instead.
        cutoff = values[..., -1:]
        order = torch.arange(x.shape[-1], device=x.device, dtype=integer_holding(x.shape[-1]))
        first_ties = torch.where(_equal(x, cutoff), order, x.shape[-1]).topk(self.k, largest=False).values
        tied = _equal(values, cutoff)
        chosen = torch.where(tied, first_ties.gather(-1, (tied.cumsum(-1) - 1).clamp(min=0)), chosen)
        return self._ranked(x.gather(-1, chosen), position.gather(-1, chosen).to(torch.int64))

    def merge(self, left: State, right: State) -> State:
        return self._ranked(torch.cat([left[0], right[0]], -1), torch.cat([left[1], right[1]], -1))

    def merge_by_library(self, stacked: State) -> State:
        return self._ranked(*(part.movedim(0, -2).flatten(-2) for part in stacked))

    def _ranked(self, values: Tensor, positions: Tensor) -> State:
        positions, order = positions.sort(-1)
        values, order = values.gather(-1, order).sort(dim=-1, descending=self.largest, stable=True)
        return values[..., : self.k], positions.gather(-1, order[..., : self.k])

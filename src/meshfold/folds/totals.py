"""Folds that add or multiply."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold.folds.base import Block, Fold, Identity, State
from meshfold.folds.precision import compute_dtype, state_dtype


@dataclass(frozen=True)
class Sum(Fold):
    """State: the total."""

    def identity(self) -> Identity:
        return ((0, state_dtype(self.dtype)),)

    def lift(self, block: Block, *inputs: Tensor) -> State:
        (x,) = inputs
        wide = state_dtype(self.dtype)
        inexact = wide.is_floating_point or wide.is_complex
        return (block.sum(x.to(compute_dtype(self.dtype) if inexact else wide)).to(wide),)

    def merge(self, left: State, right: State) -> State:
        return (left[0] + right[0],)


@dataclass(frozen=True)
class Product(Fold):
    """State: the product. It is wide throughout, since a piece may overflow where the whole does not."""

    def identity(self) -> Identity:
        return ((1, state_dtype(self.dtype)),)

    def lift(self, block: Block, *inputs: Tensor) -> State:
        return (block.prod(inputs[0].to(state_dtype(self.dtype))),)

    def merge(self, left: State, right: State) -> State:
        return (left[0] * right[0],)


def _squared(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if x.is_complex() else x * x


@dataclass(frozen=True)
class Welford(Fold):
    """State: count, mean and the sum of squared deviations. Finishes as the variance."""

    correction: float = 0

    def identity(self) -> Identity:
        wide = state_dtype(self.dtype)
        return (0, wide.to_real()), (0, wide), (0, wide.to_real())

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x = inputs[0].to(state_dtype(self.dtype))
        count = block.count(x).to(x.dtype.to_real())
        divisor = count.clamp(min=1)
        mean = block.sum(x) / divisor
        deviation = x - mean
        squares = block.sum(_squared(deviation))
        if x.dtype != compute_dtype(self.dtype):
            return count, mean, squares
        # With no bits to spare the mean is off by its rounding, and a constant row would get a variance.
        drift = block.sum(deviation) / divisor
        return count, mean + drift, (squares - _squared(drift) * count).clamp(min=0)

    def merge(self, left: State, right: State) -> State:
        (left_count, left_mean, left_squares), (right_count, right_mean, right_squares) = left, right
        count = left_count + right_count
        share = right_count / count.clamp(min=1)
        gap = right_mean - left_mean
        # Weighted before it is squared: beside an empty piece the gap may be too large to square.
        between = gap * (left_count * share) * gap.conj()
        return count, left_mean + gap * share, left_squares + right_squares + between.real

    def finish(self, state: State) -> Tensor:
        count, _, squares = state
        return squares / (count - self.correction).clamp(min=0)


def _finite_or_zero(peak: Tensor) -> Tensor:
    """The shift for `exp`: subtracting an infinite peak would turn infinities into NaN."""
    return torch.where(peak.abs() == math.inf, 0, peak)


@dataclass(frozen=True)
class LogSumExp(Fold):
    """State: the peak, and the sum of `exp(x - peak)`."""

    def identity(self) -> Identity:
        return (-math.inf, compute_dtype(self.dtype).to_real()), (0, state_dtype(self.dtype))

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x = inputs[0].to(compute_dtype(self.dtype))
        peak = block.max(x.real)
        return peak, block.sum(torch.exp(x - _finite_or_zero(peak))).to(state_dtype(self.dtype))

    def merge(self, left: State, right: State) -> State:
        peak = torch.maximum(left[0], right[0])
        shift = _finite_or_zero(peak)
        return peak, left[1] * torch.exp(left[0] - shift) + right[1] * torch.exp(right[0] - shift)

    def finish(self, state: State) -> Tensor:
        peak, total = state
        return total.log() + _finite_or_zero(peak)

    def softmax_terms(self, state: State) -> tuple[Tensor, Tensor]:
        """Peak and total such that softmax is `exp(x - peak) / total`, NaN where the peak is infinite."""
        peak, total = state
        return peak, torch.where(peak.abs() == math.inf, math.nan, total).to(peak.dtype)

"""Folds that add or multiply."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold.folds.base import Block, Dims, Identity, State, TensorBlock, TypedFold, as_rows, kept_shape
from meshfold.folds.library import uses_library
from meshfold.folds.precision import INTEGERS, compute_dtype, state_dtype


@dataclass(frozen=True)
class Sum(TypedFold):
    """State: the total."""

    def identity(self) -> Identity:
        return ((0, state_dtype(self.dtype)),)

    @property
    def _within_block(self) -> torch.dtype:
        return compute_dtype(self.dtype) if self.dtype.is_floating_point or self.dtype.is_complex else torch.int64

    def lift(self, block: Block, *inputs: Tensor) -> State:
        return (block.sum(inputs[0].to(self._within_block)).to(state_dtype(self.dtype)),)

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        return (inputs[0].sum(dims, keepdim=True, dtype=self._within_block).to(state_dtype(self.dtype)),)

    def merge(self, left: State, right: State) -> State:
        return (left[0] + right[0],)

    def merge_by_library(self, stacked: State) -> State:
        return (stacked[0].sum(0, dtype=stacked[0].dtype),)


@dataclass(frozen=True)
class Dot(Sum):
    """Takes the products of two factors, and so makes a matrix product, which a library can do at once."""


@dataclass(frozen=True)
class Product(TypedFold):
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
class Welford(TypedFold):
    """State: count, mean and the sum of squared deviations. Finishes as the variance."""

    correction: float = 0

    def identity(self) -> Identity:
        wide = state_dtype(self.dtype)
        return (0, wide.to_real()), (0, wide), (0, wide.to_real())

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x = inputs[0].to(state_dtype(self.dtype))
        count = block.count(x).to(x.dtype.to_real())
        divisor = count.clamp(min=1)
        # Deviations are taken from a value near the mean. With bits to spare any element is near enough, which saves
        # a pass: its square deviation is at most `count` variances. The drift corrects for the rest.
        centre = block.first(x)
        centre = torch.where(centre - centre == 0, centre, 0)
        if x.dtype == compute_dtype(self.dtype):
            centre = centre + block.sum(x - centre) / divisor  # the sum of `x` itself may overflow
        deviation = x - centre
        drift = block.sum(deviation) / divisor
        return count, centre + drift, (block.sum(_squared(deviation)) - _squared(drift) * count).clamp(min=0)

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        (x,), wide = inputs, state_dtype(self.dtype)
        if x.itemsize > 2:  # a mean in the data's own width would spoil the merge of rows that lie far from zero
            variance, mean = torch.var_mean(x.to(wide), dims, correction=0, keepdim=True)
        else:  # `var_mean` would round both to 16 bits
            variance = x.new_empty(kept_shape(x.shape, dims), dtype=wide)
            torch.var(x, dims, correction=0, keepdim=True, out=variance)
            first = x[tuple(slice(1 if dim in dims else None) for dim in range(x.ndim))]
            # The sum of equal values may round or overflow.
            mean = torch.where(variance == 0, first, x.mean(dims, keepdim=True, dtype=wide))
        count = torch.full_like(mean, math.prod(x.shape[dim] for dim in dims))
        return count, mean, variance * count

    def merge_by_library(self, stacked: State) -> State:
        counts, means, squares = stacked
        count, gaps = counts.sum(0), means - means[0]
        drift = (gaps * (counts / count.clamp(min=1))).sum(0)
        gaps = gaps - drift
        return count, means[0] + drift, squares.addcmul(gaps * counts, gaps).sum(0)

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


@dataclass(frozen=True)
class PartialWelford(Welford):
    """Takes the means, sums of squared deviations and counts of pieces."""

    def lift(self, block: Block, *inputs: Tensor) -> State:
        means, squares, counts = (x.to(state_dtype(self.dtype)).expand(inputs[0].shape) for x in inputs)
        means, squares = (torch.where(counts > 0, x, 0) for x in (means, squares))
        count = block.sum(counts)
        mean = block.sum(counts * means) / torch.where(count > 0, count, 1)
        return count, mean, block.sum(squares + counts * (means - mean).square())

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        return self.lift(TensorBlock(dims), *inputs)


def finite_or_zero(peak: Tensor) -> Tensor:
    """The shift for `exp`: subtracting an infinite peak would turn infinities into NaN."""
    return peak.nan_to_num(math.nan, 0, 0) if uses_library(peak) else torch.where(peak.abs() == math.inf, 0, peak)


@dataclass(frozen=True)
class LogSumExp(TypedFold):
    """State: the peak, and the sum of `exp(x - peak)`."""

    def identity(self) -> Identity:
        return (-math.inf, compute_dtype(self.dtype).to_real()), (0, state_dtype(self.dtype))

    def lift(self, block: Block, *inputs: Tensor) -> State:
        x = inputs[0].to(compute_dtype(self.dtype))
        peak = block.max(x.real)
        return peak, block.sum(torch.exp(x - finite_or_zero(peak))).to(state_dtype(self.dtype))

    def local_softmax(self, x: Tensor, dims: Dims) -> tuple[Tensor, State]:
        """The softmax of a shard by itself, as `as_rows` lays it out, and the state that can be read off it.

        The softmax is NaN where the peak is not finite. In bfloat16, the total has the rounding error of one element.
        """
        (rows, dim), wide = as_rows(x, dims), compute_dtype(self.dtype)
        peak, place = rows.max(dim, keepdim=True)
        y = rows.softmax(dim, dtype=self.dtype if self.dtype == torch.bfloat16 else wide)  # float16 would underflow
        at_peak = y.gather(dim, place)
        # What is small beside a peak that rounds to 1 still counts.
        total = at_peak.reciprocal() if y.dtype == wide else y.sum(dim, keepdim=True, dtype=wide) / at_peak
        state = peak.to(wide), total.nan_to_num(1).to(state_dtype(self.dtype))
        return y, tuple(part.view(kept_shape(x.shape, dims)) for part in state)

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        return self.local_softmax(inputs[0], dims)[1]

    def merge_by_library(self, stacked: State) -> State:
        peak = stacked[0].amax(0)
        return peak, (stacked[1] * torch.exp(stacked[0] - finite_or_zero(peak))).sum(0)

    def merge(self, left: State, right: State) -> State:
        peak = torch.maximum(left[0], right[0])
        shift = finite_or_zero(peak)
        return peak, left[1] * torch.exp(left[0] - shift) + right[1] * torch.exp(right[0] - shift)

    def finish(self, state: State) -> Tensor:
        peak, total = state
        # Adding an infinity to a complex number makes its other part NaN.
        return total.log() + (finite_or_zero(peak) if total.is_complex() else peak)

    def softmax_terms(self, state: State) -> tuple[Tensor, Tensor]:
        """Peak and total such that softmax is `exp(x - peak) / total`, NaN where the peak is infinite."""
        peak, total = state[:2]
        return peak, total.to(peak.dtype) + peak.detach() * 0


@dataclass(frozen=True)
class Surprise(LogSumExp):
    """Takes logits and weights. Finishes as `-sum(weight * log_softmax(x))`.

    State: that of `LogSumExp`, the sum of the weights, and the weighted sum of `peak - x`. Measuring
    from the peak keeps a large common offset of the logits from cancelling.
    """

    def identity(self) -> Identity:
        return *super().identity(), (0, state_dtype(self.dtype)), (0, state_dtype(self.dtype))

    def lift(self, block: Block, *inputs: Tensor) -> State:
        peak, total = super().lift(block, inputs[0])
        x, weight = (each.to(peak.dtype).expand(inputs[0].shape) for each in inputs)
        return (
            peak,
            total,
            block.sum(weight).to(total.dtype),
            block.sum(weight * (finite_or_zero(peak) - x)).to(total.dtype),
        )

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        (x, weight), (peak, total) = inputs, super().lift_by_library(dims, inputs[0])
        weight = weight.expand(x.shape)
        gaps = (finite_or_zero(peak) - x).mul_(weight)
        return peak, total, *(each.sum(dims, keepdim=True, dtype=peak.dtype).to(total.dtype) for each in (weight, gaps))

    def merge_by_library(self, stacked: State) -> State:
        (peaks, _, masses, gaps), (peak, total) = stacked, super().merge_by_library(stacked)
        moved = finite_or_zero(peak).to(total.dtype) - finite_or_zero(peaks)
        return peak, total, masses.sum(0), gaps.addcmul(masses, moved).sum(0)

    def merge(self, left: State, right: State) -> State:
        peak, total = super().merge(left, right)
        shift = finite_or_zero(peak).to(total.dtype)
        gaps = [gap + mass * (shift - finite_or_zero(own)) for own, _, mass, gap in (left, right)]
        return peak, total, left[2] + right[2], gaps[0] + gaps[1]

    def finish(self, state: State) -> Tensor:
        return state[3] + state[2] * self.softmax_terms(state)[1].log()


@dataclass(frozen=True)
class Owned(TypedFold):
    """Merges pieces of which some have the value and all others zero, keeping its every bit."""

    def identity(self) -> Identity:
        return ((0, self.dtype),)

    def lift(self, block: Block, *inputs: Tensor) -> State:
        return (block.sum(inputs[0]),)

    def merge(self, left: State, right: State) -> State:
        return (torch.where(_is_blank(left[0]), right[0], left[0]),)

    def merge_by_library(self, stacked: State) -> State:
        lowest, highest = stacked[0].view(INTEGERS[stacked[0].itemsize]).aminmax(dim=0)
        return ((lowest | highest).view(stacked[0].dtype),)


def _is_blank(x: Tensor) -> Tensor:
    """Zero, and not -0.0, which is a value that a sum would lose."""
    if x.is_complex():
        return _is_blank(x.real) & _is_blank(x.imag)
    return (x == 0) & ~x.signbit() if x.is_floating_point() else x == 0

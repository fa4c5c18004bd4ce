"""The fold of attention over its keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold.folds.base import Identity, State, TypedFold
from meshfold.folds.precision import compute_dtype
from meshfold.folds.totals import finite_or_zero


@dataclass(frozen=True)
class Attention(TypedFold):
    """State: for each query its output, and its log-sum-exp as a peak and a total. PyTorch's kernels are its lift.

    The total keeps the number of keys where a huge mask has swallowed its logarithm.
    """

    list_dims = 1

    def identity(self) -> Identity:
        wide = compute_dtype(self.dtype)
        return (0, wide), (-math.inf, wide), (0, wide)

    def shares(self, left: Sequence[Tensor], right: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From two pairs of a peak and a total: the share of each in the merged output, and the merged pair."""
        peak = torch.maximum(left[0], right[0])
        weights = [total * torch.exp(own - finite_or_zero(peak)) for own, total in (left, right)]
        total = weights[0] + weights[1]
        divisor = total.clamp(min=torch.finfo(total.dtype).tiny)
        return weights[0] / divisor, weights[1] / divisor, peak, total

    def merge(self, left: State, right: State) -> State:
        of_left, of_right, peak, total = self.shares(left[1:], right[1:])
        # `lerp` would subtract the outputs, and so turn an infinite one into NaN.
        return torch.addcmul(left[0] * of_left, right[0], of_right), peak, total

    def merge_by_library(self, stacked: State) -> State:
        outputs, peaks, totals = stacked
        weights = totals * torch.exp(peaks - finite_or_zero(peak := peaks.amax(0)))
        total = weights.sum(0)
        return (outputs * (weights / total.clamp(min=torch.finfo(total.dtype).tiny))).sum(0), peak, total

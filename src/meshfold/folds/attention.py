"""The fold of attention over its keys."""

import math
from dataclasses import dataclass

import torch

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

    def merge(self, left: State, right: State) -> State:
        peak = torch.maximum(left[1], right[1])
        weights = [total * torch.exp(own - finite_or_zero(peak)) for _, own, total in (left, right)]
        total = weights[0] + weights[1]
        divisor = total.clamp(min=torch.finfo(total.dtype).tiny)
        # `lerp` would subtract the outputs, and so turn an infinite one into NaN.
        return torch.addcmul(left[0] * (weights[0] / divisor), right[0], weights[1] / divisor), peak, total

    def merge_by_library(self, stacked: State) -> State:
        outputs, peaks, totals = stacked
        weights = totals * torch.exp(peaks - finite_or_zero(peak := peaks.amax(0)))
        total = weights.sum(0)
        return (outputs * (weights / total.clamp(min=torch.finfo(total.dtype).tiny))).sum(0), peak, total

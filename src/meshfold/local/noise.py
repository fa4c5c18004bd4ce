"""Random numbers from a seed that is a tensor, which the host therefore never has to see."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# SplitMix64 (Steele, Lea and Flood, 2014), with its constants as signed integers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, with zeros coming in."""
    return (bits >> places).bitwise_and_((1 << 64 - places) - 1)


def scrambled(counters: Tensor) -> Tensor:
    """64 random bits for each int64."""
    bits = counters * _STEP
    for places, factor in _ROUNDS:
        bits = bits.bitwise_xor_(_shifted(bits, places)).mul_(factor)
    return bits


def uniform(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """float64, strictly between 0 and 1. Element i is number `seed + i` of one sequence, so keep seeds far apart."""
    bits = scrambled(torch.arange(math.prod(shape), device=seed.device).add_(seed))
    return _shifted(bits, 12).double().add_(0.5).mul_(2.0**-52).view(shape)

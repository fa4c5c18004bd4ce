"""Find the element at a given place in sorted order, without moving any: a few rounds of histograms.

Values become integer keys that sort alike. Each round counts the next digit of the keys that still match.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.folds import Extreme, State, integer_holding
from meshfold.kernel.fused import local_kernel
from meshfold.local.sort import as_bits, count_true, keys_between, keys_of, may_filter, sort_keys, sorted_rows
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.comm.merge import merge_cost

_SHORTEST_TO_NARROW = 2048  # elements of a row on each rank
_SAMPLE = 256  # elements of a row
_MARGIN = 3 * 8  # places in that sample: three standard deviations
_PIVOTS, _PASSES = 8, 2

# From the digits so far [rows, targets], and the shift and bits of the next one, to [rows, targets, 2**bits].
Histogram = Callable[[Tensor, int, int], Tensor]


@local_kernel
def _bins(shifted: Tensor, first: Tensor, bits: int) -> Tensor:
    """One bin for each next digit, and a last one for all other keys."""
    return torch.where((shifted >= first) & (shifted <= first + ((1 << bits) - 1)), shifted - first, 1 << bits).long()


def _counting(keys: Tensor, found: Tensor, shift: int, bits: int) -> Tensor:
    first = (found << bits).to(keys.dtype)
    if shift + bits == 8 * keys.element_size():
        first = first - (1 << bits - 1)
    counts = keys.new_zeros((len(keys), (1 << bits) + 1), dtype=torch.int64)
    return counts.scatter_add_(1, _bins(keys >> shift, first, bits), counts.new_ones(()).expand(keys.shape))[
        :, None, :-1
    ]


def _searching(keys: Tensor, found: Tensor, shift: int, bits: int) -> Tensor:
    digits = torch.arange(1 << bits, device=keys.device) - (1 << bits - 1) * (shift + bits == 8 * keys.element_size())
    lowest = ((found.unsqueeze(-1) << bits) + digits) << shift
    starts = torch.searchsorted(keys, lowest.flatten(1).to(keys.dtype)).view(lowest.shape)
    end = torch.searchsorted(keys, (lowest[..., -1] + ((1 << shift) - 1)).to(keys.dtype), right=True)
    return starts.diff(dim=-1, append=end.unsqueeze(-1))


def cheapest_rounds(group: Group, places: int, width: int, length: int) -> tuple[int, int]:
    """What it costs to find some places among keys of `width` bits, and how many bits a round should count."""
    count_bytes = places * integer_holding(length).itemsize
    costs = {bits: merge_cost(count_bytes << bits, group.size, group.comm.prices) for bits in (8, 4, 2)}
    return min((width // bits * cost, bits) for bits, cost in costs.items())


@mechanism("selection")
def select(group: Group, keys: Tensor, places: Tensor, length: int, presorted: bool = False) -> tuple[Tensor, Tensor]:
    """The key at each of `places` [rows, targets] among `length` keys a row, and how many equal ones come before it.

    `keys` is this rank's [rows, n]. Several targets need them `presorted`.
    """
    histogram: Histogram = partial(_searching if presorted else _counting, keys)
    width, count_dtype = 8 * keys.element_size(), integer_holding(length)
    (_, bits), found = cheapest_rounds(group, places.numel(), width, length), torch.zeros_like(places)
    for shift in range(width - bits, -1, -bits):
        (counts,) = group.sum(histogram(found, shift, bits).to(count_dtype))
        ends = counts.cumsum(-1)
        digit = (ends <= places.unsqueeze(-1)).sum(-1, keepdim=True)
        places = places - (ends - counts).gather(-1, digit).squeeze(-1)
        found = (found << bits) + digit.squeeze(-1) - (1 << bits - 1) * (shift + bits == width)
    return found.to(keys.dtype), places


class Candidates(NamedTuple):
    """Those of a rank's keys among which some places lie, in order. Short rows are padded with the largest key."""

    keys: Tensor
    columns: Tensor  # where each was, or -1 for padding
    places: Tensor  # among the candidates of all ranks


def _guess(group: Group, x: Tensor, shares: Tensor) -> list[Tensor]:
    """Values between which these shares of each row most likely lie: on every rank they do in a sample."""
    folds = [Extreme(torch.float64, largest) for largest in (False, True)]
    if x.shape[1]:
        sample = x[:, torch.linspace(0, x.shape[1] - 1, _SAMPLE, dtype=torch.float64).long()].double().sort(1).values
        ends = shares.amin(1, keepdim=True) * _SAMPLE - _MARGIN, shares.amax(1, keepdim=True) * _SAMPLE + _MARGIN
        states: list[State] = [(sample.gather(1, end.long().clamp(0, _SAMPLE - 1)),) for end in ends]
    else:
        states = [fold.empty((len(x), 1), x.device) for fold in folds]
    return [state[0] for state in group.merge(list(zip(folds, states, strict=True)))]


@local_kernel
def _counts_below(bits: Tensor, x: Tensor, pivots: Tensor) -> list[Tensor]:
    keys = keys_of(bits, x)
    return [count_true(keys < pivots[:, n : n + 1]) for n in range(pivots.shape[1])]


def _bounds(group: Group, x: Tensor, places: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two keys that enclose the places, and how many keys lie below the first. Counts decide; a guess only aims."""
    bits, (start, stop) = as_bits(x), _guess(group, x, places / length)
    limits, (first, last) = torch.iinfo(bits.dtype), places.aminmax(dim=1, keepdim=True)
    low, high, below = (*(bits.new_full(first.shape, each) for each in (limits.min, limits.max)), first * 0)
    for _ in range(_PASSES):
        values = torch.lerp(start, stop, torch.linspace(0, 1, _PIVOTS, dtype=start.dtype)).nan_to_num(math.inf)
        pivots = sort_keys(values.to(x.dtype))
        pivots[:, -1] += pivots[:, -1] < limits.max  # so that a row of equal values lies below it
        pivots = pivots.sort(1).values
        (counts,) = group.sum(torch.cat(_counts_below(bits, x, pivots), 1))
        under, over = (counts <= first).sum(1, keepdim=True) - 1, (counts <= last).sum(1, keepdim=True)
        left, right = under.clamp(min=0), over.clamp(max=_PIVOTS - 1)
        rises = (under >= 0) & (pivots.gather(1, left) > low)
        low, below = torch.where(rises, pivots.gather(1, left), low), torch.where(rises, counts.gather(1, left), below)
        high = torch.where(over < _PIVOTS, torch.minimum(high, pivots.gather(1, right) - 1), high)
        start, stop = values.gather(1, left), values.gather(1, right)
    return low, high, below


def candidates(group: Group, x: Tensor, places: Tensor, length: int) -> Candidates:
    """Narrow long rows down in a few reads, which are much quicker than histograms."""
    x = x.detach()
    if length < _SHORTEST_TO_NARROW * group.size or not may_filter(x):
        return Candidates(sort_keys(x), torch.arange(x.shape[1], device=x.device).expand(x.shape), places)
    low, high, below = _bounds(group, x, places, length)
    keys, columns = keys_between(x, low, high)
    return Candidates(keys.masked_fill(columns < 0, torch.iinfo(keys.dtype).max), columns, places - below)


def locate(group: Group, x: Tensor, places: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The column of `x` that stands at each of `places`, and whether it is this rank's. Where not, it is 0."""
    keys, columns, places = candidates(group, x, places, length)
    keys, order = sorted_rows(keys)
    found, earlier = select(group, keys, places, length, presorted=True)
    less, real = torch.searchsorted(keys, found), (columns >= 0).sum(1, keepdim=True)
    equal = torch.searchsorted(keys, found, right=True).minimum(real) - less
    earlier = earlier - group.gather(equal)[: group.rank].sum(0)
    owned = (earlier >= 0) & (earlier < equal)
    if not order.shape[1]:
        return less, owned
    return columns.gather(1, order.gather(1, torch.where(owned, less + earlier, 0))) * owned, owned

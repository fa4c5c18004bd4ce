"""Find the element at a given place in sorted order, without moving any: a few rounds of histograms.

Values become integer keys that sort alike. Each round counts the next digit of the keys that still match.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from meshfold.kernel.fused import local_kernel
from meshfold.mesh.collective import Group
from meshfold.mesh.merge import merge_cost

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

# From the digits so far [rows, targets], and the shift and bits of the next one, to [rows, targets, 2**bits].
Histogram = Callable[[Tensor, int, int], Tensor]


def key_bits(dtype: torch.dtype) -> int:
    return 16 if dtype.itemsize == 1 else 8 * dtype.itemsize


def nan_key(dtype: torch.dtype) -> int:
    return (1 << key_bits(dtype) - 1) - 1


@local_kernel
def _float_keys(bits: Tensor, x: Tensor) -> Tensor:
    size = bits & torch.iinfo(bits.dtype).max
    return torch.where(x != x, torch.iinfo(bits.dtype).max, torch.where(bits < 0, -size, size))


def sort_keys(x: Tensor) -> Tensor:
    """Signed integers in the order of `x`, in which the two zeros are equal and NaN is largest."""
    x, dtype = x.detach(), _INTEGERS[key_bits(x.dtype) // 8]
    if x.is_floating_point():
        return _float_keys(x.view(dtype), x)
    return x.to(dtype) if x.dtype.is_signed or x.element_size() == 1 else x.view(dtype) ^ torch.iinfo(dtype).min


def _counting(keys: Tensor, found: Tensor, shift: int, bits: int) -> Tensor:
    first = (found << bits).to(keys.dtype)
    if shift + bits == 8 * keys.element_size():
        first = first - (1 << bits - 1)
    shifted = keys >> shift
    bins = torch.where((shifted >= first) & (shifted <= first + ((1 << bits) - 1)), shifted - first, 1 << bits)
    counts = keys.new_zeros((len(keys), (1 << bits) + 1), dtype=torch.int64)
    return counts.scatter_add_(1, bins.long(), counts.new_ones(()).expand(keys.shape))[:, None, :-1]


def _searching(keys: Tensor, found: Tensor, shift: int, bits: int) -> Tensor:
    digits = torch.arange(1 << bits, device=keys.device) - (1 << bits - 1) * (shift + bits == 8 * keys.element_size())
    lowest = ((found.unsqueeze(-1) << bits) + digits) << shift
    starts = torch.searchsorted(keys, lowest.flatten(1).to(keys.dtype)).view(lowest.shape)
    end = torch.searchsorted(keys, (lowest[..., -1] + ((1 << shift) - 1)).to(keys.dtype), right=True)
    return starts.diff(dim=-1, append=end.unsqueeze(-1))


def select(group: Group, keys: Tensor, places: Tensor, length: int, presorted: bool = False) -> tuple[Tensor, Tensor]:
    """The key at each of `places` [rows, targets] among `length` keys a row, and how many equal ones come before it.

    `keys` is this rank's [rows, n]. Several targets need them `presorted`.
    """
    histogram: Histogram = partial(_searching if presorted else _counting, keys)
    width, count_dtype = 8 * keys.element_size(), torch.int32 if length < 2**31 else torch.int64

    def cost(bits: int) -> int:
        return width // bits * merge_cost(math.prod(places.shape) * count_dtype.itemsize << bits, group.size)

    bits, found = min((8, 4, 2), key=cost), torch.zeros_like(places)
    for shift in range(width - bits, -1, -bits):
        (counts,) = group.sum(histogram(found, shift, bits).to(count_dtype))
        ends = counts.cumsum(-1)
        digit = (ends <= places.unsqueeze(-1)).sum(-1, keepdim=True)
        places = places - (ends - counts).gather(-1, digit).squeeze(-1)
        found = (found << bits) + digit.squeeze(-1) - (1 << bits - 1) * (shift + bits == width)
    return found.to(keys.dtype), places


def locate(group: Group, keys: Tensor, places: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The column of `keys` that stands at each of `places`, and whether it is this rank's. Where not, it is 0."""
    keys, order = keys.contiguous().sort(dim=1, stable=True)
    found, earlier = select(group, keys, places, length, presorted=True)
    less = torch.searchsorted(keys, found)
    equal = torch.searchsorted(keys, found, right=True) - less
    earlier = earlier - group.gather(equal)[: group.rank].sum(0)
    owned = (earlier >= 0) & (earlier < equal)
    return order.gather(1, torch.where(owned, less + earlier, 0)) * owned if order.shape[1] else less, owned

"""Integer keys that sort like values, and the quickest ways to order them."""

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.folds import Sum
from meshfold.kernel.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.kernel.memory import with_huge_pages

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHORTEST_FOR_RADIX = 1 << 15  # on the CPU, PyTorch sorts one list of integers by radix from here on


def key_bits(dtype: torch.dtype) -> int:
    return 16 if dtype.itemsize == 1 else 8 * dtype.itemsize


def nan_key(dtype: torch.dtype) -> int:
    return (1 << key_bits(dtype) - 1) - 1


def as_bits(x: Tensor) -> Tensor:
    """What `keys_of` needs beside `x`: a kernel cannot reinterpret its input."""
    x, dtype = x.detach(), _INTEGERS[key_bits(x.dtype) // 8]
    if x.element_size() == 1:
        return x.to(dtype)
    return x.view(dtype) if x.dtype.is_signed else x.view(dtype) ^ torch.iinfo(dtype).min


def keys_of(bits: Tensor, x: Tensor, descending: bool = False) -> Tensor:
    """Signed integers in the order of `x`, in which the two zeros are equal and NaN is largest."""
    if x.is_floating_point():
        size = bits & torch.iinfo(bits.dtype).max
        bits = torch.where(x != x, torch.iinfo(bits.dtype).max, torch.where(bits < 0, -size, size))
    return ~bits if descending else bits


_keys = local_kernel(keys_of)


def sort_keys(x: Tensor, descending: bool = False) -> Tensor:
    return _keys(as_bits(x), x.detach(), descending) if x.is_floating_point() else keys_of(as_bits(x), x, descending)


def sorted_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort of each row, and its indices."""
    if not (keys.is_cpu and len(keys) and keys.shape[1] >= _SHORTEST_FOR_RADIX):
        return keys.contiguous().sort(dim=1, stable=True)
    ranked, order = (with_huge_pages(keys.new_empty(keys.shape, dtype=each)) for each in (keys.dtype, torch.int64))
    for row, *outputs in zip(keys.contiguous(), ranked, order, strict=True):
        torch.sort(row, stable=True, out=tuple(outputs))
    return ranked, order


def count_true(rows: Tensor) -> Tensor:
    return fold_state(Sum(torch.float32), (1,), rows.float())[0].long()  # a tile is short enough for this to be exact


def may_filter(rows: Tensor) -> bool:
    """Whether the data may decide a shape: on a GPU that would make the host wait, and a tracer cannot follow it."""
    return rows.is_cpu and not dispatch.is_recording() and len(rows) > 0


@local_kernel
def _between(bits: Tensor, rows: Tensor, low: Tensor, high: Tensor | None, descending: bool) -> tuple[Tensor, Tensor]:
    keys = keys_of(bits, rows, descending)
    inside = keys >= low if high is None else (keys >= low) & (keys <= high)
    return inside, count_true(inside)


def keys_between(rows: Tensor, low: Tensor, high: Tensor | None, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Each row's keys from `low` to `high`, and their columns. A column of -1 pads a row, whatever its key."""
    inside, count = _between(as_bits(rows), rows.detach(), low, high, descending)
    real = torch.arange(int(count.max())) < count
    found = inside.contiguous().view(-1).nonzero().view(-1) % max(rows.shape[1], 1)
    columns = found.new_full(real.shape, -1).masked_scatter_(real, found)
    return sort_keys(rows.gather(1, columns.clamp(min=0)), descending), columns

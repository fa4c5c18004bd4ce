"""Integer keys that sort like values, and the quickest ways to order them."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.folds import Sum, TopK, is_accelerator
from meshfold.folds.precision import INTEGERS
from meshfold.kernel.frontend.folding import fold_state, positions
from meshfold.kernel.fused import local_kernel
from meshfold.kernel.targets.cpu import processor
from meshfold.kernel.targets.memory import contiguous, with_huge_pages

_SHORTEST_FOR_RADIX = 1 << 15  # on the CPU, PyTorch sorts one list of integers by radix from here on
_FEWEST_TO_PACK = 1 << 14
_SHORTEST_TO_PARTITION = 256  # a shorter row is sorted whole in less time
_MOST_RUNS_TO_MERGE = 8
_KEYS_PER_PICK_FOR_HEAP = 64  # PyTorch's topk keeps a heap from here on
_COLUMN_BITS = (1 << 32) - 1


def key_bits(dtype: torch.dtype) -> int:
    return 16 if dtype.itemsize == 1 else 8 * dtype.itemsize


def nan_key(dtype: torch.dtype) -> int:
    return (1 << key_bits(dtype) - 1) - 1


def as_bits(x: Tensor) -> Tensor:
    """What `keys_of` needs beside `x`: a kernel cannot reinterpret its input."""
    x, dtype = x.detach(), INTEGERS[key_bits(x.dtype) // 8]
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


def _numpy_can_read(x: Tensor) -> bool:
    return type(x) is Tensor and may_filter(x)


def true_places(mask: Tensor) -> Tensor:
    """Where a mask that is mostly false is true, counted as if it were flat. NumPy skips the rest much faster."""
    flat = mask.contiguous().view(-1)
    return torch.from_numpy(np.flatnonzero(flat.numpy())) if _numpy_can_read(flat) else flat.nonzero().view(-1)


@local_kernel
def _with_columns(keys: Tensor, descending: bool = False) -> Tensor:
    """No two keys are equal once they hold their column, so sorts that are not stable serve."""
    return (~keys if descending else keys).long() * (1 << 32) + positions(keys, (keys.ndim - 1,))


def _has_room_for_columns(keys: Tensor) -> bool:
    return keys.element_size() <= 4 and keys.shape[-1] < 2**31


def _quicksort_is_slow(keys: Tensor) -> bool:
    return keys.shape[-1] > _SHORTEST_TO_PARTITION and processor.partitions_slowly()


def _sort_first(packed: Tensor, count: int, merges: bool = False) -> None:
    """In place, by NumPy's sorts: each row then starts with its `count` smallest, in order."""

    def order(rows: NDArray[np.int64]) -> None:
        if rows.shape[1] >= max(2 * count, _SHORTEST_TO_PARTITION):
            rows.partition(count - 1)
            rows = rows[:, :count]
        rows.sort(kind="stable" if merges else "quicksort")  # the stable one finds the runs by itself

    shares = [each.numpy() for each in packed.chunk(torch.get_num_threads())]
    if len(shares) == 1:
        order(shares[0])
    else:
        with ThreadPoolExecutor(len(shares)) as threads:
            list(threads.map(order, shares))


def _sorted_with_columns(keys: Tensor, merges: bool) -> tuple[Tensor, Tensor]:
    _sort_first(packed := _with_columns(keys), keys.shape[1], merges)
    high_halves = packed.view(torch.int32)[:, int(sys.byteorder == "little") :: 2]
    return with_huge_pages(torch.empty_like(keys)).copy_(high_halves), packed.bitwise_and_(_COLUMN_BITS)


def first_largest(keys: Tensor, k: int) -> Tensor:
    """Where the `k` largest keys lie along the last dim, in order. The first wins a tie."""
    last = (keys.ndim - 1,)
    if is_accelerator(keys.device.type):  # one kernel, which takes floats too
        return keys.sort(dim=-1, descending=True, stable=True).indices[..., :k]
    if not _has_room_for_columns(keys):
        return fold_state(TopK(keys.dtype, True, k), last, keys, positions(keys, last))[1]
    packed = _with_columns(keys, True)
    by_heap = k * _KEYS_PER_PICK_FOR_HEAP <= keys.shape[-1] and _quicksort_is_slow(keys)
    if by_heap or packed.numel() < _FEWEST_TO_PACK or not _numpy_can_read(packed):
        return packed.topk(k, largest=False).indices
    _sort_first(rows := contiguous(packed).view(-1, keys.shape[-1]), k)
    return (rows[:, :k] & _COLUMN_BITS).view(*keys.shape[:-1], k)


def sorted_rows(keys: Tensor, runs: int | None = None) -> tuple[Tensor, Tensor]:
    """A stable sort of each row, and its indices. `runs` is a hint: of how many sorted pieces a row consists."""
    keys = keys.contiguous()
    by_radix = keys.is_cpu and len(keys) and keys.shape[1] >= _SHORTEST_FOR_RADIX
    packs = _has_room_for_columns(keys) and keys.numel() >= _FEWEST_TO_PACK
    merges = _quicksort_is_slow(keys) and runs is not None and runs <= _MOST_RUNS_TO_MERGE
    # Only the radix sort shares one row among threads.
    radix_wins = len(keys) < torch.get_num_threads() or (_quicksort_is_slow(keys) and not merges)
    if packs and _numpy_can_read(keys) and not (by_radix and radix_wins):
        return _sorted_with_columns(keys, merges)
    if not by_radix:
        return keys.sort(dim=1, stable=True)
    ranked, order = (with_huge_pages(keys.new_empty(keys.shape, dtype=each)) for each in (keys.dtype, torch.int64))
    for row, *outputs in zip(keys, ranked, order, strict=True):
        torch.sort(row, stable=True, out=tuple(outputs))
    return ranked, order


def count_true(rows: Tensor) -> Tensor:
    return fold_state(Sum(torch.float32), (1,), rows.float())[0].long()  # a tile is short enough for this to be exact


def may_filter(rows: Tensor) -> bool:
    """Whether the data may decide a shape: on a GPU that would make the host wait, and a tracer cannot follow it."""
    return not is_accelerator(rows.device.type) and not dispatch.is_recording() and len(rows) > 0


@local_kernel
def _between(bits: Tensor, rows: Tensor, low: Tensor, high: Tensor | None, descending: bool) -> tuple[Tensor, Tensor]:
    keys = keys_of(bits, rows, descending)
    inside = keys >= low if high is None else (keys >= low) & (keys <= high)
    return inside, count_true(inside)


def keys_between(rows: Tensor, low: Tensor, high: Tensor | None, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Each row's keys from `low` to `high`, and their columns. A column of -1 pads a row, whatever its key."""
    inside, count = _between(as_bits(rows), rows.detach(), low, high, descending)
    real = torch.arange(int(count.max())) < count
    found = true_places(inside) % max(rows.shape[1], 1)
    columns = found.new_full(real.shape, -1).masked_scatter_(real, found)
    return sort_keys(rows.gather(1, columns.clamp(min=0)), descending), columns

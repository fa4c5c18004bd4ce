"""A sketch is a small tensor that stands for a large one when ranks compare it.

A hash would not do, since kernels that are not deterministic leave different rounding on each rank. A sketch is the
tensor itself if that is small. Otherwise the elements are laid out in rows, and it is the sums of the columns. One
changed element changes one sum. Rows have a prime length, so that moving whole slices changes sums too.
"""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from meshfold._torch import dispatch, dtensor
from meshfold._torch.lazy.identity import without_transforms
from meshfold.folds import is_accelerator

_WIDTHS = (1021, 4093, 16381, 65521, 262139, 1048573)
_MOST_ROWS = 256
_MOST_KEPT_WHOLE, _WIDEST_ON_ACCELERATOR = 16381, 4093  # There sketches travel, and on the CPU only their checksums do.
_FEWEST_BYTES_TO_CACHE = 1 << 18  # On the CPU. A fresh sketch also shows writes through `.data` and NumPy.
_FEWEST_BYTES_IN_MEMORY_ORDER = 1 << 20
_ELEMENTS_AT_ONCE = 1 << 22
_PLAIN = Tensor, torch.nn.Parameter
_SIMPLE = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The rounding that is let pass, relative to the typical size of a sum, by the bytes of an element. On an accelerator
# a wide tensor often comes from a 16-bit one.
_ON_CPU, _ON_ACCELERATOR = {2: 2**-5, 4: 2**-15, 8: 2**-40}, {2: 2**-3, 4: 2**-5, 8: 2**-5}


@dataclass(eq=False)
class Sketch:
    values: Tensor
    rows: int  # that were added up
    tolerance: float

    @cached_property
    def checksum(self) -> int:
        """The host waits for this."""
        with dispatch.unobserved(), without_transforms():
            return zlib.crc32(bytes(self.values.cpu().numpy()))

    def differs(self, values: Tensor, first: Tensor) -> Tensor:
        """Compare the values of sketches like this one along their last dim."""
        if not values.is_floating_point():
            return (values != first).any(-1)
        # Masks hold infinities or the largest numbers, which would hide every other difference.
        values, first = ((4 * x).nan_to_num(7, 13, -13) for x in (values, first))
        change, level = values - first, first.mean(-1, keepdim=True)
        shift, spread = change.mean(-1, keepdim=True), (first - level).abs()
        usual = spread.mean(-1, keepdim=True) + level.abs() / math.sqrt(self.rows)
        has_outlier = (change - shift).abs() > self.tolerance * (usual + spread)
        return (has_outlier | (shift.abs() > self.tolerance * (usual + level.abs()))).any(-1)


def _elements(x: Tensor) -> Tensor:
    """One flat tensor of real numbers. What an expanded tensor repeats counts once."""
    x = dispatch.stored_values(x).resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    if not x.is_contiguous():
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
        if x.nbytes >= _FEWEST_BYTES_IN_MEMORY_ORDER:  # This spares a transposed weight a copy.
            x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    x = x.reshape(-1)
    return x if x.is_floating_point() and x.itemsize > 1 else x.view(_INTEGERS[x.itemsize])


def _column_sums(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    rows, rest = divmod(len(x), width)
    # The CPU widens a copy of all that it is asked to add up.
    step = max(_ELEMENTS_AT_ONCE // width, 1) if x.is_cpu and x.dtype != dtype else rows
    sums, *others = (block.sum(0, dtype=dtype) for block in torch.split(x[: rows * width].view(rows, width), step))
    for part in (*others, x[len(x) - rest :]):
        sums[: len(part)].add_(part)
    return sums


def _made(x: Tensor, may_be_mask: bool) -> Sketch:
    on_accelerator = is_accelerator(x.device.type)
    most_kept_whole = _WIDEST_ON_ACCELERATOR if on_accelerator else _MOST_KEPT_WHOLE
    is_simple = type(x) is Tensor and x.dtype in _SIMPLE and x.layout == torch.strided and not x.is_nested
    x = x.view(-1) if is_simple and x.is_contiguous() and not x.is_neg() else _elements(x)
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else x.dtype
    tolerance = (_ON_ACCELERATOR if on_accelerator else _ON_CPU).get(x.itemsize, 0)
    if x.numel() <= most_kept_whole:
        return Sketch(x.to(dtype, copy=True), 1, tolerance)
    width = next((each for each in _WIDTHS if len(x) <= each * _MOST_ROWS), _WIDTHS[-1])
    width = min(width, _WIDEST_ON_ACCELERATOR) if on_accelerator else width
    sums = _column_sums(x, width, dtype)
    if x.is_floating_point() and may_be_mask and (on_accelerator or not (4 * sums).isfinite().all()):
        # Where a sum overflows, the sum of the bits still tells how many elements are masked.
        bits = _column_sums(x.view(_INTEGERS[x.itemsize]), width, _INTEGERS[x.itemsize])
        sums = torch.where((4 * sums).isfinite(), sums, bits.to(dtype) * torch.finfo(x.dtype).eps)
    return Sketch(sums, len(x) // width, tolerance)


_cached: "WeakKeyDictionary[UntypedStorage, tuple[object, Sketch]]" = WeakKeyDictionary()


def _is_small_and_simple(x: Tensor) -> bool:
    """Such as a norm's weight on the CPU. `_made` would give the same copy, in twice the time."""
    if type(x) not in _PLAIN or x.dtype is not torch.float32 or dispatch.has_dispatch_modes():
        return False
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_neg() or dispatch.is_transforming())
    return is_dense and x.numel() <= _MOST_KEPT_WHOLE and x.is_contiguous() and not is_accelerator(x.device.type)


def sketch_of(x: Tensor) -> Sketch:
    """It is made on the tensor's device, without a wait. A large tensor is read once for each of its versions."""
    if _is_small_and_simple(x):
        return Sketch(x.detach().view(-1).clone(), 1, _ON_CPU[4])
    is_weight = isinstance(x, torch.nn.Parameter) or (x.is_leaf and x.requires_grad)
    is_large = x.layout == torch.strided and (not x.is_cpu or x.nbytes >= _FEWEST_BYTES_TO_CACHE)
    if is_cached := is_large and (is_weight or not x.is_inference()):
        state = dtensor.version(x), x.storage_offset(), x.shape, x.stride(), x.dtype
        if (found := _cached.get(x.untyped_storage())) and found[0] == state:
            return found[1]
    with dispatch.unobserved(), without_transforms():
        made = _made(x.detach(), may_be_mask=not is_weight)
    if is_cached:
        _cached[x.untyped_storage()] = state, made
    return made


def forget_sketches() -> None:
    """Versions do not count every write: not those through `.data`, nor those of FSDP2 or of a collective."""
    _cached.clear()

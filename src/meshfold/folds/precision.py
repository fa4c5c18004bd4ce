"""The dtypes in which data is computed on and accumulated."""

import torch

INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def is_low_precision(dtype: torch.dtype) -> bool:
    return (dtype.is_floating_point and dtype.itemsize < 4) or dtype == torch.complex32


def may_defer_sum(dtype: torch.dtype, narrow_too: bool = False) -> bool:
    """Whether ranks may keep their shares of a sum. With few bits, rounding each share is not rounding the sum.

    On an accelerator, products and sums that are pending already accept that, as in DTensor: `narrow_too`.
    """
    return dtype in (torch.float32, torch.float64) or (narrow_too and dtype in (torch.float16, torch.bfloat16))


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of arithmetic on single elements: at least 32 bits wide."""
    if is_low_precision(dtype):
        return torch.complex64 if dtype.is_complex else torch.float32
    return torch.int32 if dtype.itemsize < 4 else dtype


def integer_holding(count: int, narrowest: torch.dtype = torch.int32) -> torch.dtype:
    """The narrowest dtype for positions or counts up to `count`."""
    return next(each for each in (narrowest, torch.int32, torch.int64) if count <= torch.iinfo(each).max)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of running totals: one step wider than the data, so that merging adds no visible error."""
    if is_low_precision(dtype):
        return compute_dtype(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        return _WIDER.get(dtype, dtype)
    return torch.int64

"""Large CPU tensors that ask for huge pages: faulting in small ones takes longer than filling them."""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch

_FEWEST_BYTES = 1 << 22  # two huge pages, so that one lies within


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def with_huge_pages(fresh: Tensor) -> Tensor:
    if _is_large(fresh, fresh.numel()):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        _madvise()(fresh.data_ptr() + skipped, (fresh.nbytes - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return fresh


def _is_large(like: Tensor, elements: int) -> bool:
    if type(like) is not Tensor or elements * like.element_size() < _FEWEST_BYTES:
        return False
    return like.is_cpu and hasattr(mmap, "MADV_HUGEPAGE") and not dispatch.is_recording()


def _is_followed(*tensors: Tensor) -> bool:
    """Autograd does not follow `out=`."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def filled(op: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`op(x, ...)`, for an op whose result has the shape and dtype of `x`."""
    if not _is_large(x, x.numel()) or _is_followed(x):
        return op(x, *args, **kwargs)
    return op(x, *args, **kwargs, out=with_huge_pages(x.new_empty(x.shape)))


def joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` of one dtype."""
    first = pieces[0]
    if not _is_large(first, sum(x.numel() for x in pieces)) or first.stride(-1) != 1 or _is_followed(*pieces):
        return torch.cat(list(pieces), dim)
    shape = (*first.shape[:dim], sum(x.shape[dim] for x in pieces), *first.shape[dim + 1 :])
    return torch.cat(list(pieces), dim, out=with_huge_pages(first.new_empty(shape)))


def contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous() or not _is_large(x, x.numel()):
        return x.contiguous()
    return with_huge_pages(x.new_empty(x.shape)).copy_(x)

"""Tensors as bytes, so that one collective carries any mix of dtypes on any backend."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_bytes(x: Tensor) -> Tensor:
    flat = x.resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def from_bytes(data: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A view if the bytes are aligned, with gaps between the rows of `data` if that has any."""
    if not data.numel():
        return data.new_empty(shape, dtype=dtype)
    if any(each % dtype.itemsize for each in (data.storage_offset(), *data.stride()[:-1])):
        data = data.clone(memory_format=torch.contiguous_format).view(-1)
    return data.view(dtype).view(shape)

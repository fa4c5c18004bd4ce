"""Packed documents, which kernels describe by where each ends."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import functions


def document_ids(ends: Tensor, length: int) -> Tensor:
    """`[1, length]`, from the kernels' `cu_seqlens`, which has a 0 in front."""
    with functions.without_own_modes():
        ends = ends.full_tensor() if isinstance(ends, DTensor) else ends
        places = torch.arange(length, dtype=ends.dtype, device=ends.device)
        return torch.searchsorted(ends[1:].contiguous(), places, right=True, out_int32=True)[None]

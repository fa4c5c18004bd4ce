"""Small tensors that only a plan decides. Making one on a device makes the host wait, so each is made once."""

from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

from meshfold._torch import dispatch

_in_cuda_graphs: set[Tensor] = set()  # a graph reads their memory for as long as it is replayed


@lru_cache(maxsize=4096)
def _made(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def constant(values: Iterable[float], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """It is shared, so nothing may write to it."""
    if dispatch.is_recording():
        return torch.tensor([*values], dtype=dtype, device=device)
    found = _made(tuple(values), dtype, device)
    if found.is_cuda and torch.cuda.is_current_stream_capturing():
        _in_cuda_graphs.add(found)
    return found

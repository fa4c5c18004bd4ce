"""Read and write by global index, each rank in its own range."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet


def read_owned(x: Tensor, dim: int, held: IndexSet, index: Tensor) -> Tensor:
    """`gather` by global index, with zeros for what other ranks hold: the state of an `Owned` fold."""
    if held.size == 0:
        return x.new_zeros(index.shape)
    local, owned = held.to_local(index)
    return x.gather(dim, local).masked_fill(~owned, 0)


def add_owned(values: Tensor, dim: int, held: IndexSet, index: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of `read_owned`: zeros of `shape`, plus the values whose index this rank holds."""
    local, owned = held.to_local(index)
    values = values.masked_fill(~owned, 0)
    if held.size == 0:
        return values.sum(dim, keepdim=True).expand(shape)  # stays in the graph, as on the other ranks
    return values.new_zeros(shape).scatter_add_(dim, local, values)


def with_spare(x: Tensor, dim: int) -> Tensor:
    """`x` with a zero at the end of `dim`, for the indices of other ranks to point to."""
    return torch.cat([x, x.new_zeros(resized(x, dim, 1))], dim)

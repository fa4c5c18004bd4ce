"""Reach elements by global index when the indices are sharded too: each index travels to the rank that it names."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.mesh.algorithms.route import Route
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.constants import constant
from meshfold.mesh.index_set import IndexSet


class Delivery:
    """Takes `index`, which counts along a dim of which the ranks of `group` hold `shards`, to those ranks.

    It sees a local tensor as `table` does. With `by_element`, `index` has an entry for each element of a row, as in
    `gather`, or for each of its first few dims. Otherwise it is a list of whole rows.
    """

    def __init__(self, group: Group, shards: Sequence[IndexSet], index: Tensor, by_element: bool) -> None:
        self._dims, width = index.ndim if by_element else 1, math.prod(index.shape[1:]) if by_element else 1
        holders = [rank for rank, held in enumerate(shards) if held.size]
        starts = constant((shards[rank].run.start for rank in holders), index.device)
        holder = torch.searchsorted(starts, index.long().contiguous(), right=True) - 1
        place = index - starts[holder]
        if by_element:
            place = place * width + torch.arange(width, device=index.device).view(index.shape[1:])
        narrow = max(held.size for held in shards) * width < 2**31
        self._sent = place.flatten().to(torch.int32 if narrow else torch.int64)
        self._route = Route(group, constant(holders, index.device)[holder].flatten())

    def table(self, x: Tensor) -> Tensor:
        """`x`, whose first dim is the indexed one, as a list of what one index stands for."""
        return x.flatten(0, self._dims - 1)

    def read(self, x: Tensor) -> Tensor:
        """What each index stands for, in a list."""
        (places,) = self._route.send(self._sent)
        return self._route.reply(self.table(x).index_select(0, places))

    def deliver(self, *values: Tensor) -> Sequence[Tensor]:
        """The places in this rank's table that indices name, and their values, in the order of the whole index."""
        *arrived, places = self._route.send(*map(self.table, values), self._sent)
        return places.long(), *arrived

"""Deal a list whose length depends on values out as even shards: count, then move only what changes hands."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.folds import integer_holding
from meshfold.local.grouping import Grouping
from meshfold.mesh.algorithms.route import rank_dtype
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Cut, Layout, held


class Stretches(NamedTuple):
    """A list in order, as stretches that each lie on one rank of `group`. All its ranks know them all."""

    group: Group
    holders: Tensor
    counts: Tensor

    @staticmethod
    def in_rank_order(group: Group, counts: Tensor) -> "Stretches":
        return Stretches(group, torch.arange(group.size, device=counts.device), counts)

    def own_places(self) -> Tensor:
        """Where this rank's elements stand in the list."""
        own = self.holders == self.group.rank
        skipped = (self.counts * ~own).cumsum(0)[own].repeat_interleave(self.counts[own])
        return skipped + torch.arange(len(skipped), device=skipped.device)


def _counted(mask: Tensor, dim: int, runs: Sequence[range]) -> Tensor:
    counts = [each.flatten(dim).count_nonzero(-1) for each in mask.split_with_sizes([*map(len, runs)], dim)]
    return torch.stack(counts, -1).flatten() if counts else mask.new_zeros(0, dtype=torch.int64)


@mechanism("compaction")
def picked_by(group: Group, layout: Layout, mask: Tensor, is_whole: bool) -> Stretches:
    """What a mask picks from a tensor with this layout. Only a mask that is this rank's shard costs a collective."""
    last = max(dim for dim, cuts in enumerate(layout.cuts) if cuts)
    shards = [[layout.held(dim, each) for dim in range(last + 1)] for each in group.coordinates()]
    runs = sorted({run for shard in shards for run in shard[last].runs}, key=lambda run: run.start)
    numbers = {run: range(n, n + 1) for n, run in enumerate(runs)}
    stretches = torch.arange(math.prod(layout.shape[:last]) * len(runs), device=mask.device)
    holders, owned = torch.empty_like(stretches), []
    for rank, shard in enumerate(shards):
        own = stretches.view(*layout.shape[:last], len(runs))
        for dim, indices in enumerate([*shard[:last], IndexSet.of(numbers[run] for run in shard[last].runs)]):
            own = indices.take(own, dim)
        owned.append(own.flatten())
        holders[owned[-1]] = rank
    if is_whole:
        return Stretches(group, holders, _counted(mask, last, runs))
    longest = max(map(len, runs), default=0) * math.prod(layout.shape[last + 1 :])
    padded = stretches.new_zeros(max(map(len, owned)), dtype=integer_holding(longest, torch.uint8))
    padded[: len(owned[group.rank])] = _counted(mask, last, shards[group.rank][last].runs)
    counts = torch.empty_like(stretches)
    for own, told in zip(owned, group.gather(padded).long(), strict=True):
        counts[own] = told[: len(own)]
    return Stretches(group, holders, counts)


class _Hop(NamedTuple):
    mesh_dim: int
    leaving: Grouping  # by the rank that an element goes to
    arriving: Grouping  # by the rank that it comes from


class Compaction:
    """From the stretches to plain shards of a list of `length`, of which they are the start. No index is sent."""

    def __init__(self, stretches: Stretches, length: int) -> None:
        group, holders, counts = stretches
        self._group, self._hops, comm, stride = group, list[_Hop](), group.comm, group.size
        cuts = tuple(Cut(mesh_dim, comm.shape[mesh_dim], 1, comm.lengths or ()) for mesh_dim in group.mesh_dims)
        borders = [*accumulate((held(length, cuts, each).size for each in group.coordinates()), initial=0)]
        ends, limits = counts.cumsum(0), counts.new_tensor(borders).clamp(max=counts.sum())
        self._filled = int(limits[group.rank + 1] - limits[group.rank])
        edges = torch.cat([ends, limits]).unique()  # between two of them, all elements go the same way
        lengths, stops = edges.diff(), edges[1:]
        now, goals = holders[torch.searchsorted(ends, stops)], torch.searchsorted(limits, stops) - 1

        def grouped(peers: Tensor, own: Tensor, ranks: int) -> Grouping:
            return Grouping(peers[own].to(rank_dtype(group)).repeat_interleave(lengths[own]), ranks)

        for mesh_dim, ranks, *_ in cuts:
            stride //= ranks
            old, new = now // stride % ranks, goals // stride % ranks
            before, now = now, now + (new - old) * stride
            if not torch.equal(old, new):
                sides = grouped(new, before == group.rank, ranks), grouped(old, now == group.rank, ranks)
                self._hops.append(_Hop(mesh_dim, *sides))

    @mechanism("compaction")
    def _carry(self, columns: Sequence[Tensor], back: bool) -> Sequence[Tensor]:
        for mesh_dim, *sides in reversed(self._hops) if back else self._hops:
            leaving, arriving = reversed(sides) if back else sides
            parcels = [leaving.groups(x, leaving.sizes.tolist()) for x in columns]
            arrived = wire.send_rows(parcels, arriving.sizes.tolist(), self._group.comm, mesh_dim)
            columns = [*map(arriving.undo, arrived)]
        return columns

    def deal(self, *columns: Tensor) -> Sequence[Tensor]:
        """This rank's shard of each list, given its stretches in order."""
        return self._group.carry(self._carry, columns) if self._hops else columns

    def collect(self, shard: Tensor) -> Tensor:
        """The reverse."""
        used = shard[: self._filled]
        return self._group.carry(self._carry, [used], back=True)[0] if self._hops else used

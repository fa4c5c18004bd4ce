"""Send each element of a list to a rank of its choice."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.local.grouping import Grouping
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism

_LONGEST_SHORT_LIST = 1 << 23


def is_short_list(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Whether it is so few integers that on an accelerator, bringing them together costs less than a route's wait."""
    return len(shape) == 1 and shape[0] <= _LONGEST_SHORT_LIST and dtype in (torch.int32, torch.int64)


def rank_dtype(group: Group) -> torch.dtype:
    return torch.uint8 if group.size < 256 else torch.int32


class _Hop(NamedTuple):
    mesh_dim: int
    by_rank: Grouping
    sent: list[int]
    received: list[int]


class Route:
    """Elements arrive ordered by their sender, and then as they were. They cross each mesh dim once at most."""

    @mechanism("routing")
    def __init__(self, group: Group, destinations: Tensor) -> None:
        self._group, self._comm, self._hops = group, group.comm, []
        destinations = destinations.to(rank_dtype(group))
        for mesh_dim in reversed(group.mesh_dims):
            ranks = group.comm.shape[mesh_dim]
            is_last = mesh_dim == group.mesh_dims[0]
            by_rank = Grouping(destinations if is_last else destinations % ranks, ranks)
            self._hops.append(hop := _Hop(mesh_dim, by_rank, *self._counts(by_rank.sizes, len(destinations), mesh_dim)))
            if not is_last:
                (destinations,) = self._cross(hop, [destinations // ranks], back=False)

    def _counts(self, sent: Tensor, total: int, mesh_dim: int) -> tuple[list[int], list[int]]:
        """How many go to each rank, and come from it. Without data, they are taken to spread evenly."""
        (received,) = wire.transpose([sent], self._comm, mesh_dim)
        if sent.is_meta:
            even = [(total + rank) // len(sent) for rank in range(len(sent))]
            return even, even
        both = torch.stack([sent, received]).tolist()  # The host waits once.
        return both[0], both[1]

    def _cross(self, hop: _Hop, columns: Sequence[Tensor], back: bool) -> list[Tensor]:
        if not back:
            parcels = [hop.by_rank.groups(x, hop.sent) for x in columns]
            return wire.send_rows(parcels, hop.received, self._comm, hop.mesh_dim)
        parcels = [[[each] for each in x.split_with_sizes(hop.received)] for x in columns]
        return [*map(hop.by_rank.undo, wire.send_rows(parcels, hop.sent, self._comm, hop.mesh_dim))]

    @mechanism("routing")
    def carry(self, columns: Sequence[Tensor], back: bool) -> Sequence[Tensor]:
        for hop in reversed(self._hops) if back else self._hops:
            columns = self._cross(hop, columns, back)
        return columns

    def send(self, *columns: Tensor) -> Sequence[Tensor]:
        """Send lists of one length together. Gradients go back the same way."""
        return self._group.carry(self.carry, columns)

    def reply(self, answers: Tensor) -> Tensor:
        """Send an answer for each element that arrived back to where it came from."""
        return self._group.carry(self.carry, [answers], back=True)[0]

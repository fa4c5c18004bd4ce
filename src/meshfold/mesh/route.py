"""Send each element of a list to a rank of its choice."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.mesh import wire
from meshfold.mesh.collective import Group


class _Hop(NamedTuple):
    mesh_dim: int
    order: Tensor  # puts the elements for one rank together
    sent: list[int]
    received: list[int]


class Route:
    """Elements arrive ordered by their sender, and then as they were. They cross each mesh dim once at most."""

    def __init__(self, group: Group, destinations: Tensor) -> None:
        self._group, self._mesh, self._hops = group, group.mesh, []
        destinations = destinations.to(torch.uint8 if group.size < 256 else torch.int32)
        for mesh_dim in reversed(group.mesh_dims):
            ranks = group.mesh.size(mesh_dim)
            step = destinations % ranks
            self._hops.append(hop := _Hop(mesh_dim, step.argsort(stable=True), *self._counts(step, mesh_dim)))
            if mesh_dim != group.mesh_dims[0]:
                (destinations,) = self._cross(hop, [destinations // ranks], back=False)

    def _counts(self, step: Tensor, mesh_dim: int) -> tuple[list[int], list[int]]:
        """How many go to each rank, and come from it. Without data, they are taken to spread evenly."""
        ranks = self._mesh.size(mesh_dim)
        sent = step.new_empty(ranks, dtype=torch.int64) if step.is_meta else torch.bincount(step, minlength=ranks)
        (received,) = wire.transpose([sent], self._mesh, mesh_dim)
        if step.is_meta:
            even = [(len(step) + rank) // ranks for rank in range(ranks)]
            return even, even
        return sent.tolist(), received.tolist()

    def _cross(self, hop: _Hop, columns: Sequence[Tensor], back: bool) -> list[Tensor]:
        if not back:
            return wire.send_rows(
                [x.index_select(0, hop.order) for x in columns], hop.sent, hop.received, self._mesh, hop.mesh_dim
            )
        returned = wire.send_rows(columns, hop.received, hop.sent, self._mesh, hop.mesh_dim)
        return [torch.empty_like(x).index_copy_(0, hop.order, x) for x in returned]

    def carry(self, columns: Sequence[Tensor], back: bool) -> Sequence[Tensor]:
        for hop in reversed(self._hops) if back else self._hops:
            columns = self._cross(hop, columns, back)
        return columns

    def send(self, *columns: Tensor) -> Sequence[Tensor]:
        """Send lists of one length together. The first is differentiable: its gradient goes back the same way."""
        return self._group.apply(partial(_Sent.apply, self, False), *columns)

    def reply(self, answers: Tensor) -> Tensor:
        """Send an answer for each element that arrived back to where it came from."""
        return self._group.apply(partial(_Sent.apply, self, True), answers)[0]


class _Sent(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, route: Route, back: bool, *columns: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.back = route, back
        return tuple(x.detach() for x in route.carry(columns, back))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Sent.apply(ctx.route, not ctx.back, gradient), *[None] * len(others)

"""Collectives on local tensors that autograd can differentiate, to any order.

A value is either a rank's *own*, or *alike* on all ranks of some mesh dims. The gradient of an alike value is
whole on each rank. Before ranks use an alike value in their own ways it must pass through `share`, whose
backward adds up their contributions.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.folds import Owned, State, Sum, TypedFold
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.comm.lockstep import Tether
from meshfold.mesh.comm.merge import Folded, merge_across

Move = Callable[[Sequence[Tensor], bool], Sequence[Tensor]]


class Group(NamedTuple):
    """The ranks along some mesh dims, in row-major order."""

    comm: Communicator
    mesh_dims: tuple[int, ...]
    tether: Tether | None = None
    merge_along: Callable[[Sequence[Folded], Communicator, int], Sequence[Folded]] = merge_across

    @property
    def size(self) -> int:
        return math.prod(self.comm.shape[mesh_dim] for mesh_dim in self.mesh_dims)

    @property
    def rank(self) -> int:
        rank = 0
        for mesh_dim in self.mesh_dims:
            rank = rank * self.comm.shape[mesh_dim] + self.comm.coordinate[mesh_dim]
        return rank

    def coordinates(self, around: Coordinate | None = None) -> list[Coordinate]:
        """Of its ranks; or of those of the like group that the rank at `around` is in."""
        found = [around or self.comm.coordinate]
        for m in self.mesh_dims:
            found = [(*each[:m], rank, *each[m + 1 :]) for each in found for rank in range(self.comm.shape[m])]
        return found

    def tethered(self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        if self.tether is None or not torch.is_grad_enabled():
            return function(*tensors)
        return self.tether.start_at(function(*self.tether.lead_to(tensors)))

    def carry(
        self, move: Move, tensors: Sequence[Tensor], back: bool = False, shortcut: Move | None = None
    ) -> Sequence[Tensor]:
        """`move(tensors, back)`, whose gradient is the move in the other direction.

        shortcut: gives the same values for these very tensors, and sends less.
        """
        return self.tethered(partial(_Carried.apply, move, shortcut, back), *tensors)

    def merge(self, folded: Sequence[Folded]) -> list[State]:
        """In one collective for each mesh dim. Autograd does not see this."""
        for mesh_dim in self.mesh_dims:
            folded = self.merge_along(folded, self.comm, mesh_dim)
        return [state for _, state in folded]

    def _run(self, collective: type[dispatch.AutogradFunction], *tensors: Tensor, **fixed: Any) -> Sequence[Tensor]:
        if not self.mesh_dims:
            return tensors
        return self.tethered(partial(collective.apply, self._replace(tether=None), *fixed.values()), *tensors)

    def sum(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Own to alike, all in one collective for each mesh dim."""
        return self._run(_Merged, *tensors, kind=Sum)

    def owned(self, x: Tensor) -> Tensor:
        """`sum` where all ranks but one have zero: exact in any dtype."""
        return self._run(_Merged, x, kind=Owned)[0]

    def gather(self, x: Tensor) -> Tensor:
        """Own to alike: what each rank has, stacked."""
        return self.gather_all(x)[0]

    def gather_all(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self._run(_Gathered, *(x.unsqueeze(0) for x in tensors))

    def share(self, *tensors: Tensor) -> Sequence[Tensor]:
        """Alike to own."""
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return self._run(_Shared, *tensors) if recorded else tensors

    def total(self, *tensors: Tensor) -> Sequence[Tensor]:
        """The sums over the ranks, for each to use in its own way."""
        return self.share(*self.sum(*tensors))

    def once(self, x: Tensor) -> Tensor:
        """`x` on the first rank and zeros on the others: a term that a sum over the ranks must count once."""
        return x.masked_fill(x.new_ones((), dtype=torch.bool), 0) if self.rank else x

    def alike(self, x: Tensor) -> Tensor:
        """Own to alike, for a value that all ranks have computed alike anyway."""
        return self._run(_Alike, x)[0] if x.requires_grad else x


class _Carried(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, move: Move, shortcut: Move | None, back: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.move, ctx.back = move, back
        return tuple(x.detach() for x in (shortcut or move)(tensors, back))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Tensors without a gradient, such as indices, must come last."""
        found = _Carried.apply(
            ctx.move, None, not ctx.back, *(x for x in gradients if x.is_floating_point() or x.is_complex())
        )
        return None, None, None, *found, *[None] * (len(ctx.needs_input_grad) - 3 - len(found))


class _Merged(dispatch.AutogradFunction):
    @staticmethod
    def forward(
        ctx: Any, group: Group, kind: Callable[[torch.dtype], TypedFold], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(state[0] for state in group.merge([(kind(x.dtype), (x,)) for x in tensors]))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.group.share(*gradients)


class _Shared(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.group.sum(*gradients)


class _Gathered(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        for mesh_dim in reversed(group.mesh_dims):
            tensors = tuple(x.flatten(0, 1) for x in wire.gather_from_all(tensors, group.comm, mesh_dim))
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[1:]
        shared = iter(ctx.group.share(*itertools.compress(gradients, wanted)))
        return None, *(next(shared).narrow(0, ctx.group.rank, 1) if each else None for each in wanted)


class _Alike(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, group: Group, x: Tensor) -> tuple[Tensor]:
        ctx.group = group
        return (x.view_as(x),)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.group.share(gradient)[0] / ctx.group.size

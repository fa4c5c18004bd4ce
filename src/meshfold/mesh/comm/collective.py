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
from torch.distributed.device_mesh import DeviceMesh

from meshfold._torch import dispatch
from meshfold.folds import Fold, Owned, Sum
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.lockstep import Tether
from meshfold.mesh.comm.merge import merge_across


class Group(NamedTuple):
    """The ranks along some mesh dims, in row-major order."""

    mesh: DeviceMesh
    mesh_dims: tuple[int, ...]
    coordinate: tuple[int, ...]  # of this rank, in the whole mesh
    tether: Tether | None = None

    @property
    def size(self) -> int:
        return math.prod(self.mesh.size(mesh_dim) for mesh_dim in self.mesh_dims)

    @property
    def rank(self) -> int:
        rank = 0
        for mesh_dim in self.mesh_dims:
            rank = rank * self.mesh.size(mesh_dim) + self.coordinate[mesh_dim]
        return rank

    def coordinates(self) -> list[tuple[int, ...]]:
        found = [self.coordinate]
        for m in self.mesh_dims:
            found = [(*each[:m], rank, *each[m + 1 :]) for each in found for rank in range(self.mesh.size(m))]
        return found

    def apply(self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        """Run a differentiable collective, on the tether if there is one."""
        if self.tether is None or not torch.is_grad_enabled():
            return function(*tensors)
        return self.tether.start_at(function(*self.tether.lead_to(tensors)))

    def _run(self, collective: type[dispatch.AutogradFunction], *tensors: Tensor, **fixed: Any) -> Sequence[Tensor]:
        if not self.mesh_dims:
            return tensors
        return self.apply(partial(collective.apply, self._replace(tether=None), *fixed.values()), *tensors)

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


class _Merged(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, group: Group, kind: type[Fold], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        folded = [(kind(x.dtype), (x,)) for x in tensors]
        for mesh_dim in group.mesh_dims:
            folded = merge_across(folded, group.mesh, mesh_dim)  # type: ignore[assignment]
        return tuple(state[0] for _, state in folded)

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
            tensors = tuple(x.flatten(0, 1) for x in wire.gather_from_all(tensors, group.mesh, mesh_dim))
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

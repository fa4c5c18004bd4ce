"""Trade a share of the columns for a share of the rows, and back. For short rows that beats finding splitters."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from meshfold._torch import dispatch
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.reshard import move, steps
from meshfold.mesh.comm.wire import COLLECTIVE_BYTES
from meshfold.mesh.layout import Layout


@dataclass(frozen=True)
class WholeRows:
    """Of a matrix whose columns `group` shards."""

    group: Group
    shape: tuple[int, int]

    def _layouts(self, dtype: torch.dtype, back: bool) -> list[Layout]:
        mesh_shape = tuple(self.group.mesh.shape)

        def sharded(dim: int) -> Layout:
            placements = (Shard(dim) if m in self.group.mesh_dims else Replicate() for m in range(len(mesh_shape)))
            return Layout(mesh_shape, tuple(placements), self.shape, dtype, False)

        return [sharded(0), sharded(1)] if back else [sharded(1), sharded(0)]

    def cost(self, dtype: torch.dtype, back: bool = False) -> int:
        return sum(COLLECTIVE_BYTES + step.received for step in steps(*self._layouts(dtype, back)) if step.received)

    def __call__(self, x: Tensor, back: bool = False) -> Tensor:
        return self.group.apply(partial(_Moved.apply, self.group.mesh, *self._layouts(x.dtype, back)), x)[0]


class _Moved(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, source: Layout, target: Layout, x: Tensor) -> tuple[Tensor]:
        ctx.way_back = mesh, target, source
        return (move(x, source, target, mesh).detach(),)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Moved.apply(*ctx.way_back, gradient)

"""Trade a share of the columns for a share of the rows, and back. For short rows that beats finding splitters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.reshard import move, steps
from meshfold.mesh.layout import Layout


@dataclass(frozen=True)
class WholeRows:
    """Of a matrix whose columns `group` shards."""

    group: Group
    shape: tuple[int, int]

    def _layouts(self, dtype: torch.dtype, back: bool) -> list[Layout]:
        mesh_shape = self.group.comm.shape

        def sharded(dim: int) -> Layout:
            placements = (Shard(dim) if m in self.group.mesh_dims else Replicate() for m in range(len(mesh_shape)))
            return Layout(mesh_shape, tuple(placements), self.shape, dtype, lengths=self.group.comm.lengths)

        return [sharded(0), sharded(1)] if back else [sharded(1), sharded(0)]

    def cost(self, dtype: torch.dtype, back: bool = False) -> int:
        price = self.group.comm.prices.of_move
        return sum(price(step.received) for step in steps(*self._layouts(dtype, back)) if step.received)

    def _moved(self, tensors: Sequence[Tensor], back: bool) -> list[Tensor]:
        source, target = self._layouts(tensors[0].dtype, back)
        return [move(tensors[0], source, target, self.group.comm)]

    def __call__(self, x: Tensor, back: bool = False) -> Tensor:
        return self.group.carry(self._moved, [x], back)[0]

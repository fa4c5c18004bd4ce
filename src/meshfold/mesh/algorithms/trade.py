"""Move nested shards from one dim to another. A reshard would first undo the inner ones, which is a gather."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from meshfold.mesh.comm import wire
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate, mechanism
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout


@dataclass(frozen=True)
class Trade:
    """One all-to-all for each mesh dim of `group`, whose cuts must be the last of their dim in both layouts."""

    group: Group
    source: tuple[Layout, int]  # with the dim that the group shards
    target: tuple[Layout, int]

    def _held(self, side: tuple[Layout, int], mesh_dims: tuple[int, ...], around: Coordinate) -> IndexSet:
        """By all ranks along some mesh dims together."""
        layout, dim = side
        return IndexSet.union(layout.held(dim, each) for each in Group(self.group.comm, mesh_dims).coordinates(around))

    @mechanism("reshard")
    def _carry(self, tensors: Sequence[Tensor], back: bool) -> list[Tensor]:
        (x,), comm, mesh_dims = tensors, self.group.comm, self.group.mesh_dims
        old, new = (self.target, self.source) if back else (self.source, self.target)
        for step, mesh_dim in enumerate(mesh_dims):
            peers = Group(comm, (mesh_dim,)).coordinates()
            split = self._held(new, mesh_dims[step:], comm.coordinate)
            joined = self._held(old, mesh_dims[: step + 1], comm.coordinate)
            leaving = [self._held(new, mesh_dims[step + 1 :], peer).indices(x.device) for peer in peers]
            coming = [self._held(old, mesh_dims[:step], peer).indices(x.device) for peer in peers]
            sent = [x.index_select(new[1], split.to_local(each)[0]) for each in leaving]
            kept = sent[comm.coordinate[mesh_dim]]
            arrived = wire.exchange(sent, [resized(kept, old[1], len(each)) for each in coming], comm, mesh_dim)
            x = kept.new_empty(resized(kept, old[1], joined.size))
            for indices, piece in zip(coming, arrived, strict=True):
                x.index_copy_(old[1], joined.to_local(indices)[0], piece)
        return [x]

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.carry(self._carry, [x])[0]

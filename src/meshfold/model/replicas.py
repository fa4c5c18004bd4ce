"""Keep a model's weights and buffers equal on all ranks of the mesh."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook, stack
from meshfold._torch.comm import data_parallel
from meshfold.dtensor.boundary import communicator, layout_of
from meshfold.mesh.comm.agreement.sketch import forget_sketches
from meshfold.mesh.comm.bytewise import as_bytes, from_bytes
from meshfold.model.outputs import plain_if_whole
from meshfold.model.ranks import from_each_rank, is_pretence, ranks_along

_STATISTICS = ("running_mean", "running_var")


def _broadcast(tensors: Iterable[Tensor], mesh: DeviceMesh, mesh_dim: int) -> None:
    """No version changes, so a backward that has yet to run is not disturbed."""
    found = [x.data for x in tensors if not x.is_meta and x.numel() and x.layout == torch.strided]
    direct, group = [], mesh.get_group(mesh_dim)
    for x in (
        each for each in found if type(each) is Tensor
    ):  # Other kinds, as of quantized weights, are only checked.
        data = as_bytes(x).to(mesh.device_type)
        if data.untyped_storage() is x.untyped_storage():
            direct.append(data)
        else:
            data_parallel.broadcast_together([data], group)
            if not torch.equal(data := data.to(x.device), as_bytes(x)):  # An expanded tensor could not be written to.
                x.copy_(from_bytes(data, x.shape, x.dtype))
    if direct:
        data_parallel.broadcast_together(direct, group)


def _part(x: Tensor, mesh: DeviceMesh, mesh_dim: int) -> tuple[int, ...] | None:
    """Which part of `x` this rank holds. None if another rank along `mesh_dim` is sure to hold another."""
    if not isinstance(x, DTensor):
        return ()
    own, cuts = x.device_mesh, [m for m, each in enumerate(x.placements) if not each.is_replicate()]
    if any(len(ranks_along(own, m) & ranks_along(mesh, mesh_dim)) > 1 for m in cuts):
        return None
    return tuple(own.get_local_rank(m) for m in cuts)


def take_from_first_rank(named: Sequence[tuple[str, Tensor]], mesh: DeviceMesh) -> None:
    if any(nn.parameter.is_lazy(x) for _, x in named):
        raise ValueError("shard_input needs a model whose lazy modules have run once, so that they have weights")
    if is_pretence(mesh):
        return
    with hook.unhooked():
        for mesh_dim in range(mesh.ndim):
            own = [
                (f"{name}, {stack.tensor_text(x.dtype, x.shape)}{' on meta' * x.is_meta}", _part(x, mesh, mesh_dim))
                for name, x in named
            ]
            found = from_each_rank(own, mesh, mesh_dim)
            _require_one_model([[text for text, _ in each] for each in found])
            shared = [
                dtensor.local_of(x) if isinstance(x, DTensor) else x
                for (_, x), *column in zip(named, *found, strict=True)
                if len(set(column)) == 1 and column[0][1] is not None
            ]
            _broadcast(shared, mesh, mesh_dim)
    forget_sketches()


def _require_one_model(tensors_by_rank: Sequence[Sequence[str]]) -> None:
    first = [*tensors_by_rank[0], "nothing more"]
    for rank, own in enumerate(tensors_by_rank):
        for expected, found in zip(first, [*own, "nothing more"], strict=False):
            if expected != found:
                raise ValueError(
                    f"shard_input needs the same model on all ranks, but where the mesh's first rank has {expected}, "
                    f"its rank {rank} has {found}"
                )


class Buffers:
    """A forward may change buffers, by kernels that round differently on each rank, or replace them by DTensors."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self._mesh, self._modules = mesh, [*model.modules()]

    def _owners(self) -> list[nn.Module]:
        """A module may register its first buffer in a forward."""
        return [*filter(data_parallel.buffers_of, self._modules)]

    @staticmethod
    def _changing(owners: Sequence[nn.Module]) -> dict[int, Tensor]:
        tables = ((each, data_parallel.buffers_of(each)) for each in owners if each.training)
        found = (table[name] for each, table in tables for name in data_parallel.persistent_buffers(each))
        return {id(x): x for x in found if type(x) is Tensor and x.is_floating_point()}

    def versions(self) -> dict[int, tuple[Tensor, int]]:
        return {key: (x, dtensor.version(x)) for key, x in self._changing(self._owners()).items()}

    def after_forward(self, versions: dict[int, tuple[Tensor, int]]) -> None:
        for table in map(data_parallel.buffers_of, owners := self._owners()):
            for name, x in table.items():
                if isinstance(x, DTensor) and x.device_mesh == self._mesh and not layout_of(x).sharding_mesh_dims:
                    table[name] = plain_if_whole(x)
        # Batch norm changes its statistics behind the version's back.
        statistics = {id(getattr(each, name, None)) for each in owners for name in _STATISTICS}
        changed = [
            x
            for key, x in self._changing(owners).items()
            if key in statistics or key not in versions or versions[key][1] != dtensor.version(x)
        ]
        if changed and communicator(self._mesh).prices.is_accelerator and not is_pretence(self._mesh):
            for mesh_dim in range(self._mesh.ndim):
                _broadcast(changed, self._mesh, mesh_dim)

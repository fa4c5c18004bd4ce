"""A placement for a norm of which each rank has only that of its own shard."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement


class PartialNorm(Partial):
    """The value is the norm of the ranks' shares, with their sign.

    DTensor has such a placement too, but some of its rules take that one for a sum, and it cannot hold the negative
    or huge numbers that a norm may be stacked with. Here any number is exact as the only share that is not zero.
    """

    order: float

    def __init__(self, order: float) -> None:
        super().__init__("norm")
        object.__setattr__(self, "order", float(order))

    def _partition_value(self, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
        return torch.zeros_like(tensor) if mesh.get_local_rank(mesh_dim) else tensor

    def _reduce_value(self, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
        collectives, group = torch.ops._c10d_functional, mesh.get_group(mesh_dim).group_name
        shares = collectives.all_gather_into_tensor(tensor.unsqueeze(0).contiguous(), mesh.size(mesh_dim), group)
        shares = collectives.wait_tensor(shares)
        peak: Tensor = shares.gather(0, shares.abs().argmax(0, keepdim=True))[0]
        ratio = torch.linalg.vector_norm(shares / peak, self.order, 0)
        return torch.where(ratio > 1, peak * ratio, peak).to(tensor.dtype)  # NaN where the peak is 0 or not finite

    def _reduce_shard_value(self, tensor: Tensor, mesh: DeviceMesh, mesh_dim: int, shard_spec: Placement) -> Tensor:
        whole, rank = self._reduce_value(tensor, mesh, mesh_dim), mesh.get_local_rank(mesh_dim)
        shard: Tensor = shard_spec._replicate_to_shard(whole, mesh, mesh_dim, rank)
        return shard

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartialNorm) and other.order == self.order

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.reduce_op, self.order))

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return PartialNorm, (self.order,)

    def __repr__(self) -> str:
        return f"PartialNorm({self.order:g})"

    __str__ = __repr__

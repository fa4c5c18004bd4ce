"""The global ranks of a mesh."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshfold._torch import dispatch

Value = TypeVar("Value")


def ranks_of(mesh: DeviceMesh) -> set[int]:
    with dispatch.without_dispatch_modes():
        return set(mesh.mesh.flatten().tolist())


def ranks_along(mesh: DeviceMesh, mesh_dim: int) -> set[int]:
    """This rank, and those whose coordinates differ from its own only in `mesh_dim`."""
    return set(dist.get_process_group_ranks(mesh.get_group(mesh_dim)))


def is_pretence(mesh: DeviceMesh) -> bool:
    """Whether the other ranks are only imagined, so that nothing arrives from them."""
    return dist.get_backend(mesh.get_group(0)) == "fake"


def from_each_rank(value: Value, mesh: DeviceMesh, mesh_dim: int) -> list[Value]:
    found: list[Any] = [value] * mesh.size(mesh_dim)
    if not is_pretence(mesh):
        dist.all_gather_object(found, value, mesh.get_group(mesh_dim))
    return found

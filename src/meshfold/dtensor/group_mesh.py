"""A mesh for a caller who has only a process group, and pieces of any lengths."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.dtensor import keys


class GroupMesh(DeviceMesh):
    """A mesh whose layouts have the `lengths` of the ranks' pieces. Only meshfold's dispatcher may run ops on it."""

    lengths: tuple[int, ...]


def lengths_of(mesh: DeviceMesh) -> tuple[int, ...] | None:
    return mesh.lengths if isinstance(mesh, GroupMesh) else None


_meshes: BoundedCache[GroupMesh] = keys.plan_cache(256)


def mesh_of(group: dist.ProcessGroup, device_type: str, lengths: tuple[int, ...] = ()) -> GroupMesh:
    if found := _meshes.get(key := (group, device_type, lengths)):
        return found
    name = f"group {group.group_name}" + (f" at {list(lengths)}" if lengths else "")  # keeps DTensor's caches apart
    with dispatch.without_dispatch_modes():
        mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=(name,))
    mesh.__class__ = GroupMesh
    assert isinstance(mesh, GroupMesh)
    mesh.lengths = lengths
    return _meshes.store(key, mesh)

"""A mesh for a caller who has only a process group, and pieces of any lengths."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.dtensor import keys
from meshfold.mesh.layout import Ranks


class GroupMesh(DeviceMesh):
    """Every layout starts from a mesh's shape, which here tells the lengths. Only the net may run ops on it."""

    ranks: Ranks

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.ranks,)


_meshes: BoundedCache[GroupMesh] = keys.plan_cache(256)


def mesh_of(group: dist.ProcessGroup, device_type: str, lengths: tuple[int, ...] = ()) -> GroupMesh:
    if found := _meshes.get(key := (group, device_type, lengths)):
        return found
    name = f"group {group.group_name}" + (f" at {list(lengths)}" if lengths else "")  # keeps DTensor's caches apart
    with dispatch.without_dispatch_modes():
        mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=(name,))
    mesh.__class__ = GroupMesh
    assert isinstance(mesh, GroupMesh)
    mesh.ranks = Ranks(group.size(), lengths)
    return _meshes.store(key, mesh)

"""The inside of a DTensor, and the collectives under it."""

import copy
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives
from torch.distributed import tensor as distributed_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, placement_types

from meshfold._torch import dispatch
from meshfold._torch.watched import WatchedSpec, plain_spec, take_over, watcher

if TYPE_CHECKING:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

Spec: TypeAlias = "DTensorSpec"

# PyTorch's own `x.data` and `x.data = value`, whatever `Tensor.data` is now.
get_data, set_data = (getattr(vars(torch._C.TensorBase)["data"], name) for name in ("__get__", "__set__"))


def local_of(x: DTensor) -> Tensor:
    """This rank's data, once it has arrived. Unlike `to_local`, autograd does not see this."""
    if type(x._spec) is WatchedSpec and (found := watcher(x)):
        found.before_read(x)
    local = x._local_tensor
    if type(local) is not Tensor and isinstance(local, _functional_collectives.AsyncCollectiveTensor):
        return local.wait()
    return local


def cache_key(x: DTensor) -> Hashable:
    """Equal for DTensors that differ only in their data. Meshes compare equal across process groups, hence the id."""
    spec = x._spec.plain if type(x._spec) is WatchedSpec else x._spec
    return spec, id(spec.mesh), spec.use_strided_shard_as_shard_order, x.requires_grad


def is_ordinary(x: DTensor) -> bool:
    """False outside its mesh, where mesh dims shard from right to left, and where one process simulates all ranks."""
    spec = x._spec
    if type(x._local_tensor).__name__ == "LocalTensor" or spec.mesh.get_coordinate() is None:
        return False
    return len(spec.placements) == 1 or not spec.shard_order or spec.is_default_device_order(spec.shard_order)


def strided_means_order(x: DTensor) -> bool:
    """DTensor's own reading of a strided shard. It does not change where elements lie, but results must keep it."""
    return bool(x._spec.use_strided_shard_as_shard_order)


def sharding(placement: Placement) -> tuple[int, int] | None:
    """The tensor dim that a placement shards, and its split factor."""
    if type(placement) is Replicate:  # `isinstance` is slow for placements.
        return None
    if type(placement) is Shard:
        return placement.dim, 1
    if isinstance(placement, placement_types._StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if isinstance(placement, Shard) else None


def make_shard(dim: int, split_factor: int = 1) -> Placement:
    return Shard(dim) if split_factor == 1 else placement_types._StridedShard(dim, split_factor=split_factor)


@lru_cache(maxsize=256)
def _spec_fields(shards: tuple[Placement | None, ...], strided_means_order: bool) -> dict[str, Any]:
    """What a spec's constructor derives from the placements. That takes longer than a small op."""
    placements = tuple(each or Replicate() for each in shards)
    as_order = strided_means_order and any(isinstance(p, placement_types._StridedShard) for p in placements)
    no_mesh: Any = None
    spec = distributed_tensor._dtensor_spec.DTensorSpec(no_mesh, placements, use_strided_shard_as_shard_order=as_order)
    return vars(spec)


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: Sequence[int],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    strided_means_order: bool,
) -> Spec:
    specs = distributed_tensor._dtensor_spec
    spec, meta = object.__new__(specs.DTensorSpec), specs.TensorMeta(torch.Size(shape), strides, dtype)
    # A `Partial` bears on no other field, and one of an embedding holds a mask, which the cache must not keep alive.
    shards = tuple([None if each.is_partial() else each for each in placements])
    vars(spec).update(_spec_fields(shards, strided_means_order), mesh=mesh, placements=placements, tensor_meta=meta)
    return spec


def wrap(local: Tensor, spec: Spec) -> DTensor:
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)  # `__init__` only costs time


def fill_in(x: DTensor, local: Tensor) -> None:
    """Give a DTensor that has just been made its data."""
    x._local_tensor = local


def wrap_sharing_version(x: Tensor, spec: Spec) -> DTensor:
    """A DTensor around all of `x`, on which autograd notices later writes to `x`."""
    if type(x) is not Tensor or dispatch.is_recording():
        return wrap(x, spec)
    with torch._C._DisableTorchDispatch():
        made = Tensor._make_subclass(DTensor, x)
    made._local_tensor, made._spec = x, spec
    return made


def reduce_partial(placement: Partial, local: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    """Reduce a `Partial` tensor the way that its placement defines."""
    reduced = placement._reduce_value(local, mesh, mesh_dim)
    return reduced.wait() if isinstance(reduced, _functional_collectives.AsyncCollectiveTensor) else reduced


def coordinates_if_world(mesh: DeviceMesh) -> list[tuple[int, ...]] | None:
    """The coordinate of each rank of the default process group, if that group can stand in for the whole mesh."""
    if mesh.size() != dist.get_world_size() or dist.get_backend() != dist.get_backend(mesh.get_group(0)):
        return None
    with dispatch.without_dispatch_modes():
        ranks = mesh.mesh.flatten().tolist()
    return [coordinate for _, coordinate in sorted(zip(ranks, itertools.product(*map(range, mesh.shape)), strict=True))]


def alias(x: DTensor) -> DTensor:
    """The same data, which neither autograd nor a watcher follows."""
    return wrap(x._local_tensor, plain_spec(x))


def detached_alias(x: DTensor) -> DTensor:
    """An `alias` that keeps its memory if the local tensor of `x` is given another."""
    return wrap(x._local_tensor.detach(), plain_spec(x))


def storage(x: DTensor) -> torch.UntypedStorage:
    """The same for views of one tensor."""
    return getattr(x._local_tensor, "elem", x._local_tensor).untyped_storage()


def become(x: DTensor, other: DTensor) -> None:
    """Give `x` the data, shape and layout of `other`, behind autograd's back."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        set_data(x, other)
    take_over(x, other)


def wrap_as_view(base: DTensor, local: Tensor, spec: Spec) -> DTensor:
    """For the result of a view op, which autograd is about to tie to `base`."""
    with dispatch.inference_like(base):
        made = wrap(local, spec)
    torch._functionalize_unsafe_set(made, base)
    return made


def version_counter(x: Tensor) -> Tensor | None:
    """A tensor that shares the version of `x`, but does not keep its data alive."""
    if x.is_inference() or dispatch.is_recording():
        return None
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False), dispatch.inference_like(x):
        counter = x.detach()
        set_data(counter, torch.empty(0, dtype=x.dtype, device=x.device))
    return counter


def counting_writes(x: Tensor) -> Tensor:
    """The same memory as the inference tensor `x`, in a tensor that has a version."""
    with torch.inference_mode(False), dispatch.unobserved():
        made = torch.empty(0, dtype=x.dtype, device=x.device)
        return made.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def is_view(x: Tensor) -> bool:
    return x._is_view()


def version(x: Tensor) -> int:
    """How often `x` or a view of it was written to, as far as autograd knows."""
    with torch._C.DisableTorchFunctionSubclass():
        return 0 if x.is_inference() else x._version


def stand_in(x: Tensor) -> Tensor:
    """To save where only its version matters. It keeps no data alive, and costs autograd no op on a DTensor."""
    if type(x._local_tensor if isinstance(x, DTensor) else x) is not Tensor:
        return x
    with torch._C._DisableTorchDispatch():
        counter = version_counter(x)
    return x if counter is None else counter


def without_data(x: DTensor) -> DTensor:
    """A DTensor like `x` on the meta device, on which ops and collectives cost nothing."""
    return wrap(torch.empty_like(x._local_tensor, device="meta"), plain_spec(x))


def shape(x: DTensor) -> torch.Size:
    """Without a call through the hook."""
    return x._spec.shape


def ndim(x: DTensor) -> int:
    """Without a call through the hook."""
    return x._local_tensor.ndim


def shards(x: DTensor, dim: int) -> bool:
    for placement in x._spec.placements:  # noqa: SIM110 (a generator would take longer than the test)
        if getattr(placement, "dim", None) == dim:
            return True
    return False


def is_whole_along(x: object, dim: int) -> bool:
    """Whether `x` is a DTensor with plain shards of other dims only, and nothing pending."""
    if type(x) is not DTensor:
        return False
    dim = dim if dim >= 0 else dim + x._local_tensor.ndim
    for each in x._spec.placements:
        if type(each) is not Replicate and (type(each) is not Shard or each.dim == dim):
            return False
    return True


def join_on_each_shard(tensors: object, dim: int) -> bool:
    """Whether these are DTensors of one layout, but for the length of a dim that is whole."""
    if not isinstance(tensors, list | tuple) or not all(is_whole_along(x, dim) for x in tensors):
        return False
    kinds = set()
    for spec in [x._spec for x in tensors]:
        shape, _, dtype = spec.tensor_meta
        if not -len(shape) <= dim < len(shape) or type(shape[-1]) is not int or 0 in shape:
            return False
        kinds.add((id(spec.mesh), spec.placements, dtype, len(shape)))
    return len(kinds) == 1


def is_replicated(x: DTensor) -> bool:
    """Whether every rank has all of `x`."""
    spec = x._spec
    for mesh_dim, each in enumerate(spec.placements):
        if type(each) is not Replicate and spec.mesh.size(mesh_dim) > 1:
            return False
    return True


def restore_state(x: DTensor, state: Any) -> None:
    """What unpickling does by default."""
    torch._utils._set_obj_state(x, state)


def is_connected(mesh: DeviceMesh) -> bool:
    """False once its process groups have been destroyed, and for a mesh from another job's file."""
    try:
        return all(map(dist.distributed_c10d._resolve_process_group, mesh._dim_group_names))
    except RuntimeError:
        return False


def is_on_cpu(x: DTensor) -> bool:
    """Without a call through the hook."""
    return x._spec.mesh.device_type == "cpu"


def base_of(x: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return x if x._base is None else x._base


def coordinate_of(mesh: DeviceMesh, rank: int) -> tuple[int, ...] | None:
    with dispatch.without_dispatch_modes():
        grids = mesh._layout.remap_to_tensor(mesh._rank_map)  # A part of a larger mesh has the others beside it.
        return next((tuple(place[1:]) for place in (grids == rank).nonzero().tolist()), None)


def move_to_this_rank(x: DTensor) -> None:
    """An unpickled mesh has the coordinate and the process groups of the rank that saved it. Give it this rank's."""
    rank, groups, mesh = dist.get_rank(), dist.distributed_c10d._world.pg_group_ranks, copy.copy(x._spec.mesh)
    mesh._rank, mesh._coordinate_on_dim, names = rank, coordinate_of(mesh, rank), []
    with dispatch.without_dispatch_modes():
        for m, name in enumerate(mesh._dim_group_names):
            line = mesh.mesh[tuple(slice(None) if n == m else at for n, at in enumerate(mesh._coordinate_on_dim or ()))]
            fitting = [group for group, ranks in groups.items() if sorted(ranks) == sorted(line.tolist())]
            names.append(next((each for each in fitting if each.group_name == name), fitting[0]))
    mesh._dim_group_names, mesh._pg_registry = [each.group_name for each in names], {x.group_name: x for x in names}
    x._spec = dataclasses.replace(x._spec, mesh=mesh)


def joint_mesh(meshes: Sequence[DeviceMesh]) -> DeviceMesh | None:
    """The least part of a mesh that holds all of these, if they are parts of one."""
    root, names = meshes[0]._get_root_mesh(), {name for mesh in meshes for name in mesh.mesh_dim_names or [""]}
    known = root.mesh_dim_names or ()
    if not names <= {*known} or any(mesh._get_root_mesh() != root for mesh in meshes):
        return None
    with dispatch.without_dispatch_modes():
        return root[tuple(name for name in known if name in names)]


def has_uneven_batch(x: object) -> bool:
    """Whether `x` is a DTensor of three dims or more, with unequal, strided or nested shards before its last dim."""
    if not isinstance(x, DTensor) or (batch := x._local_tensor.ndim - 1) < 2:
        return False
    spec = x._spec
    parts = [1] * batch
    for mesh_dim, placement in enumerate(spec.placements):
        if (dim := getattr(placement, "dim", batch)) < batch:
            if parts[dim] > 1 or hasattr(placement, "split_factor"):
                return True
            parts[dim] = spec.mesh.size(mesh_dim)
    # A test of a size that torch.compile has left open would cost a graph for each outcome.
    return any(n > 1 and (type(size) is not int or size % n) for size, n in zip(spec.shape, parts, strict=False))

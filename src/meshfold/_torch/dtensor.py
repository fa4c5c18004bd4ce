"""The inside of a DTensor, and the collectives under it."""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives
from torch.distributed import tensor as distributed_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard, placement_types

from meshfold._torch import dispatch

if TYPE_CHECKING:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec

Spec: TypeAlias = "DTensorSpec"


def local_of(x: DTensor) -> Tensor:
    """This rank's data, once it has arrived. Unlike `to_local`, autograd does not see this."""
    local = x._local_tensor
    if type(local) is not Tensor and isinstance(local, _functional_collectives.AsyncCollectiveTensor):
        return local.wait()
    return local


def cache_key(x: DTensor) -> Hashable:
    """Equal for DTensors that differ only in their data. Meshes compare equal across process groups, hence the id."""
    spec = x._spec
    return spec, id(spec.mesh), spec.use_strided_shard_as_shard_order, x.requires_grad


def strided_means_order(x: DTensor) -> bool:
    """DTensor's own reading of a strided shard. It does not change where elements lie, but results must keep it."""
    spec = x._spec
    if spec.shard_order and not spec.is_default_device_order(spec.shard_order):
        raise NotImplementedError(f"meshfold needs mesh dims to shard from left to right, got {spec.shard_order}")
    return bool(spec.use_strided_shard_as_shard_order)


def sharding(placement: Placement) -> tuple[int, int] | None:
    """The tensor dim that a placement shards, and its split factor."""
    if isinstance(placement, placement_types._StridedShard):
        return placement.dim, int(placement.split_factor)
    return (placement.dim, 1) if isinstance(placement, Shard) else None


def make_shard(dim: int, split_factor: int = 1) -> Placement:
    return Shard(dim) if split_factor == 1 else placement_types._StridedShard(dim, split_factor=split_factor)


def make_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: Sequence[int],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    strided_means_order: bool,
) -> Spec:
    specs = distributed_tensor._dtensor_spec
    as_order = strided_means_order and any(isinstance(p, placement_types._StridedShard) for p in placements)
    meta = specs.TensorMeta(torch.Size(shape), strides, dtype)
    return specs.DTensorSpec(mesh, placements, meta, use_strided_shard_as_shard_order=as_order)


def wrap(local: Tensor, spec: Spec) -> DTensor:
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)  # `__init__` only costs time


def reduce_partial(placement: Partial, local: Tensor, mesh: DeviceMesh, mesh_dim: int) -> Tensor:
    """Carry out a pending reduction the way that its placement defines."""
    reduced = placement._reduce_value(local, mesh, mesh_dim)
    return reduced.wait() if isinstance(reduced, _functional_collectives.AsyncCollectiveTensor) else reduced


def coordinates_if_world(mesh: DeviceMesh) -> list[tuple[int, ...]] | None:
    """The coordinate of each rank of the default process group, if that group can stand in for the whole mesh."""
    if mesh.size() != dist.get_world_size() or dist.get_backend() != dist.get_backend(mesh.get_group(0)):
        return None
    with dispatch.without_dispatch_modes():
        ranks = mesh.mesh.flatten().tolist()
    return [coordinate for _, coordinate in sorted(zip(ranks, itertools.product(*map(range, mesh.shape)), strict=True))]


def storage(x: DTensor) -> torch.UntypedStorage | None:
    """The same for views of one tensor; None while its data is on the way."""
    local = x._local_tensor
    return local.untyped_storage() if type(local) is Tensor else None


def version(x: Tensor) -> int:
    """How often `x` or a view of it was written to, as far as autograd knows."""
    with torch._C.DisableTorchFunctionSubclass():
        return 0 if x.is_inference() else int(x._version)


def version_counter(x: Tensor) -> Tensor | None:
    """A tensor that shares the version of `x`, but does not keep its data alive. Inference tensors have none."""
    with torch._C.DisableTorchFunctionSubclass():
        if x.is_inference():
            return None
        counter = x.detach()
    if isinstance(counter, DTensor):
        counter._local_tensor = torch.empty(0)
    else:
        counter.data = counter.new_empty(0)
    return counter


def stand_in(result: DTensor) -> Tensor:
    """To save where only its version matters. Autograd detaches a saved result, which for a DTensor is a whole op."""
    local = result._local_tensor
    if type(local) is not Tensor or dispatch.is_recording():
        return result
    with torch._C._DisableTorchDispatch():
        counter = result.detach()
        counter.data = local
    return counter


def versions(counters: Mapping[int, Tensor]) -> dict[int, int]:
    with torch._C.DisableTorchFunctionSubclass():
        return {key: counter._version for key, counter in counters.items()}


def can_reduce_twice(x: DTensor) -> bool:
    """False for the result of a sharded embedding, whose mask is used up by its first reduction."""
    return not any(hasattr(placement, "mask_buffer") for placement in x.placements)


def without_data(x: DTensor) -> DTensor:
    """A DTensor like `x` on the meta device, on which ops and collectives cost nothing."""
    return wrap(torch.empty_like(x._local_tensor, device="meta"), x._spec)


def _viewed(spec: Spec, shape: Sequence[int]) -> Spec:
    assert spec.tensor_meta
    dense = torch.empty(spec.shape, dtype=spec.tensor_meta.dtype, device="meta")
    as_order, dispatcher = bool(spec.use_strided_shard_as_shard_order), DTensor._op_dispatcher
    probe = wrap(dense, make_spec(spec.mesh, spec.placements, spec.shape, dense.stride(), dense.dtype, as_order))
    call = dispatcher.unwrap_to_op_info(torch.ops.aten.view.default, (probe, list(shape)), {})
    dispatcher.sharding_propagator.propagate(call)
    return call.output_sharding.output_spec  # type: ignore[union-attr, return-value]


def stock_view(x: DTensor, shape: Sequence[int]) -> tuple[Placement, ...] | None:
    """The placements that DTensor's own view gives; None if it refuses, or its backward would."""
    try:
        there = _viewed(x._spec, shape)
        return there.placements if _viewed(there, x.shape).placements == x.placements else None
    except (RuntimeError, AssertionError, LookupError):
        return None


def rebuilder(x: DTensor) -> Callable[[torch.UntypedStorage], DTensor]:
    """What makes a detached `x` from its storage, which it does not keep alive."""
    local, spec = local_of(x), x._spec
    place, options = (local.storage_offset(), local.shape, local.stride()), (local.dtype, local.device)
    return lambda storage: wrap(torch.empty(0, dtype=options[0], device=options[1]).set_(storage, *place), spec)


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
    return any(map(operator.mod, spec.shape, parts))


def splits_in_place(x: DTensor) -> bool:
    """From 2.14 on, DTensor's `split` gathers a sharded dim that is shorter than its ranks, whatever dim it cuts."""
    spec = x._spec
    return all(spec.shape[each.dim] >= spec.num_shards for each in spec.placements if hasattr(each, "dim"))

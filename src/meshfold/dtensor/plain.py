"""With `replicate_plain`, an operand counts as replicated along the mesh dims on which it says nothing.

Those are all of them for a plain tensor, and the others for a DTensor on a part of the mesh.
"""

import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook, spellings, stack
from meshfold.dtensor import keys, pending
from meshfold.dtensor.boundary import (
    Entry,
    Exit,
    communicator,
    enter,
    is_here,
    layout_of,
    leave,
    memory_order,
    on_mesh,
    whole,
)
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.constants import constant
from meshfold.mesh.layout import Layout

ADVICE = "With meshfold.enable(replicate_plain=True), plain tensors count as replicated."

# These take only a dtype, a device or a shape from their second tensor, or are about a tensor rather than its values.
_LEFT_ALONE = frozenset(
    {"to", "type_as", "view_as", "expand_as", "reshape_as", "is_same_size", "is_set_to", "set_", "__set__"}
    | {"_has_compatible_shallow_copy_type", "result_type"}
)

is_checked = False
_joint_meshes: BoundedCache[DeviceMesh | None] = keys.plan_cache(256)


def _require_equal(function: hook.Function, x: Tensor, mesh: DeviceMesh) -> None:
    with dispatch.without_dispatch_modes():
        data = x.detach().resolve_conj().resolve_neg().flatten().cpu().clone().view(torch.uint8).numpy()
        digest = hashlib.blake2b(repr((x.shape, x.dtype)).encode() + data.tobytes(), digest_size=7).digest()
        everyone = Group(communicator(mesh), tuple(range(mesh.ndim)))
        digests = everyone.gather(constant([int.from_bytes(digest)], x.device)).flatten().tolist()
    if others := [n for n, each in enumerate(digests) if each != digests[0]]:
        raise ValueError(
            f"{stack.function_name(function)} got a plain tensor of shape {list(x.shape)}, which counts as replicated, "
            f"but on the mesh's ranks {others} it is not the same as on the first"
        )


def _widened(x: DTensor, mesh: DeviceMesh) -> DTensor:
    """`x`, whose mesh has only some of the dims of `mesh`, on all of that."""
    own = layout_of(x)
    by_name = dict(zip(x.device_mesh.mesh_dim_names or (), own.placements, strict=True))
    placements = tuple(by_name.get(name, Replicate()) for name in mesh.mesh_dim_names or ())
    layout = Layout(tuple(mesh.shape), placements, own.shape, own.dtype, own.strided_means_order)
    local = enter(x, Entry(own, Exit(x.device_mesh, own.settled(), own.settled(), memory_order(x))))
    return leave([local], [Exit(mesh, layout, layout, memory_order(x))])[0]


def _mesh_of(spread: list[DTensor]) -> DeviceMesh | None:
    """None if their meshes are not parts of one."""
    meshes = list({id(x.device_mesh): x.device_mesh for x in spread}.values())
    if all(each == meshes[0] for each in meshes[1:]):
        return meshes[0]
    if (key := tuple(meshes)) not in _joint_meshes:
        _joint_meshes.store(key, dtensor.joint_mesh(meshes))
    return _joint_meshes.get(key)


def _is_plain(x: Tensor) -> bool:
    return not isinstance(x, DTensor)


def call(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """Make the call again with all its tensors on one mesh. NotImplemented if they are already."""
    given = arguments.tensors_in(*args, *kwargs.values())
    if len(given) < 2 or getattr(function, "__name__", "") in _LEFT_ALONE:
        return NotImplemented
    with hook.unhooked():
        spread = [x for x in given if isinstance(x, DTensor)]
        if not spread or not all(map(is_here, spread)) or (mesh := _mesh_of(spread)) is None:
            return NotImplemented
        targets = arguments.tensors_in(*spellings.written(function, args, kwargs))
        if function.__name__.startswith("_foreach_") and not any(map(_is_plain, targets)):
            return NotImplemented  # its lists may mix, since each place in them stands for itself

        def brought(x: Tensor) -> Tensor:
            is_target = any(x is each for each in targets)
            if isinstance(x, DTensor):
                return x if is_target or x.device_mesh == mesh else _widened(x, mesh)
            is_number = not (x.ndim or x.requires_grad or is_target)
            if is_number or x.device.type not in (mesh.device_type, "meta"):
                return x
            if is_checked:
                _require_equal(function, x, mesh)
            return on_mesh(x, mesh)

        operands = [*map(brought, given)]
        if all(new is old for new, old in zip(operands, given, strict=True)):
            return NotImplemented
        written = [n for n, x in enumerate(given) if operands[n] is not x and any(x is each for each in targets)]
        is_recorded = bool(written) and pending.is_recorded(*given)
        for n in written if is_recorded else ():
            operands[n] = operands[n].clone()  # autograd must see the write on the plain tensor, so it is made aside
    args, kwargs = arguments.replaced(args, kwargs, operands)
    result = function(*args, **kwargs)
    with hook.unhooked():
        for n in written:
            if given[n].shape != operands[n].shape:  # as `out=` may
                given[n].resize_(operands[n].shape).copy_(whole(operands[n], mesh))
            elif is_recorded:
                given[n].copy_(whole(operands[n], mesh))
            else:
                torch.autograd.graph.increment_version(given[n])
    originals = {id(operands[n]): given[n] for n in written}
    return dispatch.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result) if written else result


def is_on() -> bool:
    return bool(hook.first_handlers)


def set_options(replicate: bool, check: bool) -> None:
    global is_checked
    is_checked = check
    hook.first_handlers[:] = [call] * replicate

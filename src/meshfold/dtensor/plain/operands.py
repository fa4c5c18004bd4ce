"""Bring a call's operands onto one mesh. Each counts as replicated along the mesh dims on which it says nothing.

Those are all of them for a plain tensor, and the others for a DTensor on a part of the mesh. The user's own plain
tensors need `replicate_plain` for that. Those that PyTorch makes inside a call always count as replicated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook, propagation, spellings
from meshfold.dtensor import keys, partials
from meshfold.dtensor.boundary import Entry, Exit, enter, is_here, layout_of, leave, memory_order, on_mesh, whole
from meshfold.dtensor.plain import buffers, equality, sparse
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.mesh.layout import Layout

ADVICE = "With meshfold.enable(replicate_plain=True), plain tensors count as replicated."

_joint_meshes: BoundedCache[DeviceMesh | None] = keys.plan_cache(256)


def _widened(x: DTensor, mesh: DeviceMesh) -> DTensor:
    """`x`, whose mesh has only some of the dims of `mesh`, on all of that."""
    own = layout_of(x)
    by_name = dict(zip(x.device_mesh.mesh_dim_names or (), own.placements, strict=True))
    placements = tuple(by_name.get(name, Replicate()) for name in mesh.mesh_dim_names or ())
    layout = Layout(tuple(mesh.shape), placements, own.shape, own.dtype, own.strided_means_order, own.lengths)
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


def _stays_plain(x: Tensor, mesh: DeviceMesh, is_target: bool) -> bool:
    """A number needs no mesh, and a tensor on another device gets PyTorch's own treatment."""
    return not (x.ndim or x.requires_grad or is_target) or x.device.type not in (mesh.device_type, "meta")


def on_one_mesh(func: hook.Function, args: Args, kwargs: Kwargs, given: Sequence[Tensor], run: hook.Handler) -> Any:
    """Make a call, whose tensors are `given`, through `run`."""
    if len(given) < 2 or getattr(func, "__name__", "") in equality.IGNORE_VALUES:
        return run(func, args, kwargs)
    if sparse.is_among(given):
        return sparse.call(func, args, kwargs)
    with hook.unhooked():
        spread = [x for x in given if isinstance(x, DTensor)]
        mesh = _mesh_of(spread) if spread and all(map(is_here, spread)) else None
        targets = arguments.tensors_in(*spellings.written(func, args, kwargs))

        def operand(x: Tensor, mesh: DeviceMesh) -> Tensor:
            is_target = any(x is each for each in targets)
            if isinstance(x, DTensor):
                return x if is_target or x.device_mesh == mesh else _widened(x, mesh)
            return x if _stays_plain(x, mesh, is_target) else on_mesh(x, mesh)

        operands = [x if mesh is None else operand(x, mesh) for x in given]
        written = [n for n, x in enumerate(given) if operands[n] is not x and any(x is each for each in targets)]
        for n in written:
            buffers.note_write(func, given[n], spread)
        is_recorded = bool(written) and partials.is_recorded(*given)
        for n in written if is_recorded else ():
            operands[n] = operands[n].clone()  # Autograd must see the write on the plain tensor, so it is made aside.
    result = run(func, *arguments.replaced(args, kwargs, operands))
    if mesh is None or not written:
        return result
    with hook.unhooked():
        for n in written:
            if given[n].shape != operands[n].shape:  # as `out=` may
                given[n].resize_(operands[n].shape).copy_(whole(operands[n], mesh))
            elif is_recorded:
                given[n].copy_(whole(operands[n], mesh))
            else:
                torch.autograd.graph.increment_version(given[n])
    originals = {id(operands[n]): given[n] for n in written}
    return dispatch.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)


def are_beside_shards(spread: Sequence[DTensor]) -> bool:
    """Whether a call's plain tensors meet sharded data at once, which is the commonest case."""
    if all(map(dtensor.is_replicated, spread)) or not all(map(dtensor.is_ordinary, spread)):
        return False
    return not (dispatch.is_capturing(spread[0].device_mesh.device_type) or dispatch.is_transforming())


def wrapped(plain: Sequence[Tensor], mesh: DeviceMesh) -> dict[int, Tensor]:
    """The DTensor for each plain tensor that a call only reads, by its id."""
    return {id(x): on_mesh(x, mesh) for x in plain if not _stays_plain(x, mesh, False)}


class MixedOperands(Exception):
    """DTensor was about to refuse a plain tensor."""


class RefusingMixed(dispatch.EagerMode):
    """Raises `MixedOperands` before an op in which plain tensors meet DTensors without the hook."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with hook.unhooked():
            if DTensor in types and not propagation.takes_plain():
                given = arguments.tensors_in(*args, *(kwargs or {}).values())
                if any(not isinstance(x, DTensor) and x.numel() != 1 for x in given):
                    raise MixedOperands
            return func(*args, **kwargs or {})


def mixes_lists(func: hook.Function, args: Args) -> bool:
    """Whether a `_foreach` op has plain tensors at some places in its lists, and DTensors at others."""
    if not (spellings.works_on_lists(func) and func.__name__.startswith("_foreach_") and len(args[0]) > 1):
        return False
    with hook.unhooked():
        return any(not isinstance(x, DTensor) and x.ndim for x in arguments.tensors_in(*args))


def as_numbers(func: hook.Function, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
    """DTensors without dims count as numbers beside plain tensors, as plain ones without dims do beside DTensors."""
    args, kwargs = arguments.replaced(args, kwargs, [x.full_tensor() if isinstance(x, DTensor) else x for x in given])
    return func(*args, **kwargs)

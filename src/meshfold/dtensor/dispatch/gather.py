"""Bring the operands together, and run PyTorch's op on every rank."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, spellings
from meshfold.dtensor import partials
from meshfold.dtensor.boundary import (
    Exit,
    as_meta,
    communicator,
    in_order,
    layout_of,
    layout_on,
    memory_order,
    replicated,
)
from meshfold.dtensor.dispatch import noise
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.dry_run import MINIATURES, rehearse
from meshfold.mesh.comm.reshard import move
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports


def name_of(op: dispatch.Overload) -> str:
    return spellings.public_name(dispatch.op_name(op))


def refuse_bad_arguments(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> None:
    """Raise before anything is sent. Meta kernels refuse some good calls, and so do miniatures, but not the same."""
    given = arguments.tensors_in(*args, *kwargs.values())
    try:
        with dispatch.without_dispatch_modes():
            meta_args, meta_kwargs = arguments.replaced(args, kwargs, map(as_meta, given))
            op(*meta_args, **meta_kwargs)
    except Exception as error:
        if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
            rehearse(MINIATURES, (), op, args, kwargs, given, ())


def report(op: dispatch.Overload, x: DTensor, target: Layout) -> None:
    """Dims of size 1 do not count: one rank has all of such a tensor anyway."""
    source = layout_of(x)
    short = {cut.mesh_dim for size, cuts in zip(source.shape, source.cuts, strict=True) if size == 1 for cut in cuts}
    found = [each for each in reports.undone(source, target) if each.sent and each.mesh_dim not in short]
    if found:
        reports.report(reports.describe(name_of(op), found, [source], x.device_mesh.mesh_dim_names))


def moved(x: DTensor, target: Layout) -> Tensor:
    """This rank's part under `target`, with its dims in the same order in memory."""
    if (source := layout_of(x)).placements == target.placements:
        return dtensor.local_of(x)
    return in_order(move(dtensor.local_of(x), source, target, communicator(x.device_mesh)), memory_order(x))


def run(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    given = arguments.tensors_in(*args, *kwargs.values())
    spread = {id(x): x for x in given if isinstance(x, DTensor)}
    mesh = next(iter(spread.values())).device_mesh
    for x in spread.values():
        report(op, x, layout_of(x).replicated())
    wholes = {key: moved(x, layout_of(x).replicated()) for key, x in spread.items()}
    whole_args, whole_kwargs = arguments.replaced(args, kwargs, [wholes.get(id(x), x) for x in given])
    # Nothing is recorded here, but a kernel may ask the mode whether to keep a workspace for its backward.
    with torch.set_grad_enabled(any(x.requires_grad for x in given)):
        work = partial(op, *whole_args, **whole_kwargs)
        result = noise.of_first_rank(work, mesh, op, args, kwargs) if noise.draws(op, args, kwargs) else work()
    for target in arguments.tensors_in(
        *spellings.written(op, args, kwargs), *args[: torch.Tag.inplace_view in op.tags]
    ):
        if isinstance(target, DTensor):
            partials.replace(target, replicated(wholes[id(target)], target.device_mesh))
    originals = {id(wholes.get(id(x), x)): x for x in given}

    def returned(x: Tensor) -> Tensor:
        if dispatch.mutates(op) and id(x) in originals:
            return originals[id(x)]
        if x.layout != torch.strided:
            return x
        # A caller with local pieces expects a piece where the split dim survives.
        alike = [each for each in spread.values() if each.shape == x.shape and layout_of(each).sharding_mesh_dims]
        if not (alike and isinstance(mesh, GroupMesh)):
            return replicated(x, mesh)
        source = layout_on(mesh, x.shape, x.dtype)
        return Exit(mesh, source, source.placed(alike[0].placements), memory_order(x)).wrap(x)

    return dispatch.tree_map_only(Tensor, returned, result)


def on_one_mesh(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """Operands that are whole on another mesh are as good as plain ones."""
    given = arguments.tensors_in(*args, *kwargs.values())
    spread = [
        x for x in (*arguments.tensors_in(*spellings.written(op, args, kwargs)), *given) if isinstance(x, DTensor)
    ]
    mesh = next((x for x in spread if dispatch.mutates(op) or layout_of(x).sharding_mesh_dims), spread[0]).device_mesh

    def on_mesh(x: Tensor) -> Tensor:
        if not isinstance(x, DTensor) or x.device_mesh == mesh:
            return x
        if layout_of(x).sharding_mesh_dims:
            raise ValueError(f"{name_of(op)} needs all tensors on one mesh, got {mesh} and {x.device_mesh}")
        return replicated(moved(x, layout_of(x).replicated()), mesh)

    args, kwargs = arguments.replaced(args, kwargs, map(on_mesh, given))
    return op(*args, **kwargs)

"""Tell whether DTensor's own way to run a call is right."""

import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from meshfold import _options
from meshfold._torch import compat, dispatch, dtensor, hook
from meshfold._torch.proposal import Proposal
from meshfold.dtensor.boundary import communicator, layout_in, layout_of, on_mesh, relayout
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports

PORTABLE = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


def wanted(call: Proposal) -> list[Layout]:
    return [layout_in(spec, x.shape, x.dtype) for spec, x in zip(call.inputs, call.tensors, strict=True)]


def moved(call: Proposal) -> list[Tensor]:
    pairs = zip(call.tensors, call.inputs, strict=True)
    return [x for x, spec in pairs if layout_of(x, spec.mesh).placements != tuple(spec.placements)]


def gathers(call: Proposal) -> bool:
    """Whether some mesh dim that shards an operand is left with nothing to shard."""
    before = {m for x in call.tensors for m in layout_of(x).sharding_mesh_dims}
    return bool(before - {m for layout in wanted(call) for m in layout.sharding_mesh_dims})


def _gives(call: Proposal, inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[int]]) -> bool:
    """Whether the op takes shards of these shapes, and gives those. Meta kernels let too many empty ones pass."""
    given = call.tensors
    has_empty = any(0 in shape and x.numel() for shape, x in zip(inputs, given, strict=True))
    shards = [
        torch.zeros(shape, dtype=x.dtype, device=("cpu" if x.is_meta else x.device) if has_empty else "meta")
        for shape, x in zip(inputs, given, strict=True)
    ]
    args, kwargs = arguments.replaced(call.args, call.kwargs, shards)
    if not has_empty and "device" in kwargs:
        kwargs["device"] = "meta"
    try:
        with warnings.catch_warnings(action="ignore"):
            results = arguments.tensors_in(call.op(*args, **kwargs))
    except Exception as error:
        return isinstance(error, NotImplementedError) and not has_empty
    return len(results) != len(outputs) or all(x.shape == shape for x, shape in zip(results, outputs, strict=True))


def _would_divide_integers(x: Tensor, wanted: Layout) -> bool:
    """DTensor makes a pending sum of a value by dividing it among the ranks."""
    is_exact = not (x.is_floating_point() or x.is_complex())
    old = x.placements if isinstance(x, DTensor) else [None] * len(wanted.placements)
    return is_exact and any(new == Partial() != own for own, new in zip(old, wanted.placements, strict=False))


def is_sound(call: Proposal) -> bool:
    """Whether DTensor has a way, and it gives every rank the shards that it promises."""
    if not call.exists or len(call.inputs) != len(call.tensors):
        return False
    if len({x.device_mesh for x in call.tensors if isinstance(x, DTensor)}) > 1 and moved(call):
        return False
    placed = [(each, spec.ndim) for spec in call.outputs if spec.tensor_meta for each in spec.placements]
    if any(hasattr(each, "mask_buffer") or not -1 <= getattr(each, "dim", -1) < ndim for each, ndim in placed):
        return False
    inputs = wanted(call)
    if any(map(_would_divide_integers, call.tensors, inputs)):
        return False
    outputs = [layout_in(spec, spec.shape, spec.tensor_meta.dtype) for spec in call.outputs if spec.tensor_meta]
    if call.rewrites_arguments or not any(layout.sharding_mesh_dims for layout in inputs):
        return not any(layout.has_given_lengths for layout in outputs)
    is_even = not any(layout.is_uneven for layout in (*inputs, *outputs))
    kinds_of_rank = {
        tuple(layout.local_shape(coordinate) for layout in (*inputs, *outputs))
        for coordinate in itertools.product(*(range(1 if is_even else ranks) for ranks in inputs[0].mesh_shape))
    }
    with dispatch.without_dispatch_modes():
        return all(_gives(call, shapes[: len(inputs)], shapes[len(inputs) :]) for shapes in kinds_of_rank)


def _is_misread(layout: Layout) -> bool:
    """DTensor may take any strided shard for an order of mesh dims, and then fails on one that is none."""
    # A mesh dim of one rank cuts nothing, but counts here.
    pairs = zip(map(dtensor.sharding, layout.placements), layout.mesh_shape, strict=True)
    shards = [(*found, ranks) for found, ranks in pairs if found]
    return layout.strided_means_order and any(
        math.prod(ranks for other, _, ranks in shards[n + 1 :] if other == dim) % split_factor
        for n, (dim, split_factor, _) in enumerate(shards)
    )


@lru_cache(maxsize=1024)
def is_hard_to_move(source: Layout, placements: tuple[Placement, ...]) -> bool:
    """DTensor's own moves misplace the padding of uneven shards that are nested or strided, and lack some dtypes."""
    target = source.placed(placements)
    if not all(type(each) is Partial or not each.is_partial() for each in source.placements):
        return False
    if any(new.is_partial() and new != old for old, new in zip(source.placements, target.placements, strict=True)):
        return False
    return source.placements != target.placements and (
        source.dtype not in PORTABLE
        or _is_misread(source)
        or (not compat.KEEPS_STRIDED_GRADIENTS and any(cut.split_factor > 1 for cuts in source.cuts for cut in cuts))
        or source.has_given_lengths
        or target.has_given_lengths
        or any(
            layout.is_uneven and any(len(cuts) > 1 or (cuts and cuts[0].split_factor > 1) for cuts in layout.cuts)
            for layout in (source, target)
        )
    )


def leaves_small_partial(call: Proposal) -> bool:
    pending = [spec for spec in call.outputs for each in spec.placements if each.is_partial()] if call.exists else ()
    if not pending or dispatch.is_view(call.op) or dispatch.mutates(call.op):
        return False
    return any(layout_in(x, x.shape, x.tensor_meta.dtype).is_small_partial for x in pending if x.tensor_meta)


def announce_move(mesh: DeviceMesh, old: Sequence[Placement], new: Sequence[Placement], local: Tensor) -> None:
    """Check that the ranks agree, before DTensor's own collectives."""
    for mesh_dim, (before, after) in enumerate(zip(old, new, strict=True)):
        if before != after and not before.is_replicate():
            communicator(mesh).announce(local, mesh_dim)


def before_moving(op: str, source: dtensor.Spec, target: dtensor.Spec, local: Tensor) -> None:
    """For each operand that one of DTensor's own ops redistributes."""
    if hook.is_installed() and source.tensor_meta:
        if _options.current.strict:
            layout = layout_in(source, source.shape, source.tensor_meta.dtype)
            reports.check_implicit(op, layout, layout.placed(target.placements), source.mesh.mesh_dim_names)
        announce_move(source.mesh, source.placements, target.placements, local)


def _after_moving(layouts: list[Layout | None], op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    given = arguments.tensors_in(*args, *kwargs.values())
    mesh = next(x.device_mesh for x in given if isinstance(x, DTensor))

    def move(x: Tensor, layout: Layout | None) -> Tensor:
        if layout is None:
            return x
        reports.check_implicit(dispatch.op_name(op), layout_of(x, mesh), layout, mesh.mesh_dim_names)
        return relayout(on_mesh(x, mesh), layout)

    args, kwargs = arguments.replaced(args, kwargs, map(move, given, layouts))
    return op(*args, **kwargs)


def way(call: Proposal) -> Callable[[dispatch.Overload, Args, Kwargs], Any] | None:
    """DTensor's own way, with the moves that it gets wrong made here first. None if there are no such moves."""

    def is_hard(x: Tensor, to: Layout, spec: dtensor.Spec) -> bool:
        if not isinstance(x, DTensor):
            return to.has_given_lengths
        as_read = replace(to, strided_means_order=bool(spec.use_strided_shard_as_shard_order))
        return is_hard_to_move(layout_of(x), to.placements) or (x.placements != to.placements and _is_misread(as_read))

    moves = zip(call.tensors, wanted(call), call.inputs, strict=True)
    hard = [to if is_hard(x, to, spec) else None for x, to, spec in moves]
    return partial(_after_moving, hard) if any(hard) else None

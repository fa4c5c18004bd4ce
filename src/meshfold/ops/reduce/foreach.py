"""Reductions of each tensor in a list, which share one collective. `clip_grad_norm_` is built on these."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshfold._torch import dtensor, hook, spellings
from meshfold.dtensor.boundary import Exit, communicator, is_here, layout_of, layout_on
from meshfold.dtensor.partials import settled
from meshfold.engine.op import Operand
from meshfold.engine.registry import Recipe, op
from meshfold.folds import compute_dtype, uses_library
from meshfold.mesh.comm.merge import Folded, merge_across
from meshfold.ops.reduce.base import Reduction
from meshfold.ops.reduce.extremes import ExtremeOp
from meshfold.ops.reduce.vector_norms import VectorNorm, state_from_norm


def _norm_of(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)  # type: ignore[no-any-return]


class _Kind(NamedTuple):
    """Tensors that have this in common are reduced together, and their numbers travel as one vector."""

    mesh: DeviceMesh
    mesh_dims: tuple[int, ...]  # that shard them
    dtype: torch.dtype
    device: torch.device


def _lifted(op: Reduction, shards: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """One number for each shard. `op` reduces a vector."""
    fold = op.fold(dtype)
    if isinstance(op, VectorNorm) and 0 < op.order < math.inf and uses_library(*shards):
        norms = torch.ops.aten._foreach_norm(shards, op.order, compute_dtype(dtype))
        return state_from_norm(torch.stack(norms), fold, op.order)
    return torch.cat([op.lift(x.reshape(-1), dtype)[0] for x in shards])


def _merged(numbers: dict[_Kind, Folded]) -> dict[_Kind, Folded]:
    """In one collective for each mesh dim."""
    for mesh, mesh_dim in dict.fromkeys((kind.mesh, m) for kind in numbers for m in kind.mesh_dims):
        due = [kind for kind in numbers if kind.mesh == mesh and mesh_dim in kind.mesh_dims]
        merged = merge_across([numbers[kind] for kind in due], communicator(mesh), mesh_dim)
        numbers = numbers | dict(zip(due, merged, strict=True))
    return numbers


def _reduce_each(
    name: str,
    single: Callable[..., Tensor],
    make_op: Callable[..., Reduction],
    input: Any,
    *options: Any,
    **kwargs: Any,
) -> Any:
    """`single` and `make_op` are what it does to one tensor, as a call and as an op."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in input):
        return tuple(single(x, *options, **kwargs) for x in input)
    with hook.unhooked():
        members: dict[_Kind, dict[int, Tensor]] = defaultdict(dict)
        for n, x in enumerate(input):
            if is_here(x):
                mesh_dims = tuple(sorted(layout_of(x).sharding_mesh_dims))
                members[_Kind(x.device_mesh, mesh_dims, x.dtype, x.device)][n] = dtensor.local_of(settled(x))
        numbers: dict[_Kind, Folded] = {}
        dtypes = {}
        for kind, shards in members.items():
            sizes = {min(input[n].numel(), 1) for n in shards}
            miniatures = [torch.empty(size, dtype=kind.dtype, device=kind.device) for size in sizes]
            rehearsed = getattr(torch, name)(miniatures, *options, **kwargs)
            dtypes[kind] = dtype = rehearsed[0].dtype
            op = make_op(Operand(0, (1,), kind.dtype, False), *options[:1], **kwargs)
            numbers[kind] = op.fold(dtype), (_lifted(op, [*shards.values()], dtype),)
        results: dict[int, Tensor] = {}
        for kind, (_, state) in _merged(numbers).items():
            layout = layout_on(kind.mesh, (), dtypes[kind])
            values = op.finish(state).to(layout.dtype).unbind()
            results.update(zip(members[kind], map(Exit(kind.mesh, layout, layout).wrap, values), strict=True))
        return type(rehearsed)(
            results[n] if n in results else single(x, *options, **kwargs) for n, x in enumerate(input)
        )


for _name, _single, _op in (
    ("_foreach_norm", _norm_of, partial(VectorNorm, True)),
    ("_foreach_powsum", spellings.method("linalg__powsum"), partial(VectorNorm, False)),
    ("_foreach_max", torch.max, partial(ExtremeOp, True, True)),
):
    _recipe = Recipe(partial(_reduce_each, _name, _single, _op))
    op(_name, sends="one collective for the whole list", sample="torch.OP([x, row])")(_recipe)

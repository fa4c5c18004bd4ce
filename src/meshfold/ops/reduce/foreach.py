"""Reductions of each tensor in a list, which share one collective. `clip_grad_norm_` is built on these."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook, spellings
from meshfold.dtensor.boundary import Exit, communicator, is_here, layout_of
from meshfold.dtensor.pending import settled
from meshfold.engine.op import Operand
from meshfold.engine.registry import Recipe, op
from meshfold.folds import Fold, may_defer_sum
from meshfold.mesh.comm.merge import merge_across
from meshfold.mesh.layout import Layout
from meshfold.ops.reduce.base import Reduction
from meshfold.ops.reduce.extremes import ExtremeOp
from meshfold.ops.reduce.vector_norms import VectorNorm


def _norm_of(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)  # type: ignore[no-any-return]


def _merge_numbers(numbers: list[Tensor], folds: Sequence[Fold], tensors: Sequence[DTensor]) -> None:
    """Merge each one-number state where its tensor is sharded. Those of one fold travel as one vector."""
    due: dict[tuple[DeviceMesh, int], dict[Fold, list[int]]] = defaultdict(lambda: defaultdict(list))
    for n, (x, fold) in enumerate(zip(tensors, folds, strict=True)):
        for mesh_dim in sorted(layout_of(x).sharding_mesh_dims):
            due[x.device_mesh, mesh_dim][fold].append(n)
    for (mesh, mesh_dim), members in due.items():
        stacked = [(fold, (torch.stack([numbers[n] for n in group]),)) for fold, group in members.items()]
        for fold, (merged,) in merge_across(stacked, communicator(mesh), mesh_dim):
            for n, number in zip(members[fold], merged, strict=True):
                numbers[n] = number


def _scalar(value: Tensor, mesh: DeviceMesh) -> DTensor:
    layout = Layout.whole((), value.dtype, mesh.shape)
    return Exit(mesh, layout, layout).wrap(value.clone())


def _reduce_each(
    name: str,
    single: Callable[..., Tensor],
    make_op: Callable[..., Reduction],
    input: Any,
    *options: Any,
    **kwargs: Any,
) -> Any:
    """`single` and `make_op` are what it does to one tensor, as a call and as an op."""
    stays_pending = name == "_foreach_powsum" and all(may_defer_sum(x.dtype) for x in input)
    if stays_pending or (torch.is_grad_enabled() and any(x.requires_grad for x in input)):
        return tuple(single(x, *options, **kwargs) for x in input)
    tensors = [x for x in input if is_here(x)]
    with hook.unhooked():
        miniatures = [torch.zeros(min(x.numel(), 1), dtype=x.dtype, device=x.device) for x in tensors]
        rehearsed = getattr(torch, name)(miniatures, *options, **kwargs)
        ops = [make_op(Operand(0, tuple(x.shape), x.dtype, False), *options[:1], **kwargs) for x in tensors]
        work = list(zip(ops, map(settled, tensors), (each.dtype for each in rehearsed), strict=True))
        numbers = [op.lift(dtensor.local_of(x), dtype)[0].reshape(()) for op, x, dtype in work]
        _merge_numbers(numbers, [op.fold(dtype) for op, _, dtype in work], tensors)
        results = (
            _scalar(op.finish((n,)).to(dtype), x.device_mesh) for (op, x, dtype), n in zip(work, numbers, strict=True)
        )
        return type(rehearsed)([next(results) if is_here(x) else single(x, *options, **kwargs) for x in input])


for _name, _single, _op in (
    ("_foreach_norm", _norm_of, partial(VectorNorm, True)),
    ("_foreach_powsum", spellings.method("linalg__powsum"), partial(VectorNorm, False)),
    ("_foreach_max", torch.max, partial(ExtremeOp, True, True)),
):
    _recipe = Recipe(partial(_reduce_each, _name, _single, _op))
    op(_name, sends="one collective for the whole list", sample="torch.OP([x, row])")(_recipe)

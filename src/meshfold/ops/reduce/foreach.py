"""Reductions of each tensor in a list, which share one collective. `clip_grad_norm_` is built on these."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshfold._cache import cached_property
from meshfold._torch import hook, spellings
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import is_here
from meshfold.engine.op import Choice, Op, Operand, Runs, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import compute_dtype, uses_library
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.merge import Folded, merge_across
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Plan
from meshfold.mesh.plan.rule import BoundRule, Rule
from meshfold.ops.reduce.base import Reduction
from meshfold.ops.reduce.extremes import ExtremeOp
from meshfold.ops.reduce.vector_norms import VectorNorm, state_from_norm

_NAME = "reduction of each"


def _norm_of(x: Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)  # type: ignore[no-any-return]


def _sum_of_powers(x: Tensor, ord: float, dtype: torch.dtype | None) -> Tensor:
    return cast(Tensor, spellings.method("linalg__powsum")(x, ord, dtype=dtype))


# What each does to one tensor, as a call and as an op.
_SINGLES: dict[str, tuple[Callable[..., Tensor], Callable[..., Reduction]]] = {
    "_foreach_norm": (_norm_of, partial(VectorNorm, True)),
    "_foreach_powsum": (_sum_of_powers, partial(VectorNorm, False)),
    "_foreach_max": (torch.max, partial(ExtremeOp, True, True)),
}


class _Kind(NamedTuple):
    """Tensors that have this in common are reduced together, and their numbers travel as one vector."""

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


class _Unmoved(Plan):
    """The operands have no dim in common, so each stays sharded as it is."""

    @cached_property
    def inputs(self) -> tuple[Layout, ...]:
        return tuple(source.settled() for source in self.sources)


def _on_one_rank(tensors: list[Tensor], name: str, options: Sequence[Any]) -> Tensors:
    return cast(Tensors, getattr(torch, name)(tensors, *options))


@op(_NAME)
class ReductionOfEach(Op):
    """It takes one collective for each mesh dim. The tensors are on one mesh, and need no gradient."""

    runs = Runs.ALWAYS

    def __init__(self, tensors: Sequence[Operand], name: str, options: Sequence[Any]) -> None:
        self.operands, make_single = tuple(tensors), _SINGLES[name][1]
        dtypes = {x.dtype for x in tensors}
        self._singles = {dtype: make_single(Operand(0, (1,), dtype, False), *options[:1]) for dtype in dtypes}

    def rule(self, dtype: torch.dtype) -> Rule:
        terms = [[f"t{x.position}d{dim}" for dim in range(x.ndim)] for x in self.operands]
        return Rule(terms, [[]] * len(terms))

    def plan(
        self, rule: BoundRule, sources: Sequence[Layout], comm: Communicator, dtypes: Sequence[torch.dtype]
    ) -> Choice:
        plan = _Unmoved(rule, tuple(sources), (None,) * len(comm.shape), comm.prices)
        return Choice(plan, [plan.output(n, dtype) for n, dtype in enumerate(dtypes)], ())

    def prepare(self, context: RankContext) -> None:
        self._mesh_dims = [tuple(sorted(layout.sharding_mesh_dims)) for layout in context.plan.inputs]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        members: dict[_Kind, list[int]] = defaultdict(list)
        for n, x in enumerate(inputs):
            members[_Kind(self._mesh_dims[n], x.dtype, x.device)].append(n)
        numbers: dict[_Kind, Folded] = {}
        for kind, places in members.items():
            single, dtype = self._singles[kind.dtype], context.dtypes[places[0]]
            numbers[kind] = single.fold(dtype), (_lifted(single, [inputs[n] for n in places], dtype),)
        for mesh_dim in sorted({m for kind in numbers for m in kind.mesh_dims}):
            due = [kind for kind in numbers if mesh_dim in kind.mesh_dims]
            numbers.update(zip(due, merge_across([numbers[kind] for kind in due], context.comm, mesh_dim), strict=True))
        results: dict[int, Tensor] = {}
        for kind, places in members.items():
            values = self._singles[kind.dtype].finish(numbers[kind][1]).to(context.dtypes[places[0]])
            results.update(zip(places, values.unbind(), strict=True))
        return [results[n] for n in range(len(inputs))]


def _reduce_each(name: str, input: Sequence[Any], *options: Any) -> Tensors:
    single, on_each_mesh = _SINGLES[name][0], defaultdict[DeviceMesh, dict[int, Tensor]](dict)
    with hook.unhooked():
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in input)
        for n, x in enumerate(input):
            if is_here(x) and not is_recorded:
                on_each_mesh[x.device_mesh][n] = x
    results: dict[int, Tensor] = {}
    for tensors in on_each_mesh.values():
        found = calls.by_name(_NAME, _on_one_rank, [*tensors.values()], name, options)
        results.update(zip(tensors, found, strict=True))
    return tuple(results[n] if n in results else single(x, *options) for n, x in enumerate(input))


def _with_order(name: str, input: Sequence[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> Tensors:
    return _reduce_each(name, input, ord, dtype)


for _name in _SINGLES:
    _recipe = Recipe(partial(_reduce_each if _name == "_foreach_max" else _with_order, _name))
    op(_name, sends="one collective for the whole list", sample="torch.OP([x, row])")(_recipe)

"""Attention as the engine runs it: its rule, its plan, and a rank's forward."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold import _scope
from meshfold._torch.attention import Block
from meshfold.engine.op import Choice, Op, Operand, Runs, Saves, Tensors
from meshfold.mesh.algorithms.ring import Ring
from meshfold.mesh.algorithms.schedule import schedule
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Plan, Split
from meshfold.mesh.plan.rule import BoundRule, Rule
from meshfold.ops.sdpa import planning
from meshfold.ops.sdpa.across import AttentionAcross, Share
from meshfold.ops.sdpa.dropout import Dropout
from meshfold.ops.sdpa.heads import SharedHeads, Trade, stages
from meshfold.ops.sdpa.masks.base import Mask
from meshfold.ops.sdpa.masks.table import Table
from meshfold.ops.sdpa.planning import KEYS, RING, SHARED_HEADS, Load, Planner, result_layout
from meshfold.ops.sdpa.tiles import Kernels, Tiling


class Call(NamedTuple):
    """What differs between calls that share a plan, apart from their tensors."""

    table: Table
    mask: Mask | None = None  # unless it is stored, or the score function applies it
    score: Callable[..., Tensor] | None = None
    seed: int | None = None  # of dropout, which then draws the same on any device
    needs_fused_kernel: bool = False  # PyTorch's plain form, which it may choose for some shard, would refuse it.


# Plans are cached by their arguments, and must not keep masks alive. So a call that has one passes it beside those.
running_call = ContextVar[Call]("running_call")


@dataclass(frozen=True)
class Form:
    """What a plan depends on, apart from its operands."""

    load: Load
    scale: float
    dropout: float = 0.0
    is_traceable: bool = True
    statistics: bool = False  # whether the log-sum-exp and its peak are results too


class Operands(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    sinks: Operand | None = None
    mask: Operand | None = None
    biases: Sequence[Operand] = ()
    tables: Sequence[Operand] = ()


def _group(context: RankContext, is_member: Callable[[Split], bool]) -> Group:
    roles = context.plan.roles
    return Group(context.comm, tuple(m for m, role in enumerate(roles) if isinstance(role, Split) and is_member(role)))


def _held(context: RankContext, dims: range) -> Sequence[int]:
    """The places of this rank's part of these dims of the result, as if they were one dim."""
    places, shape = [0], context.output_layout().shape
    for dim in dims:
        held = [index for run in context.held_of_output(dim).runs for index in run]
        places = [place * shape[dim] + index for place in places for index in held]
    run = range(places[0], places[-1] + 1) if places else range(0)
    return run if len(run) == len(places) else tuple(places)


def _joined(spans: Sequence[range]) -> range:
    return range(spans[0].start, spans[0].start + sum(map(len, spans)))


class AttentionOp(Op):
    """With a `call`, it is `scaled_dot_product_attention`, which PyTorch may run on the shards."""

    keeps_memory_order = True

    def __init__(self, given: Operands, form: Form, call: Call | None = None) -> None:
        self.given, self.form, self._call = given, form, call
        listed = (*given[:5], *given.biases, *given.tables)
        self.operands = tuple(x for x in listed if isinstance(x, Operand))
        self._is_given = [x is not None for x in listed]
        self.saves, self.traceable = Saves(range(len(self.operands)), (0,)), form.is_traceable and not form.dropout
        # With dropout, PyTorch's own op would follow each rank's own seed.
        self.runs = Runs.WHEN_SPLIT if call and not form.dropout else Runs.ALWAYS

    def rule(self, dtype: torch.dtype) -> Rule:
        given, ndim = self.given, max(x.ndim for x in self.operands[:3])
        leading = [*(f"batch{n}" for n in range(ndim - 3)), "head"][: ndim - 2]
        heads = given.query.shape[-3] if given.query.ndim > 2 else 1
        terms = [[*leading, "query", "feature"][-given.query.ndim :]]
        for x, own, last in zip((given.key, given.value), SHARED_HEADS, ("feature", "value"), strict=True):
            is_shared = x.ndim > 2 and 1 < x.shape[-3] < heads
            terms.append([*leading[:-1], own if is_shared else "head", "key", last][-x.ndim :])
        if given.sinks:
            terms.append([*leading, "query", "sink"][ndim - given.sinks.ndim :])
        for x in filter(None, (given.mask, *given.biases)):
            # A rank that has all rows can work on any queries.
            is_whole = x.shape[-1:] == (1,) or not (x.sharded or x.needs_gradient)
            last = "masked_key" if x.shape[-1:] != (1,) else "1"
            terms.append([*leading, "any_query" if is_whole else "query", last][ndim - x.ndim :])
        terms += [[f"table{n}_{dim}" for dim in range(x.ndim)] for n, x in enumerate(given.tables)]
        statistics = [[*leading, "query", "1"]] * 2 if self.form.statistics else []
        return Rule(terms, [[*leading, "query", "value"], *statistics], folded=frozenset({"key"}))

    def plan(
        self, rule: BoundRule, sources: Sequence[Layout], comm: Communicator, dtypes: Sequence[torch.dtype]
    ) -> Choice:
        # A fused kernel's dropout depends on the plan, and a reentrant checkpoint runs first without gradients.
        gradients = [n < 3 if self.form.dropout else x.needs_gradient for n, x in enumerate(self.operands)]
        low_memory = bool((scope := _scope.running.get()) and scope.low_memory)
        planner = Planner(rule, tuple(sources), comm, dtypes[0], self.form.load, gradients, low_memory)
        plan, self._width, self._stages = planner.cheapest()
        may_help = planner.queries_may_travel
        self._fewest_keys = planning.BYTES_A_FLOP_TO_HELP * plan.prices.flops_a_byte if may_help else math.inf
        if self.runs is Runs.WHEN_SPLIT and self._suits_pytorch(plan, dtypes[0]):
            self.runs = Runs.ON_EMPTY_SHARD
        self.guards = self._saved_by_pytorch(dtypes[0])
        first_table = len(sources) - len(self.given.tables)
        reported = (
            each
            for each in plan.gathers()
            if sources[each.operand].placements[each.mesh_dim].is_partial() or each.operand >= first_table
        )
        return Choice(plan, [result_layout(plan, dtype, n) for n, dtype in enumerate(dtypes)], tuple(reported))

    def _saved_by_pytorch(self, dtype: torch.dtype) -> Saves:
        """It saves copies of what it casts. Its plain form saves only the values as they are."""
        query, _, value, _, mask, _, _ = self.given
        needs_plain_form = self.form.dropout or query.shape[-1] != value.shape[-1] or (mask and mask.needs_gradient)
        is_fused = query.ndim == 4 and (query.on_accelerator or not needs_plain_form)
        uncast = [n for n, x in enumerate(self.operands) if x.dtype == dtype and (is_fused or n == 2)]
        return Saves(uncast, (0,) if is_fused else ())

    def _suits_pytorch(self, plan: Plan, dtype: torch.dtype) -> bool:
        """Whether its own call on the shards is right, and takes a fused kernel. That may be one which we lack."""
        (query, key, value, _, mask, _, _), roles = self.given, [x for x in plan.roles if isinstance(x, Split)]
        if self._call and self._call.needs_fused_kernel:
            return False
        if any(role.label in ("query", "key") for role in roles) or key.shape[:2] != value.shape[:2]:
            return False
        if any(x.ndim != 4 or x.shape[0] != query.shape[0] for x in (query, key, value)):
            return False
        if mask and (mask.needs_gradient or mask.shape[-2:-1] != (1,) or mask.ndim == 3):
            return False
        if key.shape[1] != query.shape[1]:
            by_heads = {m: x for m, x in enumerate(plan.roles) if isinstance(x, Split) and x.label == "head"}
            divides = key.shape[1] % math.prod(plan.mesh_shape[m] for m in by_heads) == 0
            in_groups = divides and all(role.also and role.split_factor == 1 for role in by_heads.values())
            is_fused = not query.on_accelerator or (dtype.itemsize == 2 and not mask)
            if not (in_groups and is_fused) or 1 in (key.shape[1], query.shape[1]):
                return False
        return dtype != torch.float64 if query.on_accelerator else query.shape[3] == value.shape[3]

    def prepare(self, context: RankContext) -> None:
        shared = [n for n, label in enumerate(SHARED_HEADS, 1) if label in context.plan.rule.inputs[n]]
        by_heads = _group(context, lambda role: role.label == "head" and bool(role.also))
        self._shared_heads = {n: SharedHeads(context, n, by_heads) for n in shared}
        ndim, ring = len(context.output_layout().shape), _group(context, RING.__eq__).coordinates()
        self._batch, self._heads = _held(context, range(ndim - 3)), _held(context, range(ndim)[-3:-2])
        self._queries, self._keys = (tuple(self._span(context, n, -2, each) for each in ring) for n in (0, 1))
        first = 3 + bool(self.given.sinks)
        aligned = range(first, first + bool(self.given.mask) + len(self.given.biases))
        here = [[self._span(context, n, dim, context.coordinate).start for dim in (-2, -1)] for n in aligned]
        self._corners = [(0, 0)] * (not self.given.mask) + [(query, key) for query, key in here]

    def _span(self, context: RankContext, operand: int, dim: int, coordinate: Coordinate) -> range:
        layout = context.plan.inputs[operand]
        return layout.held(len(layout.shape) + dim, coordinate).run if len(layout.shape) >= -dim else range(1)

    def _ring(self, group: Group, table: Table, width: int) -> Ring:
        if (key := ("schedule", self._queries, self._keys, width, self._fewest_keys)) not in table.derived:
            teams = ([_joined(x[n : n + width]) for n in range(0, len(x), width)] for x in (self._queries, self._keys))
            table.derived[key] = schedule(next(teams), next(teams), table.seen, self._fewest_keys)
        return Ring(group, table.derived[key], width)

    def _trade(self, group: Group, table: Table, query: Tensor, key: Tensor) -> Trade | None:
        if self._width == self._stages == 1 or not query.shape[1]:
            return None
        team = slice(first := group.rank - group.rank % self._width, first + self._width)
        in_stages = stages(query.shape[1], key.shape[1], self._width, self._stages)
        return Trade(self._ring(group, table, self._width), self._queries[team], self._keys[team], in_stages)

    def _in_four_dims(self, context: RankContext, inputs: Tensors, shape: Sequence[int]) -> list[Tensor]:
        """`shape` is that of the batch and the heads."""
        query, key, value = (x.to(context.dtypes[0]) for x in inputs[:3])
        key, value = (self._shared_heads.get(n, lambda _, x: x)(context, x) for n, x in ((1, key), (2, value)))
        counts = {x.shape[-3] if x.ndim > 2 else 1 for x in (key, value)}
        groups = shape[-1] if len(counts) > 1 or not shape[-1] else counts.pop()

        def flattened(x: Tensor, heads: int) -> Tensor:
            if x.ndim > 2 and 1 < x.shape[-3] < heads:
                x = x.repeat_interleave(heads // x.shape[-3], -3)
            if x.shape[:-2] != (shape[0], heads) or len(shape) > 2:
                x = x.expand(*shape[:-1], heads, -1, -1).reshape(math.prod(shape[:-1]), heads, *x.shape[-2:])
            return x if x.stride(-1) == 1 and x.shape[-1] > 1 else x.clone(memory_format=torch.contiguous_format)

        return [flattened(query, shape[-1]), flattened(key, groups), flattened(value, groups)]

    def _tiling(self, context: RankContext, tensors: Tensors, mask: Tensor | None, shape: Sequence[int]) -> Tiling:
        call, form, (query, key, value) = self._call or running_call.get(), self.form, tensors
        table, kernels = call.table.for_batch(self._batch), Kernels()
        if not call.score and not (form.dropout and call.seed is not None):
            source, region = call.mask if mask is None else mask, call.table.only_region
            is_regular = region is not None and not region.is_cut_behind
            like = Block(query, key, value, None, False, form.scale, form.dropout)
            kernels = Kernels.chosen(like, None if source is None else source.dtype, is_regular)
        dropout = Dropout.drawn(form.dropout, call.seed, context, query.device) if form.dropout else None
        places = self._batch, self._heads, tuple(shape[:-1]), self._corners
        return Tiling(table, call.mask, call.score, form.scale, kernels, dropout, *places)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        local_shape = context.output_layout().local_shape(context.coordinate)
        shape = (1, 1, *local_shape[:-2])[-max(len(local_shape) - 2, 2) :]
        tensors, remaining = self._in_four_dims(context, inputs, shape), iter(inputs[3:])
        others = [next(remaining) if is_given else None for is_given in self._is_given[3:]]
        for n, x in enumerate(others[: 2 + len(self.given.biases)]):
            others[n] = None if x is None else x.view(*[1] * (len(shape) + 2 - x.ndim), *x.shape)
        if (mask := others[1]) is not None and mask.is_floating_point():
            is_wide = mask.dtype == torch.float32 and context.dtypes[0].itemsize == 2
            is_wide &= mask.is_meta or not torch.is_autocast_enabled(mask.device.type)
            others[1] = mask if is_wide else mask.to(context.dtypes[0])
        tiling, group = self._tiling(context, tensors, others[1], shape), _group(context, RING.__eq__)
        share = Share(
            tiling,
            self._queries[group.rank],
            self._keys[group.rank],
            partial(self._ring, group, tiling.table, 1),
            self._trade(group, tiling.table, *tensors[:2]),
            _group(context, KEYS.__eq__),
            [*(x.shape for x in self.operands[:3]), context.output_layout().shape],
            len(self.given.biases),
        )
        given = [x for x in (*tensors, *others) if x is not None]
        return context.followed(partial(self._attend, share), *given)

    def _attend(self, share: Share, *given: Tensor) -> Tensors:
        remaining = iter(given)
        tensors = [next(remaining) if is_given else None for is_given in self._is_given]
        output, log_total, peak = AttentionAcross.apply(share, *tensors)
        return [output, log_total.masked_fill(peak == -math.inf, -math.inf), peak] if self.form.statistics else [output]

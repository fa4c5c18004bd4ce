"""embedding and embedding_renorm_. A sparse gradient comes out dense, since DTensors cannot be sparse."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, hook
from meshfold.dtensor import calls, partials
from meshfold.dtensor.boundary import layout_of
from meshfold.engine.op import Native, Op, Operand, Runs, Saves, Tensors, linear_in_first
from meshfold.engine.registry import REGISTRY, Recipe, op
from meshfold.folds import may_defer_sum
from meshfold.mesh.algorithms.by_index import Delivery
from meshfold.mesh.algorithms.gradients import with_gradient
from meshfold.mesh.algorithms.owned import with_spare
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, term
from meshfold.ops.index.index_select import without_repeats
from meshfold.ops.index.lookups.sparse_tables import on_used_rows
from meshfold.ops.reduce.base import widened

_OF_SHARDED_IDS = "embedding of sharded ids"


def _rows(table: Tensor, ids: Tensor, padding: int = -1, scales: bool = False) -> Tensor:
    """The second derivative of PyTorch's op fails if there are no ids."""
    return torch.embedding(table, ids, padding, scales) if ids.numel() else table[ids]


class Lookup(Op):
    """The first two operands are a table, whose dims are `word` and `feature`, and ids of words."""

    error: Callable[[str], Exception] = IndexError
    wraps = False  # whether a negative id counts from the end

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        (ids, layout), words = inputs[1], self.operands[0].shape[0]
        message = f"is out of range for a table of {words} embeddings"
        bad = (ids < -words * self.wraps) | (ids >= words)
        context.note_faults(ids, bad, layout, lambda value: self.error(f"index {value} {message}"))


class Embedding(Lookup):
    """Each rank answers for its own words, and gives zeros for the others."""

    saves = Saves(inputs=(1,))

    def __init__(self, weight: Operand, ids: Operand, padding_idx: int, scale_grad_by_freq: bool) -> None:
        self.operands, self.padding, self.names = (weight, ids), padding_idx, term(ids.ndim)
        self.scales = scale_grad_by_freq and weight.needs_gradient

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = Rule(
            [["word", "feature"], self.names],
            [[*self.names, "feature"]],
            folded=frozenset({"word"}),
            indexed=frozenset(self.names if self.scales else ()),
            defers_sum=may_defer_sum(dtype, self.operands[0].on_accelerator),
            state_bytes=dtype.itemsize,
        )
        return linear_in_first(rule, self.operands, dtype)

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        # Otherwise PyTorch's op sees all ids on every rank, and raises by itself.
        if not context.plan.is_local or self.operands[1].sharded or inputs[0][1].has_empty_shard:
            super().validate(context, inputs)

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return [_rows(inputs[0], inputs[1], self.padding, self.scales)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (weight, ids), held = inputs, context.held(0)
        local, owned = held.to_local(ids)
        table = weight if held.size else with_spare(weight, 0)
        if self.scales:
            counts = local.new_zeros(len(table)).index_add_(0, local.flatten(), owned.flatten().long())
            for name in self.names:
                (counts,) = context.group_splitting(name).sum(counts)
            table = with_gradient(table, lambda gradient: gradient / counts.clamp(min=1)[:, None])
        holds_padding = any(self.padding in run for run in held.runs)
        padding = (held & IndexSet.of([range(self.padding)])).size if holds_padding else -1
        return [context.group().owned(_rows(table, local, padding).masked_fill_(~owned[..., None], 0))]


class RoutedEmbedding(Embedding):
    """The same ranks split the words and one dim of the ids. Each distinct id fetches its row from its owner."""

    traceable = False

    def rule(self, dtype: torch.dtype) -> Rule:
        (dim,) = self.operands[1].sharded
        terms, outputs = [["word", "feature"], self.names], [[*self.names, "feature"]]
        rule = Rule(terms, outputs, ordered=frozenset({"word"}), follows={self.names[dim]: "word"})
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (weight, ids), group = inputs, context.group_splitting("word")
        context.raise_faults()
        shards = [context.plan.inputs[0].held(0, each) for each in group.coordinates()]
        distinct, places = without_repeats(ids)
        rows = Delivery(group, shards, distinct, by_element=False).read(weight)
        if self.padding >= 0:
            rows = torch.where((distinct == self.padding)[:, None], rows.detach(), rows)
        return [_rows(rows, places)]


def _look_up(weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, routes: bool) -> Tensor:
    return torch.embedding(weight, indices, padding_idx, scale_grad_by_freq)


@op(_OF_SHARDED_IDS)
def _of_sharded_ids(weight: Operand, indices: Operand, padding_idx: int, scale_grad_by_freq: bool, routes: bool) -> Op:
    return (RoutedEmbedding if routes else Embedding)(weight, indices, padding_idx, scale_grad_by_freq)


@op(
    "embedding",
    sends="a sharded vocabulary gives a Partial sum, as a product does. Ids on the same ranks are routed",
    sample="F.OP(index, tall)",
)
def _embedding(
    weight: Operand, indices: Operand, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Op | Recipe:
    if sparse and weight.needs_gradient and not weight.sharded:

        def look_up(table: Tensor, ids: Tensor, padding: int | None) -> Tensor:
            return torch.embedding(table, ids, -1 if padding is None else padding, scale_grad_by_freq)

        def sparsely(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
            padding = None if padding_idx < 0 else padding_idx
            found = on_used_rows(weight, indices, padding, look_up)
            return look_up(weight, indices, padding) if found is NotImplemented else found

        return Recipe(sparsely)
    if 0 not in weight.sharded or len(indices.sharded) != 1 or scale_grad_by_freq:
        return Embedding(weight, indices, padding_idx, scale_grad_by_freq)

    def by_mesh_dims(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        """On the same mesh dims, a `Partial` sum would be as large as the whole result on every rank."""
        with hook.unhooked():
            same = {cut.mesh_dim for cut in layout_of(weight).cuts[0]} == layout_of(indices).sharding_mesh_dims
        routes = same and not compiling.is_active()
        return calls.call(REGISTRY[_OF_SHARDED_IDS], _look_up, (weight, indices, padding_idx, False, routes), {})

    return Recipe(by_mesh_dims)


@op("embedding_renorm")
class Renorm(Lookup):
    """Every rank sees all ids, so that the replicas of a row stay alike."""

    runs, traceable, wraps = Runs.WHEN_SPLIT, False, True

    def __init__(self, input: Operand, indices: Operand, max_norm: float, norm_type: float) -> None:
        self.operands, self.max_norm, self.p = (input, indices), max_norm, norm_type

    def rule(self, dtype: torch.dtype) -> Rule:
        table, ids = ["word", "feature"], term(self.operands[1].ndim)
        return Rule([table, ids], [table], frozenset({"feature"}), frozenset({"word"}), frozenset(ids), frozenset(ids))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        context.raise_faults()
        weight, ids = inputs[0], inputs[1].flatten()
        local, owned = context.held(0).to_local(ids % max(self.operands[0].shape[0], 1))
        used = local[owned].unique()
        rows = widened(weight[used])
        neutral = rows.new_full((len(rows), 1), math.inf if self.p < 0 else 0)  # for a shard without features
        norms = context.group().gather(torch.cat([rows, neutral], 1).norm(self.p, 1, True))
        norm = norms.norm(self.p or 1, 0)
        scaled = torch.where(norm > self.max_norm, rows * (self.max_norm / (norm + 1e-7)), rows)
        table = context.call([weight, ids[:0]])  # the shard itself if the call is in place, and otherwise a copy
        return [table.index_copy_(0, used, scaled.to(table.dtype))]


@op("embedding_renorm_")
@Recipe
def _renorm_in_place(input: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    if not isinstance(input, DTensor):
        return torch.embedding_renorm_(input, cast(DTensor, indices).full_tensor(), max_norm, norm_type)
    renormed = calls.call(
        REGISTRY["embedding_renorm"], torch.embedding_renorm_, (input, indices, max_norm, norm_type), {}
    )
    partials.assign("embedding_renorm_", input, renormed)
    return input

"""embedding_bag. A sparse gradient comes out dense, since DTensors cannot be sparse."""

import itertools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import Best, compute_dtype, is_low_precision
from meshfold.mesh.algorithms.gradients import with_gradient
from meshfold.mesh.algorithms.owned import with_spare
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.index.lookups.embedding import Lookup
from meshfold.ops.index.lookups.sparse_tables import on_used_rows
from meshfold.ops.reduce.base import widened

_SUM, _MEAN, _MAX = range(3)
# The padding index must lie in the miniature table.
_DRY_RUN = shrinking(padding_idx=lambda padding_idx, _: padding_idx and 0)


def _kept(bounds: Tensor, keep: Tensor) -> Tensor:
    """The bounds of the bags once only these entries are left."""
    return F.pad(keep.cumsum(0), (1, 0))[bounds]


def _bags(table: Tensor, ids: Tensor, bounds: Tensor, mode: int, weights: Tensors = ()) -> tuple[Tensor, Tensor]:
    """The result, and for a maximum the ids that have it."""
    features = table.shape[1]
    for dim in (0, 1):
        table = table if table.shape[dim] else with_spare(table, dim)
    # A last, empty bag keeps the kernels away from their special cases for no bags at all.
    bags, _, _, winners = torch.embedding_bag(table, ids, bounds, False, mode, False, next(iter(weights), None))
    return bags[:-1, :features], winners[:-1, :features] if mode == _MAX else winners


class EmbeddingBag(Lookup):
    """The other outputs are the bag of each id, the size of each bag, and the ids of the maxima or else the sizes."""

    error, runs, traceable = RuntimeError, Runs.ALWAYS, False

    def __init__(
        self,
        weight: Operand,
        indices: Operand,
        offsets: Operand,
        scale_grad_by_freq: bool = False,
        mode: int = _SUM,
        sparse: bool = False,
        per_sample_weights: Operand | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        self.operands = (weight, indices, offsets, *filter(None, [per_sample_weights]))
        self.saves = Saves(inputs=range(0 if per_sample_weights else 1, len(self.operands)))
        self.words, self.mode, self.bags = weight.shape[0], mode, offsets.shape[0] - include_last_offset
        if padding_idx is not None and not -self.words <= padding_idx < self.words:
            raise RuntimeError(f"padding_idx must be within the {self.words} embeddings, but is {padding_idx}")
        self.padding = None if padding_idx is None else padding_idx % self.words
        self.scales = scale_grad_by_freq and weight.needs_gradient and mode != _MAX

    def rule(self, dtype: torch.dtype) -> Rule:
        weights, features = ", entry" * len(self.operands[3:]), "feature" * (self.mode == _MAX)
        whole = frozenset({"offset", "entry"} if self.scales else {"offset"})
        rule = Rule(
            *parse(f"word feature, entry, offset{weights} -> bag feature, entry, bag, bag {features}"),
            folded=frozenset({"word"}),
            whole=whole,
            fetched=whole,
            sizes={"bag": self.bags},
            state_bytes=compute_dtype(dtype).itemsize,
            defers_sum=self.mode != _MAX and dtype in (torch.float32, torch.float64),
        )
        return rule if self.scales else replace(rule, follows={"entry": "bag"})

    def _own_bags(self, context: RankContext, bounds: Tensor, lists: Tensors) -> tuple[Tensor, Tensors]:
        """The bounds of this rank's bags, and their part of each list."""
        group, starts = context.group_splitting("bag"), bounds.tolist()
        if starts[0] or any(a > b for a, b in itertools.pairwise(starts)):
            raise RuntimeError(f"embedding_bag needs offsets that ascend from 0 to at most the {starts[-1]} indices")
        if not group.mesh_dims:
            return bounds, lists

        def entries_at(coordinate: Coordinate) -> list[IndexSet]:
            bags = context.output_layout().held(0, coordinate).run
            return [IndexSet.of([range(starts[bags.start], starts[bags.stop])])]

        exchange = Exchange(group, 0, lambda c: [context.plan.inputs[1].held(0, c)], entries_at)
        own = context.held_of_output(0).run
        return bounds[own.start : own.stop + 1] - starts[own.start], [exchange(group, x)[0] for x in lists]

    def _frequency_scales(self, ids: Tensor) -> Tensor:
        """Asked of PyTorch, on a table with one feature, because its kernels do not all count alike."""
        with torch.enable_grad(), dispatch.without_saved_tensor_hooks():
            table = torch.zeros(self.words, 1, dtype=torch.float64, device=ids.device, requires_grad=True)
            bag = F.embedding_bag(ids, table, ids.new_zeros(1), None, 2, True, "sum", padding_idx=self.padding)
            return torch.autograd.grad(bag, table)[0] / ids.bincount(minlength=self.words).clamp(min=1)[:, None]

    def _maxima(self, context: RankContext, table: Tensor, ids: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
        """The first entry wins a tie, so ranks agree on the winners before these give their values."""
        held = context.held(0)
        local, owned = held.to_local(ids)
        entries, own_bounds = owned.nonzero().flatten(), _kept(bounds, owned)
        rows, places = table.detach()[local[entries]], torch.arange(len(entries), device=ids.device)
        values, winners = _bags(rows, places, own_bounds, _MAX)
        fold, is_empty = Best(table.dtype, largest=True), (own_bounds.diff() == 0)[:, None]
        entry = with_spare(entries, 0)[winners.clamp(min=0)].masked_fill(is_empty, len(ids))
        _, entry = context.merge(fold, (widened(values).masked_fill(is_empty, -torch.inf), entry))
        best = with_spare(ids, 0)[entry]
        local, owned = held.to_local(best)
        values = (table if held.size else with_spare(table, 0)).gather(0, local)
        return context.group().owned(values.masked_fill(~owned | (entry == len(ids)), 0)), best

    def _sums(self, context: RankContext, table: Tensor, ids: Tensor, bounds: Tensor, weights: Tensors) -> Tensor:
        local, owned = context.held(0).to_local(ids)
        ids, weights = local[owned], [widened(each[owned]) for each in weights]
        if is_low_precision(table.dtype):
            used, ids = ids.unique(return_inverse=True)
            table = widened(table[used])
        sums, _ = _bags(table, ids, _kept(bounds, owned), _SUM, weights)
        return context.group().sum(sums / bounds.diff().clamp(min=1)[:, None] if self.mode == _MEAN else sums)[0]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        context.raise_faults()
        table, ids, offsets, *weights = inputs
        if self.scales:
            scales = context.held(0).take(self._frequency_scales(ids), 0)
            table = with_gradient(table, lambda gradient: (gradient * scales).to(gradient.dtype))
        all_bounds = F.pad(offsets[: self.bags].long(), (0, 1), value=self.operands[1].shape[0])
        bounds, (ids, *weights) = (
            self._own_bags(context, all_bounds, [ids, *weights])
            if self.bags
            else (
                all_bounds * 0,
                [x[:0] for x in (ids, *weights)],
            )
        )
        ids = ids.long()
        if self.padding is not None:
            keep = ids != self.padding
            bounds, ids, weights = _kept(bounds, keep), ids[keep], [each[keep] for each in weights]
        if not (vocabulary := context.group_splitting("word")).mesh_dims:
            bags, winners = _bags(table, ids, bounds, self.mode, weights)
        elif self.mode == _MAX:
            bags, winners = self._maxima(context, table, ids, bounds)
        else:
            bags = self._sums(context, table, ids, bounds, weights)
        entries = context.output_layout(1).held(0, context.coordinate).indices(ids.device)
        others = [torch.searchsorted(all_bounds, entries, right=True) - 1, bounds.diff()]
        others.append(winners if self.mode == _MAX else bounds.diff())
        # If the bags are a `Partial` sum, so are these.
        return [bags, *(map(vocabulary.once, others) if context.plan.rule.rule.defers_sum else others)]


@op(
    "embedding_bag",
    sends="the ids of a bag go to one rank. A sharded vocabulary gives a Partial sum, or one maximum for each output",
    sample="F.OP(index, tall)",
    dry_run=_DRY_RUN,
)
def _embedding_bag(
    weight: Operand,
    indices: Operand,
    offsets: Operand,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Op | Recipe:
    options: Any = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset, padding_idx
    is_sparse = sparse and weight.needs_gradient and not weight.sharded
    return Recipe(_sparsely) if is_sparse else EmbeddingBag(weight, indices, offsets, *options)


def _sparsely(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    def look_up(table: Tensor, ids: Tensor, padding: int | None) -> Any:
        options = scale_grad_by_freq, mode, False, per_sample_weights, include_last_offset, padding
        return torch.embedding_bag(table, ids, offsets, *options)

    found = on_used_rows(weight, indices, padding_idx, look_up)
    return look_up(weight, indices, padding_idx) if found is NotImplemented else found


@op("_embedding_bag", "_embedding_bag_forward_only", dry_run=_DRY_RUN)
def _with_plain_padding(
    weight: Operand,
    indices: Operand,
    offsets: Operand,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Operand | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Op:
    options: Any = scale_grad_by_freq, mode, sparse, per_sample_weights, include_last_offset
    return EmbeddingBag(weight, indices, offsets, *options, *([padding_idx] if padding_idx >= 0 else []))

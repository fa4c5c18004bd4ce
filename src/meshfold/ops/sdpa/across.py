"""The forward and the backward of attention across ranks: tiles here, a ring, a trade for heads, and a merge."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold._torch.attention import op_names
from meshfold._torch.comm import graph_collectives
from meshfold._torch.saved import selective
from meshfold.folds import State, compute_dtype
from meshfold.folds.attention import Attention
from meshfold.mesh.algorithms.ring import Results, Ring, Side
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.lockstep import Tether
from meshfold.ops.sdpa.heads import Trade
from meshfold.ops.sdpa.tiles import Leaves, Tiles, Tiling

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class Share:
    """This rank's part in one call."""

    tiling: Tiling
    queries: range
    keys: range
    make_ring: Callable[[], Ring]
    trade: Trade | None  # If there is one, it takes the ring's place in all but a backward that autograd follows.
    merging: Group  # the ranks that have the same queries, and other keys
    shapes: Sequence[Sequence[int]]  # of the whole query, key, value and result
    biases: int

    def at_work(self) -> tuple[Ring, range, range]:
        """The ring, with the queries and keys that this rank brings to it."""
        trade = self.trade
        return (trade.ring, trade.queries, trade.keys) if trade else (self.make_ring(), self.queries, self.keys)


class Inputs(NamedTuple):
    """A rank's tensors in one call, or their gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    leaves: Leaves

    @staticmethod
    def of(tensors: Sequence[Any], biases: int) -> "Inputs":
        query, key, value, sinks, mask, *others = tensors
        return Inputs(query, key, value, sinks, Leaves(mask, others[:biases], others[biases:]))


def _states(fold: Attention, query: Tensor, value: Tensor) -> Results:
    def blank(length: int) -> Tensors:
        parts = zip((value.shape[3], 1, 1), fold.identity(), strict=True)
        return [query.new_full((*query.shape[:2], length, width), x, dtype=dtype) for width, (x, dtype) in parts]

    def absorb(so_far: Tensors, new: Tensors) -> None:
        (output, peak, total), (more, *statistics) = so_far, new
        old_share, new_share, *merged = fold.shares((peak, total), statistics)
        output.mul_(old_share).addcmul_(more, new_share)
        peak.copy_(merged[0])
        total.copy_(merged[1])

    return Results(blank, absorb)


def _sums(*like: Tensor) -> Results:
    def blank(length: int) -> Tensors:
        return [x.new_zeros((*x.shape[:2], length, x.shape[3]), dtype=compute_dtype(x.dtype)) for x in like]

    def absorb(so_far: Tensors, new: Tensors) -> None:
        for total, term in zip(so_far, new, strict=True):
            total.add_(term)

    return Results(blank, absorb)


def _own_state(share: Share, inputs: Inputs) -> State:
    """The state of this rank's queries after all keys of its ring."""
    fold, trade = Attention(inputs.query.dtype), share.trade
    ring, own, seen = share.at_work()

    def attend(heads: range, rows: Tensors, pairs: Tensors, _: Tensors | None) -> tuple[Tensors, Tensors]:
        tiles = Tiles(share.tiling.for_heads(heads), rows[0], inputs.leaves.for_heads(heads), None, True)
        queries = Side(own, rows, _states(fold, rows[0], pairs[1]))
        ring.run(queries, Side(seen, pairs, _sums()), tiles.forward)
        return queries.results(as_they_are=not share.merging.mesh_dims), ()

    rows, pairs, wide = [inputs.query], [inputs.key, inputs.value], compute_dtype(inputs.query.dtype)
    if not trade:
        return tuple(attend(range(inputs.query.shape[1]), rows, pairs, None)[0])
    columns = (inputs.value.shape[3], wide if share.merging.mesh_dims else inputs.query.dtype), (1, wide), (1, wide)
    return tuple(trade.run(attend, rows, pairs, columns, gives_pairs=False))


class _Attended(NamedTuple):
    tiling: Tiling  # with the random states of its dropout
    output: Tensor
    log_total: Tensor
    peak: Tensor
    excess: Tensor | None


def _attended(share: Share, inputs: Inputs) -> _Attended:
    fold, tiling = Attention(inputs.query.dtype), share.tiling
    ((output, peak, total),) = share.merging.merge([(fold, _own_state(share, inputs))])
    if inputs.sinks is not None:  # A sink is one more key, whose value is zero.
        sink = inputs.sinks.to(peak.dtype).expand_as(peak)
        factor, _, peak, total = fold.shares((peak, total), (sink, total.new_ones(())))
        output = output.mul_(factor)
    # The backward must find no weight in a row of -inf, and only NaN in a row with +inf.
    log_total = (peak + total.log()).nan_to_num(math.nan, math.nan, 0)
    # A large mask rounds the logarithm, or swallows it. The backward would find weights that add up to this.
    mask = tiling.mask if inputs.leaves.mask is None else inputs.leaves.mask
    may_swallow = tiling.score or (mask is not None and mask.dtype.is_floating_point)
    excess = torch.where(peak.isfinite(), total * (peak - log_total).exp(), 1) if may_swallow else None
    return _Attended(tiling, output.to(inputs.query.dtype).detach(), log_total, peak, excess)


class AttentionAcross(dispatch.AutogradFunction):
    """Gives the output, its log-sum-exp and the peak of that. The backward computes each tile's scores again.

    Its tensors are those of `Inputs`, in order. The log-sum-exp is 0 where the peak is -inf.
    """

    @staticmethod
    def forward(ctx: Any, share: Share, *tensors: Any) -> Tensors:
        query = tensors[0]

        def whole_tensors() -> Tensors:
            return [torch.empty(shape, dtype=query.dtype, device="meta") for shape in share.shapes]

        # A selective checkpoint that saves attention gets one result rather than each tile's, and skips the ring.
        is_compiled_ring = dispatch.is_recording() and (share.trade or share.make_ring().schedule.steps)
        with dispatch.without_autocast(), graph_collectives.not_recomputed() if is_compiled_ring else nullcontext():
            work = partial(_attended, share, Inputs.of(tensors, share.biases))
            found = selective.as_one_op(work, op_names(query.device), whole_tensors)
        ctx.share = replace(share, tiling=found.tiling)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(found.peak)
        ctx.save_for_backward(*tensors, found.output, found.log_total, found.excess)
        return found.output, found.log_total, found.peak

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_log_total: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        *tensors, output, log_total, excess = ctx.saved_tensors
        gradient = torch.zeros_like(output) if gradient is None else gradient
        if excess is not None:
            gradient = (gradient / excess).to(gradient.dtype)
            of_log_total = None if of_log_total is None else of_log_total / excess
        rows = [gradient, output, log_total, *([] if of_log_total is None else [of_log_total])]
        with dispatch.without_autocast():
            backward = _differentiable_gradients if torch.is_grad_enabled() else _gradients
            return None, *backward(ctx.share, tensors, rows, ctx.needs_input_grad[1:])


def _of_sinks(sinks: Tensor, rows: Tensors) -> Tensor:
    gradient, output, log_total, *of_log_total = rows
    mean = (gradient * output).sum(-1, keepdim=True, dtype=log_total.dtype)
    return ((sinks - log_total).exp() * (sum(of_log_total) - mean)).sum_to_size(sinks.shape)


def _gradients(
    share: Share, tensors: Sequence[Tensor | None], rows: Tensors, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """`rows` is what `Tiles.backward` reads besides the queries."""
    inputs, trade = Inputs.of(tensors, share.biases), share.trade
    ring, own, seen = share.at_work()
    may_fuse = len(rows) == 3 and not torch.is_grad_enabled()
    if not may_fuse and share.tiling.dropout and any(share.tiling.kernels):  # also on a rank that has no tiles
        raise RuntimeError("the derivative of attention's fused dropout cannot be differentiated again")
    of_mask, *others = (
        torch.zeros_like(x, dtype=compute_dtype(x.dtype)) if x is not None and is_wanted else None
        for x, is_wanted in zip(tensors[4:], wanted[4:], strict=True)
    )
    of_leaves = Leaves(of_mask, others[: share.biases], others[share.biases :])

    def differentiate(heads: range, rows: Tensors, pairs: Tensors, so_far: Tensors | None) -> tuple[Tensors, Tensors]:
        leaves = inputs.leaves.for_heads(heads), of_leaves.for_heads(heads)
        queries, keys = Side(own, rows, _sums(rows[0])), Side(seen, pairs, _sums(*pairs))
        if so_far:
            keys.add(seen, so_far)
        ring.run(queries, keys, Tiles(share.tiling.for_heads(heads), rows[0], *leaves, may_fuse).backward)
        return queries.results(as_they_are=True), keys.results(as_they_are=True)

    query, pairs = inputs.query, [inputs.key, inputs.value]
    if trade:
        found = trade.run(differentiate, [query, *rows], pairs, [(query.shape[3], query.dtype)], gives_pairs=True)
    else:
        found = [x for side in differentiate(range(query.shape[1]), [query, *rows], pairs, None) for x in side]
    of_sinks = share.merging.once(_of_sinks(inputs.sinks, rows)) if inputs.sinks is not None and wanted[3] else None
    return *found, of_sinks, of_mask, *others


def _differentiable_gradients(
    share: Share, tensors: Sequence[Tensor | None], rows: Tensors, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Ranks have different tiles, or none. A tether makes them record the same collectives all the same."""
    tether = Tether()
    tethered = iter(tether.start_at([*(x for x in tensors if x is not None), *rows]))
    tensors = [None if x is None else next(tethered) for x in tensors]
    rows = share.merging._replace(tether=tether).share(*tethered)
    anchor, ring = rows[1].flatten()[:0], share.make_ring()
    ring = replace(ring, group=ring.group._replace(tether=tether), anchor=anchor)
    found = _gradients(replace(share, make_ring=lambda: ring, trade=None), tensors, rows, wanted)
    led = iter(tether.lead_to([x + anchor.sum() for x in found if x is not None]))
    return [None if x is None else next(led) for x in found]

"""The forward and the backward of attention across ranks: tiles here, a ring, and a merge of states."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold._torch.attention import op_names
from meshfold._torch.comm import graph_collectives
from meshfold._torch.saved import selective
from meshfold.folds import compute_dtype
from meshfold.folds.attention import Attention
from meshfold.mesh.algorithms.ring import Results, Ring, Side
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.lockstep import Tether
from meshfold.ops.sdpa.tiles import Tiles, Tiling

Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class Share:
    """This rank's part in one call."""

    tiling: Tiling
    queries: range
    keys: range
    ring: Ring
    merging: Group  # the ranks that have the same queries, and other keys
    shapes: Sequence[Sequence[int]]  # of the whole query, key, value and result


def _states(fold: Attention, query: Tensor, value: Tensor) -> Results:
    def blank(length: int) -> Tensors:
        parts = zip((value.shape[3], 1, 1), fold.identity(), strict=True)
        return [query.new_full((*query.shape[:2], length, width), x, dtype=dtype) for width, (x, dtype) in parts]

    def absorb(so_far: Tensors, new: Tensors) -> None:
        for part, merged in zip(so_far, fold.merge(tuple(so_far), tuple(new)), strict=True):
            part.copy_(merged)

    return Results(blank, absorb)


def _sums(*like: Tensor) -> Results:
    def blank(length: int) -> Tensors:
        return [x.new_zeros((*x.shape[:2], length, x.shape[3]), dtype=compute_dtype(x.dtype)) for x in like]

    def absorb(so_far: Tensors, new: Tensors) -> None:
        for total, term in zip(so_far, new, strict=True):
            total.add_(term)

    return Results(blank, absorb)


def _attended(
    share: Share, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tiling, Tensor, Tensor, Tensor | None]:
    """All that the backward needs: the tiling with its dropout, the output, its log-sum-exp and the excess."""
    fold = Attention(query.dtype)
    queries, keys = Side(share.queries, [query], _states(fold, query, value)), Side(share.keys, [key, value], _sums())
    share.ring.run(queries, keys, Tiles(share.tiling, query, mask, None, True).forward)
    state = tuple(queries.results(as_they_are=not share.merging.mesh_dims))
    ((output, peak, total),) = share.merging.merge([(fold, state)])
    # The backward must find no weight in a row of -inf, and only NaN in a row with +inf.
    log_total = (peak + total.log()).nan_to_num(math.nan, math.nan, 0)
    # Where a huge mask has swallowed the logarithm, the backward would find weights that add up to this.
    excess = torch.where(log_total == peak, total, 1) if mask is not None and mask.is_floating_point() else None
    return share.tiling, output.to(query.dtype).detach(), log_total, excess


class AttentionAcross(dispatch.AutogradFunction):
    """Gives the output and its log-sum-exp. The backward computes each tile's scores again."""

    @staticmethod
    def forward(ctx: Any, share: Share, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensors:
        def whole_tensors() -> Tensors:
            return [torch.empty(shape, dtype=query.dtype, device="meta") for shape in share.shapes]

        # A selective checkpoint that saves attention gets one result rather than each tile's, and skips the ring.
        is_compiled_ring = share.ring.steps and dispatch.is_recording()
        with dispatch.without_autocast(), graph_collectives.not_recomputed() if is_compiled_ring else nullcontext():
            work = partial(_attended, share, query, key, value, mask)
            tiling, output, log_total, excess = selective.as_one_op(work, op_names(query.device), whole_tensors)
        ctx.share = replace(share, tiling=tiling)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(query, key, value, mask, output, log_total, excess)
        return output, log_total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_log_total: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value, mask, output, log_total, excess = ctx.saved_tensors
        gradient = torch.zeros_like(output) if gradient is None else gradient
        gradient = gradient if excess is None else (gradient / excess).to(gradient.dtype)
        rows = [gradient, output, log_total, *([] if of_log_total is None else [of_log_total])]
        tensors = [query, key, value, *([] if mask is None else [mask])]
        with dispatch.without_autocast():
            backward = _differentiable_gradients if torch.is_grad_enabled() else _gradients
            found = backward(ctx.share, tensors, rows, mask is not None and ctx.needs_input_grad[4])
        return None, *found, *[None] * (4 - len(found))


def _gradients(share: Share, tensors: Tensors, rows: Tensors, for_mask: bool) -> Tensors:
    """Of the query, key and value, and with `for_mask` of the mask. `rows` is what `Tiles.backward` reads."""
    (query, key, value), mask = tensors[:3], next(iter(tensors[3:]), None)
    of_mask = torch.zeros_like(tensors[3], dtype=compute_dtype(query.dtype)) if for_mask else None
    may_fuse = len(rows) == 3 and not torch.is_grad_enabled()
    if not may_fuse and share.tiling.dropout and any(share.tiling.kernels):  # also on a rank that has no tiles
        raise RuntimeError("the derivative of attention's fused dropout cannot be differentiated again")
    queries, keys = Side(share.queries, [query, *rows], _sums(query)), Side(share.keys, [key, value], _sums(key, value))
    share.ring.run(queries, keys, Tiles(share.tiling, query, mask, of_mask, may_fuse).backward)
    found = [*queries.results(as_they_are=True), *keys.results(as_they_are=True)]
    return found if of_mask is None else [*found, of_mask]


def _differentiable_gradients(share: Share, tensors: Tensors, rows: Tensors, for_mask: bool) -> Tensors:
    """Ranks have different tiles, or none. A tether makes them record the same collectives all the same."""
    tether = Tether()
    tethered = tether.start_at([*tensors, *rows])
    rows = share.merging._replace(tether=tether).share(*tethered[len(tensors) :])
    anchor = rows[1].flatten()[:0]
    ring = replace(share.ring, group=share.ring.group._replace(tether=tether), anchor=anchor)
    found = _gradients(replace(share, ring=ring), tethered[: len(tensors)], rows, for_mask)
    return tether.lead_to([x + anchor.sum() for x in found])

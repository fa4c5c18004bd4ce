"""Scans across ranks: each run of a shard needs the merged totals of the runs before it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.constants import constant
from meshfold.mesh.plan.context import RankContext


def local_runs(context: RankContext, x: Tensor, dim: int) -> Sequence[Tensor]:
    """`x` cut where its global indices jump. An empty shard has one empty run."""
    return x.split_with_sizes([len(run) for run in context.held(dim).runs] or [0], dim)


@mechanism("carry")
def totals_in_order(
    context: RankContext, totals: Sequence[Tensor], dim: int, reverse: bool = False
) -> tuple[Tensor, list[int]]:
    """Given a total for each of `local_runs`: those of all ranks along `dim` in global order, and the places of ours.

    Totals have size 1 along `dim`. This is differentiable.
    """
    shards, group = context.held_by_group(dim), context.group()
    slots = max(1, *(len(held.runs) for held in shards))
    padded = torch.cat([*totals, *[torch.zeros_like(totals[0])] * (slots - len(totals))], dim)
    (everyone,) = group.share(group.gather(padded))
    starts = {rank * slots + n: run.start for rank, held in enumerate(shards) for n, run in enumerate(held.runs)}
    order = sorted(starts, key=starts.__getitem__, reverse=reverse)
    places = {slot: place for place, slot in enumerate(order)}
    ordered = everyone.movedim(0, dim).flatten(dim, dim + 1).index_select(dim, constant(order, padded.device))
    return ordered, [places.get(group.rank * slots + n, 0) for n in range(len(totals))]


def preceded(x: Tensor, dim: int, value: float) -> Tensor:
    """`x` with `value` put in front along `dim`, so that element i stands for all that comes before element i."""
    return torch.cat([x.new_full((*x.shape[:dim], 1, *x.shape[dim + 1 :]), value), x], dim)


def last(x: Tensor, dim: int) -> Tensor:
    """The last element along `dim`. For an empty run it is a zero that nobody reads, but that autograd follows."""
    return x.narrow(dim, x.shape[dim] - 1, 1) if x.shape[dim] else x.sum(dim, keepdim=True, dtype=x.dtype)


def counts_before(context: RankContext, counts: Sequence[Tensor], dim: int) -> list[Tensor]:
    """For each of `local_runs`, the sum of the counts of all runs before it."""
    ordered, places = totals_in_order(context, counts, dim)
    running = preceded(ordered, dim, 0).cumsum(dim)
    return [running.narrow(dim, place, 1) for place in places]

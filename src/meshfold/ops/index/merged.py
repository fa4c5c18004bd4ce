"""Merge the updates to each place on their own rank, so that a rank sends one row for each place that it writes to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold._torch import autograd
from meshfold.mesh.algorithms.by_index import Delivery


@dataclass(frozen=True)
class Reduction:
    """As `scatter_reduce` takes them."""

    name: str
    include_self: bool = True

    def may_merge_early(self, dtype: torch.dtype) -> bool:
        """A product's gradient treats zeros in a way of its own, and a mean of booleans is no sum over a count."""
        return self.name != "prod" and dtype != torch.bool


SUM = Reduction("sum")


class Updates(NamedTuple):
    rows: Tensor
    groups: Tensor  # for each row, which of this rank's distinct places it goes to
    length: int  # of the list of those places
    delivery: Delivery  # of one row for each of them


def expanded(index: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    return index.view([len(index) if d == dim else 1 for d in range(len(shape))]).expand(shape)


def sums(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    """Unlike `index_add`, this keeps no row for the backward."""
    return rows.new_zeros(count, *rows.shape[1:]).scatter_add_(0, expanded(groups, rows.shape, 0), rows)


def _means(x: Tensor, updates: Updates, include_self: bool) -> Tensor:
    rows, groups, count, delivery = updates
    places, totals, counts = delivery.deliver(sums(rows, groups, count), sums(torch.ones_like(groups), groups, count))
    totals = (x if include_self else x.index_fill(0, places, 0)) + sums(totals, places, len(x))
    counts = expanded((sums(counts, places, len(x)) + include_self).clamp(min=1), x.shape, 0)
    return totals / counts if x.is_floating_point() or x.is_complex() else totals.div(counts, rounding_mode="floor")


def _extremes(x: Tensor, updates: Updates, how: Reduction, is_recorded: bool) -> Tensor:
    """PyTorch shares a gradient evenly among all equal winners. So each rank also says how many it has."""
    rows, groups, count, delivery = updates
    own = rows.new_zeros(count, *rows.shape[1:])
    own.scatter_reduce_(0, expanded(groups, rows.shape, 0), rows.detach(), how.name, include_self=False)
    if is_recorded:
        wins = rows.detach() == own.index_select(0, groups)
        ties = sums(wins.int(), groups, count)
        own = autograd.WithGradientOf.apply(own, sums(rows.masked_fill(~wins, 0), groups, count))
    places, arrived, *counts = delivery.deliver(own, ties) if is_recorded else delivery.deliver(own)
    index = expanded(places, arrived.shape, 0)
    result = x.detach().scatter_reduce(0, index, arrived.detach(), how.name, include_self=how.include_self)
    if not is_recorded:
        return result
    wins, stays = arrived.detach() == result.index_select(0, places), x.detach() == result
    winners = sums(counts[0] * wins, places, len(x)) + stays  # PyTorch counts `x` even without `include_self`.
    stays = stays if how.include_self else stays.index_fill(0, places, False)
    shares = (x.masked_fill(~stays, 0) + sums(arrived.masked_fill(~wins, 0), places, len(x))) / winners.clamp(min=1)
    found: Tensor = autograd.WithGradientOf.apply(result, shares)
    return found


def reduced(x: Tensor, updates: Updates, how: Reduction, is_recorded: bool) -> Tensor:
    """This rank's rows `x` after all ranks' updates. `is_recorded` must be alike on all of them."""
    return _means(x, updates, how.include_self) if how.name == "mean" else _extremes(x, updates, how, is_recorded)

"""Merge the states of folds across the ranks of one mesh dim.

States are gathered and merged in rank order rather than all-reduced. That serves any fold, keeps NaN,
and gives every rank the same bits on every run. On an accelerator, plain sums are all-reduced after all: that
takes one launch and the fewest bytes. So are matrix products anywhere, which are too large to hold once for each rank.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from meshfold.folds import Dot, State, Sum, TypedFold, merge_stacked
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.communicator import Communicator, mechanism
from meshfold.mesh.comm.prices import Prices

Folded = tuple[TypedFold, State]


_LAUNCHES_TO_DEAL = 4


def _costs(state_bytes: int, ranks: int, prices: Prices) -> tuple[int, int]:
    at_once = prices.collective + state_bytes * (ranks - 1)
    in_two_stages = 2 * (prices.collective + state_bytes * (ranks - 1) // ranks) + prices.launch * _LAUNCHES_TO_DEAL
    return at_once, in_two_stages


def merge_cost(state_bytes: int, ranks: int, prices: Prices) -> int:
    return min(_costs(state_bytes, ranks, prices))


def _parts(folded: Sequence[Folded]) -> list[Tensor]:
    return [part for _, state in folded for part in state]


def _regroup(parts: Sequence[Tensor], like: Sequence[Folded]) -> list[Folded]:
    remaining = iter(parts)
    return [(fold, tuple(next(remaining) for _ in state)) for fold, state in like]


def _merge_received(parts: Sequence[Tensor], like: Sequence[Folded]) -> list[Tensor]:
    return [part for fold, stacked in _regroup(parts, like) for part in merge_stacked(fold, stacked)]


def _dealt(fold: TypedFold, part: Tensor, ranks: int) -> Tensor:
    """The rows of a state as one equal pile for each rank, padded at the end."""
    rows = part.unsqueeze(0).flatten(0, part.ndim - fold.list_dims)
    if len(rows) % ranks:
        rows = torch.cat([rows, rows.new_zeros((-len(rows) % ranks, *rows.shape[1:]))])
    return rows.reshape(ranks, len(rows) // ranks, *rows.shape[1:])


def _are_plain_sums(folded: Sequence[Folded]) -> bool:
    """Of one dtype, which the backend can add without rounding to 16 bits."""
    parts = _parts(folded)
    is_wide = parts[0].dtype in (torch.float32, torch.float64, torch.int32, torch.int64) and parts[0].numel() > 0
    return is_wide and all(isinstance(fold, Sum) for fold, _ in folded) and len({part.dtype for part in parts}) == 1


@cache
def _labelled(*kinds: str) -> Callable[[Sequence[Folded], Communicator, int], list[Folded]]:
    return mechanism(f"fold ({', '.join(kinds)})")(_merged)


def merge_across(folded: Sequence[Folded], comm: Communicator, mesh_dim: int) -> list[Folded]:
    return _labelled(*dict.fromkeys(type(fold).__name__ for fold, _ in folded))(folded, comm, mesh_dim)


def _merged(folded: Sequence[Folded], comm: Communicator, mesh_dim: int) -> list[Folded]:
    """One collective for all of `folded`; or two, where each rank merges some rows, if that receives much less."""
    parts, ranks = _parts(folded), comm.shape[mesh_dim]
    if (comm.prices.is_accelerator or any(isinstance(fold, Dot) for fold, _ in folded)) and _are_plain_sums(folded):
        flat = wire.side_by_side([part.reshape(-1) for part in parts])
        totals = comm.reduce(Partial(), flat.contiguous(), mesh_dim).split([part.numel() for part in parts])
        return _regroup([total.view(part.shape) for total, part in zip(totals, parts, strict=True)], folded)
    at_once, in_two_stages = _costs(sum(part.numel() * part.element_size() for part in parts), ranks, comm.prices)
    if at_once <= in_two_stages:
        return _regroup(_merge_received(wire.gather_from_all(parts, comm, mesh_dim), folded), folded)
    piles = [_dealt(fold, part, ranks) for fold, state in folded for part in state]
    merged = wire.gather_from_all(_merge_received(wire.transpose(piles, comm, mesh_dim), folded), comm, mesh_dim)
    return _regroup(
        [m.flatten()[: part.numel()].view(part.shape) for m, part in zip(merged, parts, strict=True)], folded
    )

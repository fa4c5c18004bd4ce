"""Merge the states of folds across the ranks of one mesh dim.

States are gathered and merged in rank order rather than all-reduced. That serves any fold, keeps NaN,
and gives every rank the same bits on every run.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.folds import Fold, State, merge_stacked
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.communicator import Communicator, mechanism

Folded = tuple[Fold, State]


def _costs(state_bytes: int, ranks: int) -> tuple[int, int]:
    at_once = wire.COLLECTIVE_BYTES + state_bytes * (ranks - 1)
    in_two_stages = 2 * (wire.COLLECTIVE_BYTES + state_bytes * (ranks - 1) // ranks)
    return at_once, in_two_stages


def merge_cost(state_bytes: int, ranks: int) -> int:
    return min(_costs(state_bytes, ranks))


def _parts(folded: Sequence[Folded]) -> list[Tensor]:
    return [part for _, state in folded for part in state]


def _regroup(parts: Sequence[Tensor], like: Sequence[Folded]) -> list[Folded]:
    remaining = iter(parts)
    return [(fold, tuple(next(remaining) for _ in state)) for fold, state in like]


def _merge_received(parts: Sequence[Tensor], like: Sequence[Folded]) -> list[Tensor]:
    return [part for fold, stacked in _regroup(parts, like) for part in merge_stacked(fold, stacked)]


def _dealt(fold: Fold, part: Tensor, ranks: int) -> Tensor:
    """The rows of a state as one equal pile for each rank, padded at the end."""
    rows = part.unsqueeze(0).flatten(0, part.ndim - fold.list_dims)
    padding = rows.new_zeros((-len(rows) % ranks, *rows.shape[1:]))
    return torch.cat([rows, padding]).view(ranks, -(-len(rows) // ranks), *rows.shape[1:])


def merge_across(folded: Sequence[Folded], comm: Communicator, mesh_dim: int) -> list[Folded]:
    kinds = ", ".join(dict.fromkeys(type(fold).__name__ for fold, _ in folded))
    return mechanism(f"fold ({kinds})")(_merged)(folded, comm, mesh_dim)


def _merged(folded: Sequence[Folded], comm: Communicator, mesh_dim: int) -> list[Folded]:
    """One collective for all of `folded`; or two, where each rank merges some rows, if that receives much less."""
    parts, ranks = _parts(folded), comm.shape[mesh_dim]
    at_once, in_two_stages = _costs(sum(part.numel() * part.element_size() for part in parts), ranks)
    if at_once <= in_two_stages:
        return _regroup(_merge_received(wire.gather_from_all(parts, comm, mesh_dim), folded), folded)
    piles = [_dealt(fold, part, ranks) for fold, state in folded for part in state]
    merged = wire.gather_from_all(_merge_received(wire.transpose(piles, comm, mesh_dim), folded), comm, mesh_dim)
    return _regroup(
        [m.flatten()[: part.numel()].view(part.shape) for m, part in zip(merged, parts, strict=True)], folded
    )

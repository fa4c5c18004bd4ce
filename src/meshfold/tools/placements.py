"""The placements worth trying for a call."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate

from meshfold._torch import dtensor

Choice = tuple[tuple[Placement, ...], ...]  # for each tensor, one placement for each mesh dim


def placements_for(x: Tensor) -> list[Placement]:
    """Simplest first."""
    shards = [dtensor.make_shard(dim) for dim in range(x.ndim)]
    strided = [dtensor.make_shard(dim, 2) for dim in range(x.ndim) if x.shape[dim] > 2]
    return [Replicate(), *shards, *([] if x.dtype == torch.bool else [Partial()]), *strided]


def _on_one_mesh_dim(
    options: Sequence[Sequence[Placement]], most: int, chance: random.Random
) -> list[tuple[Placement, ...]]:
    if math.prod(map(len, options)) <= most:
        return list(itertools.product(*options))
    # Each placement of each tensor: alone, with the others placed alike where they can be, and among random ones.
    rows = [
        tuple(placement if other == n else fill for other, fill in enumerate(others))
        for n, own in enumerate(options)
        for placement in own
        for others in (
            [Replicate()] * len(options),
            [placement if placement in each else Replicate() for each in options],
            [chance.choice(each) for each in options],
        )
    ]
    return list(dict.fromkeys(rows))


def choices(tensors: Sequence[Tensor], mesh_dims: int, most: int, chance: random.Random) -> Iterator[Choice]:
    """All combinations if there are at most `most`; otherwise a sample with each placement of each tensor in it."""
    rows = _on_one_mesh_dim([placements_for(x) for x in tensors], most, chance)
    grids = list(itertools.product(rows, repeat=mesh_dims)) if len(rows) ** mesh_dims <= most else []
    if not grids:
        grids = [(row,) * mesh_dims for row in rows]
        grids += [tuple(chance.sample([row, *chance.choices(rows, k=mesh_dims - 1)], mesh_dims)) for row in rows]
    yield from dict.fromkeys(tuple(zip(*grid, strict=True)) for grid in grids)

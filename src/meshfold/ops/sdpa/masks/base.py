"""The one way in which attention reads a mask or a score function: a tile at a time, in global positions.

Attention computes `softmax(score(query @ key.mT * scale) + mask) @ value`, and never holds all of the scores or all of
the mask. A new kind of mask needs a shape and `read`. With `classify`, most of its tiles are never read:

    class EvenKeys(Mask):
        def read(self, tile):
            return tile.positions(self.device)[3] % 2 == 0

    attend(query, key, value, EvenKeys((1, 1, 4096, 4096), torch.bool, query.device))

A mask is the same on all ranks, never changes, and does not communicate.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.mesh.constants import constant
from meshfold.ops.sdpa.masks.table import Table


class Tile(NamedTuple):
    """A box within the scores, `[batch, heads, queries, keys]`, in global positions."""

    batch: Sequence[int]  # This and `heads` are ranges, unless their shard is strided.
    heads: Sequence[int]
    queries: range
    keys: range

    def cut(self, x: Tensor) -> Tensor:
        """This tile's part of a tensor that broadcasts to the scores. It has four dims, and still broadcasts."""
        x = x[(None,) * (4 - x.ndim)]
        for dim, places in enumerate(self):
            if x.shape[dim] > 1 and isinstance(places, range):
                x = x.narrow(dim, places.start, len(places))
            elif x.shape[dim] > 1:
                x = x.index_select(dim, constant(places, x.device))
        return x

    def positions(self, device: torch.device) -> list[Tensor]:
        """The global batch, head, query and key of each score, as four tensors that broadcast to the tile."""
        lists = (
            torch.arange(x.start, x.stop, device=device) if isinstance(x, range) else constant(x, device) for x in self
        )
        return [x.view([-1 if each == dim else 1 for each in range(4)]) for dim, x in enumerate(lists)]


class Kind(IntEnum):
    """What a mask does to all pairs of a query and a key in a tile, for all heads."""

    EMPTY = 0  # All are hidden: False, or below `hiding_bound`.
    FULL = 1  # All are True, or 0.
    CAUSAL = 2  # Those are hidden whose key comes after their query, and the others are as in FULL.
    BIASED = 3  # All are above half of `hiding_bound`, but the numbers must be read.
    MIXED = 4  # This is always right.


def hiding_bound(dtype: torch.dtype) -> float:
    """A float mask hides a key with any number below this, such as `-inf` or `finfo.min`.

    Beside a key in sight, such a key has no weight. A query that sees no key gets zeros if they are hidden by False or
    `-inf`. If the numbers are finite it gets what one process computes: for `finfo.min`, the mean of all values.
    """
    return max(-2 / torch.finfo(torch.promote_types(dtype, torch.float32)).eps, torch.finfo(dtype).min / 2)


class Mask(ABC):
    """A mask that is read in tiles. True means "may attend", and numbers are added to the scores."""

    table: Table | None = None  # `survey.table_of` keeps it here, unless the mask knows it already.

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """`shape` is `[batch or 1, heads or 1, queries, keys]`."""
        self.shape, self.dtype, self.device = tuple(shape), dtype, device

    @abstractmethod
    def read(self, tile: Tile) -> Tensor:
        """A plain tensor of four dims that broadcasts to the tile. Attention does not write to it.

        Along a dim in which the mask has size 1, the tile's positions are to be ignored.
        """

    def classify(self, size: int) -> Tensor:
        """The `Kind` of each square of `size` queries and keys, as integers of shape `[batch or 1, rows, columns]`.

        The last squares may be cut short. Attention asks once, for at most 512 x 512 squares. It then reads the MIXED
        ones once, and so finds causal edges, windows and documents for itself.
        """
        return torch.full((1, *(math.ceil(length / size) for length in self.shape[2:])), Kind.MIXED, device="cpu")


@dataclass(frozen=True)
class Score:
    """Pointwise steps between the scaled product and the mask, such as a cap or a learned bias.

    `function(scores, tile, *biases, *tables)` gets a tile's scores, in at least float32, and gives new ones. It runs
    on plain tensors in both passes, and autograd differentiates it. So it must write to none of its arguments, and get
    each tensor that needs a gradient as one of them. The tensors here may be plain or DTensors.
    """

    function: Callable[..., Tensor]
    biases: Sequence[Tensor] = ()  # They broadcast to the scores, and the function gets the tile's part, in four dims.
    tables: Sequence[Tensor] = ()  # They have any shape, and the function gets them whole.
    applies_mask: bool = False  # The function hides keys itself. The mask then only tells which tiles to skip.

"""Which rank holds which elements. Pure arithmetic: no process group is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.distributed.tensor import Placement, Replicate

from meshfold._cache import cached_property
from meshfold._torch import dtensor
from meshfold.mesh.index_set import IndexSet

SMALL_BYTES = 1 << 16


def _chunk(indices: range, parts: int, which: int) -> range:
    length = -(-len(indices) // parts)
    return indices[which * length : (which + 1) * length]


class Cut(NamedTuple):
    """How one mesh dim divides what the mesh dims before it left of a tensor dim."""

    mesh_dim: int
    ranks: int
    split_factor: int
    lengths: tuple[int, ...] = ()  # as in `Layout`

    def given_lengths(self, length: int) -> tuple[int, ...]:
        """Those of the ranks' pieces, if they are not what `torch.chunk` gives."""
        return self.lengths if sum(self.lengths) * self.split_factor == length else ()

    def share(self, length: int, rank: int) -> IndexSet:
        if lengths := self.given_lengths(length):
            starts = (piece * sum(lengths) + sum(lengths[:rank]) for piece in range(self.split_factor))
            return IndexSet.of(range(start, start + lengths[rank]) for start in starts)
        if self.split_factor == 1:
            return IndexSet.of([_chunk(range(length), self.ranks, rank)])
        if length and length % self.split_factor == 0:
            period = length // self.split_factor
            return IndexSet.of([_chunk(range(period), self.ranks, rank)]).repeated(period, self.split_factor)
        pieces = (_chunk(range(length), self.split_factor, piece) for piece in range(self.split_factor))
        return IndexSet.of(_chunk(piece, self.ranks, rank) for piece in pieces)


@lru_cache(maxsize=4096)
def held(length: int, cuts: tuple[Cut, ...], coordinate: tuple[int, ...]) -> IndexSet:
    """What the rank at `coordinate` holds of a dim. Nested is not flat: 7 over 2 x 3 gives 2, 2, 0, 1, 1, 1."""
    if len(cuts) == 1:
        return cuts[0].share(length, coordinate[cuts[0].mesh_dim])
    own = IndexSet.of([range(length)])
    for cut in cuts:
        own = own.pick(cut.share(own.size, coordinate[cut.mesh_dim]))
    return own


@lru_cache(maxsize=4096)
def shard_lengths(length: int, cuts: tuple[Cut, ...]) -> frozenset[int]:
    """Under nested strided cuts, the first rank need not hold the most, nor the last the least."""
    lengths = {length}
    for cut in cuts:
        lengths = {cut.share(each, rank).size for each in lengths for rank in range(cut.ranks)}
    return frozenset(lengths)


@dataclass(frozen=True)
class Layout:
    """All that every rank knows alike about a distributed tensor."""

    mesh_shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    strided_means_order: bool = False
    # For a caller who holds local pieces, on a mesh of one dim: a dim as long as all of these is cut into them.
    # They are empty if the pieces are equally long, and None on any other mesh.
    lengths: tuple[int, ...] | None = None

    @staticmethod
    def alone(shape: Sequence[int], dtype: torch.dtype) -> "Layout":
        """The layout of a tensor on no mesh."""
        return Layout((), (), tuple(shape), dtype)

    def beside(self, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype) -> "Layout":
        """The layout of another tensor on the same mesh."""
        return Layout(self.mesh_shape, tuple(placements), tuple(shape), dtype, lengths=self.lengths)

    @cached_property
    def cuts(self) -> tuple[tuple[Cut, ...], ...]:
        """For each tensor dim, the mesh dims that divide it. Those with one rank divide nothing."""
        cuts: list[list[Cut]] = [[] for _ in self.shape]
        for mesh_dim, (placement, ranks) in enumerate(zip(self.placements, self.mesh_shape, strict=True)):
            if ranks > 1 and (sharding := dtensor.sharding(placement)):
                cuts[sharding[0]].append(Cut(mesh_dim, ranks, sharding[1], self.lengths or ()))
        return tuple(map(tuple, cuts))

    @property
    def sharding_mesh_dims(self) -> set[int]:
        return {cut.mesh_dim for cuts in self.cuts for cut in cuts}

    @property
    def is_pending(self) -> bool:
        return any(placement.is_partial() for placement in self.placements)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def held(self, dim: int, coordinate: tuple[int, ...]) -> IndexSet:
        return held(int(self.shape[dim]), self.cuts[dim], coordinate)

    def local_shape(self, coordinate: tuple[int, ...]) -> tuple[int, ...]:
        pairs = zip(map(int, self.shape), self.cuts, strict=True)
        return tuple([held(length, cuts, coordinate).size if cuts else length for length, cuts in pairs])

    @property
    def largest_shard(self) -> int:
        return math.prod(max(lengths) for lengths in map(shard_lengths, self.shape, self.cuts))

    @property
    def is_uneven(self) -> bool:
        return any(len(lengths) > 1 for lengths in map(shard_lengths, self.shape, self.cuts))

    @property
    def has_given_lengths(self) -> bool:
        """Then DTensor does not know where its elements lie."""
        return any(cut.given_lengths(n) for n, cuts in zip(self.shape, self.cuts, strict=True) for cut in cuts)

    @property
    def has_empty_shard(self) -> bool:
        return any(0 in lengths for lengths in map(shard_lengths, self.shape, self.cuts))

    def placed(self, placements: Sequence[Placement]) -> "Layout":
        return Layout(
            self.mesh_shape, tuple(placements), self.shape, self.dtype, self.strided_means_order, self.lengths
        )

    def resized(self, dim: int, length: int) -> "Layout":
        return replace(self, shape=(*self.shape[:dim], length, *self.shape[dim + 1 :]))

    def settled(self) -> "Layout":
        """This layout once its `Partial` shares are reduced."""
        return self.placed([Replicate() if placement.is_partial() else placement for placement in self.placements])

    @property
    def is_small_partial(self) -> bool:
        return self.is_pending and self.nbytes <= SMALL_BYTES

    def for_user(self) -> "Layout":
        """The layout in which to hand out a result. A small one is never `Partial`, so any one rank can read it."""
        return self.settled() if self.is_small_partial else self

    def replicated(self) -> "Layout":
        return self.placed([Replicate()] * len(self.placements))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"

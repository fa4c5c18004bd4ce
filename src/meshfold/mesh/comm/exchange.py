"""Fetch elements along one dim by global index: pieces, halos and shifts. Only what changes hands is sent.

The gradient is the same exchange run backward, which adds up what several ranks had fetched.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from meshfold.kernel.targets import memory
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate, mechanism
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet

IndexSets = Callable[[Coordinate], Sequence[IndexSet]]  # of a rank: one for each of its tensors
_Segment = tuple[range, Tensor]  # a run of global indices, and its elements


class _Hop(NamedTuple):
    mesh_dim: int | None  # None is the default process group
    sent: list[IndexSet]
    received: list[IndexSet]


def _hop(
    mesh_dim: int | None,
    peers: Sequence[Coordinate],
    own: Coordinate,
    held: dict[Any, IndexSet],
    wanted: dict[Any, IndexSet],
) -> Iterator[_Hop]:
    """Nothing if no element changes hands, which all peers see alike."""
    everything = IndexSet.union(held[peer] for peer in peers)
    if any(wanted[peer] & everything != wanted[peer] & held[peer] for peer in peers):
        sent = [held[own] & wanted[peer] if peer != own else IndexSet(()) for peer in peers]
        yield _Hop(mesh_dim, sent, [held[peer] & wanted[own] if peer != own else IndexSet(()) for peer in peers])


def _hops(group: Group, held: dict[Coordinate, IndexSet], wanted: dict[Coordinate, IndexSet]) -> Iterator[_Hop]:
    own = group.comm.coordinate
    # A rank outside the group cannot tell whether anything changes hands here, so it must not share the collective.
    if len(group.mesh_dims) > 1 and group.size == math.prod(group.comm.shape) and (everyone := group.comm.world()):
        yield from _hop(None, everyone, own, held, wanted)
        return
    # No process group spans several mesh dims, and making one would involve ranks outside the mesh.
    for step, mesh_dim in enumerate(group.mesh_dims):
        later = group.mesh_dims[step + 1 :]

        def along(mesh_dims: tuple[int, ...], coordinate: Coordinate) -> list[Coordinate]:
            return Group(group.comm, mesh_dims).coordinates(coordinate)

        passing = {
            each: IndexSet.union(held[source] for source in along((mesh_dim,), each))
            & IndexSet.union(wanted[target] for target in along(later, each))
            for each in held
        }
        yield from _hop(mesh_dim, along((mesh_dim,), own), own, held, passing)
        held = passing


def _segments(sets: Sequence[IndexSet], tensors: Sequence[Tensor], dim: int) -> list[_Segment]:
    pairs = zip(sets, tensors, strict=True)
    return [each for part, x in pairs for each in zip(part.runs, x.split([*map(len, part.runs)], dim), strict=True)]


def _assembled(part: IndexSet, segments: Sequence[_Segment], dim: int, like: Tensor) -> Tensor:
    """A new tensor for `part`, with sums where segments overlap and zeros where there is none."""
    found: list[tuple[int, Tensor]] = []
    starts = list(itertools.accumulate(map(len, part.runs), initial=0))
    for indices, x in segments:
        for n in part.overlapping(indices):
            run = part.runs[n]
            common = range(max(run.start, indices.start), min(run.stop, indices.stop))
            found.append(
                (starts[n] + common.start - run.start, x.narrow(dim, common.start - indices.start, len(common)))
            )
    tiles, overlaps, end = [], [], 0
    for start, x in sorted(found, key=lambda each: each[0]):
        if start > end:
            tiles.append(like.new_zeros(resized(like, dim, start - end)))
        covered = min(max(end - start, 0), x.shape[dim])
        overlaps += [(start, x.narrow(dim, 0, covered))] if covered else []
        tiles.append(x.narrow(dim, covered, x.shape[dim] - covered))
        end = max(end, start + x.shape[dim])
    if part.size > end or not tiles:
        tiles.append(like.new_zeros(resized(like, dim, part.size - end)))
    result = memory.joined(tiles, dim)
    for start, x in overlaps:
        result.narrow(dim, start, x.shape[dim]).add_(x)
    return result


class Exchange:
    """From tensors that hold `held` along `dim` to new ones that cover `wanted`, in one collective.

    No index is held twice. What no rank holds comes as zeros; so may what `needed` leaves out of `wanted`.
    """

    def __init__(
        self, group: Group, dim: int, held: IndexSets, wanted: IndexSets, needed: IndexSets | None = None
    ) -> None:
        self._comm, self._dim = group.comm, dim
        self._held, self.wanted = held(group.comm.coordinate), wanted(group.comm.coordinate)
        having, needing = (
            {c: IndexSet.union(sets(c)) for c in group.coordinates()} for sets in (held, needed or wanted)
        )
        self._hops = list(_hops(group, having, needing))
        self.most_needed = max(part.size for part in needing.values())  # by one rank

    def __call__(self, group: Group, *tensors: Tensor) -> Sequence[Tensor]:
        return group.carry(self.carry, tensors)

    @property
    def changes_nothing(self) -> bool:
        return not self._hops and list(self._held) == list(self.wanted)

    @mechanism("exchange")
    def carry(self, tensors: Sequence[Tensor], back: bool, at_hand: Sequence[_Segment] = ()) -> list[Tensor]:
        """`at_hand` has elements that no rank is said to hold, since all have them."""
        dim, like = self._dim, tensors[0]
        segments = _segments(self.wanted if back else self._held, tensors, dim)
        for hop in reversed(self._hops) if back else self._hops:
            sent, received = (hop.received, hop.sent) if back else (hop.sent, hop.received)
            if math.prod(resized(like, dim, 1)) or hop.mesh_dim is None:
                pieces = [_assembled(part, segments, dim, like) for part in sent]
                shapes = [resized(like, dim, part.size) for part in received]
                segments += _segments(received, wire.exchange(pieces, shapes, self._comm, hop.mesh_dim), dim)
        segments += at_hand
        return [_assembled(part, segments, dim, like) for part in (self._held if back else self.wanted)]

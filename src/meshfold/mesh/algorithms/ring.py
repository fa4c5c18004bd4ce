"""Work on pairs of a query and a key, where the ranks of a group each hold a run of both.

A `Schedule` says who computes what in each step. What a step needs travels during the one before, and its results go
back during the one after.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.mesh.algorithms.schedule import Schedule, Step, Task
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism

Tensors = Sequence[Tensor]


def rows_of(tensors: Tensors, held: range, wanted: range) -> list[Tensor]:
    """Positions are along the last dim but one."""
    return [x.narrow(-2, wanted.start - held.start if wanted else 0, len(wanted)) for x in tensors]


class Results(NamedTuple):
    """What the work gives for each query, or for each key."""

    blank: Callable[[int], Tensors]  # for so many positions, before any work
    absorb: Callable[[Tensors, Tensors], None]  # the second into the first


@dataclass
class Side:
    """A run of queries or of keys: what the work reads of them, and what it has given so far."""

    span: range
    inputs: Tensors
    kind: Results
    _results: Tensors | None = None
    _blank_from: dict[int | None, int] = field(default_factory=dict)  # by row, where no result has come yet

    def read(self, span: range) -> list[Tensor]:
        return rows_of(self.inputs, self.span, span)

    def add(self, span: range, new: Tensors, row: int | None = None) -> None:
        """`new` is given away. `row` picks one entry of the first dim."""
        if not span:
            return
        is_blank = all(
            span.start >= end for each, end in self._blank_from.items() if row is None or each in (row, None)
        )
        self._blank_from[row] = max(self._blank_from.get(row, 0), span.stop)
        if self._results is None and span == self.span and row is None and not torch.is_grad_enabled():
            self._results = new
            return
        so_far = [x if row is None else x[row : row + 1] for x in rows_of(self.results(), self.span, span)]
        if is_blank and not torch.is_grad_enabled():
            for part, first in zip(so_far, new, strict=True):
                part.copy_(first)
        else:
            self.kind.absorb(so_far, new)

    def results(self, as_they_are: bool = False) -> Tensors:
        """Unless `as_they_are`, in the dtypes of the blank ones."""
        if self._results is None:
            self._results = self.kind.blank(len(self.span))
        elif not as_they_are:
            self._results = [x.to(like.dtype) for x, like in zip(self._results, self.kind.blank(0), strict=True)]
        return self._results

    def elsewhere(self, span: range, inputs: Tensors) -> "Side":
        return Side(span, inputs, self.kind)


class _Loan(NamedTuple):
    """A run of queries (side 0) or of keys (side 1) that one rank holds, and another works on."""

    peer: int
    side: int
    span: range


def _awaited(loans: Sequence[_Loan], like: Sequence[Tensors]) -> list[wire.Awaited]:
    return [
        wire.Awaited(peer, (*x.shape[:-2], len(span), x.shape[-1]), x.dtype)
        for peer, side, span in loans
        for x in like[side]
    ]


def world_ranks(group: Group) -> tuple[list[int], int | None]:
    """The number of each rank in the process group that serves `group`, and that one's mesh dim."""
    if len(group.mesh_dims) > 1 and (world := group.comm.world()):
        return [*map(world.index, group.coordinates())], None
    return [*range(group.size)], group.mesh_dims[0]


@dataclass(frozen=True)
class Ring:
    """Its group is one mesh dim, or else the whole world. With a `stride`, that is so many rings, interleaved."""

    group: Group
    schedule: Schedule
    stride: int = 1
    anchor: Tensor | None = None  # given if autograd follows the work: an empty tensor that needs a gradient

    @property
    def _rank(self) -> int:
        return self.group.rank // self.stride

    @mechanism("ring")
    def _start(
        self, leaving: Sequence[tuple[int, Tensor]], coming: Sequence[wire.Awaited], device: torch.device
    ) -> Callable[[], Tensors]:
        ranks, mesh_dim = world_ranks(self.group)
        ring = ranks[self.group.rank % self.stride :: self.stride]
        leaving, coming = [(ring[to], x) for to, x in leaving], [x._replace(source=ring[x.source]) for x in coming]
        return wire.start_passing(leaving, coming, device, len(ranks), self.group.comm, mesh_dim)

    def _pass_on(
        self, leaving: Sequence[tuple[int, Tensor]], coming: Sequence[wire.Awaited], device: torch.device
    ) -> Callable[[], Tensors]:
        if self.anchor is None:
            return self._start(leaving, coming, device)
        leaving = [*leaving, (self._rank, self.anchor)]
        ends = (
            [wire.Awaited(to, x.shape, x.dtype) for to, x in leaving],
            [*coming, wire.Awaited(self._rank, self.anchor.shape, self.anchor.dtype)],
        )

        def move(tensors: Tensors, back: bool) -> Tensors:
            return self._start([*zip((x.source for x in ends[back]), tensors, strict=True)], ends[not back], device)()

        arrived = self.group.carry(move, [x for _, x in leaving])[:-1]
        return lambda: arrived

    def _loans(self, step: Step) -> tuple[list[_Loan], list[_Loan]]:
        """What this rank lends in a step, and what it borrows."""
        lent, borrowed, own = [], [], self._rank
        for worker, jobs in enumerate(step):
            for task, *owners in jobs:
                for side, (owner, span) in enumerate(zip(owners, (task.queries, task.keys), strict=True)):
                    if owner == own != worker:
                        lent.append(_Loan(worker, side, span))
                    elif worker == own != owner:
                        borrowed.append(_Loan(owner, side, span))
        return lent, borrowed

    def _send_inputs(self, step: Step, sides: Sequence[Side]) -> Callable[[], Tensors]:
        lent, borrowed = self._loans(step)
        leaving = [(peer, x) for peer, side, span in lent for x in sides[side].read(span)]
        return self._pass_on(leaving, _awaited(borrowed, [x.inputs for x in sides]), sides[0].inputs[0].device)

    def _take_step(
        self, step: Step, arrived: list[Tensor], sides: Sequence[Side], work: Callable[[Task, Side, Side], None]
    ) -> list[tuple[int, Tensor]]:
        """Gives the results for what was borrowed, each with its owner. It empties `arrived`, to free that early."""
        results = []
        for task, *owners in step[self._rank]:
            pair = [
                side if owner == self._rank else side.elsewhere(span, [arrived.pop(0) for _ in side.inputs])
                for side, owner, span in zip(sides, owners, (task.queries, task.keys), strict=True)
            ]
            work(task, *pair)
            for owner, guest in zip(owners, pair, strict=True):
                results += [] if owner == self._rank else [(owner, x) for x in guest.results()]
        return results

    def _return_results(
        self, step: Step, results: Sequence[tuple[int, Tensor]], sides: Sequence[Side]
    ) -> Callable[[], None]:
        """Gives a function that takes in those which come back."""
        blanks, (lent, _) = [side.kind.blank(0) for side in sides], self._loans(step)
        if not (blanks[1] or any(job.query_owner != worker for worker, jobs in enumerate(step) for job in jobs)):
            return lambda: None
        arrival = self._pass_on(results, _awaited(lent, blanks), sides[0].inputs[0].device)

        def take_in() -> None:
            arrived = iter(arrival())
            for _, side, span in lent:
                sides[side].add(span, [next(arrived) for _ in blanks[side]])

        return take_in

    def run(self, queries: Side, keys: Side, work: Callable[[Task, Side, Side], None]) -> None:
        """`work` adds its results to the two sides. Afterwards, this rank's own have those of all ranks."""
        sides, steps = (queries, keys), self.schedule.steps
        if steps:
            self.group.comm.announce(queries.inputs[0], world_ranks(self.group)[1])
        arrivals = (self._send_inputs(step, sides) for step in steps)
        coming, returning = next(arrivals, None), list[Callable[[], None]]()
        work(self.schedule.at_home[self._rank], queries, keys)
        for step in steps:
            assert coming
            arrived, coming = [*coming()], next(arrivals, None)
            results = self._take_step(step, arrived, sides, work)
            while returning:
                returning.pop()()
            returning.append(self._return_results(step, results, sides))
            del results
        while returning:
            returning.pop()()

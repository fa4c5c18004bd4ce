"""Work on pairs of a query and a key, where the ranks of a group each hold a run of both.

In each step, every rank hears from the one a fixed distance before it. Mostly it gets keys for its own queries. If it
would idle, it gets that rank's queries for its own keys instead. What a step needs travels during the one before.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.mesh.comm import wire
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism

Tensors = Sequence[Tensor]

_SLACK = 0.02  # of the mean load; a rank that is closer to it neither helps nor is helped


class Task(NamedTuple):
    queries: range = range(0)
    keys: range = range(0)
    pairs: int = 0


class Step(NamedTuple):
    distance: int
    fetching: list[Task]  # of each rank: its own queries, with the other's keys
    helping: list[Task]  # the other's queries, with its own keys


def schedule(
    queries: Sequence[range], keys: Sequence[range], seen: Callable[[range, range], Task], fewest_keys: float
) -> list[Step]:
    """The steps in which any rank has work. Queries travel only to meet at least `fewest_keys` keys."""
    size, everything = len(queries), range(keys[0].start, max(each.stop for each in keys))
    tasks = {
        (rank, other): task
        for rank, reach in enumerate(seen(each, everything).keys for each in queries)
        for other, held in enumerate(keys)
        if held.start < reach.stop and reach.start < held.stop and (task := seen(queries[rank], held)).pairs
    }
    loads = [0] * size
    for (rank, _), task in tasks.items():
        loads[rank] += task.pairs
    mean, steps = sum(loads) / size, [Step(n, [Task()] * size, [Task()] * size) for n in range(size)]
    for rank, other in sorted(tasks, key=lambda pair: -abs(pair[0] - pair[1])):
        task = tasks[rank, other]
        spare = min(task.pairs, loads[rank] - mean, mean - loads[other])
        if spare > min(_SLACK * mean, task.pairs / 4) and len(task.keys) >= fewest_keys:
            kept = round(len(task.queries) * (1 - spare / task.pairs))
            task, given = seen(task.queries[:kept], task.keys), seen(task.queries[kept:], task.keys)
            steps[(other - rank) % size].helping[other] = given
            loads[rank], loads[other] = loads[rank] - given.pairs, loads[other] + given.pairs
        steps[(rank - other) % size].fetching[rank] = task
    return [step for step in steps[1:] if any(task.pairs for task in (*step.fetching, *step.helping))]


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

    def read(self, span: range) -> list[Tensor]:
        return rows_of(self.inputs, self.span, span)

    def add(self, span: range, new: Tensors, row: int | None = None) -> None:
        """`new` is given away. `row` picks one entry of the first dim."""
        if self._results is None and span == self.span and row is None and not torch.is_grad_enabled():
            self._results = new
        elif span:
            so_far = rows_of(self.results(), self.span, span)
            self.kind.absorb(so_far if row is None else [x[row : row + 1] for x in so_far], new)

    def results(self, as_they_are: bool = False) -> Tensors:
        """Unless `as_they_are`, in the dtypes of the blank ones."""
        if self._results is None:
            self._results = self.kind.blank(len(self.span))
        elif not as_they_are:
            self._results = [x.to(like.dtype) for x, like in zip(self._results, self.kind.blank(0), strict=True)]
        return self._results

    def elsewhere(self, span: range, inputs: Tensors) -> "Side":
        return Side(span, inputs, self.kind)


def _shapes(like: Tensors, span: range) -> list[tuple[int, ...]]:
    return [(*x.shape[:-2], len(span), x.shape[-1]) for x in like]


@dataclass(frozen=True)
class Ring:
    """Its group is one mesh dim, or else the whole world."""

    group: Group
    steps: Sequence[Step]
    anchor: Tensor | None = None  # given if autograd follows the work: an empty tensor that needs a gradient

    @mechanism("ring")
    def _start(self, distance: int, tensors: Tensors, shapes: Sequence[Sequence[int]]) -> Callable[[], Tensors]:
        group, coordinates = self.group, self.group.coordinates()
        world = group.comm.world() if len(group.mesh_dims) > 1 else None
        to, source = ((group.rank + each) % group.size for each in (distance, -distance))
        peers = (world.index(coordinates[to]), world.index(coordinates[source])) if world else (to, source)
        return wire.start_passing(
            tensors, shapes, *peers, group.size, group.comm, None if world else group.mesh_dims[0]
        )

    def _pass_on(self, distance: int, tensors: Tensors, shapes: Sequence[Sequence[int]]) -> Callable[[], Tensors]:
        if self.anchor is None:
            return self._start(distance, tensors, shapes)
        both = [*shapes, self.anchor.shape], [x.shape for x in (*tensors, self.anchor)]

        def move(tensors: Tensors, back: bool) -> Tensors:
            return self._start(-distance if back else distance, tensors, both[back])()

        arrived = self.group.carry(move, [*tensors, self.anchor])[:-1]
        return lambda: arrived

    def _send_inputs(self, step: Step, queries: Side, keys: Side) -> Callable[[], Tensors]:
        own, after = self.group.rank, (self.group.rank + step.distance) % self.group.size
        leaving = [*keys.read(step.fetching[after].keys), *queries.read(step.helping[after].queries)]
        coming = _shapes(keys.inputs, step.fetching[own].keys) + _shapes(queries.inputs, step.helping[own].queries)
        return self._pass_on(step.distance, leaving, coming)

    def _return_results(self, step: Step, guests: tuple[Side, Side], queries: Side, keys: Side) -> Callable[[], None]:
        """Gives a function that takes in those which come back."""
        after, of_keys = (self.group.rank + step.distance) % self.group.size, keys.kind.blank(0)
        if not (of_keys or any(task.pairs for task in step.helping)):
            return lambda: None
        lent_keys, lent_queries = step.fetching[after].keys, step.helping[after].queries
        coming = _shapes(of_keys, lent_keys) + _shapes(queries.kind.blank(0), lent_queries)
        arrival = self._pass_on(-step.distance, [*guests[1].results(), *guests[0].results()], coming)

        def take_in() -> None:
            arrived = arrival()
            keys.add(lent_keys, arrived[: len(of_keys)])
            queries.add(lent_queries, arrived[len(of_keys) :])

        return take_in

    def _take_step(
        self, step: Step, arrived: Tensors, queries: Side, keys: Side, work: Callable[[Task, Side, Side], None]
    ) -> tuple[Side, Side]:
        fetching, helping = step.fetching[self.group.rank], step.helping[self.group.rank]
        guest_keys = keys.elsewhere(fetching.keys, arrived[: len(keys.inputs)])
        guest_queries = queries.elsewhere(helping.queries, arrived[len(keys.inputs) :])
        work(fetching, queries, guest_keys)
        work(helping, guest_queries, keys)
        guest_keys.inputs = guest_queries.inputs = ()
        return guest_queries, guest_keys

    def run(self, queries: Side, keys: Side, work: Callable[[Task, Side, Side], None]) -> None:
        """`work` adds its results to the two sides. Afterwards, this rank's own have those of all ranks."""
        if self.steps:
            self.group.comm.announce(queries.inputs[0], None if self.group.mesh_dims[1:] else self.group.mesh_dims[0])
        arrivals = (self._send_inputs(step, queries, keys) for step in self.steps)
        coming, returning = next(arrivals, None), list[Callable[[], None]]()
        work(Task(queries.span, keys.span), queries, keys)
        for step in self.steps:
            assert coming
            arrived, coming = coming(), next(arrivals, None)
            guests = self._take_step(step, arrived, queries, keys, work)
            del arrived
            while returning:
                returning.pop()()
            returning.append(self._return_results(step, guests, queries, keys))
            del guests
        while returning:
            returning.pop()()

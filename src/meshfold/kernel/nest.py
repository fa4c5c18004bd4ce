"""Pass 5: build the loop nest of a scheduled stage. Folds become tile reductions and merges of states.

Tensor accesses are still symbolic here; `indexing` turns them into addresses.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from meshfold.folds import Fold
from meshfold.kernel import fold_code
from meshfold.kernel.ir import Node, in_rounds, node, rewrite
from meshfold.kernel.schedule import Dim, Mode, Schedule


@dataclass(frozen=True, eq=False)
class Slot:
    """A place for one value for each iteration of the `private` loops."""

    dtype: torch.dtype
    private: tuple[Dim, ...] = ()

    def read(self) -> Node:
        return node("read", self.dtype, attr=self)


@dataclass(frozen=True)
class Loop:
    dim: Dim
    body: tuple["Statement", ...]
    serial: bool = False  # even if the dim is parallel


@dataclass(frozen=True)
class Declare:
    slots: tuple[Slot, ...]


@dataclass(frozen=True)
class Update:
    """Set slots all at once. While every loop of `over` is at its start, `first` is used instead of `values`."""

    slots: tuple[Slot, ...]
    values: tuple[Node, ...]
    first: tuple[Node, ...] = ()
    over: tuple[Dim, ...] = ()


@dataclass(frozen=True)
class Reduce:
    """One pass over a tile: each slot gets the result of its `reduce` node."""

    results: tuple[tuple[Slot, Node], ...]
    tile: tuple[Dim, ...]
    prefetch: int


@dataclass(frozen=True)
class Write:
    results: tuple[tuple[int, Node], ...]


Statement = Loop | Declare | Update | Reduce | Write
Body = tuple[Statement, ...]


def _inside(dims: Sequence[Dim], *body: Statement) -> Body:
    for dim in reversed(dims):
        body = (Loop(dim, body),)
    return body


def _reads(slots: Sequence[Slot]) -> tuple[Node, ...]:
    return tuple(slot.read() for slot in slots)


class _Round:
    """Folds that need nothing of each other, and so share their passes over the data."""

    def __init__(self, schedule: Schedule, folds: Sequence[Fold], inputs: Sequence[Sequence[Node]]) -> None:
        self.schedule, self.folds, self.inputs = schedule, folds, inputs
        _, self.merging, tile = schedule.levels()
        self.tile = tuple(dim for dim in tile if dim.reduced)
        self.kept = [dim for dim in (*self.merging, *tile) if not dim.reduced]
        self.kept_vector = [dim for dim in tile if not dim.reduced]
        self.identity = tuple(part for fold in folds for part in fold_code.identity(fold))

    def build(self) -> tuple[Body, tuple[Slot, ...]]:
        """The statements, and the slots that hold the parts of all states after them."""
        states = self._slots(self.kept)
        if not self.merging or self.merging[0].mode is not Mode.PARALLEL:
            return (Declare(states), *self._fold_tiles(states, self.merging)), states
        chunk, *inner = self.merging
        shares = self._slots([chunk, *self.kept])
        body = (
            Declare(shares),
            Loop(chunk, self._fold_tiles(shares, inner)),
            Declare(states),
            Loop(chunk, _inside(self.kept, self._merge(states, _reads(shares), [chunk])), serial=True),
        )
        return body, states

    def _slots(self, private: Sequence[Dim]) -> tuple[Slot, ...]:
        return tuple(Slot(part.dtype, tuple(private)) for part in self.identity)

    def _fold_tiles(self, states: tuple[Slot, ...], loops: Sequence[Dim]) -> Body:
        passes, lifted = self._lift()
        merge = self._merge(states, lifted, [dim for dim in loops if dim.reduced])
        start = _inside(self.kept, Update(states, self.identity))
        return *start, *_inside([*loops, *self.kept_vector], *passes, merge)

    def _lift(self) -> tuple[list[Reduce], tuple[Node, ...]]:
        lifted = [
            part for fold, args in zip(self.folds, self.inputs, strict=True) for part in fold_code.lift(fold, args)
        ]
        rounds = in_rounds(lifted, "reduce")
        done: dict[Node, Node] = {}
        passes = []
        for reductions in rounds:
            slots = [Slot(each.dtype) for each in reductions]
            prefetch = self.schedule.prefetch_distance if reductions is rounds[-1] else 0
            passes.append(Reduce(tuple(zip(slots, rewrite(reductions, done.get), strict=True)), self.tile, prefetch))
            done.update(zip(reductions, _reads(slots), strict=True))
        return passes, rewrite(lifted, done.get)

    def _merge(self, states: tuple[Slot, ...], new: tuple[Node, ...], over: Sequence[Dim]) -> Update:
        merged: list[Node] = []
        for fold in self.folds:
            parts = slice(len(merged), len(merged) + len(fold.identity()))
            merged += fold_code.merge(fold, _reads(states[parts]), new[parts])
        return Update(states, tuple(merged), new, tuple(over))


def build_nest(schedule: Schedule) -> Body:
    schedule.check()
    stage = schedule.stage
    shared, merging, tile = schedule.levels()
    finished: dict[Node, tuple[Slot, ...]] = {}

    def resolve(each: Node) -> Node | None:
        return finished[each.args[0]][each.attr].read() if each.op == "part" else None

    body: list[Statement] = []
    for folds in in_rounds((value for _, value in stage.writes), "fold"):
        statements, slots = _Round(schedule, [f.attr for f in folds], [rewrite(f.args, resolve) for f in folds]).build()
        body += statements
        for fold in folds:
            size = len(fold.attr.identity())
            finished[fold], slots = slots[:size], slots[size:]

    per_row: list[tuple[int, Node]] = []
    per_element: list[tuple[int, Node]] = []
    for access, value in stage.writes:
        strides = zip(stage.accesses[access].strides, stage.reduced, strict=True)
        spans_reduced = any(reduced and stride != 0 for stride, reduced in strides)
        (per_element if spans_reduced else per_row).append((access, rewrite([value], resolve)[0]))
    if per_row:
        body += _inside([dim for dim in (*merging, *tile) if not dim.reduced], Write(tuple(per_row)))
    if per_element:
        body += _inside([*merging, *tile], Write(tuple(per_element)))
    return _inside(shared, *body)

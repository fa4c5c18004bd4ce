"""Pass 5: build the loop nest of a scheduled stage. Folds become tile reductions and merges of states.

Tensor accesses are still symbolic here; `indexing` turns them into addresses.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from meshfold.folds import TypedFold
from meshfold.kernel.frontend import fold_code
from meshfold.kernel.ir.kinds import TILE_REDUCTIONS, Kind
from meshfold.kernel.ir.loops import BLOCKS, THREADS, Dim, Mode
from meshfold.kernel.ir.nodes import Node, Slot, in_rounds, rewrite, walk
from meshfold.kernel.ir.statements import (
    Await,
    Body,
    Combine,
    Commit,
    Declare,
    Fetch,
    Loop,
    Multiply,
    Reduce,
    Share,
    Statement,
    Update,
    Write,
    inside,
    reads,
)
from meshfold.kernel.passes.mma import factors
from meshfold.kernel.passes.schedule import Loops, Producer, ScheduleError


def _own(dims: Sequence[Dim]) -> tuple[Dim, ...]:
    """The loops that one GPU thread runs through."""
    return tuple(dim for dim in dims if not dim.mode.is_hardware)


class _Round:
    """Folds that need nothing of each other, and so share their passes over the data and their synchronisation."""

    def __init__(self, loops: Loops, folds: Sequence[TypedFold], inputs: Sequence[Sequence[Node]]) -> None:
        self.loops, self.folds, self.inputs = loops, tuple(folds), inputs
        self.tile = tuple(dim for dim in loops.tile if dim.reduced)
        self.kept = [dim for dim in (*loops.merging, *loops.tile) if not dim.reduced]
        self.kept_vector = [dim for dim in loops.tile if not dim.reduced]
        self.identity = fold_code.identities(folds)
        self.states = self._slots(self.kept)

    def build(self) -> Body:
        """Afterwards, `states` hold the parts of all folds."""
        merging = self.loops.merging
        if self.loops.matrix:
            return Declare(self.states), *self._multiply_tiles(self.loops.matrix.loops)
        if not merging or not (merging[0].reduced and merging[0].mode is Mode.PARALLEL):
            return Declare(self.states), *self._fold_tiles(self.states, merging)
        chunk, *inner = merging
        shares = self._slots([chunk, *self.kept])
        return (
            Declare(shares),
            Loop(chunk, self._fold_tiles(shares, inner)),
            Declare(self.states),
            *inside(self.kept, Update(self.states, self.identity)),
            Loop(chunk, inside(self.kept, self._merge(self.states, reads(shares), [chunk])), serial=True),
        )

    def _slots(self, private: Sequence[Dim]) -> tuple[Slot, ...]:
        return tuple(Slot(part.dtype, _own(private)) for part in self.identity)

    def _fold_tiles(self, states: tuple[Slot, ...], loops: Sequence[Dim]) -> Body:
        passes, lifted = self._lift()
        merge = self._merge(states, lifted, [dim for dim in _own(loops) if dim.reduced])
        start = inside(self.kept, Update(states, self.identity))
        return *start, *inside([*loops, *self.kept_vector], *passes, merge)

    def _multiply_tiles(self, tile: Sequence[Dim]) -> Body:
        matrix, product = self.loops.matrix, factors(self.loops.stage)
        assert matrix
        if not product or not product.fits(*(min(dim.axes()) for dim in (matrix.rows, matrix.columns))):
            raise ScheduleError(
                "mma needs a stage whose one fold sums the product of two float16 or two bfloat16 values, "
                "one of which does not change along the columns, and the other not along the rows"
            )
        left, right = product.oriented(min(matrix.rows.axes()))
        outer = [dim for dim in self.loops.merging if dim not in tile]
        return inside(outer, Multiply(self.states[0], left, right, product.dtype))  # slots start as zero

    def _lift(self) -> tuple[list[Reduce], tuple[Node, ...]]:
        pairs = zip(self.folds, self.inputs, strict=True)
        lifted = [part for fold, args in pairs for part in fold_code.lift(fold, args)]
        rounds = in_rounds(lifted, lambda each: each.op in TILE_REDUCTIONS)
        counts = [each for each in rounds[0] if each.op is Kind.COUNT] if len(rounds) > 1 else []
        if counts and all(each.op is not Kind.REDUCE for each in rounds[0]):  # counting is not worth a pass
            rounds = [[each for each in rounds[0] if each not in counts], [*rounds[1], *counts], *rounds[2:]]
        done: dict[Node, Node] = {}
        passes = []
        for reductions in rounds:
            slots = tuple(Slot(each.dtype) for each in reductions)
            prefetch = self.loops.prefetch_distance if reductions is rounds[-1] else 0
            passes.append(Reduce(slots, rewrite(reductions, done.get), self.tile, prefetch))
            done.update(zip(reductions, reads(slots), strict=True))
        return passes, rewrite(lifted, done.get)

    def _merge(self, states: tuple[Slot, ...], new: tuple[Node, ...], over: Sequence[Dim]) -> Update:
        return Update(states, fold_code.merge_all(self.folds, reads(states), new), new, tuple(over))


def _reading(body: Body, value: Node, slot: Slot) -> Body:
    def swap(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return rewrite(nodes, {value: slot.read()}.get)

    def changed(each: Statement) -> Statement:
        if isinstance(each, Loop):
            return replace(each, body=tuple(map(changed, each.body)))
        if isinstance(each, Update):
            return replace(each, values=swap(each.values), first=swap(each.first))
        return replace(each, values=swap(each.values)) if isinstance(each, Reduce | Write) else each

    return tuple(map(changed, body))


def _fetched_as(producer: Producer, loops: Loops, inner: Sequence[Dim]) -> torch.dtype | None:
    """The dtype in memory, if the producer is a load that each GPU thread can best copy for itself."""
    if not (loops.on_gpu and producer.value.op is Kind.LOAD) or loops.matrix:
        return None
    unopened = loops.order[loops.order.index(producer.loop) + 1 if producer.loop else 0 :]
    if producer.shared and any(dim.mode in THREADS and dim not in inner for dim in unopened):
        return None
    dtype, strides = loops.stage.accesses[producer.value.index]
    fastest = loops.vector or next((dim for dim in loops.order if dim.mode is Mode.THREAD_X), None)
    is_coalesced = fastest is not None and [strides[axis] for axis in fastest.axes()] == [1]
    if loops.vector:
        return dtype if loops.whole_vectors and is_coalesced else None
    return dtype if is_coalesced or not producer.shared else None


def _overlapped(fetch: Fetch, loops: Sequence[Dim], body: Body, reading: Body) -> Body:
    """All copies start at once. If it can, the first pass then starts on each step as soon as that has arrived."""
    place = next(n for n, (old, new) in enumerate(zip(body, reading, strict=True)) if old != new)
    first = reading[place]
    if not (loops and isinstance(first, Loop) and first.dim is loops[0] and first.dim.mode is Mode.SERIAL):
        return *inside(loops, fetch), Commit(), Await(), *reading
    copying = Loop(first.dim, (*inside(loops[1:], fetch), Commit()))
    return copying, *reading[:place], replace(first, body=(Await(first.dim), *first.body)), *reading[place + 1 :]


def _with_producer(body: Body, producer: Producer, loops: Loops, is_there: bool) -> Body:
    """Wherever the producer's loop uses its value, compute that first, and read it from a slot."""
    if not is_there:
        return tuple(
            replace(each, body=_with_producer(each.body, producer, loops, each.dim is producer.loop))
            if isinstance(each, Loop)
            else each
            for each in body
        )
    deciding = loops.deciding(producer.value)
    inner = [dim for dim in deciding if not producer.loop or loops.order.index(dim) > loops.order.index(producer.loop)]
    by_block = tuple(dim for dim in deciding if dim.mode in THREADS or (dim in inner and dim.mode not in BLOCKS))
    if stored_as := _fetched_as(producer, loops, inner):  # no two threads share a place, so none waits for another
        by_block = tuple(dim for dim in loops.order if dim.mode in THREADS or dim in by_block)
    slot = Slot(producer.value.dtype, by_block if producer.shared else _own(inner), producer.shared, stored_as)
    if (reading := _reading(body, producer.value, slot)) == body:
        return body
    if stored_as and producer.shared:
        return Declare((slot,)), *_overlapped(Fetch(slot, producer.value), inner, body, reading)
    if stored_as:
        return Declare((slot,)), *inside(inner, Fetch(slot, producer.value)), *reading
    if producer.shared:
        return Share(slot, producer.value), *reading
    return Declare((slot,)), *inside(inner, Update((slot,), (producer.value,))), *reading


def build_nest(loops: Loops) -> Body:
    stage, inner = loops.stage, (*loops.merging, *loops.tile)
    finished: dict[Node, tuple[Slot, ...]] = {}

    def resolve(each: Node) -> Node | None:
        return finished[each.args[0]][each.index].read() if each.op is Kind.PART else None

    def spans_reduced(access: int) -> bool:
        return any(
            stride != 0 for stride, each in zip(stage.accesses[access].strides, stage.reduced, strict=True) if each
        )

    def written(dims: Sequence[Dim], writes: dict[int, Node], only_if: Slot | None) -> Body:
        return inside(dims, Write(tuple(writes), rewrite(writes.values(), resolve), only_if)) if writes else ()

    per_element = {access: value for access, value in stage.writes if spans_reduced(access)}
    per_row = {access: value for access, value in stage.writes if access not in per_element}
    rounds, used_everywhere = stage.fold_rounds(), set(walk(per_element.values()))
    body: list[Statement] = []
    owner = None
    for folds in rounds:
        current = _Round(loops, [each.fold for each in folds], [rewrite(fold.args, resolve) for fold in folds])
        body += current.build()
        if any(dim.reduced and dim.mode.is_hardware for dim in inner):
            owner = Slot(torch.int32, tuple(dim for dim in _own(current.kept) if dim.mode is not Mode.VECTOR))
            everywhere = folds is not rounds[-1] or not used_everywhere.isdisjoint(folds)
            body += Declare((owner,)), Combine(current.folds, current.states, owner, everywhere)
        slots = iter(current.states)
        finished |= {each: tuple(next(slots) for _ in each.fold.identity()) for each in folds}
    body += written([dim for dim in inner if not dim.reduced], per_row, owner)
    body += written(inner, per_element, None)

    nest, order = inside(loops.shared, *body), list(walk(dict(stage.writes).values()))
    for producer in sorted(loops.producers, key=lambda each: -order.index(each.value)):  # consumers first
        nest = _with_producer(nest, producer, loops, producer.loop is None)
    return nest

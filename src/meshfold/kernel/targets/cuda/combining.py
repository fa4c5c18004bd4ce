"""Merge states across the threads of a block, and then across the blocks of a grid.

The threads or blocks that differ only along reduced loops are the *members* of one merge. Those that differ along
kept loops form independent *groups*. States are merged in an order that only the launch's shape decides.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch

from meshfold.kernel.frontend import fold_code
from meshfold.kernel.ir.instructions import Effect, Opcode, Operand, Value
from meshfold.kernel.ir.kinds import Primitive
from meshfold.kernel.ir.loops import BLOCKS, THREADS, Dim, Mode, fixed_extent
from meshfold.kernel.ir.nodes import Slot
from meshfold.kernel.ir.statements import Body, Combine, Loop, reads
from meshfold.kernel.passes.indexing import Lowering
from meshfold.kernel.passes.iteration import Point
from meshfold.kernel.targets.cuda.program import Scratch

WARP = 32

States = Sequence[Sequence[Value]]  # variables: for each step of the grouped loops, one for each part


class Grid(Protocol):
    """The threads and blocks of a kernel, and the memory that they share."""

    bound: dict[Mode, Dim]
    scratch: list[Scratch]

    def flat(self, modes: Sequence[Mode]) -> tuple[Operand, Operand]: ...
    def length(self, mode: Mode) -> Operand: ...
    def shared(self, key: object, dtype: torch.dtype, size: Operand) -> Value: ...
    def barrier(self) -> None: ...


class _Team(NamedTuple):
    member: Operand
    members: Operand
    group: Operand
    groups: Operand


def _combines(body: Body) -> Iterator[Combine]:
    for each in body:
        yield from _combines(each.body) if isinstance(each, Loop) else [each] if isinstance(each, Combine) else []


class Combiner:
    def __init__(self, lowering: Lowering, grid: Grid, body: Body) -> None:
        self._lowering, self._grid, self._build = lowering, grid, lowering.build
        reduced = {mode for mode, dim in grid.bound.items() if dim.reduced}
        self._threads, self._blocks = (
            _Team(*grid.flat([m for m in modes if m in reduced]), *grid.flat([m for m in modes if m not in reduced]))
            for modes in (THREADS, BLOCKS)
        )
        self._across_grid = not reduced.isdisjoint(BLOCKS)
        length = grid.length(Mode.THREAD_X)
        self._by_warps = Mode.THREAD_X in reduced and isinstance(length, int) and length % WARP == 0
        self.persistent = self._across_grid and any(each.everywhere for each in _combines(body))
        self._allocated: dict[object, Value] = {}

    def combine(self, combine: Combine, point: Point) -> None:
        """Each step of a serial kept loop enters the merge anew. The steps of grouped loops enter it together."""
        lowering, private = self._lowering, combine.owner.private
        grouped = [dim for dim in private if dim.mode is Mode.GROUP]

        def enter(dims: Sequence[Dim], point: Point) -> None:
            if dims:
                with self._build.loop(dims[0].name, 0, point.bound(dims[0])) as index:
                    return enter(dims[1:], replace(point, known={**point.known, dims[0]: index}))
            steps = itertools.product(*(range(fixed_extent(dim) or 1) for dim in grouped))
            known = {**point.known, **({lowering.vector: 0} if lowering.vector else {})}
            points = [replace(point, known=known | dict(zip(grouped, step, strict=True))) for step in steps]
            states = [
                [self._copy(lowering.read(slot, each, pinned=True)) for slot in combine.states] for each in points
            ]
            owner = self._build.pinned(Primitive.CAST, torch.int32, self._merge(combine, states, point), vector=False)
            for each, state in zip(points, states, strict=True):
                for slot, value in zip((*combine.states, combine.owner), (*state, owner), strict=True):
                    lowering.write(slot, value, each)
            return None

        enter([dim for dim in private if dim not in grouped], point)

    def _merge(self, combine: Combine, states: States, point: Point) -> Value:
        """Gives whether this is the thread that writes the result."""
        self._across_block(combine, states)
        owner = self._is_zero(self._threads.member)
        if self._across_grid:
            owner = self._build.pure(Primitive.AND, torch.bool, owner, self._across_blocks(combine, states, point))
        if combine.everywhere:
            self._broadcast_in_block(combine, states)
        return owner

    # Small steps

    def _copy(self, value: Value) -> Value:
        return self._build.pinned(Opcode.COPY, value.dtype, value, vector=value.vector, mutable=True)

    def _is_zero(self, index: Operand) -> Value:
        return self._build.pure(Primitive.EQ, torch.bool, index, 0)

    def _number(self, *digits: tuple[Operand, Operand]) -> tuple[Operand, Operand]:
        """One index and count from several, the first of them outermost."""
        index: Operand = 0
        count: Operand = 1
        for digit, base in digits:
            index = self._build.add(self._build.mul(index, base), digit)
            count = self._build.mul(count, base)
        return index, count

    def _merge_with(self, combine: Combine, states: States, others: States) -> None:
        lowering = self._lowering
        for state, other in zip(states, others, strict=True):
            left, right = (
                [Slot(x.dtype, (lowering.vector,) if x.vector and lowering.vector else ()) for x in state] for _ in "lr"
            )
            lowering.storage.update(zip((*left, *right), (*state, *other), strict=True))
            lowering.assign(left, fold_code.merge_all(combine.folds, reads(left), reads(right)), lowering.root)

    def _map(self, states: States, op: Opcode, *args: Operand) -> States:
        return [[self._build.pinned(op, x.dtype, x, *args, vector=x.vector) for x in state] for state in states]

    def _set(self, states: States, values: States) -> None:
        for variable, value in zip(itertools.chain(*states), itertools.chain(*values), strict=True):
            self._build.do(Effect.ASSIGN, variable, value)

    # Buffers have a slot for each place, with room for the grouped steps and the lanes. Each part has its own.

    def _buffers(
        self, states: States, places: Operand, make: Callable[[int, torch.dtype, Operand], Value]
    ) -> list[Value]:
        room = len(states) * (self._lowering.lanes if states[0][0].vector else 1)
        return [make(n, x.dtype, self._build.mul(places, room)) for n, x in enumerate(states[0])]

    def _place(self, states: States, place: Operand, step: int) -> tuple[Operand, ...]:
        lanes = self._lowering.lanes if states[0][0].vector else 1
        offset = self._number((place, 1), (step, len(states)), (0, lanes))[0]
        return (offset, 1, lanes) if states[0][0].vector else (offset,)

    def _store(self, buffers: Sequence[Value], place: Operand, states: States) -> None:
        for step, state in enumerate(states):
            offset, *lanes = self._place(states, place, step)
            for buffer, x in zip(buffers, state, strict=True):
                self._build.do(Effect.STORE, buffer, offset, x, *lanes)

    def _load(self, buffers: Sequence[Value], place: Operand, like: States, op: Opcode = Opcode.LOAD) -> States:
        return [
            [
                self._build.pinned(op, each.dtype, each, *self._place(like, place, step), vector=like[0][0].vector)
                for each in buffers
            ]
            for step in range(len(like))
        ]

    def _global(self, key: object, prefix: str, dtype: torch.dtype, size: Operand, zeroed: bool = False) -> Value:
        """Once for each key, however many copies of a loop's body ask."""
        if key not in self._allocated:
            self._allocated[key] = buffer = self._build.value(prefix, dtype, scope=self._build.scopes[0])
            self._grid.scratch.append(Scratch(buffer, size, zeroed))
        return self._allocated[key]

    # A block

    def _across_block(self, combine: Combine, states: States) -> None:
        """Shuffles within each warp, then a tree in shared memory. Member 0 ends up with the result."""
        build, team = self._build, self._threads
        width = WARP if self._by_warps else 1
        if self._by_warps:
            with build.loop("halving", 0, WARP.bit_length() - 1) as halving:
                self._merge_with(
                    combine, states, self._map(states, Opcode.SHUFFLE_DOWN, build.shift_right(WARP // 2, halving))
                )
        if (count := build.div(team.members, width)) == 1:
            return
        member = build.div(team.member, width)
        place, places = self._number((team.group, team.groups), (member, count))
        buffers = self._buffers(states, places, lambda n, *each: self._grid.shared((combine, "tree", n), *each))
        self._grid.barrier()  # an earlier merge may still be reading
        with build.when(self._is_zero(build.mod(team.member, width))):
            self._store(buffers, place, states)
        with build.loop("level", 0, build.pure(Opcode.CEIL_LOG2, build.index_dtype, count)) as level:
            self._grid.barrier()
            step = build.shift_left(1, level)
            leads = self._is_zero(build.mod(team.member, build.mul(step, 2 * width)))
            with build.when(
                build.pure(
                    Primitive.AND,
                    torch.bool,
                    leads,
                    build.pure(Primitive.LT, torch.bool, build.add(member, step), count),
                )
            ):
                self._merge_with(combine, states, self._load(buffers, build.add(place, step), states))
                self._store(buffers, place, states)

    def _broadcast_in_block(self, combine: Combine, states: States) -> None:
        team = self._threads
        if self._by_warps and team.members == WARP:
            self._set(states, self._map(states, Opcode.SHUFFLE_FIRST))
        elif team.members != 1:
            buffers = self._buffers(
                states, team.groups, lambda n, *each: self._grid.shared((combine, "result", n), *each)
            )
            self._grid.barrier()
            with self._build.when(self._is_zero(team.member)):
                self._store(buffers, team.group, states)
            self._grid.barrier()
            self._set(states, self._load(buffers, team.group, states))

    # The grid

    def _entrance(self, combine: Combine, point: Point) -> tuple[Operand, Operand]:
        """Which copy of the buffers this entrance uses, and how many there are.

        Blocks that never wait may be many entrances apart, so each entrance has its own. Those of a persistent
        kernel are at most one apart: two copies, used in turn, spare a barrier after the reading.
        """
        if not self.persistent:
            serial = (dim for dim in self._lowering.loops.order if dim in point.known and not dim.mode.is_hardware)
            return self._number(*((point.known[dim], point.bound(dim)) for dim in serial))
        if (combine, "turn") not in self._allocated:
            self._allocated[combine, "turn"] = self._build.top_variable(0)
        turn = self._allocated[combine, "turn"]
        current = self._build.pinned(Opcode.COPY, torch.int64, turn, vector=False)
        self._build.do(Effect.ASSIGN, turn, self._build.sub(1, current))
        return current, 2

    def _across_blocks(self, combine: Combine, states: States, point: Point) -> Value:
        """Gives whether this is the block that writes the result."""
        build, threads, blocks = self._build, self._threads, self._blocks
        entrance, group, thread = (
            self._entrance(combine, point),
            (blocks.group, blocks.groups),
            (threads.group, threads.groups),
        )

        def place(block: Operand) -> tuple[Operand, Operand]:
            return self._number(entrance, group, (block, blocks.members), thread)

        work = self._buffers(states, place(0)[1], lambda n, *each: self._global((combine, "work", n), "work", *each))
        which, count = group if self.persistent else self._number(entrance, group)
        semaphore = self._global((combine, "semaphores"), "semaphores", torch.int32, count, zeroed=True), which
        with build.when(self._is_zero(threads.member)):
            self._store(work, place(blocks.member)[0], states)
        if self.persistent:
            build.do(Effect.SYNCHRONIZE_GRID, *semaphore, blocks.members, blocks.member)
            writes = self._is_zero(blocks.member)
        else:
            writes = build.pinned(Opcode.ARRIVE, torch.bool, *semaphore, blocks.members, vector=False)

        all_merge = combine.everywhere and not self._lowering.loops.broadcasts
        with build.when(1 if all_merge else writes):
            identity = self._lowering.evaluate(fold_code.identities(combine.folds), point)
            self._set(
                states, [[self._lowering.spread(x) if states[0][0].vector else x for x in identity]] * len(states)
            )
            with build.loop("turn", 0, build.ceil_div(blocks.members, threads.members)) as turn:
                block = self._number((turn, 1), (threads.member, threads.members))[0]
                with build.when(build.pure(Primitive.LT, torch.bool, block, blocks.members)):
                    self._merge_with(combine, states, self._load(work, place(block)[0], states, Opcode.LOAD_FRESH))
            self._across_block(combine, states)
        if combine.everywhere and not all_merge:
            result, results = self._number(entrance, group, thread)
            buffers = self._buffers(
                states, results, lambda n, *each: self._global((combine, "result", n), "work", *each)
            )
            with build.when(build.pure(Primitive.AND, torch.bool, writes, self._is_zero(threads.member))):
                self._store(buffers, result, states)
            build.do(Effect.SYNCHRONIZE_GRID, *semaphore, blocks.members, blocks.member)
            self._set(states, self._load(buffers, result, states, Opcode.LOAD_FRESH))
        return writes

"""Lower a loop nest for a GPU.

Every thread must reach every barrier. So a loop that holds one runs its full length on all threads, and the
conditions for being in range gather in a predicate, which guards only the statements that hold none.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from meshfold.kernel.ir.instructions import Allocate, Effect, Operand, Value
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.loops import BLOCKS, THREADS, Dim, Mode, fixed_extent
from meshfold.kernel.ir.nodes import Node, Slot, walk
from meshfold.kernel.ir.statements import (
    Await,
    Body,
    Combine,
    Commit,
    Declare,
    Fetch,
    Loop,
    Multiply,
    Share,
    Statement,
    contains,
)
from meshfold.kernel.passes.indexing import Lowering
from meshfold.kernel.passes.iteration import Point
from meshfold.kernel.passes.schedule import Loops, ScheduleError
from meshfold.kernel.passes.stage import Stage
from meshfold.kernel.targets.cuda.combining import Combiner
from meshfold.kernel.targets.cuda.program import GridProgram, Scratch

_MOST_LOCAL_BYTES = 1 << 13  # for one thread's buffer; one far larger does not fit in registers anyway


def _check(loops: Loops) -> None:
    across_grid = [dim for dim in loops.order if dim.reduced and dim.mode in BLOCKS]
    serial = [dim for dim in loops.order if dim.reduced and not dim.mode.is_hardware]
    if parallel := [dim for dim in loops.order if dim.mode is Mode.PARALLEL]:
        raise ScheduleError(f"{parallel[0].name} is parallel, which is for CPU threads; bind it to threads or blocks")
    if across_grid and serial and not (loops.tile_start or loops.matrix):
        raise ScheduleError(
            f"{serial[0].name} is reduced serially and {across_grid[0].name} across the grid; "
            "rfactor the loops that each thread reduces first"
        )
    if loops.matrix and tuple(loops.order[-4:]) != loops.matrix.loops:
        raise ScheduleError("the four loops of an mma tile must stay innermost, and in their order")
    if loops.matrix and any(each.loop in loops.matrix.loops for each in loops.producers):
        raise ScheduleError("compute_at needs a loop outside the mma tile")


class GridLowering(Lowering):
    def __init__(self, loops: Loops, body: Body, index_dtype: torch.dtype) -> None:
        super().__init__(loops, index_dtype)
        self.bound = {dim.mode: dim for dim in loops.order if dim.mode.is_hardware}
        self.shared_bytes: Operand = 0
        self.scratch: list[Scratch] = []
        self._shared_at: dict[object, Operand] = {}
        self._combiner = Combiner(lowering=self, grid=self, body=body)

    def flat(self, modes: Sequence[Mode]) -> tuple[Operand, Operand]:
        """This thread's or block's number among those that differ only along `modes`, and their count."""
        index: Operand = 0
        count: Operand = 1
        for mode in (mode for mode in modes if mode in self.bound):
            index = self.build.add(index, self.build.mul(self.root.hardware(mode), count))
            count = self.build.mul(count, self.length(mode))
        return index, count

    def length(self, mode: Mode) -> Operand:
        return self.build.max(self.root.bound(self.bound[mode]), 1) if mode in self.bound else 1

    def shared(self, key: object, dtype: torch.dtype, size: Operand) -> Value:
        """A pointer to shared memory, which is set aside once for each key."""
        build = self.build
        if key not in self._shared_at:
            self._shared_at[key] = self.shared_bytes
            padded = build.mul(build.ceil_div(build.mul(size, dtype.itemsize), 16), 16)
            self.shared_bytes = build.add(self.shared_bytes, padded)
        buffer = self.build.value("shared", dtype)
        self.build.scope.instructions.append(Allocate(buffer, size, self._shared_at[key]))
        return buffer

    def barrier(self) -> None:
        self.build.do(Effect.BARRIER)

    def body(self, statements: Body, point: Point) -> None:
        waiting: list[Statement] = []
        for statement in statements:
            if not (isinstance(statement, Declare) or contains((statement,), (Combine, Share))):
                waiting.append(statement)
                continue
            self._guarded(waiting, point)
            waiting = []
            match statement:
                case Loop(dim, body):
                    point.uniform_loop(dim, lambda inner, body=body: self.body(body, inner))  # type: ignore[misc]
                case Combine():
                    self._combiner.combine(statement, point)
                case Share():
                    self._share(statement, point)
                case _:
                    self.statement(statement, point)
        self._guarded(waiting, point)

    def _guarded(self, statements: Sequence[Statement], point: Point) -> None:
        if statements:
            with point.guarded() as inner:
                for statement in statements:
                    self.statement(statement, inner)

    def statement(self, statement: Statement, point: Point) -> None:
        build = self.build
        match statement:
            case Multiply():
                self._multiply(statement, point)
            case Fetch(slot, load):
                target, source = self.storage[slot], self.bases[load.index]
                places = target, self.slot_place(slot, point)[0], source, self.offset(load.index, point)
                build.do(Effect.COPY_ASYNC if slot.shared else Effect.COPY_NOW, *places, self.lanes)
            case Commit():
                build.do(Effect.COMMIT_COPIES)
            case Await(dim):
                later = build.sub(build.sub(point.extent(dim), 1), point.index(dim)) if dim else 0
                build.do(Effect.WAIT_FOR_COPIES, later)
            case _:
                super().statement(statement, point)

    def declare(self, slot: Slot, point: Point) -> None:
        if slot.shared:
            self.storage[slot] = self.shared(slot, slot.stored_as or slot.dtype, self.slot_size(slot))
            return
        if unknown := [dim.name for dim in slot.private if fixed_extent(dim) is None]:
            raise ScheduleError(f"each thread keeps a value for each step of {unknown[0]}, so it needs a fixed length")
        size = self.slot_size(slot)
        if isinstance(size, int) and size * slot.dtype.itemsize > _MOST_LOCAL_BYTES:
            raise ScheduleError(f"a thread's buffer of {size} values is beyond the limit of {_MOST_LOCAL_BYTES} bytes")
        super().declare(slot, point)

    def _share(self, share: Share, point: Point) -> None:
        """The producer has its own indices: neighbouring threads take elements that are neighbours in memory."""
        slot, build = share.slot, self.build
        reads = [self.stage.accesses[each.index] for each in walk([share.value]) if each.op is Kind.LOAD]
        adjacent = {axis for access in reads[:1] for axis, stride in enumerate(access.strides) if stride == 1}
        fastest_first = sorted(slot.private, key=lambda dim: bool(dim.axes() & adjacent))[::-1]
        size, (thread, threads) = self.slot_size(slot), self.flat(THREADS)
        buffer = self.storage[slot] = self.shared(share, slot.dtype, size)
        is_copy = share.value.op is Kind.LOAD and reads[0].dtype == slot.dtype != torch.bool

        def fill(inner: Point) -> None:
            offset = self.slot_place(slot, inner)[0]
            if is_copy:
                source = self.bases[share.value.index], self.offset(share.value.index, inner)
                self.build.do(Effect.COPY_ASYNC, buffer, offset, *source, 1)
            else:
                self.build.do(Effect.STORE, buffer, offset, *self.evaluate([share.value], inner))

        self.barrier()  # the last step's values may still be read
        with self.build.loop("fill", 0, build.ceil_div(size, threads)) as step:
            rest = build.add(build.mul(step, threads), thread)
            with self.build.when(self.build.pure(Primitive.LT, torch.bool, rest, size)):
                indices: dict[Dim, Operand] = {}
                for dim in fastest_first:
                    indices[dim], rest = (op(rest, self.root.bound(dim)) for op in (build.mod, build.div))
                for dim in self.loops.deciding(share.value):
                    indices.setdefault(dim, point.hardware(dim.mode) if dim.mode in BLOCKS else point.known.get(dim, 0))
                self.root.visit([(dim, indices[dim]) for dim in self.loops.order if dim in indices], fill)
        if is_copy:
            self.build.do(Effect.COMMIT_COPIES)
            self.build.do(Effect.WAIT_FOR_COPIES, 0)
        self.barrier()

    def _multiply(self, multiply: Multiply, point: Point) -> None:
        """Each lane gives 8 elements of the left tile and 4 of the right, at the places that the instruction fixes."""
        matrix, build, lane = self.loops.matrix, self.build, point.hardware(Mode.THREAD_X)
        assert matrix
        quad, depth = build.div(lane, 4), build.mul(build.mod(lane, 4), 2)

        def element(value: Node, across: Dim, index: Operand, further: int) -> Value:
            inner = replace(point, known={**point.known, across: index, matrix.depth: build.add(depth, further)})
            found = self.variable(0, torch.float32, False)
            axes = [self.loops.axes[min(dim.axes())] for dim in (across, matrix.depth)]
            checks = tuple(
                self.build.pure(Primitive.LT, torch.bool, inner.index(axis), inner.extent(axis)) for axis in axes
            )
            with replace(inner, unchecked=checks).guarded() as checked:
                self.build.do(Effect.ASSIGN, found, *self.evaluate([value], checked))
            return found

        left = [element(multiply.left, matrix.rows, build.add(quad, n & 2 and 8), n % 2 + n // 4 * 8) for n in range(8)]
        right = [element(multiply.right, matrix.columns, quad, n % 2 + n // 2 * 8) for n in range(4)]
        first = replace(point, known={**point.known, **dict.fromkeys(matrix.loops, 0)})
        place = self.storage[multiply.slot], self.slot_place(multiply.slot, first)[0]
        self.build.do(Effect.MULTIPLY_TILE, *place, *left, *right, attr=multiply.dtype)


def _has_narrow_data(stage: Stage) -> bool:
    """Whether all that is as large as the stage itself has at most 16 bits."""
    widths = [each.dtype.itemsize for each in stage.accesses if each.dtype and 0 not in each.strides]
    return max(widths, default=0) == 2


def lower_for_gpu(loops: Loops, body: Body, narrow_indices: bool) -> GridProgram:
    _check(loops)
    lowering = GridLowering(loops, body, torch.int32 if narrow_indices else torch.int64)
    lowering.body(body, lowering.root)
    grid, block = (tuple(map(lowering.length, modes)) for modes in (BLOCKS, THREADS))
    return GridProgram(
        **vars(lowering.program(4)),
        grid=grid,
        block=block,
        shared_bytes=lowering.shared_bytes,
        scratch=tuple(lowering.scratch),
        persistent=lowering._combiner.persistent,
        aligned=loops.whole_vectors,
        quick_exp=_has_narrow_data(loops.stage),
    )

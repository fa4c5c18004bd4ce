"""Pass 6: lower a loop nest to instructions. Accesses become addresses, masks and predicates."""

import math
from collections.abc import Sequence

import torch

from meshfold.kernel.ir.instructions import Allocate, Builder, Effect, Opcode, Operand, Program, Value
from meshfold.kernel.ir.kinds import ACCESSES, Kind, Primitive
from meshfold.kernel.ir.loops import Dim, Mode, fixed_extent
from meshfold.kernel.ir.nodes import Node, Slot, walk
from meshfold.kernel.ir.statements import Body, Declare, Fetch, Loop, Reduce, Statement, Update, Write, contains
from meshfold.kernel.passes.iteration import Point
from meshfold.kernel.passes.schedule import Loops


def _neutral(kind: Primitive, dtype: torch.dtype) -> float:
    if kind in (Primitive.MAX, Primitive.MIN):
        low, high = (
            (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        return low if kind is Primitive.MAX else high
    return 1 if kind is Primitive.MUL else 0


class Lowering:
    def __init__(self, loops: Loops, index_dtype: torch.dtype = torch.int64) -> None:
        self.loops, self.stage = loops, loops.stage
        self.build = Builder(index_dtype)
        self.vector, self.vector_axis = loops.vector, loops.vector_axis()
        self.lanes = (self.vector and fixed_extent(self.vector)) or 1
        self.storage: dict[Slot, Value] = {}

        # The order of `integers` and `reals` is the one in which `Launch` lists their values.
        self.integers: list[Value] = []
        self.reals: list[Value] = []
        sizes = [self._parameter(f"size{axis}", index_dtype) for axis in range(len(self.stage.reduced))]
        self.strides = [
            [
                self._parameter(f"stride{n}_{axis}") if known is None else known
                for axis, known in enumerate(access.strides)
            ]
            for n, access in enumerate(self.stage.accesses)
        ]
        self.bases = [
            Value(f"tensor{n}", access.dtype, False, self.build.scope) if access.dtype else self._parameter(f"start{n}")
            for n, access in enumerate(self.stage.accesses)
        ]
        self.scalars = [self._parameter(f"number{n}", dtype) for n, dtype in enumerate(self.stage.scalars)]
        extents = [(axis.reaches_limit and axis.limit) or size for axis, size in zip(loops.axes, sizes, strict=True)]
        whole = [each for each in loops.splits if loops.whole_vectors and each.inner is self.vector]
        self.root = Point(self.build, loops, extents, complete=frozenset(whole))

    def program(self, element_bytes: int) -> Program:
        """`element_bytes` is the width of the lanes on which most work is done."""
        return Program(
            buffers=tuple(base for base, access in zip(self.bases, self.stage.accesses, strict=True) if access.dtype),
            written=frozenset(self.bases[access] for access, _ in self.stage.writes),
            integers=tuple(self.integers),
            reals=tuple(self.reals),
            lanes=self.lanes,
            mask_dtype=torch.int64 if element_bytes == 8 else torch.int32,
            body=self.build.scope.instructions,
        )

    def _parameter(self, name: str, dtype: torch.dtype = torch.int64) -> Value:
        value = Value(name, dtype, False, self.build.scope)
        (self.reals if dtype.is_floating_point else self.integers).append(value)
        return value

    def body(self, statements: Body, point: Point) -> None:
        for statement in statements:
            self.statement(statement, point)

    def statement(self, statement: Statement, point: Point) -> None:
        match statement:
            case Loop(dim, body, serial):
                is_hot = contains(body, (Reduce, Write, Fetch))
                point.loop(dim, lambda inner: self.body(body, inner), serial, peel=is_hot)
            case Declare(slots):
                for slot in slots:
                    self.declare(slot, point)
            case Update():
                self._update(statement, point)
            case Reduce():
                self._reduce(statement, point)
            case Write(only_if=None):
                self._write_tensors(statement, point)
            case Write(only_if=Slot() as owner):
                with self.build.when(self.read(owner, point, pinned=True)):
                    self._write_tensors(statement, point)

    def _write_tensors(self, write: Write, point: Point) -> None:
        # A store rounds by itself.
        values = [
            each.args[0] if each.op is Primitive.ROUND and each.narrow_dtype == self.stage.accesses[n].dtype else each
            for n, each in zip(write.accesses, write.values, strict=True)
        ]
        for access, value in zip(write.accesses, self.evaluate(values, point), strict=True):
            lanes = self._lane_layout(access, point)
            value = self.spread(value) if lanes else value
            self.build.do(Effect.STORE, self.bases[access], self.offset(access, point), value, *lanes)

    # Tensors

    def offset(self, access: int, point: Point) -> Operand:
        """Summed from the outermost axis in, so that the part an outer loop decides is hoisted."""
        steps = [(axis, stride) for axis, stride in zip(self.loops.axes, self.strides[access], strict=True) if stride]
        steps.sort(key=lambda step: max(map(self.loops.order.index, step[0].loops())))
        offset: Operand = 0
        for axis, stride in steps:
            offset = self.build.add(offset, self.build.mul(point.index(axis), stride))
        return offset

    def _lane_layout(self, access: int, point: Point) -> tuple[Operand, ...]:
        """The stride between lanes and how many are in range; nothing if all lanes see one element."""
        if (
            point.scalar
            or self.vector is None
            or self.vector_axis is None
            or not self.strides[access][self.vector_axis]
        ):
            return ()
        return self.strides[access][self.vector_axis], point.extent(self.vector)

    def spread(self, value: Value) -> Value:
        return value if value.vector else self.build.pure(Opcode.SPLAT, value.dtype, value, vector=True)

    def evaluate(self, roots: Sequence[Node], point: Point, changing: Sequence[Slot] = ()) -> list[Value]:
        values: dict[Node, Value] = {}
        for each in walk(roots):
            args = [values[arg] for arg in each.args]
            if each.op is Kind.SCALAR:
                values[each] = self.scalars[each.index]
            elif each.op is Kind.READ:
                values[each] = self.read(each.slot, point, pinned=each.slot in changing)
            elif each.op in ACCESSES:
                lanes = self._lane_layout(each.index, point)
                place = self.bases[each.index], self.offset(each.index, point)
                op = Opcode.LOAD if each.op is Kind.LOAD else Opcode.POSITION
                values[each] = self.build.pure(op, each.dtype, *place, *lanes, vector=bool(lanes))
            elif each.op is Kind.CONST:
                values[each] = self.build.pure(Opcode.CONST, each.dtype, attr=each.literal)
            else:
                assert isinstance(each.op, Primitive)
                narrow = each.narrow_dtype if each.op is Primitive.ROUND else None
                args = [self.spread(arg) for arg in args] if any(arg.vector for arg in args) else args
                values[each] = self.build.pure(each.op, each.dtype, *args, attr=narrow)
        return [values[root] for root in roots]

    # Slots

    def _is_vector(self, slot: Slot) -> bool:
        return self.vector in slot.private

    def _in_memory(self, slot: Slot) -> bool:
        return slot.shared or slot.stored_as is not None or any(dim is not self.vector for dim in slot.private)

    def declare(self, slot: Slot, point: Point) -> None:
        if not self._in_memory(slot):
            self.storage[slot] = self.variable(0, slot.dtype, self._is_vector(slot))
            return
        self.storage[slot] = self.build.value("states", slot.stored_as or slot.dtype)
        self.build.scope.instructions.append(Allocate(self.storage[slot], self.slot_size(slot)))

    def slot_size(self, slot: Slot) -> Operand:
        size: Operand = 1
        for dim in slot.private:
            size = self.build.mul(size, self.root.bound(dim))
        return size

    def variable(self, initial: float, dtype: torch.dtype, vector: bool) -> Value:
        start = self.build.pure(Opcode.CONST, dtype, attr=initial)
        return self.build.pinned(
            Opcode.COPY, dtype, self.spread(start) if vector else start, vector=vector, mutable=True
        )

    def slot_place(self, slot: Slot, point: Point) -> tuple[Operand, ...]:
        offset: Operand = 0
        for dim in slot.private:
            offset = self.build.add(self.build.mul(offset, point.bound(dim)), point.index(dim))
        return (offset, 1, self.lanes) if self._is_vector(slot) else (offset,)

    def read(self, slot: Slot, point: Point, pinned: bool) -> Value:
        stored = self.storage[slot]
        if not self._in_memory(slot):
            return self.build.pinned(Opcode.COPY, slot.dtype, stored, vector=stored.vector) if pinned else stored
        emit = self.build.pinned if pinned else self.build.pure
        return emit(Opcode.LOAD, slot.dtype, stored, *self.slot_place(slot, point), vector=self._is_vector(slot))

    def assign(self, slots: Sequence[Slot], nodes: Sequence[Node], point: Point) -> None:
        for slot, value in zip(slots, self.evaluate(nodes, point, changing=slots), strict=True):
            self.write(slot, value, point)

    def write(self, slot: Slot, value: Value, point: Point) -> None:
        value = self.spread(value) if self._is_vector(slot) else value
        if self._in_memory(slot):
            offset, *lanes = self.slot_place(slot, point)
            self.build.do(Effect.STORE, self.storage[slot], offset, value, *lanes)
        else:
            self.build.do(Effect.ASSIGN, self.storage[slot], value)

    def _update(self, update: Update, point: Point) -> None:
        started: Operand = 0
        for dim in update.over:
            started = self.build.bit_or(started, point.index(dim))
        if isinstance(started, int):
            return self.assign(update.slots, update.values if started else update.first or update.values, point)
        with self.build.when(started, expected=False):
            self.assign(update.slots, update.first, point)
        with self.build.when(started):
            return self.assign(update.slots, update.values, point)

    # Tiles

    def _reduce(self, statement: Reduce, point: Point) -> None:
        """Each unrolled copy of the body has its own accumulators, so that the copies do not wait for each other.

        A GPU has other threads to run meanwhile, and few registers: there, one number accumulates all.
        """
        across_lanes, on_gpu = self.vector in statement.tile, self.loops.on_gpu
        unrolled = [dim for dim in statement.tile if dim.mode is Mode.UNROLL and not on_gpu]
        copies = math.prod(fixed_extent(dim) or 1 for dim in unrolled)
        keeps_lanes = bool(self.vector) and not (on_gpu and across_lanes)
        results = list(zip(statement.slots, statement.values, strict=True))
        counters = {slot: self.variable(0, torch.int64, False) for slot, each in results if each.op is Kind.COUNT}
        reductions = [(slot, each.combiner, each.args[0]) for slot, each in results if each.op is Kind.REDUCE]
        for slot, each in results:
            if each.op is Kind.FIRST:
                self._first(slot, each.args[0], statement.tile, point)
        if not reductions and not counters:
            return
        accumulators = {
            slot: [self.variable(_neutral(kind, slot.dtype), slot.dtype, keeps_lanes) for _ in range(copies)]
            for slot, kind, _ in reductions
        }
        emitted = 0

        def accumulate(inner: Point) -> None:
            nonlocal emitted
            live = inner.extent(self.vector) if self.vector and across_lanes else 1
            masked = across_lanes and live != self.lanes
            sources = [source for _, _, source in reductions]
            for (slot, kind, _), value in zip(reductions, self.evaluate(sources, inner), strict=True):
                value = self.spread(value) if self.vector else value
                if masked:
                    neutral = self.spread(self.build.pure(Opcode.CONST, slot.dtype, attr=_neutral(kind, slot.dtype)))
                    in_range = self.build.pure(Opcode.LANES_BELOW, torch.bool, live, vector=True)
                    value = self.build.pure(Primitive.SELECT, slot.dtype, in_range, value, neutral)
                if across_lanes and not keeps_lanes:
                    value = self.build.pure(Opcode.ACROSS_LANES, slot.dtype, value, attr=kind, vector=False)
                self._combine(accumulators[slot][emitted % copies], kind, value)
            for counter in counters.values():
                self._combine(counter, Primitive.ADD, live)
            if statement.prefetch and not masked:
                self._prefetch(sources, statement.prefetch, inner, emitted % copies * self.lanes)
            emitted += 1

        point.each(statement.tile, accumulate)
        self.storage.update(counters)
        for slot, kind, _ in reductions:
            total, *others = accumulators[slot]
            for other in others:
                self._combine(total, kind, other)
            self.storage[slot] = (
                self.build.pure(Opcode.ACROSS_LANES, slot.dtype, total, attr=kind, vector=False)
                if across_lanes and keeps_lanes
                else total
            )

    def _first(self, slot: Slot, source: Node, tile: Sequence[Dim], point: Point) -> None:
        """The first element of a tile, or zero for a GPU thread that has none."""
        across_lanes = self.vector in tile
        self.storage[slot] = self.variable(0, slot.dtype, bool(self.vector) and not across_lanes)

        def read(inner: Point) -> None:
            (value,) = self.evaluate([source], inner)
            if value.vector and across_lanes:  # `compute_at` keeps whole vectors
                value = self.build.pure(Opcode.FIRST_LANE, value.dtype, value, vector=False)
            self.build.do(Effect.ASSIGN, self.storage[slot], self.spread(value) if self.storage[slot].vector else value)

        point.visit(
            [(dim, point.hardware(dim.mode) if dim.mode.is_hardware else 0) for dim in tile], read, across_lanes
        )

    def _combine(self, accumulator: Value, kind: Primitive, value: Operand) -> None:
        combined = self.build.pinned(kind, accumulator.dtype, accumulator, value, vector=accumulator.vector)
        self.build.do(Effect.ASSIGN, accumulator, combined)

    def _prefetch(self, sources: Sequence[Node], distance: int, point: Point, unrolled: int) -> None:
        """Once for each cache line. `unrolled` elements come before this one in the loop's body."""
        axis = max(axis for axis, reduced in enumerate(self.stage.reduced) if reduced)
        for each in walk(sources):
            if each.op is not Kind.LOAD or self._lane_layout(each.index, point)[:1] != (1,):
                continue
            dtype, strides = self.stage.accesses[each.index]
            if dtype and 0 not in strides and unrolled * dtype.itemsize % 64 == 0:  # what is broadcast is cached
                step = self.build.mul(self.strides[each.index][axis], distance)
                ahead = self.build.add(self.offset(each.index, point), step)
                self.build.do(Effect.PREFETCH, self.bases[each.index], ahead)

"""Open a schedule's loops, and work out indices, extents and predicates inside them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce

import torch

from meshfold.kernel.ir.instructions import Builder, Opcode, Operand, Value
from meshfold.kernel.ir.kinds import Primitive
from meshfold.kernel.ir.loops import THREADS, Dim, LoopSplit, Merge, Mode, fixed_extent
from meshfold.kernel.passes.schedule import Loops


@dataclass(frozen=True)
class Point:
    """A place in the loop nest.

    Where a split does not divide its dim, the inner loop is shortened if the outer index is known by
    then, and guarded by a predicate if not. A vector keeps its length and masks the lanes beyond.
    """

    build: Builder
    loops: Loops
    axis_extents: Sequence[Operand]
    known: Mapping[Dim, Operand] = field(default_factory=dict)
    complete: frozenset[LoopSplit] = frozenset()  # splits whose inner part runs its full length here
    unchecked: tuple[Value, ...] = ()  # on a GPU, conditions for being in range that no branch has tested yet
    pinned: frozenset[Operand] = frozenset()  # indices that exist only under a branch which has tested them
    scalar: bool = False  # the vector's loop is open at one lane

    def index(self, dim: Dim) -> Operand:
        """For the vector's axis, the index of the first lane."""
        if dim in self.known:
            return self.known[dim]
        fate, build = dim.fate, self.build
        if isinstance(fate, LoopSplit):
            return build.add(build.mul(self.index(fate.outer), self._factor(fate)), self.index(fate.inner))
        assert isinstance(fate, Merge), f"loop {dim.name} is not open"
        divisor = self.extent(fate.inner)
        if self.loops.on_gpu or not all(map(self.loops.is_nested, self.loops.splits)):
            divisor = build.max(divisor, 1)  # a step that is out of range gets here too
        return (build.div if dim is fate.outer else build.mod)(self.index(fate.merged), divisor)

    def extent(self, dim: Dim) -> Operand:
        origin, build = dim.origin, self.build
        if isinstance(origin, int):
            return self.axis_extents[origin]
        if isinstance(origin, Merge):
            return build.mul(self.extent(origin.outer), self.extent(origin.inner))
        whole, factor = self.extent(origin.whole), self._factor(origin)
        if dim is origin.outer:
            return build.ceil_div(whole, factor)
        divides = isinstance(whole, int) and isinstance(factor, int) and whole % factor == 0
        if divides or origin in self.complete or not self.loops.is_nested(origin):
            return factor
        return build.min(factor, build.sub(whole, build.mul(self.index(origin.outer), factor)))

    def bound(self, dim: Dim) -> Operand:
        """An upper limit of `extent` that holds throughout the kernel."""
        origin, build = dim.origin, self.build
        if fixed := fixed_extent(dim):
            return fixed
        if isinstance(origin, int):
            return self.axis_extents[origin]
        if isinstance(origin, Merge):
            return build.mul(self.bound(origin.outer), self.bound(origin.inner))
        whole = self.bound(origin.whole)
        if origin.most_parts:
            return build.max(origin.factor, build.ceil_div(whole, origin.most_parts))
        return build.ceil_div(whole, origin.factor)

    def _factor(self, split: LoopSplit) -> Operand:
        if not split.most_parts:
            return split.factor
        return self.build.max(split.factor, self.build.ceil_div(self.extent(split.whole), split.most_parts))

    def each(self, dims: Sequence[Dim], body: Callable[["Point"], None]) -> None:
        """Emit `body` inside the loops `dims`."""
        if dims:
            self.loop(dims[0], lambda point: point.each(dims[1:], body))
        else:
            body(self)

    def loop(self, dim: Dim, body: Callable[["Point"], None], serial: bool = False, peel: bool = True) -> None:
        """Emit `body` inside one loop. With `peel`, whole vectors get a copy of it that has no masks."""
        if dim.mode is Mode.VECTOR:
            return self._enter(dim, 0, body)
        if dim.mode.is_hardware:
            return self.visit([(dim, self.hardware(dim.mode))], body, self.scalar)
        start: Operand = 0
        stop = self.extent(dim)
        if dim.mode in (Mode.UNROLL, Mode.GROUP) and isinstance(stop, int):
            for copy in range(stop):
                self._enter(dim, copy, body)
            return None
        if dim.mode is Mode.UNROLL and self.loops.on_gpu:  # only constant indices keep a buffer in registers
            for copy in range(fixed_extent(dim) or 0):
                if self._is_tested_inside(dim):
                    self._enter(dim, copy, body)
                else:
                    self.visit([(dim, copy)], body, self.scalar)
            return None
        if peel and (split := self._peelable(dim)):
            start = self.build.div(self.extent(split.whole), split.factor)
            with self.build.loop(dim.name, 0, start) as index:
                replace(self, complete=self.complete | {split})._enter(dim, index, body)
        with self.build.loop(dim.name, start, stop, dim.mode is Mode.PARALLEL and not serial) as index:
            return self._enter(dim, index, body)

    def _is_tested_inside(self, dim: Dim) -> bool:
        """A step that is out of range leaves no thread in range."""
        split = dim.origin
        if not isinstance(split, LoopSplit) or dim is not split.outer:
            return False
        return split.inner.mode in THREADS and self.loops.is_nested(split)

    def _peelable(self, dim: Dim) -> LoopSplit | None:
        split = dim.origin
        if (
            dim.mode is not Mode.SERIAL
            or not isinstance(split, LoopSplit)
            or dim is not split.outer
            or split.most_parts
        ):
            return None
        fixed = all(each.mode in (Mode.UNROLL, Mode.VECTOR, *THREADS) for each in split.inner.loops())
        return split if fixed and self.loops.is_nested(split) else None

    def hardware(self, mode: Mode) -> Value:
        return self.build.pure(Opcode.HARDWARE, self.build.index_dtype, attr=mode)

    def uniform_loop(self, dim: Dim, body: Callable[["Point"], None]) -> None:
        """Emit `body` inside a loop that all GPU threads run alike, in range or not."""
        if dim.mode.is_hardware:
            return body(self._at(dim, self.hardware(dim.mode)))
        if dim.mode is Mode.UNROLL:
            for copy in range(fixed_extent(dim) or 0):
                body(self._at(dim, copy))
            return None
        with self.build.loop(dim.name, 0, self.bound(dim)) as index:
            return body(self._at(dim, index))

    def visit(
        self, indices: Sequence[tuple[Dim, Operand]], body: Callable[["Point"], None], scalar: bool = True
    ) -> None:
        """Emit `body` for one step of each of these loops, if it is in range."""
        point = replace(self, scalar=scalar)
        for dim, index in indices:
            point = point._at(dim, index)
        with point.guarded() as checked:
            body(checked)

    @contextmanager
    def guarded(self) -> Iterator["Point"]:
        """A branch for the threads that are in range."""
        if not self.unchecked:
            yield self
            return
        with self.build.when(reduce(partial(self.build.pure, Primitive.AND, torch.bool), self.unchecked)):
            # Pinned under the guard, so that no load that uses them is hoisted out.
            pin = partial(self.build.pinned, Opcode.COPY, self.build.index_dtype, vector=False)
            known = {dim: x if x in self.pinned else pin(x) for dim, x in self.known.items()}
            yield replace(self, known=known, unchecked=(), pinned=frozenset(known.values()))

    def _at(self, dim: Dim, index: Operand) -> "Point":
        point, extent = replace(self, known={**self.known, dim: index}), self.extent(dim)
        always = isinstance(extent, int) and extent == self.bound(dim)
        checks = [] if always else [self.build.pure(Primitive.LT, torch.bool, index, extent)]
        return replace(point, unchecked=(*self.unchecked, *checks, *point._split_checks(dim)))

    def _enter(self, dim: Dim, index: Operand, body: Callable[["Point"], None]) -> None:
        point = replace(self, known={**self.known, dim: index})
        checks = tuple(point._split_checks(dim))
        with (replace(point, unchecked=checks) if checks or point.unchecked else point).guarded() as checked:
            body(checked)

    def _split_checks(self, dim: Dim) -> Iterator[Value]:
        """For the splits that `dim` completes, and whose loops do not stop in time by themselves."""
        for split in reversed(self.loops.splits):
            if not self.loops.is_nested(split) and dim in (loops := split.whole.loops()) and loops <= self.known.keys():
                yield self.build.pure(Primitive.LT, torch.bool, self.index(split.whole), self.extent(split.whole))

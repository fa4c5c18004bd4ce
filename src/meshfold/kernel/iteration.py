"""Open a schedule's loops, and work out indices, extents and predicates inside them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import torch

from meshfold.kernel.code import Builder, Operand
from meshfold.kernel.schedule import Dim, Merge, Mode, Schedule, Split, fixed_extent


@dataclass(frozen=True)
class Point:
    """A place in the loop nest.

    Where a split does not divide its dim, the inner loop is shortened if the outer index is known by
    then, and guarded by a predicate if not. A vector keeps its length and masks the lanes beyond.
    """

    build: Builder
    schedule: Schedule
    axis_extents: Sequence[Operand]
    known: Mapping[Dim, Operand] = field(default_factory=dict)
    complete: frozenset[Split] = frozenset()  # splits whose inner part runs its full length here

    def index(self, dim: Dim) -> Operand:
        """For the vector's axis, the index of the first lane."""
        if dim in self.known:
            return self.known[dim]
        fate, calculate = dim.fate, self.build.index
        if isinstance(fate, Split):
            return calculate(
                "add", calculate("mul", self.index(fate.outer), self._factor(fate)), self.index(fate.inner)
            )
        assert isinstance(fate, Merge), f"loop {dim.name} is not open"
        return calculate("div" if dim is fate.outer else "mod", self.index(fate.merged), self.extent(fate.inner))

    def extent(self, dim: Dim) -> Operand:
        origin, calculate = dim.origin, self.build.index
        if isinstance(origin, int):
            return self.axis_extents[origin]
        if isinstance(origin, Merge):
            return calculate("mul", self.extent(origin.outer), self.extent(origin.inner))
        whole, factor = self.extent(origin.whole), self._factor(origin)
        if dim is origin.outer:
            return calculate("ceil_div", whole, factor)
        divides = isinstance(whole, int) and isinstance(factor, int) and whole % factor == 0
        if divides or origin in self.complete or not self.schedule.is_nested(origin):
            return factor
        return calculate("min", factor, calculate("sub", whole, calculate("mul", self.index(origin.outer), factor)))

    def bound(self, dim: Dim) -> Operand:
        """An upper limit of `extent` that holds throughout the kernel."""
        origin, calculate = dim.origin, self.build.index
        if fixed := fixed_extent(dim):
            return fixed
        if isinstance(origin, int):
            return self.axis_extents[origin]
        if isinstance(origin, Merge):
            return calculate("mul", self.bound(origin.outer), self.bound(origin.inner))
        whole = self.bound(origin.whole)
        if origin.most_parts:
            return calculate("max", origin.factor, calculate("ceil_div", whole, origin.most_parts))
        return calculate("ceil_div", whole, origin.factor)

    def _factor(self, split: Split) -> Operand:
        if not split.most_parts:
            return split.factor
        return self.build.index(
            "max", split.factor, self.build.index("ceil_div", self.extent(split.whole), split.most_parts)
        )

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
        start: Operand = 0
        stop = self.extent(dim)
        if dim.mode is Mode.UNROLL and isinstance(stop, int):
            for copy in range(stop):
                self._enter(dim, copy, body)
            return None
        if peel and (split := self._peelable(dim)):
            start = self.build.index("div", self.extent(split.whole), split.factor)
            with self.build.loop(dim.name, 0, start) as index:
                replace(self, complete=self.complete | {split})._enter(dim, index, body)
        with self.build.loop(dim.name, start, stop, dim.mode is Mode.PARALLEL and not serial) as index:
            return self._enter(dim, index, body)

    def _peelable(self, dim: Dim) -> Split | None:
        split = dim.origin
        if dim.mode is not Mode.SERIAL or not isinstance(split, Split) or dim is not split.outer or split.most_parts:
            return None
        fixed = all(each.mode in (Mode.UNROLL, Mode.VECTOR) for each in split.inner.loops())
        return split if fixed and self.schedule.is_nested(split) else None

    def _enter(self, dim: Dim, index: Operand, body: Callable[["Point"], None]) -> None:
        known = {**self.known, dim: index}
        point = replace(self, known=known)
        with ExitStack() as guards:
            for split in reversed(self.schedule.splits):
                loops = split.whole.loops()
                if dim in loops and loops <= known.keys() and not self.schedule.is_nested(split):
                    whole = point.index(split.whole)
                    guards.enter_context(
                        self.build.when(self.build.pure("lt", torch.bool, whole, point.extent(split.whole)))
                    )
                    # Pinned under the guard, so that no load that uses it is hoisted out.
                    known[split.whole] = self.build.pinned("copy", torch.int64, whole, vector=False)
            body(point)

"""Pass 4: say how a stage's axes become loops. A schedule changes speed and rounding, never meaning."""

from dataclasses import dataclass, field
from enum import Enum
from functools import reduce

from meshfold.kernel.stage import Stage


class ScheduleError(ValueError):
    """The schedule asks for loops that cannot be generated."""


class Mode(Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    UNROLL = "unroll"
    VECTOR = "vector"


@dataclass(eq=False)
class Dim:
    """An axis of the stage, or something that splits and merges made of axes."""

    name: str
    reduced: bool
    origin: "int | Split | Merge" = field(repr=False)
    fate: "Split | Merge | None" = field(default=None, repr=False)
    mode: Mode = Mode.SERIAL

    def loops(self) -> set["Dim"]:
        """The loops whose indices make up this dim's index."""
        if isinstance(self.fate, Split):
            return self.fate.outer.loops() | self.fate.inner.loops()
        return self.fate.merged.loops() if self.fate else {self}


class Split:
    """`whole = outer * factor + inner`. With `most_parts`, the factor grows until `outer` is no longer than that."""

    def __init__(self, whole: Dim, factor: int, most_parts: int | None) -> None:
        self.whole, self.factor, self.most_parts = whole, factor, most_parts
        self.outer, self.inner = Dim(f"{whole.name}o", whole.reduced, self), Dim(f"{whole.name}i", whole.reduced, self)


class Merge:
    """`merged = outer * extent of inner + inner`."""

    def __init__(self, outer: Dim, inner: Dim) -> None:
        self.outer, self.inner = outer, inner
        self.merged = Dim(outer.name + inner.name, outer.reduced, self)


class Schedule:
    """Starts as one serial loop for each axis; `loops` lists them outermost first."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.axes = [
            Dim(f"{'r' if reduced else 'k'}{axis}", reduced, axis) for axis, reduced in enumerate(stage.reduced)
        ]
        self.loops = list(self.axes)
        self.splits: list[Split] = []
        self.prefetch_distance = 0
        self._tile_start: Dim | None = None

    def split(self, dim: Dim, factor: int, most_parts: int | None = None) -> tuple[Dim, Dim]:
        if factor < 1 or (most_parts is not None and most_parts < 1):
            raise ScheduleError(f"a split needs a positive factor and part count, got {factor} and {most_parts}")
        position = self._free_position(dim)
        dim.fate = split = Split(dim, factor, most_parts)
        self.splits.append(split)
        self.loops[position : position + 1] = split.outer, split.inner
        return split.outer, split.inner

    def merge(self, *dims: Dim) -> Dim:
        """One loop for all of `dims`, where the first of them stood."""
        return reduce(self._merge_two, dims)

    def _merge_two(self, outer: Dim, inner: Dim) -> Dim:
        if outer.reduced != inner.reduced or outer is inner:
            raise ScheduleError(f"{outer.name} and {inner.name} must be two loops that are both reduced or both kept")
        position, _ = self._free_position(outer), self._free_position(inner)
        outer.fate = inner.fate = merge = Merge(outer, inner)
        self.loops[position] = merge.merged
        self.loops.remove(inner)
        return merge.merged

    def reorder(self, *dims: Dim) -> None:
        if len(dims) != len(self.loops) or set(dims) != set(self.loops):
            raise ScheduleError(
                f"reorder needs each of {[d.name for d in self.loops]} once, got {[d.name for d in dims]}"
            )
        self.loops = list(dims)

    def rfactor(self, dim: Dim) -> None:
        """Make the loops from `dim` inward a tile, which is lifted by itself; the loops outside merge the tiles."""
        self._position(dim)
        self._tile_start = dim

    def parallelize(self, dim: Dim) -> None:
        """Share a loop among threads. A reduced loop gets a state for each iteration, merged in order afterwards."""
        self.loops[self._free_position(dim)].mode = Mode.PARALLEL

    def unroll(self, dim: Dim) -> None:
        """Repeat the body of a short loop. A reduced loop gets an accumulator for each copy."""
        self.loops[self._free_position(dim)].mode = Mode.UNROLL

    def vectorize(self, dim: Dim) -> None:
        """Run the innermost loop on SIMD lanes."""
        self.loops[self._free_position(dim)].mode = Mode.VECTOR

    def prefetch(self, elements: int) -> None:
        """While a tile is read for the last time, ask for the memory this far ahead."""
        self.prefetch_distance = elements

    def _position(self, dim: Dim) -> int:
        if dim not in self.loops:
            raise ScheduleError(f"{dim.name} is not one of the loops {[each.name for each in self.loops]}")
        return self.loops.index(dim)

    def _free_position(self, dim: Dim) -> int:
        if dim.mode is not Mode.SERIAL:
            raise ScheduleError(f"{dim.name} is already a {dim.mode.value} loop")
        return self._position(dim)

    @property
    def vector(self) -> Dim | None:
        return self.loops[-1] if self.loops[-1].mode is Mode.VECTOR else None

    def vector_axis(self) -> int | None:
        """The axis along which neighbouring lanes lie."""
        origin = self.vector.origin if self.vector else None
        while isinstance(origin, Split):
            origin = origin.whole.origin
        return origin if isinstance(origin, int) else None

    def is_nested(self, split: Split) -> bool:
        """Whether the outer index is known before the inner loops start, which can then stop in time by themselves."""
        return max(map(self.loops.index, split.outer.loops())) < min(map(self.loops.index, split.inner.loops()))

    def levels(self) -> tuple[list[Dim], list[Dim], list[Dim]]:
        """The loops that all folds of the stage share, those that merge tiles, and those of one tile."""
        shared = next((n for n, d in enumerate(self.loops) if d.reduced or d.mode is Mode.VECTOR), len(self.loops))
        tile = len(self.loops)
        while tile > shared and _fits_tile(self.loops[tile - 1]):
            tile -= 1
        if self._tile_start:
            if self._position(self._tile_start) < tile:
                raise ScheduleError(
                    f"the tile from {self._tile_start.name} may hold only serial reduced loops and the vector"
                )
            tile = self._position(self._tile_start)
        return self.loops[:shared], self.loops[shared:tile], self.loops[tile:]

    def check(self) -> None:
        _, merging, _ = self.levels()
        for dim in self.loops:
            if dim.mode is Mode.PARALLEL and dim.reduced and dim is not merging[0]:
                raise ScheduleError(f"{dim.name} is parallel, so it must be the outermost reduced loop")
            if dim.mode in (Mode.UNROLL, Mode.VECTOR) and fixed_extent(dim) is None:
                raise ScheduleError(
                    f"{dim.name} must have a fixed length to be a {dim.mode.value} loop; split it first"
                )
            if dim.mode is Mode.VECTOR:
                self._check_vector(dim)

    def _check_vector(self, vector: Dim) -> None:
        if vector is not self.loops[-1] or fixed_extent(vector) not in (2, 4, 8, 16):
            raise ScheduleError(f"the vector loop {vector.name} must be innermost and 2, 4, 8 or 16 long")
        dim = vector
        while not isinstance(dim.origin, int):
            if not (isinstance(dim.origin, Split) and dim is dim.origin.inner and self.is_nested(dim.origin)):
                raise ScheduleError(f"the lanes of {vector.name} must be neighbours, and their outer loops in order")
            dim = dim.origin.whole


def _fits_tile(dim: Dim) -> bool:
    return dim.mode is Mode.VECTOR or (dim.reduced and dim.mode is not Mode.PARALLEL)


def fixed_extent(dim: Dim) -> int | None:
    """The most iterations that `dim` can have, if that is known without sizes."""
    origin = dim.origin
    if isinstance(origin, Merge):
        outer, inner = fixed_extent(origin.outer), fixed_extent(origin.inner)
        return outer * inner if outer and inner else None
    if not isinstance(origin, Split):
        return None
    if origin.most_parts:
        return origin.most_parts if dim is origin.outer else None
    if dim is origin.inner:
        return origin.factor
    whole = fixed_extent(origin.whole)
    return whole and -(-whole // origin.factor)

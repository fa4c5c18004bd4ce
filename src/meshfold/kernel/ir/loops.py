"""A schedule's loops, and how splits and merges made them of a stage's axes."""

from dataclasses import dataclass, field
from enum import Enum


class Mode(Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"  # CPU threads. A reduced loop gets a state for each step, merged in order afterwards
    UNROLL = "unroll"  # a reduced loop gets an accumulator for each copy of its body
    VECTOR = "vector"
    GROUP = "group"  # the steps of a kept loop share each synchronisation
    THREAD_X = "thread.x"
    THREAD_Y = "thread.y"
    THREAD_Z = "thread.z"
    BLOCK_X = "block.x"
    BLOCK_Y = "block.y"
    BLOCK_Z = "block.z"

    @property
    def is_hardware(self) -> bool:
        return self in THREADS or self in BLOCKS


THREADS = (Mode.THREAD_X, Mode.THREAD_Y, Mode.THREAD_Z)
BLOCKS = (Mode.BLOCK_X, Mode.BLOCK_Y, Mode.BLOCK_Z)


@dataclass(eq=False)
class Dim:
    """An axis of the stage, or something that splits and merges made of axes."""

    name: str
    reduced: bool
    origin: "int | LoopSplit | Merge" = field(repr=False)
    fate: "LoopSplit | Merge | None" = field(default=None, repr=False)
    mode: Mode = Mode.SERIAL
    # Of an axis, where the scheduler chose its form by the length: the most that this can be, and whether it is that.
    limit: int | None = None
    reaches_limit: bool = False

    def loops(self) -> set["Dim"]:
        """The loops whose indices make up this dim's index."""
        if isinstance(self.fate, LoopSplit):
            return self.fate.outer.loops() | self.fate.inner.loops()
        return self.fate.merged.loops() if self.fate else {self}

    def axes(self) -> set[int]:
        """Those that this dim was made of."""
        if isinstance(self.origin, Merge):
            return self.origin.outer.axes() | self.origin.inner.axes()
        return self.origin.whole.axes() if isinstance(self.origin, LoopSplit) else {self.origin}


class LoopSplit:
    """`whole = outer * factor + inner`. With `most_parts`, the factor grows until `outer` is at most that long."""

    def __init__(self, whole: Dim, factor: int, most_parts: int | None) -> None:
        self.whole, self.factor, self.most_parts = whole, factor, most_parts
        self.padded = False  # the inner loop keeps its length in the last step, and a predicate skips what is beyond
        self.outer, self.inner = Dim(f"{whole.name}o", whole.reduced, self), Dim(f"{whole.name}i", whole.reduced, self)


class Merge:
    """`merged = outer * extent of inner + inner`."""

    def __init__(self, outer: Dim, inner: Dim) -> None:
        self.outer, self.inner = outer, inner
        self.merged = Dim(outer.name + inner.name, outer.reduced, self)


def fixed_extent(dim: Dim) -> int | None:
    """The most iterations that `dim` can have, if that is known without sizes."""
    origin = dim.origin
    if isinstance(origin, Merge):
        outer, inner = fixed_extent(origin.outer), fixed_extent(origin.inner)
        return outer * inner if outer and inner else None
    if not isinstance(origin, LoopSplit):
        return dim.limit
    if origin.most_parts:
        return origin.most_parts if dim is origin.outer else None
    if dim is origin.inner:
        return origin.factor
    whole = fixed_extent(origin.whole)
    return whole and -(-whole // origin.factor)

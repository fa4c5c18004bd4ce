"""Pass 4: say how a stage's axes become loops. A schedule changes speed and rounding, never meaning."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from meshfold.kernel.ir.kinds import ACCESSES, Kind
from meshfold.kernel.ir.loops import Dim, LoopSplit, Merge, Mode, fixed_extent
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.kernel.passes.stage import Stage


class ScheduleError(ValueError):
    """The schedule asks for loops that cannot be generated, or that the device cannot run."""

    __module__ = "meshfold.kernel"


class Producer(NamedTuple):
    """A value that is computed into a buffer at the start of `loop`, or of the kernel."""

    value: Node
    loop: Dim | None
    shared: bool


class Matrix(NamedTuple):
    """A tile of a matrix product, and the loops by which a warp holds its result."""

    rows: Dim
    columns: Dim
    depth: Dim
    loops: tuple[Dim, ...]


class Schedule:
    """Starts as one serial loop for each of `axes`; `loops` lists them outermost first.

    On the CPU, loops that are bound to threads or blocks run one after the other, so any schedule runs there.
    """

    def __init__(self, stage: Stage, sizes: Sequence[int] = (), on_gpu: bool = False) -> None:
        self.axes = [Dim(f"{'r' if each else 'k'}{axis}", each, axis) for axis, each in enumerate(stage.reduced)]
        self.sizes, self.loops = tuple(sizes), list(self.axes)
        self._stage, self._on_gpu = stage, on_gpu
        self._splits: list[LoopSplit] = []
        self._producers: list[Producer] = []
        self._matrix: Matrix | None = None
        self._tile_start: Dim | None = None
        self._prefetch_distance = 0
        self._broadcasts = False

    def split(self, dim: Dim, factor: int, most_parts: int | None = None) -> tuple[Dim, Dim]:
        """An outer loop, and an inner one of `factor` steps; or more, to keep the outer one within `most_parts`."""
        if factor < 1 or (most_parts is not None and most_parts < 1):
            raise ScheduleError(f"a split needs a positive factor and part count, got {factor} and {most_parts}")
        position = self._free_position(dim)
        dim.fate = split = LoopSplit(dim, factor, most_parts)
        self._splits.append(split)
        self.loops[position : position + 1] = split.outer, split.inner
        return split.outer, split.inner

    def merge(self, *dims: Dim) -> Dim:
        """One loop for all of `dims`, where the first of them stood."""
        if not dims:
            raise ScheduleError("merge needs at least one loop")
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
        """Put these loops in this order, in the places that they have now."""
        if len(set(dims)) != len(dims):
            raise ScheduleError(f"reorder needs each loop at most once, got {[dim.name for dim in dims]}")
        for position, dim in zip(sorted(map(self._position, dims)), dims, strict=True):
            self.loops[position] = dim

    def rfactor(self, dim: Dim) -> None:
        """Make the loops from `dim` inward a tile, which is folded by itself; the loops outside merge the tiles."""
        self._position(dim)
        self._tile_start = dim

    def bind(self, dim: Dim, to: str) -> None:
        """`to` is "thread.x", "block.y" and so on, or "vector", "unroll", "group" or "parallel"."""
        modes = {mode.value: mode for mode in Mode if mode is not Mode.SERIAL}
        if to not in modes:
            raise ScheduleError(f"a loop can be bound to {', '.join(modes)}; got {to!r}")
        self._free_position(dim)
        if modes[to].is_hardware and (taken := [each for each in self.loops if each.mode is modes[to]]):
            raise ScheduleError(f"{to} is taken by {taken[0].name}")
        if self._on_gpu or not modes[to].is_hardware:
            dim.mode = modes[to]

    def compute_at(self, value: str, dim: Dim | None, memory: str = "local") -> None:
        """Compute a value once, at the start of each step of `dim` or of the kernel, for all the loops inside.

        `value` is a name from the listing of the stage. `memory` is "local" to a thread or "shared" by a block.
        """
        found = {name: each for each, name in self._stage.names().items()}.get(value)
        if found is None or any(each.op is Kind.DOMAIN_FOLD for each in walk([found])):
            raise ScheduleError(f"compute_at needs a value of the stage that comes before any fold, got {value!r}")
        if memory not in ("local", "shared") or any(each.value is found for each in self._producers):
            raise ScheduleError(f"{value} can be computed once, into 'local' or 'shared' memory; got {memory!r}")
        self._producers.append(Producer(found, dim, memory == "shared" and self._on_gpu))

    def mma(self, rows: Dim, columns: Dim, depth: Dim) -> tuple[Dim, Dim, Dim]:
        """Multiply tiles of 16 rows, 8 columns and a depth of 16 on tensor cores, with a warp on "thread.x".

        The arguments are axes. Gives the loops over their tiles; those within a tile go last, and must stay there.
        """
        if (rows.reduced, columns.reduced, depth.reduced) != (False, False, True) or not {rows, columns, depth} <= {
            *self.axes
        }:
            raise ScheduleError("mma needs two kept axes and a reduced one, none of them split or merged")
        outer, inner = zip(self.split(rows, 16), self.split(columns, 8), self.split(depth, 16), strict=True)
        for split in self._splits[-3:]:
            split.padded = True  # which lane holds which element must not change at an edge
        (half, row), (quad, pair) = self.split(inner[0], 8), self.split(inner[1], 2)
        tile = inner[2], self.merge(row, quad), half, pair
        self.reorder(*(dim for dim in self.loops if dim not in tile), *tile)
        for dim, to in zip(tile[1:], ("thread.x", "unroll", "unroll"), strict=True):
            self.bind(dim, to)
        self._matrix = Matrix(*inner, tile) if self._on_gpu else None
        return outer

    def broadcast(self) -> None:
        """Where all blocks need a grid's result, one merges it and passes it on. By default each merges it."""
        self._broadcasts = True

    def prefetch(self, elements: int) -> None:
        """On the CPU, while a tile is read for the last time, ask for what lies this far along the reduced axis."""
        self._prefetch_distance = 0 if self._on_gpu else elements

    def _position(self, dim: Dim) -> int:
        if dim not in self.loops:
            raise ScheduleError(f"{getattr(dim, 'name', dim)} is not one of the loops {[x.name for x in self.loops]}")
        return self.loops.index(dim)

    def _free_position(self, dim: Dim) -> int:
        position = self._position(dim)
        if dim.mode is not Mode.SERIAL:
            raise ScheduleError(f"{dim.name} is already a {dim.mode.value} loop")
        return position


class Loops:
    """A finished schedule, as the later passes read it. Making one checks it.

    With `whole_vectors`, the target promises that every vector is complete and aligned.
    """

    def __init__(self, schedule: Schedule, whole_vectors: bool = False) -> None:
        self.stage, self.on_gpu, self.axes, self.order = (
            schedule._stage,
            schedule._on_gpu,
            schedule.axes,
            schedule.loops,
        )
        self.splits, self.producers, self.matrix = schedule._splits, schedule._producers, schedule._matrix
        self.tile_start, self.prefetch_distance = schedule._tile_start, schedule._prefetch_distance
        self.broadcasts = schedule._broadcasts
        self._nested: dict[LoopSplit, bool] = {}
        self.vector = self.order[-1] if self.order[-1].mode is Mode.VECTOR else None
        self.whole_vectors = whole_vectors and self.vector is not None

        # The loops that all folds of the stage share, those that merge tiles, and those of one tile.
        inner = (n for n, dim in enumerate(self.order) if dim.reduced or dim.mode in (Mode.VECTOR, Mode.GROUP))
        shared, tile = next(inner, len(self.order)), len(self.order)
        while tile > shared and _fits_tile(self.order[tile - 1]):
            tile -= 1
        if self.tile_start and not self.matrix:
            if schedule._position(self.tile_start) < tile:
                raise ScheduleError(f"the tile from {self.tile_start.name} may hold only reduced loops and the vector")
            tile = self.order.index(self.tile_start)
        self.shared, self.merging, self.tile = self.order[:shared], self.order[shared:tile], self.order[tile:]
        self._check()

    def vector_axis(self) -> int | None:
        """The axis along which neighbouring lanes lie."""
        return min(self.vector.axes()) if self.vector else None

    def is_nested(self, split: LoopSplit) -> bool:
        """Whether the outer index is known before the inner loops start, which can then stop in time by themselves."""
        if split not in self._nested:
            outer, inner = ([*map(self.order.index, dim.loops())] for dim in (split.outer, split.inner))
            self._nested[split] = max(outer) < min(inner) and not split.padded
        return self._nested[split]

    def deciding(self, value: Node) -> list[Dim]:
        """The loops that `value` may change with, and those needed to open them."""
        reads = (self.stage.accesses[each.index] for each in walk([value]) if each.op in ACCESSES)
        axes = {axis for access in reads for axis, stride in enumerate(access.strides) if stride != 0}
        for _ in self.axes:
            axes = axes.union(*(dim.axes() for dim in self.order if dim.axes() & axes))
        return [dim for dim in self.order if dim.axes() & axes]

    def _check(self) -> None:
        for dim in self.order:
            if dim.mode is Mode.PARALLEL and dim.reduced and dim is not self.merging[0]:
                raise ScheduleError(f"{dim.name} is parallel, so it must be the outermost reduced loop")
            if dim.mode in (Mode.UNROLL, Mode.VECTOR, Mode.GROUP) and fixed_extent(dim) is None:
                raise ScheduleError(
                    f"{dim.name} must have a fixed length to be a {dim.mode.value} loop; split it first"
                )
            if dim.mode is Mode.GROUP and dim.reduced:
                raise ScheduleError(f"{dim.name} is reduced, but a group is of kept steps that share one merge")
            if dim.mode is Mode.VECTOR:
                self._check_vector(dim)
        for producer in self.producers:
            if producer.loop and producer.loop not in (*self.shared, *self.merging):
                raise ScheduleError(
                    f"compute_at needs a loop outside the tile and the vector, got {producer.loop.name}"
                )

    def _check_vector(self, vector: Dim) -> None:
        if vector is not self.order[-1] or fixed_extent(vector) not in (2, 4, 8, 16):
            raise ScheduleError(f"the vector loop {vector.name} must be innermost and 2, 4, 8 or 16 long")
        dim = vector
        while not isinstance(dim.origin, int):
            if not (isinstance(dim.origin, LoopSplit) and dim is dim.origin.inner and self.is_nested(dim.origin)):
                raise ScheduleError(f"the lanes of {vector.name} must be neighbours, and their outer loops in order")
            dim = dim.origin.whole


def _fits_tile(dim: Dim) -> bool:
    return dim.mode is Mode.VECTOR or (dim.reduced and dim.mode is not Mode.PARALLEL)

"""Choose a CPU schedule from a stage's structure, so that one kernel serves every size but that of many short rows."""

import math
from collections.abc import Sequence
from itertools import compress

import torch

from meshfold.kernel.frontend import fold_code
from meshfold.kernel.ir.kinds import ACCESSES, TILE_REDUCTIONS, Kind
from meshfold.kernel.ir.loops import Dim
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.kernel.passes.schedule import Schedule
from meshfold.kernel.passes.stage import Stage

_ROW_TILE = 2048  # elements; a tile that is read twice stays in the L1 cache
_PREFETCH = 2 * _ROW_TILE  # elements ahead; the next tile would not arrive in time
_COLUMN_TILE = 8  # rows; with a power-of-two stride, more evict each other before narrow vectors have used their lines
_WIDE_COLUMN_TILE = 16  # where a vector is as wide as a cache line
_COLUMN_BLOCK = 1024  # columns whose states are kept at once
_POINTWISE_BLOCK = 16384
_ACCUMULATORS = 4  # enough to hide the latency of a vector add
_MOST_CHUNKS = 64  # a fixed cut of long reductions keeps results independent of the thread count
_LEAST_TILES_PER_CHUNK = 16
_SHORT_ROW = 32  # elements; up to here, finishing a row costs more than reading it
_MANY_ROWS = 4096  # enough to pay for a kernel of their own
_SHORT_ROW_BLOCK = 16  # vectors of rows that a thread takes at once


def vector_bytes() -> int:
    return {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)


def element_bytes(stage: Stage) -> int:
    """The widest type in the innermost loops. Values that are computed once a row do not count."""
    values = [value for _, value in stage.writes]
    folds = [each for each in walk(values) if each.op is Kind.DOMAIN_FOLD]
    per_element: set[Node] = set()
    for each in walk([*values, *(part for state in folds for part in fold_code.lift(state.fold, state.args))]):
        if each.op in ACCESSES:
            strides = stage.accesses[each.index].strides
            varies = any(s != 0 for s in (compress(strides, stage.reduced) if folds else strides[-1:]))
        else:
            varies = each.op not in (Kind.DOMAIN_FOLD, *TILE_REDUCTIONS) and any(
                arg in per_element for arg in each.args
            )
        if varies:
            per_element.add(each)
    return max([4, *(each.dtype.itemsize for each in per_element)])


def has_short_rows(stage: Stage, sizes: Sequence[int]) -> bool:
    rows, length = (
        math.prod(n for n, r in zip(sizes, stage.reduced, strict=True) if r == each) for each in (False, True)
    )
    return stage.reduced[-1] and length <= _SHORT_ROW and rows >= _MANY_ROWS


def schedule_for_cpu(stage: Stage, lanes: int, short_rows: bool = False) -> Schedule:
    schedule = Schedule(stage)
    kept = [dim for dim in schedule.axes if not dim.reduced]
    reduced = [dim for dim in schedule.axes if dim.reduced]
    if short_rows:
        _row_per_lane(schedule, stage, kept, reduced, lanes)
    elif stage.reduced[-1]:
        _along_rows(schedule, kept, reduced, lanes)
    else:
        _across_columns(schedule, kept, reduced, lanes)
    return schedule


def _tiles(schedule: Schedule, reduced: list[Dim], length: int) -> tuple[Dim, Dim, Dim]:
    """Cut the reduced axes into chunks for threads, the tiles of a chunk, and the elements of a tile."""
    tiles, elements = schedule.split(reduced[-1], length)
    chunks, tiles = schedule.split(schedule.merge(*reduced[:-1], tiles), _LEAST_TILES_PER_CHUNK, _MOST_CHUNKS)
    schedule.bind(chunks, "parallel")
    return chunks, tiles, elements


def _along_rows(schedule: Schedule, kept: list[Dim], reduced: list[Dim], lanes: int) -> None:
    """Neighbours in memory are reduced together: lanes run along the row."""
    rows = [schedule.merge(*kept)] if kept else []
    chunks, tiles, elements = _tiles(schedule, reduced, _ROW_TILE)
    steps, step = schedule.split(elements, _ACCUMULATORS * lanes)
    copies, vector = schedule.split(step, lanes)
    schedule.reorder(*rows, chunks, tiles, steps, copies, vector)
    schedule.rfactor(steps)
    schedule.bind(copies, "unroll")
    schedule.bind(vector, "vector")
    schedule.prefetch(_PREFETCH)
    for dim in rows:
        schedule.bind(dim, "parallel")


def _across_columns(schedule: Schedule, kept: list[Dim], reduced: list[Dim], lanes: int) -> None:
    """Neighbours in memory stay apart: each lane has a column of its own."""
    blocks, block = schedule.split(kept[-1], _COLUMN_BLOCK if reduced else _POINTWISE_BLOCK)
    blocks = schedule.merge(*kept[:-1], blocks)
    steps, vector = schedule.split(block, lanes)
    if reduced:
        tile = _WIDE_COLUMN_TILE if vector_bytes() == 64 else _COLUMN_TILE
        chunks, tiles, rows = _tiles(schedule, reduced, tile)
        schedule.reorder(blocks, chunks, tiles, steps, rows, vector)
        schedule.rfactor(rows)
        schedule.prefetch(tile)  # the hardware does not foresee the jump to the next rows
    schedule.bind(blocks, "parallel")
    schedule.bind(vector, "vector")


def _row_per_lane(schedule: Schedule, stage: Stage, kept: list[Dim], reduced: list[Dim], lanes: int) -> None:
    """Loads are strided, but all that is done once a row is done for a vector of rows."""
    blocks, block = schedule.split(kept[-1], _SHORT_ROW_BLOCK * lanes)
    blocks = schedule.merge(*kept[:-1], blocks)
    steps, vector = schedule.split(block, lanes)
    schedule.reorder(blocks, steps, *reduced, vector)
    schedule.bind(blocks, "parallel")
    schedule.bind(vector, "vector")
    if _writes_elements(stage):
        for value, name in stage.names().items():
            if value.op is Kind.LOAD and all(stride != 0 for stride in stage.accesses[value.index].strides):
                schedule.compute_at(name, steps)  # later passes then read whole vectors


def _writes_elements(stage: Stage) -> bool:
    return any(stage.accesses[access].strides[-1] != 0 for access, _ in stage.writes)

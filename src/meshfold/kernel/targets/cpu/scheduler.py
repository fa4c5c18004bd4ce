"""Choose a CPU schedule from a stage's structure, so that one kernel serves every size but that of many short rows."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

import torch

from meshfold.kernel.frontend import fold_code
from meshfold.kernel.ir.kinds import ACCESSES, MATH_FUNCTIONS, TILE_REDUCTIONS, Kind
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
_LONGEST_KEPT_ROW = 1 << 17  # elements; a longer one would not stay in the L2 cache
_MOST_KEPT_VALUES = 2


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


@lru_cache(maxsize=1024)
def _costly_inputs_of_folds(stage: Stage) -> list[Node]:
    """The values with a function such as `exp` in them that several passes over a row would each compute."""
    rounds = stage.fold_rounds()
    passes = [[arg for fold in folds for arg in fold.args] for folds in rounds]
    passes.append([value for access, value in stage.writes if stage.accesses[access].strides[-1] != 0])

    def is_costly(value: Node) -> bool:
        steps = list(walk([value]))
        varies = any(each.op is Kind.LOAD and stage.accesses[each.index].strides[-1] != 0 for each in steps)
        is_early = all(each.op is not Kind.DOMAIN_FOLD for each in steps)
        return varies and is_early and any(each.op in MATH_FUNCTIONS for each in steps)

    uses = Counter(each for roots in passes for each in {*walk(roots, lambda x: x.op is not Kind.DOMAIN_FOLD)})
    repeated = [each for each in stage.names() if uses[each] > 1 and is_costly(each)]
    inner = {arg for each in repeated for arg in each.args}
    return [each for each in repeated if each not in inner][:_MOST_KEPT_VALUES]


def keeps_rows(stage: Stage, sizes: Sequence[int]) -> bool:
    """Whether to compute those values once for each row, and hold them in the cache."""
    if not stage.reduced[-1] or all(stage.reduced) or math.prod(compress(sizes, stage.reduced)) > _LONGEST_KEPT_ROW:
        return False
    return bool(_costly_inputs_of_folds(stage))


def schedule_for_cpu(stage: Stage, lanes: int, short_rows: bool = False, is_kept: bool = False) -> Schedule:
    schedule = Schedule(stage)
    kept = [dim for dim in schedule.axes if not dim.reduced]
    reduced = [dim for dim in schedule.axes if dim.reduced]
    if short_rows:
        _row_per_lane(schedule, stage, kept, reduced, lanes)
    elif stage.reduced[-1]:
        rows = _along_rows(schedule, kept, reduced, lanes)
        for value in _costly_inputs_of_folds(stage) if is_kept else ():
            schedule.compute_at(stage.names()[value], rows[0])
    else:
        _across_columns(schedule, kept, reduced, lanes)
    return schedule


def _tiles(schedule: Schedule, reduced: list[Dim], length: int) -> tuple[Dim, Dim, Dim]:
    """Cut the reduced axes into chunks for threads, the tiles of a chunk, and the elements of a tile."""
    tiles, elements = schedule.split(reduced[-1], length)
    chunks, tiles = schedule.split(schedule.merge(*reduced[:-1], tiles), _LEAST_TILES_PER_CHUNK, _MOST_CHUNKS)
    schedule.bind(chunks, "parallel")
    return chunks, tiles, elements


def _along_rows(schedule: Schedule, kept: list[Dim], reduced: list[Dim], lanes: int) -> list[Dim]:
    """Neighbours in memory are reduced together: lanes run along the row. Gives the loop over rows, if any."""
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
    return rows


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

"""Choose a GPU schedule. Sizes only pick among a few forms, so that most new lengths need no compile."""

import math
from enum import Enum, auto
from typing import NamedTuple

from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.loops import Dim
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.kernel.passes.mma import factors
from meshfold.kernel.passes.schedule import Schedule
from meshfold.kernel.passes.stage import Binding, Stage
from meshfold.kernel.targets.cuda.facts import VECTOR_BYTES, aligned_elements

_THREADS = 256
_WARP = 32
_MOST_LANES = 8
_TILE_ELEMENTS = 32  # that a thread folds before it merges
_MOST_STEPS = 16  # in a tile, whose code is unrolled
_POINTWISE_STEPS = 4  # vectors of a thread, which share the work of finding their row
_REGISTER_BYTES = 128  # of a thread, for its part of a row
_SHARED_BYTES = 96 << 10  # of a block, for a row. With its merges, that fits every device
_STATE_BYTES = 128  # of a thread that folds several columns
_LEAST_FOR_BLOCK = 1 << 14  # elements, below which another block costs more than it saves
_BLOCKS = 256  # enough to keep a device busy
_RESIDENT_BLOCKS = 32  # any device holds this many at once


class Home(Enum):
    """Where a row stays between the passes over it."""

    REGISTERS = auto()
    SHARED_MEMORY = auto()
    GLOBAL_MEMORY = auto()


class Form(NamedTuple):
    lanes: int  # of a vector
    threads: int = _THREADS  # that share one reduction
    steps: int = 1  # the vectors of one thread in a tile
    blocks: int = 1  # that share one reduction
    home: Home = Home.GLOBAL_MEMORY
    fills_tile: bool = False  # a row in registers is exactly as long as they hold


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _folds(stage: Stage) -> list[Node]:
    return [fold for each in stage.fold_rounds() for fold in each]


def _row_loads(stage: Stage) -> list[Node]:
    """Those along the last axis. If there are folds, only those that they read."""
    loads = (each for each in walk(_folds(stage) or dict(stage.writes).values()) if each.op is Kind.LOAD)
    return [each for each in loads if stage.accesses[each.index].strides[-1] == 1]


def _element_bytes(stage: Stage) -> int:
    dtypes = (stage.accesses[each.index].dtype for each in _row_loads(stage))
    return sum(dtype.itemsize for dtype in dtypes if dtype)


def _passes_again(stage: Stage) -> bool:
    """Whether work on the elements needs the result of a fold."""
    reduced_axes = [axis for axis, reduced in enumerate(stage.reduced) if reduced]
    writes_elements = any(stage.accesses[n].strides[axis] != 0 for n, _ in stage.writes for axis in reduced_axes)
    return writes_elements or len(stage.fold_rounds()) > 1


def _lanes(stage: Stage, binding: Binding) -> int:
    along = [each for each in stage.accesses if each.dtype and each.strides[-1] != 0]
    if any(each.strides[-1] is None for each in along):
        return 1
    narrowest = min((each.dtype.itemsize for each in along if each.dtype), default=4)
    return min(_MOST_LANES, VECTOR_BYTES // narrowest, aligned_elements(stage, binding, len(stage.reduced) - 1))


def _blocks(stage: Stage, groups: int, elements_each: int) -> int:
    most = min((_RESIDENT_BLOCKS if _passes_again(stage) else _BLOCKS) // groups, elements_each // _LEAST_FOR_BLOCK)
    return 1 << max(most, 1).bit_length() - 1


def form_for(stage: Stage, binding: Binding) -> Form:
    lanes, pairs = _lanes(stage, binding), list(zip(binding.extents, stage.reduced, strict=True))
    length, kept = math.prod(size for size, reduced in pairs if reduced), [size for size, each in pairs if not each]
    if stage.reduced[-1]:
        return _form_of_rows(stage, lanes, math.prod(kept), length)
    if not any(stage.reduced):
        vectors = kept[-1] // lanes
        if vectors < _WARP * _POINTWISE_STEPS or _POINTWISE_STEPS * lanes * _element_bytes(stage) > 2 * _REGISTER_BYTES:
            return Form(lanes)
        threads = min(_power_of_two(vectors // _POINTWISE_STEPS), _THREADS)
        return Form(lanes, threads, _POINTWISE_STEPS, home=Home.REGISTERS)
    state_bytes = sum(dtype.itemsize for each in _folds(stage) for _, dtype in each.fold.identity())
    while lanes > 1 and (lanes * _WARP > kept[-1] or lanes * state_bytes > _STATE_BYTES):
        lanes //= 2
    groups = math.prod(kept[:-1]) * -(-kept[-1] // (_WARP * lanes))
    return Form(lanes, _THREADS // _WARP, 4, _blocks(stage, groups, length * _WARP * lanes))


def _form_of_rows(stage: Stage, lanes: int, rows: int, length: int) -> Form:
    vectors, tile = length // lanes, min(_TILE_ELEMENTS // lanes, _MOST_STEPS)
    threads = min(max(_power_of_two(-(-vectors // tile)), _WARP), _THREADS)
    steps = _power_of_two(-(-vectors // threads))
    vector_bytes = lanes * _element_bytes(stage)
    if sum(stage.reduced) == 1 and vector_bytes:
        if steps <= _MOST_STEPS and steps * vector_bytes <= _REGISTER_BYTES:
            return Form(lanes, threads, steps, home=Home.REGISTERS, fills_tile=vectors == threads * steps)
        padded = -(-vectors // (threads * tile)) * tile * _THREADS  # for all the rows of a block
        if _passes_again(stage) and padded * vector_bytes <= _SHARED_BYTES:
            return Form(lanes, threads, tile, home=Home.SHARED_MEMORY)
    return Form(lanes, threads, tile, _blocks(stage, rows, length))


def schedule_for_gpu(schedule: Schedule, stage: Stage, form: Form) -> None:
    kept = [dim for dim in schedule.axes if not dim.reduced]
    reduced = [dim for dim in schedule.axes if dim.reduced]
    if not reduced:
        _pointwise(schedule, stage, kept, form)
    elif not _multiply(schedule, stage, kept, reduced):
        if stage.reduced[-1]:
            _along_rows(schedule, stage, kept, reduced, form)
        else:
            _across_columns(schedule, kept, reduced, form)


def _vectors(schedule: Schedule, last: Dim, form: Form) -> tuple[Dim, list[Dim]]:
    if form.lanes == 1:
        return last, []
    steps, vector = schedule.split(last, form.lanes)
    schedule.bind(vector, "vector")
    return steps, [vector]


def _spread(schedule: Schedule, dim: Dim, count: int, threads: str) -> list[Dim]:
    outer, inner = schedule.split(dim, count)
    schedule.bind(outer, "block.x")
    schedule.bind(inner, threads)
    return [outer, inner]


def _keep_row(schedule: Schedule, stage: Stage, loop: Dim | None, home: Home) -> None:
    """All its loads then start before the first is needed, and none is repeated."""
    for load in _row_loads(stage) if home is not Home.GLOBAL_MEMORY else ():
        schedule.compute_at(stage.names()[load], loop, "local" if home is Home.REGISTERS else "shared")


def _pointwise(schedule: Schedule, stage: Stage, kept: list[Dim], form: Form) -> None:
    vectors, _ = _vectors(schedule, kept[-1], form)
    if form.steps == 1:
        _spread(schedule, schedule.merge(*kept[:-1], vectors), _THREADS, "thread.x")
        return
    tiles, tile = schedule.split(vectors, form.steps * form.threads)
    steps, lanes = schedule.split(tile, form.threads)
    schedule.bind(steps, "unroll")
    schedule.bind(lanes, "thread.x")
    _, piece = _spread(schedule, schedule.merge(*kept[:-1], tiles), _THREADS // form.threads, "thread.y")
    _keep_row(schedule, stage, piece, form.home)


def _fold(schedule: Schedule, dim: Dim, form: Form, threads: str) -> list[Dim]:
    """The loops of one reduction. Whole tiles get a loop of their own, with no test of bounds."""
    outer = []
    if form.blocks > 1:
        chunks, dim = schedule.split(dim, form.steps * form.threads, form.blocks)
        schedule.bind(chunks, "block.y")
        outer.append(chunks)
    if form.home is not Home.REGISTERS:
        tiles, dim = schedule.split(dim, form.steps * form.threads)
        outer.append(tiles)
    steps, lanes = schedule.split(dim, form.threads)
    schedule.bind(steps, "unroll")
    schedule.bind(lanes, threads)
    schedule.rfactor(steps)
    return [*outer, steps, lanes]


def _along_rows(schedule: Schedule, stage: Stage, kept: list[Dim], reduced: list[Dim], form: Form) -> None:
    if form.home is Home.REGISTERS:
        reduced[-1].limit, reduced[-1].reaches_limit = form.lanes * form.threads * form.steps, form.fills_tile
    rows = _spread(schedule, schedule.merge(*kept), _THREADS // form.threads, "thread.y") if kept else []
    steps, vector = _vectors(schedule, reduced[-1], form)
    schedule.reorder(*rows, *_fold(schedule, schedule.merge(*reduced[:-1], steps), form, "thread.x"), *vector)
    _keep_row(schedule, stage, rows[-1] if rows else None, form.home)


def _across_columns(schedule: Schedule, kept: list[Dim], reduced: list[Dim], form: Form) -> None:
    steps, vector = _vectors(schedule, kept[-1], form)
    blocks, columns = schedule.split(steps, _WARP)
    blocks = schedule.merge(*kept[:-1], blocks)
    schedule.reorder(blocks, columns, *_fold(schedule, schedule.merge(*reduced), form, "thread.y"), *vector)
    schedule.bind(blocks, "block.x")
    schedule.bind(columns, "thread.x")


def _multiply(schedule: Schedule, stage: Stage, kept: list[Dim], reduced: list[Dim]) -> bool:
    product = factors(stage)
    pairs = [(a, b) for a in kept for b in kept if a is not b and product and product.fits(*a.axes(), *b.axes())]
    if not pairs:
        return False
    others = [dim for dim in kept if dim not in pairs[-1]]
    rows, columns, depth = schedule.mma(*pairs[-1], reduced[-1])
    blocks, warps = schedule.split(columns, _THREADS // _WARP)
    blocks = schedule.merge(*others, rows, blocks)
    schedule.reorder(blocks, warps, *reduced[:-1], depth)
    schedule.bind(blocks, "block.x")
    schedule.bind(warps, "thread.y")
    return True

"""Choose a GPU schedule. Sizes only pick among a few forms, so that most new lengths need no compile."""

import math
from typing import NamedTuple

from meshfold.kernel.ir.loops import Dim
from meshfold.kernel.passes.mma import factors
from meshfold.kernel.passes.schedule import Schedule
from meshfold.kernel.passes.stage import Stage

_THREADS = 256
_WARP = 32
_LANES = 4
_TILE = 4  # steps that a thread folds before it merges
_LONGEST_FOR_WARP = 1024  # elements; a longer row gets a whole block
_LEAST_FOR_BLOCK = 1 << 14  # elements, below which another block costs more than it saves
_BLOCKS = 256  # enough to keep a device busy
_RESIDENT_BLOCKS = 32  # any device holds this many at once


class Form(NamedTuple):
    threads: int  # that share one reduction
    blocks: int  # that do


def form_for(stage: Stage, sizes: tuple[int, ...]) -> Form:
    length = math.prod(size for size, reduced in zip(sizes, stage.reduced, strict=True) if reduced)
    kept = [size for size, reduced in zip(sizes, stage.reduced, strict=True) if not reduced]
    if stage.reduced[-1]:
        threads = _WARP if length <= _LONGEST_FOR_WARP else _THREADS
        groups, each = math.prod(kept), length
    else:
        threads = _THREADS // _WARP
        groups, each = math.prod(kept[:-1]) * -(-kept[-1] // _WARP), length * _WARP
    spans_reduced = any(
        a != 0 and b
        for access, _ in stage.writes
        for a, b in zip(stage.accesses[access].strides, stage.reduced, strict=True)
    )
    persistent = spans_reduced or len(stage.fold_rounds()) > 1
    blocks = min((_RESIDENT_BLOCKS if persistent else _BLOCKS) // max(groups, 1), each // _LEAST_FOR_BLOCK)
    return Form(threads, 1 << max(blocks, 1).bit_length() - 1)


def schedule_for_gpu(schedule: Schedule, stage: Stage, form: Form) -> None:
    kept = [dim for dim in schedule.axes if not dim.reduced]
    reduced = [dim for dim in schedule.axes if dim.reduced]
    if not reduced:
        *outer, last = kept
        steps, _ = _vectors(schedule, stage, last)
        _spread(schedule, schedule.merge(*outer, steps), _THREADS, "thread.x")
    elif not _multiply(schedule, stage, kept, reduced):
        (_along_rows if stage.reduced[-1] else _across_columns)(schedule, stage, kept, reduced, form)


def _vectors(schedule: Schedule, stage: Stage, last: Dim) -> tuple[Dim, list[Dim]]:
    if any(access.strides[-1] is None for access in stage.accesses):
        return last, []
    steps, vector = schedule.split(last, _LANES)
    schedule.bind(vector, "vector")
    return steps, [vector]


def _spread(schedule: Schedule, dim: Dim, count: int, threads: str) -> list[Dim]:
    outer, inner = schedule.split(dim, count)
    schedule.bind(outer, "block.x")
    schedule.bind(inner, threads)
    return [outer, inner]


def _fold(schedule: Schedule, dim: Dim, form: Form, threads: str) -> tuple[list[Dim], Dim]:
    """The loops of one reduction, and the one that starts its tile."""
    steps, lanes = schedule.split(dim, form.threads)
    tiles, tile = schedule.split(steps, _TILE)
    chunks = schedule.split(tiles, 1, form.blocks) if form.blocks > 1 else (tiles,)
    for chunk in chunks[:-1]:
        schedule.bind(chunk, "block.y")
    schedule.bind(lanes, threads)
    return [*chunks, tile, lanes], tile


def _along_rows(schedule: Schedule, stage: Stage, kept: list[Dim], reduced: list[Dim], form: Form) -> None:
    rows = _spread(schedule, schedule.merge(*kept), _THREADS // form.threads, "thread.y") if kept else []
    steps, vector = _vectors(schedule, stage, reduced[-1])
    loops, tile = _fold(schedule, schedule.merge(*reduced[:-1], steps), form, "thread.x")
    schedule.reorder(*rows, *loops, *vector)
    schedule.rfactor(tile)


def _across_columns(schedule: Schedule, stage: Stage, kept: list[Dim], reduced: list[Dim], form: Form) -> None:
    blocks, columns = schedule.split(kept[-1], _WARP)
    blocks = schedule.merge(*kept[:-1], blocks)
    loops, tile = _fold(schedule, schedule.merge(*reduced), form, "thread.y")
    schedule.reorder(blocks, columns, *loops)
    schedule.bind(blocks, "block.x")
    schedule.bind(columns, "thread.x")
    schedule.rfactor(tile)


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

"""Writes to a cache of fixed length, `cache.index_copy_(2, positions, new)`, that the general op would make costly."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook, watched
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs
from meshfold.ops.cache.appended import POSITIONS, Rows, is_traced, needs_gradient, plain, rows_of


def _write_row(rows: Rows, position: Tensor, new: Tensor) -> None:
    """The host never reads the position. A rank that does not hold it writes one of its own rows back as it was."""
    run, _ = rows.dealing.held(0, rows.end)
    position.expand(rows.end).index_select(0, position)  # This raises on all ranks if it is out of range.
    if run:
        place = position - run.start
        nearest = place.clamp(0, len(run) - 1)
        row = torch.where(place == nearest, new, rows.local.index_select(POSITIONS, nearest))
        rows.local.index_copy_(POSITIONS, nearest, row)


def _run_of(positions: Tensor, length: int) -> slice | None:
    """The host waits for this, but only once for a whole prompt."""
    start = int(positions[0])
    stop = start + len(positions)
    is_run = 0 <= start < stop <= length and torch.equal(positions, torch.arange(start, stop, device=positions.device))
    return slice(start, stop) if is_run else None


def write(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or len(args) != 4 or not (type(args[0]) is DTensor or type(args[3]) is DTensor) or is_traced():
        return NotImplemented
    cache, dim, positions, new = args
    with hook.unhooked():
        positions = plain(positions)
        if positions is None or positions.dtype != torch.int64 or positions.is_meta or not isinstance(new, Tensor):
            return NotImplemented
        if type(dim) is not int or dim not in (POSITIONS, -2) or not cache.ndim == new.ndim == 4 or not new.numel():
            return NotImplemented
        fits = new.shape == (*cache.shape[:2], *positions.shape, cache.shape[3]) and new.dtype == cache.dtype
        if not (fits and cache.device == positions.device == new.device) or any(map(needs_gradient, (cache, new))):
            return NotImplemented
        if len(positions) == 1 and (row := plain(new)) is not None:
            if watched.is_marked(cache) or not (rows := rows_of(cache)):
                return NotImplemented
            copies.watch(function, args, kwargs, partial(_write_row, rows, positions, row))
            torch.autograd.graph.increment_version(cache)
            return cache
        if not (type(new) is DTensor and dtensor.shards(new, POSITIONS)):
            return NotImplemented
        if not (run := _run_of(positions, cache.shape[POSITIONS])):
            return NotImplemented
    cache[:, :, run] = new  # Only the rows that change hands are sent, where an index would gather them all.
    return cache

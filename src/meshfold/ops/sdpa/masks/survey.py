"""Make a mask's table, once, from the classes of its squares and one look at the mixed ones.

In most masks each query sees one run of keys: causal ones, windows, documents, chunks, prefixes and padding. A look at
the squares on the mask's edges gives the two ends of each run, and those give exact regions, which need no mask at all.
Where that fails, as for biases or scattered keys, the regions are runs of squares.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.folds import is_accelerator
from meshfold.ops.sdpa.masks.base import Kind, Mask, Tile, hiding_bound
from meshfold.ops.sdpa.masks.table import ANY_DISTANCE, Region, Row, Table, band

# For the host and for an accelerator: the least side of a square, and the elements that are read at once.
_SIDE, _ELEMENTS = (128, 1024), (1 << 19, 1 << 26)
_MOST_SQUARES = 512  # along each side
_MOST_REGIONS = 16  # in a strip of squares. With more, one masked tile is cheaper.
_FEWEST_FULL = 4  # A shorter run of full squares beside a mixed one is not worth a call of its own.


class _Sight(NamedTuple):
    """What each query sees, as tensors of shape `[batch, queries]`."""

    first: Tensor  # The first key that any head sees.
    stop: Tensor  # The end of those keys, which is 0 if there are none.
    unbiased: Tensor  # The number of keys that all heads see, with nothing added to their scores.
    anchored: Tensor  # This is 1 if each head sees a key, beside which the hidden ones have no weight.


def side_for(queries: int, keys: int, device: torch.device) -> int:
    least = _SIDE[is_accelerator(device.type)]
    return least * max(math.ceil(max(queries, keys) / _MOST_SQUARES / least), 1)


def _runs(places: list[int], longest: int) -> Iterator[range]:
    for _, run in itertools.groupby(enumerate(places), lambda each: each[1] - each[0]):
        members = [place for _, place in run]
        whole = range(members[0], members[-1] + 1)
        yield from (whole[start : start + longest] for start in range(0, len(whole), longest))


def _tiles_to_read(mask: Mask, kinds: Tensor, side: int) -> Iterator[Tile]:
    """Rows of the batch that have the same mixed squares are read together."""
    _, heads, queries, keys = mask.shape
    squares = max(_ELEMENTS[is_accelerator(mask.device.type)] // (heads * side * side), 1)
    columns, rows = defaultdict(list), defaultdict(list)
    for row, strip, column in (kinds == Kind.MIXED).nonzero().tolist():
        columns[row, strip].append(column)
    for (row, strip), places in columns.items():
        for run in _runs(places, squares):
            rows[strip, run].append(row)
    for (strip, run), places in rows.items():
        own, seen = range(queries)[strip * side : (strip + 1) * side], range(keys)[run.start * side : run.stop * side]
        yield from (Tile(batch, range(heads), own, seen) for batch in _runs(places, max(squares // len(run), 1)))


def _look_at(mask: Mask, tile: Tile, side: int, sight: _Sight, kinds: Tensor) -> None:
    """Add a tile to `sight`, and class its squares exactly. Booleans are reduced as bytes, which is faster."""
    values = mask.read(tile)
    values = values.expand(len(tile.batch), -1, len(tile.queries), len(tile.keys))
    if values.dtype == torch.bool:
        seen = unbiased = anchors = values.view(torch.uint8)
    else:
        bound = hiding_bound(values.dtype)
        seen, unbiased, anchors = (x.view(torch.uint8) for x in (~(values < bound), values == 0, values > bound / 2))
    seen, unbiased = (seen.amax(1), unbiased.amin(1)) if values.shape[1] > 1 else (seen[:, 0], unbiased[:, 0])
    rows = slice(tile.batch[0], tile.batch[-1] + 1)
    first, stop, count, anchored = (x[rows, tile.queries.start : tile.queries.stop] for x in sight)
    places = torch.arange(tile.keys.start, tile.keys.stop, dtype=torch.int32, device=values.device)
    first.clamp_(max=mask.shape[3] - (seen * (mask.shape[3] - places)).amax(-1))
    stop.clamp_(min=(seen * (places + 1)).amax(-1))
    count.add_(unbiased.sum(-1, dtype=torch.int32))
    anchored.bitwise_or_(anchors.amax(-1).amin(1))

    def in_any(columns: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(columns, (0, -len(tile.keys) % side))
        return torch.unflatten(padded, 1, (-1, side)).amax(-1)

    # The product is EMPTY, FULL or MIXED.
    found = in_any(seen.amax(1)) * (1 + (Kind.MIXED - 1) * in_any(1 - unbiased.amin(1)))
    kinds[rows, tile.queries.start // side].narrow(1, tile.keys.start // side, found.shape[1]).copy_(found)


def _sight_of_classes(kinds: Tensor, side: int, queries: int, keys: int) -> _Sight:
    """What the squares that need no look add up to. Causal squares off the diagonal must be gone."""
    starts = torch.arange(kinds.shape[2], dtype=torch.int32) * side
    stops = (starts + side).clamp(max=keys)
    is_whole, is_causal = (kinds == Kind.FULL) | (kinds == Kind.BIASED), kinds == Kind.CAUSAL

    def for_queries(x: Tensor) -> Tensor:
        return x.int().repeat_interleave(side, 1)[:, :queries]

    own = torch.arange(queries, dtype=torch.int32)
    diagonal, causal_stop = for_queries(is_causal.any(-1)), (own + 1).clamp(max=keys)
    first = for_queries(starts.where(is_whole | is_causal, keys).amin(-1))
    stop = torch.maximum(for_queries((stops * is_whole).amax(-1)), causal_stop * diagonal)
    unbiased = for_queries(((stops - starts) * (kinds == Kind.FULL)).sum(-1))
    return _Sight(first, stop, unbiased + (causal_stop - own // side * side) * diagonal, (stop > 0).int())


def _survey(mask: Mask, side: int) -> tuple[Tensor, _Sight]:
    """The classes of the squares, and what each query sees, both on the host."""
    batch, _, queries, keys = mask.shape
    kinds = mask.classify(side)
    if kinds.is_meta:
        kinds = torch.full(kinds.shape, Kind.MIXED)
    kinds = kinds.to("cpu", torch.uint8).expand(batch, math.ceil(queries / side), math.ceil(keys / side))
    distance = torch.arange(kinds.shape[1])[:, None] - torch.arange(kinds.shape[2])
    kinds = torch.where((kinds == Kind.CAUSAL) & (distance != 0), (distance > 0).to(torch.uint8), kinds)
    if mask.device.type == "meta":  # There is nothing to read.
        kinds.masked_fill_(kinds == Kind.MIXED, Kind.BIASED)
    sight, tiles = _sight_of_classes(kinds, side, queries, keys), [*_tiles_to_read(mask, kinds, side)]
    if not tiles:
        return kinds, sight
    both = torch.cat([kinds.flatten().int(), torch.stack(sight).flatten()]).to(mask.device, non_blocking=True)

    def parts(both: Tensor) -> tuple[Tensor, _Sight]:
        return both[: kinds.numel()].view(kinds.shape), _Sight(*both[kinds.numel() :].view(4, batch, queries))

    on_device = parts(both)
    for tile in tiles:
        _look_at(mask, tile, side, on_device[1], on_device[0])
    return parts(both.cpu())


def _starts_of_regions(first: Tensor, stop: Tensor) -> Tensor:
    """Whether each query begins a new exact region.

    Within one, the first key stays and later moves along with the query. The last key moves along, and later stays.
    """
    steps, is_blind = torch.stack([first.diff(), stop.diff()]), stop == 0
    is_smooth = ((steps == 0) | (steps == 1)).all(0) & (is_blind[1:] == is_blind[:-1])
    turns = is_smooth[:-1] & ((steps[0].diff() < 0) | (steps[1].diff() > 0))
    starts = torch.cat([is_blind.new_ones(1), ~is_smooth])
    starts[2:] |= turns
    return starts


def _runs_of_squares(kinds: list[int], side: int, keys: range) -> list[tuple[range, bool]]:
    """The keys of a strip that is not exact, and whether each run of them is mixed."""
    runs: list[tuple[range, bool]] = []
    start = 0
    for is_seen, stretch in itertools.groupby(kinds, lambda kind: kind != Kind.EMPTY):
        counts = [(is_full, len([*run])) for is_full, run in itertools.groupby(stretch, Kind.FULL.__eq__)]
        parts = [(not is_full or (count < _FEWEST_FULL and len(counts) > 1), count) for is_full, count in counts]
        for is_mixed, run in itertools.groupby(parts, lambda part: part[0]):
            stop = start + side * sum(count for _, count in run)
            if is_seen and (seen := range(max(start, keys.start), min(stop, keys.stop))):
                runs.append((seen, is_mixed))
            start = stop
    return runs


def _row(kinds: Tensor, sight: _Sight, side: int, keys: int, hides_finitely: bool) -> Row:
    """The regions of one row of the batch."""
    first, stop, queries = sight.first, sight.stop, len(sight.first)

    def by_strip(x: Tensor, filler: int = 0) -> Tensor:
        return torch.nn.functional.pad(x, (0, -queries % side), value=filler).view(-1, side)

    starts = _starts_of_regions(first, stop)
    is_hidden = by_strip((sight.anchored == 0) & hides_finitely).any(1)
    is_inexact = by_strip(sight.unbiased != (stop - first).clamp(min=0)).any(1)
    is_inexact |= is_hidden | (by_strip(starts).sum(1) > _MOST_REGIONS)
    inexact = is_inexact.repeat_interleave(side)[:queries]
    starts[1:] |= inexact[:-1]
    edges = torch.cat([(starts | inexact).nonzero()[:, 0], torch.tensor([queries])])
    is_exact = ~inexact[edges[:-1]] & (stop[edges[:-1]] > 0)
    tops, bottoms = edges[:-1][is_exact], edges[1:][is_exact] - 1
    columns = (x.tolist() for x in (tops, bottoms, first[tops], first[bottoms], stop[tops], stop[bottoms]))
    regions = []
    for top, bottom, first_at_top, first_at_bottom, stop_at_top, stop_at_bottom in zip(*columns, strict=True):
        behind = bottom - first_at_bottom if first_at_bottom > first_at_top else ANY_DISTANCE
        ahead = stop_at_top - 1 - top if stop_at_bottom > stop_at_top else ANY_DISTANCE
        regions.append(Region(range(top, bottom + 1), range(first_at_top, stop_at_bottom), behind, ahead))

    hulls = [*map(range, by_strip(first, keys).amin(1).tolist(), by_strip(stop).amax(1).tolist())]

    def runs_in(strip: int) -> list[tuple[range, bool]]:
        if is_hidden[strip]:  # Where all keys are hidden alike, all have weight.
            return [(range(keys), True)]
        return _runs_of_squares(kinds[strip].tolist(), side, hulls[strip])

    for strips in _runs(is_inexact.nonzero()[:, 0].tolist(), len(hulls)):
        for runs, group in itertools.groupby(strips, runs_in):
            alike = [*group]
            own = range(queries)[alike[0] * side : (alike[-1] + 1) * side]
            regions += [Region(own, seen, is_mixed=is_mixed) for seen, is_mixed in runs]
    return tuple(sorted(regions, key=lambda each: each.queries.start))


def _made(mask: Mask) -> Table:
    (batch, _, queries, keys), is_float = mask.shape, mask.dtype != torch.bool
    side = side_for(queries, keys, mask.device)
    if queries <= side >= keys or 0 in mask.shape:  # One masked call is cheaper than a look.
        return Table(queries, keys, [(band(queries, keys, False, is_mixed=True),)], has_hidden_rows=is_float)
    kinds, sight = _survey(mask, side)
    rows = [_row(kinds[n], _Sight(*(x[n] for x in sight)), side, keys, is_float) for n in range(batch)]
    return Table(queries, keys, rows[:1] if len(set(rows)) == 1 else rows, is_float and not sight.anchored.all())


def table_of(mask: Mask) -> Table:
    """The first call makes the host wait for the device, at most twice."""
    if mask.table is None:
        with torch.no_grad(), torch.device("cpu"):
            mask.table = _made(mask)
    return mask.table

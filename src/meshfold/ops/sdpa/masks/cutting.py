"""Cut the regions of a table into pieces that a kernel takes in one call."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshfold.ops.sdpa.masks.table import Region, Table, hull, regions_within


class Limits(NamedTuple):
    """What the kernels at hand can do, and how much memory a piece may take."""

    queries: int  # of a piece with a mask. With more, too much of it would be masked; with fewer, kernels idle.
    masked_pairs: int
    plain_pairs: int | None  # of a piece without one. Only where there is no limit does the kernel take `is_causal`.
    takes_windows: bool = False
    takes_documents: bool = False
    masks_keys_alone: bool = False  # The mask has one row for all queries, so a mixed rectangle may have any size.


class Piece(NamedTuple):
    row: int | None  # of the batch, or None for all
    region: Region
    needs_mask: bool
    documents: tuple[Region, ...] = ()  # If there are any, they lie along the region's diagonal, and are all of it.


def window_of(region: Region) -> tuple[int, int]:
    """How far each query sees behind and ahead, where the last query stands at the last key. -1 is no limit."""
    shift = region.keys.stop - region.queries.stop
    return region.behind + shift if region.is_cut_behind else -1, region.ahead - shift if region.is_cut_ahead else -1


def _cut(row: int | None, region: Region, limits: Limits) -> Iterator[Piece]:
    queries, keys = region.queries, region.keys
    area, is_exact, is_unbounded = len(queries) * len(keys), not region.is_mixed, limits.plain_pairs is None
    halves_of_keys = [(queries, keys[: len(keys) // 2]), (queries, keys[len(keys) // 2 :])]
    if region.is_rectangle and (is_exact or limits.masks_keys_alone):
        if area <= (limits.plain_pairs or area):
            yield Piece(row, region, needs_mask=region.is_mixed)
            return
        middle = len(queries) // 2
        parts = halves_of_keys if len(keys) > len(queries) else [(queries[:middle], keys), (queries[middle:], keys)]
    elif (
        is_exact and is_unbounded and (region.is_causal_square or (limits.takes_windows and len(queries) <= len(keys)))
    ):
        yield Piece(row, region, needs_mask=False)
        return
    elif is_exact and is_unbounded and not region.is_cut_behind:
        square = range(queries.start + region.ahead, keys.stop)
        parts = [(queries[: len(square)], square), (queries, keys[: -len(square)]), (queries[len(square) :], square)]
    elif len(queries) > limits.queries:
        middle = -(-len(queries) // (2 * limits.queries)) * limits.queries
        parts = [(queries[:middle], keys), (queries[middle:], keys)]
    elif (is_exact or limits.masks_keys_alone) and len(inner := region.seen_by_all) >= 4 * limits.queries:
        parts = [
            (queries, range(*ends)) for ends in itertools.pairwise((keys.start, inner.start, inner.stop, keys.stop))
        ]
    elif area > limits.masked_pairs and len(keys) > 1:
        parts = halves_of_keys
    else:
        yield Piece(row, region, needs_mask=True)
        return
    for own, seen in parts:
        if (part := region.within(own, seen)).queries:
            yield from _cut(row, part, limits)


def _box(regions: Sequence[Region]) -> Region:
    return Region(hull(each.queries for each in regions), hull(each.keys for each in regions), is_mixed=True)


def _follows(earlier: Region, later: Region) -> bool:
    """Whether a kernel for variable lengths can take both."""
    touches = earlier.queries.stop == later.queries.start and earlier.keys.stop == later.keys.start
    are_plain = all(not x.is_mixed and len(x.queries) <= len(x.keys) for x in (earlier, later))
    return touches and are_plain and window_of(earlier) == window_of(later)


def _as_documents(row: int | None, regions: Sequence[Region], limits: Limits) -> Iterator[Piece]:
    groups: list[list[Region]] = []
    for region in regions:
        if groups and _follows(groups[-1][-1], region):
            groups[-1].append(region)
        else:
            groups.append([region])
    for group in groups:
        if len(group) > 1:
            yield Piece(row, _box(group)._replace(is_mixed=False), needs_mask=False, documents=tuple(group))
        else:
            yield from _cut(row, group[0], limits)


def _joined(regions: Sequence[Region], limits: Limits) -> Iterator[Region]:
    """Neighbours with few queries, such as short documents, share one masked piece unless that wastes much."""
    strips: list[list[Region]] = []
    for region in regions:
        if strips and region.queries.start < strips[-1][-1].queries.stop:
            strips[-1].append(region)
        else:
            strips.append([region])
    waiting: list[Region] = []
    for strip in strips:
        box = _box([*waiting, *strip])
        if waiting and len(box.queries) <= limits.queries and len(box.keys) <= 2 * limits.queries:
            waiting = [box]
        else:
            yield from waiting
            waiting = strip
    yield from waiting


def pieces(table: Table, queries: range, keys: range, limits: Limits) -> Iterator[Piece]:
    """The pieces do not overlap, and cover all pairs in sight among these queries and keys."""
    for number, regions in enumerate(table.rows):
        row, parts = number if len(table.rows) > 1 else None, regions_within(regions, queries, keys)
        if limits.takes_documents:
            yield from _as_documents(row, parts, limits)
        else:
            for region in _joined(parts, limits) if len(parts) > 1 else parts:
                yield from _cut(row, region, limits)

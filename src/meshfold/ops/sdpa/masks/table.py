"""The table of a mask: which parts of the scores are empty, full, causal or mixed, as plain index arithmetic.

It lists *regions*, and whatever lies in none is empty. A region is a rectangle cut by two diagonals, so a causal mask
or a window is one region at any length, and a packed batch has one for each document:

    Region(range(0, 300), range(0, 300), ahead=0)  # a causal document
    Region(range(300, 900), range(300, 900), behind=63, ahead=0)  # the next, with a window of 64

Only inside a *mixed* region does attention read the mask.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold.mesh.algorithms.schedule import Task

ANY_DISTANCE = 1 << 60


def _clamped(span: range, start: int, stop: int) -> range:
    return range(start := max(span.start, start), max(min(span.stop, stop), start))


def hull(spans: Iterable[range]) -> range:
    spans = [each for each in spans if each]
    return range(min(each.start for each in spans), max(each.stop for each in spans)) if spans else range(0)


def _capped_sum(count: int, cap: int) -> int:
    """The sum of the numbers from 1 to `count`, each taken as at most `cap`."""
    rising = min(count, cap)
    return rising * (rising + 1) // 2 + (count - rising) * cap


class Region(NamedTuple):
    """The pairs of these queries and keys in which the key is at most so far behind the query, or ahead of it."""

    queries: range
    keys: range
    behind: int = ANY_DISTANCE
    ahead: int = ANY_DISTANCE
    is_mixed: bool = False

    def within(self, queries: range, keys: range) -> "Region":
        """The part in a rectangle, without the queries that see none of its keys, and the keys that none sees."""
        queries, keys = _clamped(queries, self.queries.start, self.queries.stop), _clamped(keys, *_ends(self.keys))
        keys = _clamped(keys, queries.start - self.behind, queries.stop + self.ahead) if queries else range(0)
        queries = _clamped(queries, keys.start - self.ahead, keys.stop + self.behind) if keys else range(0)
        return Region(queries, keys, self.behind, self.ahead, self.is_mixed)

    @property
    def pairs(self) -> int:
        def at_most(distance: int) -> int:
            first, last = (max(end + distance - self.keys.start, 0) for end in _ends(self.queries))
            return _capped_sum(last, len(self.keys)) - _capped_sum(first, len(self.keys))

        return at_most(self.ahead) - at_most(-self.behind - 1)

    @property
    def is_cut_behind(self) -> bool:
        return self.queries.stop - 1 - self.behind > self.keys.start

    @property
    def is_cut_ahead(self) -> bool:
        return self.queries.start + self.ahead < self.keys.stop - 1

    @property
    def is_rectangle(self) -> bool:
        return not (self.is_cut_behind or self.is_cut_ahead)

    @property
    def is_causal_square(self) -> bool:
        is_square = len(self.queries) == len(self.keys) and self.queries.start + self.ahead == self.keys.start
        return is_square and not self.is_cut_behind

    @property
    def seen_by_all(self) -> range:
        return _clamped(self.keys, self.queries.stop - 1 - self.behind, self.queries.start + 1 + self.ahead)

    @property
    def diagonals(self) -> tuple[int, int]:
        """The lowest and the highest diagonal of the rectangle that are in sight, as `torch.triu` counts them."""
        own = self.queries.start - self.keys.start
        return max(own - self.behind, -len(self.queries)), min(own + self.ahead, len(self.keys))

    def as_mask(self, device: torch.device) -> Tensor:
        lowest, highest = self.diagonals
        everything = torch.ones(len(self.queries), len(self.keys), dtype=torch.bool, device=device)
        return everything.tril_(highest).triu_(lowest)


def _ends(span: range) -> tuple[int, int]:
    return span.start, span.stop


def band(queries: int, keys: int, causal: bool, window: int | None = None, is_mixed: bool = False) -> Region:
    """The one region of attention that is causal, or has a window, or neither."""
    farthest = ANY_DISTANCE if window is None else min(window - 1, ANY_DISTANCE)
    return Region(range(queries), range(keys), farthest, 0 if causal else farthest, is_mixed)


Row = tuple[Region, ...]  # These ascend by their queries. Two of them have the same queries, or none in common.


def regions_within(row: Row, queries: range, keys: range) -> list[Region]:
    first = bisect_right(row, queries.start, key=lambda each: each.queries.stop)
    near = row[first : bisect_left(row, queries.stop, key=lambda each: each.queries.start)]
    return [part for each in near if (part := each.within(queries, keys)).queries]


@dataclass(eq=False)
class Table:
    queries: int
    keys: int
    rows: Sequence[Row]  # There is one for each row of the batch, or one for all.
    has_hidden_rows: bool = False  # Finite numbers may hide all keys from a query, which then lies in a mixed region.
    derived: dict[Hashable, Any] = field(default_factory=dict)  # It keeps schedules and the like for the next layer.

    @staticmethod
    def of(region: Region) -> "Table":
        return Table(region.queries.stop, region.keys.stop, [(region,)])

    @property
    def only_region(self) -> Region | None:
        return self.rows[0][0] if len(self.rows) == 1 and len(self.rows[0]) == 1 else None

    @property
    def has_mixed(self) -> bool:
        return any(each.is_mixed for row in self.rows for each in row)

    def for_batch(self, places: Sequence[int]) -> "Table":
        """The table of a rank that holds these rows of the batch."""
        if len(self.rows) in (1, len(places)):
            return self
        if (key := ("batch", *places)) not in self.derived:
            self.derived[key] = Table(self.queries, self.keys, [self.rows[n] for n in places] or [()])
        part: Table = self.derived[key]
        return part

    def seen(self, queries: range, keys: range) -> Task:
        """The least ranges that hold all pairs in sight, and the mean number of those in a row of the batch."""
        parts = [part for row in self.rows for part in regions_within(row, queries, keys)]
        pairs = -(-sum(each.pairs for each in parts) // len(self.rows))
        return Task(hull(each.queries for each in parts), hull(each.keys for each in parts), pairs)

"""Which keys each query sees, as far as positions and documents tell, and the tiles that cover those pairs."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.mesh.algorithms.ring import Task

_ANY_DISTANCE = 1 << 60


def _within(span: range, start: int, stop: int) -> range:
    return range(start := max(span.start, start), max(min(span.stop, stop), start))


def _hull(spans: Iterable[range]) -> range:
    spans = [each for each in spans if each]
    return range(min(each.start for each in spans), max(each.stop for each in spans)) if spans else range(0)


@dataclass(frozen=True)
class Band:
    """How far from its own place a query sees."""

    behind: int = _ANY_DISTANCE
    ahead: int = _ANY_DISTANCE

    @staticmethod
    def of(causal: bool, window: int | None) -> "Band":
        farthest = _ANY_DISTANCE if window is None else min(window - 1, _ANY_DISTANCE)
        return Band(farthest, 0 if causal else farthest)

    def clipped(self, queries: range, keys: range) -> Task:
        """Without the queries that see none of the keys, and the keys that none sees."""
        keys = _within(keys, queries.start - self.behind, queries.stop + self.ahead) if queries else range(0)
        queries = _within(queries, keys.start - self.ahead, keys.stop + self.behind) if keys else range(0)

        def at_most(distance: int) -> int:
            last, first = (max(end + distance - keys.start, 0) for end in (queries.stop, queries.start))
            return _capped_sum(last, len(keys)) - _capped_sum(first, len(keys))

        return Task(queries, keys, at_most(self.ahead) - at_most(-self.behind - 1))

    def seen_by_all(self, queries: range, keys: range) -> range:
        return _within(keys, queries.stop - 1 - self.behind, queries.start + 1 + self.ahead)

    def mask(self, queries: range, keys: range, device: torch.device) -> Tensor:
        own, most = queries.start - keys.start, len(queries) + len(keys)
        everything = torch.ones(len(queries), len(keys), dtype=torch.bool, device=device)
        return everything.tril_(min(own + self.ahead, most)).triu_(max(own - self.behind, -most))


def _capped_sum(count: int, cap: int) -> int:
    """Of the numbers from 1 to `count`, each taken as at most `cap`."""
    rising = min(count, cap)
    return rising * (rising + 1) // 2 + (count - rising) * cap


class Stretch(NamedTuple):
    """Neighbouring queries of one document."""

    queries: range
    keys: range  # from the document's first place to its last
    is_unbroken: bool  # no other document lies among those


def stretches_of(ids: Tensor) -> list[Stretch]:
    """For one row of the batch. The host waits for this."""
    names, lengths = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    spans = [range(*each) for each in pairwise([0, *torch.tensor(lengths).cumsum(0).tolist()])]
    last, first = dict(zip(names, spans, strict=True)), dict(zip(names[::-1], spans[::-1], strict=True))
    pieces = Counter(names)
    return [Stretch(x, _hull([first[n], last[n]]), pieces[n] == 1) for n, x in zip(names, spans, strict=True)]


class Sight(Enum):
    ALL = auto()
    CAUSAL = auto()  # of a square on the diagonal
    BAND = auto()  # it needs the band's mask
    DOCUMENTS = auto()  # and that of the documents too


class Tile(NamedTuple):
    row: int | None  # of the batch; None for all
    queries: range
    keys: range
    sight: Sight


class Limits(NamedTuple):
    queries: int  # of a tile with a mask. With more, too much of it would be masked; with fewer, kernels idle
    masked_pairs: int
    all_pairs: int | None  # of a tile without one
    takes_causal: bool  # whether the kernel needs no mask for that


@dataclass(frozen=True)
class Pattern:
    band: Band
    documents: tuple[list[Stretch], ...] = ()  # for each row of the batch, or one for all

    def _pieces(self, row: list[Stretch], queries: range, keys: range) -> Iterator[tuple[Task, bool]]:
        first = bisect_right(row, queries.start, key=lambda each: each.queries.stop)
        for own, seen, is_unbroken in row[first : bisect_left(row, queries.stop, key=lambda each: each.queries.start)]:
            piece = self.band.clipped(_within(queries, own.start, own.stop), _within(keys, seen.start, seen.stop))
            if piece.pairs:
                yield piece, is_unbroken

    def seen(self, queries: range, keys: range) -> Task:
        """The least ranges that hold all pairs in sight."""
        if not self.documents:
            return self.band.clipped(queries, keys)
        pieces = [piece for row in self.documents for piece, _ in self._pieces(row, queries, keys)]
        pairs = -(-sum(each.pairs for each in pieces) // len(self.documents))
        return Task(_hull(each.queries for each in pieces), _hull(each.keys for each in pieces), pairs)

    def tiles(self, queries: range, keys: range, limits: Limits) -> Iterator[Tile]:
        """They do not overlap. Short documents share one."""
        if not self.documents:
            yield from self._cut(Tile(None, queries, keys, Sight.BAND), limits)
        for number, row in enumerate(self.documents):
            joined: list[Tile] = []
            for (own, seen, _), is_unbroken in self._pieces(row, queries, keys):
                tile = Tile(number if len(self.documents) > 1 else None, own, seen, Sight.DOCUMENTS)
                if joined and own.stop - joined[-1].queries.start <= limits.queries:
                    _, earlier, seen_earlier, _ = joined.pop()
                    joined.append(tile._replace(queries=_hull([earlier, own]), keys=_hull([seen_earlier, seen])))
                else:
                    joined.append(tile._replace(sight=Sight.BAND) if is_unbroken else tile)
            for tile in joined:
                yield from self._cut(tile, limits)

    def _cut(self, tile: Tile, limits: Limits) -> Iterator[Tile]:
        band, (queries, keys, pairs) = self.band, self.band.clipped(tile.queries, tile.keys)
        if not pairs:
            return
        area, is_band = len(queries) * len(keys), tile.sight is Sight.BAND
        inner, middle = band.seen_by_all(queries, keys), len(keys) // 2
        halves_of_keys = [(queries, keys[:middle]), (queries, keys[middle:])]
        if is_band and pairs == area:
            if area <= (limits.all_pairs or area):
                yield Tile(tile.row, queries, keys, Sight.ALL)
                return
            middle = len(queries) // 2
            parts = halves_of_keys if len(keys) > len(queries) else [(queries[:middle], keys), (queries[middle:], keys)]
        elif is_band and limits.takes_causal and band.ahead == 0 and queries.stop - 1 - band.behind <= keys.start:
            square = range(queries.start, keys.stop)
            yield Tile(tile.row, square, square, Sight.CAUSAL)
            parts = [(queries, range(keys.start, square.start)), (range(square.stop, queries.stop), square)]
        elif len(queries) > limits.queries:
            middle = -(-len(queries) // (2 * limits.queries)) * limits.queries
            parts = [(queries[:middle], keys), (queries[middle:], keys)]
        elif is_band and len(inner) >= 4 * limits.queries:
            parts = [(queries, range(*ends)) for ends in pairwise((keys.start, inner.start, inner.stop, keys.stop))]
        elif area > limits.masked_pairs and middle:
            parts = halves_of_keys
        else:
            yield tile._replace(queries=queries, keys=keys)
            return
        for own, seen in parts:
            yield from self._cut(tile._replace(queries=own, keys=seen), limits)

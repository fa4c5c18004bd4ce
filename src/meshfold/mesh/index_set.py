"""The indices that one rank holds of one dim."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from meshfold._cache import cached_property
from meshfold.mesh.constants import constant

_START = attrgetter("start")


class IndexSet:
    """Ascending, non-empty runs of indices that do not touch. A plain shard has at most one."""

    def __init__(self, runs: tuple[range, ...]) -> None:
        self.runs = runs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSet) and self.runs == other.runs

    def __hash__(self) -> int:
        return hash(self.size)

    def __repr__(self) -> str:
        return f"IndexSet({self.runs})"

    def repeated(self, period: int, count: int) -> "IndexSet":
        """These indices, which lie below `period`, in each of `count` periods."""
        if count == 1 or not self.size:
            return self
        if self.size == period:
            return IndexSet.of([range(period * count)])
        if len(self.runs) == 1 and count:
            return _Periodic(self.run, period, count)
        return IndexSet.of(run for n in range(count) for run in self.shifted(n * period).runs)

    def widened(self, width: int) -> "IndexSet":
        """With `width` indices for each of these."""
        return IndexSet.of(range(run.start * width, run.stop * width) for run in self.runs)

    @staticmethod
    def of(runs: Iterable[range]) -> "IndexSet":
        joined: list[range] = []
        for run in filter(None, runs):
            if joined and joined[-1].stop == run.start:
                joined[-1] = range(joined[-1].start, run.stop)
            else:
                joined.append(run)
        return IndexSet(tuple(joined))

    @staticmethod
    def union(sets: Iterable["IndexSet"]) -> "IndexSet":
        joined: list[range] = []
        for run in sorted([run for each in sets for run in each.runs], key=_START):
            if joined and joined[-1].stop >= run.start:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, run.stop))
            else:
                joined.append(run)
        return IndexSet(tuple(joined))

    def __and__(self, other: "IndexSet") -> "IndexSet":
        if len(self.runs) == len(other.runs) == 1:
            (a,), (b,) = self.runs, other.runs
            common = range(max(a.start, b.start), min(a.stop, b.stop))
            return IndexSet((common,) if common else ())
        pairs = ((a, other.runs[n]) for a in self.runs for n in other.overlapping(a))
        return IndexSet.of(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)

    def overlapping(self, run: range) -> range:
        """The positions of the runs that share an index with `run`."""
        first = bisect_right(self.runs, run.start, key=lambda each: each.stop)
        return range(first, bisect_left(self.runs, run.stop, key=lambda each: each.start))

    def shifted(self, offset: int) -> "IndexSet":
        return IndexSet(tuple(range(run.start + offset, run.stop + offset) for run in self.runs))

    @property
    def run(self) -> range:
        """The one run of a plain shard."""
        (run,) = self.runs or [range(0)]
        return run

    @cached_property
    def _local_starts(self) -> list[int]:
        return [0, *accumulate(map(len, self.runs))]

    @property
    def size(self) -> int:
        return len(self.runs[0]) if len(self.runs) == 1 else self._local_starts[-1]

    def place_of_run(self, start: int) -> tuple[int, int]:
        """The local position and the length of the run that begins at the global index `start`."""
        number = bisect_left(self.runs, start, key=_START)
        return self._local_starts[number], len(self.runs[number])

    def pick(self, positions: "IndexSet") -> "IndexSet":
        """The indices that stand at `positions` within this set."""
        picked, current = [], 0
        for wanted in positions.runs:
            while wanted:
                while self._local_starts[current + 1] <= wanted.start:
                    current += 1
                skip = wanted.start - self._local_starts[current]
                picked.append(self.runs[current][skip : skip + len(wanted)])
                wanted = wanted[len(picked[-1]) :]
        return IndexSet.of(picked)

    def _tables(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Where each run starts globally, and locally with the end appended."""
        return constant((run.start for run in self.runs), device), constant(self._local_starts, device)

    def to_global(self, local: Tensor) -> Tensor:
        if len(self.runs) <= 1:
            return local + self.runs[0].start if self.runs else local
        starts, local_starts = self._tables(local.device)
        run = torch.searchsorted(local_starts[:-1], local.contiguous(), right=True) - 1
        return local - local_starts[run] + starts[run]

    def to_local(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The local position of each global index, and whether it is held here. Where not, it is any valid one or 0."""
        index = index.long()
        if not self.runs:
            return torch.zeros_like(index), torch.zeros_like(index, dtype=torch.bool)
        if len(self.runs) == 1:
            local = index - self.runs[0].start
            nearest = local.clamp(0, self.size - 1)
            return nearest, nearest == local
        starts, local_starts = self._tables(index.device)
        run = (torch.searchsorted(starts, index.contiguous(), right=True) - 1).clamp(min=0)
        local = index - starts[run] + local_starts[run]
        owned = (index >= starts[run]) & (local < local_starts[run + 1])
        return local * owned, owned

    def indices(self, device: torch.device) -> Tensor:
        return self.to_global(torch.arange(self.size, device=device))

    def take(self, x: Tensor, dim: int) -> Tensor:
        """The elements of `x` at these indices; a view if they are one run."""
        if len(self.runs) <= 1:
            return x.narrow(dim, self.runs[0].start if self.runs else 0, self.size)
        return x.index_select(dim, self.indices(x.device))


class _Periodic(IndexSet):
    """One run in each of several periods. A flattened volume has very many, so they are listed only when needed."""

    def __init__(self, first: range, period: int, count: int) -> None:
        self._first, self._period, self._count = first, period, count

    @cached_property
    def runs(self) -> tuple[range, ...]:  # type: ignore[override]
        starts = range(self._first.start, self._period * self._count, self._period)
        return tuple([range(start, start + len(self._first)) for start in starts])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Periodic):
            return (self._first, self._period, self._count) == (other._first, other._period, other._count)
        return isinstance(other, IndexSet) and len(other.runs) == self._count and self.runs == other.runs

    __hash__ = IndexSet.__hash__

    @property
    def size(self) -> int:
        return len(self._first) * self._count

    def repeated(self, period: int, count: int) -> IndexSet:
        if count and period == self._period * self._count:
            return _Periodic(self._first, self._period, self._count * count)
        return super().repeated(period, count)

    def widened(self, width: int) -> IndexSet:
        return IndexSet((self._first,)).widened(width).repeated(self._period * width, self._count)

    def to_global(self, local: Tensor) -> Tensor:
        length = len(self._first)
        return local // length * (self._period - length) + local + self._first.start

    def to_local(self, index: Tensor) -> tuple[Tensor, Tensor]:
        period, within = index.long() // self._period, index.long() % self._period - self._first.start
        owned = (within >= 0) & (within < len(self._first)) & (period >= 0) & (period < self._count)
        return (period * len(self._first) + within) * owned, owned

    def take(self, x: Tensor, dim: int) -> Tensor:
        return x.index_select(dim, self.indices(x.device))

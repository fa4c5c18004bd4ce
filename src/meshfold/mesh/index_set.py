"""The indices that one rank holds of one dim."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter

import torch
from torch import Tensor

from meshfold._cache import cached_property
from meshfold.mesh.constants import constant

_START = attrgetter("start")


@dataclass(frozen=True)
class IndexSet:
    """Ascending, non-empty runs of indices that do not touch. A plain shard has at most one."""

    runs: tuple[range, ...]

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

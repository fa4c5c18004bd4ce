"""Bring the elements of a list that have the same label together, in the order that they had."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.kernel.targets.memory import joined
from meshfold.local.sort import may_filter, true_places

_SHORTEST_RUN = 512  # on average; from here on, copying whole runs beats sorting the labels


class _Runs(NamedTuple):
    labels: list[int]
    lengths: list[int]


def _long_runs(labels: Tensor) -> _Runs | None:
    if len(labels) < _SHORTEST_RUN or not may_filter(labels):
        return None
    changes = labels[1:] != labels[:-1]
    if changes.count_nonzero() * _SHORTEST_RUN >= len(labels):
        return None
    starts = [0, *(true_places(changes) + 1).tolist()]
    return _Runs(labels[starts].tolist(), [stop - start for start, stop in pairwise([*starts, len(labels)])])


class Grouping:
    """Labels lie in `range(count)`, and `sizes` tells how many elements have each."""

    def __init__(self, labels: Tensor, count: int) -> None:
        self._runs, self.sizes = _long_runs(labels), labels.new_zeros(count, dtype=torch.int64)
        if self._runs:
            labels = torch.tensor(self._runs.labels)
            self.sizes.index_add_(0, labels, torch.tensor(self._runs.lengths))
        elif labels.is_cpu:
            self.sizes = torch.bincount(labels, minlength=count)
        ascending, self._order = labels.sort(stable=True)  # of the runs, or else of the elements
        if not labels.is_cpu:  # bincount would make the host wait
            self.sizes = torch.searchsorted(ascending.long(), torch.arange(count + 1, device=labels.device)).diff()

    def apply(self, x: Tensor) -> Tensor:
        if not self._runs:
            return x.index_select(0, self._order)
        runs = x.split_with_sizes(self._runs.lengths)
        return joined([runs[n] for n in self._order.tolist()])

    def groups(self, x: Tensor, sizes: Sequence[int]) -> list[list[Tensor]]:
        """For each label, the pieces that `apply` would join."""
        if not self._runs:
            return [[each] for each in self.apply(x).split_with_sizes(sizes)]
        found = [[x[:0]] for _ in sizes]
        for label, run in zip(self._runs.labels, x.split_with_sizes(self._runs.lengths), strict=True):
            found[label].append(run)
        return found

    def undo(self, x: Tensor) -> Tensor:
        if not self._runs:
            return torch.empty_like(x).index_copy_(0, self._order, x)
        runs = x.split_with_sizes([self._runs.lengths[n] for n in self._order.tolist()])
        return joined([runs[n] for n in self._order.argsort().tolist()])

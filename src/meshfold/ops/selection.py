"""median, nanmedian, kthvalue and mode: exact, and without sorting across ranks."""

import math
import operator
from abc import abstractmethod
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshfold.folds import Best, Extreme, Fold, Owned, kept_shape
from meshfold.kernel.folding import fold_state
from meshfold.mesh.carry import counts_before, local_runs
from meshfold.mesh.route import Route
from meshfold.mesh.rule import Rule
from meshfold.mesh.select import key_bits, nan_key, select, sort_keys
from meshfold.mesh.site import Site
from meshfold.ops.extremes import BestOp, ExtremeOp
from meshfold.ops.lookup import read_owned
from meshfold.ops.op import Op, Operand, Tensors, owns

ALONG = "exact selection in a few rounds of histograms"


def _as_rows(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, -1).reshape(math.prod(kept_shape(x.shape, (dim,))), x.shape[dim])


def _median_place(site: Site, rows: Tensor, length: int, skip_nan: bool) -> Tensor:
    """Where the median stands in each sorted row. NaNs come last, and without `skip_nan` the first of them wins."""
    missing = (rows != rows).sum(1, keepdim=True)
    if rows.is_floating_point():
        (missing,) = site.group().sum(missing)
    numbers = length - missing
    return (numbers - 1).clamp(min=0) // 2 if skip_nan else torch.where(missing > 0, numbers, (length - 1) // 2)


def with_histograms(rule: Rule, dtype: torch.dtype) -> Rule:
    return replace(rule, state_bytes=key_bits(dtype) // 8 * 256 * 4)


class _Selection(BestOp):
    """One element of each row, and its index. The gradient is that of `max` with a dim."""

    def __init__(self, input: Operand, dim: int, keepdim: bool) -> None:
        super().__init__(True, input, dim, keepdim)
        self.dim = input.dim(dim)

    @abstractmethod
    def choose(self, site: Site, x: Tensor) -> Tensor:
        """Which of this rank's elements are chosen. Of several in a row, the last counts."""

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        x, span = inputs[0], site.span(self.dim)
        index = span.indices(x.device).view(-1, *[1] * (x.ndim - self.dim - 1))
        latest = Extreme(torch.int64, largest=True)
        (position,) = fold_state(latest, self.dims, torch.where(self.choose(site, x), index, -1))
        position = position.clamp(min=-1)
        value = read_owned(x, self.dim, span, position)
        return [state[0] for state in site.merge_all([(Owned(x.dtype), (value,)), (latest, (position,))])]


class OrderStatistic(_Selection):
    """The element that a stable sort would put in place `k`, or in the middle."""

    def __init__(self, input: Operand, dim: int, keepdim: bool, k: int | None = None, skip_nan: bool = False) -> None:
        super().__init__(input, dim, keepdim)
        self.k, self.skip_nan = k, skip_nan

    def rule(self, dtype: torch.dtype) -> Rule:
        return with_histograms(super().rule(dtype), dtype)

    def choose(self, site: Site, x: Tensor) -> Tensor:
        rows, keys, shape = _as_rows(x, self.dim), sort_keys(x), kept_shape(x.shape, self.dims)
        if self.k is None:
            place = _median_place(site, rows, self.count, self.skip_nan)
        else:
            place = rows.new_full((len(rows), 1), self.k - 1, dtype=torch.int64)
        key, earlier = select(site.group(), _as_rows(keys, self.dim), place, self.count)
        runs = local_runs(site, keys == key.view(shape), self.dim)
        before = counts_before(site, [run.sum(self.dim, keepdim=True) for run in runs], self.dim)
        wanted = [earlier.view(shape) - count + 1 for count in before]
        return torch.cat([run & (run.cumsum(self.dim) == n) for run, n in zip(runs, wanted, strict=True)], self.dim)


class WholeMedian(ExtremeOp):
    """The median of all elements. Those that equal it share the gradient, as for `max()`."""

    def __init__(self, input: Operand, skip_nan: bool) -> None:
        super().__init__(True, True, input)
        self.skip_nan = skip_nan

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        x, fold = inputs[0], self.fold(self.input.dtype)
        if self.count == 0:
            return [x.median()]
        keys = sort_keys(x)
        key, _ = select(
            site.group(),
            keys.reshape(1, -1),
            _median_place(site, x.reshape(1, -1), self.count, self.skip_nan),
            self.count,
        )
        ((worst, dtype),) = fold.identity()
        return site.merge(fold, fold_state(fold, self.dims, torch.where(keys == key.view(()), x.to(dtype), worst)))


def _median(skip_nan: bool, input: Operand, dim: int | None = None, keepdim: bool = False) -> Op:
    return WholeMedian(input, skip_nan) if dim is None else OrderStatistic(input, dim, keepdim, skip_nan=skip_nan)


owns("median", along=ALONG)(partial(_median, False))
owns("nanmedian", along=ALONG)(partial(_median, True))


@owns("kthvalue", along=ALONG, shrink={"k": lambda k, _: min(k, 1)})
def _kthvalue(input: Operand, k: int, dim: int = -1, keepdim: bool = False) -> Op:
    op = OrderStatistic(input, dim, keepdim, k=operator.index(k))
    if k > op.count:
        raise RuntimeError(f"kthvalue(): selected number k out of range for dimension {op.dim}")
    return op


def _tally(row: Tensor, key: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add up the counts of equal (row, key) pairs, which come back in order."""
    order = key.argsort(stable=True)
    order = order[row[order].argsort(stable=True)]
    row, key = row[order], key[order]
    starts = torch.ones_like(row, dtype=torch.bool)
    starts[1:] = (row[1:] != row[:-1]) | (key[1:] != key[:-1])
    row, key = row[starts], key[starts]
    return row, key, count.new_zeros(len(row)).index_add_(0, starts.cumsum(0) - 1, count[order])


@owns(
    "mode",
    along="each distinct value of a shard goes, with its count, to the one rank that adds up that value",
    eager=True,
)
class Mode(_Selection):
    """The smallest of the most frequent values, and its last index."""

    def __init__(self, input: Operand, dim: int = -1, keepdim: bool = False) -> None:
        super().__init__(input, dim, keepdim)

    def choose(self, site: Site, x: Tensor) -> Tensor:
        keys, group = sort_keys(x), site.group()
        rows = _as_rows(keys, self.dim)
        integer = torch.int32 if max(len(rows), self.count) < 2**31 else torch.int64
        row = torch.arange(len(rows), dtype=integer, device=x.device).repeat_interleave(rows.shape[1])
        row, key, count = _tally(row, rows.flatten(), torch.ones_like(row))
        # Round floats differ only in their high bits, which the remainder by a prime mixes in.
        row, key, count = _tally(*Route(group, (key.long() % 1_000_003 + row) % group.size).send(row, key, count))
        if x.is_floating_point():
            count = count.masked_fill(key == nan_key(x.dtype), 1)  # no NaN equals another

        fold: Fold = Best(integer, largest=True)
        most, smallest = fold.empty((len(rows),), x.device)
        most.scatter_reduce_(0, row := row.long(), count, "amax")
        smallest.scatter_reduce_(0, row[count == most[row]], key[count == most[row]].long(), "amin")
        return keys == site.merge(fold, (most, smallest))[1].view(kept_shape(x.shape, self.dims))

"""median, nanmedian, kthvalue and mode: exact, and without sorting across ranks."""

import math
import operator
from abc import abstractmethod
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Best, Extreme, Owned, TypedFold, integer_holding, kept_shape
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.local.sort import count_true, key_bits, nan_key, sort_keys
from meshfold.mesh.algorithms.owned import read_owned
from meshfold.mesh.algorithms.route import Route
from meshfold.mesh.algorithms.scan import counts_before
from meshfold.mesh.algorithms.select import candidates, select
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.reduce.extremes import BestOp, ExtremeOp

ALONG = "exact selection in a few rounds of histograms"


def _as_rows(x: Tensor, dim: int) -> Tensor:
    return x.movedim(dim, -1).reshape(math.prod(kept_shape(x.shape, (dim,))), x.shape[dim])


@local_kernel
def count_missing(rows: Tensor) -> Tensor:
    return count_true(rows != rows)


def _median_place(context: RankContext, rows: Tensor, length: int, skip_nan: bool) -> Tensor:
    """Where the median stands in each sorted row. NaNs come last, and without `skip_nan` the first of them wins."""
    missing = count_missing(rows.detach())
    if rows.is_floating_point():
        (missing,) = context.group().sum(missing)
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
    def choose(self, context: RankContext, rows: Tensor, /) -> tuple[Tensor, Tensor]:
        """Some columns of each row, and which of them are chosen. Of several, the last counts."""

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        rows, held = _as_rows(inputs[0], self.dim), context.held(self.dim)
        latest, (columns, chosen) = Extreme(torch.int64, largest=True), self.choose(context, rows)
        (column,) = fold_state(latest, (1,), torch.where(chosen, columns, -1))
        position = torch.where(column < 0, -1, held.to_global(column.clamp(min=0)))
        states = [(Owned(rows.dtype), (read_owned(rows, 1, held, position),)), (latest, (position,))]
        return [state[0].view(kept_shape(inputs[0].shape, self.dims)) for state in context.merge_all(states)]


class OrderStatistic(_Selection):
    """The element that a stable sort would put in place `k`, or in the middle."""

    def __init__(self, input: Operand, dim: int, keepdim: bool, k: int | None = None, skip_nan: bool = False) -> None:
        super().__init__(input, dim, keepdim)
        self.k, self.skip_nan = k, skip_nan

    def rule(self, dtype: torch.dtype) -> Rule:
        return with_histograms(super().rule(dtype), dtype)

    def choose(self, context: RankContext, rows: Tensor) -> tuple[Tensor, Tensor]:
        if self.k is None:
            place = _median_place(context, rows, self.count, self.skip_nan)
        else:
            place = rows.new_full((len(rows), 1), self.k - 1, dtype=torch.int64)
        keys, columns, place = candidates(context.group(), rows, place, self.count)
        key, earlier = select(context.group(), keys, place, self.count)
        edges = [0, *accumulate(len(run) for run in context.held(self.dim).runs or [range(0)])]
        runs = [(keys == key) & (columns >= start) & (columns < stop) for start, stop in pairwise(edges)]
        counts = [run.sum(1).view(*[1] * (self.dim + 1), len(rows)) for run in runs]
        before = [each.reshape(-1, 1) for each in counts_before(context, counts, self.dim)]
        chosen = (run & (run.cumsum(1) == earlier - count + 1) for run, count in zip(runs, before, strict=True))
        return columns, reduce(torch.logical_or, chosen)


class WholeMedian(ExtremeOp):
    """The median of all elements. Those that equal it share the gradient, as for `max()`."""

    def __init__(self, input: Operand, skip_nan: bool) -> None:
        super().__init__(True, True, input)
        self.skip_nan = skip_nan

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, fold = inputs[0], self.fold(self.input.dtype)
        if self.count == 0:
            return [x.median()]
        row, group = x.reshape(1, -1), context.group()
        keys, columns, place = candidates(
            group, row, _median_place(context, row, self.count, self.skip_nan), self.count
        )
        key, _ = select(group, keys, place, self.count)
        ((worst, dtype),) = fold.identity()
        found = torch.where((keys == key) & (columns >= 0), row.gather(1, columns.clamp(min=0)).to(dtype), worst)
        return [context.merge(fold, fold_state(fold, (0, 1), found))[0].view(kept_shape(x.shape, self.dims))]


def _median(skip_nan: bool, input: Operand, dim: int | None = None, keepdim: bool = False) -> Op:
    return WholeMedian(input, skip_nan) if dim is None else OrderStatistic(input, dim, keepdim, skip_nan=skip_nan)


op("median", sends=ALONG, sample="torch.OP(ties, 1)")(partial(_median, False))
op("nanmedian", sends=ALONG, sample="torch.OP(ties, 1)")(partial(_median, True))


@op("kthvalue", sends=ALONG, sample="torch.OP(x, 2)", dry_run=shrinking(k=lambda k, _: min(k, 1)))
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


@op(
    "mode",
    sends="each distinct value of a shard goes, with its count, to the one rank that adds up that value",
    sample="torch.OP(ties.detach()).values",
)
class Mode(_Selection):
    """The smallest of the most frequent values, and its last index."""

    traceable = False

    def __init__(self, input: Operand, dim: int = -1, keepdim: bool = False) -> None:
        super().__init__(input, dim, keepdim)

    def choose(self, context: RankContext, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, group = sort_keys(x), context.group()
        integer = integer_holding(max(len(rows), self.count))
        row = torch.arange(len(rows), dtype=integer, device=x.device).repeat_interleave(rows.shape[1])
        row, key, count = _tally(row, rows.flatten(), torch.ones_like(row))
        # Round floats differ only in their high bits, which the remainder by a prime mixes in.
        row, key, count = _tally(*Route(group, (key.long() % 1_000_003 + row) % group.size).send(row, key, count))
        if x.is_floating_point():
            count = count.masked_fill(key == nan_key(x.dtype), 1)  # no NaN equals another

        fold: TypedFold = Best(integer, largest=True)
        most, smallest = fold.empty((len(rows),), x.device)
        most.scatter_reduce_(0, row := row.long(), count, "amax")
        smallest.scatter_reduce_(0, row[count == most[row]], key[count == most[row]].long(), "amin")
        return torch.arange(x.shape[1], device=x.device), rows == context.merge(fold, (most, smallest))[1].unsqueeze(1)

"""Write by index: scatter, index_add, index_put and their kin. In each, PyTorch's own op does the writing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.arguments import tensors_in
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Saves, Tensors
from meshfold.engine.registry import REGISTRY, Recipe, op
from meshfold.folds import is_low_precision
from meshfold.mesh.algorithms.owned import with_spare
from meshfold.mesh.algorithms.route import is_short_list
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_name, dim_names, term
from meshfold.ops.index import masked, masks, merged
from meshfold.ops.index.index_select import (
    Indexed,
    as_list,
    first_of_each_row,
    is_large,
    is_list,
    rows_first,
    without_repeats,
)
from meshfold.ops.index.merged import SUM, Reduction
from meshfold.ops.shape.slice_scatter import result_like

Write = Callable[..., Tensor]  # from a tensor, a dim, an index and maybe values, to a new tensor


class Put(Indexed):
    """How the work is split depends on the index.

    Where it is whole, each rank keeps the updates to its own range, and nothing is sent. Where it is sharded, or many
    updates are, they are routed to their owners; or, if they are added to a shorter and whole dim, ranks add up their
    own first.
    """

    def __init__(
        self,
        write: Write,
        how: Reduction | None,
        input: Operand,
        indices: Sequence[Operand | None],
        values: Operand | None,
    ) -> None:
        super().__init__(input, indices)
        adds = how == SUM
        # This is None unless updates to one place may be merged before they travel.
        self.reduction = how if how and (adds or how.may_merge_early(input.dtype)) else None
        self.write, self.values, self.dim = write, values, self.dims[0]
        self.operands += (values,) if values else ()
        self.saves = Saves(inputs=range(1 if adds else 0, len(self.operands)))
        along, index = self.list_dim(), self.indices[0]
        spread = along is not None and along in index.sharded
        if along is not None and self.reduction:  # Totals are less to send than the updates.
            spread |= self._has_sharded_updates() and input.shape[self.dim] < index.shape[along]
        self.folds = (
            adds and spread and self.dim not in input.sharded and input.shape[self.dim] <= index.shape[along or 0]
        )
        self.routes = not self.folds and (spread or (along is not None and self._has_many_sharded_updates()))
        self.routes &= not (
            input.on_accelerator and is_short_list(input.shape, input.dtype) and index.shape == input.shape
        )
        self.traceable = not self.routes

    def _has_sharded_updates(self) -> bool:
        """To meet a whole index, these would have to be gathered."""
        return bool(self.values and self.dim + self.values.ndim - self.input.ndim in self.values.sharded)

    def _has_many_sharded_updates(self) -> bool:
        return bool(
            self.dim in self.input.sharded and self.values and is_large(self.values) and self._has_sharded_updates()
        )

    def list_dim(self) -> int | None:
        """The dim of the index along which it may be split."""
        return 0 if len(self.indices) == len(self.shape) == 1 else None

    def value_term(self) -> Term:
        assert self.values
        picked = self.picked_names()
        return [*["1"] * self.values.ndim, *picked][len(picked) :]

    def rule(self, dtype: torch.dtype) -> Rule:
        full, name, names = term(self.input.ndim), dim_name(self.dim), frozenset(self.names) - {"1"}
        terms = [full, *self.index_terms(), *([self.value_term()] if self.values else [])]
        rule = Rule(terms, [full], indexed=dim_names(self.dims))
        if self.folds:
            return replace(rule, folded=names, state_bytes=dtype.itemsize)
        if self.routes:
            return replace(rule, ordered=frozenset({name}), follows=dict.fromkeys(names, name))
        return replace(rule, whole=names, fetched=names)

    def apply(self, x: Tensor, indices: Tensors, values: Tensors) -> Tensor:
        return self.write(x, self.dim, *indices, *values)

    def _in_own_range(self, context: RankContext, x: Tensor, indices: Tensors, values: Tensors) -> Tensor:
        """Updates to other ranks' ranges go to a spare place, which keeps all shapes independent of the data."""
        (first, *others), owned = self.located(context, indices)
        padded = x
        for dim in self.dims:
            padded = with_spare(padded, dim) if dim == self.dim or not x.shape[dim] else padded
        written = self.apply(padded, [torch.where(owned, first, x.shape[self.dim]), *others], values)
        return written[tuple(map(slice, x.shape))]

    def _routed(self, context: RankContext, x: Tensor, index: Tensor, values: Tensors) -> Tensor:
        rows = [each.expand(resized(x, self.dim, len(index))).movedim(self.dim, 0) for each in self.aligned(values)]
        if not (self.reduction and rows and self.shape[self.list_dim() or 0] > self.input.shape[self.dim]):
            places, *arrived = self.delivery(context, index).deliver(*rows)
            return self.apply(x, [places], [each.movedim(0, self.dim) for each in arrived])
        context.raise_faults()
        distinct, groups = without_repeats(self.wrapped(index, self.dim))
        delivery, is_recorded = self.delivery(context, distinct), any(each.needs_gradient for each in self.operands)
        if self.reduction.name == "sum":
            places, sums = delivery.deliver(merged.sums(rows[0], groups, len(distinct)))
            return self.apply(x, [places], [sums.movedim(0, self.dim)])
        updates = merged.Updates(rows[0], groups, len(distinct), delivery)
        return merged.reduced(x.movedim(self.dim, 0), updates, self.reduction, is_recorded).movedim(0, self.dim)

    def aligned(self, values: Tensors) -> Tensors:
        return [each.reshape(each.shape[max(each.ndim - self.input.ndim, 0) :]) for each in values]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, indices, values = inputs[0], inputs[1 : 1 + len(self.dims)], inputs[1 + len(self.dims) :]
        if self.routes:
            return [self._routed(context, x, indices[0], values)]
        if not context.plan.merged:
            return [self._in_own_range(context, x, indices, values)]
        dtype = torch.float32 if is_low_precision(x.dtype) and not x.is_complex() else x.dtype
        start = torch.where(x.new_full((), context.group().rank == 0, dtype=torch.bool), x, 0).to(dtype)
        return context.group().sum(self._in_own_range(context, start, indices, [each.to(dtype) for each in values]))


class Scatter(Put):
    """The index has an entry for each element."""

    error = RuntimeError
    wraps = False

    def __init__(
        self, write: Write, how: Reduction | None, input: Operand, dim: int, index: Operand, src: Operand | None
    ) -> None:
        super().__init__(write, how, input, [*[None] * dim, index], src)
        # An index may be shorter than the others. It then stands for their start, so those dims must be whole.
        self.cropped = {d for d in range(input.ndim) if d != dim and input.shape[d] != index.shape[d]}
        self.cropped |= {d for d in range(input.ndim) if src and src.shape[d] != index.shape[d]}
        self.names = [] if dim in self.cropped else ["i"]
        if self.cropped:
            self.folds, self.routes, self.traceable = False, False, True

    def list_dim(self) -> int | None:
        return self.dim

    def _term(self, prefix: str) -> Term:
        return term(self.input.ndim, {self.dim: "i"} | {dim: f"{prefix}{dim}" for dim in self.cropped})

    def index_terms(self) -> list[Term]:
        return [self._term("i")]

    def value_term(self) -> Term:
        return self._term("v")

    def rule(self, dtype: torch.dtype) -> Rule:
        own = {f"{prefix}{dim}" for prefix in "iv"[: len(self.operands) - 1] for dim in self.cropped}
        rule = super().rule(dtype)
        return replace(rule, whole=rule.whole | own | dim_names(self.cropped - {self.dim}), fetched=rule.fetched | own)

    def _routed(self, context: RankContext, x: Tensor, index: Tensor, values: Tensors) -> Tensor:
        order, varying = rows_first(self.indices[0], self.dim)
        x, index, *rows = (each.permute(order) for each in (x, index, *values))
        delivery = self.delivery(context, first_of_each_row(index, varying), by_element=True)
        places, *arrived = delivery.deliver(*rows)
        table = delivery.table(x)
        written = self.write(table, 0, merged.expanded(places, (len(places), *table.shape[1:]), 0), *arrived)
        return written.view(x.shape).movedim(list(range(x.ndim)), order)


class ScatterRows(Put):
    """A scatter whose index is a list that was expanded, as in message passing. Its operand is that list."""

    error = RuntimeError
    wraps = False

    def __init__(
        self, input: Operand, index: Operand, src: Operand, dim: int, write: Write, how: Reduction | None
    ) -> None:
        super().__init__(write, how, input, [*[None] * dim, index], src)

    def apply(self, x: Tensor, indices: Tensors, values: Tensors) -> Tensor:
        return _on_rows(x, indices[0], values[0], self.dim, self.write)


def _on_rows(input: Tensor, index: Tensor, src: Tensor, dim: int, write: Write, how: Reduction | None = None) -> Tensor:
    return write(input, dim, merged.expanded(index, src.shape, dim), src)


_OF_ROWS = "scatter of rows"
op(_OF_ROWS, dry_run=on_miniatures(result_like))(ScatterRows)


class Degenerate(Op):
    """PyTorch checks little of an empty index, which changes nothing, and takes a 0-d tensor for one of length 1."""

    def __init__(self, input: Operand, index: Operand, values: Operand | None) -> None:
        self.operands = (input, index, values) if values else (input, index)
        self.keeps_shards = 0 in index.shape and input.ndim > 1

    def rule(self, dtype: torch.dtype) -> Rule:
        terms = [[f"{prefix}{dim}" for dim in range(x.ndim)] for prefix, x in zip("div", self.operands, strict=False)]
        whole = frozenset(name for names in terms[self.keeps_shards :] for name in names)
        return Rule(terms, terms[:1], whole=whole, fetched=whole)


def _scatter(
    write: Write, how: Reduction | None, input: Operand, dim: int, index: Operand, src: Operand | None
) -> Op | Recipe:
    if 0 in index.shape or {input.ndim, index.ndim, (src or index).ndim} != {max(input.ndim, 1)}:
        return Degenerate(input, index, src)
    found = Scatter(write, how, input, dim := input.dim(dim), index, src)
    if not (src and is_list(index, dim) and (index.repeated or found.routes)) or found.cropped:
        return found

    def by_rows(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in(*args, *kwargs.values())
        arguments = given[input.position], as_list(given[index.position], dim), given[src.position], dim, write, how
        return calls.call(REGISTRY[_OF_ROWS], _on_rows, arguments, {})

    return Recipe(by_rows)


def _with(function: Write, *args: Any, **kwargs: Any) -> Write:
    return lambda *first: function(*first, *args, **kwargs)


_ALONG = "nothing for a whole index. Otherwise each update once, or a total for each place if updates outnumber places"


@op("scatter", sends=_ALONG, sample="torch.OP(x, 1, index, updates)")
def _plain_scatter(
    input: Operand,
    dim: int,
    index: Operand,
    src: Operand | float | None = None,
    value: float | None = None,
    reduce: str | None = None,
) -> Op | Recipe:
    options = {"reduce": reduce} if reduce else {}
    if isinstance(src, Operand):
        return _scatter(_with(torch.scatter, **options), SUM if reduce == "add" else None, input, dim, index, src)
    return _scatter(_with(torch.scatter, value if src is None else src, **options), None, input, dim, index, None)


@op("scatter_add", sends=_ALONG, sample="torch.OP(x, 1, index, updates)")
def _scatter_add(input: Operand, dim: int, index: Operand, src: Operand) -> Op | Recipe:
    return _scatter(torch.scatter_add, SUM, input, dim, index, src)


@op("scatter_reduce", sends=_ALONG, sample="torch.OP(x, 1, index, updates, 'amax')")
def _scatter_reduce(
    input: Operand, dim: int, index: Operand, src: Operand, reduce: str, include_self: bool = True
) -> Op | Recipe:
    write = _with(torch.scatter_reduce, reduce, include_self=include_self)
    return _scatter(write, Reduction(reduce, include_self), input, dim, index, src)


def _by_rows(write: Write, how: Reduction | None, input: Operand, dim: int, index: Operand, source: Operand) -> Op:
    if not input.ndim or source.ndim != input.ndim:
        return Degenerate(input, index, source)
    op = Put(write, how, input, [*[None] * input.dim(dim), index], source)
    op.wraps = False
    if not index.ndim:
        op.names = ["1"]
    return op


@op("index_add", sends=_ALONG, sample="torch.OP(x, 1, columns, updates)")
def _index_add(input: Operand, dim: int, index: Operand, source: Operand, alpha: float = 1) -> Op:
    return _by_rows(partial(torch.index_add, alpha=alpha), SUM, input, dim, index, source)


@op("index_reduce", sends=_ALONG, sample="torch.OP(x, 1, columns, updates, 'amax')")
def _index_reduce(
    input: Operand, dim: int, index: Operand, source: Operand, reduce: str, include_self: bool = True
) -> Op:
    write = _with(torch.index_reduce, reduce, include_self=include_self)
    return _by_rows(write, Reduction(reduce, include_self), input, dim, index, source)


@op("index_copy", sends=_ALONG, sample="torch.OP(x, 1, columns, updates)")
def _index_copy(input: Operand, dim: int, index: Operand, source: Operand) -> Op:
    return _by_rows(torch.index_copy, None, input, dim, index, source)


class Fill(Put):
    """The value's gradient counts each place once, however often the index names it."""

    def list_dim(self) -> int | None:
        return None


@op("index_fill", sends="nothing, but the index must be whole", sample="torch.OP(x, 1, columns, 7)")
def _index_fill(input: Operand, dim: int, index: Operand, value: float | Operand) -> Op:
    tensor = value if isinstance(value, Operand) else None
    if not input.ndim:
        return Degenerate(input, index, tensor)
    write = torch.index_fill if tensor else _with(torch.index_fill, value)
    return Fill(write, None, input, [*[None] * input.dim(dim), index], tensor)


class IndexPut(Put):
    def __init__(self, input: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool) -> None:
        super().__init__(torch.index_put, SUM if accumulate else None, input, indices, values)
        self.accumulate = accumulate

    def apply(self, x: Tensor, indices: Tensors, values: Tensors) -> Tensor:
        written: Tensor = torch.ops.aten.index_put(x, self.subscript(indices), values[0].to(x.dtype), self.accumulate)
        return written


def _try_put(input: Tensor, indices: Sequence[Tensor | None], *args: Any, **kwargs: Any) -> Any:
    """A mask of zeros has no places for the values."""
    return input if masks.are_among(indices) else torch.ops.aten.index_put(input, indices, *args, **kwargs)


@op(
    "index_put",
    sends=_ALONG,
    sample="torch.OP(row, (index,), updates, accumulate=True)",
    dry_run=on_miniatures(_try_put),
)
def _index_put(
    input: Operand, indices: Sequence[Operand | None], values: Operand, accumulate: bool = False
) -> Op | Recipe | None:
    if masks.are_among(indices):
        return Recipe(lambda input, *args, **kwargs: masked.written(input, *args, **kwargs))
    return IndexPut(input, indices, values, accumulate) if any(indices) else None

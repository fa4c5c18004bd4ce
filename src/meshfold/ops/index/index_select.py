"""Read by lists of indices: select, index_select, and indexing by tensors."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from meshfold._options import NOTABLE_BYTES
from meshfold.engine.op import Gradients, Op, Operand, Saved, Saves, Tensors, linear_in_first
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.algorithms.by_index import Delivery
from meshfold.mesh.algorithms.owned import with_spare
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_name, dim_names, term
from meshfold.ops.index import masked, masks
from meshfold.ops.shape.split_cat import as_view


@op("select_copy", dry_run=as_view("select"))
class Select(Op):
    """The one rank that holds the elements sends them to the others. The backward sends nothing."""

    def __init__(self, input: Operand, dim: int, index: int) -> None:
        self.operands, self.input, self.dim, self.index = (input,), input, input.dim(dim), index % input.shape[dim]

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim = self.input.ndim
        rule = Rule([term(ndim)], [term(ndim, {self.dim: ""})], dim_names([self.dim]), state_bytes=1)
        return linear_in_first(rule, self.operands, dtype)

    def prepare(self, context: RankContext) -> None:
        layout, wanted = context.plan.inputs[0], IndexSet.of([range(self.index, self.index + 1)])
        self.exchange = Exchange(context.group(), self.dim, lambda c: [layout.held(self.dim, c)], lambda _: [wanted])
        own = context.held(self.dim)
        self.place, self.held = (own & IndexSet.of([range(self.index)])).size, (own & wanted).size

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return self.exchange.carry(inputs, back=False)

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        result = gradients[0].new_zeros(context.local_shape())
        result.narrow(self.dim, self.place, self.held).copy_(gradients[0].narrow(self.dim, 0, self.held))
        return [result]


class Indexed(Op):
    """An op whose later operands include index tensors, one for each of `dims`, that broadcast together."""

    error: Callable[[str], Exception] = IndexError
    wraps = True  # whether a negative index counts from the end

    def __init__(self, input: Operand, indices: Sequence[Operand | None]) -> None:
        self.input, self.indices = input, [each for each in indices if each]
        self.operands = (input, *self.indices)
        self.dims = [dim for dim, each in enumerate(indices) if each]
        self.saves = Saves(inputs=range(1, len(self.operands)))
        self.shape = tuple(torch.broadcast_shapes(*(each.shape for each in self.indices)))
        self.names = [f"i{n}" for n in range(len(self.shape))]
        adjacent = self.dims[-1] - self.dims[0] == len(self.dims) - 1
        self.first = self.dims[0] if adjacent else 0  # where the dims of the indices stand in what they pick

    def index_terms(self) -> list[Term]:
        return [self.names[len(self.names) - each.ndim :] for each in self.indices]

    def picked_names(self) -> list[str]:
        others = [dim_name(dim) for dim in range(self.input.ndim) if dim not in self.dims]
        return [*others[: self.first], *self.names, *others[self.first :]]

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        given = inputs[1 : 1 + len(self.dims)] if math.prod(self.shape) else ()
        for (index, layout), dim in zip(given, self.dims, strict=False):
            size, index = self.input.shape[dim] if self.input.ndim else 1, unexpanded(index)
            bad, where = (index < -size * self.wraps) | (index >= size), f"dimension {dim} with size {size}"

            def error(value: int, where: str = where) -> Exception:
                return self.error(f"index {value} is out of bounds for {where}")

            context.note_faults(index, bad, layout, error)

    def wrapped(self, index: Tensor, dim: int) -> Tensor:
        return torch.where(index < 0, index + self.input.shape[dim], index)

    def located(self, context: RankContext, indices: Tensors) -> tuple[list[Tensor], Tensor]:
        """The local position for each index, and where this rank holds the element that they name together."""
        found = [context.held(dim).to_local(self.wrapped(x, dim)) for dim, x in zip(self.dims, indices, strict=True)]
        return [local for local, _ in found], reduce(torch.logical_and, (owned for _, owned in found))

    def subscript(self, indices: Tensors) -> list[Tensor | None]:
        return list(map(dict(zip(self.dims, indices, strict=True)).get, range(self.dims[-1] + 1)))

    def delivery(self, context: RankContext, index: Tensor, by_element: bool = False) -> Delivery:
        context.raise_faults()
        (dim,) = self.dims
        group = context.group_splitting(dim_name(dim))
        shards = [context.plan.inputs[0].held(dim, each) for each in group.coordinates()]
        return Delivery(group, shards, self.wrapped(index, dim), by_element)


class Pick(Indexed):
    """Each rank answers for its own range, and all get the result."""

    def rule(self, dtype: torch.dtype) -> Rule:
        inputs = [term(self.input.ndim), *self.index_terms()]
        names = dim_names(self.dims)
        rule = Rule(inputs, [self.picked_names()], names, state_bytes=dtype.itemsize)
        if not is_large(self.input) and math.prod(self.shape) >= math.prod(self.input.shape[d] for d in self.dims):
            rule = Rule(inputs, rule.outputs, whole=names, fetched=names)  # the input is less to send than the result
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, (local, owned) = inputs[0], self.located(context, inputs[1:])
        for dim in self.dims:
            x = x if x.shape[dim] else with_spare(x, dim)
        picked = torch.ops.aten.index(x, self.subscript(local))
        owned = owned.reshape((*owned.shape, *[1] * (picked.ndim - self.first - owned.ndim)))
        return [context.group().owned(picked.masked_fill(~owned, 0))]


class RoutedPick(Indexed):
    """For a long list of indices. The result stays sharded, and each of its elements is sent once at most."""

    traceable = False

    def rule(self, dtype: torch.dtype) -> Rule:
        name = dim_name(self.dims[0])
        rule = Rule(
            [term(self.input.ndim), ["i0"]], [self.picked_names()], ordered=frozenset({name}), follows={"i0": name}
        )
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x, index), (dim,) = inputs, self.dims
        must_repeat = self.shape[0] > self.input.shape[dim]
        distinct, places = without_repeats(index, context.held(dim).run) if must_repeat else (index, None)
        rows = self.delivery(context, distinct).read(x.movedim(dim, 0))
        rows = rows if places is None else rows.index_select(0, places)
        return [rows.movedim(0, dim).reshape(resized(x, dim, len(index)))]


def unexpanded(x: Tensor) -> Tensor:
    """With one element along each dim that only repeats it."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())] if 0 in x.stride() else x


def as_list(index: Tensor, dim: int) -> Tensor:
    """The list that `index`, which varies only along `dim`, was expanded from."""
    return index[tuple(slice(None) if d == dim else 0 for d in range(index.ndim))] if index.ndim > 1 else index


def is_list(index: Operand, dim: int) -> bool:
    """Whether it varies only along `dim`, and so names whole rows."""
    return all(
        d == dim or ((d in index.repeated or size == 1) and d not in index.sharded)
        for d, size in enumerate(index.shape)
    )


def rows_first(index: Operand, dim: int) -> tuple[list[int], int]:
    """An order of dims that starts with `dim` and ends with those that repeat, and how many come before those."""
    varying = [dim, *(d for d in range(index.ndim) if d != dim and d not in index.repeated - index.sharded)]
    return [*varying, *(d for d in range(index.ndim) if d not in varying)], len(varying)


def first_of_each_row(index: Tensor, varying: int) -> Tensor:
    """Without the dims after the first `varying`, along which it repeats. A rank may hold none of such a dim."""
    first: tuple[Any, ...] = (..., *[0] * (index.ndim - varying))
    return index[first] if index.numel() else index.new_zeros(index.shape[:varying])


def without_repeats(index: Tensor, own: range = range(0)) -> tuple[Tensor, Tensor]:
    """A list of the distinct entries, and the place of each entry in it. Without data, all count as distinct.

    To learn their number, the host would wait for a device. There the list keeps its length if this rank has rows of
    its `own`, which cost nothing to fetch, and stand where the repeats were.
    """
    if index.is_meta:
        return index.flatten(), torch.empty_like(index, dtype=torch.int64)
    if own and not index.is_cpu:
        (ascending, order), steps = index.sort(), torch.arange(len(index), device=index.device)
        firsts = torch.searchsorted(ascending, ascending)
        distinct = torch.where(firsts == steps, ascending, own.start + steps % len(own))
        return distinct, torch.empty_like(order).scatter_(0, order, firsts)
    distinct, places = index.unique(return_inverse=True)
    return distinct, places


def is_large(x: Operand) -> bool:
    return math.prod(x.shape) * x.dtype.itemsize >= NOTABLE_BYTES


def is_worth_routing(input: Operand, dim: int, index: Operand, index_dim: int) -> bool:
    """Otherwise every rank would get a result that is sharded already, or that is a good part of a large input."""
    large = is_large(input) and 4 * index.shape[index_dim] > input.shape[dim]
    return dim in input.sharded and (index_dim in index.sharded or large)


def _pick(input: Operand, indices: Sequence[Operand | None]) -> Indexed:
    (dim, index), *others = ((dim, each) for dim, each in enumerate(indices) if each)
    routed = not others and index.ndim == 1 and is_worth_routing(input, dim, index, 0)
    return (RoutedPick if routed else Pick)(input, indices)


@op("index")
def _index(input: Operand, indices: Sequence[Operand | None]) -> Op | Recipe | None:
    if masks.are_among(indices):
        return Recipe(lambda input, indices: masked.read(input, indices))
    return _pick(input, indices) if any(indices) else None


ALONG = "one number for each element picked. A long or sharded index gives a sharded result, and is routed"


@op("index_select", sends=ALONG, sample="torch.OP(x, 1, columns)")
def _index_select(input: Operand, dim: int, index: Operand) -> Op | None:
    if not input.ndim:
        return None
    op = _pick(input, [*[None] * input.dim(dim), index])
    op.wraps, op.error = False, IndexError if input.dim(dim) == 0 else RuntimeError
    if not index.ndim:
        op.names = ["1"]
    return op

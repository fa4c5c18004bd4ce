"""searchsorted, bucketize and isin: look values up in a table. Sharded values cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Extreme, integer_holding
from meshfold.local.sort import as_bits, keys_of
from meshfold.mesh.algorithms.route import Route
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term

_TABLE = "table"
_LARGEST_RATIO_TO_ROUTE = 4  # beyond it, the smaller of two sharded operands is brought to every rank
_SCRAMBLE = 0x5851F42D4C957F2D


def _is_comparable(small: Operand, large: Operand) -> bool:
    return _LARGEST_RATIO_TO_ROUTE * math.prod(small.shape) > math.prod(large.shape)


class SearchSorted(Op):
    """A value's place is the sum of its places in the shards. Sharded values go to the one shard that matters."""

    def __init__(self, table: Operand, values: Operand | float, right: bool, sorter: Operand | None = None) -> None:
        self.table, self.values, self.right, self.sorter = table, values, right, sorter
        self.operands = tuple(each for each in (table, values, sorter) if isinstance(each, Operand))
        self.length, self.follower = table.shape[-1], None
        if isinstance(values, Operand) and values.sharded and table.sharded and table.ndim == 1 and not sorter:
            self.follower = dim_name(min(values.sharded)) if _is_comparable(table, values) else None
        self.traceable = not self.follower

    def rule(self, dtype: torch.dtype) -> Rule:
        table = [*term(self.table.ndim - 1), _TABLE]
        values = [term(self.values.ndim)] if isinstance(self.values, Operand) else []
        rule = Rule([table, *values, *[table] * bool(self.sorter)], values or [[]])
        if self.follower:
            return replace(rule, ordered=frozenset({_TABLE}), follows={self.follower: _TABLE})
        return replace(rule, folded=frozenset({_TABLE}), state_bytes=integer_holding(self.length).itemsize)

    def _places(self, table: Tensor, values: Tensor | float) -> Tensor:
        values = values.contiguous() if isinstance(values, Tensor) else values
        return torch.searchsorted(table.contiguous(), values, right=self.right)

    def _routed(self, context: RankContext, table: Tensor, values: Tensor) -> Tensor:
        group, integer = context.group_splitting(_TABLE), integer_holding(self.length)
        ranks = [n for n, each in enumerate(group.coordinates()) if context.plan.inputs[0].held(0, each).size]
        holders = torch.tensor(ranks, device=table.device)
        lasts = group.gather(table[-1] if len(table) else table.new_zeros(()))[holders[:-1]]
        route = Route(group, holders[self._places(lasts, values)].flatten())
        (arrived,) = route.send(values.flatten())
        places = self._places(table, arrived) + context.held(0).run.start
        return route.reply(places.to(integer))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        table = inputs[0].detach()
        values = inputs[1].detach() if isinstance(self.values, Operand) else self.values
        if self.follower:
            return [self._routed(context, table, inputs[1].detach())]
        places = self._places(table.sort().values if self.sorter else table, values)
        return context.group().sum(places.to(integer_holding(self.length)))


class SearchBySorter(SearchSorted):
    """A shard is sorted where it lies, since its part of the sorter points to other ranks."""

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        sorter, layout = inputs[-1]
        bad = (sorter < 0) | (sorter >= self.length)
        context.note_faults(sorter, bad, layout, lambda value: RuntimeError(f"sorter index {value} is out of range"))


_ALONG = "one count for each value. If the values are sharded too, each goes to one rank, and its place comes back"


@op("searchsorted", sends=_ALONG, sample="torch.OP(chances.cumsum(1), x)")
def _searchsorted(
    sorted_sequence: Operand,
    input: Operand | float,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Operand | None = None,
) -> Op:
    return (SearchBySorter if sorter else SearchSorted)(sorted_sequence, input, right or side == "right", sorter)


@op("bucketize", sends=_ALONG, sample="torch.OP(x, running.cumsum(0))")
def _bucketize(input: Operand | float, boundaries: Operand, out_int32: bool = False, right: bool = False) -> Op:
    return SearchSorted(boundaries, input, right)


@op(
    "isin",
    sends="one byte for each element. If both operands are sharded, their distinct values meet on one rank",
    sample="torch.OP(index, counted)",
)
class IsIn(Op):
    def __init__(
        self,
        elements: Operand | float | None = None,
        test_elements: Operand | float | None = None,
        assume_unique: bool = False,
        invert: bool = False,
        element: float | None = None,
        test_element: float | None = None,
    ) -> None:
        values, table = self.given = (
            element if elements is None else elements,
            test_element if test_elements is None else test_elements,
        )
        self.operands, self.invert = tuple(each for each in self.given if isinstance(each, Operand)), invert
        self.follows: dict[str, str] = {}
        if isinstance(values, Operand) and isinstance(table, Operand) and values.sharded and table.sharded:  # noqa: SIM102
            if _is_comparable(values, table) and _is_comparable(table, values):
                self.follows = {f"{_TABLE}{min(table.sharded)}": dim_name(min(values.sharded))}
        self.traceable = not self.follows

    def rule(self, dtype: torch.dtype) -> Rule:
        values, table = self.given
        looked_up = [term(values.ndim)] if isinstance(values, Operand) else []
        searched = [[f"{_TABLE}{dim}" for dim in range(table.ndim)]] if isinstance(table, Operand) else []
        folded = frozenset(name for names in searched for name in names if name not in self.follows)
        ordered = frozenset(self.follows.values())
        return Rule(
            looked_up + searched, looked_up or [[]], folded, ordered=ordered, follows=self.follows, state_bytes=1
        )

    def _routed(self, context: RankContext, values: Tensor, table: Tensor) -> Tensor:
        group, dtype = context.group_splitting(*self.follows.values()), torch.result_type(values, table)

        def routed(distinct: Tensor) -> tuple[Route, Tensor]:
            route = Route(group, (keys_of(as_bits(distinct), distinct).long() * _SCRAMBLE >> 40) % group.size)
            return route, route.send(distinct)[0]

        distinct, inverse = values.to(dtype).unique(return_inverse=True)
        (route, asked), (_, known) = routed(distinct), routed(table.to(dtype).unique())
        return route.reply(torch.isin(asked, known))[inverse]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        values, table = inputs[0].detach(), inputs[-1].detach()
        if self.follows:
            found = self._routed(context, values, table)
        else:
            found = torch.isin(values if inputs[1:] else cast(float, self.given[0]), table)
        (anywhere,) = context.merge(Extreme(torch.uint8, largest=True), (found.to(torch.uint8),))
        return [anywhere.bool() ^ self.invert]

"""Attention a few heads at a time, among ranks that each hold a run of the positions.

Neighbouring ranks form *teams* of some width. In a team, each rank gets all of the team's positions for its own share
of the heads, with the heads of keys that those use, even if another rank gets them too. A ring joins the teams. So one
team of all ranks is an all-to-all of heads, and teams of one rank are a plain ring.

A rank takes its heads in *stages*. The tensors of the next stage arrive, and the results of the last one leave, while
it computes. Only the shards as they were given are kept for the backward, so all copies shrink with the stage.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.folds import compute_dtype
from meshfold.mesh.algorithms.ring import Ring, world_ranks
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate, mechanism
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.constants import constant
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext

Tensors = Sequence[Tensor]
# From some heads, their tensors along the queries and along the keys, and the keys' results so far, to both results.
Work = Callable[[range, Tensors, Tensors, Tensors | None], tuple[Tensors, Tensors]]


class SharedHeads:
    """Where heads are sharded, this gets a rank the heads of keys or values that its own heads of queries use."""

    def __init__(self, context: RankContext, operand: int, group: Group) -> None:
        layout, output = context.plan.inputs[operand], context.output_layout()
        self._dim, size = len(layout.shape) - 3, output.shape[-3] // layout.shape[-3]

        def used_at(coordinate: Coordinate) -> list[int]:
            return [head // size for run in output.held(len(output.shape) - 3, coordinate).runs for head in run]

        def wanted(coordinate: Coordinate) -> list[IndexSet]:
            return [IndexSet.of(range(head, head + 1) for head in dict.fromkeys(used_at(coordinate)))]

        self._group = group
        self._exchange = Exchange(self._group, self._dim, lambda each: [layout.held(self._dim, each)], wanted)
        distinct = list(dict.fromkeys(used := used_at(context.coordinate)))
        self._places = [*map(distinct.index, used)]
        self._are_whole_groups = self._places == [n * len(distinct) // len(used) for n in range(len(used))]
        self._are_whole_groups &= not used or len(used) % len(distinct) == 0

    def __call__(self, context: RankContext, x: Tensor) -> Tensor:
        if not self._exchange.changes_nothing:
            (x,) = self._exchange(self._group._replace(tether=context.tether), x)
        return x if self._are_whole_groups else x.index_select(self._dim, constant(self._places, x.device))


class Stage(NamedTuple):
    """The heads that each rank of a team works on at one time."""

    heads: Sequence[range]
    key_heads: Sequence[range]


def _parts(heads: range, group: int, most: int) -> list[range]:
    """Runs of at most so many heads. Each has whole groups that share their keys, or lies within one such group."""
    parts, start = [], heads.start
    while start < heads.stop:
        count = min(most, heads.stop - start)
        count = count // group * group if start % group == 0 and count >= group else min(count, group - start % group)
        parts.append(range(start, start := start + count))
    return parts


def stages(heads: int, key_heads: int, width: int, count: int) -> list[Stage]:
    """About `count` of them, or more where a rank's heads begin or end within a group."""
    group, ends = heads // key_heads, [heads * n // width for n in range(width + 1)]
    parts = [_parts(range(*each), group, math.ceil(heads / width / count)) for each in itertools.pairwise(ends)]
    return [
        Stage(own, [range(x.start // group, math.ceil(x.stop / group)) for x in own])
        for own in itertools.zip_longest(*parts, fillvalue=range(0))
    ]


def _unless_same(spans: Sequence[range], others: Sequence[range] | None) -> list[range]:
    return [range(0) if others and span == others[n] else span for n, span in enumerate(spans)]


def _empty_like(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """It lies in memory as `like` does, which is how the caller gets it. So that takes no copy."""
    order = [*sorted(range(3), key=like.stride().__getitem__, reverse=True), 3]
    return torch.empty_permuted((*like.shape[:3], width), order, dtype=dtype, device=like.device)


@dataclass(frozen=True)
class Trade:
    ring: Ring  # Its stride is the width of a team.
    query_spans: Sequence[range]  # of each rank in this rank's team
    key_spans: Sequence[range]
    stages: Sequence[Stage]

    @property
    def queries(self) -> range:
        return range(self.query_spans[0].start, self.query_spans[0].start + sum(map(len, self.query_spans)))

    @property
    def keys(self) -> range:
        return range(self.key_spans[0].start, self.key_spans[0].start + sum(map(len, self.key_spans)))

    @property
    def _place(self) -> int:
        return self.ring.group.rank % self.ring.stride

    @mechanism("heads in stages")
    def _start(self, data: Tensor, received: Sequence[int], sent: Sequence[int]) -> Callable[[], Tensor]:
        """An all-to-all within each team."""
        group = self.ring.group
        ranks, mesh_dim = world_ranks(group)
        lengths = [0] * len(ranks), [0] * len(ranks)
        for rank, coming, leaving in zip(ranks[group.rank - self._place :], received, sent, strict=False):
            lengths[0][rank], lengths[1][rank] = coming * data.element_size(), leaving * data.element_size()
        arrival = group.comm.start_all_to_all(data.view(torch.uint8), *lengths, mesh_dim)
        dtype = data.dtype
        return lambda: arrival().view(dtype)

    def _fetch(self, x: Tensor, heads: Sequence[range], spans: Sequence[range]) -> Callable[[], Tensor]:
        """Positions travel outermost, so that what arrives needs no copy."""
        if self.ring.stride == 1:
            return lambda: x[:, heads[0].start : heads[0].stop]
        (batch, _, length, width), own = x.shape, len(heads[self._place])
        sent = [length * batch * len(each) * width for each in heads]
        data = x.new_empty(sum(sent))
        for part, each in zip(data.split(sent), heads, strict=True):
            part.view(length, batch, len(each), width).copy_(x[:, each.start : each.stop].permute(2, 0, 1, 3))
        arrival = self._start(data, [len(span) * batch * own * width for span in spans], sent)
        return lambda: arrival().view(sum(map(len, spans)), batch, own, width).permute(1, 2, 0, 3)

    def _give_back(
        self, x: Tensor, into: Tensor, heads: Sequence[range], spans: Sequence[range], adds: bool
    ) -> Callable[[], None]:
        """Gives a function that puts what comes back in its place."""
        (batch, _, length, width), write = into.shape, Tensor.add_ if adds else Tensor.copy_
        if self.ring.stride == 1:
            write(into[:, heads[0].start : heads[0].stop], x)
            return lambda: None
        data = x.permute(2, 0, 1, 3).to(into.dtype, memory_format=torch.contiguous_format).reshape(-1)
        received = [length * batch * len(each) * width for each in heads]
        arrival = self._start(data, received, [len(span) * batch * x.shape[1] * width for span in spans])

        def take_in() -> None:
            for part, each in zip(arrival().split(received), heads, strict=True):
                write(into[:, each.start : each.stop], part.view(length, batch, len(each), width).permute(1, 2, 0, 3))

        return take_in

    def _send_inputs(self, number: int, rows: Tensors, pairs: Tensors) -> list[Callable[[], Tensor]]:
        """Heads of keys that a rank has from the stage before stay where they are."""
        stage = self.stages[number]
        new = _unless_same(stage.key_heads, self.stages[number - 1].key_heads if number else None)
        arrivals = [self._fetch(x, stage.heads, self.query_spans) for x in rows]
        return arrivals + [self._fetch(x, new, self.key_spans) for x in pairs if any(new)]

    def _repeats_keys(self) -> bool:
        used = [{head for stage in self.stages for head in stage.key_heads[n]} for n in range(self.ring.stride)]
        return sum(map(len, used)) > len(set().union(*used))

    def run(
        self, work: Work, rows: Tensors, pairs: Tensors, columns: Sequence[tuple[int, torch.dtype]], gives_pairs: bool
    ) -> list[Tensor]:
        """Gives the results for this rank's queries, which have these widths and dtypes, and perhaps for its keys."""
        if self.ring.stride > 1:
            self.ring.group.comm.announce(rows[0], world_ranks(self.ring.group)[1])
        of_rows, adds = [_empty_like(rows[0], *each) for each in columns], self._repeats_keys()
        of_pairs = [
            _empty_like(x, x.shape[3], compute_dtype(x.dtype) if adds else x.dtype).zero_()
            for x in (pairs if gives_pairs else ())
        ]
        coming, returning = self._send_inputs(0, rows, pairs), list[Callable[[], None]]()
        held: Tensors = ()  # the keys and values at hand
        so_far: Tensors | None = None
        for number, stage in enumerate(self.stages):
            is_last, arrived = number + 1 == len(self.stages), [arrival() for arrival in coming]
            coming = [] if is_last else self._send_inputs(number + 1, rows, pairs)
            if not number or stage.key_heads[self._place] != self.stages[number - 1].key_heads[self._place]:
                held, so_far = arrived[len(rows) :] or [x[:, :0] for x in held], None
            found, so_far = work(stage.heads[self._place], arrived[: len(rows)], held, so_far)
            del arrived
            while returning:
                returning.pop(0)()
            for x, into in zip(found, of_rows, strict=True):
                returning.append(self._give_back(x, into, stage.heads, self.query_spans, adds=False))
            done = _unless_same(stage.key_heads, None if is_last else self.stages[number + 1].key_heads)
            for x, into in zip(so_far, of_pairs, strict=True) if any(done) else ():
                returning.append(self._give_back(x[:, : len(done[self._place])], into, done, self.key_spans, adds))
            found = x = ()  # type: ignore[assignment]
        while returning:
            returning.pop(0)()
        return [*of_rows, *of_pairs]

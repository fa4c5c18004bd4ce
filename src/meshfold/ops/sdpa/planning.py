"""Choose what each mesh dim splits in attention, by what that costs in traffic and on the busiest rank."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed.tensor import Placement, Replicate

from meshfold._torch import dtensor
from meshfold.mesh.comm import reshard
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.merge import merge_cost
from meshfold.mesh.comm.prices import ACCELERATORS_ON_A_HOST, WITHIN_A_HOST
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.planner import Plan, Role, Split
from meshfold.mesh.plan.rule import BoundRule
from meshfold.ops.sdpa.masks.table import Table, regions_within

SHARED_HEADS = ("key_head", "value_head")  # where there are fewer than of queries, but more than one
QUERIES = Split("query", 1)  # each rank has all keys already
KEYS = Split("key", 1, also=("masked_key",))  # each rank gets all queries, and their states are merged
RING = Split("query", 1, also=("key",))  # Its ranks may also trade positions for heads, in teams.

BYTES_A_FLOP_TO_HELP = 2  # what a helper is sent for a query, over what it computes for each of its keys
_FLOPS = 2, 7  # for each pair and each feature of its key and value: forward, and with the backward
_SLOWER_IN_PIECES = 1.05  # on the host. An accelerator is charged for the launches and passes below.
_LAUNCHES_A_TILE, _PASSES_A_TILE = 40, 24  # to merge its state and add its gradients; passes are over the queries
_SLOWER_FOR_MEMORY = 1.01, 1.15  # what fewer copies may cost: always, and with `low_memory` or in inference
_MOST_STAGES = 16
_LEAST_STAGE = 1 << 20, 1 << 24  # bytes of a rank's queries, on the host and on an accelerator


class Load(NamedTuple):
    """What a plan depends on in a mask. The numbers are rounded, so that similar batches share a plan."""

    share: float  # of all pairs, those in sight
    skew: float  # the pairs of the busiest rank's queries over the mean
    reach: float  # of all keys, the most that one rank needs from others
    is_band: bool  # A ring can balance such work with no more traffic.


def _rounded(x: float) -> float:
    return x and 2 ** (round(4 * math.log2(x)) / 4)


def _chunks(length: int, ranks: int) -> list[range]:
    size = -(-length // ranks)
    return [range(length)[n * size : (n + 1) * size] for n in range(ranks)]


def load_of(table: Table, ranks: int) -> Load:
    """For so many ranks that share the positions."""
    if ("load", ranks) not in table.derived:
        pairs, fetched = [], []
        for queries, own in zip(_chunks(table.queries, ranks), _chunks(table.keys, ranks), strict=True):
            parts = [part for row in table.rows for part in regions_within(row, queries, range(table.keys))]
            seen = IndexSet.union(IndexSet((part.keys,)) for part in parts)
            pairs.append(sum(part.pairs for part in parts) / len(table.rows))
            fetched.append(seen.size - (seen & IndexSet.of([own])).size)
        share, skew = sum(pairs) / max(table.queries * table.keys, 1), max(pairs) * ranks / (sum(pairs) or 1)
        numbers = map(_rounded, (share, skew, max(fetched) / max(table.keys, 1)))
        table.derived["load", ranks] = Load._make([*numbers, table.only_region is not None])
    load: Load = table.derived["load", ranks]
    return load


def ranks_along_positions(*layouts: Layout) -> int:
    return max(math.prod(cut.ranks for cut in layout.cuts[-2]) for layout in layouts)


def result_layout(plan: Plan, dtype: torch.dtype, output: int = 0) -> Layout:
    """Like the queries."""
    computed, query = plan.output(output, dtype), plan.sources[0]
    extra = len(computed.shape) - len(query.shape)

    def placed(placement: Placement) -> Placement:
        sharding = dtensor.sharding(placement)
        if not sharding or None in (plan.rule.inputs[0][sharding[0]], plan.rule.outputs[output][sharding[0] + extra]):
            return Replicate()
        return dtensor.make_shard(sharding[0] + extra, sharding[1])

    return computed.placed([*map(placed, query.placements)])


class Way(NamedTuple):
    plan: Plan
    width: int = 1  # of the teams within its ring
    stages: int = 1


@dataclass(frozen=True)
class Planner:
    rule: BoundRule
    sources: tuple[Layout, ...]
    comm: Communicator
    dtype: torch.dtype
    load: Load
    gradients: Sequence[bool]  # for each operand, whether it needs one
    low_memory: bool

    @property
    def queries_may_travel(self) -> bool:
        """Not if a mask or a bias has a row for each, which only the query's own rank holds."""
        return not any("query" in labels and labels[-1] != "sink" for labels in self.rule.inputs[3:] if labels)

    def _roles(self, mesh_dim: int) -> Iterator[Role]:
        """None of them gathers keys that the user has split by position."""
        ranks, sizes, sharded = self.comm.shape[mesh_dim], self.rule.sizes, {}
        for n, (labels, source) in enumerate(zip(self.rule.inputs, self.sources, strict=True)):
            if sharding := dtensor.sharding(source.placements[mesh_dim]):
                sharded[n] = labels[sharding[0]], sharding[1]
        if not sharded or ranks == 1:
            yield None
            return
        may_replicate = 1 not in sharded or (sharded[1][0] != "key" and sizes.get(sharded[1][0] or "", 1) < ranks)
        shared = tuple(label for label in SHARED_HEADS if label in sizes)
        for label in filter(None, self.rule.outputs[0][:-2]):
            given = [factor for each, factor in sharded.values() if each == label]
            for factor in dict.fromkeys(given or [1] * (sizes[label] >= ranks)):
                if label == "head" and shared and (given or all(sizes[each] % ranks == 0 for each in shared)):
                    yield Split(label, factor, also=shared)
                if may_replicate or label in self.rule.inputs[1]:
                    yield Split(label, factor)
        yield from [QUERIES] * may_replicate
        yield from (RING, KEYS)

    def _can_run(self, plan: Plan) -> bool:
        """No process group spans several mesh dims, but the world's. And a rank's part of a mask is one run of keys."""
        ring = self._ranks(plan, RING)
        if RING in plan.roles and KEYS in plan.roles[plan.roles.index(RING) :]:
            return False
        return plan.roles.count(RING) < 2 or (ring == math.prod(self.comm.shape) and bool(self.comm.world()))

    def _ranks(self, plan: Plan, role: Role) -> int:
        return math.prod(size for size, each in zip(self.comm.shape, plan.roles, strict=True) if each == role)

    def _heads(self, plan: Plan, operand: int) -> int:
        return math.prod(plan.inputs[operand].local_shape((0,) * len(plan.roles))[-3:-2])

    def _ways(self, plan: Plan) -> Iterator[Way]:
        ring, heads = self._ranks(plan, RING), self._heads(plan, 0)
        # The parts of an all-to-all lie in the order of the ranks.
        is_in_order = plan.roles.count(RING) < 2 or (world := self.comm.world() or []) == sorted(world)
        may_trade = ring > 1 and is_in_order and self.queries_may_travel and self.rule.inputs[0][-3:-2] == ("head",)
        size = plan.inputs[0].largest_shard * self.dtype.itemsize
        count = min(size // _LEAST_STAGE[plan.prices.is_accelerator], _MOST_STAGES) if self.low_memory else 1
        for width in range(1, min(ring, heads) + 1) if may_trade else [1]:
            if ring % width == 0:
                yield Way(plan, width, max(min(count, math.ceil(heads / width)), 1) if ring > 1 else 1)

    def _moving_cost(self, plan: Plan) -> float:
        computed, returned = plan.output(0, self.dtype), result_layout(plan, self.dtype)
        moves = [*zip(self.sources, plan.inputs, strict=True), (computed, returned)]
        moves += [(returned, computed)] * any(self.gradients)
        moves += [(plan.gradient(n)[0], x.settled()) for n, x in enumerate(self.sources) if self.gradients[n]]
        steps = (step for move in moves for step in reshard.steps(*move))
        return sum(plan.prices.of_move(step.received) for step in steps if step.received)

    def _can_balance(self, way: Way) -> bool:
        """Whether the busy ranks of a ring have enough keys for each query to make it worth sending."""
        ring = self._ranks(way.plan, RING) // way.width
        keys = min(self.load.share * self.load.skew, 1 / ring) * self.rule.sizes["key"]
        return self.queries_may_travel and keys >= BYTES_A_FLOP_TO_HELP * way.plan.prices.flops_a_byte

    def _computing_cost(self, way: Way) -> float:
        plan, sizes = way.plan, self.rule.sizes
        fixed, ring = self._ranks(plan, QUERIES) * self._ranks(plan, KEYS), self._ranks(plan, RING) // way.width
        is_skewed = fixed > 1 or (ring > 1 and not self._can_balance(way))
        pairs = self.load.share * sizes["query"] * sizes["key"] / fixed / ring
        *batch, heads = (1, *plan.output(0, self.dtype).local_shape((0,) * len(plan.roles))[:-2])
        flops = math.prod(batch) * math.ceil(heads / way.width) * pairs * (sizes["feature"] + sizes["value"])
        flops *= _FLOPS[any(self.gradients)] * (min(self.load.skew, fixed * ring) if is_skewed else 1)
        is_slower = self._ranks(plan, RING) * self._ranks(plan, KEYS) > 1 and not plan.prices.is_accelerator
        return flops * (_SLOWER_IN_PIECES if is_slower else 1) / plan.prices.flops_a_byte

    def _bytes(self, way: Way) -> tuple[float, float]:
        """Of the queries, and of the keys and values, that a rank works on after any trade."""
        query, key, value = (x.largest_shard * self.dtype.itemsize for x in way.plan.inputs[:3])
        return query, (key + value) * max(way.width / max(self._heads(way.plan, 1), 1), 1)

    def _key_stages(self, way: Way) -> int:
        return min(way.stages, max(self._heads(way.plan, 1) // way.width, 1))

    def _ring_cost(self, way: Way) -> float:
        prices, ring, (queries, pairs) = way.plan.prices, self._ranks(way.plan, RING) // way.width, self._bytes(way)
        if ring == 1:
            return 0
        shards, lent = min(self.load.reach * ring, ring - 1), 0.0
        if not self.load.is_band and self._can_balance(way):
            lent = max(min(self.load.skew, ring) - 1, 0) * (2 * queries + pairs)
        trips = 3 if any(self.gradients) else 1
        tiles = 1 + min(shards, self.load.share * ring)
        merging = prices.of_work(round(tiles * way.stages * _LAUNCHES_A_TILE), tiles * _PASSES_A_TILE * queries)
        pairs *= way.stages / self._key_stages(way)  # Stages that share their keys each pass them round.
        return merging + trips * (way.stages * max(math.ceil(shards), 1) * prices.collective + shards * pairs + lent)

    def _trading_cost(self, way: Way) -> float:
        """The backward fetches all tensors again, and the gradient and the output too."""
        if way.width == 1:
            return 0
        plan, (queries, pairs) = way.plan, self._bytes(way)
        stride = math.prod(self.comm.shape[len(plan.roles) - plan.roles[::-1].index(RING) :])
        is_near = plan.prices.is_accelerator and ACCELERATORS_ON_A_HOST % (way.width * stride) == 0
        prices = WITHIN_A_HOST if is_near else plan.prices
        collectives, moved = (15, 6 * queries + 3 * pairs) if any(self.gradients) else (6, 2 * queries + pairs)
        cost = collectives * way.stages * prices.of_move(round(moved * (1 - 1 / way.width) / collectives / way.stages))
        return cost * prices.flops_a_byte / plan.prices.flops_a_byte

    def _price(self, way: Way, moving: float) -> tuple[int, float]:
        """Memory comes first: sharded queries are brought together only if they are few."""
        plan, (query, key) = way.plan, self.sources[:2]
        gathered = [m for m, role in enumerate(plan.roles) if role == KEYS and m in query.sharding_mesh_dims]
        state_bytes = 4 * plan.output(0, self.dtype).largest_shard
        cost: float = sum(merge_cost(state_bytes, self.comm.shape[m], plan.prices) for m in plan.merged)
        cost += moving + self._computing_cost(way) + self._ring_cost(way) + self._trading_cost(way)
        return len(gathered) if 2 * query.nbytes > key.nbytes else 0, cost

    def _copies(self, way: Way) -> float:
        """Roughly, the bytes that the backward holds beside the shards and their gradients."""
        plan, (queries, pairs) = way.plan, self._bytes(way)
        moved = sum(new.largest_shard for old, new in zip(self.sources, plan.inputs, strict=True) if old is not new)
        at_work = 6 * (queries / way.stages + pairs / self._key_stages(way)) if RING in plan.roles else 0
        return 4 * moved * self.dtype.itemsize + at_work * (2 if way.width > 1 else 1)

    def cheapest(self) -> Way:
        choices = itertools.product(*map(self._roles, range(len(self.comm.shape))))
        plans = filter(self._can_run, (Plan(self.rule, self.sources, roles, self.comm.prices) for roles in choices))
        moving = ((plan, self._moving_cost(plan)) for plan in plans)
        priced = [(way, self._price(way, cost)) for plan, cost in moving for way in self._ways(plan)]
        best, (gathers, _) = min(priced, key=lambda each: each[1])
        # Of the rings that are nearly as fast as the fastest of them, the one with the fewest copies wins.
        is_staged = any(way.stages > 1 for way, _ in priced)
        rings = [(way, price) for way, price in priced if RING in way.plan.roles and (way.stages > 1) == is_staged]
        if not (rings and (is_staged or best.width > 1)):
            return best
        # Without a backward nothing else is held, so these copies make the peak.
        bound = gathers, _SLOWER_FOR_MEMORY[is_staged or not any(self.gradients)] * min(cost for _, (_, cost) in rings)
        return min([best, *(way for way, price in rings if price <= bound)], key=self._copies)

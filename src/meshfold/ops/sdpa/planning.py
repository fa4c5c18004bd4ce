"""Choose what each mesh dim splits in attention, by what that costs in traffic and on the busiest rank."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.tensor import Placement, Replicate

from meshfold._torch import dtensor
from meshfold.mesh.comm import reshard
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.merge import merge_cost
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.planner import Plan, Role, Split
from meshfold.mesh.plan.rule import BoundRule
from meshfold.ops.sdpa.pattern import Band

SHARED_HEADS = ("key_head", "value_head")  # where there are fewer than of queries, but more than one
QUERIES = Split("query", 1)  # each rank has all keys already
KEYS = Split("key", 1, also=("masked_key",))  # each rank gets all queries, and their states are merged
RING = Split("query", 1, also=("key",))

_FLOPS = 2, 7  # for each pair and each feature of its key and value: forward, and with the backward
_SLOWER_IN_PIECES = 1.05


def result_layout(plan: Plan, dtype: torch.dtype) -> Layout:
    """Like the queries."""
    computed, query = plan.output(0, dtype), plan.sources[0]
    extra = len(computed.shape) - len(query.shape)

    def placed(placement: Placement) -> Placement:
        sharding = dtensor.sharding(placement)
        if not sharding or plan.rule.inputs[0][sharding[0]] is None:
            return Replicate()
        return dtensor.make_shard(sharding[0] + extra, sharding[1])

    return computed.placed([*map(placed, query.placements)])


@dataclass(frozen=True)
class Planner:
    rule: BoundRule
    sources: tuple[Layout, ...]
    comm: Communicator
    dtype: torch.dtype
    band: Band
    has_documents: bool
    gradients: Sequence[bool]  # for each operand, whether it needs one

    def _roles(self, mesh_dim: int) -> Iterator[Role]:
        """None of them gathers keys that the user has split by position."""
        ranks, sizes, sharded = self.comm.shape[mesh_dim], self.rule.sizes, {}
        for n, (labels, source) in enumerate(zip(self.rule.inputs, self.sources, strict=True)):
            if (sharding := dtensor.sharding(source.placements[mesh_dim])) and "position" not in labels:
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

    def _moving_cost(self, plan: Plan) -> float:
        computed, returned = plan.output(0, self.dtype), result_layout(plan, self.dtype)
        moves = [*zip(self.sources, plan.inputs, strict=True), (computed, returned)]
        moves += [(returned, computed)] * any(self.gradients)
        moves += [(plan.gradient(n)[0], x.settled()) for n, x in enumerate(self.sources) if self.gradients[n]]
        steps = (step for move in moves for step in reshard.steps(*move))
        return sum(plan.prices.of_move(step.received) for step in steps if step.received)

    def _computing_cost(self, plan: Plan) -> float:
        sizes, (by_queries, by_keys, ring) = self.rule.sizes, (self._ranks(plan, x) for x in (QUERIES, KEYS, RING))
        queries, keys = range(sizes["query"]), range(sizes["key"])
        last_queries = queries[len(queries) * (by_queries - 1) // by_queries :]
        corner = self.band.clipped(last_queries, keys[: len(keys) // by_keys])
        pairs = max(corner.pairs, self.band.clipped(queries, keys).pairs / by_queries / by_keys) / ring
        layers = math.prod(plan.output(0, self.dtype).local_shape((0,) * len(plan.roles))[:-2])
        flops = layers * pairs * (sizes["feature"] + sizes["value"]) * _FLOPS[any(self.gradients)]
        return flops * (_SLOWER_IN_PIECES if ring * by_keys > 1 else 1) / plan.prices.flops_a_byte

    def _folding_cost(self, plan: Plan) -> float:
        prices, ring, keys = plan.prices, self._ranks(plan, RING), self.rule.sizes["key"]
        state_bytes = 4 * plan.output(0, self.dtype).largest_shard
        total: float = sum(merge_cost(state_bytes, self.comm.shape[m], prices) for m in plan.merged)
        # Documents are taken to be short. If they are not, computing costs far more than any of this.
        reach = 0 if self.has_documents else min(self.band.behind + self.band.ahead, keys)
        shards = min(reach * ring / max(keys, 1), ring - 1)
        each = sum(x.largest_shard * x.dtype.itemsize for x in plan.inputs[1:3])
        trips = 3 if any(self.gradients) else 1
        return total + trips * (max(math.ceil(shards), ring > 1) * prices.collective + shards * each)

    def _price(self, plan: Plan) -> tuple[int, float]:
        """Memory comes first: sharded queries are brought together only if they are few."""
        query, key = self.sources[:2]
        gathered = [m for m, role in enumerate(plan.roles) if role == KEYS and m in query.sharding_mesh_dims]
        cost = self._moving_cost(plan) + self._computing_cost(plan) + self._folding_cost(plan)
        return len(gathered) if 2 * query.nbytes > key.nbytes else 0, cost

    def cheapest(self) -> Plan:
        choices = itertools.product(*map(self._roles, range(len(self.comm.shape))))
        plans = filter(self._can_run, (Plan(self.rule, self.sources, roles, self.comm.prices) for roles in choices))
        return min(plans, key=self._price)

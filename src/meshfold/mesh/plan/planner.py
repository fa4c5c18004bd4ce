"""Apply a rule to the operands' layouts: price the ways to split the work, and take the cheapest.

A plan depends only on what all ranks know alike, or they would issue different collectives.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate

from meshfold._cache import cached_property
from meshfold._options import NOTABLE_BYTES
from meshfold._torch import dtensor
from meshfold.folds import is_low_precision, may_defer_sum
from meshfold.mesh.comm import reshard
from meshfold.mesh.comm.merge import merge_cost
from meshfold.mesh.comm.prices import HOST, Prices
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.rule import BoundRule, Labels


class Split(NamedTuple):
    """A mesh dim divides the dims with this label."""

    label: str
    split_factor: int
    also: tuple[str, ...] = ()  # labels that it divides instead, in an operand without that one


class Pending(NamedTuple):
    """A mesh dim carries the `Partial` sum of these operands through."""

    operands: tuple[int, ...]


Role = Split | Pending | None  # with None, all ranks of the mesh dim do the same work


class Gather(NamedTuple):
    """The movement of a whole operand, which the user should hear of."""

    operand: int
    mesh_dim: int
    sent: int  # bytes, by all ranks together
    reason: str


def _partial_where(pending: Iterable[bool]) -> list[Placement]:
    return [Partial() if each else Replicate() for each in pending]


@dataclass(frozen=True)
class Plan:
    rule: BoundRule
    sources: tuple[Layout, ...]
    roles: tuple[Role, ...]
    prices: Prices = HOST

    @cached_property
    def mesh_shape(self) -> tuple[int, ...]:
        return self.sources[0].mesh_shape

    @cached_property
    def splits(self) -> Mapping[int, str]:
        """The label that each mesh dim divides. Those with one rank divide nothing."""
        roles = enumerate(self.roles)
        return {
            mesh_dim: role.label
            for mesh_dim, role in roles
            if isinstance(role, Split) and self.mesh_shape[mesh_dim] > 1
        }

    @cached_property
    def merged(self) -> tuple[int, ...]:
        """The mesh dims across which states are merged."""
        rule = self.rule.rule
        labels = rule.never_deferred if rule.defers_sum else rule.folded
        return tuple(mesh_dim for mesh_dim, label in self.splits.items() if label in labels)

    @cached_property
    def is_local(self) -> bool:
        """Whether PyTorch's own op, run on each shard, gives the result."""
        rule = self.rule.rule
        return not (rule.folded | rule.indexed | rule.exchanged | rule.listed) & set(self.splits.values())

    def _layout(
        self,
        labels: Labels,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        elsewhere: Sequence[Placement],
        plain: Collection[str] = (),
    ) -> Layout:
        placements = list(elsewhere)
        for mesh_dim, role in enumerate(self.roles):
            if isinstance(role, Split) and (own := [x for x in (role.label, *role.also) if x in labels]):
                factor = 1 if own[0] in plain else role.split_factor
                placements[mesh_dim] = dtensor.make_shard(labels.index(own[0]), factor)
            elif isinstance(role, Split) and (own := self.rule.rule.lists_of(role.label, labels)):
                placements[mesh_dim] = dtensor.make_shard(labels.index(own[0]), 1)
        lengths = self.sources[0].lengths
        return Layout(self.mesh_shape, tuple(placements), shape, dtype, self._strided_means_order, lengths)

    def layout(self, labels: Labels, dtype: torch.dtype) -> Layout:
        """How a tensor with these dims would be split."""
        shape = tuple(self.rule.sizes[label] if label else 1 for label in labels)
        return self._layout(labels, shape, dtype, [Replicate()] * len(self.roles))

    @cached_property
    def _strided_means_order(self) -> bool:
        return any(source.strided_means_order for source in self.sources)

    def _pending_for(self, operand: int) -> list[bool]:
        return [isinstance(role, Pending) and operand in role.operands for role in self.roles]

    @cached_property
    def inputs(self) -> tuple[Layout, ...]:
        """The layouts in which the op needs its operands."""
        wanted = (
            self._layout(labels, source.shape, source.dtype, _partial_where(self._pending_for(n)))
            for n, (labels, source) in enumerate(zip(self.rule.inputs, self.sources, strict=True))
        )
        return tuple(old if old == new else new for old, new in zip(self.sources, wanted, strict=True))

    @cached_property
    def _outputs(self) -> dict[tuple[int, torch.dtype], Layout]:
        return {}

    def output(self, index: int, dtype: torch.dtype) -> Layout:
        if (key := (index, dtype)) not in self._outputs:
            self._outputs[key] = self._output(index, dtype)
        return self._outputs[key]

    def _output(self, index: int, dtype: torch.dtype) -> Layout:
        rule = self.rule.rule
        pending = [
            isinstance(role, Pending) or (rule.defers_sum and m in self.splits) for m, role in enumerate(self.roles)
        ]
        labels, shape = self.rule.outputs[index], self.rule.output_shapes[index]
        return self._layout(labels, shape, dtype, _partial_where(pending), plain=rule.exchanged)

    def gradient(self, operand: int) -> tuple[Layout, Layout]:
        """The layout in which an operand's gradient comes out of the op, and the one in which it is returned."""
        source = self.sources[operand]
        elsewhere = _partial_where(mesh_dim in self.splits for mesh_dim in range(len(self.roles)))
        computed = self._layout(self.rule.inputs[operand], source.shape, source.dtype, elsewhere)
        rest = computed.settled() if is_low_precision(source.dtype) and not self.prices.is_accelerator else computed

        def returned(old: Placement, new: Placement) -> Placement:
            if dtensor.sharding(old):
                return old
            # DTensor cannot squeeze a sharded dim, as the backward of `x[:, None]` would have to.
            return Replicate() if (sharding := dtensor.sharding(new)) and source.shape[sharding[0]] == 1 else new

        return computed, source.placed([*map(returned, source.placements, rest.placements)]).for_user()

    @cached_property
    def state_bytes(self) -> int:
        """What one rank contributes to a merge."""
        shown = dict.fromkeys(label for labels in self.rule.inputs for label in labels if label)
        rows = tuple(label for label in shown if label not in self.rule.rule.folded)
        return self.layout(rows, torch.uint8).largest_shard * self.rule.rule.state_bytes

    def moves(self) -> Iterator[tuple[int, reshard.Step]]:
        """The steps that communicate, each with its operand."""
        for operand, (source, target) in enumerate(zip(self.sources, self.inputs, strict=True)):
            if source is not target:
                yield from ((operand, step) for step in reshard.steps(source, target) if step.received)

    @cached_property
    def merging_cost(self) -> int:
        return sum(merge_cost(self.state_bytes, self.mesh_shape[mesh_dim], self.prices) for mesh_dim in self.merged)

    @cached_property
    def cost(self) -> int:
        # A move counts as two collectives, since its gradient must come back.
        moving = sum(self.prices.collective + self.prices.of_move(step.received) for _, step in self.moves())
        moving += self.prices.collective * len(self.rule.rule.exchanged.intersection(self.splits.values()))
        return moving + self.merging_cost

    def _loses_much(self, operand: int) -> bool:
        """Whether a large operand is sharded over fewer mesh dims than it was."""
        source, target = self.sources[operand], self.inputs[operand]
        return source.nbytes >= NOTABLE_BYTES and bool(source.sharding_mesh_dims - target.sharding_mesh_dims)

    def gathers(self) -> Iterator[Gather]:
        ranks = math.prod(self.mesh_shape)
        sizes = [math.prod(source.shape) for source in self.sources]
        for operand, step in self.moves():
            if self.rule.rule.listed and not self._loses_much(operand):
                continue  # A mask or a short list is expected to move.
            sent = step.received * ranks
            if isinstance(step, reshard.Settle):
                if self.sources[operand].nbytes >= NOTABLE_BYTES:
                    yield Gather(operand, step.mesh_dim, sent, "the sum of its Partial shares")
            elif step.undone:
                dim, cuts = step.undone
                label, rule = self.rule.inputs[operand][dim], self.rule.rule
                if label in rule.becomes or (step.made and step.made[0] == dim):
                    continue
                if label in (rule.whole - rule.fetched) | rule.lists:
                    yield Gather(operand, cuts[-1].mesh_dim, sent, f"dim {dim} whole")
                elif sizes[operand] == max(sizes):  # moving labels or weights to the data is no gather
                    why = ", to be sharded like its other operands" if sizes[1:] else ""
                    yield Gather(operand, cuts[-1].mesh_dim, sent, f"dim {dim} whole{why}")
        # A result that is no smaller than the data: top-k of nearly everything, or a gather of it.
        if not self.merged or self.rule.rule.holds_gradients:
            return
        outputs = max(self.output(n, self.sources[0].dtype).largest_shard for n in range(len(self.rule.outputs)))
        if 2 * outputs > sizes[0] > self.inputs[0].largest_shard < outputs and self.sources[0].nbytes >= NOTABLE_BYTES:
            yield Gather(0, self.merged[0], self.state_bytes * ranks, "most of it on every rank")

    def gathers_for(self, reason: str | None) -> tuple[Gather, ...]:
        """What to report if the op's own exchange brings most of the first operand to one rank."""
        mesh_dims = [m for m, label in self.splits.items() if label in self.rule.rule.exchanged]
        notable = self.sources[0].nbytes >= NOTABLE_BYTES
        return (Gather(0, mesh_dims[0], self.sources[0].nbytes, reason),) if reason and notable else ()


def _may_stay_pending(source: Layout, mesh_dim: int, prices: Prices) -> bool:
    placement = source.placements[mesh_dim]
    is_sum = type(placement) is Partial and placement in (Partial("sum"), Partial("avg"))
    return is_sum and may_defer_sum(source.dtype, prices.is_accelerator)


def _roles(rule: BoundRule, sources: Sequence[Layout], mesh_dim: int, prices: Prices) -> tuple[list[Role], list[Role]]:
    """What a mesh dim could do with some operand left as it is, and what it could do after resharding."""
    natural: list[Role] = []
    sharded: list[Labels] = []
    for operand, (labels, source) in enumerate(zip(rule.inputs, sources, strict=True)):
        placement = source.placements[mesh_dim]
        if (operand and rule.rule.keeps_first) or rule.rule.lists.intersection(labels):
            continue  # It goes wherever the others are.
        if sharding := dtensor.sharding(placement):
            sharded.append(labels)
            if (label := labels[sharding[0]]) and label not in rule.rule.whole:
                factor = 1 if label in rule.rule.ordered else sharding[1]
                natural.append(Split(rule.rule.becomes.get(label, label), factor))
        elif operand in rule.rule.linear and _may_stay_pending(source, mesh_dim, prices):
            natural.append(Pending((operand,)))
    if rule.rule.additive and all(_may_stay_pending(source, mesh_dim, prices) for source in sources):
        natural = [Pending(tuple(range(len(sources))))]
    bound = rule.rule.folded | rule.rule.whole
    ranks = sources[0].mesh_shape[mesh_dim]
    free = [
        label for labels in sharded for label in labels if label and label not in bound and rule.sizes[label] >= ranks
    ]
    resharded: list[Role] = [Split(rule.rule.becomes.get(label, label), 1) for label in free]
    if not natural:
        return [*resharded, None] if ranks > 1 else [None], []
    # A result that keeps the split dim would only have to be moved back.
    kept = isinstance(natural[0], Split) and any(natural[0].label in labels for labels in rule.outputs)
    agreed = len(set(natural)) == 1
    return natural, [] if kept and agreed else resharded


class Decision(NamedTuple):
    plan: Plan
    gathers: tuple[Gather, ...]  # empty if the plan moves an operand only because that is cheaper


def decide(rule: BoundRule, sources: Sequence[Layout], prices: Prices = HOST) -> Decision:
    options = [_roles(rule, sources, mesh_dim, prices) for mesh_dim in range(len(sources[0].mesh_shape))]

    def cheapest(choices: Sequence[Sequence[Role]], price: Callable[[Plan], tuple[int, ...]]) -> Plan:
        plans = [Plan(rule, tuple(sources), roles, prices) for roles in itertools.product(*map(dict.fromkeys, choices))]
        return min(plans, key=price) if len(plans) > 1 else plans[0]

    plan = cheapest([natural for natural, _ in options], lambda plan: (any(plan.gathers()), plan.cost))
    if plan.is_local and plan.inputs == plan.sources:  # It sends nothing, whatever the sizes.
        return Decision(plan, ())
    unavoidable = any(plan.gathers())
    # A caller with local pieces could not tell which dim a result is split along, if that went by cost.
    may_move = unavoidable or sources[0].lengths is None
    if may_move and plan.cost > 2 * prices.collective:  # below that, no move can win
        moved = cheapest([natural + resharded for natural, resharded in options], lambda plan: (plan.cost,))
        plan = moved if moved.cost + prices.collective < plan.cost or unavoidable else plan
    return Decision(plan, tuple(plan.gathers()) if unavoidable else ())

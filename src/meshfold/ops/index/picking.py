"""What the ops that read or write by a mask share: their rule, and the list of what the mask picks.

Each rank looks at its own shard of the mask. The ranks then tell each other how much they have picked, which gives each
element its place in the list. That list is sharded evenly, so only the elements near a border change hands.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.mesh.algorithms.compaction import Compaction, Stretches, picked_by
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, term

PICKED = "picked"


class Entries(NamedTuple):
    """Where an operand has its entries for the picks."""

    position: int  # among the operands
    dim: int | None  # None if one entry serves all picks


class ByMask(Op):
    """Its first operands are a tensor and a mask, or a mask alone. Operands with an entry for each pick follow.

    The mask lies over the dims `masked`, or else the two broadcast. Lists of indices may go into the dims `indexed`.
    """

    runs = Runs.ALWAYS
    traceable = False
    keeps_first = False
    is_linear = False

    def __init__(self, aligned: Sequence[Operand], masked: range | None = None, indexed: Collection[int] = ()) -> None:
        self.names = names = term(max(x.ndim for x in aligned))
        self.masked = masked = masked or range(len(names))
        *tensors, mask = aligned
        self.operands, self.mask_position = tuple(aligned), len(tensors)
        self._terms: list[Term] = [names[len(names) - x.ndim :] for x in tensors]
        self._terms.append(names[masked.stop - mask.ndim : masked.stop])
        self._whole, self._lists = {names[dim] for dim in indexed}, set[str]()

        taken = sorted([*masked, *indexed])
        self.list_dim = taken[0] if taken and taken[-1] - taken[0] < len(taken) else 0
        self.list_term = [name for dim, name in enumerate(names) if dim not in taken]
        self.list_term.insert(self.list_dim, PICKED)

        # Ranks that all have the whole mask can count each other's picks without a collective.
        self.whole_mask_position: int | None = None
        if any(x.sharded for x in tensors) and not mask.sharded and not (mask.layout and mask.layout.is_pending):
            self.whole_mask_position = self._add(mask, unsplit := [f"whole{dim}" for dim in range(mask.ndim)])
            self._whole.update(unsplit)

    def _add(self, operand: Operand, names: Term) -> int:
        self.operands += (operand,)
        self._terms.append(names)
        return len(self.operands) - 1

    def add_entries(self, entries: Operand, names: Term, broadcasts: bool = True) -> Entries:
        """Add an operand whose dims are the last of `names`, of which `PICKED` has an entry for each pick."""
        own = [*["1"] * entries.ndim, *names][len(names) :]
        along = own.index(PICKED) if PICKED in own else None
        if along is not None and broadcasts and entries.shape[along] == 1:
            own[along], along = "1", None
        if along is not None:
            own[along] = f"entries{len(self.operands)}"
            (self._lists if along in entries.sharded else self._whole).add(own[along])
        return Entries(self._add(entries, own), along)

    def rule_for(self, *outputs: Term, **sizes: int) -> Rule:
        return Rule(
            self._terms,
            outputs,
            whole=frozenset(self._whole),
            listed=frozenset(self.names[dim] for dim in self.masked),
            lists=frozenset(self._lists | ({PICKED} if PICKED in outputs[0] else set())),
            keeps_first=self.keeps_first,
            linear=frozenset({0} if self.is_linear else ()),
            sizes=sizes,
        )


class Picks:
    """What the mask picks on this rank, in one call."""

    def __init__(self, op: ByMask, context: RankContext, inputs: Tensors) -> None:
        self._op, self._plan, self._inputs, self.group = op, context.plan, inputs, context.group_listing()
        self.layout = context.plan.layout(tuple(op.names), torch.bool)
        shape = self.layout.local_shape(context.coordinate)
        self.x = inputs[0].expand(shape)
        mask = inputs[op.mask_position].expand(shape[op.masked.start : op.masked.stop])
        self.positions = cast(Tensors, mask.nonzero(as_tuple=True))
        self._stretches = self._counted(mask) if self.group.mesh_dims else None
        self.count = int(self._stretches.counts.sum()) if self._stretches else len(self.positions[0])
        context.found_length = self.count

    def _counted(self, mask: Tensor) -> Stretches:
        op = self._op
        layout = self._plan.layout(tuple(op.names[dim] for dim in op.masked), torch.bool)
        if op.whole_mask_position is None:
            return picked_by(self.group, layout, mask, is_whole=False)
        return picked_by(self.group, layout, self._inputs[op.whole_mask_position].expand(layout.shape), is_whole=True)

    def dealt(self, picked: Tensor) -> Tensor:
        """This rank's shard of the list, given what it has picked."""
        if not self._stretches:
            return picked
        dim = self._op.list_dim
        return Compaction(self._stretches, self.count).deal(picked.movedim(dim, 0))[0].movedim(0, dim)

    def length_of(self, entries: Entries) -> int:
        return self.count if entries.dim is None else self._plan.inputs[entries.position].shape[entries.dim]

    def own(self, entries: Entries) -> Tensor:
        """The entries for what this rank has picked."""
        local, dim = self._inputs[entries.position], entries.dim
        if dim is None:
            return local
        if not self._stretches:
            return local.narrow(dim, 0, self.count)
        if not self._plan.inputs[entries.position].cuts[dim]:
            return local.index_select(dim, self._stretches.own_places())
        return Compaction(self._stretches, self.length_of(entries)).collect(local.movedim(dim, 0)).movedim(0, dim)

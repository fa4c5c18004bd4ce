"""Pass a state along a chain of affine maps, within a rank and across ranks.

A stretch of a linear recurrence turns the state before it into `transition * state + increment`. Two such maps compose
into one, so a rank can tell the others all that they need of its shard by sending one of them. The gradient runs along
the same chain from its other end, with transposed transitions, and so is this very function again.

Transitions and increments are `[batch, pieces, ...]`. A *dense* transition is a matrix; any other scales each element.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism


@dataclass(frozen=True)
class Chain:
    group: Group  # the ranks that hold the pieces, in order
    is_dense: bool
    needs_final: bool  # Otherwise the last rank has nothing to tell, and the final state is given as zeros.
    is_reversed: bool = False

    def __call__(self, transitions: Tensor, increments: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        """The state before each piece, and that after the last rank's last. All ranks have it and `initial` alike."""
        chain = replace(self, group=self.group._replace(tether=None))
        before, final = self.group.tethered(lambda *x: _Followed.apply(chain, *x), transitions, increments, initial)
        return before, final

    def _step(self, transition: Tensor, increment: Tensor, state: Tensor) -> Tensor:
        return (transition @ state).add_(increment) if self.is_dense else torch.addcmul(increment, transition, state)

    def _in_order(self, count: int) -> range:
        return range(count)[:: -1 if self.is_reversed else 1]

    def _walk(self, transitions: Tensor, increments: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        before = increments.new_empty(increments.shape)
        for n in self._in_order(increments.shape[1]):
            before[:, n] = state
            state = self._step(transitions[:, n], increments[:, n], state)
        return before, state

    def _composed(self, transitions: Tensor, increments: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self._in_order(increments.shape[1])
        transition, increment = transitions[:, first], increments[:, first]
        for n in others:
            transition = transitions[:, n] @ transition if self.is_dense else transitions[:, n] * transition
            increment = self._step(transitions[:, n], increments[:, n], increment)
        return transition, increment

    @mechanism("carry")
    def run(self, transitions: Tensor, increments: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        ranks = self._in_order(self.group.size)
        place = ranks.index(self.group.rank)
        own = transitions.new_zeros(transitions[:, 0].shape), initial.new_zeros(initial.shape)
        if place == 0:  # It knows its state already, so its own walk gives the others theirs.
            before, state = self._walk(transitions, increments, initial)
            own = own[0], state
        elif self.needs_final or place < len(ranks) - 1:
            own = self._composed(transitions, increments)
        all_transitions, all_increments = self.group.gather_all(*own)
        states = [all_increments[ranks[0]]]
        for rank in ranks[1 : None if self.needs_final else place]:
            states.append(self._step(all_transitions[rank], all_increments[rank], states[-1]))
        if place:
            before, _ = self._walk(transitions, increments, states[place - 1])
        return before, states[-1].clone() if self.needs_final else torch.zeros_like(initial)


class _Followed(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, chain: Chain, transitions: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(transitions.device.type, enabled=False):
            before, final = chain.run(transitions, *others)
        ctx.chain, ctx.label = chain, "a linear recurrence"
        ctx.save_for_backward(transitions, before)
        return before, final

    @staticmethod
    def backward(ctx: Any, of_before: Tensor, of_final: Tensor) -> tuple[Tensor | None, ...]:
        (transitions, before), chain = ctx.saved_tensors, ctx.chain
        _, for_transitions, _, for_initial = ctx.needs_input_grad
        back = replace(chain, needs_final=for_initial, is_reversed=not chain.is_reversed)
        of_after, of_initial = back(transitions.mT if chain.is_dense else transitions, of_before, of_final)
        of_transitions = None
        if for_transitions:
            with torch.autocast(before.device.type, enabled=False):
                products = of_after @ before.mT if chain.is_dense else of_after * before
            of_transitions = products.sum_to_size(transitions.shape)
        return None, of_transitions, of_after, of_initial if for_initial else None

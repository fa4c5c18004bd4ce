"""On a fast link, a fold of a small tensor costs more in launches than it saves in bytes.

The operands are then resharded so that PyTorch's own kernel gets whole rows. The results go back to where the fold
would have left them, so no placement depends on this choice.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from meshfold.mesh.comm import reshard
from meshfold.mesh.plan.planner import Plan, Split


class Work(NamedTuple):
    """What an op's forward does beyond PyTorch's, if one of `labels` is split. Its backward does about as much."""

    labels: frozenset[str]
    launches: int
    passes: int  # over the first operand's shard, to read or to write it


def cheaper_detour(plan: Plan, work: Work, dtypes: Sequence[torch.dtype]) -> Plan:
    """`plan` itself if there is none. `dtypes` are those of the outputs that the user gets."""
    rule, prices = plan.rule, plan.prices
    leaving = [mesh_dim for mesh_dim, label in plan.splits.items() if label in work.labels]
    if not (leaving and prices.is_accelerator):
        return plan

    def cost(other: Plan) -> int:
        back = (reshard.steps(other.output(n, dtype), plan.output(n, dtype)) for n, dtype in enumerate(dtypes))
        steps = [*(step for _, step in other.moves()), *(step for each in back for step in each if step.received)]
        total = sum(prices.of_move(step.received) for step in steps) + other.merging_cost
        if other is not plan:
            return total + prices.collective  # in doubt, send less
        shard_bytes = plan.inputs[0].largest_shard * plan.inputs[0].dtype.itemsize
        return total + prices.of_work(work.launches, work.passes * shard_bytes)

    ranks = math.prod(plan.mesh_shape[mesh_dim] for mesh_dim in leaving)
    bound = work.labels | rule.rule.whole
    free = [label for label in rule.inputs[0] if label and label not in bound and rule.sizes[label] >= ranks]
    detours = [
        replace(plan, roles=tuple(Split(label, 1) if m in leaving else role for m, role in enumerate(plan.roles)))
        for label in free
    ]
    return min([plan, *detours], key=cost)

"""Turn DTensor's own way for a call into a step of the short path, if that way sends nothing.

`_torch/short/ops.py` runs the steps.
"""

from dataclasses import replace
from functools import cache

import torch
from torch.distributed.tensor import Replicate, Shard

from meshfold._torch import dispatch, dtensor
from meshfold._torch.proposal import Proposal
from meshfold._torch.short import ops
from meshfold.dtensor import partials
from meshfold.dtensor.boundary import communicator, layout_in


def _cuts(position: int, old: dtensor.Spec, new: dtensor.Spec) -> list[tuple[int, int, int, int]] | None:
    """How this rank takes its part under `new` from its part under `old`. None unless it only has to cut whole dims."""
    changed = [(before, after) for before, after in zip(old.placements, new.placements, strict=True) if before != after]
    if not all(type(before) is Replicate and type(after) is Shard for before, after in changed):
        return None
    assert old.tensor_meta
    source, dims = layout_in(old, old.shape, old.tensor_meta.dtype), {getattr(after, "dim", 0) for _, after in changed}
    target, coordinate = source.placed(new.placements), communicator(old.mesh).coordinate
    if any(source.cuts[dim] or any(cut.split_factor > 1 for cut in target.cuts[dim]) for dim in dims):
        return None
    runs = {dim: target.held(dim, coordinate).run for dim in dims}
    return [(position, dim, run.start if run else 0, len(run)) for dim, run in runs.items()]


@cache
def _may_have_steps(op: dispatch.Overload) -> bool:
    """DTensor's C++ is quicker with the long lists of an optimizer."""
    is_special = torch.Tag.nondeterministic_seeded in op.tags or torch.Tag.inplace_view in op.tags
    return not (is_special or dispatch.out_names(op) or dispatch.op_name(op).startswith(("_foreach_", "_fused_")))


def step_for(call: Proposal) -> ops.Step | None:
    """For a call that DTensor's own way serves with nothing around it."""
    if not (_may_have_steps(call.op) and call.exists and (outcome := call.outcome())):
        return None
    results, moves, changes = outcome
    # The value of a number may decide what becomes of a `Partial` operand.
    has_numbers = any(isinstance(each, int | float | complex) for each in (*call.args, *call.kwargs.values()))
    if has_numbers and ops.ignores_numbers(call.op) and any(map(partials.is_pending, call.tensors)):
        return None
    cuts = []
    for position, old, new in moves:
        if (own := _cuts(position, old, new)) is None or (position == 0 and results is None):
            return None
        cuts += own
    return None if cuts and call.op.is_view else ops.Step(results, cuts, changes)


def step_for_share(call: Proposal, is_stock: bool) -> ops.Step | None:
    """For a call whose small `Partial` result is left unfinished only on its way to a weight's gradient."""
    if is_stock:
        step = step_for(call)
    else:  # A sum keeps the order in memory of its operand's dims, but a share is row-major.
        exit = partials.exit_of_share(call.args, call.kwargs)
        is_row_major = call.args[0].is_contiguous() or sum(size > 1 for size in exit.computed.shape) < 2
        step = ops.Step(exit.spec) if is_row_major else None
    return step and replace(step, only_if=partials.is_finding_share)

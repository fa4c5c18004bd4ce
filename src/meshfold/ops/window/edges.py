"""A window op on a long shard, without a frame.

A frame is a copy of the shard, which the backward keeps, and cutting the output to size is another. Where shards
line up with their outputs, the op runs on the shard as it is. Only the outputs at its two ends lack a neighbour's
elements; those are computed again from thin frames, and written over.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import dim_name
from meshfold.ops.window.halo import Sliding

# The thin frames are work done twice, which for a shorter shard costs more than the copies.
SHARD_TO_FRAMES = 16


def _ends(axis: Sliding, padding_after: int, held: range, owed: range) -> tuple[range, range] | None:
    """The outputs to compute again, or None if this shard needs a frame."""
    own_outputs = (len(held) + axis.padding + padding_after - axis.extent) // axis.stride + 1
    if not owed or held.start != owed.start * axis.stride or own_outputs != len(owed):
        return None
    # Neither end is ever empty, so that all ranks record the same steps.
    head = owed[: max(-(-axis.padding // axis.stride), 1)]
    tail = owed[-max(-(-padding_after // axis.stride), 1) :]
    framed = sum(len(axis.reach(end).frame) for end in (head, tail))
    return (head, tail) if head.stop <= tail.start and framed * SHARD_TO_FRAMES <= len(held) else None


@dataclass(frozen=True)
class Seams:
    dim: int
    exchange: Exchange  # gives a thin frame for each end
    in_frames: list[range]  # where each end lies in the output of its frame
    in_shard: list[range]  # and in that of the shard

    @staticmethod
    def if_long(context: RankContext, dim: int, axis: Sliding, padding_after: int) -> "Seams | None":
        """None unless every shard of `dim` can do without a frame."""
        group = context.group_splitting(dim_name(dim))
        held = {c: context.plan.inputs[0].held(dim, c) for c in group.coordinates()}
        output = context.output_layout()
        ends: dict[Coordinate, tuple[range, range]] = {}
        for c, shard in held.items():
            if len(shard.runs) != 1 or not (found := _ends(axis, padding_after, shard.run, output.held(dim, c).run)):
                return None
            ends[c] = found
        exchange = Exchange(
            group,
            dim,
            held=lambda c: [held[c]],
            wanted=lambda c: [IndexSet.of([axis.reach(end).frame]) for end in ends[c]],
            needed=lambda c: [IndexSet.of([axis.reach(end).needed]) for end in ends[c]],
        )
        own = ends[context.coordinate]
        in_frames = [_counted_from(axis.reach(end).first, end) for end in own]
        return Seams(dim, exchange, in_frames, [_counted_from(own[0].start, end) for end in own])

    def __call__(self, group: Group, x: Tensor, op: Callable[[Tensor], Tensor]) -> Tensor:
        """`op` must give a new tensor that its backward does not read."""
        pairs = zip(self.exchange(group, x), self.in_frames, strict=True)
        ends = torch.cat([op(frame).narrow(self.dim, run.start, len(run)) for frame, run in pairs], self.dim)
        places = torch.cat([torch.arange(run.start, run.stop, device=x.device) for run in self.in_shard])
        return op(x).index_copy_(self.dim, places, ends)


def _counted_from(first: int, run: range) -> range:
    return range(run.start - first, run.stop - first)

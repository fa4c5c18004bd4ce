"""The halo mechanism that convolution, pooling and upsampling share.

Each rank is owed a plain shard of the output. For each split dim it fetches the inputs that those outputs read,
from however many ranks hold them, runs the op on that frame, and keeps the outputs that it is owed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from meshfold.engine.dry_run import DryRun, with_shapes
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term

ALONG = "a halo. Batch and channels cost nothing"

Sizes = int | Sequence[int]


def per_axis(value: Sizes, count: int) -> tuple[int, ...]:
    listed = tuple(value) if isinstance(value, Sequence) else (value,)
    return tuple(map(int, listed * count if len(listed) == 1 else listed))


def empty_batch(axes: int | None, batched: int = 1) -> DryRun:
    """Rehearse at the real size, but with no samples in the first `batched` tensors. `axes` allows unbatched ones."""

    def shapes(real: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        if axes is not None and len(real[0]) == axes + 1:
            return [*([0, *shape] for shape in real[:batched]), *real[batched:]]
        emptied = ([int(shape[:1] != real[0][:1]), *shape[1:]] if shape else shape for shape in real[:batched])
        return [*emptied, *real[batched:]]

    return with_shapes(shapes)


class Reach(NamedTuple):
    needed: range  # the inputs that some outputs read
    frame: range  # those to run the op on; the others among them may hold anything
    first: int  # the global index of the first output that the op then gives


class Axis(Protocol):
    @property
    def outputs(self) -> int: ...

    def reach(self, outputs: range) -> Reach: ...


@dataclass(frozen=True)
class Sliding:
    """A frame starts at a multiple of the stride, so the op runs with its own padding and sees the real edges."""

    length: int
    extent: int  # of a dilated window
    stride: int
    padding: int  # before the first element
    outputs: int

    def reach(self, outputs: range) -> Reach:
        low, high = outputs[0] * self.stride - self.padding, outputs[-1] * self.stride - self.padding + self.extent
        stop = min(self.length, max(high, self.extent))
        first = max(0, min(low, stop - self.extent)) // self.stride
        return Reach(range(max(low, 0), min(high, self.length)), range(first * self.stride, stop), first)


class Windowed(Op):
    runs = Runs.ON_EMPTY_SHARD
    keeps_channels_last = True
    saves = Saves(inputs=(0,))
    outputs = 1

    def __init__(self, input: Operand, axes: Sequence[Axis]) -> None:
        self.operands, self.input = (input,), input
        self.space = range(input.ndim - len(axes), input.ndim)
        self.axes = dict(zip(self.space, axes, strict=True))

    def rule(self, dtype: torch.dtype) -> Rule:
        names = {dim: f"out{dim}" for dim in self.space}
        return Rule(
            [term(self.input.ndim)],
            [term(self.input.ndim, names)] * self.outputs,
            sizes={names[dim]: axis.outputs for dim, axis in self.axes.items()},
            follows={name: dim_name(dim) for dim, name in names.items()},
        )

    def owed(self, context: RankContext, dim: int, coordinate: Coordinate) -> range:
        return context.output_layout().held(dim, coordinate).run

    def reach(self, context: RankContext, dim: int, coordinate: Coordinate) -> Reach:
        owed = self.owed(context, dim, coordinate)
        reach = self.axes[dim].reach(owed or range(1))
        return reach if owed else reach._replace(needed=range(0))

    def halo(self, context: RankContext, dim: int, operand: int = 0, along: int | None = None) -> Exchange:
        """The exchange for output dim `dim`, which an operand has as its dim `along`."""
        along = dim if along is None else along
        return Exchange(
            context.group_splitting(dim_name(dim)),
            along,
            held=lambda c: [context.plan.inputs[operand].held(along, c)],
            wanted=lambda c: [IndexSet.of([self.reach(context, dim, c).frame])],
            needed=lambda c: [IndexSet.of([self.reach(context, dim, c).needed])],
        )

    def prepare(self, context: RankContext) -> str | None:
        split = context.plan.rule.rule.exchanged.intersection(context.plan.splits.values())
        self.halos = {dim: self.halo(context, dim) for dim in self.axes if dim_name(dim) in split}
        self.reaches = {dim: self.reach(context, dim, context.coordinate) for dim in self.halos}
        self.kept = {dim: self.owed(context, dim, context.coordinate) for dim in self.halos}
        whole = (dim for dim, halo in self.halos.items() if halo.most_needed == self.input.shape[dim] > 1)
        return next((f"dim {dim} whole for one window" for dim in whole), None)

    def frames(self, context: RankContext) -> Mapping[int, IndexSet]:
        """The global indices of each spatial dim of the framed input."""
        return {dim: self.halos[dim].wanted[0] if dim in self.halos else context.held(dim) for dim in self.space}

    def framed(self, context: RankContext, inputs: Tensors) -> Tensors:
        x, *others = inputs
        for halo in self.halos.values():
            (x,) = [x] if halo.changes_nothing else halo(context.group(), x)
        return [x, *others]

    def on_frame(self, context: RankContext, inputs: Tensors) -> Tensors:
        return self.native(context.call, inputs)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        outputs = on_nonempty(context, self.framed(context, inputs), partial(self.on_frame, context))
        for dim, kept in self.kept.items():
            outputs = [x.narrow(dim, kept.start - self.reaches[dim].first if kept else 0, len(kept)) for x in outputs]
        return outputs

    def global_indices(self, context: RankContext, local: Tensor, shape: Sequence[int]) -> Tensor:
        """From flat positions in the space of a frame of `shape` to those in the whole input."""
        found, step = torch.zeros_like(local), 1
        for dim, held in reversed(list(self.frames(context).items())):
            found += held.to_global(local % shape[dim]) * step
            local, step = local // shape[dim], step * self.input.shape[dim]
        return found

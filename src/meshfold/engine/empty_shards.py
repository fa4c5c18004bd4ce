"""Run an op that would object to an empty shard: such a rank runs it on one made-up element, and drops the result."""

from collections.abc import Callable

import torch
from torch import Tensor

from meshfold.engine.op import Op, Runs, Tensors
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.plan.context import RankContext


def _padded(x: Tensor, dims: list[int], fill: float) -> Tensor:
    if x.requires_grad:  # what is computed here counts for nothing, even where its gradient is NaN
        x = torch.where(x.new_zeros((), dtype=torch.bool), x, x.detach())
    for dim in dims:
        x = torch.cat([x, x.new_full(resized(x, dim, 1), fill if x.is_floating_point() else 0)], dim)
    return x


def on_nonempty(context: RankContext, inputs: Tensors, work: Callable[[Tensors], Tensors], fill: float = 0) -> Tensors:
    rule, split = context.plan.rule, context.plan.splits.values()
    empty = [
        {dim: label for dim, label in enumerate(labels) if not x.shape[dim] and label in split and source.shape[dim]}
        for labels, x, source in zip(rule.inputs, inputs, context.plan.sources, strict=True)
    ]
    if not any(empty):
        return work(inputs)
    dropped = {label for each in empty for label in each.values()}
    outputs = work([_padded(x, list(dims), fill) for x, dims in zip(inputs, empty, strict=True)])
    return [
        x[tuple(slice(0 if label in dropped else None) for label in labels)] if dropped.intersection(labels) else x
        for x, labels in zip(outputs, rule.outputs, strict=False)
    ]


class NativeOnNonempty(Op):
    runs = Runs.ON_EMPTY_SHARD

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return on_nonempty(context, inputs, lambda padded: self.native(context.call, padded))

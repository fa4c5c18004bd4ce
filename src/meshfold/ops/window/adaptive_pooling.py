"""Adaptive pooling. Short windows use a halo. Long ones, as in global pooling, are folded."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.op import Operand, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names
from meshfold.ops.reduce.base import widened
from meshfold.ops.window.halo import Reach, Sizes, Windowed, empty_batch, per_axis

_ALONG = "a halo; or, if there are fewer outputs than each has inputs, one number for each output"
_NOWHERE = torch.iinfo(torch.int64).max


@dataclass(frozen=True)
class _Adaptive:
    """Output i covers the inputs from `floor(i * length / outputs)` to `ceil((i + 1) * length / outputs)`."""

    length: int
    outputs: int

    def reach(self, outputs: range) -> Reach:
        inputs = range(outputs.start * self.length // self.outputs, -(-outputs.stop * self.length // self.outputs))
        return Reach(inputs, inputs, outputs.start)

    def touching(self, held: IndexSet) -> range:
        """The outputs that read some of `held`, or the first if it is empty."""
        inputs = range(held.runs[0].start, held.runs[-1].stop) if held.runs else range(1)
        return _Adaptive(self.outputs, self.length).reach(inputs).needed


class _Windows:
    """The windows of some outputs within the inputs that are here, padded to one width."""

    def __init__(self, axis: _Adaptive, outputs: range, held: IndexSet, x: Tensor, dim: int) -> None:
        numbers = torch.arange(outputs.start, outputs.stop, device=x.device)
        starts, stops = numbers * axis.length // axis.outputs, -(-(numbers + 1) * axis.length // axis.outputs)
        low, high = (torch.searchsorted(held.indices(x.device), each)[:, None] for each in (starts, stops))
        width = min(x.shape[dim], -(-axis.length // axis.outputs) + 1)
        places, after = low + torch.arange(width, device=x.device), [1] * (x.ndim - dim - 1)
        self._dim, self._places = dim, places.clamp(max=x.shape[dim] - 1)
        self._beyond, self.lengths = (places >= high).view(*places.shape, *after), (stops - starts).view(-1, *after)

    def of(self, x: Tensor, fill: float) -> Tensor:
        picked: Tensor = x.index_select(self._dim, self._places.flatten()).unflatten(self._dim, self._places.shape)
        return picked.masked_fill(self._beyond, fill)


def _largest(values: Tensor, indices: Tensor, dim: int) -> list[Tensor]:
    """As in PyTorch's pooling, the first of equal values wins, but the last NaN."""
    x = values.detach()
    order = torch.where(x != x, -1 - indices, torch.where(x == x.amax(dim, keepdim=True), indices, _NOWHERE))
    place = order.argmin(dim, keepdim=True)
    return [each.gather(dim, place).squeeze(dim) for each in (values, indices)]


class AdaptivePool(Windowed):
    def __init__(self, axes: int, largest: bool, input: Operand, output_size: Sizes) -> None:
        windows = [_Adaptive(*each) for each in zip(input.shape[-axes:], per_axis(output_size, axes), strict=True)]
        super().__init__(input, windows)
        self.windows, self.largest, self.outputs = dict(zip(self.space, windows, strict=True)), largest, 1 + largest
        self.function = getattr(torch.ops.aten, f"adaptive_{'max' if largest else 'avg'}_pool{axes}d")
        self.folded = [dim for dim, axis in self.windows.items() if 0 < axis.outputs**2 <= axis.length]

    def rule(self, dtype: torch.dtype) -> Rule:
        rule, folded = super().rule(dtype), dim_names(self.folded)
        unpooled = dim_names(dim for dim, axis in self.windows.items() if not axis.outputs)
        rule = replace(
            rule,
            folded=folded,
            whole=unpooled,
            follows={name: leader for name, leader in rule.follows.items() if leader not in folded | unpooled},
            state_bytes=4 * math.prod(self.windows[dim].outputs for dim in self.folded),
        )
        return rule if self.largest else linear_in_first(rule, self.operands, dtype)

    def on_frame(self, context: RankContext, inputs: Tensors) -> Tensors:
        x, frames = inputs[0] if self.largest else widened(inputs[0]), self.frames(context)
        split = [dim for dim in self.space if dim_name(dim) in context.plan.splits.values()]
        with torch.autocast(x.device.type, enabled=False):
            pooled = self.function(x, [x.shape[d] if d in split else self.windows[d].outputs for d in self.space])
        parts = [pooled[0], self.global_indices(context, pooled[1], x.shape)] if self.largest else [pooled]
        fills = [-math.inf, _NOWHERE] if self.largest else [0]
        for dim in split:
            axis = self.windows[dim]
            outputs = axis.touching(frames[dim]) if dim in self.folded else self.kept[dim] or range(1)
            windows = _Windows(axis, outputs, frames[dim], parts[0], dim)
            values, *indices = map(windows.of, parts, fills)
            parts = _largest(values, indices[0], dim + 1) if self.largest else [values.sum(dim + 1) / windows.lengths]
            if dim in self.folded:
                padding = (*[0, 0] * (x.ndim - dim - 1), outputs.start, axis.outputs - outputs.stop)
                parts = [torch.constant_pad_nd(each, padding, fill) for each, fill in zip(parts, fills, strict=True)]
        return parts

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        # A rank with no inputs along a folded dim still has outputs, as their label is another.
        parts, group = super().forward(context, *inputs), context.group()
        if self.largest and group.mesh_dims:
            values, indices = group.gather_all(*parts)
            return _largest(values, indices, 0)
        return group.sum(*parts)


for _axes, _input in enumerate(("image", "picture", "volume"), 1):
    _declare = partial(op, sends=_ALONG, sample=f"F.OP({_input}, 2)", dry_run=empty_batch(_axes))
    _declare(f"adaptive_avg_pool{_axes}d", also=[f"_adaptive_avg_pool{_axes}d"])(partial(AdaptivePool, _axes, False))
    _declare(f"adaptive_max_pool{_axes}d")(partial(AdaptivePool, _axes, True))

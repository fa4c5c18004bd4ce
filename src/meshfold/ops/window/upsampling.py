"""The ops behind `F.interpolate`.

Where an output reads depends on its global index, so split dims are interpolated here, one after the other.
PyTorch's op then does the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.engine.op import Op, Operand, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.reduce.base import widened
from meshfold.ops.window.halo import ALONG, Reach, Sizes, Windowed, empty_batch, per_axis
from meshfold.ops.window.pooling import WholeSpace

_CUBIC = -0.75  # the slope of Keys' kernel at 1


def _cubic_weights(t: Tensor) -> list[Tensor]:
    """For the four inputs around a point that lies `t` past the second."""
    near = [((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1 for gap in (t, 1 - t)]
    far = [_CUBIC * (gap - 1) * (gap - 2).square() for gap in (1 + t, 2 - t)]
    return [far[0], *near, far[1]]


@dataclass(frozen=True)
class _Resampling:
    mode: str
    length: int
    outputs: int
    factor: float | None
    align_corners: bool
    dtype: torch.dtype  # in which PyTorch computes positions; their rounding decides which inputs are read

    def taps(self, outputs: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs that each of `outputs` reads, and their weights if there are several."""
        scale = 1 / self.factor if self.factor and self.factor > 0 else self.length / self.outputs
        if self.mode == "nearest" and self.outputs in (self.length, 2 * self.length):
            return [outputs * self.length // self.outputs], []
        if self.mode.startswith("nearest"):
            position = (outputs.float() + 0.5 * (self.mode != "nearest")) * scale
            return [position.long().clamp(max=self.length - 1)], []
        if self.mode == "linear" and self.outputs == self.length:
            return [outputs], []
        if self.align_corners:
            position = outputs.to(self.dtype) * ((self.length - 1) / (self.outputs - 1) if self.outputs > 1 else 0)
        else:
            position = (outputs.to(self.dtype) + 0.5) * scale - 0.5
        position = position.clamp(min=0) if self.mode == "linear" else position
        below = position.floor().clamp(max=self.length - 1)
        t = (position - below).clamp(0, 1)
        offsets, weights = ((0, 1), [1 - t, t]) if self.mode == "linear" else ((-1, 0, 1, 2), _cubic_weights(t))
        return [(below.long() + offset).clamp(0, self.length - 1) for offset in offsets], weights

    def reach(self, outputs: range) -> Reach:
        with dispatch.without_dispatch_modes():
            places, _ = self.taps(torch.tensor([outputs[0], outputs[-1]], device="cpu"))
            inputs = range(int(places[0][0]), int(places[-1][1]) + 1)
        return Reach(inputs, inputs, outputs.start)


@local_kernel
def _weighted_sum(*tensors: Tensor) -> Tensor:
    terms = [widened(x) * weight for x, weight in zip(tensors[::2], tensors[1::2], strict=True)]
    return sum(terms[1:], terms[0])


class Upsampling(Windowed):
    def __init__(self, name: str, input: Operand, axes: Sequence[_Resampling]) -> None:
        super().__init__(input, axes)
        self.function, self.saves = getattr(torch.ops.aten, name).default, Saves()
        self.resamplings = dict(zip(self.space, axes, strict=True))

    def rule(self, dtype: torch.dtype) -> Rule:
        return linear_in_first(super().rule(dtype), self.operands, dtype)

    def on_frame(self, context: RankContext, inputs: Tensors) -> Tensors:
        (x,) = inputs
        for dim, reach in self.reaches.items():
            kept = self.kept[dim] or range(1)
            places, weights = self.resamplings[dim].taps(torch.arange(kept.start, kept.stop, device=x.device))
            read = [x.index_select(dim, each - reach.frame.start) for each in places]
            weights = [each.view(-1, *[1] * (x.ndim - dim - 1)) for each in weights]
            x = (
                _weighted_sum(*(each for pair in zip(read, weights, strict=True) for each in pair))
                if weights
                else read[0]
            )
        if len(self.reaches) == len(self.space):
            return [x]
        sizes = [x.shape[dim] if dim in self.reaches else axis.outputs for dim, axis in self.resamplings.items()]
        factors = [None if dim in self.reaches else axis.factor for dim, axis in self.resamplings.items()]
        first = self.resamplings[self.space[0]]
        return [self.function(x, sizes, *[first.align_corners] * (not first.mode.startswith("nearest")), *factors)]


def _upsampling(
    name: str, mode: str, input: Operand, output_size: Sizes | None = None, *rest: Any, **keywords: Any
) -> Op:
    """The factors come as a list, or one by one after `align_corners`."""
    lengths, given = input.shape[2:], list(rest)
    align_corners = not mode.startswith("nearest") and (given.pop(0) if given else keywords["align_corners"])
    names = ["scales"] if len(lengths) == 1 else ["scales_d", "scales_h", "scales_w"][-len(lengths) :]
    listed = given[0] if given and isinstance(given[0], Sequence) else keywords.get("scale_factors")
    factors = listed or [*given, *map(keywords.get, names[len(given) :])]
    if output_size is None:
        output_size = [math.floor(length * factor) for length, factor in zip(lengths, factors, strict=True)]
    sizes = per_axis(output_size, len(lengths))
    if mode == "antialiased" or not (input.dtype.is_floating_point or mode.startswith("nearest")):
        return WholeSpace(input, sizes)  # bytes are rounded between the dims, in an order that PyTorch decides
    axes = zip(lengths, sizes, factors, strict=True)
    return Upsampling(
        name, input, [_Resampling(mode, *each, align_corners, compute_dtype(input.dtype)) for each in axes]
    )


MODES = {
    **{f"upsample_nearest{axes}d": "nearest" for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": "nearest-exact" for axes in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
    **dict.fromkeys((f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")), "antialiased"),
}
for _name, _mode in MODES.items():
    _sample = "F.OP(picture, scale_factor=1.5, mode='bicubic')" if _name == "upsample_bilinear2d" else None
    _sends = _sample and f"{ALONG}. With antialiasing, space must be whole"
    op(_name, sends=_sends, sample=_sample, dry_run=empty_batch(None))(partial(_upsampling, _name, _mode))

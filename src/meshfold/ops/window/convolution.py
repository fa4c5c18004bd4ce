"""Convolution and transposed convolution, in 1 to 3 dims."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Op, Operand, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype, is_low_precision, may_defer_sum
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term
from meshfold.ops.window.edges import Seams
from meshfold.ops.window.halo import Axis, Reach, Sizes, Sliding, Windowed, empty_batch, per_axis

_ALONG = (
    "a halo. Batch, output channels and whole groups cost nothing; split input channels give a Partial sum, "
    "as a product does"
)


@dataclass(frozen=True)
class _Spreading:
    """An axis of a transposed convolution: input i adds to the `extent` outputs from `i * stride - padding`."""

    length: int
    extent: int
    stride: int
    padding: int
    outputs: int

    def reach(self, outputs: range) -> Reach:
        low = max(0, -((self.extent - 1 - self.padding - outputs[0]) // self.stride))
        high = min(self.length, (outputs[-1] + self.padding) // self.stride + 1)
        start = min(low, outputs[0] // self.stride, self.length - 1)
        long_enough = self.length - (self.outputs - outputs.stop) // self.stride
        return Reach(range(low, high), range(start, max(high, long_enough, start + 1)), start * self.stride)


@dataclass(frozen=True)
class _Groups:
    """Channels as an axis: output channels read the input channels of their groups."""

    inputs_each: int
    outputs_each: int
    outputs: int

    def reach(self, outputs: range) -> Reach:
        first, stop = outputs[0] // self.outputs_each, outputs[-1] // self.outputs_each + 1
        channels = range(first * self.inputs_each, stop * self.inputs_each)
        return Reach(channels, channels, first * self.outputs_each)


class Convolution(Windowed):
    def __init__(
        self,
        input: Operand,
        weight: Operand,
        bias: Operand | None,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        transposed: bool,
        output_padding: Sizes,
        groups: int,
    ) -> None:
        count = weight.ndim - 2
        self.options = {"stride": stride, "padding": padding, "dilation": dilation}
        self.options |= {"output_padding": output_padding} if transposed else {}
        self.function = getattr(torch, f"conv{'_transpose' * transposed}{count}d")
        axes: list[Axis] = []
        self.sliding: dict[int, tuple[Sliding, int]] = {}  # each with the padding after its last element
        for n, (length, kernel) in enumerate(zip(input.shape[-count:], weight.shape[2:], strict=True)):
            step, extent = per_axis(stride, count)[n], per_axis(dilation, count)[n] * (kernel - 1) + 1
            added = (extent - 1) * (padding == "same") if isinstance(padding, str) else 2 * per_axis(padding, count)[n]
            if transposed:
                outputs = (length - 1) * step - added + extent + per_axis(output_padding, count)[n]
                axes.append(_Spreading(length, extent, step, added // 2, outputs))
            else:
                axes.append(sliding := Sliding(length, extent, step, added // 2, (length + added - extent) // step + 1))
                self.sliding[input.ndim - count + n] = sliding, added - added // 2
        if any(axis.outputs < 1 for axis in axes) and 0 not in input.shape:
            raise RuntimeError(f"the output size of this convolution is too small: {[each.outputs for each in axes]}")
        super().__init__(input, axes)
        self.operands, self.saves = (input, weight, *([bias] if bias else [])), Saves(inputs=(0, 1))
        self.transposed, self.groups, self.channel = transposed, groups, input.ndim - count - 1
        self.channels = weight.shape[1] * groups if transposed else weight.shape[0]
        self.grouped = _Groups(input.shape[self.channel] // groups, self.channels // groups, self.channels)
        if groups > 1 and self.channels:
            self.axes[self.channel] = self.grouped

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim, inward, outward = self.input.ndim, dim_name(self.channel), f"out{self.channel}"
        names = {dim: f"out{dim}" for dim in (self.channel, *self.space)}
        kernel = [f"kernel{dim}" for dim in self.space]
        first, second = (inward, outward) if self.transposed else (outward, inward)
        second = second if self.groups == 1 else "member"
        inputs = [term(ndim), [first, second, *kernel], [outward]][: len(self.operands)]
        rule = Rule(
            inputs,
            [term(ndim, names)],
            whole=frozenset(kernel),
            sizes={names[dim]: axis.outputs for dim, axis in self.axes.items()},
            follows={names[dim]: dim_name(dim) for dim in self.axes},
            linear=frozenset({0} if len(inputs) == 2 and dtype == self.input.dtype else ()),
        )
        if self.groups == 1:
            defers = may_defer_sum(dtype, self.input.on_accelerator)
            return replace(rule, folded=frozenset({inward}), defers_sum=defers, state_bytes=4)
        whole = rule.whole | {"member"} | (set() if self.channels else {inward})
        return replace(rule, whole=whole, ordered=frozenset({inward}))

    def prepare(self, context: RankContext) -> str | None:
        moves_most = super().prepare(context)
        if self.transposed and self.channel in self.halos:
            self.weight_halo = self.halo(context, self.channel, operand=1, along=0)
        dim = next(iter(self.halos), -1)
        has_one_halo = len(self.halos) == 1 and dim in self.sliding and not self.halos[dim].changes_nothing
        self.seams = Seams.if_long(context, dim, *self.sliding[dim]) if has_one_halo else None
        return moves_most

    def _in_whole_groups(self, x: Tensor) -> Tensor:
        """A weight or bias with zeros for the output channels that other ranks compute."""
        reach, each = self.reaches[self.channel], self.grouped
        before = self.kept[self.channel].start - reach.first if len(x) else 0
        after = len(reach.frame) // each.inputs_each * each.outputs_each - before - len(x)
        return (
            torch.cat([x.new_zeros(resized(x, 0, before)), x, x.new_zeros(resized(x, 0, after))])
            if before or after
            else x
        )

    def framed(self, context: RankContext, inputs: Tensors) -> Tensors:
        x, weight, *bias = super().framed(context, inputs)
        if self.channel not in self.halos:
            return [x, weight, *bias]
        (weight,) = self.weight_halo(context.group(), weight) if self.transposed else [self._in_whole_groups(weight)]
        return [x, weight, *map(self._in_whole_groups, bias)]

    def on_frame(self, context: RankContext, inputs: Tensors) -> Tensors:
        groups = self.groups
        if self.channel in self.halos:
            groups = inputs[0].shape[self.channel] // self.grouped.inputs_each
        dtype = context.dtypes[0]
        if context.plan.merged and is_low_precision(dtype):
            with torch.autocast(inputs[0].device.type, enabled=False):
                return [self.function(*(x.to(dtype).to(compute_dtype(dtype)) for x in inputs), **self.options)]
        return [self.function(*inputs, groups=groups, **self.options)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, weight, *bias = inputs
        if self.groups == 1:
            bias = [*map(context.group_splitting(dim_name(self.channel)).once, bias)]
        if not self.seams:
            return context.group().sum(*super().forward(context, x, weight, *bias))

        def convolved(part: Tensor) -> Tensor:
            return on_nonempty(context, [part, weight, *bias], partial(self.on_frame, context))[0]

        return context.group().sum(self.seams(context.group(), x, convolved))


def _convolution(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Op:
    return Convolution(input, weight, bias, stride, padding, dilation, False, 0, groups)


def _transposed(
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Op:
    return Convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


_SAMPLES = {2: "picture, filter2, stride=2, padding=1", 3: "volume, filter3, groups=2"}
for _axes in (1, 2, 3):
    _plain, _spread = (
        _SAMPLES.get(_axes, "image, filter1, groups=2, padding=1"),
        _SAMPLES.get(_axes, "image, spreader, stride=2"),
    )
    op(f"conv{_axes}d", sends=_ALONG, sample=f"F.OP({_plain})", dry_run=empty_batch(_axes))(_convolution)
    op(f"conv_transpose{_axes}d", sends=_ALONG, sample=f"F.OP({_spread})", dry_run=empty_batch(_axes))(_transposed)
op(
    "convolution",
    sends=_ALONG,
    sample="torch.OP(picture, filter2, None, [1], [1], [2], False, [0], 1)",
    dry_run=empty_batch(None),
)(Convolution)

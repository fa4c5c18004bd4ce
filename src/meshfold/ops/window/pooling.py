"""Average and max pooling with a sliding window, fractional pooling and unpooling."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.dry_run import DryRun, with_shapes
from meshfold.engine.empty_shards import NativeOnNonempty
from meshfold.engine.op import Native, Operand, Runs, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_names, term
from meshfold.ops.window.halo import ALONG, Sizes, Sliding, Windowed, empty_batch, per_axis

_WHOLE = "batch and channels cost nothing; space must be whole"


def _axis(length: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> Sliding:
    extent = dilation * (kernel - 1) + 1
    outputs = (length + 2 * padding - extent + (stride - 1) * ceil_mode) // stride + 1
    starts_in_padding = ceil_mode and (outputs - 1) * stride >= length + padding
    return Sliding(length, extent, stride, padding, outputs - starts_in_padding)


class MaxPool(Windowed):
    def __init__(
        self,
        axes: int,
        outputs: int,
        input: Operand,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> None:
        options = (per_axis(each, axes) for each in (kernel_size, stride or kernel_size, padding, dilation))
        super().__init__(input, [_axis(*each, ceil_mode) for each in zip(input.shape[-axes:], *options, strict=True)])  # type: ignore[call-arg]
        self.outputs = outputs

    def on_frame(self, context: RankContext, inputs: Tensors) -> Tensors:
        values, *indices = self.native(context.call, inputs)
        return [values, *(self.global_indices(context, each, inputs[0].shape) for each in indices)]


class AveragePool(MaxPool):
    def __init__(
        self,
        axes: int,
        input: Operand,
        kernel_size: Sizes,
        stride: Sizes = (),
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(axes, 1, input, kernel_size, stride, padding, 1, ceil_mode)

    def rule(self, dtype: torch.dtype) -> Rule:
        return linear_in_first(super().rule(dtype), self.operands, dtype)


class WholeSpace(NativeOnNonempty):
    """An op whose windows may lie anywhere in the last dims."""

    def __init__(self, input: Operand, sizes: tuple[int, ...], outputs: int = 1) -> None:
        self.operands, self.input, self.sizes, self.outputs = (input,), input, sizes, outputs
        self.space = range(input.ndim - len(sizes), input.ndim)

    def other_terms(self) -> list[Term]:
        return []

    def rule(self, dtype: torch.dtype) -> Rule:
        names = {dim: f"out{dim}" for dim in self.space}
        left, right = [term(self.input.ndim), *self.other_terms()], [term(self.input.ndim, names)] * self.outputs
        sizes = dict(zip(names.values(), self.sizes, strict=True))
        return Rule(left, right, whole=dim_names(self.space), sizes=sizes)


class FractionalPool(WholeSpace):
    runs = Runs.ALWAYS

    def __init__(
        self, axes: int, input: Operand, kernel_size: Sizes, output_size: Sizes, random_samples: Operand
    ) -> None:
        super().__init__(input, per_axis(output_size, axes), outputs=2)
        self.operands, self.saves = (input, random_samples), Saves(inputs=(0,))
        if input.ndim == axes + 2 and random_samples.shape[0] != input.shape[0]:
            raise RuntimeError(f"fractional pooling needs random samples for exactly {input.shape[0]} inputs")

    def other_terms(self) -> list[Term]:
        return [("d0", "d1", "axis") if self.space.start == 2 else ("sample", "d0", "axis")]

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = super().rule(dtype)
        return replace(rule, whole=rule.whole | {"axis"} | ({"sample"} if self.space.start == 1 else set()))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        """Each rank drew its own samples. Those that hold the same data must use the same ones."""
        alike = tuple(m for m, ranks in enumerate(context.comm.shape) if ranks > 1 and m not in context.plan.splits)
        samples = Group(context.comm, alike).gather(inputs[1].detach())[0]
        return super().forward(context, inputs[0], samples)


class Unpool(WholeSpace):
    may_fail = True  # on an index out of range

    def __init__(
        self, axes: int, input: Operand, indices: Operand, output_size: Sizes, stride: Sizes = 1, padding: Sizes = 0
    ) -> None:
        super().__init__(input, per_axis(output_size, axes))
        self.operands, self.saves = (input, indices), Saves(inputs=(1,))

    def other_terms(self) -> list[Term]:
        return [term(self.input.ndim)]

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        """PyTorch's backward takes a flat view of the indices, which a move may have left with gaps."""
        return super().native(call, [inputs[0], inputs[1].contiguous()])


def _without_samples(axes: int) -> DryRun:
    """An empty batch for the input; its random samples always have a batch dim."""
    return with_shapes(lambda real: [[0, *real[0][len(real[0]) != axes + 1 :]], *real[1:]])


for _axes, _input in enumerate(("image", "picture", "volume"), 1):
    _declare = partial(op, sends=ALONG, sample=f"F.OP({_input}, 2, 1, 1)", dry_run=empty_batch(_axes))
    _declare(f"avg_pool{_axes}d")(partial(AveragePool, _axes))
    _declare(f"max_pool{_axes}d", sends=f"{ALONG}; indices are global")(partial(MaxPool, _axes, 1))
    op(f"max_pool{_axes}d_with_indices", dry_run=empty_batch(_axes))(partial(MaxPool, _axes, 2))

for _axes, _input, _sizes in (2, "picture", "2, (3, 2)"), (3, "volume", "1, (3, 1, 1)"):
    _sample = f"F.OP({_input}, {_sizes}, _random_samples=draws{_axes}.detach())"
    _declare = partial(op, sends=_WHOLE, sample=_sample, dry_run=_without_samples(_axes))
    _declare(f"fractional_max_pool{_axes}d")(partial(FractionalPool, _axes))
    _sample = f"F.OP(*F.max_pool{_axes}d({_input}, 2, return_indices=True), 2, output_size={_input}.shape)"
    _declare(f"max_unpool{_axes}d", sample=_sample, dry_run=empty_batch(_axes, batched=2))(partial(Unpool, _axes))

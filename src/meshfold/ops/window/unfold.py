"""`Tensor.unfold`, `F.unfold` and `F.fold`: sliding windows along one dim as a view, and the patches of images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold.dtensor import calls, partials
from meshfold.engine.dry_run import at_real_size
from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import Recipe, View, op
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term
from meshfold.ops.shape.slice_scatter import result_like
from meshfold.ops.shape.split_cat import as_view
from meshfold.ops.window.halo import Sizes, empty_batch, per_axis


class _Windows(Op):
    """Each rank is owed some windows, and fetches the run that they cover. With `back`, it sends their sums there."""

    def __init__(self, operand: Operand, shape: Sequence[int], dim: int, size: int, step: int, back: bool) -> None:
        self.operands, self.shape, self.back = (operand,), shape, back
        self.dim, self.size, self.step = dim % len(shape), size, step

    def rule(self, dtype: torch.dtype) -> Rule:
        name, count = dim_name(self.dim), (self.shape[self.dim] - self.size) // self.step + 1
        base, windows = term(len(self.shape)), [*term(len(self.shape), {self.dim: "window"}), "place"]
        return Rule(
            [windows if self.back else base],
            [base if self.back else windows],
            whole=frozenset({"place"}),
            ordered=frozenset({name}),
            follows={"window": name},
            sizes={name: self.shape[self.dim], "window": count, "place": self.size},
            additive=True,
        )

    def prepare(self, context: RankContext) -> None:
        base, windows = [context.plan.inputs[0], context.output_layout()][:: -1 if self.back else 1]

        def covered(coordinate: Coordinate) -> list[IndexSet]:
            run = windows.held(self.dim, coordinate).run
            return [IndexSet.of([range(run[0] * self.step, run[-1] * self.step + self.size)] if run else [])]

        group = context.group_splitting(dim_name(self.dim))
        self.exchange = Exchange(group, self.dim, lambda c: [base.held(self.dim, c)], covered)

    def native(self, call: Any, inputs: Tensors) -> Tensors:
        (x,) = inputs
        if not self.back:
            return [x.unfold(self.dim, self.size, self.step).clone()]
        return [self._summed(x, self.shape[self.dim])]

    def _summed(self, x: Tensor, length: int) -> Tensor:
        shape = resized(x, self.dim, length)[:-1]
        if not x.shape[self.dim]:
            return x.sum(-1, dtype=x.dtype)
        summed: Tensor = torch.ops.aten.unfold_backward(x, shape, self.dim, self.size, self.step)
        return summed

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        if self.back:
            summed = self._summed(inputs[0], self.exchange.wanted[0].size)
            return context.group().carry(self.exchange.carry, [summed], back=True)
        (x,) = self.exchange(context.group(), *inputs)
        if x.shape[self.dim] < self.size:
            return [x.unsqueeze(-1).expand(*x.shape, self.size)]
        return [x.unfold(self.dim, self.size, self.step)]


@op("unfold_copy", dry_run=as_view("unfold"))
def _unfold_copy(input: Operand, dimension: int, size: int, step: int) -> Op | None:
    return _Windows(input, input.shape, dimension, size, step, back=False) if input.ndim and size else None


@op("unfold_backward", dry_run=at_real_size(lambda grad_in, *args, **kwargs: result_like(grad_in)))
def _unfold_backward(grad_in: Operand, input_sizes: Sequence[int], dim: int, size: int, step: int) -> Op | None:
    return _Windows(grad_in, input_sizes, dim, size, step, back=True) if input_sizes and size else None


@op("unfold", sends="a halo", sample="x.OP(1, 2, 2)")
def _unfold(input: Operand, dimension: int, size: int, step: int) -> View | None:
    def summed(windows: Tensor) -> Any:
        return calls.by_name(
            "unfold_backward", torch.ops.aten.unfold_backward, windows, input.shape, dimension, size, step
        )

    def write(base: Any, new: Tensor) -> None:
        """Where windows overlap, PyTorch leaves open which one wins. Here it is the mean of those changed."""
        changed = new != read(base)
        count = summed(changed.to(new.dtype))
        value = summed(torch.where(changed, new, torch.zeros_like(new)))
        value = value if size <= step else (value / count).to(new.dtype)
        partials.overwrite(base, torch.where(count != 0, value, base))

    def read(x: Tensor) -> Any:
        return calls.by_name("unfold_copy", torch.unfold_copy, x, dimension, size, step)

    return View(read, write) if size and input.dim(dimension) in input.sharded else None


@op("im2col", dry_run=empty_batch(2))
def _patches(input: Operand, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Recipe | None:
    kernel, gap, margin, step = (per_axis(each, 2) for each in (kernel_size, dilation, padding, stride))

    def steps(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = torch.constant_pad_nd(input, (margin[1], margin[1], margin[0], margin[0]))
        for n in range(2):
            x = x.unfold(input.ndim - 2 + n, gap[n] * (kernel[n] - 1) + 1, step[n])[..., :: gap[n]]
        return (
            x.movedim((-2, -1), (-4, -3))
            .clone(memory_format=torch.contiguous_format)
            .flatten(-5, -3)
            .flatten(-2)
            .clone()
        )

    return Recipe(steps) if input.sharded & {input.ndim - 2, input.ndim - 1} else None


@op(
    "col2im",
    sends="a halo",
    sample="F.OP(picture.flatten(2), picture.shape[2:], 1)",
    dry_run=empty_batch(1),
)
def _summed_patches(
    input: Operand, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Recipe | None:
    """This undoes the steps of `_patches`, with a sum where those repeat an element."""
    size, kernel, gap, margin, step = (per_axis(x, 2) for x in (output_size, kernel_size, dilation, padding, stride))
    padded, extent = [size[n] + 2 * margin[n] for n in range(2)], [gap[n] * (kernel[n] - 1) + 1 for n in range(2)]
    counts, rows = [(padded[n] - extent[n]) // step[n] + 1 for n in range(2)], input.ndim - 1

    def steps(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x = input.unflatten(-1, counts).unflatten(-3, (input.shape[-2] // (kernel[0] * kernel[1]), *kernel))
        x = x.movedim((-4, -3), (-2, -1))
        for n in (1, 0):
            if gap[n] > 1:
                x = torch.constant_pad_nd(x.unsqueeze(-1), (0, gap[n] - 1)).flatten(-2)[..., : extent[n]]
            shape = resized(x, rows + n, padded[n])[:-1]
            x = calls.by_name("unfold_backward", torch.ops.aten.unfold_backward, x, shape, rows + n, extent[n], step[n])
        return torch.constant_pad_nd(x, (-margin[1], -margin[1], -margin[0], -margin[0]))

    return Recipe(steps) if rows in input.sharded else None

"""ATen's backward ops of windows. Each differentiates our forward op, and so moves halos as that does."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from meshfold._torch import dtensor, hook
from meshfold._torch.autograd import autograd_of_its_own
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import Exit, layout_of, layout_on, memory_order
from meshfold.engine.arguments import tensors_in
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import is_accelerator, may_defer_sum
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names
from meshfold.ops.backwards import backward_op, by_mask
from meshfold.ops.window.pooling import MaxPool
from meshfold.ops.window.upsampling import MODES

_PICKING = "max_pool with known indices"


@op(_PICKING, dry_run=on_miniatures(lambda input, *others: input.clone()))
class Picking(MaxPool):
    """Reads the input where a max pooling found its maxima."""

    runs = Runs.ALWAYS
    saves = Saves()

    def __init__(self, input: Operand, indices: Operand, axes: int, *window: Any) -> None:
        super().__init__(axes, 1, input, *window)
        self.operands = input, indices

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = super().rule(dtype)
        return replace(rule, inputs=[*rule.inputs, *rule.outputs], ordered=dim_names(self.space))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        frame, indices = self.framed(context, inputs)
        places, step = torch.zeros_like(indices), 1
        for dim, held in reversed(list(self.frames(context).items())):
            places += held.to_local(indices % self.input.shape[dim])[0] * step
            indices, step = indices // self.input.shape[dim], step * frame.shape[dim]
        return [frame.flatten(self.space.start).gather(-1, places.flatten(self.space.start)).view(places.shape)]


def _differentiated(name: str, gradient: Tensor, args: Sequence[Any], mask: Sequence[bool], *unread: Tensor) -> Any:
    """The gradients of the op `name` for the first of `args`. A shape stands for a tensor whose values do not count."""
    mesh, *more = {x.device_mesh: None for x in tensors_in(gradient, args, unread) if isinstance(x, DTensor)}
    if more:
        raise ValueError(f"the backward of {name} needs all tensors on one mesh, got {mesh} and {more[0]}")

    def placed(local: Tensor, layout: Layout, like: Tensor | None = None) -> DTensor:
        return Exit(mesh, layout, layout, None if like is None else memory_order(like)).wrap(local)

    def own(x: Tensor) -> Tensor:
        local = dtensor.local_of(x) if isinstance(x, DTensor) else x
        return local.clone() if local.is_inference() else local.detach()

    def operand(x: Any) -> Any:
        if isinstance(x, Tensor):
            return placed(own(x), layout_of(x, mesh), x)
        if not isinstance(x, torch.Size):
            return x
        shardings = (len(x) == gradient.ndim and dtensor.sharding(each) for each in source.placements)
        layout = layout_on(mesh, x, gradient.dtype)
        layout = layout.placed([dtensor.make_shard(*each) if each else Replicate() for each in shardings])
        return placed(local.new_zeros(layout.local_shape(tuple(mesh.get_coordinate() or ()))), layout)

    with hook.unhooked(), autograd_of_its_own(gradient.device.type):
        source, local = layout_of(gradient, mesh), own(gradient)
        # The results are linear in the gradient: where all else is replicated, each rank works on its share of a sum.
        others = [layout_of(x, mesh).placements for x in tensors_in(args)]
        passing = {
            m: placement
            for m, placement in enumerate(source.placements)
            if placement in (Partial(), Partial("avg"))
            and may_defer_sum(source.dtype, is_accelerator(mesh.device_type))
            if all(each[m].is_replicate() for each in others)
        }
        share = source.placed([Replicate() if m in passing else p for m, p in enumerate(source.placements)])
        operands = [*map(operand, args)]
        leaves = [x.requires_grad_() for x, wanted in zip(operands, mask, strict=False) if wanted]
        output = calls.by_name(name, getattr(torch.ops.aten, name, torch.clone), *operands)
        results = []
        for x in torch.autograd.grad(output, leaves, placed(local, share, gradient)) if leaves else ():
            layout = layout_of(x)
            results.append(placed(own(x), layout.placed([*map(passing.get, range(mesh.ndim), layout.placements)]), x))
    return by_mask(results, mask)


def _of_upsampling(name: str, gradient: Tensor, output_size: Any, input_size: Sequence[int], *options: Any) -> Any:
    return _differentiated(name, gradient, [torch.Size(input_size), output_size, *options], [True])[0]


def _of_average(name: str, gradient: Tensor, input: Tensor, *options: Any) -> Any:
    options = options or (list(gradient.shape[-int(name[-2]) :]),)  # an adaptive one is not told its output size
    return _differentiated(name, gradient, [input.shape, *options], [True], input)[0]


def _of_maximum(axes: int, gradient: Tensor, input: Tensor, *options: Any) -> Any:
    *window, indices = options
    return _differentiated(_PICKING, gradient, [input.shape, indices, axes, *window], [True], input)[0]


def _of_sampling(name: str, gradient: Tensor, *args: Any) -> Any:
    return _differentiated(name, gradient, args[:-1], [args[-1][0], True])


def _of_convolution(gradient: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    *window, mask = options
    return _differentiated(
        "convolution", gradient, [input, weight, gradient.shape[1:2] if mask[2] else None, *window], mask
    )


for _name in MODES:
    backward_op(f"{_name}_backward", partial(_of_upsampling, _name))
for _axes in (2, 3):
    for _name in (f"avg_pool{_axes}d", f"_adaptive_avg_pool{_axes}d"):
        backward_op(f"{_name}_backward", partial(_of_average, _name))
    backward_op(f"max_pool{_axes}d_with_indices_backward", partial(_of_maximum, _axes))
    backward_op(f"grid_sampler_{_axes}d_backward", partial(_of_sampling, f"grid_sampler_{_axes}d"))
backward_op("convolution_backward", _of_convolution)

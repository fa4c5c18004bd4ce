"""How autograd reaches an op's backward, on local tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.engine.op import Gradients, Op, Saved, Tensors
from meshfold.mesh.plan.context import RankContext


class OwnBackward(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, op: Op, context: RankContext, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(op.forward(context, *inputs))
        ctx.op, ctx.context, ctx.dtypes = op, context, [x.dtype for x in inputs]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(inputs[n] for n in op.saves.inputs), *(outputs[n] for n in op.saves.outputs))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        found = own_gradients(ctx.op, ctx.context, ctx.saved_tensors, gradients, ctx.needs_input_grad[2:])
        pairs = zip(found, ctx.dtypes, strict=True)
        return None, None, *(g if g is None or dtype.is_complex else g.real for g, dtype in pairs)


def own_gradients(
    op: Op, context: RankContext, kept: Tensors, gradients: Gradients, wanted: Sequence[bool]
) -> Gradients:
    """One for each input. `kept` holds the inputs and then the outputs that the backward reads."""
    if all(gradient is None for gradient in gradients):
        return [None] * len(wanted)

    def shared(x: Tensor, output: int) -> Tensor:
        """Ranks use what they have alike in their own ways, which matters if this is differentiated again."""
        return context.group_lacking(output).share(x)[0] if x.requires_grad else x

    remaining = iter(kept)
    inputs = {n: next(remaining) for n in op.saves.inputs}
    saved = Saved(inputs, {n: shared(next(remaining), n) for n in op.saves.outputs}, wanted)
    work = partial(op.backward, context, saved, *(g if g is None else shared(g, n) for n, g in enumerate(gradients)))
    results = context.fail_together(work) if backward_may_fail(op, context) else work()
    return [*results, *[None] * len(wanted)][: len(wanted)]


def backward_may_fail(op: Op, context: RankContext) -> bool:
    """PyTorch refuses a gradient that depends on the phase of complex eigenvectors or singular vectors."""
    return op.may_fail and len(context.dtypes) > 1 and any(dtype.is_complex for dtype in context.dtypes)


class WatchedNative(dispatch.AutogradFunction):
    """PyTorch's op, run again in the backward so that an error of its derivative can be caught."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[Tensors], Tensors], context: RankContext, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.run, ctx.context = run, context
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return tuple(run(inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, again = ctx.saved_tensors, torch.is_grad_enabled()

        def differentiate() -> Gradients:
            with torch.enable_grad():
                used = [
                    (x, g) for x, g in zip(ctx.run(inputs), gradients, strict=True) if g is not None and x.requires_grad
                ]
                wanted = [x for x in inputs if x.requires_grad]
                found = torch.autograd.grad(
                    [x for x, _ in used], wanted, [g for _, g in used], create_graph=again, allow_unused=True
                )
            remaining = iter(found)
            return [next(remaining) if x.requires_grad else None for x in inputs]

        return None, None, *ctx.context.fail_together(differentiate)

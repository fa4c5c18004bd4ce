"""Give the backward of a compiled graph a DTensor of zeros for each unused result that is a DTensor.

Autograd would make plain zeros of the global size, which the graph refuses.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook
from meshfold._torch.patches import Patch, replacing
from meshfold._torch.watched import plain_spec


def _zeros_like(x: Tensor, may_be_spread: bool) -> Callable[[], Tensor]:
    """It keeps no data alive."""
    if not (may_be_spread and isinstance(x, DTensor)):
        return partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)
    local, spec = x._local_tensor, plain_spec(x)
    order = sorted(range(local.ndim), key=local.stride, reverse=True)
    empty = partial(torch.empty_permuted, local.shape, order, dtype=local.dtype, device=local.device)
    return lambda: dtensor.wrap(empty().zero_(), spec)


def _mend(function: Any) -> None:
    stock_forward, stock_backward = function.forward, function.backward

    def forward(ctx: Any, *args: Any) -> Any:
        results = stock_forward(ctx, *args)
        if any(isinstance(x, DTensor) for x in results):
            # The first results are inputs that the graph has written to. It expects plain zeros for those.
            written, constant = function.metadata.num_mutated_inp_runtime_indices, ctx.non_differentiable or ()
            ctx.set_materialize_grads(False)
            with hook.unhooked():
                ctx.zeros = [
                    isinstance(x, Tensor) and all(x is not each for each in constant) and _zeros_like(x, n >= written)
                    for n, x in enumerate(results)
                ]
        return results

    def backward(ctx: Any, *given: Any) -> Any:
        if not hasattr(ctx, "zeros"):
            return stock_backward(ctx, *given)
        is_boxed = len(given) == 1 and isinstance(given[0], list)
        gradients = given[0] if is_boxed else [*given]
        gradients[:] = [zeros() if x is None and zeros else x for x, zeros in zip(gradients, ctx.zeros, strict=True)]
        return stock_backward(ctx, gradients) if is_boxed else stock_backward(ctx, *gradients)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)


def for_unused_results() -> Patch:
    """AOTAutograd defines an autograd Function for each graph, inside a function of its own."""

    def __init_subclass__(cls: Any, /, **options: Any) -> None:
        super(torch.autograd.Function, cls).__init_subclass__(**options)
        if cls.__name__ == "CompiledFunction" and cls.__module__.startswith("torch._functorch."):
            _mend(cls)

    return replacing(torch.autograd.Function, "__init_subclass__", classmethod(__init_subclass__))

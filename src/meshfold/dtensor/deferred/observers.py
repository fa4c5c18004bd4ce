"""Hooks and `retain_grad` on a tensor that holds no values.

A call that uses such a tensor as it is leads the gradient round it, straight to what it was made from. An observer that
comes first makes the tensor ordinary. One that comes later would miss that gradient, and is refused.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from meshfold._torch import autograd, hook
from meshfold._torch.comm import data_parallel
from meshfold.engine.arguments import Args, Kwargs, tensors_in

OBSERVERS = Tensor.register_hook, Tensor.retain_grad
_BYPASSED = "meshfold: a gradient goes round this node"


def hook_of_fsdp(function: hook.Function, args: Args, kwargs: Kwargs) -> hook.Function | None:
    """FSDP's hook does not read the gradient. It only has to run before the weights are read."""
    given: hook.Function = [*args, *kwargs.values()][-1]
    return given if function is Tensor.register_hook and data_parallel.is_fsdp_hook(given) else None


def note_bypass(x: Tensor, sources: Iterable[Tensor | None]) -> None:
    """A call has passed its gradient for `x` to `sources` instead, and so round all that lies between them."""
    with hook.unhooked():
        ends = {each.grad_fn for each in sources if each is not None}
        for node in autograd.users_below([x.grad_fn], lambda node: node not in ends and bool(node.next_functions)):
            node.metadata[_BYPASSED] = True


def is_bypassed(x: Tensor) -> bool:
    with hook.unhooked():
        return x.grad_fn is not None and _BYPASSED in autograd.node_of(x).metadata


def _observed(function: hook.Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose gradient a call reads."""
    if function in OBSERVERS:
        return [] if hook_of_fsdp(function, args, kwargs) else [args[0]]
    if function is torch.autograd.backward:
        return tensors_in(kwargs.get("inputs"))
    return tensors_in(args[1]) if function is torch.autograd.grad else []


def refuse_if_late(function: hook.Function, args: Args, kwargs: Kwargs, was_bypassed: Callable[[Tensor], bool]) -> None:
    for x in filter(was_bypassed, _observed(function, args, kwargs)):
        raise RuntimeError(
            f"{function.__name__ if function in OBSERVERS else 'retain_grad'} must come before other uses of this "
            f"deferred tensor of shape {[*x.shape]}: those have not stored it, and their gradient does not pass "
            "through it"
        )

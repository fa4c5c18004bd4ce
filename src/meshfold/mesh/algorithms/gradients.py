"""Adjust a gradient on its way back through a forward that autograd follows."""

from collections.abc import Callable

from torch import Tensor


def with_gradient(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`x`, whose gradient passes through `change`."""
    if (x := x.view_as(x)).requires_grad:
        x.register_hook(lambda gradient: None if gradient is None else change(gradient))
    return x

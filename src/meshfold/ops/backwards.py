"""What ATen's `*_backward` ops share. Autograd calls them when C++ code has called one of our forward ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch, spellings
from meshfold.engine.arguments import canonical, tensors_in
from meshfold.engine.registry import Recipe, op


def backward_op(name: str, steps: Callable[..., Any]) -> None:
    """Declare a recipe that gets all of ATen's arguments by position.

    A call that autograd records is left to PyTorch, which has the next derivative, and comes back unrecorded.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args, *kwargs.values())):
            return NotImplemented
        rest = dispatch.parameters(spellings.overload_of(f"aten::{name}.default"))[len(args) :]
        named = canonical({each.name: each.default for each in rest})
        return steps(*args, *(named | kwargs).values()) if kwargs.keys() <= named.keys() else NotImplemented

    op(name)(Recipe(run))


def by_mask(results: Sequence[Tensor], mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """`results` in the places that `mask` asks for, and None in the others."""
    remaining = iter(results)
    return tuple(next(remaining) if wanted else None for wanted in mask)

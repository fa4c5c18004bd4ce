"""Keep the autograd graphs of all ranks alike.

For an empty tensor, or other special shapes, a derivative may be a constant that drops out of the graph. In a second
backward that rank would skip collectives in which the others wait. So a token, worth zero, runs beside the data:
from the op's inputs, through each collective, to its outputs. The gradient of that chain is such a chain again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch


class _Fork(dispatch.AutogradFunction):
    """A token that depends on the tensors, and the tensors."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return torch.zeros((), device=tensors[0].device), *(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, token: Tensor, *gradients: Tensor) -> Any:
        return _Join.apply(token, *gradients)


class _Join(dispatch.AutogradFunction):
    """The tensors, now depending on the token."""

    @staticmethod
    def forward(ctx: Any, token: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.token = token
        ctx.set_materialize_grads(False)
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        token, _, *forked = _Fork.apply(ctx.token, *(each for each in gradients if each is not None))
        return token, *(None if each is None else forked.pop(0) for each in gradients)


class Tether:
    def __init__(self) -> None:
        self._token: Tensor | None = None

    def start_at(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return tensors
        self._token, *forked = _Fork.apply(*(x for x in tensors if x.requires_grad))
        return [forked.pop(0) if x.requires_grad else x for x in tensors]

    def lead_to(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._token is None or not any(x.requires_grad for x in tensors):
            return tensors
        joined = list(_Join.apply(self._token, *(x for x in tensors if x.requires_grad)))
        return [joined.pop(0) if x.requires_grad else x for x in tensors]

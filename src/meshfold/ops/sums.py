"""sum and mean."""

from dataclasses import replace

import torch
from torch import Tensor

from meshfold.folds import Fold, Sum
from meshfold.mesh.rule import Rule
from meshfold.mesh.site import Site
from meshfold.ops.op import Dim, Gradients, Operand, Saved, Tensors, owns
from meshfold.ops.reduction import Reduction, broadcast_gradient


class _Total(Reduction):
    def __init__(
        self, input: Operand, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(input, dim, keepdim)

    def fold(self, dtype: torch.dtype) -> Fold:
        return Sum(dtype)

    def rule(self, dtype: torch.dtype) -> Rule:
        # A cast, or a rounding to few bits, of each rank's share is not that of their sum.
        exact = dtype == self.input.dtype and dtype in (torch.float32, torch.float64)
        return replace(super().rule(dtype), linear=frozenset({0} if exact else ()))


@owns("sum")
class SumOp(_Total):
    """A float32 or float64 result stays Partial, and sends nothing until it is needed."""

    def rule(self, dtype: torch.dtype) -> Rule:
        return replace(super().rule(dtype), defers_sum=dtype in (torch.float32, torch.float64))

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        return self.merged_state(site, inputs[0])

    def backward(self, site: Site, saved: Saved, *gradients: Tensor) -> Gradients:
        return [broadcast_gradient(gradients[0], site.local_shape(), self.input.dtype)]


@owns("mean")
class MeanOp(_Total):
    """The total over the global count, never a mean of means."""

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        return [self.merged_state(site, inputs[0])[0] / self.count]

    def backward(self, site: Site, saved: Saved, *gradients: Tensor) -> Gradients:
        return [broadcast_gradient(gradients[0] / self.count, site.local_shape(), self.input.dtype)]

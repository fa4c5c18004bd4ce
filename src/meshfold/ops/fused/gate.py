"""swiglu."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.library import FusedOp, Result
from meshfold.engine.op import Gradients, Operand, Saved, Tensors
from meshfold.engine.registry import op
from meshfold.mesh.plan.context import RankContext
from meshfold.ops.fused.checks import require, require_floats, require_tensors
from meshfold.ops.reduce.base import widened
from meshfold.ops.shape.split_cat import ALONG, Halves


class _SwiGlu(Halves, FusedOp):
    def __init__(self, x: Operand, dim: int = -1) -> None:
        require(-x.ndim <= dim < x.ndim, "swiglu", f"dim to be one of the {x.ndim} dims of x", dim, IndexError)
        require(x.shape[dim] % 2 == 0, "swiglu", f"x to have an even size along dim={dim}", list(x.shape))
        require_floats("swiglu", x=x)
        super().__init__(x, dim)

    def results(self) -> Sequence[Result]:
        shape = self.input.shape
        return [((*shape[: self.dim], self.lengths[0], *shape[self.dim + 1 :]), self.input.dtype)]

    def _halves(self, x: Tensor) -> list[Tensor]:
        return [widened(x.narrow(self.dim, start, self.lengths[0])) for start in (0, self.lengths[0])]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        a, b = self._halves(inputs[0])
        return [torch.nn.functional.silu(a) * b]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        a, b = self._halves(saved.inputs[0])
        gate = a.sigmoid()
        gated = gradients[0] * gate
        halves = gated * b * (1 + a * (1 - gate)), gated * a
        return [torch.cat([half.to(self.input.dtype) for half in halves], self.dim)]


@op("meshfold::swiglu", schema="(Tensor x, int dim=-1) -> Tensor", sends=ALONG, sample="meshfold.OP(pairs)")
def _swiglu(x: Operand, dim: int = -1) -> Halves:
    return (Halves if x.sharded else _SwiGlu)(x, dim)


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    """`silu(a) * b` for the two halves `a` and `b` of `dim`."""
    require_tensors("swiglu", x=x)
    result: Tensor = calls.anywhere(torch.ops.meshfold.swiglu.default, x, dim)
    return result

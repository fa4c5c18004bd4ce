"""rms_norm and add_rms_norm."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.library import FusedOp, Result
from meshfold.engine.op import Gradients, Operand, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype, kept_shape
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, term
from meshfold.ops.fused.checks import require, require_floats, require_tensors
from meshfold.ops.norms.base import Normalization
from meshfold.ops.reduce.base import widened

_SCHEMA = "({}, Tensor gamma, float eps=1e-6) -> (Tensor, Tensor, Tensor{})"


@op("meshfold::rms_norm", schema=_SCHEMA.format("Tensor x", ""), sends="as rms_norm", sample="meshfold.OP(x, row)")
class _RmsNorm(Normalization, FusedOp):
    centered = False
    name = "rms_norm"

    def __init__(self, x: Operand, gamma: Operand, eps: float = 1e-6) -> None:
        dims = tuple(range(x.ndim - gamma.ndim, x.ndim))
        fits = 0 < gamma.ndim <= x.ndim and gamma.shape == x.shape[dims[0] :]
        require(fits, self.name, f"gamma to have the trailing dims of {list(x.shape)}", list(gamma.shape))
        require_floats(self.name, x=x, gamma=gamma)
        require(eps >= 0, self.name, "eps to be at least 0", eps)
        super().__init__(x, dims, dims, gamma, None, eps)

    def results(self) -> Sequence[Result]:
        statistic = kept_shape(self.input.shape, self.dims), compute_dtype(self.input.dtype)
        return [(self.input.shape, self.input.dtype), statistic, statistic]


@local_kernel
def _added(a: Tensor, b: Tensor) -> Tensor:
    return (widened(a) + b).to(a.dtype)


@op(
    "meshfold::add_rms_norm",
    schema=_SCHEMA.format("Tensor x1, Tensor x2", ", Tensor"),
    sends="as rms_norm",
    sample="meshfold.OP(x, ties, row)",
)
class _AddRmsNorm(_RmsNorm):
    """The sum is a fourth output, which the backward reads instead of both inputs."""

    name = "add_rms_norm"
    copied_gradients = (1,)

    def __init__(self, x1: Operand, x2: Operand, gamma: Operand, eps: float = 1e-6) -> None:
        require(x2.shape == x1.shape, self.name, f"x2 to have the shape of x1, {list(x1.shape)}", list(x2.shape))
        require(x2.dtype == x1.dtype, self.name, f"x2 to have the dtype of x1, {x1.dtype}", x2.dtype, TypeError)
        super().__init__(x1, gamma, eps)
        self.operands, self.saves = (x1, x2, gamma), Saves(inputs=(2,), outputs=(1, 2, 3))

    def results(self) -> Sequence[Result]:
        return [*super().results(), (self.input.shape, self.input.dtype)]

    def rule(self, dtype: torch.dtype) -> Rule:
        rule, full = super().rule(dtype), term(self.input.ndim)
        return replace(rule, inputs=[full, *rule.inputs], outputs=[*rule.outputs, full])

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        total = _added(*inputs[:2])
        return [*super().forward(context, total, inputs[2]), total]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        wanted = [any(saved.needs_gradient[:2]), saved.needs_gradient[2]]
        of_norm = Saved({0: saved.outputs[3], 1: saved.inputs[2]}, saved.outputs, wanted)
        of_total, *of_gamma = super().backward(context, of_norm, *gradients[:3])
        if of_total is not None and gradients[3] is not None:
            of_total = _added(of_total, gradients[3])
        return [of_total, of_total, *of_gamma]


def rms_norm(x: Tensor, gamma: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`(x * rstd * gamma, rstd)`, where `rstd = rsqrt(mean(x**2) + eps)` over the trailing dims that gamma has.

    `rstd` keeps those dims with size 1, is at least float32, and carries no gradient.
    """
    require_tensors("rms_norm", x=x, gamma=gamma)
    y, _, rstd = calls.anywhere(torch.ops.meshfold.rms_norm.default, x, gamma, eps)
    return y, rstd.detach()


def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    """`(*rms_norm(x1 + x2, gamma, eps), x1 + x2)`."""
    require_tensors("add_rms_norm", x1=x1, x2=x2, gamma=gamma)
    y, _, rstd, total = calls.anywhere(torch.ops.meshfold.add_rms_norm.default, x1, x2, gamma, eps)
    return y, rstd.detach(), total

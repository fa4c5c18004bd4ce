"""Losses that compare two tensors element by element. A mean divides by the global count."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from meshfold.folds import state_dtype
from meshfold.mesh.rule import Rule
from meshfold.mesh.site import Site
from meshfold.ops.losses import REDUCTIONS
from meshfold.ops.op import Op, Operand, Tensors, owns
from meshfold.ops.reduction import widened

_NONE, _MEAN = REDUCTIONS["none"], REDUCTIONS["mean"]
_ALONG = "one number"


class PointwiseLoss(Op):
    """`losses` is the loss without a reduction."""

    def __init__(self, losses: Callable[..., Tensor], operands: tuple[Operand, ...], reduction: int) -> None:
        self.losses, self.operands, self.reduction = losses, operands, reduction
        self.shape = torch.broadcast_shapes(*(x.shape for x in operands))
        self.reads_inputs = tuple(range(len(operands)))

    def rule(self, dtype: torch.dtype) -> Rule:
        inputs = ", ".join(["..."] * len(self.operands))
        if self.reduction == _NONE:
            return Rule(f"{inputs} -> ...")
        return Rule(f"{inputs} ->", frozenset(f"...{n + 1}" for n in range(len(self.shape))), state_bytes=8)

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        (total,) = site.group().sum(self.losses(*map(widened, inputs)).sum().to(state_dtype(site.dtypes[0])))
        return [total / math.prod(self.shape) if self.reduction == _MEAN else total]


@owns("kl_div", along=_ALONG)
def _kl_div(input: Operand, target: Operand, reduction: int = _MEAN, log_target: bool = False) -> Op:
    return PointwiseLoss(partial(torch.kl_div, reduction=_NONE, log_target=log_target), (input, target), reduction)

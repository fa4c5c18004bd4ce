"""histc."""

import torch
from torch import Tensor

from meshfold.folds import Extreme, state_dtype
from meshfold.mesh.rule import Rule, dim_names, term
from meshfold.mesh.site import Site
from meshfold.ops.op import Op, Operand, Tensors, owns
from meshfold.ops.reduction import local_state


@owns("histc", along="the counts; first the range, if min equals max", eager=True)
class Histogram(Op):
    def __init__(self, input: Operand, bins: int = 100, min: float = 0, max: float = 0) -> None:
        self.operands, self.input, self.bins, self.range = (input,), input, bins, (min, max)

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim = self.input.ndim
        return Rule(f"{term(ndim)} -> bin", dim_names(range(ndim)), sizes={"bin": self.bins}, state_bytes=8 * self.bins)

    def forward(self, site: Site, *inputs: Tensor) -> Tensors:
        x, (low, high) = inputs[0], self.range
        if low == high and 0 not in self.input.shape:
            folds = [Extreme(x.dtype, largest) for largest in (False, True)]
            states = site.merge_all([(fold, local_state(x.detach(), fold, tuple(range(x.ndim)))) for fold in folds])
            low, high = (extreme.item() for (extreme,) in states)
        if low == high:
            low, high = low - 1, high + 1
        return site.group().sum(torch.histc(x, self.bins, low, high).to(state_dtype(x.dtype)))

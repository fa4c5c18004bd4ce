"""cov and corrcoef."""

import math
import warnings
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule


class Covariance(Op):
    """Ranks split the observations, unless those are fewer than the variables. Then they split the result's rows."""

    def __init__(
        self,
        correlates: bool,
        input: Operand,
        *,
        correction: int = 1,
        fweights: Operand | None = None,
        aweights: Operand | None = None,
    ) -> None:
        self.operands = (input, *filter(None, (fweights, aweights)))
        self.correlates, self.correction, self.has_aweights = correlates, correction, aweights is not None
        self.variables, self.observations = (1, 1, *input.shape)[-2:]
        self.traceable = len(self.operands) == 1

    def rule(self, dtype: torch.dtype) -> Rule:
        names = ["variable", "observation"]
        terms = [names[2 - x.ndim :] for x in self.operands]
        outputs = [["row", "column"] if self.variables != 1 else []]
        sizes = {"row": self.variables, "column": self.variables, "observation": self.observations}
        if self.observations < 2:  # PyTorch has special cases for these
            whole = frozenset(name for term in terms for name in term)
            return Rule(terms, outputs, whole=whole, fetched=whole, sizes=sizes)
        if self.observations < self.variables:
            return Rule(terms, outputs, indexed=frozenset({"row"}), becomes=dict.fromkeys(names, "row"), sizes=sizes)
        return Rule(terms, outputs, frozenset({"observation"}), becomes={"variable": "observation"}, sizes=sizes)

    def _moments(self, context: RankContext, x: Tensor, weights: Tensors) -> tuple[Tensor, Tensor, Tensor | int]:
        """The deviations from the mean, the same with their weights, and the degrees of freedom."""
        if not weights:
            deviations = x - context.total(x.sum(1, keepdim=True)) / self.observations
            return deviations, deviations, max(self.observations - self.correction, 0)
        weights = [each.to(x.dtype.to_real()) for each in weights]
        weight = math.prod(weights[1:], start=weights[0])
        negative = torch.stack([each.lt(0).sum() for each in weights]).sum().to(weight.dtype)
        own = torch.stack([weight.sum(), (weight * weights[-1]).sum(), negative])
        sums, (total, squares, negative) = context.group().total((x * weight).sum(1, keepdim=True), own)
        if not x.is_meta and (negative or not total):
            raise RuntimeError("cov needs weights that are not negative, and not all zero")
        freedom = total - self.correction * (squares / total if self.has_aweights else 1)
        deviations = x - sums / total
        return deviations, deviations * weight, freedom.clamp(min=0)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x = torch.atleast_2d(inputs[0]).to(compute_dtype(context.dtypes[0]))
        deviations, weighted, freedom = self._moments(context, x, inputs[1:])
        if not (x.is_meta or freedom):
            warnings.warn("cov(): degrees of freedom is <= 0", stacklevel=1)
        own_rows = partial(context.held_of_output(0).take, dim=0) if self.variables != 1 else lambda x: x
        with torch.autocast(x.device.type, enabled=False):
            products = own_rows(deviations) @ weighted.mH / freedom
        if not self.correlates:
            return context.group().sum(products)
        covariance, variance = context.group().sum(products, (deviations * deviations.conj()).real.sum(1) / freedom)
        if self.variables == 1:
            return [covariance / covariance]
        ratio = covariance / own_rows(variance).sqrt()[:, None] / variance.sqrt()
        return [
            torch.complex(ratio.real.clamp(-1, 1), ratio.imag.clamp(-1, 1)) if x.is_complex() else ratio.clamp(-1, 1)
        ]


def _try_cov(input: Tensor, *, correction: int = 1, **weights: Tensor | None) -> Tensor:
    """PyTorch refuses weights that are all zero, and warns if a miniature is shorter than the correction."""
    return torch.cov(input, correction=0, **{name: x if x is None else x + True for name, x in weights.items()})


_ALONG = "the means, and then the matrix. With more variables than observations, the input, and the result is sharded"
op("cov", sends=_ALONG, sample="torch.OP(x)", dry_run=on_miniatures(_try_cov))(partial(Covariance, False))
op("corrcoef", sends=_ALONG, sample="torch.OP(x)")(partial(Covariance, True))

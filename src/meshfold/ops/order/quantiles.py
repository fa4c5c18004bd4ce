"""quantile and nanquantile: exact selection of the two neighbours, and PyTorch's interpolation between them."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.mesh.algorithms.owned import with_spare
from meshfold.mesh.algorithms.select import locate
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term
from meshfold.ops.order.median import ALONG, count_missing, with_histograms

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


class Quantile(Op):
    saves = Saves(inputs=(0,))
    runs = Runs.ON_EMPTY_SHARD
    traceable = False

    def __init__(
        self,
        skip_nan: bool,
        input: Operand,
        q: float | Operand,
        dim: int | None = None,
        keepdim: bool = False,
        interpolation: str = "linear",
    ) -> None:
        self.operands = (input, q) if isinstance(q, Operand) else (input,)
        self.input, self.q, self.dims, self.keepdim = input, q, input.dims(dim), keepdim
        self.skip_nan, self.interpolation = skip_nan, interpolation
        self.count = math.prod(input.shape[d] for d in self.dims)

    def rule(self, dtype: torch.dtype) -> Rule:
        listed = ["q"] * self.q.ndim if isinstance(self.q, Operand) else []
        terms = [term(self.input.ndim), listed][: len(self.operands)]
        result = term(self.input.ndim, dict.fromkeys(self.dims, "1" if self.keepdim else ""))
        names = frozenset(listed)
        rule = Rule(terms, [listed + result], dim_names(self.dims), whole=names, fetched=names)
        return with_histograms(rule, dtype)

    def _places(self, context: RankContext, rows: Tensor, q: Tensor) -> Tensor:
        """Where each quantile stands in each sorted row, rounded as in PyTorch while the dtype can count that far."""
        (missing,) = context.group().sum(count_missing(rows.detach()))
        q = q.double() if self.count > 2**24 else q
        if self.skip_nan:
            return (q * (self.count - missing - 1)).clamp(min=0)
        return (q * (self.count - 1)).expand(len(rows), -1).masked_fill(missing > 0, self.count - 1)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, group = inputs[0], context.group()
        q = (group.alike(inputs[1]) if inputs[1:] else x.new_full((), cast(float, self.q))).reshape(-1)
        if q.is_cpu and not ((q >= 0) & (q <= 1)).all():
            raise RuntimeError("quantile() q values must be in the range [0, 1]")
        kept = [dim for dim in range(x.ndim) if dim not in self.dims]
        rows = x.permute(*kept, *self.dims).reshape([math.prod(x.shape[d] for d in ds) for ds in (kept, self.dims)])
        places = self._places(context, rows, q)
        rounding = _ROUNDINGS.get(self.interpolation)
        wanted = rounding(places) if rounding else torch.cat([places.floor(), places.ceil()], 1)
        column, owned = locate(group, rows, wanted.detach().long(), self.count)
        values = group.owned((rows if rows.shape[1] else with_spare(rows, 1)).gather(1, column).masked_fill(~owned, 0))
        if not rounding:
            weights = (
                places - places.floor().detach() if self.interpolation == "linear" else torch.full_like(places, 0.5)
            )
            values = torch.lerp(values[:, : len(q)], values[:, len(q) :], weights.to(x.dtype))
        return [values.T]


op("quantile", sends=ALONG, sample="torch.OP(x, 0.3, 1)")(partial(Quantile, False))
op("nanquantile", sends=ALONG, sample="torch.OP(x, 0.3, 1)")(partial(Quantile, True))

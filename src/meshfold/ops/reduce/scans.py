"""cumsum, cumprod, logcumsumexp, cummax and cummin: a local scan, and a carry from the ranks before."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.op import Gradients, Op, Operand, Saved, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.folds import Extreme, compute_dtype, state_dtype
from meshfold.kernel.targets.memory import filled
from meshfold.mesh.algorithms.scan import last, local_runs, preceded, totals_in_order
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_names, term

_ALONG = "a local scan, and one total for each row from each rank"


def _joined(runs: list[Tensor], dim: int) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(runs, dim)


def _scan(
    context: RankContext,
    x: Tensor,
    dim: int,
    scan: Callable[[Tensor, int], Tensor],
    combine: Callable[[Tensor, Tensor], Tensor],
    identity: float,
    reverse: bool = False,
) -> Tensor:
    def oriented(run: Tensor) -> Tensor:
        return run.flip(dim) if reverse else run

    runs = [scan(oriented(run), dim) for run in local_runs(context, x, dim)]
    totals, places = totals_in_order(context, [last(run, dim) for run in runs], dim, reverse)
    carries = scan(preceded(totals, dim, identity), dim)
    return _joined(
        [oriented(combine(run, carries.narrow(dim, n, 1))) for run, n in zip(runs, places, strict=True)], dim
    )


class _Scan(Op):
    outputs = 1

    def __init__(self, input: Operand, dim: int, dtype: torch.dtype | None = None) -> None:
        self.operands, self.input, self.dim = (input,), input, input.dim(dim)

    def rule(self, dtype: torch.dtype) -> Rule:
        same = term(self.input.ndim)
        return Rule([same], [same] * self.outputs, dim_names(self.input.dims(self.dim)), state_bytes=8 * self.outputs)


@op("cumsum", sends=_ALONG, sample="torch.OP(x, 1)")
class CumulativeSum(_Scan):
    def rule(self, dtype: torch.dtype) -> Rule:
        return linear_in_first(super().rule(dtype), self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x = inputs[0].to(context.dtypes[0]).to(compute_dtype(context.dtypes[0]))
        return [_scan(context, x, self.dim, partial(filled, torch.cumsum, dtype=x.dtype), Tensor.add_, 0)]


@op("cumprod", sends=_ALONG, sample="torch.OP(x, 1)")
class CumulativeProduct(_Scan):
    saves = Saves(inputs=(0,), outputs=(0,))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x = (
            inputs[0].to(context.dtypes[0]).to(state_dtype(context.dtypes[0]))
        )  # a run may overflow where the whole does not
        return [_scan(context, x, self.dim, torch.cumprod, torch.mul, 1)]


def _log_add(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(y, x)).logcumsumexp(0)[1] if x.is_complex() else torch.logaddexp(x, y)


@op("logcumsumexp", sends=_ALONG, sample="torch.OP(x, 1)")
class CumulativeLogSumExp(_Scan):
    saves = Saves(inputs=(0,), outputs=(0,))

    def _scan(self, context: RankContext, x: Tensor, dim: int, reverse: bool) -> Tensor:
        return _scan(context, x, dim, torch.logcumsumexp, _log_add, -math.inf, reverse)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return [self._scan(context, inputs[0].to(compute_dtype(self.input.dtype)), self.dim, reverse=False)]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        """Element i gets the sum over j >= i of `gradient[j] * exp(x[i] - y[j])`: a reversed scan of logarithms."""
        x, y, gradient = saved.inputs[0], saved.outputs[0], gradients[0]
        if x.is_complex():
            return [(self._scan(context, gradient.conj().log() - y, self.dim, reverse=True) + x).exp().conj()]
        signed = torch.stack([gradient, -gradient], -1)
        absent = signed <= 0
        logs = signed.masked_fill(absent, 1).log().masked_fill(absent, torch.finfo(y.dtype).min) - y.unsqueeze(-1)
        positive, negative = (self._scan(context, logs, self.dim, reverse=True) + x.unsqueeze(-1)).exp().unbind(-1)
        return [positive - negative]


class CumulativeExtreme(_Scan):
    """As in PyTorch, the latest index wins a tie, and NaN wins over all."""

    outputs = 2
    saves = Saves(outputs=(1,))

    def __init__(self, largest: bool, input: Operand, dim: int) -> None:
        super().__init__(input, dim)
        self.largest, self.scan = largest, torch.cummax if largest else torch.cummin

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        dim, ((worst, dtype),) = self.dim, Extreme(self.input.dtype, self.largest).identity()
        starts = [run.start for run in context.held(dim).runs] or [0]
        scanned = [self.scan(run, dim) for run in local_runs(context, inputs[0].to(dtype), dim)]
        runs = [(values, local + start) for (values, local), start in zip(scanned, starts, strict=True)]
        totals, places = totals_in_order(context, [last(values, dim) for values, _ in runs], dim)
        total_indices, _ = totals_in_order(context, [last(indices, dim) for _, indices in runs], dim)
        carries, source = self.scan(preceded(totals, dim, worst), dim)
        carry_indices = preceded(total_indices, dim, 0).gather(dim, source)

        results = []
        for (values, indices), place in zip(runs, places, strict=True):
            carry, carry_index = carries.narrow(dim, place, 1), carry_indices.narrow(dim, place, 1)
            own = (values != values) | (values >= carry if self.largest else values <= carry)
            results.append((torch.where(own, values, carry), torch.where(own, indices, carry_index)))
        return [_joined(list(each), dim) for each in zip(*results, strict=True)]


op("cummax", sends=_ALONG, sample="torch.OP(ties, 1)")(partial(CumulativeExtreme, True))
op("cummin", sends=_ALONG, sample="torch.OP(ties, 1)")(partial(CumulativeExtreme, False))

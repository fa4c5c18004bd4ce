"""Draw tokens from logits, after temperature, top-k, top-p and min-p. No vocabulary is sorted or sent."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling
from meshfold._torch.saved import selective
from meshfold.dtensor import calls
from meshfold.engine.dry_run import at_real_size
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import op
from meshfold.engine.run import PlannedOp
from meshfold.folds import Extreme, TopK
from meshfold.local.sort import key_bits, sort_keys
from meshfold.local.top import local_top
from meshfold.mesh.algorithms.threshold import lowest_kept
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.fused.checks import require, require_tensors
from meshfold.ops.order.multinomial import Multinomial
from meshfold.ops.reduce.base import local_state

_MOST_TO_LIST = 64  # for a larger top_k, histograms send less than each rank's best would


class _Filters(NamedTuple):
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


def _unsigned_keys(x: Tensor) -> Tensor:
    return sort_keys(x).long() + (1 << key_bits(x.dtype) - 1)


def _is_among_best(context: RankContext, x: Tensor, k: int) -> Tensor:
    """All that tie for last place are."""
    if k <= _MOST_TO_LIST:
        fold = TopK(x.dtype, True, k)
        return x >= context.merge(fold, local_top(x, fold))[0][:, -1:]
    keys = _unsigned_keys(x)
    ones = torch.ones_like(keys)
    return keys >= lowest_kept(keys, ones, key_bits(x.dtype), lambda total: torch.full_like(total, k), context.group())


def _is_in_nucleus(context: RankContext, x: Tensor, weights: Tensor, share: float) -> Tensor:
    """Of equal logits the later comes first, as after a stable ascending sort."""
    *rows, words = context.plan.inputs[0].shape
    index_bits = words.bit_length()
    keys = _unsigned_keys(x) << index_bits | context.held(len(rows)).indices(x.device)
    whole = (weights.nan_to_num(0) * 2.0 ** (62 - index_bits)).long()

    def target(total: Tensor) -> Tensor:
        return (total.double() * share).ceil().long()

    return keys >= lowest_kept(keys, whole, key_bits(x.dtype) + index_bits, target, context.group())


def _filtered(context: RankContext, logits: Tensor, filters: _Filters) -> tuple[Tensor, Tensor | None]:
    """The weights to draw by, of which the greatest is 1; and which tokens top-p keeps. A NaN stays in the weights."""
    x = logits.detach().reshape(math.prod(logits.shape[:-1]), logits.shape[-1])
    x, fold, nucleus = x.float() if x.itemsize > 4 else x, Extreme(torch.float32, True), None
    (peak,) = context.merge(fold, local_state(x, fold, (1,)))
    weights = (x - peak).div_(filters.temperature).exp_()
    if filters.top_k is not None and filters.top_k < context.plan.inputs[0].shape[-1]:
        weights *= _is_among_best(context, x, filters.top_k)
    if filters.top_p is not None and filters.top_p < 1:
        weights *= (nucleus := _is_in_nucleus(context, x, weights, filters.top_p))
    if filters.min_p:
        weights *= weights >= filters.min_p
    return weights.view(logits.shape), nucleus


@op(
    "ops.sample",
    sends="a few numbers a row; for top-p, about 5 kB a row in 6 to 9 collectives",
    sample="meshfold.OP(x, top_k=3, top_p=0.01, min_p=0.1)",
    dry_run=at_real_size(lambda *args: torch.empty(0, dtype=torch.int64)),
)
class Sample(Multinomial):
    def __init__(self, logits: Operand, generator: torch.Generator | None, *filters: Any) -> None:
        super().__init__(logits, 1, generator=generator)
        self.filters = _Filters(*filters)

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(*parse("... c -> ..."), frozenset("c"), state_bytes=16)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return super().forward(context, _filtered(context, inputs[0], self.filters)[0])


@op("ops.nucleus", dry_run=at_real_size(lambda *args: torch.empty(0, dtype=torch.bool)))
class Nucleus(Op):
    runs = Runs.ALWAYS

    def __init__(self, logits: Operand, top_p: float) -> None:
        self.operands, self.filters = (logits,), _Filters(top_p=top_p)

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(*parse("... c -> ... c"), frozenset("c"), state_bytes=16)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        kept = _filtered(context, inputs[0], self.filters)[1]
        return [torch.ones_like(inputs[0], dtype=torch.bool) if kept is None else kept]


def nucleus(logits: DTensor, top_p: float) -> Tensor:
    """Which tokens top-p keeps."""
    kept: Tensor = calls.by_name("ops.nucleus", nucleus, logits, top_p)
    return kept


@selective.shielded()
def _on_plain_tensor(logits: Tensor, *options: Any) -> Tensor:
    found, layout = Sample(calls.operand(0, logits), *options), Layout.alone(logits.shape, logits.dtype)
    return PlannedOp("sample", found, [layout], [torch.int64], Communicator()).run([logits])[0]


def sample(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """One token for each row of `[..., vocabulary]`. The filters apply in this order, as those of transformers do.

    On a mesh all ranks get the same tokens, by the generator of the first.
    """
    name = "sample"
    require_tensors(name, logits=logits)
    require(logits.is_floating_point(), name, "logits to be floating point", logits.dtype, TypeError)
    require(logits.ndim > 0 and logits.shape[-1] > 0, name, "logits to have a vocabulary", list(logits.shape))
    require(0 < temperature < math.inf, name, "temperature to be positive", temperature)
    top_k = None if top_k is None else operator.index(top_k)
    require(top_k is None or top_k > 0, name, "top_k to be at least 1", top_k)
    for what, share in ("top_p", top_p), ("min_p", min_p):
        require(share is None or 0 <= share <= 1, name, f"{what} to be between 0 and 1", share)
    args = logits.detach(), generator, float(temperature), top_k, top_p, min_p
    if isinstance(logits, DTensor):
        tokens: Tensor = compiling.as_one_call(calls.by_name)("ops.sample", _on_plain_tensor, *args)
    else:
        tokens = torch.compiler.disable(_on_plain_tensor)(*args)
    return tokens

"""Losses that compare two tensors element by element. A mean divides by the global count."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import may_defer_sum, state_dtype
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, ellipsis
from meshfold.ops.losses.classes import REDUCTIONS
from meshfold.ops.reduce.base import widened

_NONE, _MEAN = REDUCTIONS["none"], REDUCTIONS["mean"]
_ALONG = "one number"


class PointwiseLoss(Op):
    """`losses` is the loss without a reduction."""

    def __init__(self, losses: Callable[..., Tensor], operands: tuple[Operand, ...], reduction: int) -> None:
        self.losses, self.operands, self.reduction = losses, operands, reduction
        self.shape = torch.broadcast_shapes(*(x.shape for x in operands))
        self.saves = Saves(inputs=range(len(operands)))

    def rule(self, dtype: torch.dtype) -> Rule:
        inputs = [["..."]] * len(self.operands)
        if self.reduction == _NONE:
            return Rule(inputs, [["..."]])
        return Rule(inputs, [[]], frozenset(ellipsis(len(self.shape))), state_bytes=8, defers_sum=may_defer_sum(dtype))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (total,) = context.group().sum(self.losses(*map(widened, inputs)).sum().to(state_dtype(context.dtypes[0])))
        return [total / math.prod(self.shape) if self.reduction == _MEAN else total]


@op("kl_div", sends=_ALONG, sample="F.OP(x, row.exp(), reduction='batchmean')")
def _kl_div(input: Operand, target: Operand, reduction: int = _MEAN, log_target: bool = False) -> Op:
    return PointwiseLoss(partial(torch.kl_div, reduction=_NONE, log_target=log_target), (input, target), reduction)


def _pairwise(name: str, *extra: str, target: str = "ties") -> None:
    """`extra` names the options that follow the reduction."""
    function = getattr(torch.ops.aten, name).default

    def decide(input: Operand, target: Operand, reduction: int = _MEAN, *values: float, **named: float) -> Op:
        options = dict(zip(extra, values, strict=False)) | named
        return PointwiseLoss(partial(function, reduction=_NONE, **options), (input, target), reduction)

    op(name, sends=_ALONG, sample=f"F.OP(x, {target})")(decide)


_pairwise("mse_loss")
_pairwise("l1_loss")
_pairwise("smooth_l1_loss", "beta")
_pairwise("huber_loss", "delta")
_pairwise("soft_margin_loss", target="ties.detach()")


@op("poisson_nll_loss", sends=_ALONG, sample="F.OP(x, ties.detach())")
def _poisson(input: Operand, target: Operand, log_input: bool, full: bool, eps: float, reduction: int) -> Op:
    losses = partial(torch.poisson_nll_loss, log_input=log_input, full=full, eps=eps, reduction=_NONE)
    return PointwiseLoss(losses, (input, target), reduction)


@op("hinge_embedding_loss", sends=_ALONG, sample="F.OP(x, ties.detach())")
def _hinge(input: Operand, target: Operand, margin: float = 1, reduction: int = _MEAN) -> Op:
    return PointwiseLoss(
        partial(torch.hinge_embedding_loss, margin=margin, reduction=_NONE), (input, target), reduction
    )


@op("margin_ranking_loss", sends=_ALONG, sample="F.OP(x, chances, (x.detach() > 0).to(x.dtype) * 2 - 1)")
def _ranking(input1: Operand, input2: Operand, target: Operand, margin: float = 0, reduction: int = _MEAN) -> Op:
    losses = partial(torch.margin_ranking_loss, margin=margin, reduction=_NONE)
    return PointwiseLoss(losses, (input1, input2, target), reduction)


class BinaryCrossEntropy(PointwiseLoss):
    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        for name, (x, layout) in zip(("input", "target"), inputs, strict=False):
            bad, message = ~((x >= 0) & (x <= 1)).all(), f"all elements of {name} should be between 0 and 1"
            context.note_faults(bad, bad, layout, partial(_out_of_range, message))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        context.raise_faults()  # or PyTorch's op would, on one rank
        return super().forward(context, *inputs)


def _out_of_range(message: str, value: int) -> Exception:
    return RuntimeError(message)


def _with_weights(name: str, **weights: Operand | None) -> tuple[Callable[..., Tensor], list[Operand]]:
    given = {key: each for key, each in weights.items() if each}

    def losses(input: Tensor, target: Tensor, *values: Tensor) -> Tensor:
        named = dict(zip(given, values, strict=True))
        result: Tensor = getattr(torch.ops.aten, name)(input, target, **named, reduction=_NONE)
        return result

    return losses, list(given.values())


@op("binary_cross_entropy", sends=_ALONG, sample="F.OP(chances, chances.detach() / 2)")
def _binary_cross_entropy(input: Operand, target: Operand, weight: Operand | None = None, reduction: int = _MEAN) -> Op:
    losses, weights = _with_weights("binary_cross_entropy", weight=weight)
    return BinaryCrossEntropy(losses, (input, target, *weights), reduction)


@op("binary_cross_entropy_with_logits", sends=_ALONG, sample="F.OP(x, ties)")
def _with_logits(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    pos_weight: Operand | None = None,
    reduction: int = _MEAN,
) -> Op:
    losses, weights = _with_weights("binary_cross_entropy_with_logits", weight=weight, pos_weight=pos_weight)
    return PointwiseLoss(losses, (input, target, *weights), reduction)

"""nll_loss and cross_entropy, with classes, batch or both sharded.

Each mesh dim that shards anything costs one collective forward: a few numbers a row for classes, a few in
all for the batch. The backward sends nothing, and with sharded classes no log-probabilities are stored.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold.engine.op import Gradients, Op, Operand, Runs, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import LogSumExp, Owned, State, Sum, Surprise, compute_dtype, reusing, state_dtype, uses_library
from meshfold.kernel.frontend.folding import fold_state, positions
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.algorithms.owned import add_owned, read_owned
from meshfold.mesh.comm.merge import Folded
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.detour import Work
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names, term
from meshfold.ops.reduce.base import local_state, state_bytes, widened

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}  # PyTorch's codes
_NONE, _MEAN = REDUCTIONS["none"], REDUCTIONS["mean"]
_ALONG = "one collective for each mesh dim forward, and none backward"

Smoothing = tuple[float, float] | None  # what a soft target is multiplied by, and what is then added


class _ClassLoss(Op):
    """Outputs: the loss, the weight of all rows, then `row_outputs` values for each row."""

    runs = Runs.WHEN_SPLIT
    row_outputs = 0
    soft = False

    def __init__(self, input: Operand, target: Operand, weight: Operand | None, reduction: int) -> None:
        self.operands = (input, target, weight) if weight else (input, target)
        self.input, self.target, self.reduction = input, target, reduction
        self.dim = min(1, input.ndim - 1)
        self.classes = input.shape[self.dim]
        self.row_names = dim_names(range(input.ndim)) - {dim_name(self.dim)}
        self.saves = Saves(range(len(self.operands)), range(1, 2 + self.row_outputs))

    def rule(self, dtype: torch.dtype) -> Rule:
        full, rows = term(self.input.ndim), term(self.input.ndim, {self.dim: ""})
        # One row may come with a list of one label.
        target = full if self.soft else rows or ["1"] * self.target.ndim
        inputs = [full, target, [dim_name(self.dim)]][: len(self.operands)]
        outputs = [rows if self.reduction == _NONE else [], [], *[rows] * self.row_outputs]
        folded = dim_names([self.dim]) | (frozenset() if self.reduction == _NONE else self.row_names)
        return Rule(inputs, outputs, folded, state_bytes=state_bytes(Surprise(dtype)))

    def along_classes(self, weight: Sequence[Tensor]) -> Tensor | None:
        shape = [-1 if dim == self.dim else 1 for dim in range(self.input.ndim)]
        return widened(weight[0]).view(shape) if weight else None

    def merge_classes(self, context: RankContext, folded: Sequence[Folded]) -> list[State]:
        return context.merge_all(folded, {dim_name(self.dim)})

    def reduce_rows(self, context: RankContext, weights: Tensor, *losses: Tensor) -> Tensors:
        """The losses, and what a mean divides by: the weight of all rows, not that of each rank's."""
        fold = Sum(self.input.dtype)
        wide = state_dtype(fold.dtype)
        if self.reduction == _NONE:
            return *losses, weights.new_zeros(()) if self.row_names else weights.sum()
        sums = [(fold, (each.sum(dtype=wide),)) for each in (*losses, weights)]
        *totals, weight = (total for (total,) in context.merge_all(sums, self.row_names))
        return *(total / weight if self.reduction == _MEAN else total for total in totals), weight

    def counted(self, target: Tensor) -> Tensor:
        return target.new_ones((), dtype=torch.bool)

    def row_gradient(self, saved: Saved, gradient: Tensor | None) -> Tensor:
        weight = saved.outputs[1].detach()
        scaled = torch.zeros_like(weight) if gradient is None else gradient
        scaled = scaled / weight if self.reduction == _MEAN and gradient is not None else scaled
        return scaled.to(compute_dtype(self.input.dtype))


class _LabelLoss(_ClassLoss):
    """A loss whose targets are class indices."""

    def __init__(
        self, input: Operand, target: Operand, weight: Operand | None, reduction: int, ignore_index: int
    ) -> None:
        super().__init__(input, target, weight, reduction)
        self.ignore_index = ignore_index

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        labels, layout = inputs[1][0].long(), inputs[1][1]
        bad = labels != self.ignore_index
        bad = bad & (labels.clamp(0, self.classes - 1) != labels) if self.classes else bad
        context.note_faults(labels, bad, layout, lambda label: IndexError(f"Target {label} is out of bounds."))

    def with_class_dim(self, target: Tensor) -> Tensor:
        return target.long().view(1) if self.input.ndim == 1 else target.long().unsqueeze(self.dim)

    def labels(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """The labels with a class dim of size 1, and which of them count."""
        labels = self.with_class_dim(target)
        return labels, labels != self.ignore_index

    def counted(self, target: Tensor) -> Tensor:
        return self.labels(target)[1]

    def at_labels(self, context: RankContext, labels: Tensor, x: Tensor, weight: Tensor | None) -> list[Folded]:
        """The input and the weight at each label, from the one rank that has them."""
        tables = [x] if weight is None else [x, weight.expand(x.shape)]
        values = [widened(read_owned(table, self.dim, context.held(self.dim), labels)) for table in tables]
        return [(Owned(each.dtype), (each,)) for each in values]


@op(
    "nll_loss",
    also=["nll_loss_nd", "nll_loss2d", "nll_loss_forward", "nll_loss2d_forward"],
    sends=_ALONG,
    sample="F.OP(x, labels)",
)
class NllLoss(_LabelLoss):
    row_outputs = 1  # the weight of its label

    def __init__(
        self,
        input: Operand,
        target: Operand,
        weight: Operand | None = None,
        reduction: int = _MEAN,
        ignore_index: int = -100,
    ) -> None:
        super().__init__(input, target, weight, reduction, ignore_index)
        self.saves = self.saves._replace(inputs=(1,))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, target, *weight = inputs
        labels, counted = self.labels(target)
        (picked,), *weighted = self.merge_classes(
            context, self.at_labels(context, labels, x, self.along_classes(weight))
        )
        weights = torch.where(counted, weighted[0][0] if weighted else torch.ones_like(picked), 0)
        return *self.reduce_rows(context, weights, torch.where(counted, -picked * weights, 0)), weights

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        labels, counted = self.labels(saved.inputs[1])
        values = torch.where(counted, -self.row_gradient(saved, gradients[0]) * saved.outputs[2].detach(), 0)
        return [add_owned(values.to(self.input.dtype), self.dim, context.held(self.dim), labels, context.local_shape())]


@op("nll_loss_backward", "nll_loss2d_backward")
class NllLossBackward(Op):
    """Sends nothing: the rank that has a label's class has its weight too. The forward has checked the labels."""

    runs = Runs.WHEN_SPLIT

    def __init__(
        self,
        grad_output: Operand,
        input: Operand,
        target: Operand,
        weight: Operand | None,
        reduction: int,
        ignore_index: int,
        total_weight: Operand,
    ) -> None:
        self.loss = NllLoss(input, target, weight, reduction, ignore_index)
        self.operands = (*self.loss.operands, grad_output, total_weight)
        self.saves = Saves(inputs=range(1, len(self.operands)))

    def rule(self, dtype: torch.dtype) -> Rule:
        forward, (gradient, total) = self.loss.rule(dtype), self.operands[-2:]
        terms = [*forward.inputs, forward.outputs[0] or ["1"] * gradient.ndim, ["1"] * total.ndim]
        return Rule(terms, forward.inputs[:1], indexed=dim_names([self.loss.dim]))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x, target, *weight, gradient, total), loss = inputs, self.loss
        labels, counted = loss.labels(target)
        values = -widened(gradient).reshape(labels.shape if loss.reduction == _NONE else ())
        values = values / total.reshape(()) if loss.reduction == _MEAN else values
        if (weights := loss.along_classes(weight)) is not None:
            values = values * read_owned(weights.expand(x.shape), loss.dim, context.held(loss.dim), labels)
        values = torch.where(counted, values, 0).to(x.dtype)
        return [add_owned(values, loss.dim, context.held(loss.dim), labels, x.shape)]


def _probabilities(x: Tensor, peak: Tensor, log_total: Tensor) -> Tensor:
    return torch.exp(widened(x) - peak - log_total)


@local_kernel
def _smoothing_state(x: Tensor, weight: Tensor | None, fold: Surprise, dim: int) -> State:
    return fold_state(fold, (dim,), x, x.new_ones(()) if weight is None else weight)


@local_kernel
def _label_gradient(
    x: Tensor,
    peak: Tensor,
    log_total: Tensor,
    slope: Tensor,
    label: Tensor,
    at_label: Tensor,
    everywhere: Tensor | None,
    weight: Tensor | None,
    dim: int,
) -> Tensor:
    position = positions(x, (dim,))
    gradient = _probabilities(x, peak, log_total) * slope - torch.where(
        position == label.to(position.dtype), at_label, 0
    )
    if everywhere is not None:
        gradient = gradient - (everywhere if weight is None else everywhere * weight)
    return gradient.to(x.dtype)


def _label_gradient_by_library(
    x: Tensor,
    peak: Tensor,
    factor: Tensor,
    column: Tensor,
    at_column: Tensor,
    everywhere: Tensor | None,
    weight: Tensor | None,
    dim: int,
) -> Tensor:
    """`exp(x - peak) * factor - everywhere * weight`, and in one column of each row `at_column` less."""

    def smooth_part(shifted: Tensor, weight: Tensor | None) -> Tensor:
        result = shifted.exp_().mul_(factor)
        if everywhere is None:
            return result
        return result.sub_(everywhere) if weight is None else result.addcmul_(everywhere, weight, value=-1)

    # PyTorch's own log-probabilities would be rounded to bfloat16 too. But the label's two terms may cancel.
    gradient = smooth_part(x - (peak.to(x.dtype) if x.dtype == torch.bfloat16 else peak), weight).to(x.dtype)
    exact = smooth_part(x.gather(dim, column) - peak, None if weight is None else weight.flatten()[column])
    return gradient.scatter_(dim, column, reusing(exact, "sub", at_column, dtype=x.dtype))


class CrossEntropy(_ClassLoss):
    """On an accelerator, whole rows go to PyTorch's own kernels, and autograd follows those."""

    row_outputs = 4  # its peak, the log of its total, its weight, and the sum of its weighted classes
    by_rows = False

    def __init__(self, *args: Any, smoothing: float) -> None:
        super().__init__(*args)
        self.label_smoothing, self.work = smoothing, Work(dim_names([self.dim]), launches=16, passes=2)

    def prepare(self, context: RankContext) -> None:
        has_whole_rows = dim_name(self.dim) not in context.plan.splits.values()
        self.by_rows = has_whole_rows and context.plan.prices.is_accelerator and len(context.dtypes) == 1

    @property
    def has_backward(self) -> bool:
        return not self.by_rows

    @abstractmethod
    def of_whole_rows(self, x: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The loss and the weight of each row."""

    @abstractmethod
    def states(self, context: RankContext, x: Tensor, target: Tensor, weight: Tensor | None) -> list[Folded]:
        """For each row, of this rank's classes."""

    @abstractmethod
    def finished(self, context: RankContext, x: Tensor, target: Tensor, merged: Sequence[State]) -> Tensors: ...

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        if not self.by_rows:
            states = self.states(context, inputs[0], inputs[1], self.along_classes(inputs[2:]))
            return self.finished(context, inputs[0], inputs[1], self.merge_classes(context, states))
        losses, weights = self.of_whole_rows(*inputs)
        if self.reduction == _NONE:
            return [losses]
        total, weight = context.group().sum(*(each.sum(dtype=state_dtype(losses.dtype)) for each in (losses, weights)))
        return [total / weight if self.reduction == _MEAN else total]

    def finish_rows(
        self, context: RankContext, x: Tensor, losses: Tensor, counted: Tensor, weights: Tensor, *rows: Tensor
    ) -> Tensors:
        return *self.reduce_rows(context, weights, losses.masked_fill(~counted, 0)), *rows


class LabelCrossEntropy(CrossEntropy, _LabelLoss):
    def __init__(self, *args: Any, smoothing: float) -> None:
        super().__init__(*args, smoothing=smoothing)
        self.on_label, self.on_each = 1 - smoothing, smoothing / max(self.classes, 1)
        self.fold = (Surprise if self.on_each else LogSumExp)(self.input.dtype)

    def of_whole_rows(self, x: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        # A bad label must fail on all ranks, after the merge, and not here on one.
        target = target.long()
        valid, counted = target.clamp(0, self.classes - 1), target != self.ignore_index
        labels, options = valid.where(counted, target), (None, self.ignore_index, None, "none", self.label_smoothing)
        return F.cross_entropy(x, labels, weight, *options), counted if weight is None else weight[valid] * counted

    def states(self, context: RankContext, x: Tensor, target: Tensor, weight: Tensor | None) -> list[Folded]:
        if isinstance(self.fold, Surprise):
            state = _smoothing_state(x, weight, self.fold, self.dim)
        else:
            state = local_state(x, self.fold, (self.dim,))
        return [(self.fold, state), *self.at_labels(context, self.with_class_dim(target), x, weight)]

    def finished(self, context: RankContext, x: Tensor, target: Tensor, merged: Sequence[State]) -> Tensors:
        (state, (picked,), *weighted), fold, counted = merged, self.fold, self.counted(target)
        peak, total = fold.softmax_terms(state)
        log_total = total.log()
        weights = weighted[0][0].masked_fill(~counted, 0) if weighted else counted.to(picked.dtype)
        losses, mass = peak - picked + log_total, torch.zeros_like(peak)
        losses = losses * weights if weighted else losses
        if self.on_each:
            losses, mass = losses * self.on_label + self.on_each * fold.finish(state), state[2].to(peak.dtype)
        return self.finish_rows(context, x, losses, counted, weights, peak, log_total, weights, mass)

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        x, target, *weight = saved.inputs.values()
        peak, weights, mass = (saved.outputs[n].detach() for n in (2, 4, 5))
        labels, counted = self.labels(target)
        of_row = self.row_gradient(saved, gradients[0]).masked_fill(~counted, 0)
        at_label = of_row * weights if weight else of_row
        at_label = at_label * self.on_label if self.on_each else at_label
        everywhere = of_row * self.on_each if self.on_each else None
        slope = at_label if everywhere is None else at_label + everywhere * mass
        slope = slope if gradients[3] is None else slope + gradients[3]
        local, owned = context.held(self.dim).to_local(labels)
        log_total, rest = saved.outputs[3], (everywhere, self.along_classes(weight), self.dim)
        if x.numel() and uses_library(x, slope, log_total, *weight):
            factor, peak = slope / log_total.exp(), peak.view(local.shape)
            return [_label_gradient_by_library(x, peak, factor, local, at_label * owned, *rest)]
        return [_label_gradient(x, peak, log_total, slope, torch.where(owned, local, -1), at_label, *rest)]


def _smoothed(target: Tensor, weight: Tensor | None, smoothing: Smoothing) -> Tensor:
    target = widened(target) if smoothing is None else widened(target) * smoothing[0] + smoothing[1]
    return target if weight is None else target * weight


@local_kernel
def _soft_state(
    x: Tensor, target: Tensor, weight: Tensor | None, smoothing: Smoothing, fold: Surprise, dim: int
) -> State:
    return fold_state(fold, (dim,), x, _smoothed(target, weight, smoothing))


@local_kernel
def _soft_gradient(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    smoothing: Smoothing,
    peak: Tensor,
    log_total: Tensor,
    slope: Tensor,
    of_row: Tensor,
) -> Tensor:
    return (_probabilities(x, peak, log_total) * slope - _smoothed(target, weight, smoothing) * of_row).to(x.dtype)


class SoftCrossEntropy(CrossEntropy):
    """Targets are probabilities. They and the weights get gradients too."""

    soft = True

    def __init__(self, *args: Any, smoothing: float) -> None:
        super().__init__(*args, smoothing=smoothing)
        self.smoothing = (1 - smoothing, smoothing / max(self.classes, 1)) if smoothing else None
        self.fold = Surprise(reduce(torch.promote_types, (each.dtype for each in self.operands)))

    def of_whole_rows(self, x: Tensor, target: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        losses = F.cross_entropy(x, target, weight, reduction="none", label_smoothing=self.label_smoothing)
        return losses, torch.ones_like(losses)

    def states(self, context: RankContext, x: Tensor, target: Tensor, weight: Tensor | None) -> list[Folded]:
        return [(self.fold, _soft_state(x, target, weight, self.smoothing, self.fold, self.dim))]

    def finished(self, context: RankContext, x: Tensor, target: Tensor, merged: Sequence[State]) -> Tensors:
        (state,), fold = merged, self.fold
        peak, total = fold.softmax_terms(state)
        losses, weights, mass = fold.finish(state), torch.ones_like(peak), state[2].to(peak.dtype)
        return self.finish_rows(context, x, losses, self.counted(target), weights, peak, total.log(), weights, mass)

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        x, target, *given = saved.inputs.values()
        peak, log_total, mass = saved.outputs[2].detach(), saved.outputs[3], saved.outputs[5]
        weight, of_row = self.along_classes(given), self.row_gradient(saved, gradients[0])
        slope = of_row * mass if gradients[3] is None else of_row * mass + gradients[3]
        results: list[Tensor | None] = [None] * 3
        if saved.needs_gradient[0]:
            results[0] = _soft_gradient(x, target, weight, self.smoothing, peak, log_total, slope, of_row)
        if any(saved.needs_gradient[1:]):
            of_weighted = (peak - widened(x) + log_total) * of_row
            of_weighted = of_weighted if gradients[5] is None else of_weighted + gradients[5]
            of_smoothed = of_weighted if weight is None else of_weighted * weight
            results[1] = of_smoothed if self.smoothing is None else of_smoothed * self.smoothing[0]
            if weight is not None and saved.needs_gradient[2]:
                results[2] = (of_weighted * _smoothed(target, None, self.smoothing)).sum_to_size(weight.shape).flatten()
        return results


@op("cross_entropy_loss", sends=_ALONG, sample="F.OP(x, labels)")
def _cross_entropy(
    input: Operand,
    target: Operand,
    weight: Operand | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Op:
    smoothing = max(float(label_smoothing), 0.0)
    if target.shape == input.shape:
        return SoftCrossEntropy(input, target, weight, reduction, smoothing=smoothing)
    return LabelCrossEntropy(input, target, weight, reduction, ignore_index, smoothing=smoothing)

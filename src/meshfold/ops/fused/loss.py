"""cross_entropy with a z-loss."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch.saved import saving
from meshfold.dtensor import calls
from meshfold.engine.library import FusedOp, Result
from meshfold.engine.op import Gradients, Operand, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Sum, compute_dtype, reusing, state_dtype
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term
from meshfold.ops.fused.checks import require, require_floats, require_tensors
from meshfold.ops.losses.classes import REDUCTIONS, CrossEntropy, LabelCrossEntropy, SoftCrossEntropy
from meshfold.ops.reduce.base import centered, local_state


@local_kernel
def _log_probabilities(x: Tensor, peak: Tensor, log_total: Tensor) -> Tensor:
    return reusing(centered(x, peak), "sub", log_total, dtype=x.dtype)


class _WithZLoss(CrossEntropy, FusedOp):
    """Three more outputs: the z term, the logsumexp, and the log-probabilities or nothing."""

    compiles_whole = False  # picking the labels is no kernel; the passes over the logits are
    z_loss: float
    return_aux: bool

    def results(self) -> Sequence[Result]:
        x, wide = self.input, compute_dtype(self.input.dtype)
        rows = x.shape[: self.dim] + x.shape[self.dim + 1 :]
        loss = rows if self.reduction == REDUCTIONS["none"] else (), x.dtype
        log_probabilities = x.shape if self.return_aux else (0,), x.dtype
        return [
            loss,
            ((), state_dtype(x.dtype)),
            *[(rows, wide)] * self.row_outputs,
            loss,
            (rows, wide),
            log_probabilities,
        ]

    def rule(self, dtype: torch.dtype) -> Rule:
        rule, ndim = super().rule(dtype), self.input.ndim
        more = [rule.outputs[0], term(ndim, {self.dim: ""}), term(ndim) if self.return_aux else ["none"]]
        return replace(rule, outputs=[*rule.outputs, *more], sizes={"none": 0})

    def finish_rows(
        self, context: RankContext, x: Tensor, losses: Tensor, counted: Tensor, weights: Tensor, *rows: Tensor
    ) -> Tensors:
        peak, log_total = rows[:2]
        logsumexp = peak + log_total
        penalties = torch.where(counted & (self.z_loss > 0), self.z_loss * logsumexp.square(), 0)
        loss, z_term, divisor = self.reduce_rows(
            context, weights, torch.where(counted, losses, 0) + penalties, penalties
        )
        log_probabilities = _log_probabilities(x, peak, log_total) if self.return_aux else x.new_empty(0)
        return [loss, divisor, *rows, z_term, logsumexp, log_probabilities]

    def _by_row(self, x: Tensor | None) -> Any:
        """Off a mesh, values for each row have lost their class dim."""
        return x.unsqueeze(self.dim) if x is not None and 0 < x.ndim < self.input.ndim else x

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        saved = replace(saved, outputs={n: self._by_row(x) for n, x in saved.outputs.items()})
        *own, of_z_term, of_logsumexp = map(self._by_row, gradients[:-1])
        of_log_probabilities = gradients[-1] if self.return_aux else None
        slopes = [each for each in (own[3], of_logsumexp) if each is not None]
        if self.z_loss:
            of_row = self.row_gradient(saved, own[0]) + self.row_gradient(saved, of_z_term)
            slope = 2 * self.z_loss * of_row * (saved.outputs[2].detach() + saved.outputs[3])
            slopes.append(torch.where(self.counted(saved.inputs[1]), slope, 0))
        if of_log_probabilities is not None:
            (total,) = local_state(of_log_probabilities, Sum(self.input.dtype), (self.dim,))
            slopes.append(-context.group({dim_name(self.dim)}).total(total)[0].to(saved.outputs[3].dtype))
        own[3] = sum(slopes[1:], slopes[0]) if slopes else None
        of_x, *others = super().backward(context, saved, *own)
        return [of_x if of_x is None or of_log_probabilities is None else of_x + of_log_probabilities, *others]


class _OfLabels(_WithZLoss, LabelCrossEntropy):
    pass


class _OfProbabilities(_WithZLoss, SoftCrossEntropy):
    pass


def with_z_loss(
    name: str,
    x: Operand,
    target: Operand,
    weight: Operand | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    return_aux: bool = False,
) -> _WithZLoss:
    dim = min(1, x.ndim - 1)
    require(x.ndim > 0, name, "x to have a class dim", list(x.shape))
    require_floats(name, x=x, **({"weight": weight} if weight else {}))
    require(reduction in REDUCTIONS, name, "reduction to be 'none', 'mean' or 'sum'", repr(reduction))
    require(0 <= label_smoothing <= 1, name, "label_smoothing to be between 0 and 1", label_smoothing)
    require(z_loss >= 0, name, "z_loss to be at least 0", z_loss)
    if weight:
        require(weight.shape == (x.shape[dim],), name, f"weight to have shape [{x.shape[dim]}]", list(weight.shape))
    soft = target.dtype.is_floating_point
    shape = x.shape if soft else x.shape[:dim] + x.shape[dim + 1 :]
    require(target.shape == shape, name, f"target of {target.dtype} to have shape {list(shape)}", list(target.shape))
    labels = target.dtype in (torch.int64, torch.int32, torch.uint8)
    require(soft or labels, name, "target to be int64, int32, uint8 or floating point", target.dtype, TypeError)
    arguments = (x, target, weight, REDUCTIONS[reduction], *(() if soft else (ignore_index,)))
    loss = (_OfProbabilities if soft else _OfLabels)(*arguments, smoothing=label_smoothing)
    loss.z_loss, loss.return_aux = z_loss, return_aux
    loss.guards = Saves(inputs=range(1, len(loss.operands)))  # as in `F.cross_entropy`, the logits may be written to
    return loss


op(
    "meshfold::cross_entropy",
    schema='(Tensor x, Tensor target, Tensor? weight=None, str reduction="mean", int ignore_index=-100, '
    f"float label_smoothing=0.0, float z_loss=0.0, bool return_aux=False) -> ({', '.join(['Tensor'] * 9)})",
    sends="as cross_entropy",
    sample="meshfold.OP(x, labels, z_loss=0.1, return_aux=True)",
)(partial(with_z_loss, "cross_entropy"))


def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    return_aux: bool = False,
) -> Any:
    """`F.cross_entropy`, with `z_loss * logsumexp**2` added to each counted row before the reduction.

    With `return_aux`, gives `(loss, log_prob, z_term, logsumexp)`: `log_softmax(x)`, the z-loss's part of the
    loss, and one number for each row, at least float32. All four carry gradients.
    """
    require_tensors("cross_entropy", x=x, target=target, **({} if weight is None else {"weight": weight}))
    if not torch.compiler.is_compiling() and type(x) is Tensor and x.requires_grad and torch.is_grad_enabled():
        x = saving.snapshot(x)  # without a mesh, autograd itself saves it
    arguments = x, target, weight, reduction, ignore_index, label_smoothing, z_loss, return_aux
    loss, *_, z_term, logsumexp, log_prob = calls.anywhere(torch.ops.meshfold.cross_entropy.default, *arguments)
    return (loss, log_prob, z_term, logsumexp) if return_aux else loss

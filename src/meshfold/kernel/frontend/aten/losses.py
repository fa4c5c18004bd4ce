"""ATen's pointwise losses, as the tracer sees them. Most others are composites, or in `lookups`."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

NONE, MEAN, SUM = range(3)  # PyTorch's codes


def reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == NONE else losses.sum() if reduction == SUM else losses.mean()


def _huber(x: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> Tensor:
    gap = (x - target).abs()
    return reduced(torch.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)), reduction)


def _smooth_l1(x: Tensor, target: Tensor, reduction: int = MEAN, beta: float = 1.0) -> Tensor:
    return _huber(x, target, reduction, beta) / beta if beta else reduced((x - target).abs(), reduction)


def _with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, pos_weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor:
    of_positives = F.logsigmoid(x) if pos_weight is None else F.logsigmoid(x) * (1 + (pos_weight - 1) * target)
    losses = (1 - target) * x - of_positives
    return reduced(losses if weight is None else losses * weight, reduction)


LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse_loss": lambda x, target, reduction=MEAN: reduced((x - target).square(), reduction),
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_l1,
    "soft_margin_loss": lambda x, target, reduction=MEAN: reduced((-x * target).exp().log1p(), reduction),
    "binary_cross_entropy_with_logits": _with_logits,
}

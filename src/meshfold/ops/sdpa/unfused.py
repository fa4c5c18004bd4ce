"""Attention of one bounded block in plain ops, for the calls that no fused kernel takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold._torch.attention import Block
from meshfold.folds.totals import finite_or_zero
from meshfold.ops.reduce.base import widened


def _by_group(x: Tensor, groups: int) -> Tensor:
    """The heads that share their keys, as more rows of one head."""
    return widened(x).reshape(len(x), groups, -1, x.shape[3])


def _product(rows: Tensor, shared: Tensor) -> Tensor:
    return (_by_group(rows, shared.shape[1]) @ widened(shared)).view(*rows.shape[:3], shared.shape[3])


def _scores(block: Block) -> Tensor:
    scores = _product(widened(block.query) * block.scale, block.key.mT)
    return scores if block.bias is None else scores + block.bias


@dataclass
class Unfused:
    """Its backward can be differentiated again, and takes a gradient of the log-sum-exp as a third result."""

    kept: Tensor | None  # which weights dropout keeps
    hides_blind_rows, differentiates_bias = False, True

    def _factors(self, block: Block, dtype: torch.dtype) -> Tensor | float:
        """What dropout multiplies the weights by."""
        if self.kept is None:
            return 1.0
        return self.kept.view(torch.uint8).to(dtype).mul_(1 / (1 - block.dropout) if block.dropout < 1 else 0)

    def forward(self, block: Block) -> Sequence[Tensor]:
        scores = _scores(block)
        peak = finite_or_zero(scores.amax(-1, keepdim=True))
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        output = _product(weights * self._factors(block, weights.dtype) if block.dropout else weights, block.value)
        return output / total.clamp(min=1), (peak + total.log()).squeeze(-1)

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        (output, log_total, *of_log_total), groups = results, block.key.shape[1]
        weights, gradient = torch.exp(_scores(block) - log_total.unsqueeze(-1)), widened(gradient)
        factors = self._factors(block, weights.dtype)
        mean = (gradient * output).sum(-1) - sum(of_log_total)
        of_scores = weights * (_product(gradient, block.value.mT) * factors - mean.unsqueeze(-1))
        return (
            _product(of_scores, block.key) * block.scale,
            _by_group(of_scores, groups).mT @ _by_group(block.query, groups) * block.scale,
            _by_group(weights * factors, groups).mT @ _by_group(gradient, groups),
            *[of_scores] * of_bias,
        )

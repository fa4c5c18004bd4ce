"""Attention of one bounded block in plain ops, for score functions and for the calls that no fused kernel takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold._torch.attention import Block
from meshfold.folds import State
from meshfold.folds.totals import finite_or_zero
from meshfold.ops.reduce.base import widened


def _by_group(x: Tensor, groups: int) -> Tensor:
    """The heads that share their keys, as more rows of one head."""
    return widened(x).reshape(len(x), groups, -1, x.shape[3])


def _product(rows: Tensor, shared: Tensor) -> Tensor:
    return (_by_group(rows, shared.shape[1]) @ widened(shared)).view(*rows.shape[:3], shared.shape[3])


class Steps(NamedTuple):
    """A score function for one block: `function(scores, *leaves)`."""

    function: Callable[..., Tensor]
    leaves: Sequence[Tensor]
    wanted: Sequence[bool]  # whether each leaf needs a gradient

    def __call__(self, scores: Tensor, leaves: Sequence[Tensor]) -> Tensor:
        return self.function(scores, *leaves).to(scores.dtype).expand_as(scores)

    def with_derivative(self, scores: Tensor) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
        """The new scores, and a function from their gradient to those of the old ones and of the wanted leaves."""
        is_recorded = torch.is_grad_enabled()

        def tracked(x: Tensor) -> Tensor:
            return x.view_as(x) if is_recorded and x.requires_grad else x.detach().requires_grad_()

        with torch.enable_grad(), dispatch.without_saved_tensor_hooks():
            leaves = [tracked(x) if wanted else x for x, wanted in zip(self.leaves, self.wanted, strict=True)]
            inputs = [tracked(scores), *(x for x, wanted in zip(leaves, self.wanted, strict=True) if wanted)]
            result = self(inputs[0], leaves)

        def derivative(gradient: Tensor) -> Sequence[Tensor]:
            if not result.requires_grad:
                return [*map(torch.zeros_like, inputs)]
            return torch.autograd.grad(result, inputs, gradient, create_graph=is_recorded, materialize_grads=True)

        return result, derivative


@dataclass
class Unfused:
    """Its backward can be differentiated again, and takes a gradient of the log-sum-exp as a third result."""

    kept: Tensor | None  # which weights dropout keeps
    steps: Steps | None = None

    def _factors(self, block: Block, dtype: torch.dtype) -> Tensor:
        """What dropout multiplies the weights by."""
        assert self.kept is not None
        return self.kept.view(torch.uint8).to(dtype).mul_(1 / (1 - block.dropout) if block.dropout < 1 else 0)

    def state(self, block: Block) -> State:
        """A state of `folds.Attention`."""
        scores = _product(widened(block.query) * block.scale, block.key.mT)
        if self.steps:  # The result may be a view of a leaf, so it is copied.
            scores = scores.copy_(self.steps(scores, self.steps.leaves))
        scores = scores if block.bias is None else scores.add_(block.bias)
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(finite_or_zero(peak)).exp_()
        total = weights.sum(-1, keepdim=True)
        weights = weights.mul_(self._factors(block, weights.dtype)) if block.dropout else weights
        return _product(weights, block.value).div_(total.clamp(min=1)), peak, total

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        """Of the query, the key and the value, with `of_bias` of the bias, and last of the wanted leaves."""
        (output, log_total, *of_log_total), groups, gradient = results, block.key.shape[1], widened(gradient)
        scores = _product(widened(block.query) * block.scale, block.key.mT)
        scores, derivative = self.steps.with_derivative(scores) if self.steps else (scores, None)
        weights = ((scores if block.bias is None else scores + block.bias) - log_total.unsqueeze(-1)).exp_()
        of_weights, used = _product(gradient, block.value.mT), weights
        if block.dropout:
            factors = self._factors(block, weights.dtype)
            of_weights, used = of_weights.mul_(factors), weights * factors
        of_value = _by_group(used, groups).mT @ _by_group(gradient, groups)
        of_weights = of_weights.sub_(((gradient * output).sum(-1) - sum(of_log_total)).unsqueeze(-1))
        of_scores = of_weights * weights if torch.is_grad_enabled() else of_weights.mul_(weights)
        del scores, weights, used
        of_product, *of_leaves = derivative(of_scores) if derivative else [of_scores]
        of_query = _product(of_product, block.key) * block.scale
        of_key = _by_group(of_product, groups).mT @ _by_group(block.query, groups) * block.scale
        return of_query, of_key, of_value, *([of_scores] if of_bias else []), *of_leaves

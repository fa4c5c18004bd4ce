"""What layer, RMS, group, batch and instance norm share: `(x - mean) * rstd * weight + bias`."""

import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from meshfold.engine.op import Gradients, Op, Operand, Runs, Saved, Saves, Tensors
from meshfold.folds import Dims, State, Sum, Welford, compute_dtype
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_name, dim_names, term
from meshfold.ops.reduce.base import local_state, state_bytes, widened


def _standardized(x: Tensor, mean: Tensor | None, rstd: Tensor) -> Tensor:
    return (widened(x) if mean is None else widened(x) - mean) * rstd


def _weighted(gradient: Tensor, weight: Tensor | None) -> Tensor:
    return widened(gradient) if weight is None else widened(gradient) * weight


@local_kernel
def normalized(
    x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    y = _standardized(x, mean, rstd)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(dtype)


@local_kernel
def _sum_of_squares(x: Tensor, dims: Dims) -> State:
    return fold_state(Sum(x.dtype), dims, widened(x).square())


@local_kernel
def _gradient_sums(
    x: Tensor, gradient: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, dims: Dims
) -> list[Tensor]:
    """The weighted gradient summed over `dims`: times the standardized input, and by itself."""
    weighted = _weighted(gradient, weight)
    terms = weighted * _standardized(x, mean, rstd), weighted
    return [fold_state(Sum(x.dtype), dims, each)[0] for each in terms]


@local_kernel
def _input_gradient(
    x: Tensor,
    gradient: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    weight: Tensor | None,
    slope: Tensor,
    shift: Tensor | None,
) -> Tensor:
    result = _standardized(x, mean, rstd) * -slope + _weighted(gradient, weight) * rstd  # `x` first, for its layout
    return (result if shift is None else result - shift).to(x.dtype)


class Normalization(Op):
    """One collective forward and one backward. Outputs: the result, the mean and the inverse deviation."""

    runs = Runs.ON_EMPTY_SHARD
    centered = True

    def __init__(
        self, input: Operand, dims: Dims, parameter_dims: Dims, weight: Operand | None, bias: Operand | None, eps: float
    ) -> None:
        self.input, self.dims, self.parameter_dims, self.eps = input, dims, parameter_dims, eps
        self.given = [weight is not None, bias is not None]
        self.operands = (input, *(each for each in (weight, bias) if each))
        self.vectors = sum(self.given)  # the operands that lie along `parameter_dims`
        self.saves = Saves(inputs=(0, 1) if weight else (0,), outputs=(1, 2))
        self.count = math.prod(input.shape[dim] for dim in dims)
        self.names = dim_names(dims)

    def statistics_term(self) -> Term:
        return term(self.input.ndim, dict.fromkeys(self.dims, "1"))

    def rule(self, dtype: torch.dtype) -> Rule:
        full, statistics = term(self.input.ndim), self.statistics_term()
        inputs = [full, *[[*map(dim_name, self.parameter_dims)]] * self.vectors]
        return Rule(inputs, [full, statistics, statistics], self.names, state_bytes=state_bytes(Welford(dtype)))

    def broadcastable(self, parameter: Tensor) -> Tensor:
        sizes = dict(zip(self.parameter_dims, parameter.shape, strict=True))
        return parameter.view([sizes.get(dim, 1) for dim in range(self.input.ndim)])

    def parameters(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        """The weight and the bias, where `tensors` has them."""
        remaining = iter(map(self.broadcastable, tensors))
        return [next(remaining, None) if given else None for given in self.given]

    # Group norm has statistics of another shape than sums over `dims`; these three translate.
    def pooled_state(self, context: RankContext, state: State) -> State:
        return state

    def pooled_sum(self, context: RankContext, sums: Tensor) -> Tensor:
        return sums

    def spread(self, context: RankContext, statistic: Tensor) -> Tensor:
        return statistic

    def moments(self, context: RankContext, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean, and the mean square around it."""
        if not self.centered:
            ((squares,),) = context.merge_all([(Sum(x.dtype), _sum_of_squares(x, self.dims))], self.names)
            return torch.zeros_like(squares), squares / self.count
        fold = Welford(x.dtype)
        (state,) = context.merge_all([(fold, self.pooled_state(context, local_state(x, fold, self.dims)))], self.names)
        return state[1], fold.finish(state)

    def apply(self, context: RankContext, inputs: Tensors, mean: Tensor, variance: Tensor) -> list[Tensor]:
        dtype = compute_dtype(self.input.dtype)
        mean, rstd = mean.to(dtype), (variance + self.eps).rsqrt().to(dtype)
        weight, bias = self.parameters(inputs[1:])
        center = self.spread(context, mean) if self.centered else None
        return [normalized(inputs[0], center, self.spread(context, rstd), weight, bias, context.dtypes[0]), mean, rstd]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return self.apply(context, inputs, *self.moments(context, inputs[0]))

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        (x, *given), (gradient, of_mean, of_rstd) = saved.inputs.values(), gradients[:3]
        gradient = torch.zeros_like(x) if gradient is None else gradient
        weight, own_rstd = self.parameters(given)[0], saved.outputs[2]
        mean, rstd = self.spread(context, saved.outputs[1]) if self.centered else None, self.spread(context, own_rstd)

        results: list[Tensor | None] = [None]
        if saved.needs_gradient[0]:
            sums = (
                self.pooled_sum(context, each) for each in _gradient_sums(x, gradient, mean, rstd, weight, self.dims)
            )
            slope, shift = (each * own_rstd for each in context.group(self.names).total(*sums))
            slope = slope if of_rstd is None else slope + of_rstd * own_rstd.square()
            shift = shift if of_mean is None else shift - of_mean
            slope, shift = (self.spread(context, (each / self.count).to(rstd.dtype)) for each in (slope, shift))
            results = [_input_gradient(x, gradient, mean, rstd, weight, slope, shift if self.centered else None)]
        if any(saved.needs_gradient[1:]):
            results += compress(self.parameter_gradients(context, x, gradient, saved.outputs[1], own_rstd), self.given)
        return results

    def parameter_gradients(
        self, context: RankContext, x: Tensor, gradient: Tensor, mean: Tensor, rstd: Tensor
    ) -> list[Tensor]:
        """This rank's shares of those of the weight and the bias."""
        others = tuple(dim for dim in range(x.ndim) if dim not in self.parameter_dims)
        center = self.spread(context, mean) if self.centered else None
        sums = _gradient_sums(x, gradient, center, self.spread(context, rstd), None, others)
        return [each.reshape([x.shape[dim] for dim in self.parameter_dims]) for each in sums]

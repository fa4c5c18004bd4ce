"""What layer, RMS, group, batch and instance norm share: `(x - mean) * rstd * weight + bias`."""

import math
from collections.abc import Sequence
from itertools import compress, pairwise, takewhile

import torch
from torch import Tensor

from meshfold.engine.op import Gradients, Op, Operand, Runs, Saved, Saves, Tensors
from meshfold.folds import Dims, State, Sum, Welford, compute_dtype, kept_shape, reusing, state_dtype, uses_library
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_name, dim_names, term
from meshfold.ops.reduce.base import centered, local_state, state_bytes, widened
from meshfold.ops.reduce.vector_norms import norm_state


def _scaled(x: Tensor, mean: Tensor | None, factor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`(x - mean) * factor`, as a new tensor."""
    if mean is not None:
        return reusing(centered(x, mean), "mul", factor, dtype=dtype)
    product = (x if factor.ndim else widened(x)) * factor
    return product.to(dtype or product.dtype)


@local_kernel
def normalized(
    x: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if weight is None and bias is None:
        return _scaled(x, mean, rstd, dtype)
    y = _scaled(x, mean, rstd)
    if weight is not None:
        y = reusing(y, "mul", weight, dtype=dtype if bias is None else None)
    return y if bias is None else reusing(y, "add", bias, dtype=dtype)


def _sums_by_batch_norm(x: Tensor, gradient: Tensor, mean: Tensor | None, rstd: Tensor, dims: Dims) -> list[Tensor]:
    """The gradients of its weight and bias are these very sums, and its kernel reads each tensor once."""
    before = math.prod(x.shape[dim] for dim in takewhile(dims.__contains__, range(x.ndim)))
    shape, scale = (before, rstd.numel(), -1), rstd.contiguous().view(-1)
    center = torch.zeros_like(scale) if mean is None else mean.contiguous().view(-1)
    sums = torch.ops.aten.native_batch_norm_backward(
        gradient.reshape(shape), x.reshape(shape), scale, None, None, center, scale, True, 0, [False, True, True]
    )
    return [each.view(rstd.shape).to(state_dtype(x.dtype)) for each in sums[1:]]


@local_kernel
def _gradient_sums(
    x: Tensor, gradient: Tensor, mean: Tensor | None, rstd: Tensor, weight: Tensor | None, dims: Dims
) -> list[Tensor]:
    """The weighted gradient summed over `dims`: times the standardized input, and by itself."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    like_channels = rstd.shape == kept_shape(x.shape, dims) and all(b == a + 1 for a, b in pairwise(kept))
    if like_channels and x.numel() and uses_library(x, gradient, rstd, *filter(torch.is_tensor, [mean, weight])):
        weighted = gradient if weight is None else gradient * weight
        return _sums_by_batch_norm(x, weighted.to(x.dtype), mean, rstd, dims)
    weighted = gradient if weight is None else widened(gradient) * weight
    terms = reusing(_scaled(x, mean, rstd), "mul", weighted), weighted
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
    """`gradient * weight * rstd - standardized * slope - shift`. It starts from `x`, to get its layout."""
    if mean is None or shift is None:
        result = _scaled(x, mean, rstd * -slope)
    else:
        result = torch.addcmul(-shift, centered(x, mean), rstd * -slope)
    factors = (gradient, rstd) if weight is None else (_scaled(gradient, None, rstd), weight)
    return reusing(result, "addcmul", *factors, dtype=x.dtype)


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
            ((squares,),) = context.merge_all([(total := Sum(x.dtype), norm_state(x, total, 2, self.dims))], self.names)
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

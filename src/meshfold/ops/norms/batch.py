"""batch_norm and instance_norm, with their running statistics."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import compiling, dispatch
from meshfold.engine.op import Native, Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.kernel.ir.strides import dense_strides
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_names, term
from meshfold.ops.norms.base import Normalization, normalized
from meshfold.ops.norms.layer import ALONG
from meshfold.ops.reduce.base import widened


def _emptied(outputs: Tensors, keep: int) -> Tensors:
    """Some variants also return scratch space, whose size depends on the device."""
    return [*outputs[:keep], *(x.new_empty(0) for x in outputs[keep:])]


class _WithUsualStrides(dispatch.AutogradFunction):
    """PyTorch's backward on the CPU misreads a channels-last tensor in which a dim of size 1 has an unusual stride.

    A shard may have such a dim where the whole has none, and any view may then give it such a stride.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, may_be_channels_last: bool) -> Tensor:
        ctx.may_be_channels_last = may_be_channels_last
        if x.is_contiguous() or not x.movedim(1, -1).is_contiguous():
            return x.detach()
        strides = dense_strides(x.shape, (0, *range(2, x.ndim), 1))
        return x.detach().as_strided(x.shape, strides) if may_be_channels_last else x.contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _WithUsualStrides.apply(gradient, ctx.may_be_channels_last), None


def _by_pytorch(native: Callable[[Tensors], Tensors], inputs: Tensors, per_instance: bool = False) -> Tensors:
    """`instance_norm` takes views of its own, so only a row-major gradient is safe there."""
    x, is_recorded = inputs[0], torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    if not (is_recorded and x.is_cpu and x.ndim > 3) or compiling.is_active() or 1 not in x.shape:
        return native(inputs)
    y, *others = native([_WithUsualStrides.apply(x, True), *inputs[1:]])
    return [_WithUsualStrides.apply(y, not per_instance), *others]


class ChannelNorm(Normalization):
    """Statistics for each channel, of the whole batch or of each instance."""

    def __init__(
        self,
        per_instance: bool,
        input: Operand,
        weight: Operand | None,
        bias: Operand | None,
        running: tuple[Operand | None, Operand | None],
        momentum: float,
        eps: float,
    ) -> None:
        dims = tuple(dim for dim in range(input.ndim) if dim > 1 or (dim == 0 and not per_instance))
        super().__init__(input, dims, (1,), weight, bias, eps)
        self.per_instance, self.momentum = per_instance, momentum
        self.tracked = [each is not None for each in running]
        self.writes = tuple(range(len(self.operands), len(self.operands) + sum(self.tracked)))
        self.operands += tuple(each for each in running if each)
        self.vectors += sum(self.tracked)

    def statistics_term(self) -> Term:
        return ["d0", "d1"] if self.per_instance else ["d1"]

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = super().rule(dtype)
        rule = replace(rule, outputs=[*rule.outputs, ["none"]], sizes={"none": 0})
        return replace(rule, folded=rule.folded | dim_names([0])) if self.writes else rule

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return _emptied(_by_pytorch(partial(super().native, call), inputs, self.per_instance), keep=3)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        mean, variance = self.moments(context, inputs[0])
        if self.writes and 0 not in self.input.shape:
            news = [mean, variance * self.count / (self.count - 1)]
            if self.per_instance:
                sums = context.group(dim_names([0])).sum(*(each.sum(0) for each in news))
                news = [each / self.input.shape[0] for each in sums]
            wanted = (new for new, tracked in zip(news, self.tracked, strict=True) if tracked)
            for n, new in zip(self.writes, wanted, strict=True):
                inputs[n].copy_(inputs[n] * (1 - self.momentum) + new.flatten() * self.momentum)
        return [*self.apply(context, inputs, mean, variance), inputs[0].new_empty(0)]


class FrozenNorm(Op):
    """Normalizing by the running statistics is pointwise."""

    runs = Runs.ON_EMPTY_SHARD

    def __init__(
        self,
        input: Operand,
        weight: Operand | None,
        bias: Operand | None,
        running: tuple[Operand | None, Operand | None],
        eps: float,
        per_instance: bool,
    ) -> None:
        self.per_instance = per_instance
        self.given, self.eps = [each is not None for each in (*running, weight, bias)], eps
        self.operands = (input, *(each for each in (*running, weight, bias) if each))
        self.saves = Saves(inputs=(0, 3) if weight else (0,))

    def rule(self, dtype: torch.dtype) -> Rule:
        full = term(self.operands[0].ndim)
        return Rule([full, *[["d1"]] * sum(self.given)], [full, *[["none"]] * 3], sizes={"none": 0})

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return _emptied(_by_pytorch(partial(super().native, call), inputs, self.per_instance), keep=1)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, *vectors = inputs
        remaining = (widened(each).view(-1, *[1] * (x.ndim - 2)) for each in vectors)
        mean, variance = next(remaining), next(remaining)
        weight, bias = (next(remaining) if given else None for given in self.given[2:])
        y = normalized(x, mean, (variance + self.eps).rsqrt(), weight, bias, context.dtypes[0])
        return [y, *[x.new_empty(0)] * 3]


@op("batch_norm", also=["native_batch_norm"], sends=ALONG, sample="F.OP(image, scale, running, training=True)")
def _batch_norm(
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    running_mean: Operand | None,
    running_var: Operand | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
    per_instance: bool = False,
) -> Op:
    if training:
        return ChannelNorm(per_instance, input, weight, bias, (running_mean, running_var), momentum, eps)
    return FrozenNorm(input, weight, bias, (running_mean, running_var), eps, per_instance)


@op("instance_norm", sends=ALONG, sample="F.OP(image, scale, running)")
def _instance_norm(*args: Operand | Any, **kwargs: Operand | Any) -> Op:
    named = {"training" if name == "use_input_stats" else name: value for name, value in kwargs.items()}
    return _batch_norm(*args, **named, per_instance=True)  # type: ignore[arg-type, misc]


def _variant(positional: str, **fixed: Any) -> Callable[..., Op]:
    """`batch_norm` with other arguments after the bias."""

    def decide(*args: Operand | Any, **kwargs: Operand | Any) -> Op:
        given: dict[str, Any] = dict(zip(("input", "weight", "bias", *positional.split()), args, strict=False))
        given.update(kwargs, **fixed)
        return _batch_norm(**given)

    return decide


@op("_native_batch_norm_legit")
def _with_or_without_statistics(*args: Operand | Any, **kwargs: Operand | Any) -> Op:
    if len(args) + len(kwargs) == 6:
        return _variant("training momentum eps", running_mean=None, running_var=None)(*args, **kwargs)
    return _variant("running_mean running_var training momentum eps")(*args, **kwargs)


_WITHOUT_MODE = "running_mean running_var momentum eps"
op("_batch_norm_with_update")(_variant(_WITHOUT_MODE, training=True))
op("_batch_norm_no_update", "_native_batch_norm_legit_no_training")(_variant(_WITHOUT_MODE, training=False))

"""batch_norm and instance_norm, with their running statistics."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshfold.engine.op import Native, Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_names, term
from meshfold.ops.norms.base import Normalization, normalized
from meshfold.ops.norms.layer import ALONG
from meshfold.ops.reduce.base import widened


def _emptied(outputs: Tensors, keep: int) -> Tensors:
    """Some variants also return scratch space, whose size depends on the device."""
    return [*outputs[:keep], *(x.new_empty(0) for x in outputs[keep:])]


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
        return _emptied(super().native(call, inputs), keep=3)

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
    ) -> None:
        self.given, self.eps = [each is not None for each in (*running, weight, bias)], eps
        self.operands = (input, *(each for each in (*running, weight, bias) if each))
        self.saves = Saves(inputs=(0, 3) if weight else (0,))

    def rule(self, dtype: torch.dtype) -> Rule:
        full = term(self.operands[0].ndim)
        return Rule([full, *[["d1"]] * sum(self.given)], [full, *[["none"]] * 3], sizes={"none": 0})

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return _emptied(super().native(call, inputs), keep=1)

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
    return FrozenNorm(input, weight, bias, (running_mean, running_var), eps)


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

"""ATen's backward ops of the norms: the backward of a `Normalization`, as an op of its own."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import spellings
from meshfold.dtensor import calls
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Runs, Saved, Tensors
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype, kept_shape, may_defer_sum
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names, term
from meshfold.ops.backwards import backward_op, by_mask
from meshfold.ops.norms.base import Normalization
from meshfold.ops.norms.batch import ChannelNorm
from meshfold.ops.norms.layer import GroupNorm, LayerNorm, RmsNorm, group_sizes

_NAME = "norm backward"


def _stock(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor | None,
    scale: Tensor,
    weight: Tensor | None,
    kind: str,
    option: Any,
    mask: Sequence[bool],
) -> Tensors:
    """PyTorch's op, on tensors of any size. `option` is a number of dims, or for a frozen batch norm `eps`."""
    if kind == "layer":
        results = torch.ops.aten.native_layer_norm_backward(
            gradient, x, x.shape[-option:], mean, scale, weight, _bias(x, weight, option) if mask[2] else None, mask
        )
    elif kind == "rms":
        backward = spellings.method("_fused_rms_norm_backward")
        results = backward(gradient, x, x.shape[-option:], scale, weight, mask[:2])
    elif kind == "group":
        results = torch.ops.aten.native_group_norm_backward(
            gradient.contiguous(), x.contiguous(), mean, scale, weight, *group_sizes(x), scale.shape[1], mask
        )
    else:
        statistics = (mean, scale, None, None) if kind == "frozen" else (None, None, mean, scale)
        results = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, *statistics, kind == "batch", option, mask
        )
    return tuple(compress(results, mask))


def _bias(x: Tensor, weight: Tensor | None, ndim: int) -> Tensor:
    """Only its shape and dtype count."""
    return x.new_empty(x.shape[-ndim:]) if weight is None else weight


def _tried(gradient: Tensor, x: Tensor, mean: Any, scale: Any, weight: Any, kind: str, *options: Any) -> Tensors:
    if kind == "group":  # the groups of a miniature would not divide its channels
        mean, scale = mean[:, :1].contiguous(), scale[:, :1].contiguous()
    return _stock(gradient, x, mean, scale, weight, kind, *options)


@op(_NAME, dry_run=on_miniatures(_tried))
class NormBackward(Op):
    """`scale` is the inverse deviation, or for a frozen batch norm the variance."""

    runs = Runs.ON_EMPTY_SHARD

    def __init__(
        self,
        gradient: Operand,
        x: Operand,
        mean: Operand | None,
        scale: Operand,
        weight: Operand | None,
        kind: str,
        option: Any,
        mask: Sequence[bool],
    ) -> None:
        self.operands = tuple(each for each in (x, gradient, mean or scale, scale, weight) if each)
        self.is_frozen, self.mask = kind == "frozen", mask
        self.norm: Normalization
        if kind == "group":
            self.norm = GroupNorm(x, scale.shape[1], weight)
        elif kind in ("layer", "rms"):
            self.norm = (LayerNorm if mean else RmsNorm)(x, x.shape[-option:], weight)
        else:
            self.norm = ChannelNorm(False, x, weight, None, (None, None), 0, option)

    def rule(self, dtype: torch.dtype) -> Rule:
        norm = self.norm
        full, vector = term(norm.input.ndim), [*map(dim_name, norm.parameter_dims)]
        merged = norm.names if self.mask[0] and not self.is_frozen else frozenset()
        defers = may_defer_sum(norm.input.dtype)
        summed = frozenset(full) - dim_names(norm.parameter_dims) if any(self.mask[1:]) and not defers else frozenset()
        return Rule(
            [full, full, *[norm.statistics_term()] * 2, vector][: len(self.operands)],
            [*compress([full, vector, vector], self.mask)],
            folded=merged | summed,
            indexed=frozenset() if self.is_frozen else norm.names,
            whole=frozenset({"group"} & {*norm.statistics_term()}),
            state_bytes=16,
            defers_sum=defers,
            never_deferred=merged,
        )

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x, gradient, mean, scale, *weight), norm = inputs, self.norm
        shape = kept_shape(x.shape, norm.dims)
        shape = (*scale.shape, *shape[2:]) if isinstance(norm, GroupNorm) else shape
        mean, scale = (each.reshape(shape).to(compute_dtype(x.dtype)) for each in (mean, scale))
        rstd = (scale + norm.eps).rsqrt() if self.is_frozen else scale
        results = []
        if self.mask[0] and self.is_frozen:
            results.append(gradient * (rstd * norm.broadcastable(weight[0]) if weight else rstd))
        elif self.mask[0]:
            saved = Saved(dict(enumerate([x, *weight])), {1: mean, 2: rstd}, [True])
            results += [each for each in norm.backward(context, saved, gradient, None, None) if each is not None]
        if any(self.mask[1:]):
            sums = compress(norm.parameter_gradients(context, x, gradient, mean, rstd), self.mask[1:])
            results += context.group_lacking(len(results)).sum(*sums)
        return results


def _run(*args: Any) -> tuple[Tensor | None, ...]:
    *others, mask = args
    return by_mask(calls.by_name(_NAME, _stock, *others, [*mask, False][:3]) if any(mask) else (), mask)


def _of_layer(gradient: Tensor, x: Tensor, shape: Any, mean: Any, rstd: Any, weight: Any, bias: Any, mask: Any) -> Any:
    return _run(gradient, x, mean, rstd, weight, "layer", len(shape), mask)


def _of_rms(gradient: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Any, mask: Any) -> Any:
    return _run(gradient, x, None, rstd, weight, "rms", len(shape), mask)


def _of_group(gradient: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Any, *sizes_and_mask: Any) -> Any:
    return _run(gradient, x, mean, rstd, weight, "group", None, sizes_and_mask[-1])


def _of_batch(gradient: Tensor, x: Tensor, weight: Tensor | None, *others: Any) -> Any:
    *statistics, training, eps, mask = others
    kind, used = ("batch", statistics[2:]) if training else ("frozen", statistics[:2])
    return _run(gradient, x, *used, weight, kind, eps, mask)


backward_op("native_layer_norm_backward", _of_layer)
backward_op("_fused_rms_norm_backward", _of_rms)
backward_op("native_group_norm_backward", _of_group)
backward_op("native_batch_norm_backward", _of_batch)

"""layer_norm, rms_norm and group_norm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meshfold.engine.dry_run import on_miniatures, shrinking
from meshfold.engine.op import Gradients, Native, Op, Operand, Saved, Tensors
from meshfold.engine.registry import op
from meshfold.folds import State, compute_dtype
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.detour import Work
from meshfold.mesh.plan.rule import Rule, Term, dim_names
from meshfold.ops.norms.base import Normalization

ALONG = "the statistics: one collective forward, one backward"


def _shrink_shape(shape: Sequence[int], sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(size, len(sizes)) for size in shape]


SHRINKING_SHAPE = shrinking(normalized_shape=_shrink_shape)


@op(
    "layer_norm",
    also=["native_layer_norm"],
    sends=ALONG,
    sample="F.OP(x, row.shape, row)",
    dry_run=SHRINKING_SHAPE,
)
class LayerNorm(Normalization):
    def __init__(
        self,
        input: Operand,
        normalized_shape: Sequence[int],
        weight: Operand | None = None,
        bias: Operand | None = None,
        eps: float = 1e-5,
        cudnn_enable: bool = True,
    ) -> None:
        dims = tuple(range(input.ndim - len(normalized_shape), input.ndim))
        super().__init__(input, dims, dims, weight, bias, eps)
        self.work = Work(self.names, launches=20 if self.centered else 10, passes=10)


class RmsNorm(LayerNorm):
    centered = False


class ComplexRmsNorm(RmsNorm):
    """PyTorch squares complex numbers as they are. Autograd follows this, since the shared backward is for reals."""

    has_backward = False

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (squares,) = context.group().total(inputs[0].square().sum(self.dims, keepdim=True))
        return self.apply(context, inputs, squares, squares / self.count)


@op("rms_norm", sends=ALONG, sample="F.OP(x, row.shape, row)", dry_run=SHRINKING_SHAPE)
def _rms_norm(
    input: Operand, normalized_shape: Sequence[int], weight: Operand | None = None, eps: float | None = None
) -> Op:
    eps = torch.finfo(compute_dtype(input.dtype)).eps if eps is None else eps
    return (ComplexRmsNorm if input.dtype.is_complex else RmsNorm)(input, normalized_shape, weight, None, eps)


class RmsNormWithRstd(RmsNorm):
    """The user gets the inverse deviation in the place of the mean."""

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        y, _, rstd = super().forward(context, *inputs)
        return [y, rstd.clone(), rstd]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        of_rstd = [each for each in gradients[1:] if each is not None]
        return super().backward(context, saved, gradients[0], None, sum(of_rstd[1:], of_rstd[0]) if of_rstd else None)


@op("_fused_rms_norm", dry_run=SHRINKING_SHAPE)
def _fused_rms_norm(
    input: Operand, normalized_shape: Sequence[int], weight: Operand | None, eps: float | None
) -> Op | None:
    eps = torch.finfo(compute_dtype(input.dtype)).eps if eps is None else eps
    return None if input.dtype.is_complex else RmsNormWithRstd(input, normalized_shape, weight, None, eps)


@op(
    "group_norm",
    sends=ALONG,
    sample="F.OP(image, 2, scale)",
    dry_run=shrinking(num_groups=lambda groups, _: min(groups, 1)),
)
class GroupNorm(Normalization):
    """A shard may end inside a group, so sums are taken for each channel and then pooled by global group."""

    def __init__(
        self,
        input: Operand,
        num_groups: int,
        weight: Operand | None = None,
        bias: Operand | None = None,
        eps: float = 1e-5,
        cudnn_enabled: bool = True,
    ) -> None:
        if input.shape[1] % num_groups:
            raise RuntimeError(f"group_norm needs num_groups={num_groups} to divide the {input.shape[1]} channels")
        super().__init__(input, tuple(range(2, input.ndim)), (1,), weight, bias, eps)
        self.groups, self.group_size = num_groups, input.shape[1] // num_groups
        self.count *= self.group_size
        self.names = dim_names(range(1, input.ndim))

    def statistics_term(self) -> Term:
        return "d0", "group"

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = super().rule(dtype)
        return replace(rule, sizes={"group": self.groups}, state_bytes=rule.state_bytes * self.groups)

    def _group_of_channel(self, context: RankContext, device: torch.device) -> Tensor:
        return context.held(1).indices(device) // max(self.group_size, 1)

    def pooled_sum(self, context: RankContext, sums: Tensor) -> Tensor:
        pooled = sums.new_zeros((len(sums), self.groups, *sums.shape[2:]))
        return pooled.index_add(1, self._group_of_channel(context, sums.device), sums)

    def spread(self, context: RankContext, statistic: Tensor) -> Tensor:
        return statistic.index_select(1, self._group_of_channel(context, statistic.device))

    def pooled_state(self, context: RankContext, state: State) -> State:
        counts, means, squares = state
        count = self.pooled_sum(context, counts)
        mean = self.pooled_sum(context, counts / self.spread(context, count).clamp(min=1) * means)
        return count, mean, self.pooled_sum(context, squares + counts * (means - self.spread(context, mean)).square())


def group_sizes(x: Tensor | Operand) -> tuple[int, int, int]:
    """The batch, the channels and the rest, which ATen's group norm wants to be told."""
    return x.shape[0], x.shape[1], math.prod(x.shape[2:])


def _in_one_group(input: Tensor, weight: Tensor | None, bias: Tensor | None, *args: object, **named: object) -> Tensors:
    return torch.native_group_norm(input, weight, bias, *group_sizes(input), 1, 1)


@op("native_group_norm", dry_run=on_miniatures(_in_one_group))
class NativeGroupNorm(GroupNorm):
    def __init__(
        self,
        input: Operand,
        weight: Operand | None,
        bias: Operand | None,
        N: int,
        C: int,
        HxW: int,
        group: int,
        eps: float,
    ) -> None:
        if group_sizes(input) != (N, C, HxW):
            raise RuntimeError(f"native_group_norm got N={N}, C={C} and HxW={HxW} for the shape {list(input.shape)}")
        super().__init__(input, group, weight, bias, eps)

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        x, *vectors = inputs
        weight, bias = (vectors.pop(0) if given else None for given in self.given)
        return torch.native_group_norm(x.contiguous(), weight, bias, *group_sizes(x), self.groups, self.eps)

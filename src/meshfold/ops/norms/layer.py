"""layer_norm, rms_norm and group_norm."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import op
from meshfold.folds import State, compute_dtype
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, dim_names
from meshfold.ops.norms.base import Normalization

ALONG = "the statistics: one collective forward, one backward"


def _shrink_shape(shape: Sequence[int], sizes: Mapping[int, int]) -> list[int]:
    return [sizes.get(size, len(sizes)) for size in shape]


@op(
    "layer_norm",
    also=["native_layer_norm"],
    sends=ALONG,
    sample="F.OP(x, row.shape, row)",
    dry_run=shrinking(normalized_shape=_shrink_shape),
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


class RmsNorm(LayerNorm):
    centered = False


class ComplexRmsNorm(RmsNorm):
    """PyTorch squares complex numbers as they are. Autograd follows this, since the shared backward is for reals."""

    has_backward = False

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (squares,) = context.group().total(inputs[0].square().sum(self.dims, keepdim=True))
        return self.apply(context, inputs, squares, squares / self.count)


@op("rms_norm", sends=ALONG, sample="F.OP(x, row.shape, row)", dry_run=shrinking(normalized_shape=_shrink_shape))
def _rms_norm(
    input: Operand, normalized_shape: Sequence[int], weight: Operand | None = None, eps: float | None = None
) -> Op:
    eps = torch.finfo(compute_dtype(input.dtype)).eps if eps is None else eps
    return (ComplexRmsNorm if input.dtype.is_complex else RmsNorm)(input, normalized_shape, weight, None, eps)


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
        mean = self.pooled_sum(context, counts * means) / count.clamp(min=1)
        return count, mean, self.pooled_sum(context, squares + counts * (means - self.spread(context, mean)).square())

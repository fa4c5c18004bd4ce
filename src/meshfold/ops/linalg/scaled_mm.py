"""scaled_mm: a product of 8-bit floats, with a scale for each factor or for each of its rows or columns."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold.engine.dry_run import at_real_size
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import op
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term
from meshfold.ops.reduce.base import widened

_ALIGNMENT = 16  # of the inner dim and of the columns, on CUDA


def _padded(x: Tensor, dim: int) -> Tensor:
    """Row-major, with zeros up to an aligned length along `dim`. Few ops take 8-bit floats, so this works on bytes."""
    padding = (0, 0) * (x.ndim - 1 - dim) + (0, -x.shape[dim] % _ALIGNMENT)
    return (F.pad(x.view(torch.uint8), padding).view(x.dtype) if padding[-1] else x).contiguous()


class ScaledProduct(Op):
    runs = Runs.WHEN_SPLIT

    def __init__(self, operands: list[Operand], terms: list[Term], bias: Operand | None) -> None:
        self.operands, self.terms, self.has_bias = tuple(operands), terms, bool(bias)

    def rule(self, dtype: torch.dtype) -> Rule:
        # A share of the sum cannot be rounded to 8 bits. Columns that the user has not split may not stay aligned.
        inner, column = frozenset({"inner"}), frozenset(() if 1 in self.operands[1].sharded else {"column"})
        folded = inner if dtype.itemsize > 1 else frozenset()
        return Rule(self.terms, [["row", "column"]], folded=folded, whole=column | (inner - folded), state_bytes=4)

    def _multiply(self, context: RankContext, inputs: Tensors) -> Tensors:
        left, right, *others = inputs
        if context.plan.merged:
            left, right = _padded(left, 1), _padded(right.mT, 1).mT
        return self.native(
            context.call, [left.contiguous(), right.mT.contiguous().mT, *(x.contiguous() for x in others)]
        )

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        if self.has_bias:
            inputs = (*inputs[:-1], context.group().once(inputs[-1]))
        (product,) = on_nonempty(context, inputs, partial(self._multiply, context))
        return context.group().sum(widened(product)) if context.plan.merged else [product]


def _product(left: Operand, right: Operand, scales: list[Operand], bias: Operand | None, *others: Operand) -> Op | None:
    """Scales for blocks are laid out in ways that a shard would break."""
    terms: list[Term] = [["row", "inner"], ["inner", "column"]]
    along: tuple[dict[tuple[int, ...], Term], ...]
    along = {(left.shape[0], 1): ["row", "1"]}, {(1, right.shape[1]): ["1", "column"]}
    for scale, forms in zip([*scales, *others], [*along, *[{}] * len(others)], strict=True):
        term: Term | None = ["1"] * scale.ndim if set(scale.shape) <= {1} else forms.get(scale.shape)
        if term is None or scale.dtype != torch.float32:
            return None
        terms.append(term)
    if bias and bias.shape != right.shape[1:]:
        return None
    operands = [left, right, *scales, *others]
    return (
        ScaledProduct([*operands, bias], [*terms, ["column"]], bias) if bias else ScaledProduct(operands, terms, None)
    )


def _rehearse(place: int, /, *args: Any, **kwargs: Any) -> Tensor:
    """The kernels refuse miniatures. `place` is that of `out_dtype` among the arguments."""
    left, right = [*args, *(kwargs[name] for name in ("input", "mat2")[len(args) :])][:2]
    if (left.ndim, right.ndim) != (2, 2) or left.shape[1] != right.shape[0]:
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({list(left.shape)} and {list(right.shape)})")
    return torch.empty(0, dtype=(args[place] if len(args) > place else kwargs.get("out_dtype")) or left.dtype)


@op("_scaled_mm", dry_run=at_real_size(partial(_rehearse, 6)))
def _scaled_mm(
    input: Operand,
    mat2: Operand,
    scale_a: Operand,
    scale_b: Operand,
    bias: Operand | None = None,
    scale_result: Operand | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Op | None:
    return _product(input, mat2, [scale_a, scale_b], bias, *([scale_result] if scale_result else []))


@op("_scaled_mm_v2", dry_run=at_real_size(partial(_rehearse, 9)))
def _scaled_mm_v2(
    input: Operand,
    mat2: Operand,
    scale_a: list[Operand],
    recipe_a: Any,
    swizzle_a: Any,
    scale_b: list[Operand],
    recipe_b: Any,
    swizzle_b: Any,
    bias: Operand | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Any = (),
    use_fast_accum: bool = False,
) -> Op | None:
    is_usual = len(scale_a) == len(scale_b) == 1 and not contraction_dim
    return _product(input, mat2, [*scale_a, *scale_b], bias) if is_usual else None

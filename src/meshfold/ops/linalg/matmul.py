"""`linear` and `matmul` of a batch that is unevenly sharded. DTensor's own flatten it, and then raise."""

import torch
from torch import Tensor

from meshfold._torch import dtensor
from meshfold.engine.op import Op, Operand, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype, is_low_precision
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse


class Product(Op):
    """The operands are two factors with a dim named `inner`, and perhaps a bias."""

    saves = Saves(inputs=(0, 1))

    def __init__(self, pattern: str, *operands: Operand) -> None:
        self.pattern, self.operands = pattern, operands

    def rule(self, dtype: torch.dtype) -> Rule:
        first, second, *bias = self.operands
        return Rule(
            *parse(self.pattern),
            folded=frozenset({"inner"}),
            linear=frozenset({0, 1} if not bias and dtype == first.dtype == second.dtype else ()),
            defers_sum=dtype in (torch.float32, torch.float64),
            state_bytes=4,
        )

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        dtype, inputs = context.dtypes[0], (*inputs[:2], *map(context.group_splitting("inner").once, inputs[2:]))
        if not is_low_precision(dtype):
            return context.group().sum(*self.native(context.call, inputs))
        with torch.autocast(inputs[0].device.type, enabled=False):
            return context.group().sum(
                *self.native(context.call, [x.to(dtype).to(compute_dtype(dtype)) for x in inputs])
            )


def _has_uneven_batch(*args: object, **kwargs: object) -> bool:
    return any(map(dtensor.has_uneven_batch, (*args, *kwargs.values())))


@op("linear", when=_has_uneven_batch)
def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Op | None:
    if weight.ndim != 2 or (bias and bias.ndim != 1):
        return None
    terms = "... inner, out inner" + ", out" * bool(bias)
    return Product(f"{terms} -> ... out", input, weight, *([bias] if bias else []))


@op("matmul", "linalg_matmul", when=_has_uneven_batch)
def _matmul(input: Operand, other: Operand) -> Op:
    row, column = "row" * (input.ndim > 1), "column" * (other.ndim > 1)
    return Product(f"... {row} inner, ... inner {column} -> ... {row} {column}", input, other)

"""`linear` and `matmul` of a batch that is unevenly sharded. DTensor's own flatten it, and then raise."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from meshfold._torch import dtensor, hook, spellings
from meshfold.dtensor import calls
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.op import REGISTRY, Declaration, Native, Op, Operand, Tensors, owns
from meshfold.folds import compute_dtype, is_low_precision
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule


class Product(Op):
    """The operands are two factors with a dim named `inner`, and perhaps a bias."""

    reads_inputs = (0, 1)

    def __init__(self, pattern: str, *operands: Operand) -> None:
        self.pattern, self.operands = pattern, operands

    def rule(self, dtype: torch.dtype) -> Rule:
        first, second, *bias = self.operands
        return Rule(
            self.pattern,
            folded=frozenset({"inner"}),
            linear=frozenset({0, 1} if not bias and dtype == first.dtype == second.dtype else ()),
            defers_sum=dtype in (torch.float32, torch.float64),
            state_bytes=4,
        )

    def around(self, context: RankContext, call: Native, inputs: Tensors) -> Tensors:
        dtype, inputs = context.dtypes[0], [*inputs[:2], *map(context.group_splitting("inner").once, inputs[2:])]
        if not is_low_precision(dtype):
            return context.group().sum(*self.native(call, inputs))
        with torch.autocast(inputs[0].device.type, enabled=False):
            return context.group().sum(*self.native(call, [x.to(dtype).to(compute_dtype(dtype)) for x in inputs]))


@owns("linear", along=None)
def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Op | None:
    if weight.ndim != 2 or (bias and bias.ndim != 1):
        return None
    terms = "... inner, out inner" + ", out" * bool(bias)
    return Product(f"{terms} -> ... out", input, weight, *([bias] if bias else []))


@owns("matmul", along=None, also=["linalg_matmul"])
def _matmul(input: Operand, other: Operand) -> Op:
    row, column = "row" * (input.ndim > 1), "column" * (other.ndim > 1)
    return Product(f"... {row} inner, ... inner {column} -> ... {row} {column}", input, other)


def _if_uneven(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    for x in (*args, *kwargs.values()):
        if dtensor.has_uneven_batch(x):
            return calls.call(declaration, function, args, kwargs)
    return NotImplemented


def handlers() -> Iterator[tuple[hook.Function, hook.Handler]]:
    for name in ("linear", "matmul", "linalg_matmul"):
        yield from ((function, partial(_if_uneven, REGISTRY[name])) for function in spellings.spellings(name))

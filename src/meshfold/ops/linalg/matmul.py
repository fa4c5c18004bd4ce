"""Products that PyTorch's own op computes on each shard. DTensor keeps the ordinary `linear` and `matmul`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dtensor
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import compute_dtype, is_low_precision, may_defer_sum
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, Term, parse

PRODUCT = "batch and free dims cost nothing; a contracted dim gives a Partial result, unless small or 16-bit on a CPU"


class Contraction(Op):
    """Factors, and perhaps a bias. The dims that the output lacks are summed over."""

    runs = Runs.ON_EMPTY_SHARD

    def __init__(self, terms: tuple[list[Term], list[Term]], *factors: Operand, bias: Operand | None = None) -> None:
        self.terms, self.factors, self.bias = terms, factors, bias
        self.operands = (*factors, bias) if bias else factors
        self.saves = Saves(inputs=range(len(factors)) if len(factors) > 1 else ())
        self.summed = frozenset(name for term in terms[0] for name in term) - set(terms[1][0])

    def rule(self, dtype: torch.dtype) -> Rule:
        is_linear = not self.bias and all(x.dtype == dtype for x in self.factors)
        return Rule(
            *self.terms,
            folded=self.summed,
            linear=frozenset(range(len(self.factors)) if is_linear else ()),
            defers_sum=may_defer_sum(dtype, self.factors[0].on_accelerator),
            state_bytes=compute_dtype(dtype).itemsize,
        )

    def multiply(self, context: RankContext, inputs: Tensors) -> Tensors:
        return on_nonempty(context, inputs, partial(self.native, context.call))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        dtype, summed = context.dtypes[0], self.summed.intersection(context.plan.splits.values())
        for name in summed if self.bias else ():
            inputs = (*inputs[:-1], context.group_splitting(name).once(inputs[-1]))
        if not (context.plan.merged and is_low_precision(dtype)):
            return context.group().sum(*self.multiply(context, inputs))
        with torch.autocast(inputs[0].device.type, enabled=False):
            wide = [x.to(dtype).to(compute_dtype(dtype)) if x.is_floating_point() else x for x in inputs]
            return context.group().sum(*self.multiply(context, wide))


def _is_awkward(*args: object, **kwargs: object) -> bool:
    """DTensor flattens a batch, which fails if that is uneven, and it squeezes the row of a vector in place."""
    for x in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(x, DTensor) and (ndim := dtensor.ndim(x)) != 2 and (ndim == 1 or dtensor.has_uneven_batch(x)):
            return True
    return False


def _is_awkward_linear(input: Any = None, weight: Any = None, bias: Any = None, **others: Any) -> bool:
    """A batch gets its bias added in place, so the product must be sharded like the bias already."""
    if _is_awkward(input, weight):
        return True
    is_by_rows = compiling.is_active() and dtensor.is_whole_along(input, -1)
    if is_by_rows and isinstance(weight, DTensor) and dtensor.is_replicated(weight):
        return True  # A graph is then the same for even lengths as for uneven ones.
    if not (isinstance(bias, DTensor) and isinstance(input, DTensor) and isinstance(weight, DTensor)):
        return False
    for of_input, of_weight, of_bias in zip(input.placements, weight.placements, bias.placements, strict=False):
        if not (of_bias.is_replicate() or (of_bias == of_weight and of_input.is_replicate())):
            return dtensor.ndim(input) > 2
    return False


@op("linear", when=_is_awkward_linear)
def _linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Op:
    out = "out" * (weight.ndim > 1)
    added = f", ... {out * bool(bias.ndim)}" if bias else ""
    return Contraction(parse(f"... inner, {out} inner{added} -> ... {out}"), input, weight, bias=bias)


@op("matmul", "linalg_matmul", when=_is_awkward)
def _matmul(input: Operand, other: Operand) -> Op:
    row, column = "row" * (input.ndim > 1), "column" * (other.ndim > 1)
    return Contraction(parse(f"... {row} inner, ... inner {column} -> ... {row} {column}"), input, other)


op("__rmatmul__")(
    Recipe(lambda input, other: torch.matmul(other, input) if isinstance(other, Tensor) else NotImplemented)
)


@op("mv", sends=PRODUCT, sample="torch.OP(x, row)")
def _mv(input: Operand, vec: Operand) -> Op:
    return _matmul(input, vec)


@op("dot", "vdot", sends=PRODUCT, sample="torch.OP(row, row)")
def _dot(input: Operand, tensor: Operand | None = None, other: Operand | None = None) -> Op:
    return Contraction(parse("inner, inner ->"), input, tensor or other or input)


@op("outer", also=["ger"], sends=PRODUCT, sample="torch.OP(row, diagonal)")
def _outer(input: Operand, vec2: Operand) -> Op:
    return Contraction(parse("row, column -> row column"), input, vec2)


@op("bilinear", sends=PRODUCT, sample="F.OP(x, pairs, experts)")
def _bilinear(input1: Operand, input2: Operand, weight: Operand, bias: Operand | None = None) -> Op:
    terms = parse(f"... left, ... right, out left right{', out' * bool(bias)} -> ... out")
    return Contraction(terms, input1, input2, weight, bias=bias)

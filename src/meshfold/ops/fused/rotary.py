"""rotary_mul."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.library import FusedOp, Result
from meshfold.engine.op import Gradients, Operand, Saved, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import Sum
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.fused import local_kernel
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.fused.checks import require, require_floats, require_tensors
from meshfold.ops.reduce.base import widened


def _summed_to(terms: Tensor, shape: Sequence[int]) -> Tensor:
    """The gradient of a broadcast."""
    new = terms.ndim - len(shape)
    dims = tuple(dim for dim in range(terms.ndim) if terms.shape[dim] != 1 and (dim < new or shape[dim - new] == 1))
    return (fold_state(Sum(terms.dtype), dims, terms)[0] if dims else terms).reshape(shape)


@local_kernel
def _product_summed_to(a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    return _summed_to(widened(a) * b, shape)


@local_kernel
def _two_products(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Tensor:
    return (widened(a) * b + widened(c) * d).to(a.dtype)


class _Rotary(FusedOp):
    """Off a mesh. Each element has a partner in the last dim: `rotate` swaps them, and negates the second."""

    def __init__(self, x: Operand, cos: Operand, sin: Operand, mode: str = "half") -> None:
        name = "rotary_mul"
        require(mode in ("half", "interleave"), name, "mode to be 'half' or 'interleave'", repr(mode))
        require(x.ndim > 0 and x.shape[-1] % 2 == 0, name, "x to have a last dim of even size", list(x.shape))
        for argument, shape in (("cos", cos.shape), ("sin", sin.shape)):
            pairs = zip(shape[::-1], x.shape[::-1], strict=False)
            fits = len(shape) <= x.ndim and all(size == full or size == 1 for size, full in pairs)
            require(fits, name, f"{argument} to broadcast to the shape of x, {list(x.shape)}", list(shape))
        require_floats(name, x=x, cos=cos, sin=sin)
        self.operands, self.input, self.interleaved = (x, cos, sin), x, mode == "interleave"
        self.half, self.saves = x.shape[-1] // 2, Saves(inputs=(0, 1, 2))

    def results(self) -> Sequence[Result]:
        return [(self.input.shape, self.input.dtype)]

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(*parse("..., ..., ... -> ..."), indexed=frozenset({"...1"}))

    def _partners(self, x: Tensor) -> list[Tensor]:
        x = x.expand(*x.shape[:-1], 2 * self.half)
        return [x[..., 0::2], x[..., 1::2]] if self.interleaved else [x[..., : self.half], x[..., self.half :]]

    def _joined(self, *halves: Tensor) -> Tensor:
        return torch.stack(halves, -1).flatten(-2) if self.interleaved else torch.cat(halves, -1)

    def _turned(self, x: Tensor, cos: Sequence[Tensor], sin: Sequence[Tensor]) -> Tensor:
        a, b = self._partners(x)
        return self._joined(_two_products(a, cos[0], b, -sin[0]), _two_products(b, cos[1], a, sin[1]))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return [self._turned(inputs[0], self._partners(inputs[1]), self._partners(inputs[2]))]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        (x, cos, sin), (gradient,), wanted = saved.inputs.values(), gradients, saved.needs_gradient
        results: list[Tensor | None] = [None] * 3
        if wanted[0]:
            results[0] = self._turned(gradient, self._partners(cos), [-each for each in self._partners(sin)[::-1]])
        if wanted[1]:
            results[1] = _product_summed_to(gradient, x, cos.shape)
        if wanted[2]:
            (a, b), (of_a, of_b), shape = self._partners(x), self._partners(gradient), (*sin.shape[:-1], self.half)
            halves = (-_product_summed_to(of_a, b, shape), _product_summed_to(of_b, a, shape))
            results[2] = _summed_to(self._joined(*(each.to(sin.dtype) for each in halves)), sin.shape)
        return results


class _SplitRotary(_Rotary):
    """With the last dim split, `rotate` fetches the partners that other ranks hold."""

    def _partners_of(self, context: RankContext, coordinate: Coordinate) -> IndexSet:
        own = context.plan.inputs[0].held(self.input.ndim - 1, coordinate)
        if self.interleaved:
            return IndexSet.union(IndexSet.of([range(run.start & ~1, run.stop + 1 & ~1)]) for run in own.runs)
        return IndexSet.union([own.shifted(-self.half), own.shifted(self.half)]) & IndexSet.of([range(2 * self.half)])

    def prepare(self, context: RankContext) -> None:
        last, layout = self.input.ndim - 1, context.plan.inputs[0]
        self.exchange = Exchange(
            context.group_splitting("...1"),
            last,
            lambda c: [layout.held(last, c)],
            lambda c: [self._partners_of(context, c)],
        )

    def _rotated(self, context: RankContext, x: Tensor) -> Tensor:
        own = context.held(x.ndim - 1).indices(x.device)
        partner = own ^ 1 if self.interleaved else (own + self.half) % max(2 * self.half, 1)
        fetched = self.exchange(context.group(), x)[0].index_select(-1, self.exchange.wanted[0].to_local(partner)[0])
        return fetched * torch.where(own < partner, -1, 1).to(x.dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, cos, sin = inputs
        return [_two_products(x, cos, self._rotated(context, x), sin)]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        (x, cos, sin), (gradient,), wanted = saved.inputs.values(), gradients, saved.needs_gradient
        results: list[Tensor | None] = [None] * 3
        if wanted[0]:
            turned = self._rotated(context, _product_summed_to(gradient, sin, gradient.shape))
            results[0] = _two_products(gradient, cos, turned, turned.new_full((), -1))
        if wanted[1]:
            results[1] = _product_summed_to(gradient, x, cos.shape)
        if wanted[2]:
            results[2] = _product_summed_to(gradient, self._rotated(context, x), sin.shape)
        return results


@op(
    "meshfold::rotary_mul",
    schema='(Tensor x, Tensor cos, Tensor sin, str mode="half") -> Tensor',
    sends="the partners that other ranks hold",
    sample="meshfold.OP(pairs, scale, running)",
)
def _rotary_mul(x: Operand, cos: Operand, sin: Operand, mode: str = "half") -> FusedOp:
    return (_SplitRotary if x.sharded | cos.sharded | sin.sharded else _Rotary)(x, cos, sin, mode)


def rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str = "half") -> Tensor:
    """`x * cos + rotate(x) * sin`, in the dtype of `x`. `cos` and `sin` broadcast to `x`, and get gradients.

    `rotate` turns each pair `(a, b)` of the last dim into `(-b, a)`. With "half", a pair has one element from each
    half of that dim; with "interleave", pairs are neighbours.
    """
    require_tensors("rotary_mul", x=x, cos=cos, sin=sin)
    result: Tensor = calls.anywhere(torch.ops.meshfold.rotary_mul.default, x, cos, sin, mode)
    return result

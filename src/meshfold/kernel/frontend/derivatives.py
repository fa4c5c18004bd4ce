"""The derivative of each pointwise op and each fold of the IR, written in the ops that the tracer follows."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import compat
from meshfold.folds import Best, Dims, Extreme, LogSumExp, PartialWelford, Product, Sum, TypedFold, Welford
from meshfold.kernel.frontend.folding import fold_state
from meshfold.kernel.frontend.traced import Traced, pointwise, traced
from meshfold.kernel.ir.kinds import ROUNDINGS, Kind, Primitive
from meshfold.kernel.ir.nodes import walk

Slope = Tensor | float | None


def chain(gradient: Tensor, slope: Tensor | float) -> Tensor:
    """A product in which zero beats infinity. Composite ops such as sigmoid overflow in parts that do not count."""
    if not isinstance(slope, Tensor):
        return gradient if slope == 1 else gradient * slope
    a, b = gradient, slope.to(gradient.dtype)
    assert isinstance(a, Traced) and isinstance(b, Traced)
    return traced(pointwise(Primitive.CHAIN, a.node.dtype, a.node, b.node))


def _extreme(y: Tensor, a: Tensor, b: Tensor, tie: float = 0.5) -> tuple[Tensor, Tensor]:
    share = torch.where(a == b, tie, (a == y).to(y.dtype))
    return share, 1 - share


def _clamped(y: Tensor, x: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
    assert isinstance(bound, Traced)
    is_number = all(each.args or each.op in (Kind.SCALAR, Kind.CONST) for each in walk([bound.node]))
    return _extreme(y, x, bound, compat.slope_at_clamp_bound(is_number))


# From the result and the arguments to the slope for each argument.
SLOPES: dict[Primitive, Callable[..., Sequence[Slope]]] = {
    **dict.fromkeys(ROUNDINGS, lambda y, x: [torch.zeros_like(x)]),
    **dict.fromkeys((Primitive.CAST, Primitive.ROUND), lambda y, x: [1]),
    **dict.fromkeys((Primitive.MUL, Primitive.CHAIN), lambda y, a, b: (b, a)),
    **dict.fromkeys((Primitive.MAX, Primitive.MIN), _extreme),
    **dict.fromkeys((Primitive.AT_LEAST, Primitive.AT_MOST), _clamped),
    Primitive.DETACH: lambda y, x: [None],
    Primitive.ADD: lambda y, a, b: (1, 1),
    Primitive.SUB: lambda y, a, b: (1, -1),
    Primitive.NEG: lambda y, x: [-1],
    Primitive.DIV: lambda y, a, b: (1 / b, -y / b),
    Primitive.FMOD: lambda y, a, b: (1, -(a / b).trunc()),
    Primitive.SELECT: lambda y, condition, a, b: (None, condition, ~condition),
    Primitive.ABS: lambda y, x: [x.sign()],
    Primitive.COPYSIGN: lambda y, a, b: ((a * y).sign(), None),
    Primitive.SQRT: lambda y, x: [0.5 / y],
    Primitive.POW: lambda y, a, b: (chain(b, a ** (b - 1)), chain(y, torch.where(a == 0, 0, a.log()))),
    Primitive.HYPOT: lambda y, a, b: (a / y, b / y),
    Primitive.EXP: lambda y, x: [y],
    Primitive.EXP2: lambda y, x: [y * math.log(2)],
    Primitive.EXPM1: lambda y, x: [y + 1],
    Primitive.LOG: lambda y, x: [1 / x],
    Primitive.LOG2: lambda y, x: [1 / (x * math.log(2))],
    Primitive.LOG10: lambda y, x: [1 / (x * math.log(10))],
    Primitive.LOG1P: lambda y, x: [1 / (1 + x)],
    Primitive.SIN: lambda y, x: [x.cos()],
    Primitive.COS: lambda y, x: [-x.sin()],
    Primitive.TAN: lambda y, x: [1 + y * y],
    Primitive.SINH: lambda y, x: [x.cosh()],
    Primitive.COSH: lambda y, x: [x.sinh()],
    Primitive.TANH: lambda y, x: [1 - y * y],
    Primitive.ASIN: lambda y, x: [(1 - x * x).rsqrt()],
    Primitive.ACOS: lambda y, x: [-(1 - x * x).rsqrt()],
    Primitive.ATAN: lambda y, x: [1 / (1 + x * x)],
    Primitive.ATAN2: lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    Primitive.ASINH: lambda y, x: [(x * x + 1).rsqrt()],
    Primitive.ACOSH: lambda y, x: [(x * x - 1).rsqrt()],
    Primitive.ATANH: lambda y, x: [1 / (1 - x * x)],
    Primitive.ERF: lambda y, x: [(-x * x).exp() * (2 / math.sqrt(math.pi))],
    Primitive.ERFC: lambda y, x: [(-x * x).exp() * (-2 / math.sqrt(math.pi))],
}


def total(x: Tensor, dims: Dims) -> Tensor:
    return fold_state(Sum(x.dtype), dims, x)[0].to(x.dtype)


def _of_product(dims: Dims, state: Sequence[Tensor], x: Tensor) -> Any:
    """The product of the others, with zeros set apart so that this can be differentiated once more."""
    is_zero = x == 0
    zeros, nothing = total(is_zero.to(x.dtype), dims), total(torch.where(is_zero, x, 0), dims)
    factors = torch.where(is_zero, 1, x)
    other_zeros = zeros - is_zero.to(x.dtype)
    of_zeros = torch.where(other_zeros == 0, 1, torch.where(other_zeros == 1, nothing - torch.where(is_zero, x, 0), 0))
    return [{0: fold_state(Product(x.dtype), dims, factors)[0] / factors * of_zeros}]


def _of_extreme(dims: Dims, state: Sequence[Tensor], x: Tensor) -> Any:
    ties = (x == state[0]).to(x.dtype)
    return [{0: ties / total(ties, dims)}]


def _of_partial_welford(dims: Dims, state: Sequence[Tensor], mean: Tensor, squares: Tensor, count: Tensor) -> Any:
    return [{1: count / state[0], 2: chain(2 * count.to(mean.dtype), mean - state[1])}, {2: count > 0}, {}]


# From the dims, the state and the arguments to, for each argument, the slope of each part of the state.
# The peak of a log-sum-exp gets none: no result depends on which peak was taken.
FOLD_SLOPES: dict[type[TypedFold], Callable[..., Sequence[Mapping[int, Tensor | float]]]] = {
    Sum: lambda dims, state, x: [{0: 1}],
    Product: _of_product,
    Extreme: _of_extreme,
    Best: lambda dims, state, x, position: [{0: position == state[1].to(position.dtype)}, {}],
    Welford: lambda dims, state, x: [{1: 1 / state[0], 2: 2 * (x - state[1])}],
    PartialWelford: _of_partial_welford,
    LogSumExp: lambda dims, state, x: [{1: (x - torch.where(state[0].isinf(), 0, state[0])).exp()}],
}

"""PyTorch ops that become IR nodes directly. Each builder gets the dtype that PyTorch would return."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from meshfold.kernel.frontend.traced import Traced, expanded, pointwise, rounded, stand_in, widened, window
from meshfold.kernel.ir.nodes import Node, UnsupportedOpError, node, register_dtype

Operand = Traced | float


class Recorder(Protocol):
    def number(self, value: float, dtype: torch.dtype) -> Node:
        """A node for a Python number."""

    def refuse(self, condition: Node, message: str) -> None:
        """Raise RuntimeError after the kernel has run, if `condition` holds anywhere."""


def _value(recorder: Recorder, x: Operand, dtype: torch.dtype) -> Node:
    return widened(x.node, dtype) if isinstance(x, Traced) else recorder.number(x, register_dtype(dtype))


def _constant(value: float, dtype: torch.dtype) -> Node:
    return node("const", dtype, attr=value)


_ON_BOOLS = {"add": "or", "max": "or", "at_least": "or", "mul": "and", "min": "and", "at_most": "and", "invert": "not"}


def _arithmetic(op: str, recorder: Recorder, dtype: torch.dtype, *operands: Operand) -> Node:
    values = [_value(recorder, x, dtype) for x in operands]
    return pointwise(_ON_BOOLS.get(op, op) if dtype == torch.bool else op, values[0].dtype, *values)


def _add_or_sub(op: str, recorder: Recorder, dtype: torch.dtype, x: Operand, y: Operand, alpha: float = 1) -> Node:
    if alpha == 1:
        return _arithmetic(op, recorder, dtype, x, y)
    scaled = _arithmetic("mul", recorder, dtype, y, alpha)
    return pointwise("or" if dtype == torch.bool else op, scaled.dtype, _value(recorder, x, dtype), scaled)


def _whole(op: str, recorder: Recorder, dtype: torch.dtype, x: Traced, decimals: int = 0) -> Node:
    if decimals:
        raise UnsupportedOpError("fuse cannot trace torch.round with decimals")
    return _arithmetic(op, recorder, dtype, x) if dtype.is_floating_point else x.node


def _by_divisor(op: str, recorder: Recorder, dtype: torch.dtype, x: Operand, y: Operand) -> Node:
    """`quotient` (toward zero) or `fmod`. The processor traps on an integer zero, so the kernel must not see it."""
    dividend, divisor = _value(recorder, x, dtype), _value(recorder, y, dtype)
    kind = divisor.dtype
    if dtype.is_floating_point:
        if op == "fmod":
            return pointwise("fmod", kind, dividend, divisor)
        return pointwise("trunc", kind, pointwise("div", kind, dividend, divisor))
    is_zero = pointwise("eq", torch.bool, divisor, _constant(0, kind))
    recorder.refuse(is_zero, "ZeroDivisionError")
    quotient = pointwise("quotient", kind, dividend, divisor)
    return pointwise("sub", kind, dividend, pointwise("mul", kind, quotient, divisor)) if op == "fmod" else quotient


def _div(recorder: Recorder, dtype: torch.dtype, x: Traced, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        return _by_divisor("quotient", recorder, dtype, x, y)
    return _arithmetic("div", recorder, dtype, x, y)


def _pow(recorder: Recorder, dtype: torch.dtype, x: Operand, exponent: Operand) -> Node:
    base = _value(recorder, x, dtype)
    if isinstance(exponent, Tensor) or abs(exponent) not in (0.5, 1, 2, 3):
        return _arithmetic("pow" if dtype.is_floating_point else "integer_pow", recorder, dtype, x, exponent)
    power = pointwise("sqrt", base.dtype, base) if abs(exponent) == 0.5 else base
    for _ in range(int(abs(exponent)) - 1):
        power = pointwise("mul", base.dtype, power, base)
    return power if exponent > 0 else pointwise("div", base.dtype, _constant(1, base.dtype), power)


def _compare(op: str, swap: bool, recorder: Recorder, _: torch.dtype, x: Operand, y: Operand) -> Node:
    real: list[Any] = [stand_in(each) if isinstance(each, Tensor) else each for each in (x, y)]
    common = torch.result_type(*real)
    common = torch.int32 if common == torch.bool else common
    values = [rounded(_value(recorder, each, common), common) for each in ((y, x) if swap else (x, y))]
    return pointwise(op, torch.bool, *values)


def _where(recorder: Recorder, dtype: torch.dtype, condition: Traced, x: Operand, y: Operand) -> Node:
    values = _value(recorder, x, dtype), _value(recorder, y, dtype)
    return pointwise("select", values[0].dtype, widened(condition.node, torch.bool), *values)


def _convert(recorder: Recorder, dtype: torch.dtype, x: Traced, /, **_: Any) -> Node:
    return x.node if dtype == x.dtype else rounded(x.node, dtype)


def _filled(recorder: Recorder, dtype: torch.dtype, /, shape: Any, value: Operand, **_: Any) -> Node:
    shape = shape.shape if isinstance(shape, Tensor) else shape
    return expanded(rounded(_value(recorder, value, dtype), dtype), tuple(shape))


def _cat(recorder: Recorder, dtype: torch.dtype, parts: list[Traced], dim: int = 0) -> Node:
    dim %= parts[0].ndim
    if len({x.shape[:dim] + x.shape[dim + 1 :] for x in parts}) > 1:
        raise RuntimeError(f"cat needs sizes to match except in dim {dim}, got {[list(x.shape) for x in parts]}")
    shape = (*parts[0].shape[:dim], sum(x.shape[dim] for x in parts), *parts[0].shape[dim + 1 :])
    return node("cat", register_dtype(dtype), *(widened(x.node, dtype) for x in parts), attr=dim, shape=shape)


def _arange(recorder: Recorder, dtype: torch.dtype, /, *bounds: float, **_: Any) -> Node:
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = torch.arange(start, stop, step, device="meta").numel()
    if (start, step) == (0, 1) and dtype in (torch.int32, torch.int64):
        return window(node("arange", dtype), (count,), (1,))
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    index = widened(window(node("arange", torch.int64), (count,), (1,)), exact)
    scaled = pointwise("mul", exact, index, recorder.number(step, exact))
    return rounded(pointwise("add", exact, scaled, recorder.number(start, exact)), dtype)


MATH_LIBRARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh", "erf", "erfc"),
    *("exp2", "hypot", "lgamma", "log10", "log1p", "log2", "sin", "sinh", "tan"),
)
_SAME_NAME = ("mul", "neg", "abs", "sqrt", "exp", "expm1", "log", "tanh", *MATH_LIBRARY)
_RENAMED = {
    "maximum": "max",
    "clamp_min": "at_least",
    "minimum": "min",
    "clamp_max": "at_most",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
}

PRIMITIVES: dict[str, Callable[..., Node]] = {
    **{name: partial(_arithmetic, name) for name in _SAME_NAME},
    **{name: partial(_arithmetic, op) for name, op in _RENAMED.items()},
    **{name: partial(_add_or_sub, name) for name in ("add", "sub")},
    **{name: partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    **{name: partial(_compare, name, False) for name in ("eq", "ne", "lt", "le")},
    "gt": partial(_compare, "lt", True),
    "ge": partial(_compare, "le", True),
    "round": partial(_whole, "nearbyint"),
    "fmod": partial(_by_divisor, "fmod"),
    "div": _div,
    "pow": _pow,
    "where": _where,
    "_to_copy": _convert,
    "clone": _convert,
    "copy": lambda recorder, dtype, x, source, non_blocking=False: _filled(recorder, dtype, x, source),
    "fill": _filled,
    "zero": partial(_filled, value=0),
    "full": _filled,
    "full_like": _filled,
    "zeros": partial(_filled, value=0),
    "empty_like": partial(_filled, value=0),
    "zeros_like": partial(_filled, value=0),
    "ones": partial(_filled, value=1),
    "ones_like": partial(_filled, value=1),
    "new_full": lambda recorder, dtype, x, shape, value, /, **_: _filled(recorder, dtype, shape, value),
    "new_zeros": lambda recorder, dtype, x, shape, /, **_: _filled(recorder, dtype, shape, 0),
    "new_ones": lambda recorder, dtype, x, shape, /, **_: _filled(recorder, dtype, shape, 1),
    "scalar_tensor": lambda recorder, dtype, value, /, **_: _filled(recorder, dtype, (), value),
    "arange": _arange,
    "cat": _cat,
}

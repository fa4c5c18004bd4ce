"""PyTorch ops that become IR nodes directly. Each builder gets the dtype that PyTorch would return."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from meshfold.kernel.frontend.traced import Traced, expanded, pointwise, rearranged, rounded, stand_in, widened, window
from meshfold.kernel.ir.kinds import MATH_FUNCTIONS, Kind, Primitive
from meshfold.kernel.ir.nodes import Node, UnsupportedOpError, node, register_dtype

Operand = Traced | float


class Recorder(Protocol):
    largest: int  # the most elements that a result has had

    def number(self, value: float, dtype: torch.dtype) -> Node:
        """A node for a Python number."""

    def refuse(self, condition: Node, message: str, error: type[Exception] = RuntimeError) -> None:
        """Raise after the kernel has run, if `condition` holds anywhere."""


def _value(recorder: Recorder, x: Operand, dtype: torch.dtype) -> Node:
    return widened(x.node, dtype) if isinstance(x, Traced) else recorder.number(x, register_dtype(dtype))


def _constant(value: float, dtype: torch.dtype) -> Node:
    return node(Kind.CONST, dtype, attr=value)


_ON_BOOLS = {
    **dict.fromkeys((Primitive.ADD, Primitive.MAX, Primitive.AT_LEAST), Primitive.OR),
    **dict.fromkeys((Primitive.MUL, Primitive.MIN, Primitive.AT_MOST), Primitive.AND),
    Primitive.INVERT: Primitive.NOT,
}


def _arithmetic(op: Primitive, recorder: Recorder, dtype: torch.dtype, *operands: Operand) -> Node:
    values = [_value(recorder, x, dtype) for x in operands]
    return pointwise(_ON_BOOLS.get(op, op) if dtype == torch.bool else op, values[0].dtype, *values)


def _add_or_sub(
    op: Primitive, recorder: Recorder, dtype: torch.dtype, x: Operand, y: Operand, alpha: float = 1
) -> Node:
    if alpha == 1:
        return _arithmetic(op, recorder, dtype, x, y)
    scaled = _arithmetic(Primitive.MUL, recorder, dtype, y, alpha)
    return pointwise(Primitive.OR if dtype == torch.bool else op, scaled.dtype, _value(recorder, x, dtype), scaled)


def _whole(op: Primitive, recorder: Recorder, dtype: torch.dtype, x: Traced, decimals: int = 0) -> Node:
    if decimals:
        raise UnsupportedOpError("fuse cannot trace torch.round with decimals")
    return _arithmetic(op, recorder, dtype, x) if dtype.is_floating_point else x.node


def _by_divisor(op: Primitive, recorder: Recorder, dtype: torch.dtype, x: Operand, y: Operand) -> Node:
    """`quotient` (toward zero) or `fmod`. The processor traps on an integer zero, so the kernel must not see it."""
    dividend, divisor = _value(recorder, x, dtype), _value(recorder, y, dtype)
    kind = divisor.dtype
    if dtype.is_floating_point:
        if op is Primitive.FMOD:
            return pointwise(Primitive.FMOD, kind, dividend, divisor)
        return pointwise(Primitive.TRUNC, kind, pointwise(Primitive.DIV, kind, dividend, divisor))
    is_zero = pointwise(Primitive.EQ, torch.bool, divisor, _constant(0, kind))
    recorder.refuse(is_zero, "ZeroDivisionError")
    quotient = pointwise(Primitive.QUOTIENT, kind, dividend, divisor)
    return (
        pointwise(Primitive.SUB, kind, dividend, pointwise(Primitive.MUL, kind, quotient, divisor))
        if op is Primitive.FMOD
        else quotient
    )


def _div(recorder: Recorder, dtype: torch.dtype, x: Traced, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        return _by_divisor(Primitive.QUOTIENT, recorder, dtype, x, y)
    return _arithmetic(Primitive.DIV, recorder, dtype, x, y)


def _pow(recorder: Recorder, dtype: torch.dtype, x: Operand, exponent: Operand) -> Node:
    base = _value(recorder, x, dtype)
    if isinstance(exponent, Tensor) or abs(exponent) not in (0.5, 1, 2, 3):
        return _arithmetic(
            Primitive.POW if dtype.is_floating_point else Primitive.INTEGER_POW, recorder, dtype, x, exponent
        )
    power = pointwise(Primitive.SQRT, base.dtype, base) if abs(exponent) == 0.5 else base
    for _ in range(int(abs(exponent)) - 1):
        power = pointwise(Primitive.MUL, base.dtype, power, base)
    return power if exponent > 0 else pointwise(Primitive.DIV, base.dtype, _constant(1, base.dtype), power)


def _compare(op: Primitive, swap: bool, recorder: Recorder, _: torch.dtype, x: Operand, y: Operand) -> Node:
    real: list[Any] = [stand_in(each) if isinstance(each, Tensor) else each for each in (x, y)]
    common = torch.result_type(*real)
    common = torch.int32 if common == torch.bool else common
    values = [rounded(_value(recorder, each, common), common) for each in ((y, x) if swap else (x, y))]
    return pointwise(op, torch.bool, *values)


def _where(recorder: Recorder, dtype: torch.dtype, condition: Traced, x: Operand, y: Operand) -> Node:
    values = _value(recorder, x, dtype), _value(recorder, y, dtype)
    return pointwise(Primitive.SELECT, values[0].dtype, widened(condition.node, torch.bool), *values)


def _convert(recorder: Recorder, dtype: torch.dtype, x: Traced, /, **_: Any) -> Node:
    return x.node if dtype == x.dtype else rounded(x.node, dtype)


def _clone(recorder: Recorder, dtype: torch.dtype, x: Traced, memory_format: Any = None) -> Node:
    """A traced tensor has the strides of its window, and row-major ones otherwise."""
    if memory_format != torch.contiguous_format or x.is_contiguous():
        return x.node
    return rearranged(x.node, (dim if size != 1 else None for dim, size in enumerate(x.shape)), tuple(x.shape))


def _filled(recorder: Recorder, dtype: torch.dtype, /, shape: Any, value: Operand, **_: Any) -> Node:
    shape = shape.shape if isinstance(shape, Tensor) else shape
    return expanded(rounded(_value(recorder, value, dtype), dtype), tuple(shape))


def _cat(recorder: Recorder, dtype: torch.dtype, parts: list[Traced], dim: int = 0) -> Node:
    dim %= parts[0].ndim
    if len({x.shape[:dim] + x.shape[dim + 1 :] for x in parts}) > 1:
        raise RuntimeError(f"cat needs sizes to match except in dim {dim}, got {[list(x.shape) for x in parts]}")
    shape = (*parts[0].shape[:dim], sum(x.shape[dim] for x in parts), *parts[0].shape[dim + 1 :])
    return node(Kind.CAT, register_dtype(dtype), *(widened(x.node, dtype) for x in parts), attr=dim, shape=shape)


def _arange(recorder: Recorder, dtype: torch.dtype, /, *bounds: float, **_: Any) -> Node:
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = torch.arange(start, stop, step, device="meta").numel()
    if (start, step) == (0, 1) and dtype in (torch.int32, torch.int64):
        return window(node(Kind.ARANGE, dtype), (count,), (1,))
    exact = torch.float64 if dtype.is_floating_point else torch.int64
    index = widened(window(node(Kind.ARANGE, torch.int64), (count,), (1,)), exact)
    scaled = pointwise(Primitive.MUL, exact, index, recorder.number(step, exact))
    return rounded(pointwise(Primitive.ADD, exact, scaled, recorder.number(start, exact)), dtype)


_SAME_NAME = (Primitive.MUL, Primitive.NEG, Primitive.ABS, *MATH_FUNCTIONS)
_RENAMED = {
    "maximum": Primitive.MAX,
    "clamp_min": Primitive.AT_LEAST,
    "minimum": Primitive.MIN,
    "clamp_max": Primitive.AT_MOST,
    "bitwise_and": Primitive.AND,
    "bitwise_or": Primitive.OR,
    "bitwise_xor": Primitive.XOR,
    "bitwise_not": Primitive.INVERT,
}

PRIMITIVES: dict[str, Callable[..., Node]] = {
    **{op.value: partial(_arithmetic, op) for op in _SAME_NAME},
    **{name: partial(_arithmetic, op) for name, op in _RENAMED.items()},
    **{op.value: partial(_add_or_sub, op) for op in (Primitive.ADD, Primitive.SUB)},
    **{op.value: partial(_whole, op) for op in (Primitive.FLOOR, Primitive.CEIL, Primitive.TRUNC)},
    **{op.value: partial(_compare, op, False) for op in (Primitive.EQ, Primitive.NE, Primitive.LT, Primitive.LE)},
    "gt": partial(_compare, Primitive.LT, True),
    "ge": partial(_compare, Primitive.LE, True),
    "round": partial(_whole, Primitive.NEARBYINT),
    "fmod": partial(_by_divisor, Primitive.FMOD),
    "div": _div,
    "pow": _pow,
    "where": _where,
    "_to_copy": _convert,
    "clone": _clone,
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

"""Find the least and the greatest value in each square of an expression, without computing its elements.

A leaf's bounds are its minimum and maximum over the square's rows or columns. Most steps rise or fall with each
argument, so their bounds are among their values at the arguments' bounds. For a causal mask in squares of 4:

    rows 4..7 >= columns 0..3    True at all four corners, so the square is all True
    rows 4..7 >= columns 4..7    False at one corner, so nothing is known

Bounds may be too wide, and never too narrow. NaN stands for any float. All of this runs on the leaves' device.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch, hook
from meshfold.dtensor.deferred.formulas.expressions import PART, Expression, Leaf, Step, Table

_SELECTING = frozenset({"where", "masked_fill"})
_MAY_WRAP = frozenset({"add", "sub", "rsub", "mul", "neg", "abs", "_to_copy"})
_MONOTONE = (
    (_MAY_WRAP - {"abs"})
    | _SELECTING
    | {"lt", "le", "gt", "ge", "minimum", "maximum", "clamp", "clamp_min", "clamp_max", "relu", "sign"}
    | {"exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "floor", "ceil", "trunc"}
)
_DIVIDING = frozenset({"div", "floor_divide", "remainder", "fmod"})


class Bounds(NamedTuple):
    low: Tensor
    high: Tensor

    @property
    def is_one_value(self) -> Tensor:
        return self.low == self.high


def _of_leaf(x: Tensor, size: int) -> Bounds:
    if not x.ndim:
        return Bounds(x, x)
    found = []
    for extreme in (torch.amin, torch.amax):
        y = extreme(x, 1, keepdim=True) if x.shape[1] > 1 else x
        for dim in [dim for dim in (2, 3) if x.shape[dim] > 1]:
            rest = y.shape[dim] % size
            full, last = y.split([y.shape[dim] - rest, rest], dim)
            pieces = [extreme(full.unflatten(dim, (full.shape[dim] // size, size)), dim + 1)]
            y = torch.cat(pieces + ([extreme(last, dim, keepdim=True)] if rest else []), dim)
        found.append(y)
    return Bounds(*found)


def _widest(dtype: torch.dtype, device: torch.device) -> Bounds:
    ends: Sequence[Any] = (False, True) if dtype == torch.bool else (math.nan, math.nan)
    if dtype != torch.bool and not dtype.is_floating_point:
        ends = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return Bounds(*(torch.full((1, 1, 1, 1), end, dtype=dtype, device=device) for end in ends))


def _unless(is_unknown: Tensor, found: Bounds) -> Bounds:
    widest = _widest(found.low.dtype, found.low.device)
    return Bounds(*(torch.where(is_unknown, wide, own) for wide, own in zip(widest, found, strict=True)))


def _corners(parts: Sequence[Bounds]) -> list[Tensor]:
    """Each part's two ends along a new dim of its own, so that one call of a step gives all combinations."""
    return [
        torch.stack(x).unflatten(0, [2 if m == n else 1 for m in range(len(parts))]) if x.low.ndim else x.low
        for n, x in enumerate(parts)
    ]


def _at_corners(node: Step, parts: Sequence[Bounds]) -> Bounds:
    corners, dims = _corners(parts), tuple(range(len(parts)))
    values = node.apply(*corners)
    found = Bounds(values.amin(dims), values.amax(dims))
    if node.dtype.is_floating_point:  # Between the corners there may be 0 * inf.
        return _unless((found.low == -math.inf) & (found.high == math.inf), found)
    if node.dtype != torch.bool and node.name in _MAY_WRAP:
        exact = [x.double() for x in corners]
        values, limits = exact[0] if node.name == "_to_copy" else node.apply(*exact), torch.iinfo(node.dtype)
        return _unless(~((values >= limits.min * 0.99) & (values <= limits.max * 0.99)).all(dims), found)
    return found


def _is_equal(one: Bounds, other: Any) -> Bounds:
    low, high = other if isinstance(other, Bounds) else (other, other)
    return Bounds((one.low >= high) & (one.high <= low), (one.low <= high) & (one.high >= low))


def _negated(x: Bounds) -> Bounds:
    return Bounds(~x.high, ~x.low)


def _as_truth(x: Bounds) -> Bounds:
    return x if x.low.dtype == torch.bool else _negated(_is_equal(x, 0))


def _by_rule(node: Step, parts: Sequence[Bounds]) -> Bounds:
    name, first = node.name, parts[0]
    number = node.args[1] if len(node.args) > 1 and node.args[1] is not PART else None
    if all(x.low.dtype == torch.bool for x in parts) and name not in _DIVIDING:
        return _at_corners(node, parts)
    if name in ("eq", "ne"):
        found = _is_equal(first, parts[1] if number is None else number)
        return found if name == "eq" else _negated(found)
    if name.startswith("logical_") or (name == "_to_copy" and node.dtype == torch.bool):
        return _at_corners(node, [_as_truth(x) for x in parts])
    if name in _MONOTONE or (name in ("div", "floor_divide") and number):
        return _at_corners(node, parts)
    if name == "abs":
        found = _at_corners(node, parts)
        return Bounds(found.low.where((first.low > 0) | (first.high < 0), found.low.clamp(max=0)), found.high)
    if name in _DIVIDING and not number:  # A bound of the divisor may be 0 although no divisor is.
        return _widest(node.dtype, first.low.device)
    if name == "remainder" and number and number > 0 and not node.dtype.is_floating_point:
        found, wraps = _at_corners(node, parts), first.low // number != first.high // number
        return Bounds(found.low.masked_fill(wraps, 0), found.high.masked_fill(wraps, number - 1))
    value = node.apply(*(x.low for x in parts))
    return _unless(~reduce(torch.logical_and, (x.is_one_value for x in parts)), Bounds(value, value))


def _of_step(node: Step, parts: Sequence[Bounds]) -> Bounds:
    if isinstance(table := node.parts[0], Table):
        return Bounds(*(x.view(1, 1, 1, 1) for x in (table.values.amin(), table.values.amax())))
    found = _by_rule(node, parts)
    unknown = [x.low.isnan() | x.high.isnan() for x in parts if x.low.is_floating_point()]
    return _unless(reduce(torch.logical_or, unknown), found) if unknown and node.name not in _SELECTING else found


def of_squares(expression: Expression, size: int) -> Bounds:
    """For an expression of four dims. They hold for all heads, and broadcast to `[batch, 1, rows, columns]`."""
    nodes, found = expression.nodes(), dict[Expression, Any]()
    last_use = {part: node for node in nodes for part in node.parts}
    with hook.unheard(), dispatch.without_autocast(), torch.no_grad():
        for node in nodes:
            if isinstance(node, Leaf):
                found[node] = None if isinstance(node, Table) else _of_leaf(node.values, size)
            else:
                assert isinstance(node, Step)
                found[node] = _of_step(node, [found[part] for part in node.parts])
                for part in node.parts:
                    if last_use[part] is node:
                        found.pop(part, None)
    result: Bounds = found[expression]
    return result

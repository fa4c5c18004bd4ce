"""How a tensor's dims lie in memory, whatever their sizes. A miniature with the same nesting has the same views."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Nesting = tuple[tuple[int, bool], ...]  # the dims that are not expanded, innermost first, and if each follows a gap


def inner_first(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int, int]]:
    """The stride, size and negated number of each dim."""
    return sorted(zip(strides, shape, range(0, -len(shape), -1), strict=True))


def nesting_of(shape: Sequence[int], strides: Sequence[int]) -> Nesting | None:
    """None if the dims overlap."""
    found, span = [], 1
    for stride, size, negated in inner_first(shape, strides):
        if stride >= span:
            found.append((-negated, stride > span))
            span = stride * size
        elif stride:
            return None
    return tuple(found)


def nested(make: Callable[..., Tensor], shape: Sequence[int], nesting: Nesting, **options: Any) -> Tensor:
    """`make` is a function such as `torch.zeros`, and gives the memory."""
    strides, span = [0] * len(shape), 1
    for dim, follows_gap in nesting:
        strides[dim] = span * 2 if follows_gap else span
        span = strides[dim] * shape[dim]
    return make(span, **options).as_strided(shape, strides)

"""Strides, and how the dims of a window relate to those of the row-major tensor that it reads."""

from meshfold.folds import Dims
from meshfold.kernel.ir.nodes import Node, Place, Shape


def dense_strides(shape: Shape, order: Dims) -> tuple[int, ...]:
    """The strides of a gapless tensor whose dims lie in memory in `order`, outermost first."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def row_major(shape: Shape) -> tuple[int, ...]:
    return dense_strides(shape, tuple(range(len(shape))))


def matched_dims(shape: Shape, place: Place, base: Shape) -> list[int | None]:
    """For each dim of a window, the dim of the base that it, and it alone, runs through from end to end."""
    found: list[int | None] = [None] * len(shape)
    strides, offset = place
    steps = [(dim, size, stride) for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)) if size != 1]
    for base_dim, (length, unit) in enumerate(zip(base, row_major(base), strict=True)):
        own = [dim for dim, size, stride in steps if (size, stride) == (length, unit)]
        others = [(size, stride) for dim, size, stride in steps if dim not in own[:1]]
        within = offset % (length * unit) + sum((size - 1) * stride for size, stride in others if stride < unit)
        if own and within < unit and all(stride % (length * unit) == 0 for _, stride in others if stride >= unit):
            found[own[0]] = base_dim
    return found


def rescaled(step: int, base: Shape, smaller: Shape) -> int:
    """A stride or offset in `base`, as one in a tensor that is shorter along matched dims."""
    digits = (
        step // unit % length if dim else step // unit
        for dim, (length, unit) in enumerate(zip(base, row_major(base), strict=True))
    )
    return sum(digit * unit for digit, unit in zip(digits, row_major(smaller), strict=True))


def overlaps(window: Node) -> bool:
    """Whether it may read an element twice, other than by broadcasting."""
    reach = 0
    for stride, size in sorted(zip(window.place.strides, window.shape, strict=True)):
        if stride and size != 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False

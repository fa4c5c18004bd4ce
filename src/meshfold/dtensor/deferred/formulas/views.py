"""The views of a formula, in a form that applies to each of its leaves, whose size may be 1 along any dim."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshfold._cache import cached_property
from meshfold._torch import dispatch

# A tensor is large if two of its dims are this long. A smaller mask is quicker to store, and the blocks of a chunked
# recurrence, which often have 256 positions, must not count.
LONG = 257


class Inexpressible(Exception):
    """The result has to be stored."""


def has_two_long_dims(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and sorted(shape)[-2] >= LONG


def is_large(x: Tensor) -> bool:
    """Dims along which it is only expanded do not count."""
    return has_two_long_dims([size for size, stride in zip(x.shape, x.stride(), strict=True) if stride])


def compact(x: Tensor) -> Tensor:
    """With size 1 along the dims in which it is expanded."""
    for dim, stride in enumerate(x.stride()):
        x = x.narrow(dim, 0, 1) if not stride and x.shape[dim] > 1 else x
    return x


class Rearrangement:
    @property
    def keeps_matrices(self) -> bool:
        """Whether the last two dims stay as they are. Only then can the sides of a product follow."""
        raise NotImplementedError

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def moved(self, dim: int) -> int | None:
        """The dim that `dim` becomes."""
        return dim

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        raise Inexpressible

    def inverse(self) -> "Rearrangement":
        raise Inexpressible


@dataclass(frozen=True)
class Take(Rearrangement):
    """Some places along one dim. Those that lie outside it give the nearest element."""

    dim: int
    places: range
    ndim: int

    @property
    def keeps_matrices(self) -> bool:
        return self.dim < self.ndim - 2

    def __call__(self, x: Tensor) -> Tensor:
        size, places = x.shape[self.dim], self.places
        if size == 1:
            return x
        if places.step > 0 and (not places or (places[0] >= 0 and places[-1] < size)):
            return torch.ops.aten.slice.Tensor(x, self.dim, places.start, places.stop, places.step)  # type: ignore[no-any-return]
        index = torch.arange(places.start, places.stop, places.step, device=x.device)
        return x.index_select(self.dim, index.clamp(0, size - 1))

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.dim], len(self.places), *shape[self.dim + 1 :])


@dataclass(frozen=True)
class Permute(Rearrangement):
    order: tuple[int, ...]

    @property
    def keeps_matrices(self) -> bool:
        return self.order[-2:] == tuple(range(len(self.order)))[-2:]

    def __call__(self, x: Tensor) -> Tensor:
        return x.permute(self.order)

    def moved(self, dim: int) -> int:
        return self.order.index(dim)

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[dim] for dim in self.order)

    def inverse(self) -> Rearrangement:
        return Permute(tuple(map(self.moved, range(len(self.order)))))


@dataclass(frozen=True)
class Repeat(Rearrangement):
    """Each head `count` times in a row."""

    count: int
    keeps_matrices = True

    def __call__(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(self.count, -3)


@dataclass(frozen=True)
class Cast(Rearrangement):
    """For repeated keys, which are one leaf with no steps."""

    dtype: torch.dtype
    keeps_matrices = True

    def __call__(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


@dataclass(frozen=True)
class Reshape(Rearrangement):
    old: tuple[int, ...]
    new: tuple[int, ...]

    @cached_property
    def _groups(self) -> list[tuple[list[int], list[int]]]:
        """The shortest runs of old and of new dims that have the same elements. Dims of size 1 are in none."""
        old, new = ([d for d, size in enumerate(shape) if size != 1] for shape in (self.old, self.new))
        groups: list[tuple[list[int], list[int]]] = []
        while old:
            before, after = [old.pop(0)], [new.pop(0)]
            while excess := math.prod(self.old[d] for d in before) - math.prod(self.new[d] for d in after):
                after.append(new.pop(0)) if excess > 0 else before.append(old.pop(0))
            groups.append((before, after))
        return groups

    @property
    def keeps_matrices(self) -> bool:
        return len(self.old) > 1 and self.old[-2:] == self.new[-2:]

    @property
    def merges_a_matrix(self) -> bool:
        return not self.keeps_matrices and any(len(before) > 1 for before, _ in self._groups)

    def check(self, shape: Sequence[int]) -> None:
        """Raise `Inexpressible` if a leaf of this shape would become large."""
        for before, _ in self._groups if self.merges_a_matrix else ():
            repeats = math.prod(self.old[d] for d in before if shape[d] == 1)
            if repeats >= LONG and any(shape[d] != 1 for d in before):
                raise Inexpressible

    def __call__(self, x: Tensor) -> Tensor:
        full, new, groups = list(x.shape), [1] * len(self.new), self._groups
        if self.keeps_matrices:  # The side of a product has other sizes there.
            new[-2:], groups = full[-2:], [each for each in groups if each[0][0] < len(self.old) - 2]
        for before, after in groups:
            if any(full[d] != 1 for d in before):
                for d in before:
                    full[d] = self.old[d]
                for d in after:
                    new[d] = self.new[d]
        return (x if full == list(x.shape) else x.expand(full)).reshape(new)

    def moved(self, dim: int) -> int | None:
        return next((after[0] for before, after in self._groups if dim in before), None)

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.new

    def inverse(self) -> Rearrangement:
        return Reshape(self.new, self.old)


def _reshaped(old: Sequence[int], new: Sequence[int]) -> list[Rearrangement]:
    """A formula without dims keeps one, because PyTorch promotes dtypes in another way for those that have none."""
    old, new = tuple(old) or (1,), tuple(new) or (1,)
    return [] if old == new else [Reshape(old, new)]


def widened(shape: Sequence[int], ndim: int) -> list[Rearrangement]:
    """To `ndim` dims, as in broadcasting."""
    return _reshaped(shape, (1,) * (ndim - len(shape)) + tuple(shape))


def taken(dim: int, places: range, shape: Sequence[int]) -> list[Rearrangement]:
    return [] if places == range(shape[dim]) else [Take(dim, places, len(shape))]


def rearrangements(op: dispatch.Overload, args: Sequence[Any], results: Sequence[Tensor]) -> list[list[Rearrangement]]:
    """What leads from the first argument of a view op to each of its results."""
    name, (x, *rest) = dispatch.op_name(op), args
    shape, first = tuple(x.shape), results[0]
    if not x.numel() or any(each.dtype != x.dtype or not each.numel() for each in results):
        raise Inexpressible
    if name in ("alias", "detach", "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"):
        return [_reshaped(shape, first.shape)]
    if name == "expand":
        return [widened(shape, first.ndim)]
    if not shape:
        raise Inexpressible
    if name in ("permute", "transpose", "t"):
        order = [d % x.ndim for d in rest[0]] if name == "permute" else list(range(x.ndim))
        if name != "permute":
            one, other = rest or (0, -1)
            order[one], order[other] = order[other], order[one]
        return [[Permute(tuple(order))] if order != sorted(order) else []]
    if name == "slice":
        defaults: list[Any] = [0, None, None, 1]
        dim, start, stop, stride = [*rest, *defaults[len(rest) :]]
        return [taken(dim % x.ndim, range(shape[dim])[start:stop:stride], shape)]
    if name in ("select", "unbind"):
        dim = rest[0] % x.ndim if rest else 0
        picked = [rest[1] % shape[dim]] if name == "select" else range(shape[dim])
        dropping = _reshaped((*shape[:dim], 1, *shape[dim + 1 :]), first.shape)
        return [taken(dim, range(n, n + 1), shape) + dropping for n in picked]
    if name in ("split", "split_with_sizes"):
        dim = rest[1] % x.ndim if len(rest) > 1 else 0
        lengths = [each.shape[dim] for each in results]
        return [taken(dim, range(sum(lengths[:n]), sum(lengths[: n + 1])), shape) for n in range(len(results))]
    raise Inexpressible

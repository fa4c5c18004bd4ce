"""Pass 2: cut the graph into segments, each of which one loop nest can compute.

A segment has a domain: a shape, and the dims of it that are reduced. All folds of that domain fuse,
with whatever feeds them and whatever uses them row by row. Any other fold is computed earlier into a
temporary. Views disappear into the strides of loads.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from meshfold.folds import Dims
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import Address, Node, Shape, node, walk
from meshfold.kernel.ir.strides import row_major

Axes = tuple[int | None, ...]  # for each dim of a node, the dim of the domain that indexes it


class Domain(NamedTuple):
    shape: Shape
    reduced: Dims


@dataclass
class Buffer:
    """Memory that a kernel writes. Without `strides`, the kernel may choose the layout."""

    shape: Shape
    dtype: torch.dtype
    strides: tuple[int, ...] | None
    zeroed: bool = False


class Result(NamedTuple):
    buffer: int
    axes: Axes
    value: Node
    strides: tuple[int, ...] | None  # of the value's dims; the buffer's own by default
    offset: int


@dataclass
class Segmentation:
    """Buffers are numbered after the graph's inputs. Segments are in the order in which they must run."""

    buffers: dict[int, Buffer] = field(default_factory=dict)
    segments: list[tuple[Domain, list[Result]]] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


def _is_reshape(value: Node) -> bool:
    """Whether `value` is all of a computed value, in the same order."""
    if value.op is not Kind.WINDOW or value.args[0].op in (Kind.INPUT, Kind.ARANGE) or value.place.offset:
        return False
    steps = zip(value.shape, value.place.strides, row_major(value.shape), strict=True)
    return math.prod(value.shape) == math.prod(value.args[0].shape) and all(size == 1 or a == b for size, a, b in steps)


def _own_axes(shape: Shape) -> Axes:
    return tuple(dim if size != 1 else None for dim, size in enumerate(shape))


def _operands(value: Node, axes: Axes) -> list[tuple[Node, Axes]]:
    """The arguments of a pointwise or rearranging node, each with the axes that index it."""
    if value.op is Kind.REARRANGE:
        source = {dim: axis for dim, axis in zip(value.sources.dims, axes, strict=True) if dim is not None}
        return [(value.args[0], tuple(source.get(dim) for dim in range(len(value.args[0].shape))))]
    return [
        (arg, tuple(axis if size != 1 else None for size, axis in zip(arg.shape[::-1], axes[::-1], strict=False))[::-1])
        for arg in value.args
    ]


def _domain(fold: Node) -> Domain:
    return Domain(fold.args[0].shape, fold.over.dims)


def _nearest_folds(value: Node) -> Iterator[tuple[Node, Axes]]:
    pending, seen = [(value, _own_axes(value.shape))], set()
    while pending:
        current, axes = entry = pending.pop()
        if entry in seen or current.op in (Kind.WINDOW, Kind.CAT, Kind.SCATTER):
            continue
        seen.add(entry)
        if current.op is Kind.PART:
            yield current.args[0], axes
        else:
            pending.extend(_operands(current, axes))


def _home(value: Node) -> tuple[Domain, Axes]:
    """The domain of the largest fold whose rows `value` follows, with either one element a row or all of them."""
    for fold, fold_axes in sorted(_nearest_folds(value), key=lambda found: -math.prod(_domain(found[0]).shape)):
        domain = _domain(fold)
        placed = {axis: dim for dim, axis in enumerate(fold_axes) if axis is not None}
        rest = [dim for dim, size in enumerate(value.shape) if size != 1 and dim not in placed]
        reduced = [dim for dim in domain.reduced if domain.shape[dim] != 1]
        if not rest or [value.shape[dim] for dim in rest] == [domain.shape[dim] for dim in reduced]:
            placed.update(zip(rest, reduced, strict=False))
            return domain, tuple(placed.get(dim) for dim in range(len(value.shape)))
    return Domain(value.shape, ()), _own_axes(value.shape)


class _Segmenter:
    def __init__(self, graph: Graph) -> None:
        self.first_buffer = len(graph.inputs)
        self.buffers: dict[int, Buffer] = {}
        self.results: dict[tuple[int, Domain], list[Result]] = {}
        self._temporaries: dict[Node, tuple[int, int]] = {}
        self._inlined: dict[tuple[Node, Axes, Domain], tuple[Node, int]] = {}

    def place(self, value: Node, buffer: Buffer) -> tuple[int, int]:
        """Have `value` written to `buffer`. Gives the buffer's number, and how many kernels must run before it is."""
        number = self.first_buffer + len(self.buffers)
        self.buffers[number] = buffer
        if value.op is Kind.SCATTER:
            buffer.strides, buffer.zeroed = (
                row_major(value.shape),
                math.prod(value.args[0].shape) < math.prod(value.shape),
            )
            return number, self._write(value.args[0], number, *value.place)
        if value.op is Kind.CAT or _is_reshape(value):
            buffer.strides = row_major(value.shape)
            value = value if value.op is Kind.CAT else value.args[0]
            return number, self._write(value, number, row_major(value.shape), 0)
        return number, self._write(value, number, None, 0)

    def _write(self, value: Node, buffer: int, strides: Shape | None, offset: int) -> int:
        if value.op is Kind.CAT and strides:  # each part goes straight to its place
            starts = accumulate((part.shape[value.index] * strides[value.index] for part in value.args), initial=offset)
            return max(
                self._write(part, buffer, strides, start) for part, start in zip(value.args, starts, strict=False)
            )
        domain, axes = _home(value)
        expression, depth = self._inline(value, axes, domain)
        self.results.setdefault((depth, domain), []).append(Result(buffer, axes, expression, strides, offset))
        return depth + 1

    def _inline(self, value: Node, axes: Axes, domain: Domain) -> tuple[Node, int]:
        key = (value, axes, domain)
        if key not in self._inlined:
            self._inlined[key] = self._expression(value, axes, domain)
        return self._inlined[key]

    def _expression(self, value: Node, axes: Axes, domain: Domain) -> tuple[Node, int]:
        if value.op is Kind.WINDOW:
            strides, offset = value.place
            return self._load(value.args[0], strides, offset, axes, domain)
        elsewhere = value.op is Kind.PART and (_domain(value.args[0]) != domain or axes != _own_axes(value.shape))
        if elsewhere or value.op in (Kind.CAT, Kind.SCATTER):
            return self._load(value, row_major(value.shape), 0, axes, domain)
        operands = (
            [(arg, _own_axes(domain.shape)) for arg in value.args] if value.op is Kind.FOLD else _operands(value, axes)
        )
        inlined = [self._inline(arg, arg_axes, domain) for arg, arg_axes in operands]
        if value.op is Kind.REARRANGE:
            return inlined[0]
        op, attr = (Kind.DOMAIN_FOLD, value.over.fold) if value.op is Kind.FOLD else (value.op, value.attr)
        depth = max((depth for _, depth in inlined), default=0)
        return node(op, value.dtype, *(arg for arg, _ in inlined), attr=attr), depth

    def _load(self, base: Node, strides: Shape, offset: int, axes: Axes, domain: Domain) -> tuple[Node, int]:
        along = dict(zip(axes, strides, strict=True))
        strides = tuple(along.get(dim, 0) for dim in range(len(domain.shape)))
        if base.op is Kind.ARANGE:
            return node(Kind.POSITION_AT, base.dtype, attr=Address(None, strides, offset)), 0
        buffer, depth = (base.index, 0) if base.op is Kind.INPUT else self._temporary(base)
        return node(Kind.LOAD_AT, base.dtype, attr=Address(buffer, strides, offset)), depth

    def _temporary(self, value: Node) -> tuple[int, int]:
        if value not in self._temporaries:
            self._temporaries[value] = self.place(value, Buffer(value.shape, value.dtype, row_major(value.shape)))
        return self._temporaries[value]


def segment(graph: Graph) -> Segmentation:
    segmenter = _Segmenter(graph)
    outputs = [segmenter.place(value, Buffer(value.shape, dtype, None))[0] for value, dtype in graph.outputs]
    groups = segmenter.results
    for depth, domain in [key for key in groups if not key[1].reduced]:
        # A pointwise result rides along with a reduction over the same elements, unless it has a fold of its own.
        hosts = [key for key in groups if key[0] == depth and key[1].shape == domain.shape and key[1].reduced]
        values = walk(result.value for result in groups[depth, domain])
        if hosts and not any(each.op is Kind.DOMAIN_FOLD for each in values):
            groups[hosts[0]] += groups.pop((depth, domain))
    ordered = sorted(groups.items(), key=lambda group: group[0][0])
    return Segmentation(segmenter.buffers, [(domain, results) for (_, domain), results in ordered], outputs)

"""Matrix products in a graph. Each is a `Dot` fold, so sharding and gradients treat it like any other."""

import math
from collections.abc import Collection, Iterable

import torch

from meshfold.folds import Dims, Dot, TopK, kept_shape
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.frontend.traced import expanded, parts_of, pointwise, rearranged, widened, window
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import FoldOver, Node, node, walk

FEWEST_FOR_BLAS = 1 << 18  # multiplications; fewer are quicker in a kernel with their neighbours


def size(value: Node) -> int:
    return math.prod(value.shape)


def product(left: Node, right: Node, dims: Dims, dtype: torch.dtype) -> Node:
    """The sum of `left * right` over `dims`, for factors of one rank. `dtype` is what PyTorch would multiply in."""
    terms = pointwise(Primitive.MUL, left.dtype, left, right)
    if not dims:
        return terms
    fold = node(Kind.FOLD, terms.dtype, terms, attr=FoldOver(Dot(dtype), dims), shape=kept_shape(terms.shape, dims))
    return widened(parts_of(fold)[0], dtype)


def _unbroadcast(value: Node) -> Node:
    if value.op is Kind.WINDOW:
        shape = (length if stride else 1 for length, stride in zip(value.shape, value.place.strides, strict=True))
        return window(value.args[0], tuple(shape), *value.place)
    if value.op is Kind.REARRANGE:
        inner = _unbroadcast(value.args[0])
        dims = [dim if dim is not None and inner.shape[dim] != 1 else None for dim in value.sources.dims]
        return rearranged(inner, dims, tuple(1 if dim is None else inner.shape[dim] for dim in dims))
    return value


def factor(value: Node) -> Node:
    """Without the batch dims that it was only expanded to, or its gradient would be made for each and then summed."""
    least = _unbroadcast(value)
    return value if least.shape[:-3] == value.shape[:-3] else expanded(least, least.shape[:-3] + value.shape[-3:])


def is_dot(value: Node) -> bool:
    return value.op is Kind.FOLD and isinstance(value.over.fold, Dot)


def is_top(value: Node) -> bool:
    return value.op is Kind.FOLD and isinstance(value.over.fold, TopK)


def is_for_blas(value: Node) -> bool:
    return is_dot(value) and size(value.args[0]) >= FEWEST_FOR_BLAS


def factors(dot: Node) -> tuple[Node, ...]:
    return dot.args[0].args


def is_outer(value: Node) -> bool:
    """Whether it is a product for BLAS that is larger than its factors, as logits are."""
    return is_for_blas(value) and size(value) > max(map(size, factors(value)))


def spread_from(seeds: Collection[Node], ordered: Iterable[Node]) -> set[Node]:
    """The seeds, and what is computed from them before a fold shrinks it."""
    found = set(seeds)
    for each in ordered:
        if each.op is not Kind.FOLD and not found.isdisjoint(each.args):
            found.add(each)
    return found


def worth_keeping(graph: Graph) -> list[Node]:
    """The states that a backward would otherwise have to get from another pass over a product."""
    nodes = list(walk(value for value, _ in graph.outputs))
    outer = [each for each in nodes if is_outer(each)]
    wide, limit = spread_from(outer, nodes), max((size(x) for each in outer for x in factors(each)), default=0)
    folds = (each for each in nodes if each.op is Kind.FOLD and not is_dot(each))
    kept = (each for each in folds if is_top(each) or (size(each) <= limit and not wide.isdisjoint(each.args)))
    return [part for fold in kept for part in parts_of(fold)]

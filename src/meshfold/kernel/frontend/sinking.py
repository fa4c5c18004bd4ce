"""Move reshapes and slices of a matrix product onto its factors, where they need no copy of the product."""

import math
from functools import cache
from itertools import pairwise

from meshfold.kernel.frontend.products import is_dot, size, spread_from
from meshfold.kernel.frontend.traced import expanded, like, rearranged, window
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import FoldOver, Node, node, rewrite, walk
from meshfold.kernel.ir.strides import matched_dims, rescaled, row_major

Dims = tuple[int | None, ...]  # for each dim that the view changes, that of a node; None where it is broadcast


class _TooLargeError(Exception):
    """The view mixes dims of both factors."""


def _sunk(view: Node, derived: set[Node]) -> Node:
    base = view.args[0]
    matched = matched_dims(view.shape, view.place, base.shape)
    old = tuple(dim for dim, length in enumerate(base.shape) if length != 1 and dim not in matched)
    new = [
        dim for dim, found in enumerate(matched) if found is None and view.shape[dim] != 1 and view.place.strides[dim]
    ]
    old_shape, new_shape = tuple(base.shape[dim] for dim in old), tuple(view.shape[dim] for dim in new)
    only_old = tuple(length if dim in old else 1 for dim, length in enumerate(base.shape))
    steps = [*(view.place.strides[dim] for dim in new), view.place.offset]
    *strides, offset = (rescaled(step, base.shape, only_old) for step in steps)
    count = len(new)

    def at_leaf(value: Node, dims: Dims, rest: tuple[int, ...]) -> Node:
        own = [value.place.strides[dim] for dim in dims if dim is not None] if value.op is Kind.WINDOW else []
        if len(own) == len(dims) and all(a == b * n for (a, b), n in zip(pairwise(own), old_shape[1:], strict=True)):
            source, unit, (inner, start) = value.args[0], own[-1], value.place
        else:
            unit, inner, start = math.prod(rest), row_major(rest), 0
            if None in dims and unit * math.prod(old_shape) > size(base):
                raise _TooLargeError
            others = (dim if length != 1 else None for dim, length in enumerate(rest))
            source = rearranged(value, (*dims, *others), old_shape + rest)
        return window(source, new_shape + rest, (*(each * unit for each in strides), *inner), start + offset * unit)

    @cache
    def sink(value: Node, dims: Dims) -> Node:
        """The view's new dims, then those of `value`, of which `dims` now have size 1."""
        dims = tuple(None if dim is None or value.shape[dim] == 1 else dim for dim in dims)
        rest = tuple(1 if dim in dims else length for dim, length in enumerate(value.shape))
        if dims.count(None) == len(dims):
            return expanded(value, (1,) * count + rest)
        if value.op is Kind.REARRANGE:
            sources = value.sources.dims
            inner = sink(value.args[0], tuple(None if dim is None else sources[dim] for dim in dims))
            moved = (None if each is None else count + each for each in sources)
            found = [None if dim is None or inner.shape[dim] == 1 else dim for dim in (*range(count), *moved)]
            return rearranged(inner, found, new_shape + rest)
        if isinstance(value.op, Primitive) and (value in derived or size(value) >= size(base)):
            args = (sink(expanded(arg, (1,) * (len(rest) - len(arg.shape)) + arg.shape), dims) for arg in value.args)
            return like(value, *args)
        if value.op is Kind.PART and value in derived and not {*dims} & {*(fold := value.args[0]).over.dims}:
            over = FoldOver(fold.over.fold, tuple(count + dim for dim in fold.over.dims))
            fold = node(Kind.FOLD, fold.dtype, *(sink(x, dims) for x in fold.args), attr=over, shape=new_shape + rest)
            return node(Kind.PART, value.dtype, fold, attr=value.attr, shape=fold.shape)
        return at_leaf(value, dims, rest)

    sources = [count + found if found is not None else None for found in matched]
    sources = [new.index(dim) if dim in new else each for dim, each in enumerate(sources)]
    return rearranged(sink(base, old), sources, view.shape)


def with_views_on_factors(outputs: list[Node]) -> list[Node]:
    stay: set[Node] = set()
    while True:
        nodes = list(walk(outputs))
        dots = [each for each in nodes if is_dot(each)]
        wide = spread_from(dots, nodes)
        if not (view := next((x for x in nodes if x.op is Kind.WINDOW and x in wide and x not in stay), None)):
            return outputs
        derived = {x for dot in dots for x in (dot, dot.args[0])}
        for each in nodes:
            if not derived.isdisjoint(each.args):
                derived.add(each)
        try:
            sunk = _sunk(view, derived)
        except _TooLargeError:
            stay.add(view)
            continue
        stay |= {each for each in walk([sunk]) if each.op is Kind.WINDOW}
        outputs = list(rewrite(outputs, {view: sunk}.get))

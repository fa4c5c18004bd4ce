"""Generate the backward of a graph. It is a graph too, so it is compiled, sharded and differentiated alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meshfold.folds import Dot, TopK
from meshfold.kernel.frontend.derivatives import FOLD_SLOPES, SLOPES, chain, total
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.frontend.products import factors, is_dot, is_top, product
from meshfold.kernel.frontend.trace import Tracer, tracing
from meshfold.kernel.frontend.traced import Traced, expanded, parts_of, rearranged, traced, widened
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, Shape, node, rewrite, walk
from meshfold.kernel.ir.strides import matched_dims, overlaps

_STRUCTURAL = (Kind.INPUT, Kind.WINDOW, Kind.REARRANGE, Kind.CAT, Kind.SCATTER, Kind.PART)


def moved_by(graph: Graph, wanted: Sequence[bool]) -> set[Node]:
    """The nodes through which the wanted inputs get a gradient."""
    moved: set[Node] = set()
    for each in walk(value for value, _ in graph.outputs):
        reached = wanted[each.index] if each.op is Kind.INPUT else moved.intersection(each.args)
        if reached and each.dtype.is_floating_point and each.op is not Primitive.DETACH:
            moved.add(each)
    return moved


def is_differentiable(graph: Graph) -> bool:
    for each in moved_by(graph, [True] * len(graph.inputs)):
        folds = (*FOLD_SLOPES, Dot, TopK)
        known = type(each.over.fold) in folds if each.op is Kind.FOLD else each.op in (*SLOPES, *_STRUCTURAL)
        if not known or (each.op is Kind.WINDOW and overlaps(each)):
            return False
    return True


def _node(x: Tensor) -> Node:
    assert isinstance(x, Traced)
    return x.node


def _gathered(gradient: Node, dims: Sequence[int | None], shape: Shape) -> Node:
    """The gradient of rearranging a value of `shape` to `dims`: sums over the new dims, and puts the others back."""
    new = tuple(n for n, dim in enumerate(dims) if dim is None and gradient.shape[n] != 1)
    summed = _node(total(traced(gradient), new)) if new else gradient
    return rearranged(summed, [dims.index(dim) if dim in dims else None for dim in range(len(shape))], shape)


def _broadcast_dims(result: Shape, shape: Shape) -> list[int | None]:
    return [None] * (len(result) - len(shape)) + [dim if size != 1 else None for dim, size in enumerate(shape)]


def _memory_order(layout: Input) -> list[int]:
    return sorted(range(len(layout.shape)), key=lambda dim: -layout.strides[dim])


class _Backward:
    def __init__(self, graph: Graph, moved: set[Node]) -> None:
        self._graph, self._moved = graph, moved
        self.found: dict[Node, Node] = {}  # an input's has its dims in the order in which they lie in memory
        self._of_parts: dict[Node, dict[int, Tensor]] = {}

    def add(self, value: Node, gradient: Node) -> None:
        if value in self._moved:
            gradient = widened(gradient, value.dtype)
            known = self.found.get(value)
            self.found[value] = _node(traced(known) + traced(gradient)) if known else gradient

    def pass_through(self, value: Node) -> None:
        if value in self._of_parts:
            through = self._through_dot if is_dot(value) else self._through_top if is_top(value) else self._through_fold
            through(value, self._of_parts[value])
        elif value in self.found and value.op is not Kind.INPUT:
            for arg, gradient in self._of_args(value, self.found[value]):
                self.add(arg, gradient)

    def _of_args(self, value: Node, gradient: Node) -> Iterator[tuple[Node, Node]]:
        first = value.args[0]
        if value.op is Kind.PART:
            self._of_parts.setdefault(first, {})[value.index] = traced(gradient)
        elif value.op is Kind.REARRANGE:
            yield first, _gathered(gradient, value.sources.dims, first.shape)
        elif value.op is Kind.WINDOW:
            yield first, self._of_window(value, gradient)
        elif value.op is Kind.SCATTER:
            yield first, node(Kind.WINDOW, gradient.dtype, gradient, attr=value.place, shape=first.shape)
        elif value.op is Kind.CAT:
            pieces = traced(gradient).split_with_sizes([arg.shape[value.index] for arg in value.args], value.index)
            yield from zip(value.args, map(_node, pieces), strict=True)
        else:
            assert isinstance(value.op, Primitive)
            slopes = SLOPES[value.op](traced(value), *map(traced, value.args))
            for arg, slope in zip(value.args, slopes, strict=True):
                if slope is not None and arg in self._moved:
                    spread = _node(chain(traced(gradient), slope))
                    same = arg.shape == value.shape
                    yield arg, spread if same else _gathered(spread, _broadcast_dims(value.shape, arg.shape), arg.shape)

    def _of_window(self, value: Node, gradient: Node) -> Node:
        base, place = value.args[0], value.place
        layout = self._graph.inputs[base.index] if base.op is Kind.INPUT else None
        shape = tuple(layout.shape[dim] for dim in _memory_order(layout)) if layout else base.shape
        dims = matched_dims(value.shape, place, shape)
        if all(size == 1 or dim in dims for dim, size in enumerate(shape)):
            return _gathered(gradient, dims, shape)
        repeated = tuple(dim for dim, size in enumerate(value.shape) if size != 1 and not place.strides[dim])
        summed = _node(total(traced(gradient), repeated)) if repeated else gradient
        return node(Kind.SCATTER, gradient.dtype, summed, attr=value.place, shape=shape)

    def _through_dot(self, value: Node, of_parts: Mapping[int, Tensor]) -> None:
        gradient, domain = widened(_node(of_parts[0]), value.dtype), value.args[0].shape
        for own, other in factors(value), factors(value)[::-1]:
            absent = tuple(dim for dim, size in enumerate(domain) if size != own.shape[dim])
            self.add(own, product(gradient, other, absent, value.over.fold.dtype))

    def _through_top(self, value: Node, of_parts: Mapping[int, Tensor]) -> None:
        is_chosen = traced(parts_of(value)[1]).unsqueeze(-1) == traced(value.args[1]).unsqueeze(-2)
        spread = torch.where(is_chosen, of_parts[0].unsqueeze(-1), 0)
        self.add(value.args[0], _node(total(spread, (spread.ndim - 2,)).squeeze(-2)))

    def _through_fold(self, value: Node, of_parts: Mapping[int, Tensor]) -> None:
        (fold, dims), dtype = value.over, value.dtype
        state = map(traced, parts_of(value))
        narrow = [part.to(dtype) if part.is_floating_point() else part for part in state]  # for more lanes
        slopes = FOLD_SLOPES[type(fold)](dims, narrow, *map(traced, value.args))
        for arg, of_arg in zip(value.args, slopes, strict=True):
            for part in of_arg.keys() & of_parts.keys():
                self.add(arg, expanded(_node(chain(of_parts[part].to(dtype), of_arg[part])), arg.shape))


def gradient_graph(graph: Graph, wanted: Sequence[bool], given: Sequence[Input | None]) -> tuple[Graph, list[int]]:
    """It takes the inputs and then the `given` gradients of outputs. Also says which inputs its outputs are for."""
    result = graph.continued()
    backward = _Backward(graph, moved_by(graph, wanted))
    with tracing(Tracer(result)):
        for (value, _), layout in zip(graph.outputs, given, strict=False):
            if layout:
                backward.add(value, result.add_input(layout))
        for value in reversed(list(walk(value for value, _ in graph.outputs))):
            backward.pass_through(value)
    reached = {value.index: gradient for value, gradient in backward.found.items() if value.op is Kind.INPUT}
    outputs = []
    for n, gradient in reached.items():
        layout = graph.inputs[n]
        order = _memory_order(layout)
        outputs.append((rearranged(gradient, map(order.index, range(len(order))), layout.shape), layout.dtype))
    return replace(result, outputs=outputs), list(reached)


def reading(graph: Graph, kept: Mapping[Node, Input]) -> tuple[Graph, list[Node]]:
    """`graph` with further inputs in place of those `kept` values that it uses. Also says which they are."""
    values, result = [value for value, _ in graph.outputs], graph.continued()
    used = {each: result.add_input(kept[each]) for each in walk(values, lambda x: x not in kept) if each in kept}
    outputs = zip(rewrite(values, used.get), (dtype for _, dtype in graph.outputs), strict=True)
    return replace(result, outputs=list(outputs)), list(used)

"""The nodes of a traced graph, made again for the part of the data that one step works on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.extend.blocks.sweeps import Sweep, along
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.frontend.traced import pointwise, widened, window
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, Shape, node, walk


class View(NamedTuple):
    """Elements of one of the tensors that the steps pass on."""

    number: int
    layout: Input
    offset: int

    def of(self, tensors: Sequence[Tensor], shift: int = 0) -> Tensor:
        x = tensors[self.number]
        return x.as_strided(self.layout.shape, self.layout.strides, int(x.storage_offset()) + self.offset + shift)


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class WholeGraph:
    """For all the data. What earlier steps have computed is `known`, and is read from further inputs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph.continued()
        self.known: dict[Node, Node] = {}

    def shape(self, value: Node) -> Shape:
        return value.shape

    def share(self, value: Node, dim: int) -> int:
        """How many ranks divide that dim."""
        return 1

    def crosses_ranks(self, fold: Node) -> bool:
        return False

    def is_due(self, value: Node) -> bool:
        return value not in self.known

    def nodes(self, values: Sequence[Node]) -> list[Node]:
        found = dict(self.known)
        for each in walk(values, self.is_due):
            if self.is_due(each):
                made = self._rebuilt(each, found)
                found[each] = widened(made.args[0], made.dtype) if made.op is Primitive.CAST else made
        return [found[each] for each in values]

    def _rebuilt(self, value: Node, found: dict[Node, Node]) -> Node:
        return node(value.op, value.dtype, *map(found.__getitem__, value.args), attr=value.attr, shape=value.shape)

    def in_memory(self, value: Node) -> View | None:
        """Where the elements of one of the new nodes lie, if nothing has to be computed for them."""
        if value.op is Kind.WINDOW and (base := value.args[0]).op is Kind.INPUT:
            layout = Input(value.shape, value.place.strides, self.graph.inputs[base.index].dtype)
            return View(base.index, layout, value.place.offset)
        if value.op not in (Kind.REARRANGE, Primitive.CAST, Primitive.ROUND):
            return None
        if (view := self.in_memory(value.args[0])) is None:
            return None
        _, strides, stored = view.layout
        if value.op is Kind.REARRANGE:
            strides = tuple(0 if dim is None else strides[dim] for dim in value.sources.dims)
            return view._replace(layout=Input(value.shape, strides, stored))
        dtype = value.narrow_dtype if value.op is Primitive.ROUND else value.dtype
        return view if torch.promote_types(stored, dtype) == dtype and stored.is_floating_point else None


class BlockGraph(WholeGraph):
    """For a block of a sweep. Its further inputs are the block's start, if `counts`, and then `views`."""

    def __init__(self, whole: WholeGraph, sweep: Sweep, length: int | None) -> None:
        """With no `length`, one block has all the rows."""
        leaves = whole.nodes([leaf for leaf, _ in sweep.leaves])
        super().__init__(whole.graph)
        self._whole, self._axes, self._length = whole, sweep.axes, length
        self._start, self.counts = self.graph.add_input(Input((), (), torch.int64)), False
        self.views: list[tuple[View, int]] = []  # each with its stride along the axis
        self._leaves = {key: self._narrowed(leaf, key[1]) for key, leaf in zip(sweep.leaves, leaves, strict=True)}

    def _narrowed(self, value: Node, axis: int | None) -> Node:
        if axis is None or self._length is None:
            return value
        shape = _resized(value.shape, axis, self._length)
        if value.op is not Kind.WINDOW:
            args = (self._narrowed(*each) for each in along(value, axis))
            return node(value.op, value.dtype, *args, attr=value.attr, shape=shape)
        stride = value.place.strides[axis]
        if view := self.in_memory(value):
            self.views.append((view._replace(layout=view.layout._replace(shape=shape)), stride))
            return self.graph.add_input(self.views[-1][0].layout)
        self.counts, dtype = True, value.dtype
        skipped = pointwise(Primitive.MUL, dtype, widened(self._start, dtype), self.graph.add_number(stride, dtype))
        return pointwise(Primitive.ADD, dtype, window(value.args[0], shape, *value.place), skipped)

    def shape(self, value: Node) -> Shape:
        fold, axis = value.args[0] if value.op is Kind.PART else value, self._axes[value]
        if self._length is None or (fold.op is Kind.FOLD and axis in fold.over.dims):
            return self._whole.shape(value)
        return _resized(self._whole.shape(value), axis, self._length)

    def crosses_ranks(self, fold: Node) -> bool:
        return self._whole.crosses_ranks(fold)

    def is_due(self, value: Node) -> bool:
        return value in self._axes and value not in self.known

    def _rebuilt(self, value: Node, found: dict[Node, Node]) -> Node:
        args = (self._leaves.get(each) or found[each[0]] for each in along(value, self._axes[value]))
        return node(value.op, value.dtype, *args, attr=value.attr, shape=self.shape(value))

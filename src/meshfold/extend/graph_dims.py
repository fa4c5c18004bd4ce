"""Find which dims of a traced graph's values must be split alike, and shrink the graph to one rank's part."""

from collections.abc import Hashable, Mapping

import torch

from meshfold.extend.blocks.graphs import WholeGraph
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.frontend.products import is_for_blas, is_outer, is_top
from meshfold.kernel.frontend.traced import expanded, pointwise, rearranged, widened, window
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, Place, Shape, node, walk
from meshfold.kernel.ir.strides import matched_dims, rescaled, row_major
from meshfold.mesh.plan.rule import Rule


class GraphDims:
    """The graph's inputs are row-major. A dim is whole if it is sliced, reshaped or joined, or meets itself."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list(walk(value for value, _ in graph.outputs))
        self._leaders: dict[Hashable, Hashable] = {}
        self._names: dict[Hashable, str] = {}
        self._pinned: list[tuple[Hashable, int]] = []
        for each in self.nodes:
            self._relate(each)
        # Summing a product across ranks would send more than bringing its factors together.
        self._fetched = {label for each in self.nodes if is_outer(each) for label in self.reduced(each)}
        self.whole = {self._name(*each) for each in self._pinned} | self._fetched
        for labels in map(self.labels, self.nodes):
            self.whole |= {label for label in labels if label and labels.count(label) > 1}

    def _leader(self, dim: Hashable) -> Hashable:
        while dim in self._leaders:
            dim = self._leaders[dim]
        return dim

    def _join(self, first: Hashable, second: Hashable) -> None:
        if (first := self._leader(first)) != (second := self._leader(second)):
            self._leaders[first] = second

    def _name(self, owner: Hashable, dim: int) -> str:
        return self._names.setdefault(self._leader((owner, dim)), f"d{len(self._names)}")

    def shape(self, value: Node | int) -> Shape:
        return self.graph.inputs[value].shape if isinstance(value, int) else value.shape

    def labels(self, value: Node | int) -> list[str | None]:
        """Of a node, or of an input by its number."""
        if isinstance(value, Node) and value.op in (Kind.INPUT, Kind.PART):
            return self.labels(value.index if value.op is Kind.INPUT else value.args[0])
        return [self._name(value, dim) if size != 1 else None for dim, size in enumerate(self.shape(value))]

    def _relate(self, value: Node) -> None:
        if value.op in (Kind.WINDOW, Kind.SCATTER):
            view, base = (value, value.args[0]) if value.op is Kind.WINDOW else (value.args[0], value)
            if base.op is not Kind.ARANGE:
                self._relate_view(view, value.place, base.index if base.op is Kind.INPUT else base)
            return
        for arg in value.args:
            shift = len(value.shape) - len(arg.shape)
            sources = value.sources.dims if value.op is Kind.REARRANGE else range(-shift, len(arg.shape))
            for dim, of_arg in enumerate(sources):
                if is_top(value) and dim in value.over.dims:
                    self._pinned.append((value, dim))
                elif value.op is Kind.CAT and dim == value.index:
                    self._pinned += [(value, dim), (arg, dim)]
                elif of_arg is not None and of_arg >= 0 and arg.shape[of_arg] == value.shape[dim] != 1:
                    self._join((value, dim), (arg, of_arg))
        if value.op is Kind.FOLD:
            for arg in value.args[1:]:
                for dim in value.over.dims:
                    self._join((value.args[0], dim), (arg, dim))

    def _relate_view(self, view: Node, place: Place, base: Node | int) -> None:
        matched = matched_dims(view.shape, place, self.shape(base))
        for dim, of_base in enumerate(matched):
            if of_base is not None:
                self._join((view, dim), (base, of_base))
            elif place.strides[dim]:
                self._pinned.append((view, dim))
        self._pinned += [(base, dim) for dim in range(len(self.shape(base))) if dim not in matched]

    def reduced(self, fold: Node) -> set[str]:
        labels = self.labels(fold.args[0])
        return {label for dim in fold.over.dims if (label := labels[dim])}

    def rule(self) -> Rule:
        inputs, outputs = range(len(self.graph.inputs)), [value for value, _ in self.graph.outputs]
        outputs = outputs[: len(outputs) - len(self.graph.errors)]
        given = {label for n in inputs for label in self.labels(n) if label}
        sizes = {label: size for x in outputs for label, size in zip(self.labels(x), x.shape, strict=True) if label}
        left, right = ([[each or "1" for each in self.labels(x)] for x in side] for side in (inputs, outputs))
        folded = {label for each in self.nodes if each.op is Kind.FOLD for label in self.reduced(each)}
        return Rule(
            left,
            right,
            folded=frozenset(folded & given - self.whole),
            whole=frozenset(self.whole & given),
            fetched=frozenset(self._fetched & given),
            sizes=sizes,
            state_bytes=16,
            holds_gradients=any(map(is_for_blas, self.nodes)),
        )


class LocalGraph(WholeGraph):
    """One rank's nodes. After the graph's own inputs it takes the global indices of each label in `lengths`."""

    def __init__(
        self, dims: GraphDims, lengths: Mapping[str, int], ranks: Mapping[str, int], index_dtype: torch.dtype
    ) -> None:
        super().__init__(Graph(numbers=dims.graph.numbers, current=dims.graph.current))
        self._dims, self._lengths, self._ranks = dims, lengths, ranks
        for n, layout in enumerate(dims.graph.inputs):
            self.add_input(self.shape(n), layout.dtype)
        self._indices = {label: self.add_input((length,), index_dtype) for label, length in lengths.items()}

    def add_input(self, shape: Shape, dtype: torch.dtype) -> Node:
        return self.graph.add_input(Input(shape, row_major(shape), dtype))

    def shape(self, value: Node | int) -> Shape:
        sizes = zip(self._dims.labels(value), self._dims.shape(value), strict=False)
        return tuple(self._lengths.get(label or "", size) for label, size in sizes)

    def share(self, value: Node, dim: int) -> int:
        return self._ranks.get(self._dims.labels(value)[dim] or "", 1)

    def crosses_ranks(self, fold: Node) -> bool:
        return not self._dims.reduced(fold).isdisjoint(self._lengths)

    def _rebuilt(self, value: Node, found: dict[Node, Node]) -> Node:
        attr = value.attr
        if value.op is Kind.WINDOW and value.args[0].op is Kind.ARANGE:
            return self._positions(value)
        if value.op in (Kind.WINDOW, Kind.SCATTER):
            viewed = value if value.op is Kind.SCATTER else value.args[0]
            base = viewed.index if viewed.op is Kind.INPUT else viewed
            steps = (*value.place.strides, value.place.offset)
            *strides, offset = (rescaled(step, self._dims.shape(base), self.shape(base)) for step in steps)
            attr = Place(tuple(strides), offset)
        shape = () if value.op is Kind.INPUT else self.shape(value)
        return node(value.op, value.dtype, *(found[arg] for arg in value.args), attr=attr, shape=shape)

    def _positions(self, value: Node) -> Node:
        """Counting goes by global indices, which makes argmax and random numbers those of one process."""
        (strides, offset), shape, labels = value.place, self.shape(value), self._dims.labels(value)
        own = tuple(0 if label in self._indices else stride for label, stride in zip(labels, strides, strict=True))
        found = window(value.args[0], shape, own, offset)
        for dim, label in enumerate(labels):
            if label and label in self._indices and strides[dim]:
                along = tuple(0 if each == dim else None for each in range(len(shape)))
                index = widened(rearranged(self._indices[label], along, shape), value.dtype)
                step = pointwise(Primitive.MUL, value.dtype, index, self.graph.add_number(strides[dim], value.dtype))
                found = pointwise(Primitive.ADD, value.dtype, found, step)
        return expanded(found, shape)

"""Cut a graph into steps: kernels, library calls, merges across ranks, and sweeps that repeat those for each block."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.extend.blocks.graphs import BlockGraph, View, WholeGraph
from meshfold.extend.blocks.lifts import ByBlas, BySelection, Lift
from meshfold.extend.blocks.sweeps import Planner, Sweep, core
from meshfold.folds import State
from meshfold.kernel.backend import Backend
from meshfold.kernel.frontend.graph import Graph, Input, Refusal
from meshfold.kernel.frontend.products import is_dot, is_for_blas, is_top
from meshfold.kernel.frontend.traced import parts_of, widened
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, in_rounds, rewrite, walk
from meshfold.kernel.ir.strides import dense_strides
from meshfold.kernel.pipeline import Pipeline, Scheduler

Typed = tuple[Node, torch.dtype]
Merge = Callable[[dict[Node, State]], dict[Node, State]]  # across the ranks that split what each fold reduces
Step = Callable[[list[Tensor], Merge], None]  # appends its results, which are further inputs of the steps after it


def is_for_library(value: Node, scheduler: Scheduler | None) -> bool:
    """A schedule by hand is for generated products."""
    return is_top(value) or (is_for_blas(value) and not scheduler)


class _Steps:
    def __init__(self, values: WholeGraph, backend: Backend, scheduler: Scheduler | None) -> None:
        self.values, self.backend, self.scheduler = values, backend, scheduler
        self.steps: list[Step] = []
        self.pipelines: list[Pipeline] = []

    def compile(self, outputs: Sequence[Typed], errors: Sequence[Refusal] = ()) -> Pipeline:
        graph = replace(self.values.graph.continued(), outputs=list(outputs), errors=list(errors))
        self.pipelines.append(pipeline := Pipeline(graph, self.backend.target, self.scheduler))
        return pipeline.load(self.backend.device) if self.backend.device else pipeline

    def computed(self, wanted: Sequence[Typed]) -> list[Node]:
        """Add a step of kernels, and give the nodes that read its results."""
        if not wanted:
            return []
        kernels = self.compile(wanted)
        self.steps.append(lambda tensors, _: tensors.extend(kernels(tensors)))
        return [*map(self.values.graph.add_input, kernels.layouts)]

    def stored(self, wanted: Sequence[Typed]) -> list[View]:
        """Bring new nodes into memory, unless they are there."""

        def found(value: Node, dtype: torch.dtype) -> View | None:
            view = self.values.in_memory(value)
            return view if view and view.layout.dtype == dtype else None

        missing = list(dict.fromkeys((core(value), dtype) for value, dtype in wanted if not found(value, dtype)))
        made = dict(zip(missing, self.computed(missing), strict=True))
        views = [
            found(value, dtype) or found(rewrite([value], {core(value): made[core(value), dtype]}.get)[0], dtype)
            for value, dtype in wanted
        ]
        return [view for view in views if view]

    def lifts(self, folds: Sequence[Node], added_to: Sequence[Node] = ()) -> list[tuple[Lift, list[View]]]:
        """For each fold, how to get this rank's state from memory."""
        lifts: list[Lift] = []
        for fold, local in zip(folds, self.values.nodes(folds), strict=True):
            if fold in self.values.known or not is_for_library(fold, self.scheduler):
                parts = (self.values.known.get(a, b) for a, b in zip(parts_of(fold), parts_of(local), strict=True))
                lifts.append(Lift(fold, [(part, part.dtype) for part in parts]))
            elif is_top(fold):
                lifts.append(BySelection(fold, local))
            else:
                lifts.append(ByBlas(fold, local, fold in added_to or self.values.crosses_ranks(fold)))
        views = iter(self.stored([each for lift in lifts for each in lift.needs]))
        return [(lift, [next(views) for _ in lift.needs]) for lift in lifts]

    def learn(self, lifts: Sequence[Lift]) -> None:
        """The last step appends their states."""
        for lift in lifts:
            shape = self.values.shape(lift.fold)
            self.values.known[lift.fold] = lift.fold
            for part, dtype in zip(parts_of(lift.fold), lift.dtypes, strict=True):
                read = self.values.graph.add_input(Input(shape, dense_strides(shape, lift.order), dtype))
                self.values.known[part] = widened(read, part.dtype)

    def prepare(self, roots: Sequence[Node]) -> None:
        """Add steps until kernels alone can compute `roots`."""

        def needs_step(value: Node) -> bool:
            is_due = value.op is Kind.FOLD and self.values.is_due(value)
            return is_due and (is_for_library(value, self.scheduler) or self.values.crosses_ranks(value))

        for folds in in_rounds(roots, needs_step, self.values.is_due):
            lifts = self.lifts(folds)

            def step(tensors: list[Tensor], merge: Merge, lifts: list[tuple[Lift, list[View]]] = lifts) -> None:
                states = merge({lift.fold: lift([x.of(tensors) for x in views]) for lift, views in lifts})
                tensors += [part.contiguous() for state in states.values() for part in state]

            self.steps.append(step)
            self.learn([lift for lift, _ in lifts])


class _Block(_Steps):
    def __init__(self, whole: _Steps, sweep: Sweep, length: int | None) -> None:
        self._graph = BlockGraph(whole.values, sweep, length)
        super().__init__(self._graph, whole.backend, whole.scheduler)
        self.prepare([arg for fold in sweep.folds for arg in fold.args])
        self.merged = {fold for fold in sweep.folds if fold in self.values.known}
        self._axes = {fold: sweep.axes[fold] for fold in sweep.folds}
        self.exits = self.lifts(sweep.folds, [fold for fold, axis in self._axes.items() if axis in fold.over.dims])

    def run(self, outer: Sequence[Tensor], merge: Merge, start: int, rows: int, states: dict[Node, State]) -> None:
        """Add the block at `start` to the states of all `rows`."""
        number = torch.full((), start, device=self.backend.device) if self._graph.counts else outer[0]
        tensors = [*outer, number, *(view.of(outer, start * stride) for view, stride in self._graph.views)]
        for step in self.steps:
            step(tensors, merge)
        for lift, views in self.exits:
            fold, operands = lift.fold, [view.of(tensors) for view in views]
            if (axis := self._axes[fold]) in fold.over.dims:
                states[fold] = lift(operands, states.get(fold))
                continue
            state, dim = lift(operands), lift.order.index(axis)
            if fold not in states:
                states[fold] = tuple(x.new_empty((*x.shape[:dim], rows, *x.shape[dim + 1 :])) for x in state)
            for whole, part in zip(states[fold], state, strict=True):
                whole.narrow(dim, start, part.shape[dim]).copy_(part)


class Swept(NamedTuple):
    sweep: Sweep
    blocks: int


class Program(_Steps):
    def __init__(self, graph: Graph, values: WholeGraph, backend: Backend, scheduler: Scheduler | None = None) -> None:
        super().__init__(values, backend, scheduler)
        roots, count = [value for value, _ in graph.outputs], len(graph.outputs) - len(graph.errors)
        planner = Planner(lambda fold: is_for_library(fold, scheduler), values.share, backend.target.device_type)
        self.sweeps: list[Swept] = []
        while sweep := planner.next_sweep(roots, values.known):
            self._add(sweep)
        self.held = [each for each in walk(roots, values.is_due) if is_for_blas(each) or each in planner.held]
        self.prepare(roots)

        outputs = list(zip(values.nodes(roots), (dtype for _, dtype in graph.outputs), strict=True))
        products = (values.known[parts_of(each)[0]] for each in list(values.known) if is_dot(each))
        fresh = {view.number: view for each in products if (view := values.in_memory(each))}
        self._ready: dict[int, View] = {}  # outputs that are products as BLAS left them
        for n, (value, dtype) in enumerate(outputs[:count]):
            made = fresh.pop(view.number, None) if (view := values.in_memory(value)) else None
            if view and made and view.layout.dtype == dtype and _spans(view.layout) == _spans(made.layout):
                self._ready[n] = view
        self._finish = self.compile([each for n, each in enumerate(outputs) if n not in self._ready], graph.errors)
        self._count = count

    def _hoist(self, leaves: Sequence[Node]) -> None:
        """Compute once what all blocks read. Numbers and positions cost nothing to make again."""
        cores = [each for each in dict.fromkeys(map(core, leaves)) if any(x.shape for x in walk([each]))]
        due = [x for x in cores if self.values.is_due(x) and not (x.op is Kind.WINDOW and not x.args[0].args)]
        self.prepare(due)
        pairs = zip(due, self.values.nodes(due), strict=True)
        local = {each: value for each, value in pairs if not self.values.in_memory(value)}
        wanted = [(x, x.narrow_dtype if x.op is Primitive.ROUND else x.dtype) for x in local.values()]
        self.values.known.update(zip(local, self.computed(wanted), strict=True))

    def _add(self, sweep: Sweep) -> None:
        self._hoist([leaf for leaf, _ in sweep.leaves])
        rows = self.values.shape(sweep.folds[0].args[0])[sweep.axes[sweep.folds[0]]]
        starts = range(0, max(rows, 1), sweep.length)
        lengths = [min(sweep.length, rows - start) if len(starts) > 1 else None for start in starts]
        blocks = {length: _Block(self, sweep, length) for length in dict.fromkeys(lengths)}
        first = blocks[lengths[0]]

        def step(tensors: list[Tensor], merge: Merge) -> None:
            states: dict[Node, State] = {}
            for start, length in zip(starts, lengths, strict=True):
                blocks[length].run(tensors, merge, start, rows, states)
            states |= merge({fold: state for fold, state in states.items() if fold not in first.merged})
            tensors += [part.contiguous() for state in states.values() for part in state]

        self.steps.append(step)
        self.learn([lift for lift, _ in first.exits])
        self.pipelines += first.pipelines
        self.sweeps.append(Swept(sweep, len(starts)))

    def __call__(self, inputs: Sequence[Tensor], merge: Merge = dict) -> Sequence[Tensor]:
        tensors = list(inputs)
        for step in self.steps:
            step(tensors, merge)
        others = iter(self._finish(tensors))
        return [self._ready[n].of(tensors).detach() if n in self._ready else next(others) for n in range(self._count)]

    def listing(self) -> str:
        """Which products are made in blocks, and which are held."""
        lines = []
        for sweep, blocks in self.sweeps:
            folds = ", ".join(type(each.over.fold).__name__ for each in sweep.folds[::-1])
            lines.append(f"{blocks} block(s) of up to {sweep.length} rows, for {folds}")
            made = (x for x in walk(sweep.folds, sweep.axes.__contains__) if x in sweep.axes and is_for_blas(x))
            lines += [f"  {_described(x)}: in blocks" for x in made if x not in sweep.folds]
        return "\n".join([*lines, *(f"{_described(each)}: held whole" for each in self.held)])


def _spans(layout: Input) -> list[tuple[int, int]]:
    return sorted(each for each in zip(layout.shape, layout.strides, strict=True) if each[0] != 1)


def _described(value: Node) -> str:
    return f"{'product' if is_dot(value) else 'value'} {[length for length in value.shape if length != 1]}"

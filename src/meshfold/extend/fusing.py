"""`meshfold.fuse`, also on DTensors: a fold along a sharded dim is cut into a kernel, a merge and another kernel."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial, reduce
from types import FunctionType
from typing import Any, SupportsIndex, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook, propagation
from meshfold.dtensor.boundary import as_meta, communicator, on_mesh
from meshfold.dtensor.crossing import Crossing
from meshfold.dtensor.plain import equality
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.extend.blocks.graphs import WholeGraph
from meshfold.extend.blocks.program import Program, is_for_library
from meshfold.extend.graph_dims import GraphDims, LocalGraph
from meshfold.folds import State, integer_holding
from meshfold.kernel.backend import Backend, Run
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.fused import TARGETS, Arguments, Returned
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.kernel.ir.strides import row_major
from meshfold.kernel.pipeline import Pipeline, Scheduler
from meshfold.kernel.user_code import Fused
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.merge import merge_across
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule


def _needs_library(graph: Graph, scheduler: Scheduler | None) -> bool:
    return any(is_for_library(each, scheduler) for each in walk(value for value, _ in graph.outputs))


class _WithLibrary(Backend):
    def compile(self, graph: Graph, scheduler: Scheduler | None = None) -> Run:
        if _needs_library(graph, scheduler):
            return Program(graph, WholeGraph(graph), self, scheduler)
        return super().compile(graph, scheduler)


class _GraphOnMesh(Op):
    runs = Runs.ALWAYS

    def __init__(self, graph: Graph, local: Backend) -> None:
        self.operands = tuple(Operand(n, each.shape, each.dtype, False) for n, each in enumerate(graph.inputs))
        self._dims, self._local = GraphDims(graph), local

    def rule(self, dtype: torch.dtype) -> Rule:
        return self._dims.rule()

    def prepare(self, context: RankContext) -> None:
        dims, splits = self._dims, context.plan.splits
        self._held = {
            label: context.held(dim, n)
            for n, labels in enumerate(context.plan.rule.inputs)
            for dim, label in enumerate(labels)
            if label and label in splits.values()
        }
        lengths = {label: held.size for label, held in self._held.items()}
        ranks = {label: context.group_splitting(label).size for label in lengths}
        longest = max((context.plan.rule.sizes[label] for label in lengths), default=0)
        self._index_dtype = integer_holding(longest)  # 64 bits would halve the lanes of each kernel that reads them
        self._program = Program(dims.graph, LocalGraph(dims, lengths, ranks, self._index_dtype), self._local)
        self._reduced = {each: dims.reduced(each) for each in dims.nodes if each.op is Kind.FOLD}

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        def merge(states: dict[Node, State]) -> dict[Node, State]:
            for mesh_dim, label in context.plan.splits.items():
                if due := [fold for fold in states if label in self._reduced[fold]]:
                    merged = merge_across([(fold.over.fold, states[fold]) for fold in due], context.comm, mesh_dim)
                    states.update(zip(due, (state for _, state in merged), strict=True))
            return states

        device = cast(torch.device, self._local.device)
        indices = (held.indices(device).to(self._index_dtype) for held in self._held.values())
        return self._program([*(x.resolve_neg().contiguous() for x in inputs), *indices], merge)


@dataclass(frozen=True)
class _MeshBackend(Backend):
    """Graphs are traced at the global size. Plain tensors count as replicated."""

    mesh: DeviceMesh
    identity: int  # of the mesh: those of different process groups can compare equal

    is_distributed = True

    @property
    def _local(self) -> Backend:
        return Backend(self.target, self.device)

    def describe(self, x: Tensor) -> Input | None:
        with hook.unhooked():
            is_on_mesh = isinstance(x, DTensor) and x.device_mesh == self.mesh and x.device == self.device
            if x.is_complex() or not (is_on_mesh or self._local.describe(x)):
                return None
            return Input(tuple(x.shape), row_major(tuple(x.shape)), x.dtype)

    def admitted(self, x: Tensor, needs_gradient: bool) -> Tensor:
        return on_mesh(x, self.mesh)

    def running(self) -> AbstractContextManager[None]:
        return propagation.plain_as_replicated()

    def around(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], work: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        results: Sequence[Tensor] = equality.around(function, tuple(inputs), {}, inputs, work)
        return results

    def compile(self, graph: Graph, scheduler: Scheduler | None = None) -> Run:
        crossings: BoundedCache[Crossing] = BoundedCache(16)
        self.target.require_compiler()

        def run(inputs: Sequence[Any]) -> Sequence[Tensor]:
            with hook.unhooked():
                if (crossing := crossings.get(key := tuple(map(dtensor.cache_key, inputs)))) is None:
                    results = [torch.empty(0, dtype=dtype) for _, dtype in graph.outputs]
                    op, count = _GraphOnMesh(graph, self._local), len(results) - len(graph.errors)
                    crossing = crossings.store(
                        key, Crossing("a fused function", op, inputs, results[:count], self.mesh)
                    )
                return crossing.run(inputs)

        return run

    def seed(self) -> Tensor:
        """That of the first rank, so that ranks need not be seeded alike."""
        everyone = Group(communicator(self.mesh), tuple(range(self.mesh.ndim)))
        return self.admitted(everyone.gather(super().seed())[0], False)


class FusedAnywhere(Fused[Arguments, Returned]):
    _kind_of_backend = _WithLibrary

    def _graph(self, args: Any, kwargs: Any) -> Graph:
        """DTensors are shown as one process would have them."""
        return super()._graph(*dispatch.tree_map_only(DTensor, as_meta, (args, kwargs)))

    def _pipelines(self, graph: Graph) -> tuple[Sequence[Pipeline], str]:
        if not _needs_library(graph, self._scheduler):
            return super()._pipelines(graph)
        program = Program(graph, WholeGraph(graph), Backend(self._target, None), self._scheduler)
        return program.pipelines, program.listing()

    def _backend(self, tensors: Sequence[Tensor]) -> Backend | None:
        plain, mesh = super()._backend(tensors), next((x.device_mesh for x in tensors if isinstance(x, DTensor)), None)
        if plain is None or mesh is None or mesh.get_coordinate() is None:
            return plain
        return _MeshBackend(plain.target, plain.device, mesh, id(mesh))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """A decorated function has lost its name to this object, which is stored by that name. Others call `fuse`."""
        name = getattr(self, "__qualname__", "")
        module = sys.modules.get(self.__module__)
        if reduce(lambda owner, part: getattr(owner, part, None), name.split("."), cast(object, module)) is self:
            if self.__module__ != "__main__" or int(protocol) < 4 or not isinstance(self._function, FunctionType):
                return name
            # cloudpickle must see the function of a script, to send its code; pickle then needs a name that finds it.
            self._function.__qualname__ = f"{name}.__wrapped__"
        target = next(name for name, each in TARGETS.items() if each is self._target)
        return partial(fuse, target=target, schedule=self._scheduler), (self._function,)


def fuse(
    fn: Callable[Arguments, Returned], *, target: str = "cpu", schedule: Scheduler | None = None
) -> Fused[Arguments, Returned]:
    """Compile a function of pointwise ops, views, reductions and products into fused kernels, with their backward.

    A large matrix product that only folds use is made one block at a time, and never held whole.

    target: "cpu", "cuda", or "cuda-emulator", which runs the CUDA text on CPU tensors.
    schedule: gets a `meshfold.kernel.Schedule` for each forward kernel on plain tensors, and shapes its loops.
        It may return NotImplemented to leave one to the automatic scheduler.

    The Python code of `fn` runs on each call, so it may read and change any state. Only its tensor ops are put off.
    """
    return FusedAnywhere(fn, target, schedule)


fuse.__module__ = "meshfold"  # for pickles

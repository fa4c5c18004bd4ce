"""`meshfold.fuse`, also on DTensors: a fold along a sharded dim is cut into a kernel, a merge and another kernel."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import FunctionType
from typing import Any, SupportsIndex, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import communicator
from meshfold.dtensor.crossing import Crossing
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.extend.graph_dims import GraphDims, LocalGraph
from meshfold.kernel.backend import Backend, Run
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.frontend.traced import parts_of
from meshfold.kernel.fused import TARGETS, Arguments, Fused, Returned
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import Node, in_rounds
from meshfold.kernel.ir.strides import row_major
from meshfold.kernel.pipeline import Scheduler
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.merge import merge_across
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule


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
        local = LocalGraph(dims, {label: held.size for label, held in self._held.items()})

        def compiled(outputs: Sequence[tuple[Node, torch.dtype]], errors: list[str]) -> Run:
            values = local.nodes([value for value, _ in outputs])
            shrunk = [(value, dtype) for value, (_, dtype) in zip(values, outputs, strict=True)]
            return self._local.compile(replace(local.graph.continued(), outputs=shrunk, errors=errors))

        def crosses_ranks(value: Node) -> bool:
            return value.op is Kind.FOLD and not dims.reduced(value).isdisjoint(self._held)

        self._steps: list[tuple[Run, list[Node]]] = []
        for folds in in_rounds((value for value, _ in dims.graph.outputs), crosses_ranks):
            parts = [part for fold in folds for part in parts_of(fold)]
            self._steps.append((compiled([(part, part.dtype) for part in parts], []), folds))
            local.known |= {part: local.add_input(local.shape(part.args[0]), part.dtype) for part in parts}
        self._finish = compiled(dims.graph.outputs, dims.graph.errors)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        device = cast(torch.device, self._local.device)
        known = [
            *(x.resolve_neg().contiguous() for x in inputs),
            *(held.indices(device) for held in self._held.values()),
        ]
        for kernels, folds in self._steps:
            parts = iter(kernels(known))
            states = {fold: tuple(next(parts) for _ in fold.over.fold.identity()) for fold in folds}
            for mesh_dim, label in context.plan.splits.items():
                if due := [fold for fold in folds if label in self._dims.reduced(fold)]:
                    merged = merge_across([(fold.over.fold, states[fold]) for fold in due], context.comm, mesh_dim)
                    states.update(zip(due, (state for _, state in merged), strict=True))
            known += [part.contiguous() for state in states.values() for part in state]
        return self._finish(known)


@dataclass(frozen=True)
class _MeshBackend(Backend):
    """Graphs are traced at the global size. Plain tensors count as replicated."""

    mesh: DeviceMesh
    identity: int  # of the mesh: those of different process groups can compare equal

    @property
    def _local(self) -> Backend:
        return Backend(self.target, self.device)

    def describe(self, x: Tensor) -> Input | None:
        with hook.unhooked():
            on_mesh = isinstance(x, DTensor) and x.device_mesh == self.mesh and x.device == self.device
            if x.is_complex() or not (on_mesh or self._local.describe(x)):
                return None
            return Input(tuple(x.shape), row_major(tuple(x.shape)), x.dtype)

    def admitted(self, x: Tensor, needs_gradient: bool) -> Tensor:
        return x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh)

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
    """Compile a function of pointwise ops, views, casts and reductions into fused kernels, with their backward.

    target: "cpu", "cuda", or "cuda-emulator", which runs the CUDA text on CPU tensors.
    schedule: gets a `meshfold.kernel.Schedule` for each forward kernel on plain tensors, and shapes its loops.
        It may return NotImplemented to leave one to the automatic scheduler.

    `fn` is traced once for each layout of its arguments, and again when a `torch.nn.Module` that it uses changes.
    It should depend on no other Python state.
    """
    return FusedAnywhere(fn, target, schedule)


fuse.__module__ = "meshfold"  # for pickles

"""Where a graph runs, and how autograd reaches its generated backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.kernel.frontend.gradient import gradient_graph, moved_by, reading
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.ir.nodes import Node
from meshfold.kernel.pipeline import Pipeline, Scheduler
from meshfold.kernel.targets.base import Target

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Backend:
    """For plain tensors on one device. With no device, any will do: the kernels are only to be read."""

    target: Target
    device: torch.device | None

    def describe(self, x: Tensor) -> Input | None:
        """None if no kernel may read `x`."""
        ordinary = (
            type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and self.device in (x.device, None)
        )
        if not ordinary or x.is_neg() or x.is_conj() or x.is_nested or dispatch.is_transformed(x):
            return None
        return Input(tuple(x.shape), x.stride(), x.dtype)

    def admitted(self, x: Tensor, needs_gradient: bool) -> Tensor:
        """A gradient is written as its tensor lies in memory, which must then have no gaps or repeats."""
        return x if not needs_gradient or dispatch.is_dense(x) else x.contiguous()

    def compile(self, graph: Graph, scheduler: Scheduler | None = None) -> Run:
        assert self.device
        return Pipeline(graph, self.target, scheduler).load(self.device)

    def seed(self) -> Tensor:
        """It stays on the device, so the host does not wait, and a CUDA graph draws a new one at each replay."""
        return torch.randint(2**63 - 1, (), device=self.device)


class _Gradient(NamedTuple):
    function: "Differentiable"
    reached: list[int]  # the inputs that its outputs are for
    read: list[int]  # the kept values that it takes last


class Differentiable:
    """The backward is compiled when it is first needed. It computes the forward's values again, but for `kept`."""

    def __init__(
        self, graph: Graph, backend: Backend, scheduler: Scheduler | None = None, kept: Sequence[Node] = ()
    ) -> None:
        self.graph, self.backend, self.kept = graph, backend, kept
        self.run = backend.compile(replace(graph, outputs=[(x, x.dtype) for x in kept] + graph.outputs), scheduler)
        self._constant: BoundedCache[list[int]] = BoundedCache(16)
        self._gradients: BoundedCache[_Gradient] = BoundedCache(16)

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        return _Recorded.apply(self, *inputs) if recorded and self.graph.outputs else self.run(inputs)[len(self.kept) :]

    def constant_outputs(self, wanted: tuple[bool, ...]) -> list[int]:
        if (found := self._constant.get(wanted)) is None:
            moved = moved_by(self.graph, wanted)
            found = self._constant.store(wanted, [n for n, (x, _) in enumerate(self.graph.outputs) if x not in moved])
        return found

    def gradient(
        self, wanted: tuple[bool, ...], given: tuple[Input | None, ...], kept: tuple[Input | None, ...]
    ) -> _Gradient:
        if (found := self._gradients.get(key := (wanted, given, kept))) is None:
            graph, reached = gradient_graph(self.graph, wanted, given)
            graph, read = reading(graph, {x: layout for x, layout in zip(self.kept, kept, strict=False) if layout})
            found = _Gradient(Differentiable(graph, self.backend), reached, [*map(self.kept.index, read)])
            self._gradients.store(key, found)
        return found


class _Recorded(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function, results = function, function.run(inputs)
        kept, outputs = results[: len(function.kept)], results[len(function.kept) :]
        constant = function.constant_outputs(ctx.needs_input_grad[1:])
        ctx.mark_non_differentiable(*(x for n, x in enumerate(outputs) if n in constant))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        backend, wanted = ctx.function.backend, ctx.needs_input_grad[1:]
        given = [g if g is None else backend.admitted(g.resolve_neg(), g.requires_grad) for g in gradients]
        layouts = tuple(g if g is None else backend.describe(g) for g in given)
        if any(g is not None and not layout for g, layout in zip(given, layouts, strict=True)):
            raise NotImplementedError("the backward of a fused function needs ordinary gradients, so no vmap")
        saved = ctx.saved_tensors
        kept = () if torch.is_grad_enabled() else saved[len(wanted) :]  # a second derivative must see how they arose
        function, reached, read = ctx.function.gradient(wanted, layouts, tuple(map(backend.describe, kept)))
        found = function([*saved[: len(wanted)], *(g for g in given if g is not None), *(kept[n] for n in read)])
        return None, *map(dict(zip(reached, found, strict=True)).get, range(len(wanted)))

"""Where a graph runs, and how autograd reaches its generated backward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, stand_ins
from meshfold._torch.saved import checkpoints
from meshfold.kernel.frontend.gradient import gradient_graph, moved_by, reading
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.kernel.ir.strides import row_major
from meshfold.kernel.pipeline import Pipeline, Scheduler
from meshfold.kernel.targets.base import Target

Run = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Backend:
    """For plain tensors on one device. With no device, any will do: the kernels are only to be read."""

    target: Target
    device: torch.device | None

    is_distributed: ClassVar[bool] = False  # whether kernels take and give DTensors

    def describe(self, x: Tensor) -> Input | None:
        """None if no kernel may read `x`."""
        ordinary = (
            type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and self.device in (x.device, None)
        )
        if not ordinary or x.is_neg() or x.is_conj() or x.is_nested or dispatch.is_transformed(x):
            return None
        return Input(tuple(x.shape), x.stride(), x.dtype)

    def running(self) -> AbstractContextManager[None]:
        """The context of a user's function, whose ops may also run one by one."""
        return nullcontext()

    def around(
        self, function: Callable[..., Any], inputs: Sequence[Tensor], work: Callable[[], Sequence[Tensor]]
    ) -> Sequence[Tensor]:
        """Run the kernels of a user's function. `inputs` are as that was given them."""
        return work()

    def admitted(self, x: Tensor, needs_gradient: bool) -> Tensor:
        """A gradient is written as its tensor lies in memory, which must then have no gaps or repeats."""
        return x if not needs_gradient or dispatch.is_dense(x) else x.contiguous()

    def compile(self, graph: Graph, scheduler: Scheduler | None = None) -> Run:
        assert self.device
        return Pipeline(graph, self.target, scheduler).load(self.device)

    def seed(self) -> Tensor:
        """It stays on the device, so the host does not wait, and a CUDA graph draws a new one at each replay."""
        return torch.randint(2**63 - 1, (), device=self.device)


class Variant(NamedTuple):
    """What may differ between two calls of the same kernels."""

    numbers: tuple[float, ...]
    by_pytorch: Run | None  # the same function as PyTorch ops, unless it draws random numbers


class _Gradient(NamedTuple):
    function: "Differentiable"
    reached: list[int]  # the inputs that its outputs are for
    read: list[int]  # the kept values that it takes last


class _Needs(NamedTuple):
    constant: list[int]  # the outputs that no wanted input affects
    saved: list[int]  # the inputs that the backward reads


class Differentiable:
    """The backward is compiled when it is first needed. It computes the forward's values again, but for `kept`."""

    def __init__(
        self, graph: Graph, backend: Backend, scheduler: Scheduler | None = None, kept: Sequence[Node] = ()
    ) -> None:
        self.graph, self.backend, self.kept = graph, backend, kept
        self._run = backend.compile(replace(graph, outputs=[(x, x.dtype) for x in kept] + graph.outputs), scheduler)
        self._needs: BoundedCache[_Needs] = BoundedCache(16)
        self._gradients: BoundedCache[_Gradient] = BoundedCache(16)

    def __call__(self, inputs: Sequence[Tensor], variant: Variant) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs) and self.graph.outputs:
            outputs: Sequence[Tensor] = _Recorded.apply(self, variant, *inputs)
            return outputs
        return self.run(inputs, variant)[len(self.kept) :]

    def run(self, inputs: Sequence[Tensor], variant: Variant) -> Sequence[Tensor]:
        self.graph.current.values = variant.numbers
        with checkpoints.unseen():
            return self._run(inputs)

    def needs(self, wanted: tuple[bool, ...]) -> _Needs:
        if (found := self._needs.get(wanted)) is None:
            moved, values = moved_by(self.graph, wanted), [x for x, _ in self.graph.outputs]
            given = [Input(x.shape, row_major(x.shape), x.dtype) if x in moved else None for x in values]
            backward, _ = gradient_graph(self.graph, wanted, given)
            read = {each.index for each in walk(x for x, _ in backward.outputs) if each.op is Kind.INPUT}
            # A plan for a mesh needs the placements of all inputs.
            saved = [n for n in range(len(wanted)) if n in read or self.backend.is_distributed]
            found = self._needs.store(wanted, _Needs([n for n, x in enumerate(values) if x not in moved], saved))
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

    def restored(self, n: int, x: Tensor) -> Tensor:
        """Input `n` as the kernels expect it in memory. A hook for saved tensors may hand it back otherwise."""
        layout = self.graph.inputs[n]
        if x.is_complex() or self.backend.describe(x) == layout:
            return x
        once = [size if stride else 1 for size, stride in zip(layout.shape, layout.strides, strict=True)]
        copy = torch.empty_strided(once, layout.strides, dtype=layout.dtype, device=self.backend.device)
        return copy.copy_(x[tuple(map(slice, once))]).expand(layout.shape)


def _gradients_by_pytorch(
    forward: Run, graph: Graph, reached: Sequence[int], outputs: Sequence[int], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    """What a generated backward gives for `tensors`: the graph's inputs, and then the gradients of these `outputs`."""
    count, is_recorded = len(graph.inputs), torch.is_grad_enabled()
    with torch.enable_grad():
        # An input that was not saved does not affect the gradients. Views keep apart those that depend on each other.
        inputs = [
            x.view_as(x)
            if x.numel()
            else torch.ones(shape, dtype=dtype, device=x.device, requires_grad=dtype.is_floating_point)
            for x, (shape, _, dtype) in zip(tensors, graph.inputs, strict=False)
        ]
        results = forward(inputs)
    pairs = [(results[n], g) for n, g in zip(outputs, tensors[count:], strict=False) if results[n].requires_grad]
    ends, gradients = [y for y, _ in pairs], [g for _, g in pairs]
    starts = [inputs[n] for n in reached]
    return torch.autograd.grad(ends, starts, gradients, create_graph=is_recorded, materialize_grads=True)


class _Recorded(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, function: Differentiable, variant: Variant, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.variant, results = function, variant, function.run(inputs, variant)
        kept, outputs = results[: len(function.kept)], results[len(function.kept) :]
        needs = function.needs(ctx.needs_input_grad[2:])
        ctx.mark_non_differentiable(*(outputs[n] for n in needs.constant if n < len(outputs)))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(x if n in needs.saved or x.is_complex() else None for n, x in enumerate(inputs)), *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, wanted, saved = ctx.function, ctx.needs_input_grad[2:], ctx.saved_tensors
        backend, (numbers, by_pytorch) = forward.backend, ctx.variant
        unread = torch.empty(0, device=backend.device)
        inputs = [unread if x is None else forward.restored(n, x) for n, x in enumerate(saved[: len(wanted)])]
        given = {n: g for n, g in enumerate(gradients) if g is not None}
        if stand_ins.is_transforming() or any(map(stand_ins.is_batched, given.values())):
            layouts: Any = dict.fromkeys(given)
        else:
            given = {n: backend.admitted(g.resolve_neg(), g.requires_grad) for n, g in given.items()}
            layouts = {n: backend.describe(g) for n, g in given.items()}
        if all(layouts.values()):
            kept = (
                () if torch.is_grad_enabled() else saved[len(wanted) :]
            )  # a second derivative must see how they arose
            described = tuple(map(layouts.get, range(len(gradients)))), tuple(map(backend.describe, kept))
            function, reached, read = forward.gradient(wanted, *described)
            by_pytorch = by_pytorch and partial(_gradients_by_pytorch, by_pytorch, forward.graph, reached, [*given])
            found = function([*inputs, *given.values(), *(kept[n] for n in read)], Variant(numbers, by_pytorch))
        elif by_pytorch:
            reached = [n for n, each in enumerate(wanted) if each]
            found = _gradients_by_pytorch(by_pytorch, forward.graph, reached, [*given], [*inputs, *given.values()])
        else:
            raise NotImplementedError("a fused function that draws random numbers takes no batched or dual gradients")
        return None, None, *map(dict(zip(reached, found, strict=True)).get, range(len(wanted)))

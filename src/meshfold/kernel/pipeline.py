"""Run all the passes for a graph, and then its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.kernel.frontend.graph import Graph, Input
from meshfold.kernel.passes.schedule import Schedule
from meshfold.kernel.passes.segment import segment
from meshfold.kernel.passes.stage import Binding, Stage, make_stage
from meshfold.kernel.targets.base import Launch, Target

Scheduler = Callable[[Schedule], object]


def _by_hand(scheduler: Scheduler | None, stage: Stage, binding: Binding, target: Target) -> Schedule | None:
    """None leaves the stage to the target's own scheduler."""
    if scheduler is None:
        return None
    schedule = Schedule(stage, binding.extents, target.on_gpu)
    return None if scheduler(schedule) is NotImplemented else schedule


class Pipeline:
    def __init__(self, graph: Graph, target: Target, scheduler: Scheduler | None = None) -> None:
        cut, dtypes = segment(graph), [each.dtype for each in graph.inputs]
        self.graph, self.segments, self._target = graph, cut.segments, target
        self.stages = [make_stage(*each, cut.buffers, dtypes, graph.numbers) for each in cut.segments]
        self.kernels = [
            target.generate(stage, binding, _by_hand(scheduler, stage, binding, target))
            for stage, binding in self.stages
        ]
        self.launches: Sequence[Launch] = ()
        self._last: tuple[tuple[float, ...], Sequence[Launch]] = (), ()
        self._buffers, self._outputs = list(cut.buffers.values()), cut.outputs
        self.layouts = [Input(x.shape, x.strides or (), x.dtype) for x in map(cut.buffers.__getitem__, cut.outputs)]

    def load(self, device: torch.device) -> "Pipeline":
        self.device = device
        self.launches = self._launches_with(self.graph.numbers)
        return self

    def _launches_with(self, numbers: Sequence[float]) -> Sequence[Launch]:
        bindings = (replace(each, scalars=tuple(numbers[n] for n in each.places)) for _, each in self.stages)
        return [self._target.load(*pair, self.device) for pair in zip(self.kernels, bindings, strict=True)]

    def _current_launches(self) -> Sequence[Launch]:
        """With the numbers of this thread's call."""
        if not (numbers := self.graph.current.values):
            return self.launches
        if (last := self._last)[0] is not numbers:
            last = self._last = numbers, self._launches_with([*numbers, *self.graph.numbers[len(numbers) :]])
        return last[1]

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [*inputs, *[self._target.allocate(buffer, self.device) for buffer in self._buffers]]
        for launch in self._current_launches():
            launch(tensors)
        outputs = [tensors[buffer] for buffer in self._outputs]
        for error, message in reversed(self.graph.errors):
            if not (failed := outputs.pop()).is_cpu:
                dispatch.assert_on_device(~failed, message)
            elif failed:
                raise error(message)
        return outputs

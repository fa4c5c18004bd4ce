"""Run all the passes for a graph, and then its kernels."""

from collections.abc import Callable, Sequence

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
        self._buffers, self._outputs = list(cut.buffers.values()), cut.outputs
        self.layouts = [Input(x.shape, x.strides or (), x.dtype) for x in map(cut.buffers.__getitem__, cut.outputs)]

    def load(self, device: torch.device) -> "Pipeline":
        pairs = zip(self.kernels, self.stages, strict=True)
        self.device, self.launches = (
            device,
            [self._target.load(kernel, binding, device) for kernel, (_, binding) in pairs],
        )
        return self

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = [*inputs, *[self._target.allocate(buffer, self.device) for buffer in self._buffers]]
        for launch in self.launches:
            launch(tensors)
        outputs = [tensors[buffer] for buffer in self._outputs]
        for error, message in reversed(self.graph.errors):
            if not (failed := outputs.pop()).is_cpu:
                dispatch.assert_on_device(~failed, message)
            elif failed:
                raise error(message)
        return outputs

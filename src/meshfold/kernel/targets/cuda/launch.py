"""What the launches on a GPU and in the emulator share."""

import ctypes
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from meshfold.kernel.passes.nest import build_nest
from meshfold.kernel.passes.schedule import Loops, Schedule
from meshfold.kernel.passes.stage import Binding, Stage
from meshfold.kernel.targets.base import Kernel, Launch, Target
from meshfold.kernel.targets.cuda.lowering import lower_for_gpu
from meshfold.kernel.targets.cuda.printer import print_cuda
from meshfold.kernel.targets.cuda.program import Geometry, GridProgram
from meshfold.kernel.targets.cuda.scheduler import Form, form_for, schedule_for_gpu


def _generate(schedule: Schedule) -> Kernel:
    loops = Loops(schedule)
    nest = build_nest(loops)
    program = lower_for_gpu(loops, nest)
    return Kernel(loops, nest, program, print_cuda(program))


@lru_cache(maxsize=1024)
def _automatic(stage: Stage, form: Form) -> Kernel:
    schedule = Schedule(stage, on_gpu=True)
    schedule_for_gpu(schedule, stage, form)
    return _generate(schedule)


class GpuTarget(Target):
    on_gpu = True

    def generate(self, stage: Stage, sizes: tuple[int, ...], schedule: Schedule | None) -> Kernel:
        return _generate(schedule) if schedule else _automatic(stage, form_for(stage, sizes))


class GpuLaunch(Launch):
    def __init__(self, kernel: Kernel, binding: Binding) -> None:
        super().__init__(kernel, binding)
        assert isinstance(kernel.program, GridProgram)
        self.geometry = Geometry.of(kernel.program, binding.extents)
        self._semaphores: dict[tuple[Hashable, int], Tensor] = {}

    @abstractmethod
    def allocate(self, size: int, dtype: torch.dtype) -> Tensor: ...

    def scratch(self, stream: Hashable) -> list[Tensor]:
        """Semaphores are zeroed once: each launch leaves them ready for the next on its stream."""
        found = []
        for n, (size, dtype, zeroed) in enumerate(self.geometry.scratch):
            if zeroed and (stream, n) not in self._semaphores:
                self._semaphores[stream, n] = self.allocate(size, dtype).zero_()
            found.append(self._semaphores[stream, n] if zeroed else self.allocate(size, dtype))
        return found

    def arguments(
        self, tensors: Sequence[Tensor], scratch: Sequence[Tensor], seed: int
    ) -> "ctypes.Array[ctypes.c_void_p]":
        """A pointer to each argument, as CUDA takes them. All are 8 bytes wide."""
        words = [*self.addresses(tensors), *(x.data_ptr() for x in scratch), *self.integers(seed)]
        values = (ctypes.c_int64 * len(words))(*words)
        places = [ctypes.addressof(each) + 8 * n for each in (values, self.reals) for n in range(len(each))]
        pointers = (ctypes.c_void_p * len(places))(*places)
        pointers.kept_alive = values  # type: ignore[attr-defined]
        return pointers

"""What the launches on a GPU and in the emulator share."""

import ctypes
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from meshfold._torch.saved import saving
from meshfold.kernel.passes.nest import build_nest
from meshfold.kernel.passes.schedule import Loops, Schedule
from meshfold.kernel.passes.stage import Binding, Stage
from meshfold.kernel.targets.base import Kernel, Launch, Target
from meshfold.kernel.targets.cuda import facts
from meshfold.kernel.targets.cuda.lowering import lower_for_gpu
from meshfold.kernel.targets.cuda.printer import print_cuda
from meshfold.kernel.targets.cuda.program import Geometry, GridProgram
from meshfold.kernel.targets.cuda.scheduler import Form, form_for, schedule_for_gpu


def _generate(schedule: Schedule, known: facts.Facts) -> Kernel:
    loops = Loops(schedule, known.whole_vectors)
    nest = build_nest(loops)
    program = lower_for_gpu(loops, nest, known.narrow_indices)
    return Kernel(loops, nest, program, print_cuda(program))


@lru_cache(maxsize=1024)
def _automatic(stage: Stage, form: Form, known: facts.Facts) -> Kernel:
    schedule = Schedule(stage, on_gpu=True)
    schedule_for_gpu(schedule, stage, form)
    return _generate(schedule, known)


def _aligned(x: Tensor) -> Tensor:
    """A copy of the memory from the first element of `x` to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).clone()


class GpuTarget(Target):
    on_gpu = True

    def generate(self, stage: Stage, binding: Binding, schedule: Schedule | None) -> Kernel:
        if schedule:
            return _generate(schedule, facts.of_schedule(schedule, stage, binding))
        return _automatic(stage, form_for(stage, binding), facts.of_automatic(stage, binding))


class GpuLaunch(Launch):
    def __init__(self, kernel: Kernel, binding: Binding) -> None:
        super().__init__(kernel, binding)
        assert isinstance(kernel.program, GridProgram)
        self.geometry = Geometry.of(kernel.program, binding.extents)
        self._semaphores: dict[tuple[Hashable, int], Tensor] = {}
        axis, accesses = kernel.loops.vector_axis(), zip(kernel.loops.stage.accesses, binding.addresses, strict=True)
        is_assumed = kernel.program.aligned and axis is not None
        self._in_vectors = {address.buffer for each, address in accesses if is_assumed and each.strides[axis or 0] == 1}

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        """Only an input can start at an odd place, as a slice may. That is rare, and costs a copy."""
        odd = [n in self._in_vectors and saving.address(x) % facts.VECTOR_BYTES for n, x in enumerate(tensors)]
        self.start([_aligned(x) if is_odd else x for x, is_odd in zip(tensors, odd, strict=True)])

    @abstractmethod
    def start(self, tensors: Sequence[Tensor]) -> None: ...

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

    def arguments(self, tensors: Sequence[Tensor], scratch: Sequence[Tensor]) -> "ctypes.Array[ctypes.c_void_p]":
        """A pointer to each argument, as CUDA takes them. Each has 8 bytes; a narrow one reads the low half."""
        words = [*self.addresses(tensors), *(x.data_ptr() for x in scratch), *self.integers]
        values = (ctypes.c_int64 * len(words))(*words)
        places = [ctypes.addressof(each) + 8 * n for each in (values, self.reals) for n in range(len(each))]
        pointers = (ctypes.c_void_p * len(places))(*places)
        pointers.kept_alive = values  # type: ignore[attr-defined]
        return pointers

"""Turn a stage into machine code, and call it on tensors."""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.kernel.passes.indexing import Lowering
from meshfold.kernel.passes.nest import build_nest
from meshfold.kernel.passes.schedule import Loops, Schedule
from meshfold.kernel.passes.segment import Buffer
from meshfold.kernel.passes.stage import Binding, Stage
from meshfold.kernel.targets.base import Kernel, Launch, Target
from meshfold.kernel.targets.cpu.printer import print_cpp
from meshfold.kernel.targets.cpu.scheduler import (
    element_bytes,
    has_short_rows,
    keeps_rows,
    schedule_for_cpu,
    vector_bytes,
)
from meshfold.kernel.targets.cpu.toolchain import Compiler, find_compiler
from meshfold.kernel.targets.memory import with_huge_pages

_FEWEST_TO_SHARE = 1 << 16  # fewer elements are done before a thread wakes up
_FEWEST_BYTES_TO_STREAM = 1 << 23  # an output this large would only push its input out of the cache

_launcher = cache(dispatch.openmp_launcher)


def _generate(stage: Stage, schedule: Schedule) -> Kernel:
    loops = Loops(schedule)
    nest, lowering = build_nest(loops), Lowering(loops)
    lowering.body(nest, lowering.root)
    program = lowering.program(element_bytes(stage))
    return Kernel(loops, nest, program, print_cpp(program))


@lru_cache(maxsize=1024)
def _automatic(stage: Stage, width: int, short_rows: bool, is_kept: bool) -> Kernel:
    return _generate(stage, schedule_for_cpu(stage, width // element_bytes(stage), short_rows, is_kept))


@lru_cache(maxsize=1024)
def _entry_point(source: str, compiler: Compiler) -> Callable[..., None]:
    function = compiler.load(source).kernel
    function.argtypes = (*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p, ctypes.c_bool)
    function.restype = None
    return function


class CpuLaunch(Launch):
    def __init__(self, kernel: Kernel, binding: Binding) -> None:
        super().__init__(kernel, binding)
        self._function = _entry_point(kernel.source, find_compiler())
        self._pointers = ctypes.c_void_p * len(kernel.program.buffers)
        self._threaded = math.prod(binding.extents) >= _FEWEST_TO_SHARE and _launcher() is not None
        stage = kernel.loops.stage
        written = (stage.accesses[access].dtype or torch.uint8 for access, _ in stage.writes)
        large = math.prod(binding.extents) * max(each.itemsize for each in written) >= _FEWEST_BYTES_TO_STREAM
        whole_lines = stage.reduced[-1] or not any(stage.reduced)  # a column reduction writes by tiles
        self._streams = large and whole_lines

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        # All threads or one: OpenMP ends and restarts threads when the size of the team changes.
        threads = torch.get_num_threads() if self._threaded else 1
        self._function(
            self._pointers(*self.addresses(tensors)),
            self.integers,
            self.reals,
            threads,
            _launcher(),
            self._streams,
        )


class Cpu(Target):
    def generate(self, stage: Stage, binding: Binding, schedule: Schedule | None) -> Kernel:
        if schedule:
            return _generate(stage, schedule)
        return _automatic(
            stage, vector_bytes(), has_short_rows(stage, binding.extents), keeps_rows(stage, binding.extents)
        )

    def load(self, kernel: Kernel, binding: Binding, device: torch.device) -> Launch:
        return CpuLaunch(kernel, binding)

    def require_compiler(self) -> None:
        _entry_point('extern "C" void kernel() {}', find_compiler())

    def allocate(self, buffer: Buffer, device: torch.device) -> Tensor:
        assert buffer.strides is not None
        tensor = with_huge_pages(torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device=device))
        return tensor.zero_() if buffer.zeroed else tensor

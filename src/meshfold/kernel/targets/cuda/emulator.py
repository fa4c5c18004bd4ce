"""Run CUDA text on CPU tensors: the host compiler builds it, unchanged, after `emulator.h`."""

import ctypes
import math
import random
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from meshfold.kernel.passes.segment import Buffer
from meshfold.kernel.passes.stage import Binding
from meshfold.kernel.targets.base import Kernel, Launch
from meshfold.kernel.targets.cpu.toolchain import Compiler, find_compiler
from meshfold.kernel.targets.cuda.launch import GpuLaunch, GpuTarget
from meshfold.kernel.targets.cuda.program import Limits
from meshfold.kernel.targets.printing import headers

_LIMITS = Limits(processors=8)
_POISON, _GUARD = 0xFF, 4096  # all ones is NaN in every float type; the guard's length is in bytes
_ENTRY = """
extern "C" const char* launch(void** given, const unsigned* shape, int shared_bytes, int cooperative, unsigned seed) {
  static void** arguments;
  arguments = given;
  emulator::run_kernel = [] { emulator::call(meshfold::kernel, arguments); };
  return emulator::run({shape[0], shape[1], shape[2]}, {shape[3], shape[4], shape[5]}, shared_bytes, cooperative, seed);
}
"""

_one_at_a_time = threading.Lock()  # the emulator's state is global


class EmulatorError(RuntimeError):
    """The kernel did something that would hang or corrupt memory on a GPU."""

    __module__ = "meshfold.kernel"


@lru_cache(maxsize=256)
def _entry_point(source: str, compiler: Compiler) -> Callable[..., bytes | None]:
    function = compiler.load(headers("cuda/emulator.h") + source + _ENTRY).launch
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_uint)
    function.restype = ctypes.c_char_p
    return function


def _poisoned(size: int, dtype: torch.dtype) -> Tensor:
    """With guard bytes on both sides."""
    memory = torch.full((size * dtype.itemsize + 2 * _GUARD,), _POISON, dtype=torch.uint8, device="cpu")
    return memory[_GUARD:-_GUARD].view(dtype)


def _guards_are_intact(x: Tensor) -> bool:
    memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage())
    return bool((memory[:_GUARD] == _POISON).all() and (memory[-_GUARD:] == _POISON).all())


class EmulatedLaunch(GpuLaunch):
    def __init__(self, kernel: Kernel, binding: Binding) -> None:
        super().__init__(kernel, binding)
        self.geometry.check(_LIMITS)
        self._function, self._orders = _entry_point(kernel.source, find_compiler()), random.Random(0)

    def allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        return _poisoned(size, dtype)

    def start(self, tensors: Sequence[Tensor]) -> None:
        geometry = self.geometry
        with _one_at_a_time:
            scratch, shape = self.scratch(None), (ctypes.c_uint * 6)(*geometry.grid, *geometry.block)
            arguments, order = self.arguments(tensors, scratch), self._orders.getrandbits(32)
            failure = self._function(arguments, shape, geometry.shared_bytes, geometry.persistent, order)
        if failure or not all(map(_guards_are_intact, scratch)):
            self._semaphores.clear()
            raise EmulatorError(failure.decode() if failure else "a thread wrote beyond a work buffer")


class Emulator(GpuTarget):
    def load(self, kernel: Kernel, binding: Binding, device: torch.device) -> Launch:
        return EmulatedLaunch(kernel, binding)

    def allocate(self, buffer: Buffer, device: torch.device) -> Tensor:
        result = super().allocate(buffer, device)
        return result if buffer.zeroed else result.fill_(math.nan if result.is_floating_point() else 85)

"""Turn a stage into machine code, and call it on tensors."""

import ctypes
import math
import mmap
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.kernel.cpu.disk_cache import load_library
from meshfold.kernel.cpu.printer import print_cpp
from meshfold.kernel.cpu.scheduler import element_bytes, schedule_for_cpu, vector_bytes
from meshfold.kernel.cpu.toolchain import Compiler
from meshfold.kernel.indexing import lower
from meshfold.kernel.nest import build_nest
from meshfold.kernel.segment import Buffer
from meshfold.kernel.stage import Binding, Stage

_FEWEST_TO_SHARE = 1 << 16  # fewer elements are done before a thread wakes up
_HUGE_PAGE = 1 << 21

_launcher = cache(dispatch.openmp_launcher)


@lru_cache(maxsize=1024)
def stage_source(stage: Stage) -> str:
    width = element_bytes(stage)
    schedule = schedule_for_cpu(stage, lanes=vector_bytes() // width)
    return print_cpp(lower(schedule, build_nest(schedule), width))


@lru_cache(maxsize=1024)
def _entry_point(source: str, compiler: Compiler) -> Callable[..., None]:
    function = load_library(source, compiler).kernel
    function.argtypes = (*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_void_p)
    function.restype = None
    return function


def pack(stage: Stage, binding: Binding) -> tuple[list[int], list[float]]:
    """The values of a program's `integers` and `reals`."""
    integers = list(binding.extents)
    for access, address in zip(stage.accesses, binding.addresses, strict=True):
        integers += [stride for stride, known in zip(address.strides, access.strides, strict=True) if known is None]
    integers += [address.offset for address in binding.addresses if address.buffer is None]
    integers += [int(number) for number in binding.scalars if not isinstance(number, float)]
    return integers, [number for number in binding.scalars if isinstance(number, float)]


class Launch:
    """A compiled stage, with all its arguments but the tensors."""

    def __init__(self, source: str, stage: Stage, binding: Binding, compiler: Compiler) -> None:
        self._function = _entry_point(source, compiler)
        integers, reals = pack(stage, binding)
        self._integers = (ctypes.c_int64 * len(integers))(*integers)
        self._reals = (ctypes.c_double * len(reals))(*reals)
        self._places = [
            (address.buffer, address.offset * access.dtype.itemsize)
            for access, address in zip(stage.accesses, binding.addresses, strict=True)
            if access.dtype and address.buffer is not None
        ]
        self._pointers = ctypes.c_void_p * len(self._places)
        self._threaded = math.prod(binding.extents) >= _FEWEST_TO_SHARE and _launcher() is not None

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        pointers = self._pointers(*[tensors[buffer].data_ptr() + offset for buffer, offset in self._places])
        # All threads or one: OpenMP ends and restarts threads when the size of the team changes.
        threads = torch.get_num_threads() if self._threaded else 1
        self._function(pointers, self._integers, self._reals, threads, _launcher())


@cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def allocate(buffer: Buffer) -> Tensor:
    """Large outputs ask for huge pages: faulting in small ones takes longer than the kernel."""
    assert buffer.strides is not None
    tensor = torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device="cpu")
    if tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, (tensor.nbytes - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor

"""Compile CUDA text with NVRTC, and launch it on PyTorch's current stream, through NVIDIA's `cuda-bindings`."""

import ctypes
import importlib
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshfold.kernel.passes.stage import Binding
from meshfold.kernel.targets import disk_cache
from meshfold.kernel.targets.base import CompilerError, Kernel, Launch
from meshfold.kernel.targets.cuda.launch import GpuLaunch, GpuTarget
from meshfold.kernel.targets.cuda.program import Limits

# Without contraction, an expression rounds alike in both passes over a tile, and as it does on the CPU.
_FLAGS = ("--std=c++17", "--fmad=false")
_OLDEST = 80  # for cp.async and the mma tile


@cache
def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise CompilerError("CUDA kernels need NVIDIA's cuda-bindings: pip install 'meshfold[cuda]'") from error


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.value:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return values[0] if len(values) == 1 else values


def compile_cubin(source: str, architecture: int) -> bytes:
    """`architecture` is 80 for sm_80. This needs no GPU."""
    nvrtc = _bindings("nvrtc")
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"meshfold.cu", 0, [], []))
    try:
        options = [each.encode() for each in (*_FLAGS, f"--gpu-architecture=sm_{architecture}")]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0].value:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CompilerError(f"NVRTC failed: {log.decode(errors='replace')[:2000]}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, architecture: int) -> bytes:
    try:
        version = _checked(_bindings("nvrtc").nvrtcVersion())
    except RuntimeError as error:
        raise CompilerError(f"CUDA kernels need NVRTC, which was not found: {error}") from error
    key = repr((version, _FLAGS, architecture)) + source
    return disk_cache.load(key, lambda path: path.write_bytes(compile_cubin(source, architecture)), Path.read_bytes)


class _Device:
    def __init__(self, index: int) -> None:
        driver = _bindings("driver")
        _checked(driver.cuInit(0))
        handle = _checked(driver.cuDeviceGet(index))
        self.context = _checked(driver.cuDevicePrimaryCtxRetain(handle))  # the one that PyTorch uses

        def attribute(name: str) -> int:
            kind = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(kind, handle)))

        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if self.architecture < _OLDEST:
            raise CompilerError(f"CUDA kernels need sm_{_OLDEST} or later, got sm_{self.architecture}")
        self.limits = Limits(
            processors=attribute("MULTIPROCESSOR_COUNT"),
            threads_each=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            blocks_each=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        )

    def __enter__(self) -> Any:
        """A thread of the autograd engine may have no current context yet."""
        _checked(_bindings("driver").cuCtxPushCurrent(self.context))
        return _bindings("driver")

    def __exit__(self, *_: object) -> None:
        _checked(_bindings("driver").cuCtxPopCurrent())


_device = cache(_Device)


@lru_cache(maxsize=1024)
def _function(source: str, device: _Device) -> Any:
    cubin = cached_cubin(source, device.architecture)
    with device as driver:
        function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), b"kernel"))
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(function, most_shared, device.limits.shared_bytes))
    return function


class CudaLaunch(GpuLaunch):
    def __init__(self, kernel: Kernel, binding: Binding, device: torch.device) -> None:
        super().__init__(kernel, binding)
        self._place, self._device, geometry = device, _device(device.index or 0), self.geometry
        geometry.check(self._device.limits)
        self._function = _function(kernel.source, self._device)
        with self._device as driver:  # only the compiled kernel knows how many registers it takes
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            each = _checked(occupancy(self._function, math.prod(geometry.block), geometry.shared_bytes))
        geometry.check_resident(each * self._device.limits.processors)

    def allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self._place)

    def start(self, tensors: Sequence[Tensor]) -> None:
        geometry, stream = self.geometry, torch.cuda.current_stream(self._place).cuda_stream
        scratch = self.scratch(stream)  # PyTorch's allocator reuses it only for later work on this stream
        arguments = self.arguments(tensors, scratch)
        with self._device as driver:
            launch = (self._function, *geometry.grid, *geometry.block, geometry.shared_bytes, driver.CUstream(stream))
            if geometry.persistent:
                _checked(driver.cuLaunchCooperativeKernel(*launch, ctypes.addressof(arguments)))
            else:
                _checked(driver.cuLaunchKernel(*launch, ctypes.addressof(arguments), 0))


class Cuda(GpuTarget):
    device_type = "cuda"

    def load(self, kernel: Kernel, binding: Binding, device: torch.device) -> Launch:
        return CudaLaunch(kernel, binding, device)

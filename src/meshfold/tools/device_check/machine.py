"""What the machine has. Nothing here runs on the GPU, so the process that writes the report cannot be poisoned."""

import importlib
import importlib.metadata
import platform
from typing import NamedTuple

import torch

from meshfold._version import __version__
from meshfold.kernel.fused import TARGETS
from meshfold.tools.launch import cores

_OLDEST_FOR_KERNELS = (8, 0)


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_bytes: int


class Machine(NamedTuple):
    device: str
    system: str
    cores: int
    gpus: list[Gpu]
    versions: dict[str, str | None]
    why_no_kernels: str | None


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _nvrtc_version() -> str:
    _, major, minor = importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
    return f"{major}.{minor}"


def _gpu(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    return Gpu(found.name, (found.major, found.minor), found.total_memory)


def probe(device: str) -> Machine:
    gpus = [_gpu(index) for index in range(torch.cuda.device_count())] if device == "cuda" else []
    versions = {
        "meshfold": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        **{package: _installed(package) for package in ("numpy", "triton", "cuda-bindings")},
        "nvrtc": None,
    }
    why_no_kernels = None
    try:
        TARGETS[device].require_compiler()
        if gpus:
            versions["nvrtc"] = _nvrtc_version()
    except Exception as error:  # each release of cuda-bindings has its own error for a missing library
        why_no_kernels = f"there is no compiler for generated kernels: {error!r}"
    if any(gpu.capability < _OLDEST_FOR_KERNELS for gpu in gpus):
        why_no_kernels = "generated kernels need sm_{}{} or later".format(*_OLDEST_FOR_KERNELS)
    return Machine(device, platform.platform(), cores(), gpus, versions, why_no_kernels)

"""What a target adds to the passes: a scheduler, a printer, and a way to run the text."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold._torch.saved import saving
from meshfold.kernel.ir.instructions import Program
from meshfold.kernel.ir.statements import Body
from meshfold.kernel.passes.schedule import Loops, Schedule
from meshfold.kernel.passes.segment import Buffer
from meshfold.kernel.passes.stage import Binding, Stage


class CompilerError(RuntimeError):
    """There is no compiler for the target, or it failed."""


class Kernel(NamedTuple):
    """A stage after each of the later passes."""

    loops: Loops
    nest: Body
    program: Program
    source: str


class Launch(ABC):
    """A compiled stage, with all its arguments but the tensors."""

    def __init__(self, kernel: Kernel, binding: Binding) -> None:
        accesses = list(zip(kernel.loops.stage.accesses, binding.addresses, strict=True))
        integers = list(binding.extents)
        for access, address in accesses:
            integers += [stride for stride, known in zip(address.strides, access.strides, strict=True) if known is None]
        integers += [address.offset for address in binding.addresses if address.buffer is None]
        integers += [number for number in binding.scalars if isinstance(number, int)]
        reals = [number for number in binding.scalars if isinstance(number, float)]
        self.integers = (ctypes.c_int64 * len(integers))(*integers)
        self.reals = (ctypes.c_double * len(reals))(*reals)
        self._places = [
            (address.buffer, address.offset * access.dtype.itemsize)
            for access, address in accesses
            if access.dtype and address.buffer is not None
        ]

    def addresses(self, tensors: Sequence[Tensor]) -> list[int]:
        return [saving.address(tensors[buffer]) + offset for buffer, offset in self._places]

    @abstractmethod
    def __call__(self, tensors: Sequence[Tensor]) -> None: ...


class Target(ABC):
    device_type = "cpu"  # of the tensors
    on_gpu = False  # whether loops can be bound to threads and blocks

    @abstractmethod
    def generate(self, stage: Stage, binding: Binding, schedule: Schedule | None) -> Kernel:
        """Without a schedule, the target chooses one."""

    @abstractmethod
    def load(self, kernel: Kernel, binding: Binding, device: torch.device) -> Launch: ...

    def require_compiler(self) -> None:  # noqa: B027
        """Raise `CompilerError` now, if a later compile is bound to."""

    def allocate(self, buffer: Buffer, device: torch.device) -> Tensor:
        assert buffer.strides is not None
        tensor = torch.empty_strided(buffer.shape, buffer.strides, dtype=buffer.dtype, device=device)
        return tensor.zero_() if buffer.zeroed else tensor

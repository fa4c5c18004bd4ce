"""A GPU kernel, and what its launch needs for given sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshfold.kernel.ir.instructions import Operand, Program, Value, known_integers
from meshfold.kernel.passes.schedule import ScheduleError


class Scratch(NamedTuple):
    """Global memory of a kernel's own: a work buffer, or with `zeroed` the semaphores, which outlive the launch."""

    buffer: Value
    size: Operand
    zeroed: bool


@dataclass(frozen=True)
class GridProgram(Program):
    """It takes a pointer for each of `scratch` after those for `buffers`."""

    grid: tuple[Operand, ...]
    block: tuple[Operand, ...]
    shared_bytes: Operand
    scratch: tuple[Scratch, ...]
    persistent: bool  # blocks wait for each other, so all must be resident at once
    aligned: bool  # it takes for granted that the tensors which it reads in vectors start at a multiple of 16 bytes
    quick_exp: bool  # the hardware's approximation is far finer than the data


class Limits(NamedTuple):
    """The defaults hold for compute capability 8.0 and later."""

    processors: int
    threads_each: int = 1536
    shared_bytes: int = 99 * 1024
    blocks_each: int = 16
    threads: int = 1024
    block: tuple[int, ...] = (1024, 1024, 64)
    grid: tuple[int, ...] = (2**31 - 1, 65535, 65535)


class Geometry(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    scratch: tuple[tuple[int, torch.dtype, bool], ...]  # the size, dtype and `zeroed` of each
    persistent: bool

    @staticmethod
    def of(program: GridProgram, extents: Sequence[int]) -> "Geometry":
        known = known_integers(program, extents)

        def value(operand: Operand) -> int:
            return known[operand] if isinstance(operand, Value) else operand

        grid, block = (tuple(max(value(each), 1) for each in dims) for dims in (program.grid, program.block))
        scratch = tuple((max(value(each.size), 1), each.buffer.dtype, each.zeroed) for each in program.scratch)
        return Geometry(grid, block, value(program.shared_bytes), scratch, program.persistent)

    def check(self, limits: Limits) -> None:
        if math.prod(self.block) > limits.threads or any(a > b for a, b in zip(self.block, limits.block, strict=True)):
            raise ScheduleError(
                f"a block of {list(self.block)} threads is beyond the device's limits, {list(limits.block)} and "
                f"{limits.threads} in all; split the loops that are bound to threads"
            )
        if any(a > b for a, b in zip(self.grid, limits.grid, strict=True)):
            raise ScheduleError(
                f"a grid of {list(self.grid)} blocks is beyond the device's limits, {list(limits.grid)}"
            )
        if self.shared_bytes > limits.shared_bytes:
            raise ScheduleError(
                f"{self.shared_bytes} bytes of shared memory are beyond the device's limit of {limits.shared_bytes}; "
                "compute at a loop further inside"
            )
        by_memory = limits.shared_bytes // max(self.shared_bytes, 1)
        self.check_resident(
            limits.processors * min(limits.threads_each // math.prod(self.block), by_memory, limits.blocks_each)
        )

    def check_resident(self, most: int) -> None:
        if self.persistent and math.prod(self.grid) > most:
            raise ScheduleError(
                f"blocks wait for each other in this kernel, so all {math.prod(self.grid)} must be resident at once, "
                f"but the device holds {most}; bind shorter loops to blocks, with split(..., most_parts=)"
            )

"""What is run, with the most informative work first."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from meshfold.tools.bench.race import Settings
from meshfold.tools.device_check import attention, checks, hot_ops, one_rank, scripts, timings
from meshfold.tools.device_check.machine import Machine
from meshfold.tools.device_check.paths import KERNELS, PYTORCH_OPS
from meshfold.tools.device_check.workers import Record, Task

# A stage may use this share of the time that is left when it starts.
SHARES = {
    "programs": 0.4,
    "attention": 0.35,
    "simulated-ranks": 0.5,
    "real-ranks": 0.3,
    "one-rank": 0.4,
    "timings": 0.85,
    "sweep": 1.0,
}

# Long, short and few rows take different kernels. Half of each row is odd, so shards are not aligned.
_LARGE_SHAPES = ((96, 50_002), (100_003, 38), (1, 4_000_006))
_LARGE_DTYPES = (torch.float32, torch.bfloat16)
_TIMED_COLUMNS, _COLUMNS_OF_ONE_RANK = 32768, 16384
_MOST_TIMED_ROWS = {"cuda": 8192, "cpu": 256}
_COPIES_WHILE_TIMING = 40  # of the float32 matrix: the eager formulas and their backward make many
_GPU_BYTES_FOR_WORKER = 3 << 30
_MOST_REAL_RANKS = 4
_ROUNDS = 5


class Entry(NamedTuple):
    label: Record  # the first fields of its record
    task: Task
    why_skipped: str | None = None


class Stage(NamedTuple):
    name: str
    entries: Sequence[Entry]
    teams: int = 1
    team_size: int = 1
    patience: float = 100  # seconds for one task, a new worker's start included


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _shrunk(shape: tuple[int, int], shrink: int) -> tuple[int, int]:
    """The longer side shrinks. Rows stay even, for the ops that halve them."""
    rows, columns = shape
    return (max(rows // shrink, 1), columns) if rows > columns else (rows, max(columns // shrink // 2, 4) * 2)


class _Entries(NamedTuple):
    machine: Machine
    ops: Sequence[str]
    shrink: int

    def _check(self, op: str, path: str, dtype: torch.dtype, size: object, task: Task) -> Entry:
        label = {"op": op, "path": path, "dtype": _name(dtype), "size": size}
        return Entry(label, task, self.machine.why_no_kernels if path == KERNELS else None)

    def samples(self, dtype: torch.dtype, is_sweep: bool = False) -> Iterator[Entry]:
        for op in sorted(self.ops, key=lambda op: op not in hot_ops.LARGE):
            for path in (PYTORCH_OPS, KERNELS):
                task = partial(checks.sample, self.machine.device, op, path, dtype, is_sweep)
                yield self._check(op, path, dtype, "sample", task)

    def large(self, shapes: Sequence[tuple[int, int]]) -> Iterator[Entry]:
        for shape in (_shrunk(each, self.shrink) for each in shapes):
            for dtype in _LARGE_DTYPES:
                for op in (op for op in hot_ops.LARGE if op in self.ops):
                    for path in (PYTORCH_OPS, KERNELS):
                        task = partial(checks.large, self.machine.device, op, path, dtype, shape, self.shrink)
                        yield self._check(op, path, dtype, list(shape), task)

    def programs(self, programs: Sequence[scripts.Program]) -> Iterator[Entry]:
        for program in programs:
            yield Entry({"op": program.name}, partial(scripts.run, self.machine.device, program))

    def attention(self) -> Iterator[Entry]:
        for case in attention.cases(self.machine.device, self.shrink) if attention.OP in self.ops else ():
            label = {"op": attention.OP, "path": f"{case.plan} on {case.kernel}", "dtype": "bfloat16"}
            task = partial(attention.run, self.machine.device, case)
            yield Entry(label | {"size": list(case.sizes), "form": case.form}, task)

    def _timed_shape(self, columns: int) -> tuple[int, int]:
        device, gpus = self.machine.device, self.machine.gpus
        rows = _MOST_TIMED_ROWS[device]
        while gpus and rows * _TIMED_COLUMNS * 4 * _COPIES_WHILE_TIMING > gpus[0].memory_bytes:
            rows //= 2
        return _shrunk((rows, columns), self.shrink)

    def _timed_paths(self) -> list[str]:
        return [PYTORCH_OPS] if self.machine.why_no_kernels else [PYTORCH_OPS, KERNELS]

    def one_rank(self) -> Iterator[Entry]:
        settings, shard = Settings(self.machine.device, _ROUNDS, self.shrink), self._timed_shape(_COLUMNS_OF_ONE_RANK)
        if ops := [op for op in one_rank.OPS if op in self.ops]:
            yield Entry({"op": "prices", "size": list(shard)}, partial(one_rank.prices, settings, shard))
        for op in ops:
            task = partial(one_rank.timing, settings, op, self._timed_paths(), shard)
            yield Entry({"op": op, "dtype": "bfloat16", "size": list(shard)}, task)

    def timings(self) -> Iterator[Entry]:
        device, shape, paths = self.machine.device, self._timed_shape(_TIMED_COLUMNS), self._timed_paths()
        for dtype in _LARGE_DTYPES:
            for op in (op for op in hot_ops.TIMED if op in self.ops):
                task = partial(timings.timing, Settings(device, _ROUNDS, self.shrink), op, paths, dtype, shape)
                yield Entry({"op": op, "dtype": _name(dtype), "size": list(shape)}, task)


def stages(
    machine: Machine,
    ops: Sequence[str],
    programs: Sequence[scripts.Program] = (),
    shrink: int = 1,
    workers: int | None = None,
) -> list[Stage]:
    entries = _Entries(machine, ops, shrink)
    fitting = [gpu.memory_bytes // _GPU_BYTES_FOR_WORKER for gpu in machine.gpus[:1]]
    workers = workers or max(min([machine.cores, *fitting]), 1)
    first = [*entries.samples(torch.float32), *entries.large(_LARGE_SHAPES[:1])]
    first.sort(key=lambda entry: entry.label["op"] not in hot_ops.LARGE)
    real_ranks = max(min(len(machine.gpus), _MOST_REAL_RANKS), 2)
    return [
        Stage("programs", list(entries.programs(programs)), team_size=scripts.RANKS),  # alone, since they are timed
        Stage("attention", list(entries.attention()), max(workers // 2 // attention.RANKS, 1), attention.RANKS),
        Stage("simulated-ranks", [*first, *entries.large(_LARGE_SHAPES[1:])], workers),
        Stage("real-ranks", first, max(workers // 2 // real_ranks, 1), real_ranks),
        Stage("one-rank", list(entries.one_rank())),  # one task at a time, with the device to itself
        Stage("timings", list(entries.timings())),
        Stage("sweep", list(entries.samples(torch.float64, is_sweep=True)), workers),
    ]

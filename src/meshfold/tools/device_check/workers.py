"""Run tasks in other processes, and outlive those that crash, hang or poison their CUDA context."""

import faulthandler
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

Record = dict[str, Any]

_LONGEST_MESSAGE = 8000  # characters
_SECONDS_TO_PRINT_STACKS = 0.3
_SECONDS_TO_DIE = 2
_SECONDS_TO_FAIL_ALIKE = 5


class Seat(NamedTuple):
    """A process's place in its team. The processes of a team run each task together, as real ranks."""

    rank: int
    size: int
    folder: Path  # which the team shares


Task = Callable[[Seat], Record]  # picklable. It has passed unless it raises or gives a verdict


def _abridged(text: str) -> str:
    """The first cause is at the start, and the last effect at the end."""
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]}\n...\n{text[-half:]}"


def described(error: BaseException) -> str:
    return _abridged("".join(traceback.format_exception(error)))


class _Answer(NamedTuple):
    record: Record
    error: str | None = None  # the traceback, if the task raised
    is_poisoned: bool = False  # its CUDA context


def _attempt(task: Task, seat: Seat) -> _Answer:
    try:
        answer = _Answer({"verdict": "passed", **task(seat)})
    except Exception as error:
        answer = _Answer({"verdict": "failed", "message": described(error)}, described(error))
        if seat.size > 1:
            return answer  # the device may never finish a collective that the others have not entered
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # other workers share the GPU
    except RuntimeError as error:
        message = f"{answer.record.get('message', '')}{described(error)}"
        return _Answer(answer.record | {"verdict": "failed", "message": message}, is_poisoned=True)
    return answer


def _serve(seat: Seat, pipe: Connection) -> None:
    os.setpgid(0, 0)  # so that its compilers can be ended with it
    log = os.open(seat.folder / f"{seat.rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):
        while True:
            task = pipe.recv()
            os.ftruncate(log, 0)
            pipe.send(_attempt(task, seat))
    os._exit(0)  # a plain exit would wait for the threads of simulated ranks


class _Team:
    def __init__(self, size: int) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._folder = tempfile.TemporaryDirectory(prefix="meshfold-", ignore_cleanup_errors=True)
        self._pipes, self._processes = [], []
        for rank in range(size):
            pipe, far_end = context.Pipe()
            process = context.Process(target=_serve, args=(Seat(rank, size, Path(self._folder.name)), far_end))
            process.start()
            far_end.close()
            self._pipes.append(pipe)
            self._processes.append(process)

    def begin(self, task: Task) -> None:
        self.started, self.awaited, self.is_usable = time.monotonic(), list(self._pipes), True
        self._answers: dict[int, _Answer] = {}  # by rank
        self._first_raised = math.inf
        for pipe in self._pipes:
            with suppress(ConnectionError):  # `outcome` finds the dead
                pipe.send(task)

    def outcome(self, patience: float) -> Record | None:
        """None while the task is running."""
        for pipe in [pipe for pipe in self.awaited if pipe.poll()]:
            try:
                answer = pipe.recv()
            except (EOFError, ConnectionError):
                (process := self._processes[self._pipes.index(pipe)]).join(_SECONDS_TO_DIE)
                return self._lost("crashed", f"the worker ended with status {process.exitcode}")
            if answer.is_poisoned:
                return self._lost("failed", answer.record["message"], answer.record)
            if answer.error:
                self._first_raised = min(self._first_raised, time.monotonic())
            self.awaited.remove(pipe)
            self._answers[self._pipes.index(pipe)] = answer
        errors = [answer.error for answer in self._answers.values()]
        if not self.awaited and len(set(errors)) == 1:  # ranks that raise alike are still in step
            records = [self._answers[rank].record for rank in sorted(self._answers)]
            return min(records, key=lambda record: record["verdict"] != "failed")
        if not self.awaited or time.monotonic() - self._first_raised > _SECONDS_TO_FAIL_ALIKE:
            return self._lost("failed", next(filter(None, errors)))
        if time.monotonic() - self.started < patience:
            return None
        for process in self._processes:
            if process.pid and process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        time.sleep(_SECONDS_TO_PRINT_STACKS)
        return self._lost("hung", f"no answer in {patience:.0f} s")

    def _lost(self, verdict: str, message: str, record: Record | None = None) -> Record:
        self.is_usable = False
        logs = sorted(Path(self._folder.name).glob("*.log"))
        output = "\n".join(_abridged(log.read_text(errors="replace")) for log in logs)
        return (record or {}) | {"verdict": verdict, "message": message, "output": output}

    def kill(self) -> None:
        for process in self._processes:
            if process.pid:
                with suppress(ProcessLookupError, PermissionError):  # it has no group yet, or no longer
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()

    def close(self) -> None:
        self.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(_SECONDS_TO_DIE)
            pipe.close()
        self._folder.cleanup()


def run_all(
    tasks: Sequence[Task], teams: int, team_size: int, deadline: float, patience: float
) -> Generator[tuple[int, Record], None, None]:
    """Start tasks in order, and give the index and record of each that began before the deadline."""
    waiting, idle, busy = deque(enumerate(tasks)), list[_Team](), dict[_Team, int]()
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < teams:
                team = idle.pop() if idle else _Team(team_size)
                busy[team], task = waiting.popleft()
                team.begin(task)
            wait([pipe for team in busy for pipe in team.awaited], timeout=0.2)
            for team in list(busy):
                if record := team.outcome(patience):
                    index, seconds = busy.pop(team), time.monotonic() - team.started
                    if team.is_usable:
                        idle.append(team)
                    else:
                        team.close()
                    yield index, record | {"seconds": round(seconds, 2)}
        for team, index in busy.items():
            yield index, {"message": "time ran out while it ran", "seconds": round(time.monotonic() - team.started, 2)}
    finally:
        for team in [*idle, *busy]:
            team.kill()  # all first, since each takes a while to give up its context
        for team in [*idle, *busy]:
            team.close()

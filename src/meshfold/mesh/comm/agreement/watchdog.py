"""A thread that tells the user what a rank is waiting in, once it has waited for a minute."""

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from meshfold._torch.stack import Call

PATIENCE = 60.0  # seconds

_WHY = (
    "That happens when only some ranks make a call on a sharded tensor, as under `if rank == 0`, when ranks take "
    "different numbers of steps, or when another rank is busy or has stopped."
)


@dataclass(slots=True)
class _Wait:
    rank: int
    call: Call
    since: float
    has_ended: Callable[[], bool]


_waits: dict[object, _Wait] = {}
_process: int | None = None  # in which the thread runs; a fork has none


def explanation(rank: int, call: Call) -> str:
    return f"meshfold: rank {rank} waits for the other ranks in {call}. {_WHY}"


def _watch() -> None:
    while True:
        now = time.monotonic()
        for key, wait in list(_waits.items()):
            if now - wait.since >= PATIENCE and _waits.pop(key, None) is wait and not wait.has_ended():
                print(explanation(wait.rank, wait.call), file=sys.stderr, flush=True)
        time.sleep(max(min((each.since for each in list(_waits.values())), default=now) + PATIENCE - now, 0))


def begin(key: object, rank: int, call: Call, has_ended: Callable[[], bool] = lambda: False) -> None:
    """This replaces the earlier wait with the same key. `has_ended` is for a wait that the host does not see end."""
    global _process
    _waits[key] = _Wait(rank, call, time.monotonic(), has_ended)
    if _process != os.getpid():
        _process = os.getpid()
        threading.Thread(target=_watch, name="meshfold watchdog", daemon=True).start()


def end(key: object) -> None:
    _waits.pop(key, None)

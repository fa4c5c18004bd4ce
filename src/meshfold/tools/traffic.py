"""Count a rank's collectives by the op and the line of the user's code that caused them."""

import json
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import NamedTuple

from meshfold._cache import BoundedCache
from meshfold._torch import groups, stack
from meshfold.mesh.plan.reports import LIBRARIES, format_bytes
from meshfold.tools.meter import Listener
from meshfold.tools.tables import table

_INSTALLED = (*LIBRARIES, "<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class _Cause(NamedTuple):
    op: str
    line: str
    implicit: bool = False


class Row(NamedTuple):
    """`implicit` marks a redistribution that one of DTensor's own ops made. `line` is empty in `by_op`."""

    op: str
    line: str
    implicit: bool
    collectives: int
    sent: int
    received: int


def _line(frames: Sequence[FrameType]) -> str:
    """The innermost line that is not in an installed package; failing that, not in PyTorch or meshfold."""
    for skipped in (_INSTALLED, LIBRARIES):
        if frame := next((each for each in frames if not each.f_code.co_filename.startswith(skipped)), None):
            return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"
    return ""


def library_frames(frames: Sequence[FrameType]) -> list[FrameType]:
    """The frames of the op that is running: up to its caller, or to the autograd engine."""

    def belongs(frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(LIBRARIES) and not stack.runs_engine(frame)

    return list(takewhile(belongs, frames))


class Traffic:
    """What this rank has moved inside a `traffic()` block. Printing it gives two tables."""

    def __init__(self) -> None:
        self._totals: dict[_Cause, tuple[int, int, int]] = {}

    def _add(self, cause: _Cause, transfer: groups.Transfer) -> None:
        count, sent, received = self._totals.get(cause, (0, 0, 0))
        self._totals[cause] = count + 1, sent + transfer.sent, received + transfer.received

    def _rows(self, key: Callable[[_Cause], _Cause]) -> list[Row]:
        grouped: dict[_Cause, list[tuple[int, int, int]]] = {}
        for cause, totals in self._totals.items():
            grouped.setdefault(key(cause), []).append(totals)
        rows = (Row(*cause, *map(sum, zip(*each, strict=True))) for cause, each in grouped.items())
        return sorted(rows, key=lambda row: -(row.sent + row.received))

    @property
    def by_line(self) -> list[Row]:
        return self._rows(lambda cause: cause)

    @property
    def by_op(self) -> list[Row]:
        return self._rows(lambda cause: cause._replace(line=""))

    @property
    def sent(self) -> int:
        return sum(row.sent for row in self.by_op)

    @property
    def received(self) -> int:
        return sum(row.received for row in self.by_op)

    def json(self) -> str:
        by_op = [{name: value for name, value in row._asdict().items() if name != "line"} for row in self.by_op]
        by_line = [row._asdict() for row in self.by_line]
        return json.dumps({"sent": self.sent, "received": self.received, "by_op": by_op, "by_line": by_line}, indent=2)

    def __str__(self) -> str:
        def cells(row: Row) -> list[str]:
            op = f"{row.op} (implicit)" if row.implicit else row.op
            return [format_bytes(row.sent), format_bytes(row.received), str(row.collectives), op, row.line]

        head, total = ["sent", "received", "collectives", "op"], sum(row.collectives for row in self.by_op)
        by_op = [*self.by_op, Row("all", "", False, total, self.sent, self.received)]
        parts = [[*head, ""], *map(cells, by_op)], [[*head, "line"], *map(cells, self.by_line)]
        return "\n\n".join(table(rows, right=range(3)) for rows in parts)


class _Recorder(Listener):
    def __init__(self, found: Traffic) -> None:
        super().__init__()
        self._found, self._nodes = found, stack.nodes_made()
        self._forward: BoundedCache[_Cause] = BoundedCache(1 << 17)  # by the number of an autograd node

    def _cause(self, unnamed: str) -> _Cause:
        frames = list(stack.outward(sys._getframe()))
        own = library_frames(frames)
        node, implicit = stack.running_node(), stack.is_implicit(own)
        op = stack.outermost_op(own)
        if node is None or op == "FSDP" or (len(own) < len(frames) and not stack.runs_engine(frames[len(own)])):
            return _Cause(op or unnamed, _line(frames), implicit)
        forward = self._forward.get(node[0], _Cause("", _line(frames)))
        return _Cause(f"{forward.op} backward" if forward.op else node[1], forward.line, implicit)

    def heard(self, transfer: groups.Transfer | None) -> None:
        if (made := stack.nodes_made()) != self._nodes and stack.running_node() is None:
            cause = self._cause("")
            for number in range(max(self._nodes, made - 64), made):
                self._forward.store(number, cause)
            self._nodes = made
        if transfer:
            self._found._add(self._cause(transfer.name), transfer)


@contextmanager
def traffic() -> Iterator[Traffic]:
    """Record this rank's collectives inside a `with` block, whoever makes them. It slows every op down."""
    with _Recorder(found := Traffic()):
        yield found

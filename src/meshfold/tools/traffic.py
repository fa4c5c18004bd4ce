"""Count a rank's collectives by the op and the line of the user's code that caused them."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch.nn import Module

from meshfold._cache import BoundedCache
from meshfold._torch import stack
from meshfold._torch.comm import groups
from meshfold._torch.stack import LIBRARIES, PACKAGES, STANDARD
from meshfold.mesh.plan.reports import format_bytes
from meshfold.tools.meter import Listener
from meshfold.tools.tables import table

_INSTALLED = (*LIBRARIES, *PACKAGES)


class _Cause(NamedTuple):
    op: str
    line: str
    implicit: bool = False
    module: str = ""


class Row(NamedTuple):
    """`implicit` marks a redistribution by one of DTensor's own ops. `line` and `module` are empty in `by_op`."""

    op: str
    line: str
    implicit: bool
    collectives: int
    sent: int
    received: int
    module: str = ""


def _line(frames: Sequence[FrameType], in_module: bool) -> str:
    """The innermost line that is not in PyTorch or meshfold. Outside a module, the user's own are preferred."""
    for skipped in (_INSTALLED, LIBRARIES)[in_module:]:
        for frame in frames:
            path = frame.f_code.co_filename
            if not (path.startswith(skipped) or (path.startswith(STANDARD) and not path.startswith(PACKAGES))):
                folders = (each + os.sep for each in (*PACKAGES, os.getcwd()) if path.startswith(each + os.sep))
                return f"{path.removeprefix(next(folders, ''))}:{frame.f_lineno}"
    return ""


def _modules(frames: Sequence[FrameType]) -> list[Module]:
    """Those that are being called, from the innermost."""
    return [each.f_locals["self"] for each in frames if stack.calls_module(each)]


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
        rows = []
        for cause, each in grouped.items():
            count, sent, received = map(sum, zip(*each, strict=True))
            rows.append(Row(cause.op, cause.line, cause.implicit, count, sent, received, cause.module))
        return sorted(rows, key=lambda row: -(row.sent + row.received))

    @property
    def by_line(self) -> list[Row]:
        return self._rows(lambda cause: cause)

    @property
    def by_op(self) -> list[Row]:
        return self._rows(lambda cause: cause._replace(line="", module=""))

    @property
    def sent(self) -> int:
        return sum(row.sent for row in self.by_op)

    @property
    def received(self) -> int:
        return sum(row.received for row in self.by_op)

    def json(self) -> str:
        by_op = [
            {name: value for name, value in row._asdict().items() if name not in ("line", "module")}
            for row in self.by_op
        ]
        by_line = [row._asdict() for row in self.by_line]
        return json.dumps({"sent": self.sent, "received": self.received, "by_op": by_op, "by_line": by_line}, indent=2)

    def __str__(self) -> str:
        def cells(row: Row) -> list[str]:
            op = f"{row.op} (implicit)" if row.implicit else row.op
            place = f"{row.line} in {row.module}" if row.module else row.line
            return [format_bytes(row.sent), format_bytes(row.received), str(row.collectives), op, place]

        head, total = ["sent", "received", "collectives", "op"], sum(row.collectives for row in self.by_op)
        by_op = [*self.by_op, Row("all", "", False, total, self.sent, self.received)]
        parts = [[*head, ""], *map(cells, by_op)], [[*head, "line"], *map(cells, self.by_line)]
        return "\n\n".join(table(rows, right=range(3)) for rows in parts)


class Recorder(Listener):
    """It knows the op and the line that are running, also in a backward."""

    def __init__(self, found: Traffic) -> None:
        super().__init__()
        self._found, self._nodes = found, stack.nodes_made()
        self._forward: BoundedCache[_Cause] = BoundedCache(1 << 17)  # by the number of an autograd node
        self._paths: WeakKeyDictionary[Module, dict[int, str]] = WeakKeyDictionary()

    def _place(self, frames: Sequence[FrameType]) -> _Cause:
        """The line, and the module by its path from the outermost. Layers that differ only in number count as one."""
        if not (modules := _modules(frames)):
            return _Cause("", _line(frames, False))
        if (root := modules[-1]) not in self._paths:
            named = root.named_modules(prefix=type(root).__name__)
            self._paths[root] = {id(each): re.sub(r"\.\d+(?=\.|$)", ".*", name) for name, each in named}
        return _Cause("", _line(frames, True), module=self._paths[root].get(id(modules[0]), type(modules[0]).__name__))

    def cause(self, unnamed: str) -> _Cause:
        # With this frame in the list there would be a cycle, which would keep the tensors of all frames alive.
        frames = list(stack.outward(sys._getframe(1)))
        own = stack.library_frames(frames)
        node, implicit = stack.running_node(), stack.is_implicit(own)
        op = stack.outermost_op(own)
        if node is None or op == "FSDP" or (len(own) < len(frames) and not stack.runs_engine(frames[len(own)])):
            return self._place(frames)._replace(op=op or unnamed, implicit=implicit)
        forward = self._forward.get(stack.node_number(node)) or self._place(frames)
        return forward._replace(op=f"{forward.op} backward" if forward.op else node.name(), implicit=implicit)

    def heard(self, transfer: groups.Transfer | None) -> None:
        if (made := stack.nodes_made()) != self._nodes and stack.running_node() is None:
            cause = self.cause("")
            for number in range(max(self._nodes, made - 64), made):
                self._forward.store(number, cause)
            self._nodes = made
        if transfer:
            self._found._add(self.cause(transfer.name), transfer)


@contextmanager
def traffic() -> Iterator[Traffic]:
    """Record this rank's collectives inside a `with` block, whoever makes them. It slows every op down."""
    with Recorder(found := Traffic()):
        yield found

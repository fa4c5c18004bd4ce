"""What each rank states to the others, and the error that follows if their statements differ."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshfold._torch import dispatch
from meshfold._torch.stack import Call
from meshfold.mesh.comm.agreement.sketch import Sketch

ERROR_TYPES = (dispatch.LinAlgError, NotImplementedError, IndexError, ValueError, RuntimeError, TypeError, OSError)

_MOST_LINES = 8
_SAME_CALLS = "Every rank must make the same calls on sharded tensors, in the same order and with the same shapes."
_SAME_TENSORS = (
    "A plain tensor beside a DTensor counts as replicated. Build weights from one seed or broadcast them, and give "
    "all ranks of the mesh the same batch."
)


@dataclass(eq=False)
class Note:
    """A plain tensor that a call has used."""

    op: str
    line: str
    tensor: str  # its dtype and shape
    sketch: Sketch
    place: str  # It tells this use from others, alike on all ranks.
    is_settled: bool = False  # It has been compared, or is in a ledger that will compare it.

    def __str__(self) -> str:
        return f"{self.op} at {self.line}" if self.line else self.op


def checksum(notes: Iterable[Note]) -> int:
    return zlib.crc32(" ".join([f"{note.op} {note.tensor} {note.sketch.checksum}" for note in notes]).encode())


def on_host(notes: Iterable[Note]) -> list[Note]:
    with dispatch.unobserved():
        return [replace(note, sketch=replace(note.sketch, values=note.sketch.values.cpu())) for note in notes]


class Statement(NamedTuple):
    call: Call
    notes: Sequence[Note]
    error: Exception | None = None  # This rank cannot go on.


def for_others(error: Exception, rank: int) -> Exception:
    """A copy that can be pickled, and says where it comes from."""
    kind = next((each for each in ERROR_TYPES if isinstance(error, each)), RuntimeError)
    origin = (
        [] if hasattr(error, "is_told") else [f"This happened on rank {rank}; any place in it counts within its shard."]
    )
    return kind("\n".join([str(error), *origin]))


def _by_rank(deeds: Mapping[int, object]) -> str:
    alike: dict[object, list[int]] = {}
    for rank, deed in deeds.items():
        alike.setdefault(deed, []).append(rank)
    lines = [f"\n  rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {deed}" for deed, ranks in alike.items()]
    return "".join(lines[:_MOST_LINES]) + "\n"


def different_calls(calls: Mapping[int, Call]) -> RuntimeError:
    are_alike = len({(call.name, call.arguments) for call in calls.values()}) == 1
    what = "have reached one call by different calls" if are_alike else "make different calls"
    return RuntimeError(f"The ranks {what}:{_by_rank(calls)}{_SAME_CALLS}")


def different_tensors(note: Note, ranks: Sequence[int], first: int) -> ValueError:
    return ValueError(
        f"{note.op} got a plain tensor, {note.tensor}, that on ranks {list(ranks)} is not the same as on rank "
        f"{first}{f', at {note.line}' * bool(note.line)}. {_SAME_TENSORS}"
    )


def _different_notes(notes: Mapping[int, Sequence[Note]]) -> Exception | None:
    first = next(iter(notes))
    for place in range(max(map(len, notes.values()))):
        used = {rank: own[place] for rank, own in notes.items() if place < len(own)}
        if len(used) < len(notes) or len({note.op for note in used.values()}) > 1:
            texts = {rank: str(used.get(rank, "none")) for rank in notes}
            return RuntimeError(f"The ranks make different calls with plain tensors:{_by_rank(texts)}{_SAME_CALLS}")

        def differs(note: Note, model: Note = used[first]) -> bool:
            own, other = note.sketch.values, model.sketch.values
            return (note.tensor, own.shape) != (model.tensor, other.shape) or bool(model.sketch.differs(own, other))

        if others := [rank for rank, note in used.items() if differs(note)]:
            return different_tensors(used[first], others, first)
    return None


def verdict(statements: Mapping[int, Statement]) -> Exception | None:
    """The error for all of these ranks, or None if their plain tensors differ only by rounding."""
    if error := next((each.error for each in statements.values() if each.error), None):
        return error
    if len({each.call.tag for each in statements.values()}) > 1:
        return different_calls({rank: each.call for rank, each in statements.items()})
    with dispatch.unobserved():
        return _different_notes({rank: each.notes for rank, each in statements.items()})

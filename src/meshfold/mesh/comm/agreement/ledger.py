"""One rank's record of what it has yet to compare with the other ranks of a process group.

Calls note their plain operands here. Before each collective the ranks exchange a header: a tag of the call that
they are in, and a checksum of their notes. If the headers are equal, the collective goes ahead. If not, the ranks
exchange their statements in full, and all raise the same error or find that only rounding differed.

An accelerator's host must not wait for a header. There statements ride on small collectives (see `riders`), and are
compared by a device-side assertion, or by the host once it reads a value and so waits anyway.

A value may be read by one rank alone, so a read cannot start a collective. Ranks that read meet in the group's store
instead, and a line at which nobody else turns up is remembered and let pass.
"""

import pickle
import struct
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from meshfold import _options
from meshfold._torch import dispatch, stack
from meshfold._torch.comm import collectives
from meshfold._torch.stack import Call
from meshfold.folds import is_accelerator
from meshfold.mesh.comm.agreement import channels, riders, statements, watchdog
from meshfold.mesh.comm.agreement.sketch import forget_sketches
from meshfold.mesh.comm.agreement.statements import Note, Statement
from meshfold.mesh.comm.bytewise import as_bytes

SECONDS_TO_MEET = 3.0

_HEADER = struct.Struct("<3I2?2x")  # the call, the notes, a value; whether it has failed, and whether data follows
_MOST_NOTES, _MOST_RIDERS, _MOST_RIDER_BYTES = 1024, 32, 1 << 24
_MOST_RIDDEN = 8192  # bytes of a collective on which a statement rides
_NO_CALL = Call("")
_TWO_THREADS = (
    "Two threads are making calls on one mesh at once, and other ranks could pair them the other way round. "
    "Make all calls on a mesh from one thread, or give each thread a mesh with process groups of its own."
)


class Splits(NamedTuple):
    """The lengths of an all-to-all, for each rank."""

    received: list[int]
    sent: list[int]


class Ledger:
    def __init__(self, group: dist.ProcessGroup, device_type: str) -> None:
        self._name, self._device_type = group.group_name, device_type  # The group itself must be free to go.
        self._ranks, self._rank = dist.get_process_group_ranks(group), dist.get_rank()
        self._is_pretence = dist.get_backend(group) == "fake"  # Its collectives give no values.
        self._as_messages = channels.passes_messages(group, device_type)
        if "gloo" in dist.get_backend(group):
            collectives.let_threads_finish_at_exit()
        self._messages: channels.Messages | None = None
        self._mailbox = channels.Mailbox(group, device_type)
        self._lock, self._clashes, self._thread = threading.Lock(), 0, threading.get_ident()
        self._notes: list[Note] = []
        self._riders: list[riders.Rider] = []
        self._digest, self._last_call = 0, _NO_CALL  # of the calls since the last statement
        self._rounds = self._seeds = 0  # All ranks count these alike.
        self._serials = Counter[str]()
        self._lines_met: dict[str, bool] = {}  # whether the others came
        self._last_met = ""
        self._device = torch.device(device_type)  # of the latest collective's data
        self._event: torch.cuda.Event | None = None
        self.collectives = 0
        self.of_graphs: list[Note] = []  # Ranks may compile at different times, so only reads compare these.
        self.backward: Call | None = None  # the one that is running, whose line autograd's threads do not know
        self.if_it_communicates: Sequence[Note] = ()

    @property
    def host_may_wait(self) -> bool:
        return not is_accelerator(self._device_type) or _options.current.check_plain or torch.is_anomaly_enabled()

    def is_open(self, calls_count: bool) -> bool:
        """Whether plain tensors have yet to be compared, or with `calls_count` anything has."""
        has_notes = self._notes or self.if_it_communicates or any(each.kinds for each in self._riders)
        return bool(has_notes or (calls_count and (self._digest or self._riders)))

    def next_place(self, line: str) -> str:
        """A name for a note, which is the same on all ranks even if some have made others on other lines."""
        self._serials[line] += 1
        return f"{line} {self._rounds} {self._serials[line]}"

    def enter(self, notes: Sequence[Note]) -> None:
        """All ranks of the group must enter notes alike."""
        self._notes += notes
        if len(self._notes) >= _MOST_NOTES:
            self.compare()

    def _is_idle(self) -> bool:
        return len(self._ranks) == 1 or dispatch.is_capturing(self._device_type)

    def _running_call(self) -> Call:
        call = stack.running_call(with_line=not (whole := self.backward))
        return Call(call.name, call.arguments, hash((call.history, whole.history)), whole.line) if whole else call

    @contextmanager
    def _communicating(self) -> Iterator[Call]:
        if not self._lock.acquire(blocking=False):
            self._clashes += 1
            raise RuntimeError(_TWO_THREADS)
        call, clashes = self._running_call(), self._clashes
        self._notes += self.if_it_communicates
        self.if_it_communicates, self.collectives = (), self.collectives + 1
        watchdog.begin(id(self), self._rank, call)
        try:
            yield call
        except RuntimeError as error:
            if not hasattr(error, "is_told"):
                error.add_note(watchdog.explanation(self._rank, call))
            raise
        finally:
            watchdog.end(id(self))
            self._lock.release()
        if clashes != self._clashes:
            raise RuntimeError(_TWO_THREADS)
        if self._device_type == "cuda" and torch.cuda.is_initialized() and not self._is_pretence:
            self._event = self._event or torch.cuda.Event()
            self._event.record()
            watchdog.begin(id(self), self._rank, call, self._event.query)

    def _take_statement(self, call: Call) -> tuple[int, list[Note]]:
        found = zlib.crc32(call.tag.to_bytes(4), self._digest), self._notes
        self._digest, self._notes, self._rounds = 0, [], self._rounds + 1
        self._last_call = _NO_CALL
        self._serials.clear()
        return found

    def _raise(self, error: Exception | None) -> None:
        if error:
            forget_sketches()  # The program may mend its tensors by writes that no version counts.
            vars(error).setdefault("is_told", set()).add(self._name)
            raise error

    def _exchange(
        self,
        call: Call,
        data: Tensor | None = None,
        lengths: Sequence[int] = (),
        value: int = 0,
        error: Exception | None = None,
    ) -> tuple[channels.Messages | None, bool]:
        """Exchange headers. Gives the messages if all ranks sent data along, and whether their `value`s are equal."""
        digest, notes = self._take_statement(call)
        if self._is_pretence:
            return None, True
        group = collectives.process_group(self._name)
        own = digest, statements.checksum(notes), value, error is not None, data is not None
        with dispatch.unobserved():
            if self._as_messages:
                self._messages = self._messages or channels.Messages(group, _HEADER.size)
                found = self._messages.exchange(group, _HEADER.pack(*own), data, lengths)
            else:
                found = channels.gather_headers(group, _HEADER.pack(*own), self._device_type)
            headers = set(map(_HEADER.unpack, found))
            if len({each[:2] for each in headers}) > 1 or any(each[3] for each in headers):
                stated: list[Any] = [None] * len(self._ranks)
                told = error and statements.for_others(error, self._rank)
                statement = Statement(call._replace(history=digest), statements.on_host(notes), told)
                dist.all_gather_object(stated, statement, group)
                self._raise(error or statements.verdict(dict(zip(self._ranks, stated, strict=True))))
        return self._messages if all(each[4] for each in headers) else None, len({each[2] for each in headers}) == 1

    def _gather(self, data: Tensor) -> Tensor:
        return collectives.all_gather(data, len(self._ranks), self._name).view(len(self._ranks), -1)

    def _ride(self, call: Call, data: Tensor) -> Tensor:
        digest, notes = self._take_statement(call)
        rows, rider = riders.carried(data, digest, call, notes, self._gather)
        self._riders.append(rider)
        if len(self._riders) >= _MOST_RIDERS or sum(each.rows.numel() for each in self._riders) > _MOST_RIDER_BYTES:
            self._assert_riders()
        return rows

    def _assert_riders(self) -> None:
        arrived, self._riders = self._riders, []
        if arrived and (arrived[0].rows.is_meta or not self._is_pretence):
            riders.assert_agreement(arrived)

    def _compare_and_carry(self, call: Call, data: Tensor, is_small: bool, splits: Splits | None) -> Tensor | None:
        """What has arrived, if the messages had room for the collective: a row for each rank, or the joined pieces."""
        # A dispatch mode, such as `traffic`, must see the collective itself.
        may_carry = self._as_messages and not dispatch.has_dispatch_modes()
        if may_carry and splits and max(splits.sent) * data.itemsize <= channels.MOST_CARRIED:
            received, sent = ([n * data.itemsize for n in each] for each in splits)
            messages, _ = self._exchange(call, as_bytes(data), sent)
            return messages.joined(received).view(data.dtype) if messages else None
        messages, _ = self._exchange(call, as_bytes(data) if may_carry and is_small else None)
        return messages.gathered(data.nbytes) if messages else None

    def run(
        self,
        collective: Callable[[], Any],
        data: Tensor,
        from_rows: Callable[[Tensor], Tensor] | None = None,
        splits: Splits | None = None,
    ) -> Any:
        """Make a collective on `data`, unless the ranks disagree.

        `from_rows` gives its result from the data of all ranks, stacked. Small data then travels with the statement.
        On gloo, so does that of an all-to-all with these `splits`.
        """
        if self._is_idle() or dispatch.is_fake(data):
            return collective()
        most = channels.MOST_CARRIED if self.host_may_wait else _MOST_RIDDEN
        is_small = from_rows is not None and 0 < data.nbytes <= most
        if data.is_meta and not self._is_pretence:  # `explain` is only asking what would be sent.
            rides = from_rows and is_small and not self.host_may_wait
            return (
                from_rows(riders.carried(as_bytes(data), 0, _NO_CALL, [], self._gather)[0])
                if from_rows and rides
                else collective()
            )
        self._device = data.device
        with self._communicating() as call:
            history = hash((call.history, data.nbytes if from_rows else 0))
            rows, sized = None, Call(call.name, call.arguments, history, call.line)
            if self.host_may_wait:
                rows = self._compare_and_carry(sized, data, is_small, splits)
            elif is_small:
                rows = self._ride(sized, as_bytes(data))
            else:
                self._digest, self._last_call = zlib.crc32(sized.tag.to_bytes(4), self._digest), call
            return collective() if rows is None else from_rows(rows) if from_rows else rows

    def compare(self, error: Exception | None = None, waits: bool = False) -> None:
        """Compare all that is open, in a collective of its own. With an `error`, the other ranks raise that too.

        Only a host that waits can learn of another's error. With `waits` it does so even on an accelerator.
        """
        if self._is_idle():
            self._notes = []
        elif waits or self.host_may_wait:
            if self._name not in getattr(error, "is_told", ()):
                with self._communicating() as call:
                    self._exchange(call, error=error)
        elif error is None:
            if self._notes or self.if_it_communicates or self._digest:
                with self._communicating() as call:
                    self._ride(call, torch.empty(0, dtype=torch.uint8, device=self._device))
            self._assert_riders()

    def of_first(self, state: Tensor) -> Tensor:
        """The first rank's `state`, which is a tensor of bytes on the host. The host waits for no device."""
        if len(self._ranks) == 1 or self._is_pretence:
            return state
        with self._communicating() as call:
            own = state.numpy().tobytes()
            if self._device_type != "cpu":
                self._seeds += 1
                found = self._mailbox.of_first(f"seed {self._seeds}", own)
                return state if found == own else torch.frombuffer(bytearray(found), dtype=torch.uint8)
            if not self._exchange(call, value=zlib.crc32(own))[1]:
                dist.broadcast(state := state.clone(), self._ranks[0], collectives.process_group(self._name))
            return state

    def start_together(self, own: list[bytes], error: Exception | None) -> list[bytes]:
        """Compare the running call, and give the first rank's `own`. The host waits for other hosts, but no device."""
        if self._is_idle() or self._is_pretence:
            return own
        with self._communicating() as call:
            self._seeds += 1
            checksum = zlib.crc32(b"".join(own))
            if self.host_may_wait:
                are_equal = self._exchange(call, value=checksum, error=error)[1]
            else:
                found = self._mailbox.exchange(f"start {self._seeds}", (checksum, Statement(call, (), error)))
                self._raise(statements.verdict({rank: x for rank, (_, x) in zip(self._ranks, found, strict=True)}))
                are_equal = all(each == checksum for each, _ in found)
            return own if are_equal else pickle.loads(self._mailbox.of_first(f"seed {self._seeds}", pickle.dumps(own)))

    def _read_riders(self) -> None:
        arrived, self._riders = self._riders, []
        for rider in (each for each in arrived if not (each.rows.is_meta or self._is_pretence)):
            if rider.have_different_calls().any():
                calls = self._meet(f"calls {self._rounds}", rider.call)
                named = dict(zip(self._ranks, calls, strict=True)) if calls else {self._rank: rider.call}
                self._raise(statements.different_calls(named))
            for notes, differs in rider.differences():
                if places := differs.T.nonzero().tolist():
                    others = [self._ranks[rank] for n, rank in places if n == places[0][0]]
                    self._raise(statements.different_tensors(notes[places[0][0]], others, self._ranks[0]))

    def _meet(self, subject: str, message: object) -> Sequence[Any] | None:
        self._mailbox.post(subject, message)
        return self._mailbox.collect(subject, SECONDS_TO_MEET)

    def before_read(
        self, doubts: Sequence[Note], with_entries: bool, is_on_host: bool, error: Exception | None
    ) -> Exception | None:
        """Compare what a value depends on, as far as the other ranks are reading it too. Gives the error to raise.

        doubts: notes that are in no ledger.
        with_entries: the value may depend on the notes in this one.
        is_on_host: if False, the value stays on its device, and only the first read at each line is checked.
        error: what another mesh dim has found.
        """
        if is_on_host and self._riders:
            with dispatch.unobserved():
                self._read_riders()
        doubts, self.of_graphs = [*self.of_graphs, *doubts], []
        notes = [*(self._notes if with_entries else ()), *doubts]
        if not (notes or (is_on_host and self._digest)) or self._is_idle() or self._is_pretence:
            return error
        line, places = stack.user_line(), zlib.crc32(" ".join(note.place for note in doubts).encode())
        subject = f"read {self._rounds} {self.collectives} {len(notes)} {places}"
        if subject == self._last_met or (line in self._lines_met and not (is_on_host and self._lines_met[line])):
            return error
        found = self._meet(subject, (self._digest, statements.checksum(notes), bool(error)))
        self._lines_met[line] = found is not None
        if found and (error or len(set(found)) > 1):
            own = Statement(self._last_call._replace(history=self._digest), statements.on_host(notes), error)
            stated = self._meet(f"{subject} in full", own) or [own] * len(self._ranks)
            if error := statements.verdict(dict(zip(self._ranks, stated, strict=True))):
                forget_sketches()
                self._notes = []
        self._last_met = "" if error else subject
        return error

    def close(self, compares: bool) -> Exception | None:
        """Meshfold is being switched off, and will see no more reads. Gives the error to raise."""
        is_own = self._thread == threading.get_ident()  # Ranks that are threads switch from a thread that is no rank.
        error = self.before_read((), True, False, None) if compares and is_own and dist.is_initialized() else None
        self._notes, self._riders = [], []
        return error


_ledgers: "WeakKeyDictionary[dist.ProcessGroup, dict[str, Ledger]]" = WeakKeyDictionary()


def ledger_of(group_name: str | None, device_type: str) -> Ledger:
    """None names the default process group."""
    group = collectives.process_group(group_name)
    known = _ledgers.setdefault(group, {})
    return known.get(device_type) or known.setdefault(device_type, Ledger(group, device_type))


def close_all(compares: bool) -> None:
    errors = [ledger.close(compares) for known in list(_ledgers.values()) for ledger in known.values()]
    if error := next(filter(None, errors), None):
        raise error

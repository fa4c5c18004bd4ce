"""Two ways for ranks to reach each other that are safe whatever call the others are in."""

import pickle
import time
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfold._torch.comm import collectives
from meshfold.mesh.comm.agreement.sockets import Sockets

MOST_CARRIED = 1 << 15  # bytes of a collective that may travel to a rank with the header

_TAG = 0x6D666C64  # of the messages, which keeps them apart from the program's own
_MOST_POSTS = 16


def passes_messages(group: dist.ProcessGroup, device_type: str) -> bool:
    return device_type == "cpu" and "gloo" in dist.get_backend(group)


def gather_headers(group: dist.ProcessGroup, header: bytes, device_type: str) -> list[bytes]:
    """The header of each rank, which has one size on all."""
    own = torch.frombuffer(bytearray(header), dtype=torch.uint8).to(device_type)
    rows = own.new_empty(group.size(), len(header))
    group.allgather([list(rows)], [own]).wait()
    return [bytes(row) for row in rows.tolist()]


class Messages:
    """A message from each rank of a gloo group to each other one. The buffers are kept, for every collective.

    gloo aborts the process if a collective's sizes differ, but a message may be shorter than its buffer. So messages
    can carry a small collective's data, before anyone knows that the ranks agree on its size.

    All ranks make this together, since those on one host then connect by sockets.
    """

    def __init__(self, group: dist.ProcessGroup, header_bytes: int) -> None:
        self._rank, size, width = group.rank(), group.size(), header_bytes + MOST_CARRIED
        arriving, self._leaving = memoryview(bytearray(size * width)), memoryview(bytearray(size * MOST_CARRIED))
        self._buffers = [arriving[at : at + width] for at in range(0, len(arriving), width)]
        with torch.inference_mode(False):
            rows = torch.frombuffer(arriving, dtype=torch.uint8).view(size, width)
            self._rows, self._data = rows.unbind(), rows[:, header_bytes:]
            self._staged = torch.frombuffer(self._leaving, dtype=torch.uint8)
        self._sockets: Sockets | None = None
        if (sockets := Sockets()).connect(self._rank, size, partial(self.exchange, group)):
            self._sockets = sockets
            weakref.finalize(group, sockets.close).atexit = False  # The program may still communicate as it exits.

    def exchange(
        self, group: dist.ProcessGroup, header: bytes, data: Tensor | None = None, lengths: Sequence[int] = ()
    ) -> list[bytes]:
        """Give the header of each rank. Each also gets all of `data`, or with `lengths` its own piece of that."""
        count = 0 if data is None else len(data)
        if data is not None:
            self._staged[:count] = data
        spans = pairwise(accumulate(lengths, initial=0)) if lengths else [(0, count)] * len(self._rows)
        messages = [header + self._leaving[start:stop] for start, stop in spans]
        self._buffers[self._rank][: len(messages[self._rank])] = messages[self._rank]
        if self._sockets:
            self._sockets.exchange(messages, self._buffers, collectives.timeout_of(group))
        else:
            self._exchange_by_gloo(group, messages)
        return [bytes(each[: len(header)]) for each in self._buffers]

    def _exchange_by_gloo(self, group: dist.ProcessGroup, messages: Sequence[bytes]) -> None:
        others = [(self._rank + distance) % len(self._rows) for distance in range(1, len(self._rows))]
        leaving = {other: torch.frombuffer(bytearray(messages[other]), dtype=torch.uint8) for other in others}
        receiving = [group.recv([self._rows[other]], other, _TAG) for other in others]
        for work in [*[group.send([each], other, _TAG) for other, each in leaving.items()], *receiving]:
            work.wait()

    def gathered(self, count: int) -> Tensor:
        """A row with the data of each rank's last message."""
        return self._data[:, :count].clone(memory_format=torch.contiguous_format)

    def joined(self, lengths: Sequence[int]) -> Tensor:
        """The data of the last messages, in the order of the ranks."""
        return torch.cat([self._data[rank, :length] for rank, length in enumerate(lengths)])


class Mailbox:
    """Messages in the group's store. Unlike a collective, they need no device, and a rank can give up on them."""

    def __init__(self, group: dist.ProcessGroup, device_type: str) -> None:
        self._store: Any = dist.PrefixStore(f"meshfold {device_type}", collectives.store_of(group))  # type: ignore[attr-defined]
        self._rank, self._size, self._posted = group.rank(), group.size(), deque[str]()

    def _keys(self, subject: str) -> list[str]:
        return [f"{subject} {rank}" for rank in range(self._size)]

    def post(self, subject: str, message: object) -> None:
        self._store.set(key := self._keys(subject)[self._rank], pickle.dumps(message))
        if key not in self._posted:
            self._posted.append(key)
        if len(self._posted) > _MOST_POSTS:
            self._store.delete_key(self._posted.popleft())

    def collect(self, subject: str, seconds: float) -> Sequence[Any] | None:
        """Every rank's message, or None if some rank has not posted one in time."""
        keys, started = self._keys(subject), time.monotonic()
        while not self._store.check(keys):
            if (waited := time.monotonic() - started) > seconds:
                return None
            time.sleep(waited / 8)
        return [pickle.loads(each) for each in self._store.multi_get(keys)]

    def exchange(self, subject: str, message: object) -> Sequence[Any]:
        """Every rank's message, however long that takes, up to the store's timeout."""
        self.post(subject, message)
        return [pickle.loads(each) for each in self._store.multi_get(self._keys(subject))]

    def of_first(self, subject: str, message: bytes) -> bytes:
        """The first rank's message. That rank does not wait."""
        keys = self._keys(subject)
        if self._rank == 0:
            self._store.multi_set(keys[1:], [message] * (self._size - 1))
            return message
        found: bytes = self._store.get(keys[self._rank])
        self._store.delete_key(keys[self._rank])
        return found

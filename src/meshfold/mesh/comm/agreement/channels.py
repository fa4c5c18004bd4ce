"""Two ways for ranks to reach each other that are safe whatever call the others are in."""

import pickle
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfold._torch.comm import collectives

MOST_CARRIED = 8192  # bytes of a collective that may travel with the header

_TAG = 0x6D666C64  # of the messages, which keeps them apart from the program's own
_MOST_POSTS = 16


def passes_messages(group: dist.ProcessGroup, device_type: str) -> bool:
    return device_type == "cpu" and "gloo" in dist.get_backend(group)


def exchange(group: dist.ProcessGroup, header: Tensor, data: Tensor | None, as_messages: bool) -> Tensor:
    """Give a row of bytes for each rank: its header, which has one size on all, and then any data that it sent.

    gloo aborts the process if a collective's sizes differ, but a message may be shorter than its buffer. So messages
    can carry a small collective's data, before anyone knows that the ranks agree on its size.
    """
    rank, size = group.rank(), group.size()
    rows = header.new_empty(size, len(header) + MOST_CARRIED * as_messages)
    if not as_messages:
        group.allgather([list(rows)], [header]).wait()
        return rows
    buffers = rows.unbind()
    own = torch.cat([header] if data is None else [header, data], out=buffers[rank][:0])
    others = [(rank + distance) % size for distance in range(1, size)]
    receiving = [group.recv([buffers[other]], other, _TAG) for other in others]
    for work in [*[group.send([own], other, _TAG) for other in others], *receiving]:
        work.wait()
    return rows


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

    def of_first(self, subject: str, message: bytes) -> bytes:
        """The first rank's message. That rank does not wait."""
        keys = self._keys(subject)
        if self._rank == 0:
            self._store.multi_set(keys[1:], [message] * (self._size - 1))
            return message
        found: bytes = self._store.get(keys[self._rank])
        self._store.delete_key(keys[self._rank])
        return found

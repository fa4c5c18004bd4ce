"""A bounded dictionary for caches on hot paths."""

import threading
from collections.abc import Hashable
from typing import TypeVar

Entry = TypeVar("Entry")


class BoundedCache(dict[Hashable, Entry]):
    """Drops its oldest entry when full. Unlike an LRU cache, a hit costs one plain `dict.get`."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._lock = threading.Lock()

    def store(self, key: Hashable, entry: Entry) -> Entry:
        with self._lock:
            if len(self) >= self.capacity:
                del self[next(iter(self))]
            self[key] = entry
        return entry

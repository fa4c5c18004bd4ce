"""Caches for hot paths."""

import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeVar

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


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """As in `functools`, but without the lock that Python 3.11 takes, which costs more than most of the values."""

        def __init__(self, compute: Callable[[object], object]) -> None:
            self.compute, self.name, self.__doc__ = compute, compute.__name__, compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            value = instance.__dict__[self.name] = self.compute(instance)
            return value

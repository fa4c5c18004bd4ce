"""Notice a write to a copy that was not carried back: one through `to_local()`, or inside a compiled graph.

Carrying it back later would be a collective that only some ranks may know of. So using the base raises instead.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor

armed: set[int] = set()  # the id of each live tripwire
_by_base: "weakref.WeakKeyDictionary[UntypedStorage, set[Tripwire]]" = weakref.WeakKeyDictionary()


class Tripwire:
    """On one copy, and on the local tensors that it has lent out. Once tripped, it outlives the copy."""

    def __init__(self, copy: DTensor, bases: Sequence[DTensor]) -> None:
        self._counters: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}
        self.extend_to(copy)
        listed = [_by_base.setdefault(dtensor.local_of(base).untyped_storage(), set()) for base in bases]
        for wires in listed:
            wires.add(self)
        weakref.finalize(dtensor.local_of(copy).untyped_storage(), self._retire, listed).atexit = False
        armed.add(id(self))
        weakref.finalize(self, armed.remove, id(self))

    def extend_to(self, x: Tensor) -> None:
        if not self.is_tripped() and (counter := dtensor.version_counter(x)) is not None:
            self._counters[id(x)] = counter
            self.reset()

    def reset(self) -> None:
        self._versions = dtensor.versions(self._counters)

    def is_tripped(self) -> bool:
        return self._versions != dtensor.versions(self._counters)

    def _retire(self, listed: Sequence[set["Tripwire"]]) -> None:
        if not self.is_tripped():
            for wires in listed:
                wires.remove(self)


def check(x: DTensor) -> None:
    storage = dtensor.storage(x)
    if storage is not None and any(wire.is_tripped() for wire in tuple(_by_base.get(storage, ()))):
        raise RuntimeError(
            f"a piece of a sharded dim of this tensor of shape {list(dtensor.shape(x))} was written to through "
            "to_local() or in a compiled function, which cannot reach the tensor. "
            "Write to the piece as a DTensor, outside the graph, or clone() it first."
        )

"""Copies that stand in for views.

A piece of a sharded dim lies on other ranks than the same elements of its base, so it cannot be a view. It
remembers where it came from instead. A write to it is carried back at once, and after a write to the base it
is read again when it is next used.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dtensor, hook, spellings
from meshfold.dtensor import pending, tripwires
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import View

_READS_NO_DATA = frozenset(
    {"__get__", "__hash__", "__len__", "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point"}
    | {"is_inference", "ndimension", "nelement", "numel", "size", "stride"}
)


@dataclass
class _Origin:
    base: DTensor
    view: View
    copy: "weakref.ref[DTensor]"
    storage: "weakref.ref[torch.UntypedStorage]"
    rebuild: Callable[[torch.UntypedStorage], DTensor]
    tripwire: tripwires.Tripwire
    base_stamp: Hashable = None
    own_version: int = 0

    def _carry(self, work: Callable[[DTensor], None]) -> None:
        """If the copy is gone, only detached views of it are left, which autograd need not follow."""
        if (copy := self.copy()) is not None:
            return work(copy)
        with torch.no_grad():
            return work(self.rebuild(cast(torch.UntypedStorage, self.storage())))

    def read_again(self) -> None:
        self._carry(lambda copy: _overwrite(copy, self.view.read(self.base)))

    def write_back(self) -> None:
        self._carry(lambda copy: _overwrite(self.base, self.view.write(self.base, copy)))

    def mark_current(self) -> None:
        self.base_stamp = _stamp(self.base)
        self.own_version = 0 if (copy := self.copy()) is None else dtensor.version(copy)
        self.tripwire.reset()


alive: dict[int, _Origin] = {}  # by the id of the copy's storage, which its views share
_writes: "weakref.WeakKeyDictionary[torch.UntypedStorage, int]" = weakref.WeakKeyDictionary()  # to each base


def _origin(x: Tensor) -> _Origin | None:
    return alive.get(id(dtensor.storage(x))) if isinstance(x, DTensor) else None


def _with_its_bases(x: DTensor) -> list[DTensor]:
    return [x, *_with_its_bases(origin.base)] if (origin := _origin(x)) else [x]


def _stamp(x: DTensor) -> Hashable:
    """Changes with each write to `x` or its bases. Versions miss those through `.data` and in inference mode."""
    origin, writes = _origin(x), _writes.setdefault(dtensor.local_of(x).untyped_storage(), 0)
    return dtensor.version(x), writes, origin and _stamp(origin.base)


def admit(name: str) -> None:
    """Call before making a copy: a compiled graph would not carry writes back."""
    if torch.compiler.is_compiling():
        compiling.leave_frame(name)


def make(name: str, base: DTensor, view: View) -> Tensor:
    admit(name)
    return remember(view.read(base), base, view)


def remember(copy: Tensor, base: DTensor, view: View) -> Tensor:
    assert isinstance(copy, DTensor)
    storage = dtensor.local_of(copy).untyped_storage()
    tripwire = tripwires.Tripwire(copy, _with_its_bases(base))
    origin = _Origin(base, view, weakref.ref(copy), weakref.ref(storage), dtensor.rebuilder(copy), tripwire)
    origin.mark_current()
    alive[id(storage)] = origin
    weakref.finalize(storage, alive.pop, id(storage))
    return copy


def _overwrite(target: DTensor, value: Tensor) -> None:
    with hook.unhooked():
        pending.overwrite(target, cast(DTensor, value))


def _refresh(origin: _Origin) -> None:
    if origin.base_stamp != _stamp(origin.base):
        origin.read_again()
        origin.mark_current()


def _was_written(x: DTensor) -> None:
    if (storage := dtensor.local_of(x).untyped_storage()) in _writes:
        _writes[storage] += 1
    if origin := _origin(x):
        origin.mark_current()  # or using the copy below would refresh it
        origin.write_back()
        _was_written(origin.base)
        origin.mark_current()


def watch(function: hook.Function, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
    """`run` the call such that copies among its arguments act as views."""
    if (name := getattr(function, "__name__", "")) in _READS_NO_DATA or torch.compiler.is_compiling():
        return run()
    given = [x for x in arguments.tensors_in(*args, *kwargs.values()) if isinstance(x, DTensor)]
    for x in given:
        tripwires.check(x)
    used = [(x, origin) for x in given if (origin := _origin(x))]
    written = [x for x in arguments.tensors_in(*spellings.written(function, args, kwargs)) if isinstance(x, DTensor)]
    for x, origin in used:
        _refresh(origin)
        if name == "to_local":
            origin.tripwire.extend_to(dtensor.local_of(x))
    result = run()
    for x, origin in used:
        copy = origin.copy()
        if copy is not None and dtensor.version(copy) != origin.own_version and not any(x is each for each in written):
            written.append(x)
    # A write to one piece must not make its neighbour, written by the same call, look stale.
    origins = [origin for x in written if (origin := _origin(x))]
    for origin in origins:
        origin.tripwire.reset()
    for x in written:
        _was_written(x)
        for origin in origins:
            origin.base_stamp = _stamp(origin.base)
    return result

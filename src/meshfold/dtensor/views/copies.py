"""Copies that stand in for views.

A piece of a sharded dim lies on other ranks than the same elements of its base, so it cannot share their memory.
To autograd it is a view all the same. Only its data is kept in step here, below autograd: a write to it is carried
back at once, and after a write to the base it is read again when it is next used.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, dtensor, hook, patches, spellings, watched
from meshfold.dtensor.boundary import in_order, memory_order
from meshfold.dtensor.views.chains import Chain
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import View

alive: set[int] = set()  # the id of each copy, and of each loan of one's local tensor
carrying = ContextVar("carrying", default=False)  # which goes on when meshfold is off


_LINKS_KEPT = 2


class _Path(NamedTuple):
    """The views that lead from a base to a tensor."""

    before: "_Path | None"
    last: View

    def views(self) -> list[View]:
        found, path = [], cast(_Path | None, self)
        while path:
            found.append(path.last)
            path = path.before
        return found[::-1]


@dataclass
class _Storage:
    """Of a base."""

    writes: int = 0  # autograd counts none through `.data` or in inference mode
    lent: dict[int, tuple[Tensor, int]] = field(default_factory=dict)  # of copies' local tensors: their versions
    own_locals: dict[int, Tensor] = field(default_factory=dict)  # the version counters of those that the user has got
    earlier_local_writes: int = 0  # through local tensors that are gone

    @property
    def local_writes(self) -> int:
        return self.earlier_local_writes + sum(map(dtensor.version, tuple(self.own_locals.values())))

    def follow(self, local: Tensor) -> None:
        """Count the writes through a local tensor of the base, or of a true view of it."""
        is_new = type(local) is Tensor and id(local) not in self.own_locals
        if is_new and (counter := dtensor.version_counter(local)) is not None:
            self.own_locals[key := id(local)] = counter
            self.earlier_local_writes -= dtensor.version(counter)
            weakref.finalize(local, self._retire, key).atexit = False

    def _retire(self, key: int) -> None:
        self.earlier_local_writes += dtensor.version(self.own_locals.pop(key))


_storages: "weakref.WeakKeyDictionary[UntypedStorage, _Storage]" = weakref.WeakKeyDictionary()
lending: "weakref.WeakKeyDictionary[UntypedStorage, _Storage]" = weakref.WeakKeyDictionary()


@contextmanager
def below_autograd() -> Iterator[None]:
    before = carrying.set(True)
    try:
        with dispatch.below_autograd():
            yield
    finally:
        carrying.reset(before)


class _Copy:
    def __init__(self, data: DTensor, base: DTensor, path: _Path, read_from: Tensor) -> None:
        self.data, self.base, self.path = data, base, path
        self.storage = _storages.setdefault(dtensor.storage(base), _Storage())
        if isinstance(root := dtensor.base_of(read_from), DTensor) and not watched.is_marked(root):
            self.storage.follow(dtensor.local_of(root))  # The user may hold the tensor that `from_local` was given.
        self.stamp = self._now(read_from)
        self.source: weakref.ref[_Copy] | None = None  # the copy that this one was cut from
        self.locals: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # its own, and its views'
        self.places: dict[int, tuple[Any, ...]] = {}  # where those lay in the memory that they have let go of
        self.is_lent, self._lease = False, patches.lease()
        alive.add(id(self))
        weakref.finalize(self, alive.discard, id(self))

    def watching(self, x: DTensor, path: _Path) -> DTensor:
        self.locals.update({id(each): each for each in map(dtensor.local_of, (x, self.data))})
        return watched.watch(x, _Alias(self, path))

    def cut_from(self, source: "_Copy") -> None:
        """Autograd keeps every link of a chain of views alive. Those that lie far back need not keep their data."""
        self.source, far = weakref.ref(source), cast(_Copy | None, source)
        for _ in range(_LINKS_KEPT):
            far = far.source() if far and far.source else None
        if far and not dispatch.is_recording():
            far.let_go()

    def _now(self, x: Tensor, coming: int = 0) -> Hashable:
        """`x` is the base or any view of it: they share one version."""
        return dtensor.version(x) + (coming and not x.is_inference()), self.storage.writes, self.storage.local_writes

    def let_go(self) -> None:
        """Of its memory, until it is next used."""
        self.stamp = None
        if not (self.places or self.is_lent):
            self.nbytes = dtensor.storage(self.data).nbytes()
            self.places = {key: (x.storage_offset(), x.shape, x.stride()) for key, x in self.locals.items()}
            for x in list(self.locals.values()):
                x.set_(torch.UntypedStorage(0, device=x.device), 0, (0,), (1,))

    def _take_memory(self) -> None:
        memory = torch.UntypedStorage(self.nbytes, device=self.data.device)
        for key, local in self.locals.items():
            local.set_(memory, *self.places[key])
        self.places = {}

    def before_read(self, used: Tensor) -> None:
        if self.stamp != (now := self._now(used)):
            self.stamp, x = now, cast(Tensor, self.base)
            with below_autograd():
                if self.places:
                    self._take_memory()
                for view in self.path.views():
                    x = view.read(x)
                dtensor.local_of(self.data).copy_(dtensor.local_of(cast(DTensor, x)))

    def after_write(self, used: Tensor, uncounted: bool = False) -> None:
        """`uncounted` says that autograd has yet to count this write."""
        views, tensors = self.path.views(), [cast(Tensor, self.base)]
        with below_autograd():
            for view in views[:-1]:
                tensors.append(view.read(tensors[-1]))
            for view, base, new in reversed([*zip(views, tensors, [*tensors[1:], self.data], strict=True)]):
                if view.write:
                    view.write(base, new)
        for key in self.storage.lent.keys() & self.locals.keys():
            self.storage.lent[key] = (counter := self.storage.lent[key][0]), dtensor.version(counter)
        self.storage.writes += 1
        self.stamp = self._now(used, uncounted)


@dataclass
class _Alias:
    """The watcher of a copy, or of a true view of one."""

    copy: _Copy
    path: _Path
    chain: Chain | None = None

    def before_read(self, x: Tensor) -> None:
        self.copy.before_read(x)

    def after_write(self, x: Tensor) -> None:
        self.copy.after_write(x)


def restrided(x: Tensor, strides: tuple[int, ...]) -> DTensor:
    """With the strides of one process's view. Those decide whether a later reshape is a view too."""
    assert isinstance(x, DTensor)
    like = torch.empty_strided(x.shape, strides, device="meta")
    spec = dtensor.make_spec(x.device_mesh, x.placements, x.shape, strides, x.dtype, dtensor.strided_means_order(x))
    return dtensor.wrap(in_order(dtensor.local_of(x), memory_order(like)), spec)


def _extended(path: _Path | None, views: Sequence[View]) -> _Path:
    for view in views:
        path = _Path(path, view)
    return cast(_Path, path)


def as_view(base: DTensor, data: DTensor, views: Sequence[View], copy: DTensor | None) -> DTensor:
    """`data`, which `views` have made from `base`, as the result of a view op.

    `copy` is what the first of them gave, unless that is a true view.
    """
    result = dtensor.wrap_as_view(base, dtensor.local_of(data), watched.plain_spec(data))
    if copy is None:
        return result
    owner = _Copy(dtensor.alias(copy), dtensor.alias(base), _Path(None, views[0]), base)
    return owner.watching(result, _extended(None, views))


def continued(base: DTensor, data: DTensor, view: View) -> DTensor:
    """`data`, which `view` has made from the data of the copy `base`, as a view of that copy's own base."""
    result = dtensor.wrap_as_view(base, dtensor.local_of(data), watched.plain_spec(data))
    if (known := watched.watcher(base)) is None:
        return result
    owner: _Copy = known.copy
    views = [view]
    if new := watched.watcher(data):
        views = new.path.views()
        owner = _Copy(new.copy.data, owner.base, _extended(known.path, new.copy.path.views()), base)
        owner.cut_from(known.copy)
    return owner.watching(result, _extended(known.path, views))


def run(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """An op other than a view, among whose arguments are copies."""
    given = arguments.tensors_in(*args, *kwargs.values())
    for x in given:
        if alias := watched.watcher(x):
            alias.before_read(x)
    plain = [dtensor.alias(cast(DTensor, x)) if watched.is_marked(x) else x for x in given]
    plain_args, plain_kwargs = arguments.replaced(args, kwargs, plain)
    result = op(*plain_args, **plain_kwargs)
    for x in arguments.tensors_in(*spellings.written(op, args, kwargs)):
        if alias := watched.watcher(x):
            alias.copy.after_write(x, uncounted=True)
    originals = {id(new): old for new, old in zip(plain, given, strict=True)}
    return dispatch.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result) if dispatch.mutates(op) else result


def lend(x: DTensor, local: Tensor) -> Tensor:
    """Hand the user `local`, which shares its memory with this rank's part of `x`, and notice writes through it.

    After a write to a base, its copies are read again. A write to a copy cannot be carried back, since only some ranks
    may know of it, and so makes the next use of the base raise.
    """
    if type(local) is not Tensor or local.layout != torch.strided or dispatch.is_recording():
        return local
    if is_uncounted := local.is_inference():
        local = dtensor.counting_writes(local)
    counted = local if is_uncounted else dtensor.local_of(x)
    if not (alias := watched.watcher(x)):
        _storages.setdefault(dtensor.storage(x), _Storage()).follow(counted)
    else:
        storage, alias.copy.is_lent = alias.copy.storage, True
        lending[dtensor.storage(alias.copy.base)] = storage
        if id(counted) not in storage.lent and (counter := dtensor.version_counter(counted)) is not None:
            storage.lent[id(counted)] = counter, dtensor.version(counter)
            alive.add(id(counter))
            weakref.finalize(counter, alive.discard, id(counter))
            weakref.finalize(local.untyped_storage(), _settle_loan, storage, id(counted)).atexit = False
    return local


def _settle_loan(storage: _Storage, key: int) -> None:
    counter, version = storage.lent[key]
    if dtensor.version(counter) == version:
        del storage.lent[key]


def _refuse_if_write_was_missed(x: DTensor) -> None:
    storage = lending.get(dtensor.storage(x))
    if storage and any(dtensor.version(counter) != version for counter, version in tuple(storage.lent.values())):
        raise RuntimeError(
            f"a piece of a sharded dim of this tensor of shape {list(dtensor.shape(x))} was written to through "
            "to_local(), which cannot reach the tensor. Write to the piece as a DTensor, or clone() it first."
        )


def watch(function: hook.Function, args: Args, kwargs: Kwargs, work: Callable[[], Any]) -> Any:
    """Make a call while copies are alive, and count its writes to their bases."""
    written = [x for x in arguments.tensors_in(*spellings.written(function, args, kwargs)) if isinstance(x, DTensor)]
    if written and compiling.is_active() and any(watched.watcher(y) for x in written for y in compiling.real_inputs(x)):
        compiling.leave_frame("it writes to a piece of a sharded dim")
    if lending and getattr(function, "__name__", "") != "__get__":
        for x in arguments.tensors_in(*args, *kwargs.values()):
            if isinstance(x, DTensor):
                _refuse_if_write_was_missed(x)
    result = work()
    for x in written:
        if storage := _storages.get(dtensor.storage(x)):
            storage.writes += 1
    return result

"""Replace attributes of PyTorch, and put them back."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any, ClassVar

Patch = AbstractContextManager[Any]

_ABSENT = object()


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a class, a module or an instance. An inherited one shows through again afterwards."""
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Replace a function or a method by `wrapper`, which gets the original as its first argument."""
    stock = getattr(owner, name)
    return replacing(owner, name, wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs)))


class Stack:
    """Patches that are installed and removed together."""

    def __init__(self, patches: Callable[[], Iterable[Patch]]) -> None:
        self._patches = patches
        self._installed: ExitStack | None = None

    @property
    def is_installed(self) -> bool:
        return self._installed is not None

    def install(self) -> None:
        if self._installed is None:
            with ExitStack() as stack:
                for patch in self._patches():
                    stack.enter_context(patch)
                self._installed = stack.pop_all()

    def remove(self) -> None:
        installed, self._installed = self._installed, None
        if installed:
            installed.close()


class Lease:
    """While one is alive, the patches below autograd stay installed, even after `disable()`."""

    latest: ClassVar[Callable[[], "Lease | None"]] = lambda: None
    on_end: ClassVar[Callable[[], None]] = lambda: None


def lease() -> Lease:
    """Keep the result for as long as a backward or a copy may need the dispatcher's patches."""
    if (found := Lease.latest()) is None:
        Lease.latest = weakref.ref(found := Lease(), lambda _: Lease.on_end())
    return found


def is_leased() -> bool:
    return Lease.latest() is not None

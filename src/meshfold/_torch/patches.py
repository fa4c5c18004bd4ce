"""Replace attributes of PyTorch, and put them back."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import update_wrapper, wraps
from types import MethodType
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


class _Alias:
    """It equals the method that it stands for, because `__torch_function__` gets it, and tables must still find it."""

    def __init__(self, method: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        update_wrapper(self, method)
        self._method, self._wrapper = method, wrapper

    def __get__(self, instance: object, owner: object = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._method, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._method == (other._method if isinstance(other, _Alias) else other)

    def __hash__(self) -> int:
        return hash(self._method)


def wrapping_overridable(owner: type, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Like `wrapping`, for a method that `__torch_function__` may be asked about."""
    return replacing(owner, name, _Alias(getattr(owner, name), wrapper))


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


def _end_lease(_: object, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
    if not is_exiting():  # By then this module's names may be gone.
        Lease.on_end()


def lease() -> Lease:
    """Keep the result for as long as a backward or a copy may need the dispatcher's patches."""
    if (found := Lease.latest()) is None:
        Lease.latest = weakref.ref(found := Lease(), _end_lease)
    return found


def is_leased() -> bool:
    return Lease.latest() is not None

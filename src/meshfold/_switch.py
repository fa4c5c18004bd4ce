"""Turn meshfold on and off, for the whole process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from meshfold._torch import compat, hook, sharded
from meshfold.mesh import gathers
from meshfold.ops import calls, copies, legacy, pending, table

_switching = threading.Lock()
_enabled = False


def enable(strict: bool = False) -> None:
    """Run ops along sharded dims of DTensors as folds. Call it on every rank; calling it again only sets `strict`.

    An op that has to move a whole operand warns once, or with `strict` raises `GatherError`.
    """
    global _enabled
    with _switching:
        if not _enabled:
            compat.require()
            hook.install(table.handlers(), pending.shown, copies.watch, copies.alive)
            legacy.install()
        _enabled, gathers.strict = True, bool(strict)


def disable() -> None:
    """Put DTensor back as it was. Results computed before keep their backward."""
    global _enabled
    with _switching:
        hook.uninstall()
        sharded.uninstall()
        calls.clear_cache()
        _enabled = gathers.strict = False


@contextmanager
def enabled(strict: bool = False) -> Iterator[None]:
    """`enable` for the length of a `with` block, after which the earlier state returns."""
    was_enabled, was_strict = _enabled, gathers.strict
    enable(strict)
    try:
        yield
    finally:
        if was_enabled:
            enable(was_strict)
        else:
            disable()

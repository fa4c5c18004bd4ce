"""Turn meshfold on and off, for the whole process."""

import importlib
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from meshfold import ops
from meshfold._torch import compat
from meshfold.dtensor import keys, sharded_tensor, table
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.planner import NOTABLE_BYTES

for _family in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_family.name)  # which declares its ops

_switching = threading.Lock()
_enabled = False


def enable(strict: bool = False, *, gather_limit: int = NOTABLE_BYTES) -> None:
    """Run ops along sharded dims of DTensors as folds. Call it on every rank; calling it again only sets the options.

    An op that has to move a whole operand warns once, or with `strict` raises `GatherError`. With `strict`, so does
    one of DTensor's own ops that gathers or reshards a tensor of more than `gather_limit` bytes.
    """
    global _enabled
    if not gather_limit >= 0:
        raise ValueError(f"enable needs gather_limit to be a number of bytes, at least 0; got {gather_limit}")
    with _switching:
        if not _enabled:
            compat.require()
            table.install()
            sharded_tensor.install()
        _enabled, reports.strict, reports.limit = True, bool(strict), gather_limit


def disable() -> None:
    """Put DTensor back as it was. Results computed before keep their backward."""
    global _enabled
    with _switching:
        table.uninstall()
        sharded_tensor.uninstall()
        keys.clear_caches()
        _enabled = reports.strict = False


@contextmanager
def enabled(strict: bool = False, *, gather_limit: int = NOTABLE_BYTES) -> Iterator[None]:
    """`enable` for the length of a `with` block, after which the earlier state returns."""
    was_enabled, was_strict, old_limit = _enabled, reports.strict, reports.limit
    enable(strict, gather_limit=gather_limit)
    try:
        yield
    finally:
        if was_enabled:
            enable(was_strict, gather_limit=old_limit)
        else:
            disable()

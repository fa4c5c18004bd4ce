"""Turn meshfold on and off, for the whole process."""

import importlib
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from meshfold import ops
from meshfold._torch import compat, compiling, hook
from meshfold.dtensor import keys, plain, sharded_tensor, table
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.planner import NOTABLE_BYTES

for _family in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_family.name)  # which declares its ops

_switching = threading.Lock()
_options: dict[str, Any] | None = None  # of the last `enable`, while that holds
_hook: dict[str, Any] | None = None  # while the net is in place
_borrowers = 0


def options() -> dict[str, Any]:
    return dict(_options or {})


def _set_hook() -> None:
    """As the options and the borrowers want it."""
    global _hook
    if _options is None and not _borrowers:
        hook.uninstall()
    elif not hook.is_installed():
        if _hook is None:
            compat.require()
            _hook = table.prepare()
        hook.install(_hook)
    chosen = _options or {}
    plain.set_options(bool(_borrowers or chosen.get("replicate_plain")), bool(chosen.get("check_plain")))


@contextmanager
def borrowed() -> Iterator[None]:
    """As if enabled with `replicate_plain`. Unlike `enabled`, it is quick, keeps all plans, and suits threads."""
    global _borrowers
    try:
        with _switching:
            _borrowers += 1
            _set_hook()
        yield
    finally:
        with _switching:
            _borrowers -= 1
            _set_hook()


def enable(
    strict: bool = False, *, gather_limit: int = NOTABLE_BYTES, replicate_plain: bool = False, check_plain: bool = False
) -> None:
    """Run ops along sharded dims of DTensors as folds. Call it on every rank; calling it again only sets the options.

    An op that has to move a whole operand warns once, or with `strict` raises `GatherError`. With `strict`, so does
    one of DTensor's own ops that gathers or reshards a tensor of more than `gather_limit` bytes.

    With `replicate_plain`, a plain tensor that meets a DTensor counts as replicated, and its gradient is plain.
    `check_plain` then compares each such tensor among the ranks, which is slow, and raises ValueError if they differ.
    """
    global _options, _hook
    if check_plain and not replicate_plain:
        raise ValueError("enable needs replicate_plain=True for check_plain")
    if not gather_limit >= 0:
        raise ValueError(f"enable needs gather_limit to be a number of bytes, at least 0; got {gather_limit}")
    with _switching:
        if _options is None:
            compat.require()
            hook.uninstall()
            _hook = None
            compiling.forget_graphs()
            sharded_tensor.install()
        reports.strict, reports.limit = bool(strict), gather_limit
        _options = {"strict": strict, "gather_limit": gather_limit}
        _options |= {"replicate_plain": replicate_plain, "check_plain": check_plain}
        _set_hook()


def disable() -> None:
    """Put DTensor back as it was. Results computed before keep their backward."""
    global _options, _hook
    with _switching:
        if _options is not None:
            compiling.forget_graphs()
        table.uninstall()
        sharded_tensor.uninstall()
        keys.clear_caches()
        _options, _hook, reports.strict = None, None, False
        _set_hook()


@contextmanager
def enabled(
    strict: bool = False, *, gather_limit: int = NOTABLE_BYTES, replicate_plain: bool = False, check_plain: bool = False
) -> Iterator[None]:
    """`enable` for the length of a `with` block, after which the earlier state returns."""
    earlier = _options
    enable(strict, gather_limit=gather_limit, replicate_plain=replicate_plain, check_plain=check_plain)
    try:
        yield
    finally:
        if earlier is None:
            disable()
        else:
            enable(**earlier)

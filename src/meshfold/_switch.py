"""Turn meshfold on and off, for the whole process."""

import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

from meshfold import ops
from meshfold._options import NOTABLE_BYTES, Options
from meshfold.dtensor import patches

for _family in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(_family.name)  # which declares its ops


def enable(
    strict: bool = False, *, gather_limit: int = NOTABLE_BYTES, replicate_plain: bool = False, check_plain: bool = False
) -> None:
    """Make ops along the sharded dims of DTensors exact and cheap, in the whole process. Call it on every rank.

    Calling it again only sets the options.

    strict: raise `GatherError` where an op has to move a whole operand. Otherwise that is a `GatherWarning`.
    gather_limit: with `strict`, the bytes of the largest tensor that one of DTensor's own ops may gather or reshard.
    replicate_plain: a plain tensor that meets a DTensor counts as replicated, and its gradient is plain.
    check_plain: plain tensors that differ between ranks raise `ValueError` at the call that uses them. Otherwise they
        raise it later, before a result is read. This makes the host wait at each such call, and is for debugging.
    """
    options = Options(bool(strict), gather_limit, bool(replicate_plain), bool(check_plain))
    patches.switch(options, patches.serves_models())


def disable() -> None:
    """Put DTensor back as it was. Results computed before keep their backward."""
    patches.switch(None, serves_models=False)


@contextmanager
def enabled(
    strict: bool = False, *, gather_limit: int = NOTABLE_BYTES, replicate_plain: bool = False, check_plain: bool = False
) -> Iterator[None]:
    """`enable` for the length of a `with` block, after which the earlier state returns."""
    earlier = patches.chosen(), patches.serves_models()
    enable(strict, gather_limit=gather_limit, replicate_plain=replicate_plain, check_plain=check_plain)
    try:
        yield
    except BaseException:
        patches.switch(*earlier, is_failing=True)
        raise
    patches.switch(*earlier)

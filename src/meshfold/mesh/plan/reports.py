"""Tell the user when an op has to move a whole operand."""

import math
import sys
import warnings
from collections.abc import Iterator, Sequence

from meshfold import _options
from meshfold._cache import BoundedCache
from meshfold._options import NOTABLE_BYTES
from meshfold._torch.stack import LIBRARIES
from meshfold.mesh.comm import reshard
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.planner import Gather


class GatherError(RuntimeError):
    """Under `strict=True`, an op would have to move a whole operand."""


class GatherWarning(UserWarning):
    """An op has to move a whole operand."""


GatherError.__module__ = GatherWarning.__module__ = "meshfold"

_warned: BoundedCache[bool] = BoundedCache(4096)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def describe(op: str, gathers: Sequence[Gather], sources: Sequence[Layout], names: Sequence[str] | None) -> str:
    first = gathers[0]
    source = sources[first.operand]
    mesh_dim = repr(names[first.mesh_dim]) if names else first.mesh_dim
    return (
        f"{op} of {source} needs {first.reason}, but it is {source.placements[first.mesh_dim]!r} on mesh dim "
        f"{mesh_dim} (this sends {format_bytes(sum(gather.sent for gather in gathers))})."
    )


def _levels_to_user() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame, level = frame.f_back, level + 1
    return level


def report(description: str, advice: str = "Shard it another way, or redistribute it yourself") -> None:
    if _options.current.strict:
        raise GatherError(f"{description} {advice}, or drop strict=True.")
    if description not in _warned:
        _warned.store(description, True)
        warnings.warn(f"{description} {advice}.", GatherWarning, stacklevel=_levels_to_user())


def undone(source: Layout, target: Layout) -> Iterator[Gather]:
    for step in reshard.steps(source.settled(), target.settled()):
        if isinstance(step, reshard.Recut) and step.undone:
            dim, cuts = step.undone
            reason = f"dim {dim} {'sharded another way' if step.made and step.made[0] == dim else 'whole'}"
            yield Gather(0, cuts[-1].mesh_dim, step.received * math.prod(source.mesh_shape), reason)


def report_move(op: str, source: Layout, target: Layout, comm: Communicator) -> None:
    """For a move that no plan has priced. It counts if it leaves a mesh dim without shards."""
    lost = source.sharding_mesh_dims - target.sharding_mesh_dims
    if lost and source.nbytes >= NOTABLE_BYTES:
        report(describe(op, list(undone(source, target)), [source], comm.dim_names))


def check_implicit(op: str, source: Layout, target: Layout, names: Sequence[str] | None) -> None:
    """Called before one of DTensor's own ops redistributes an operand. Finishing a `Partial` sum is no gather."""
    if (
        _options.current.strict
        and source.nbytes > _options.current.gather_limit
        and (found := list(undone(source, target)))
    ):
        description = describe(f"{op}, which is DTensor's own op,", found, [source], names)
        raise GatherError(f"{description} Redistribute it yourself, raise gather_limit, or drop strict=True.")

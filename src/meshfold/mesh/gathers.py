"""Tell the user when an op has to move a whole operand."""

import os
import sys
import warnings
from collections.abc import Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh

from meshfold._cache import BoundedCache
from meshfold.mesh.layout import Layout
from meshfold.mesh.planner import Gather


class GatherError(RuntimeError):
    """Under `strict=True`, an op would have to move a whole operand."""


class GatherWarning(UserWarning):
    """An op has to move a whole operand."""


GatherError.__module__ = GatherWarning.__module__ = "meshfold"

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(torch.__file__) + os.sep)

strict = False
_warned: BoundedCache[bool] = BoundedCache(4096)


def format_bytes(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def describe(op: str, gathers: Sequence[Gather], sources: Sequence[Layout], mesh: DeviceMesh) -> str:
    first = gathers[0]
    source = sources[first.operand]
    mesh_dim = repr(mesh.mesh_dim_names[first.mesh_dim]) if mesh.mesh_dim_names else first.mesh_dim
    return (
        f"{op} of {source} needs {first.reason}, but it is {source.placements[first.mesh_dim]!r} on mesh dim "
        f"{mesh_dim} (this sends {format_bytes(sum(gather.sent for gather in gathers))})."
    )


def _levels_to_user() -> int:
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    return level


def report(description: str) -> None:
    advice = "Shard it another way, or redistribute it yourself"
    if strict:
        raise GatherError(f"{description} {advice}, or drop strict=True.")
    if description not in _warned:
        _warned.store(description, True)
        warnings.warn(f"{description} {advice}.", GatherWarning, stacklevel=_levels_to_user())

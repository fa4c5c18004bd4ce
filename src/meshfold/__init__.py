"""Exact, low-traffic ops along the sharded dims of a DTensor. Only the names listed here are public."""

from meshfold._switch import disable, enable, enabled
from meshfold.kernel import fuse
from meshfold.mesh.gathers import GatherError, GatherWarning

__all__ = ["GatherError", "GatherWarning", "disable", "enable", "enabled", "fuse"]

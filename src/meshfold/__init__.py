"""Exact, low-traffic ops along the sharded dims of a DTensor. Only the names listed here are public."""

from meshfold._switch import disable, enable, enabled
from meshfold._version import __version__
from meshfold.kernel import fuse
from meshfold.mesh.gathers import GatherError, GatherWarning
from meshfold.tools.verify import VerificationError, verify

__all__ = [
    "GatherError",
    "GatherWarning",
    "VerificationError",
    "__version__",
    "disable",
    "enable",
    "enabled",
    "fuse",
    "verify",
]

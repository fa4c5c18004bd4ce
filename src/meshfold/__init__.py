"""Exact, low-traffic ops along the sharded dims of a DTensor. Only the names listed here are public."""

from meshfold import hf, kernel, ops
from meshfold._across import across
from meshfold._switch import disable, enable, enabled
from meshfold._version import __version__
from meshfold.dtensor.files.arrays import from_array, store
from meshfold.extend.fusing import fuse
from meshfold.extend.rules import rule
from meshfold.folds import Fold, RuleError
from meshfold.mesh.plan.reports import GatherError, GatherWarning
from meshfold.model.wrap import shard_input
from meshfold.tools.explain import explain
from meshfold.tools.memory import imagined_mesh
from meshfold.tools.traffic import traffic
from meshfold.tools.verify import VerificationError, verify

__all__ = [
    "Fold",
    "GatherError",
    "GatherWarning",
    "RuleError",
    "VerificationError",
    "__version__",
    "across",
    "disable",
    "enable",
    "enabled",
    "explain",
    "from_array",
    "fuse",
    "hf",
    "imagined_mesh",
    "kernel",
    "ops",
    "rule",
    "shard_input",
    "store",
    "traffic",
    "verify",
]

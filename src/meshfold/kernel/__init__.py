"""The kernel compiler. It knows tensors and folds, and nothing of meshes.

The passes, in order: `trace`, `segment`, `stage`, `schedule`, `nest`, `indexing`, and a target's printer.
"""

from meshfold.kernel.fused import fuse

__all__ = ["fuse"]

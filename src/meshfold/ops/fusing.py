"""Stored pickles of fused functions name this module, so it must stay. Only `pickle` imports it."""

from meshfold.extend.fusing import FusedAnywhere

__all__ = ["FusedAnywhere"]

"""The fold algebra: data shrinks to a state, states merge associatively, a last step finishes.

Each fold is written once, in PyTorch ops. The kernel compiler traces those ops for tiles and
threads; the mesh runs them as they are for ranks. On an accelerator, each names ATen's kernels that do the same.
"""

from meshfold.folds.base import Block, Dims, Fold, RuleError, State, TensorBlock, TypedFold, kept_shape, merge_stacked
from meshfold.folds.library import is_accelerator, reusing, uses_library
from meshfold.folds.precision import compute_dtype, integer_holding, is_low_precision, may_defer_sum, state_dtype
from meshfold.folds.ranking import Best, Extreme, TopK
from meshfold.folds.totals import Dot, LogSumExp, Owned, PartialWelford, Product, Sum, Surprise, Welford

__all__ = [
    "Best",
    "Block",
    "Dims",
    "Dot",
    "Extreme",
    "Fold",
    "LogSumExp",
    "Owned",
    "PartialWelford",
    "Product",
    "RuleError",
    "State",
    "Sum",
    "Surprise",
    "TensorBlock",
    "TopK",
    "TypedFold",
    "Welford",
    "compute_dtype",
    "integer_holding",
    "is_accelerator",
    "is_low_precision",
    "kept_shape",
    "may_defer_sum",
    "merge_stacked",
    "reusing",
    "state_dtype",
    "uses_library",
]

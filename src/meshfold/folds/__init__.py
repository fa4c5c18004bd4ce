"""The fold algebra: data shrinks to a state, states merge associatively, a last step finishes.

Each fold is written once, in PyTorch ops. The kernel compiler traces those ops for tiles and
threads; the mesh runs them as they are for ranks.
"""

from meshfold.folds.base import Block, Dims, Fold, RuleError, State, TensorBlock, kept_shape, merge_stacked
from meshfold.folds.precision import compute_dtype, integer_holding, is_low_precision, may_defer_sum, state_dtype
from meshfold.folds.ranking import Best, Extreme, TopK
from meshfold.folds.totals import LogSumExp, Owned, PartialWelford, Product, Sum, Surprise, Welford

__all__ = [
    "Best",
    "Block",
    "Dims",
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
    "Welford",
    "compute_dtype",
    "integer_holding",
    "is_low_precision",
    "kept_shape",
    "may_defer_sum",
    "merge_stacked",
    "state_dtype",
]

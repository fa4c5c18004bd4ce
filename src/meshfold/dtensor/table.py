"""The table of every Python callable that meshfold takes over."""

from functools import cache, partial
from types import ModuleType

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls, in_place, pending
from meshfold.engine.op import REGISTRY
from meshfold.ops import recipes
from meshfold.ops.fused import library
from meshfold.ops.index import gather, index_select, scatter, subscripts
from meshfold.ops.linalg import batched, matmul, tsqr
from meshfold.ops.losses import classes, cosine, elementwise
from meshfold.ops.norms import batch, layer
from meshfold.ops.order import median, multinomial, quantiles, sort, topk
from meshfold.ops.reduce import extremes, foreach, histogram, scans, softmax, sums, variance, vector_norms
from meshfold.ops.shape import diagonals, flip_pad, reshape, slice_scatter, split_cat, views
from meshfold.ops.window import adaptive_pooling, convolution, pooling, upsampling

# Importing a family fills the registry. This is the order in which the docs list them.
FAMILIES: tuple[ModuleType, ...] = (
    *(sums, variance, extremes, softmax, topk, classes, elementwise, vector_norms, cosine, scans),
    *(median, quantiles, sort, histogram, multinomial, gather, index_select, scatter),
    *(layer, batch, diagonals, tsqr, batched, matmul),
    *(split_cat, slice_scatter, flip_pad, convolution, pooling, adaptive_pooling, upsampling),
)


@cache
def handlers() -> dict[hook.Function, hook.Handler]:
    """The hook reads this very dictionary, so an entry added later takes effect at once."""
    table = dict([*pending.handlers(), *in_place.handlers(REGISTRY)]) | library.HANDLERS
    for family in (foreach, views, reshape, gather, histogram, recipes):
        table.update(family.handlers())
    for name, declaration in REGISTRY.items():
        table.update(dict.fromkeys(spellings.spellings(name), partial(calls.call, declaration)))
    table.update(matmul.handlers())
    return table | dict(subscripts.handlers(table))


def documented() -> dict[str, str]:
    """The name of each op as users know it, and what it sends along a sharded dim."""
    order = [family.__name__ for family in FAMILIES]
    listed = sorted((each for each in REGISTRY.values() if each.along), key=lambda each: order.index(each.family))
    names = {each.name: each.along or "" for each in listed}
    names |= {"take_along_dim": "as gather", "bincount": histogram.BINCOUNT_ALONG, **views.ALONG}
    names |= dict.fromkeys(reshape.NAMES, reshape.ALONG) | dict.fromkeys(foreach.LIST_OPS, foreach.ALONG)
    names |= {name: along for name, (_, along) in recipes.RECIPES.items() if along}
    return {spellings.public_name(name): along for name, along in names.items()}

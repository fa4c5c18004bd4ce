"""The table of every Python callable that meshfold takes over."""

from functools import cache, partial
from types import ModuleType

from meshfold._torch import hook, spellings
from meshfold.ops import (
    adaptive_pooling,
    assignment,
    batch_norms,
    calls,
    compounds,
    convolution,
    cosines,
    diagonals,
    extremes,
    feature_norms,
    gather,
    histogram,
    linalg,
    lists,
    losses,
    pending,
    picking,
    pieces,
    pointwise_losses,
    pooling,
    products,
    quantiles,
    remapping,
    reshaping,
    sampling,
    scans,
    scattering,
    selection,
    softmax,
    sorting,
    subscripts,
    sums,
    tall,
    topk,
    upsampling,
    variance,
    vector_norms,
    views,
    writes,
)
from meshfold.ops.fused import library
from meshfold.ops.op import REGISTRY

# Importing a family fills the registry. This is the order in which the docs list them.
FAMILIES: tuple[ModuleType, ...] = (
    *(sums, variance, extremes, softmax, topk, losses, pointwise_losses, vector_norms, cosines, scans),
    *(selection, quantiles, sorting, histogram, sampling, gather, picking, scattering),
    *(feature_norms, batch_norms, diagonals, tall, linalg, products),
    *(pieces, assignment, remapping, convolution, pooling, adaptive_pooling, upsampling),
)


@cache
def handlers() -> dict[hook.Function, hook.Handler]:
    """The hook reads this very dictionary, so an entry added later takes effect at once."""
    table = dict([*pending.handlers(), *writes.handlers(REGISTRY)]) | library.HANDLERS
    for family in (lists, views, reshaping, gather, histogram, compounds):
        table.update(family.handlers())
    for name, declaration in REGISTRY.items():
        table.update(dict.fromkeys(spellings.spellings(name), partial(calls.call, declaration)))
    table.update(products.handlers())
    return table | dict(subscripts.handlers(table))


def documented() -> dict[str, str]:
    """The name of each op as users know it, and what it sends along a sharded dim."""
    order = [family.__name__ for family in FAMILIES]
    listed = sorted((each for each in REGISTRY.values() if each.along), key=lambda each: order.index(each.family))
    names = {each.name: each.along or "" for each in listed}
    names |= {"take_along_dim": "as gather", "bincount": histogram.BINCOUNT_ALONG, **views.ALONG}
    names |= dict.fromkeys(reshaping.NAMES, reshaping.ALONG) | dict.fromkeys(lists.LIST_OPS, lists.ALONG)
    names |= {name: along for name, (_, along) in compounds.RECIPES.items() if along}
    return {spellings.public_name(name): along for name, along in names.items()}

"""The table of every Python callable that meshfold takes over."""

from functools import cache, partial

from meshfold._torch import hook, spellings
from meshfold.ops import calls, extremes, lookup, losses, pending, softmax, sums, topk, variance
from meshfold.ops.op import REGISTRY

FAMILIES = (sums, variance, softmax, extremes, topk, lookup, losses)  # importing one fills the registry


@cache
def handlers() -> dict[hook.Function, hook.Handler]:
    table = dict(pending.handlers())
    for name, declaration in REGISTRY.items():
        table.update(dict.fromkeys(spellings.spellings(name), partial(calls.call, declaration)))
    return table

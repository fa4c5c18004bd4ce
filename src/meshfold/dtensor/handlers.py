"""The hook's table, made from the registry: for each spelling of an op, the function that runs it."""

from collections.abc import Callable
from functools import cache, partial

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls, in_place, memory
from meshfold.dtensor.deferred import base as deferred
from meshfold.engine.registry import REGISTRY, Declaration, Recipe

HANDLERS: dict[hook.Function, hook.Handler] = dict(memory.HANDLERS)  # Each may give NotImplemented.
READERS: set[hook.Function] = set(memory.HANDLERS)  # Their results have no derivative.
TESTS: dict[hook.Function, Callable[..., bool] | None] = {}  # A handler declines the calls that fail its test.
# For calls in which plain tensors meet sharded ones. These get them as they are, and may also give NotImplemented.
TAKE_PLAIN: dict[hook.Function, hook.Handler] = {}


@cache
def add(declaration: Declaration) -> None:
    """The hook reads this very table, so an op that is added later takes effect at once."""
    if spellings.is_view(declaration.name) and not isinstance(declaration.decide, Recipe):
        return  # Only below autograd can a copy pass for a view.
    decide, when, functions = declaration.decide, declaration.when, [*spellings.spellings(declaration.name)]
    run: hook.Handler = partial(calls.call, declaration)
    if isinstance(decide, Recipe):
        run = partial(calls.follow, declaration, decide)
        READERS.update(functions if decide.only_reads else ())
    elif "::" not in declaration.name:
        HANDLERS.update(dict.fromkeys(spellings.spellings(f"{declaration.name}_"), partial(in_place.call, declaration)))
    run = deferred.starting(declaration.name, run)
    HANDLERS.update(dict.fromkeys(functions, _only(when, run) if when else run))
    TESTS.update(dict.fromkeys(functions, when))


def _only(when: Callable[..., bool], run: hook.Handler) -> hook.Handler:
    return lambda function, args, kwargs: run(function, args, kwargs) if when(*args, **kwargs) else NotImplemented


def add_all() -> None:
    for declaration in REGISTRY.values():
        add(declaration)

"""The hook's table, made from the registry: for each spelling of an op, the function that runs it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls, in_place, memory
from meshfold.dtensor.deferred import base as deferred
from meshfold.engine.registry import REGISTRY, Declaration, Recipe

_MOST_SHORTCUTS = 8192  # Any callable may reach the hook.

HANDLERS: dict[hook.Function, hook.Handler] = dict(memory.HANDLERS)  # Each may give NotImplemented.
READERS: set[hook.Function] = set(memory.HANDLERS)  # Their results have no derivative.

# Calls that can go straight to PyTorch: always (True), never (None), or unless a test of their arguments passes.
SHORTCUTS: dict[hook.Function, Callable[..., bool] | Literal[True] | None] = {}
_tests: dict[hook.Function, Callable[..., bool] | None] = {}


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
    _tests.update(dict.fromkeys(functions, when))
    SHORTCUTS.clear()


def learn_shortcut(func: hook.Function) -> Callable[..., bool] | Literal[True] | None:
    """Only a call that is one op has one, since others may make views or plain tensors on the way."""
    if not spellings.is_one_op(func):
        return SHORTCUTS.setdefault(func, None) if len(SHORTCUTS) < _MOST_SHORTCUTS else None
    return SHORTCUTS.setdefault(func, _tests.get(func) if func in HANDLERS else True)


def _only(when: Callable[..., bool], run: hook.Handler) -> hook.Handler:
    return lambda function, args, kwargs: run(function, args, kwargs) if when(*args, **kwargs) else NotImplemented


def add_all() -> None:
    for declaration in REGISTRY.values():
        add(declaration)

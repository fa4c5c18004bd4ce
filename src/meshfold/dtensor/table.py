"""The hook's table, made from the registry."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from meshfold._torch import dtensor, hook, redistribute, spellings
from meshfold.dtensor import calls, in_place, methods, mixing, plain, shuffles, view_copies
from meshfold.dtensor.boundary import layout_in
from meshfold.dtensor.net import route
from meshfold.engine.registry import REGISTRY, Declaration, Recipe
from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.plan import reports

_handlers: dict[hook.Function, hook.Handler] = {}


@cache
def add(declaration: Declaration) -> None:
    """The hook reads this very table, so an op that is added later takes effect at once."""
    if spellings.is_view(declaration.name) and not isinstance(declaration.decide, Recipe):
        return  # only below autograd can a copy pass for a view
    decide, when = declaration.decide, declaration.when
    run: hook.Handler = partial(calls.call, declaration)
    if isinstance(decide, Recipe):
        run = partial(calls.follow, declaration, decide)
    elif "::" not in declaration.name:
        _handlers.update(
            dict.fromkeys(spellings.spellings(f"{declaration.name}_"), partial(in_place.call, declaration))
        )

    _handlers.update(dict.fromkeys(spellings.spellings(declaration.name), _only(when, run) if when else run))


def _only(when: Callable[..., bool], run: hook.Handler) -> hook.Handler:
    return lambda function, args, kwargs: run(function, args, kwargs) if when(*args, **kwargs) else NotImplemented


def _check_implicit(op: str, source: dtensor.Spec, target: dtensor.Spec) -> None:
    if reports.strict and source.tensor_meta:
        layout = layout_in(source, source.shape, source.tensor_meta.dtype)
        reports.check_implicit(op, layout, layout.placed(target.placements), source.mesh.mesh_dim_names)


def prepare() -> dict[str, Any]:
    """Put the net in place, and give the hook. Without that, the net acts only on what meshfold has made."""
    for declaration in REGISTRY.values():
        add(declaration)
    route.install()
    redistribute.install(_check_implicit, mechanism("DTensor's own, with a redistribution"))
    return hook.replacements(_handlers, mixing.again, plain.ADVICE, shuffles.watch, view_copies.alive, methods.METHODS)


def uninstall() -> None:
    hook.uninstall()
    route.uninstall()
    redistribute.uninstall()

"""Hear of the calls with DTensors that are made to a Python function or an `autograd.Function`.

PyTorch tells DTensor of neither. So while meshfold is on, a function is replaced in the modules that have it as a
global, and all `autograd.Function`s pass through one replaced `apply`. Calls without DTensors go on as they were,
except that an `autograd.Function` neither gets nor gives a placeholder.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache, update_wrapper
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._options import NOTABLE_BYTES
from meshfold._torch import compiling, functions, hook, spellings
from meshfold._torch.patches import Patch
from meshfold.dtensor import memory, patches
from meshfold.dtensor.boundary import layout_of
from meshfold.dtensor.deferred.placeholders.base import Placeholder, settle
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.plan import reports

Function = Callable[..., Any]


class Stock(NamedTuple):
    """A function as it was before it was intercepted."""

    function: Function
    signature: inspect.Signature | None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def arguments(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """All arguments of a call by their names, with the defaults."""
        assert self.signature
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments


Handler = Callable[..., Any]  # It gets the `Stock`, and then the call's own arguments.

# For `autograd.Function`s of libraries that may not be imported yet, by the names of the package and of the class.
BY_NAME: dict[tuple[str, str], Handler] = {}
_by_class: WeakKeyDictionary[type, Handler] = WeakKeyDictionary()
_replacements: dict[Function, Function] = {}  # for the functions that some module has as a global


def _class_of(op: object) -> Any:
    """The `autograd.Function` that `op` is, or whose `apply` it is."""
    owner = getattr(op, "__self__", None) if getattr(op, "__name__", "") == "apply" else op
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def can_take(op: object) -> bool:
    return callable(op) and not spellings.is_op(op)


def name_of(op: object) -> str:
    named = _class_of(op) or op
    return str(getattr(named, "__name__", type(named).__name__))


@lru_cache(maxsize=256)
def _signature_of_class(kind: Any) -> inspect.Signature:
    found = inspect.signature(kind.forward)
    has_context = kind.setup_context is torch.autograd.Function.setup_context
    parameters = [*found.parameters.values()]
    takes_any = bool(parameters) and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL
    return found.replace(parameters=parameters[has_context and not takes_any :])


def signature_of(op: Any) -> inspect.Signature | None:
    """None for a compiled extension that does not tell its own."""
    if kind := _class_of(op):
        return _signature_of_class(kind)
    with suppress(ValueError):
        return inspect.signature(op)
    return None


def _has_dtensor(args: Args, kwargs: Kwargs) -> bool:
    return any(isinstance(x, DTensor) for x in tensors_in(*args, *kwargs.values()))


def _handled(handler: Handler, stock: Stock, args: Args, kwargs: Kwargs) -> Any:
    return handler(stock, *args, **kwargs)


def _replacement(function: Function, handler: Handler) -> Function:
    stock = Stock(function, signature_of(function))

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if not _has_dtensor(args, kwargs):
            return function(*args, **kwargs)
        return compiling.as_one_call(_handled)(handler, stock, args, kwargs)

    update_wrapper(intercepted, function, updated=())
    vars(intercepted)["_meshfold_stock"] = function, intercepted
    return intercepted


def _original(function: Function) -> Function:
    """`functools.wraps` copies attributes, so another's wrapper around ours has the mark too."""
    stock, replacement = getattr(function, "_meshfold_stock", (function, function))
    return stock if replacement is function else function


def _rebind(name: str, function: Function, value: Function) -> bool:
    """Give all globals of that name which hold `function`, or a replacement of it, another value."""
    scopes = (getattr(module, "__dict__", {}) for module in [*sys.modules.values()])
    holders = [scope for scope in scopes if name in scope and _original(scope[name]) is function]
    for scope in holders:
        scope[name] = value
    return bool(holders)


def _replacing(name: str, function: Function) -> Patch:
    """It is no generator, since Python would finish one at exit, when the modules are gone."""
    _rebind(name, function, _replacements[function])
    (undo := ExitStack()).callback(_rebind, name, function, function)
    return undo


def intercept(op: Any, handler: Handler, name: str | None = None) -> Function:
    """Send the calls of `op` that have DTensors to `handler`. `name` is that of its global, if not its own."""
    if kind := _class_of(op):
        _by_class[kind] = handler
        functions.bound_applies.cache_clear()
        patches.keep_while_on(_apply, _around_functions)
        return functions.late_apply(kind)
    function, name = _original(op), name or name_of(op)
    replacement = _replacement(function, handler)
    if function in _replacements or _rebind(name, function, function):
        _replacements[function] = replacement
        patches.keep_while_on(function, lambda: [_replacing(name, function)])
    return replacement


def is_intercepted(function: Function) -> bool:
    return _original(function) in _replacements


def _report_if_replicated(advice: Callable[[], str], name: str, given: Sequence[Tensor], result: Any) -> None:
    """A function that fills plain buffers of the global size has done all of the work on every rank."""
    with hook.unhooked():
        layouts = [layout_of(x) for x in given if isinstance(x, DTensor)]
        outputs = tensors_in(result)
        if any(any(layout_of(x).cuts) for x in outputs):
            return
        for layout in layouts:
            lengths = {size for size, cuts in zip(layout.shape, layout.cuts, strict=True) if cuts}
            if layout.nbytes >= NOTABLE_BYTES and any(lengths.intersection(x.shape) for x in outputs):
                reports.report(f"{name} got a sharded {layout}, but every rank has all of its results.", advice())


def _undeclared(stock: Stock, kind: type, args: Args, kwargs: Kwargs) -> Any:
    def advice() -> str:
        names = [*stock.signature.parameters] if stock.signature else []
        return memory.advise_rule(kind.__name__, dict(zip(names, args, strict=False)) | kwargs)

    try:
        result = stock(*args, **kwargs)
    except reports.GatherError:
        raise
    except RuntimeError as error:
        if advice() and "meshfold.rule" not in str(error):
            error.add_note(f"{advice()}.")
        raise
    _report_if_replicated(advice, kind.__name__, tensors_in(*args, *kwargs.values()), result)
    return result


def _apply(apply: Function, kind: type, args: Args, kwargs: Kwargs) -> Any:
    package = kind.__module__.partition(".")[0]
    if package == "meshfold" and kind not in _by_class:
        return apply(*args, **kwargs)
    # Autograd changes the histories of arguments and results, which a placeholder would forget once it had values.
    for each in args:
        if isinstance(each, Placeholder):
            settle(each)
    if (package == "torch" and kind not in _by_class) or not _has_dtensor(args, kwargs):
        result = apply(*args, **kwargs)
    elif handler := _by_class.get(kind) or BY_NAME.get((package, kind.__name__)):
        result = _handled(handler, Stock(apply, _signature_of_class(kind)), args, kwargs)
    else:
        result = _undeclared(Stock(apply, _signature_of_class(kind)), kind, args, kwargs)
    for each in result if isinstance(result, tuple) else (result,):
        if isinstance(each, Placeholder):
            settle(each, keeps_history=True)
    return result


def _around_functions() -> Iterator[Patch]:
    compiling.hide(_handled)
    yield from functions.around_apply(_apply)


patches.keep_while_on(_apply, _around_functions)

"""The first way in: `DTensor.__torch_function__`, which sees whole calls above autograd.

The dispatcher sees composite ops only in pieces, and cannot replace a backward formula.
"""

from collections.abc import Callable, Mapping, Sized
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, propagation, selective
from meshfold._torch.propagation import unchecked
from meshfold._torch.redispatch import step_into

Function = Callable[..., Any]
Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]
Watch = Callable[[Function, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_ABSENT = object()
_replaced: dict[str, object] = {}

first_handlers: list[Handler] = []  # at most one, which sees each call that is not made of others before the rest do


unhooked: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass  # a context in which calls go straight to PyTorch

# Out of place, these call none of our ops.
_POINTWISE = frozenset(getattr(torch.nn.functional, name) for name in ("relu", "silu", "leaky_relu", "elu", "dropout"))


def is_installed() -> bool:
    return len(_replaced) > 0  # which Dynamo can trace in every version


def is_heard() -> bool:
    """False inside `unhooked`."""
    return torch._C._is_torch_function_enabled()


def replacements(
    handlers: Mapping[Function, Handler],
    mixed: Handler,
    advice: str,
    watch: Watch,
    watched: Sized,
    methods: Mapping[str, Function],
) -> dict[str, Any]:
    """What to `install` on DTensor.

    Calls then go to `handlers`, and to `mixed` if DTensor objects to a plain tensor. Both may give NotImplemented.
    If that objection stands, `advice` is added to it.
    While `watched` is not empty, each call is made by `watch(function, args, kwargs, run)`.
    `methods` replace DTensor's own, which `__torch_function__` does not see. Each gets the old one first.
    """
    pass_on: Function = torch._C._disabled_torch_function_impl
    find, methods_to_enter = handlers.get, (torch.Tensor.backward, torch.Tensor.norm)

    def torch_function(
        cls: type, func: Function, types: Any, args: Any = (), kwargs: Any = None, inside_watch: bool = False
    ) -> Any:
        if selective.count_modes() and selective.is_watching():
            with selective.shielded():
                return torch_function(cls, func, types, args, kwargs, inside_watch)
        if unchecked:
            propagation.check_again()
        if watched and not inside_watch:
            return watch(func, args, kwargs or {}, partial(torch_function, cls, func, types, args, kwargs, True))
        if len(types) > 1 and (
            others := tuple(t for t in types if t is not torch.Tensor and not issubclass(t, DTensor))
        ):
            return others[0].__torch_function__(func, others, args, kwargs)  # as if DTensor had no hook
        # Stay hooked inside Python functions: they may call our ops, as `F.softmin` or a recomputing backward do.
        # Most of Tensor's own methods are left out, because some call a base method that reports their name again.
        enters = type(func) is FunctionType and (func.__module__ != "torch._tensor" or func in methods_to_enter)
        if first_handlers and not enters:  # noqa: SIM102
            if (result := first_handlers[0](func, args, kwargs or {})) is not NotImplemented:
                return result
        try:
            if (handler := find(func)) and (result := handler(func, args, kwargs or {})) is not NotImplemented:
                return result
            if enters and (func not in _POINTWISE or not kwargs or kwargs.get("inplace", True)):
                return step_into(func, types, args, kwargs or {})
            return pass_on(func, types, args, kwargs) if kwargs else pass_on(func, types, args)
        except RuntimeError as error:
            if propagation.is_view_in_inference_mode(error):
                with torch.inference_mode(False), torch.no_grad():
                    return torch_function(cls, func, types, args, kwargs, inside_watch)
            if not propagation.is_mixing(error):
                raise
            if (result := mixed(func, args, kwargs or {})) is NotImplemented:
                error.args = (f"{str(error).removesuffix(advice).rstrip()} {advice}",)
                raise
            return result

    def around(own: Function, stock: Function) -> Function:
        return wraps(stock)(lambda *args, **kwargs: own(stock, *args, **kwargs))

    compiling.hide(torch_function)
    found = {name: around(own, getattr(DTensor, name)) for name, own in methods.items()}
    return {**found, "__torch_function__": classmethod(torch_function)}


def install(attributes: Mapping[str, Any]) -> None:
    for name, replacement in attributes.items():
        _replaced[name] = DTensor.__dict__.get(name, _ABSENT)
        setattr(DTensor, name, replacement)


def uninstall() -> None:
    while _replaced:
        name, original = _replaced.popitem()
        if original is _ABSENT:
            delattr(DTensor, name)
        else:
            setattr(DTensor, name, original)

"""The one way in: `DTensor.__torch_function__`, which sees whole calls above autograd.

Dispatcher handlers would not do. They see composite ops in pieces, cannot replace a backward
formula, and are overwritten by `loss_parallel()`.
"""

from collections.abc import Callable, Mapping, Sized
from functools import partial, wraps
from types import FunctionType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling
from meshfold._torch.redispatch import step_into

Function = Callable[..., Any]
Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]
Watch = Callable[[Function, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_ABSENT = object()
_replaced: dict[str, object] = {}


unhooked: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass  # a context in which calls go straight to PyTorch

# Out of place, these call none of our ops.
_POINTWISE = frozenset(getattr(torch.nn.functional, name) for name in ("relu", "silu", "leaky_relu", "elu", "dropout"))


def is_installed() -> bool:
    return bool(_replaced)


def is_heard() -> bool:
    """False inside `unhooked`."""
    return torch._C._is_torch_function_enabled()


def install(
    handlers: Mapping[Function, Handler], shown: Callable[[DTensor], DTensor], watch: Watch, watched: Sized
) -> None:
    """Send calls to `handlers`, which may decline with NotImplemented, and print `shown(x)` for `x`.

    While `watched` is not empty, each call is made by `watch(function, args, kwargs, run)`.
    """
    pass_on: Function = torch._C._disabled_torch_function_impl
    stock_repr: Function = DTensor.__repr__
    find, methods_to_enter = handlers.get, (torch.Tensor.backward, torch.Tensor.norm)

    def torch_function(
        cls: type, func: Function, types: Any, args: Any = (), kwargs: Any = None, inside_watch: bool = False
    ) -> Any:
        if watched and not inside_watch:
            return watch(func, args, kwargs or {}, partial(torch_function, cls, func, types, args, kwargs, True))
        if len(types) > 1 and (
            others := tuple(t for t in types if t is not torch.Tensor and not issubclass(t, DTensor))
        ):
            return others[0].__torch_function__(func, others, args, kwargs)  # as if DTensor had no hook
        if (handler := find(func)) and (result := handler(func, args, kwargs or {})) is not NotImplemented:
            return result
        # Stay hooked inside Python functions: they may call our ops, as `F.softmin` or a recomputing backward do.
        # Most of Tensor's own methods are left out, because some call a base method that reports their name again.
        if type(func) is FunctionType and (func.__module__ != "torch._tensor" or func in methods_to_enter):  # noqa: SIM102
            if func not in _POINTWISE or not kwargs or kwargs.get("inplace", True):
                return step_into(func, types, args, kwargs or {})
        return pass_on(func, types, args, kwargs) if kwargs else pass_on(func, types, args)

    def watching(method: Function) -> Function:
        """For DTensor's own methods that read data, which `__torch_function__` does not see."""

        @wraps(method)
        def run(x: DTensor, *args: Any, **kwargs: Any) -> Any:
            return (
                watch(method, (x,), {}, partial(method, x, *args, **kwargs)) if watched else method(x, *args, **kwargs)
            )

        return run

    replacements = {
        "__torch_function__": classmethod(torch_function),
        "__repr__": watching(lambda x: stock_repr(shown(x))),
        "to_local": watching(DTensor.to_local),
        "redistribute": watching(DTensor.redistribute),
    }
    for name, replacement in replacements.items():
        _replaced[name] = DTensor.__dict__.get(name, _ABSENT)
        setattr(DTensor, name, replacement)
    compiling.hide(torch_function)
    compiling.forget_graphs()


def uninstall() -> None:
    if _replaced:
        compiling.forget_graphs()
    while _replaced:
        name, original = _replaced.popitem()
        if original is _ABSENT:
            delattr(DTensor, name)
        else:
            setattr(DTensor, name, original)

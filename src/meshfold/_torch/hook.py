"""What `DTensor.__torch_function__` needs of PyTorch. It sees whole calls above autograd.

The dispatcher sees composite ops only in pieces, and cannot replace a backward formula.
"""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.distributed.tensor import DTensor

Function = Callable[..., Any]
Handler = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]

unhooked: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass  # a context in which calls go straight to PyTorch
unheard: Callable[[], Any] = torch._C.DisableTorchFunction  # one in which no mode sees them either
heard: Callable[[], Any] = torch._C._EnableTorchFunction  # the opposite
pass_on: Function = torch._C._disabled_torch_function_impl  # makes a call as if DTensor had no hook

installed: list[None] = []  # It has an entry while the hook is installed.

_TESTS = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}


def is_installed() -> bool:
    return len(installed) > 0  # which Dynamo can trace in every version


def is_heard() -> bool:
    """False inside `unhooked`."""
    return torch._C._is_torch_function_enabled()


def is_next() -> bool:
    """In a `TorchFunctionMode`: whether the hook would be the next to see a call that has DTensors."""
    return torch._C._is_torch_function_enabled() and not torch._C._len_torch_function_stack()


def is_made_of_calls(func: Function) -> bool:
    """Whether the hook should stay on inside `func`, which may call our ops, as `F.softmin` or a backward does.

    Most of Tensor's own methods are left out, because some call a base method that reports their name again.
    """
    is_method = getattr(func, "__module__", None) == "torch._tensor"
    return type(func) is FunctionType and (not is_method or func in (torch.Tensor.backward, torch.Tensor.norm))


def foreign_types(types: tuple[type, ...]) -> tuple[Any, ...]:
    """Those that have a `__torch_function__` besides DTensor."""
    return tuple(each for each in types if each is not torch.Tensor and not issubclass(each, DTensor))


def holds_ordinary_data(kind: type) -> bool:
    """Whether a subclass only adds behaviour in Python, so that its tensors are as good as plain ones."""
    return issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch._C._disabled_torch_dispatch_impl


def overrides_calls(kind: Any) -> bool:
    return getattr(kind.__torch_function__, "__func__", None) is not torch.Tensor.__torch_function__.__func__


def _like(module: ModuleType, **changed: object) -> ModuleType:
    made = ModuleType(module.__name__)
    vars(made).update(changed, __getattr__=partial(getattr, module))
    return made


@cache
def _without_test(function: FunctionType) -> FunctionType | None:
    """The same code, among globals in which no argument has an override. None if the test is in other code."""
    if not _TESTS.keys() & function.__code__.co_names:
        return None
    scope = function.__globals__ | _TESTS | {"torch": _like(torch, overrides=_like(torch.overrides, **_TESTS))}
    made = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def _step_into(function: FunctionType, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    choice: Any = torch._jit_internal.boolean_dispatched.get(function)
    if choice:  # the max pools are two functions each
        flag = kwargs.get(choice["arg_name"], [*args[choice["index"] :], choice["default"]][0])
        function = choice["if_true" if flag else "if_false"]
    if made := _without_test(function):
        return made(*args, **kwargs)
    return torch._C._disabled_torch_function_impl(function, types, args, kwargs)


# Runs one of PyTorch's Python functions past its own test for overrides, with the hook still on for what it calls.
step_into: Callable[..., Any] = getattr(torch.overrides, "redispatch_function", _step_into)

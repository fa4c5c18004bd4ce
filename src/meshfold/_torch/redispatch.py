"""Run one of PyTorch's Python functions past its own test for overrides, with the hook still on for what it calls."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch

_TESTS = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}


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


step_into: Callable[..., Any] = getattr(torch.overrides, "redispatch_function", _step_into)

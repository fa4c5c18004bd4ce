"""Calls that PyTorch tells no tensor subclass of, and calls that meshfold's own modes must not see."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any, cast

import torch
from torch.autograd.function import FunctionMeta, _SingleLevelFunction

from meshfold._torch.patches import Patch, replacing


def _through(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(super(_SingleLevelFunction, cls).apply, cls, args, kwargs)

    return apply


APPLY = _through(id).__code__  # A frame with this code is in the call of the `autograd.Function` that is its `cls`.


@lru_cache(maxsize=1)
def bound_applies(modules: int) -> list[tuple[dict[str, Any], str, Any]]:
    """The globals outside PyTorch that hold an `apply` written in C++. A search takes long, hence the module count."""
    scopes = [vars(each) for each in [*sys.modules.values()] if type(each) is ModuleType]
    return [
        (scope, name, value)
        for scope in scopes
        if not str(scope.get("__name__")).startswith("torch.")
        for name, value in [*scope.items()]
        if type(value) is BuiltinFunctionType and isinstance(value.__self__, FunctionMeta) and value.__name__ == "apply"
    ]


def _rebinding_applies() -> Patch:
    undo = ExitStack()
    for scope, name, value in bound_applies(len(sys.modules)):
        if scope.get(name) is value:
            scope[name] = cast(Any, value).__self__.apply
            undo.callback(scope.__setitem__, name, value)
    return undo


def late_apply(kind: type) -> Callable[..., Any]:
    """`kind.apply`, as it is at each call."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return cls.apply(*args, **kwargs)

    return MethodType(apply, kind)


def around_apply(wrapper: Callable[..., Any]) -> Iterator[Patch]:
    """Each call of an `autograd.Function` goes to `wrapper(apply, its class, args, kwargs)`.

    A library may have bound an `apply` to a name before. While `Function.apply` is written in Python, the step after it
    serves that too. In later versions of PyTorch, the name must be bound again.
    """
    apply = _through(wrapper)
    # Dynamo has its own way with these calls. Unlike `compiling.hide`, this leaves what they call to it.
    actions = torch._dynamo.types.FrameAction
    skip = torch._dynamo.types.FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    for function in (apply, wrapper):
        torch._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)
    if isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        yield replacing(_SingleLevelFunction, "apply", classmethod(apply))
    else:
        yield replacing(torch.autograd.Function, "apply", classmethod(apply))
        yield _rebinding_applies()


@contextmanager
def without_own_modes() -> Iterator[None]:
    """For work on one rank's own tensors, which a mode of a model's forward would take for replicated ones."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    others = [mode for mode in modes if not type(mode).__module__.startswith("meshfold.")]
    for mode in others:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in others:
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)

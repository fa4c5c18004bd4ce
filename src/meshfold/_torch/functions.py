"""Calls that PyTorch tells no tensor subclass of, and calls that meshfold's own modes must not see."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

from meshfold._torch.patches import Patch, replacing


def _through(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(super(_SingleLevelFunction, cls).apply, cls, args, kwargs)

    return apply


APPLY = _through(id).__code__  # A frame with this code is in the call of the `autograd.Function` that is its `cls`.


def around_apply(wrapper: Callable[..., Any]) -> Patch:
    """Each call of an `autograd.Function` goes to `wrapper(apply, its class, args, kwargs)`.

    Where `Function.apply` is written in Python, this is the step after it. It then also serves an `apply` that a
    library has bound to a name before.
    """
    apply, is_in_python = _through(wrapper), isinstance(vars(torch.autograd.Function)["apply"], classmethod)
    # Dynamo has its own way with these calls. Unlike `compiling.hide`, this leaves what they call to it.
    actions = torch._dynamo.types.FrameAction
    skip = torch._dynamo.types.FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    for function in (apply, wrapper):
        torch._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)
    return replacing(_SingleLevelFunction if is_in_python else torch.autograd.Function, "apply", classmethod(apply))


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

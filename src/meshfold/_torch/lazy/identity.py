"""Tensor objects that can turn into another tensor, so that every reference to them sees the change.

Python lets an object change its class only to one with the same slots. A `torch.Tensor` can therefore never become a
DTensor, and these classes, which can, never become a `torch.Tensor`. `Ordinary` is as near as they get.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FrameType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import CheckpointFunction

from meshfold._torch import dispatch, hook, stack, watched
from meshfold._torch.functions import APPLY

Kind = TypeVar("Kind", bound="Changeable")

without_transforms: Callable[[], AbstractContextManager[object]] = temporarily_clear_interpreter_stack


@contextmanager
def above_autograd() -> Iterator[None]:
    """Ops pass autograd as a user's do, even if a dispatch mode makes them. Autocast is off."""
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), nothing),
        dispatch.without_autocast(),
    ):
        yield


class Changeable(Tensor):
    __slots__ = DTensor.__slots__

    def __init_subclass__(cls) -> None:
        cls.__module__ = "torch"  # Libraries such as opt_einsum choose their backend by this.

    def detach(self) -> Tensor:
        """`nn.Parameter` insists that a subclass keeps its class here."""
        if sys._getframe(1).f_code is torch.nn.Parameter.__new__.__code__:
            self.untyped_storage()  # It has its values from here on.
            if isinstance(self, Ordinary):
                return Tensor._make_subclass(Ordinary, self)
        return Tensor.detach(self)


class Ordinary(Changeable):
    """A plain tensor in all but its type. What is computed from it, copied or unpickled is a `torch.Tensor`."""

    __slots__ = ()
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _as_tensor(self) -> Tensor:
        return Tensor.detach(self).requires_grad_(self.requires_grad) if self.is_leaf else self.as_subclass(Tensor)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return str(self._as_tensor().__repr__(**options))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        made = copy.deepcopy(self._as_tensor(), memo)
        vars(made).update(copy.deepcopy(vars(self), memo))
        return made


def without_memory(kind: type[Kind], like: Tensor, device: torch.device) -> Kind:
    """It has the shape, strides and dtype of `like`. A kernel that asks for its address gets an error."""
    made: Kind = Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(made)
    return made


def turn_into(x: Changeable, value: Tensor, heir: Changeable) -> None:
    """Make `x` be `value`, which is used up. Whatever holds `x` in C++ will find `heir` in its place."""
    torch._C._swap_tensor_impl(x, heir)
    torch._C._swap_tensor_impl(x, value)
    x.__class__ = type(value) if isinstance(value, DTensor | Changeable) else Ordinary  # type: ignore[assignment]
    vars(x).update(vars(value))
    if isinstance(value, DTensor):
        watched.take_over(x, value)  # type: ignore[arg-type]


def as_exactly_tensor(x: Ordinary) -> Tensor:
    """A `torch.Tensor` that takes the place of `x` in memory and in autograd. `x` becomes a view of it."""
    made = torch.empty(0)
    torch._C._swap_tensor_impl(x, made)
    with torch.enable_grad():
        torch._C._swap_tensor_impl(x, torch.ops.aten.alias(made))
    vars(made).update(vars(x))
    return made


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function` is in its forward. That turns forward-mode AD off, as inference mode does."""
    if not torch.is_inference_mode_enabled():
        return not torch._C._is_fwd_grad_enabled()
    return any(frame.f_code is APPLY for frame in stack.outward(sys._getframe()))


def is_in_wrapper_of_kernel() -> bool:
    """Whether the code that is running belongs to a custom function, and not to a model that such a function runs."""
    if not is_in_custom_function():
        return False
    frames = (each for each in stack.outward(sys._getframe()) if each.f_code is APPLY or stack.calls_module(each))
    frame = next(frames, None)
    return frame is None or (frame.f_code is APPLY and frame.f_locals["cls"] is not CheckpointFunction)


def _is_foreign_and_compiled(value: object) -> bool:
    if isinstance(value, BuiltinFunctionType):
        value = sys.modules.get(value.__module__ or "", value)
    if not isinstance(value, ModuleType):
        return isinstance(value, BuiltinFunctionType) and value.__module__ is not None
    path = vars(value).get("__file__") or ""
    is_known = path.startswith(stack.PYTORCH) or value.__name__ in sys.stdlib_module_names
    return path.endswith(tuple(EXTENSION_SUFFIXES)) and not is_known


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names)


def may_call_extension(frame: FrameType) -> bool:
    """Whether its code names a compiled extension, to which it could pass a tensor without a word to any hook."""
    names = _names_in(frame.f_code)
    values = [frame.f_globals.get(name) for name in names] + [*frame.f_locals.values()]
    with hook.unhooked():
        holders = [each for each in values if isinstance(each, ModuleType | torch.nn.Module)]
        values += [vars(each).get(name) for each in holders for name in names]
        return any(map(_is_foreign_and_compiled, values))


def calling_frame() -> FrameType | None:
    """The frame that made the call which a `TorchFunctionMode` is now handling."""
    frames = stack.outward(sys._getframe())
    next((each for each in frames if each.f_code.co_name == "__torch_function__"), None)
    return next((each for each in frames if each.f_code.co_name != "__torch_function__"), None)

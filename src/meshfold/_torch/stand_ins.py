"""Tensors that stand in for results not yet computed, and the switches of PyTorch that affect a call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor
from torch.utils import _device

from meshfold._torch import dispatch

Function = TypeVar("Function", bound=Callable[..., Any])

set_grad_enabled = torch._C._set_grad_enabled  # what `no_grad` and its kin call, and a function mode sees
function_modes: Callable[[], list[object]] = torch.overrides._get_current_function_mode_stack

# `autograd.Function.apply` turns this off while its `forward` runs, and leaves no other sign.
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled = torch._C._set_fwd_grad_enabled


class Owner(Protocol):
    def reached_dispatcher(self, op: dispatch.Overload) -> Any:
        """Called when C++ applies `op` to a stand-in, where no function mode can see it."""


def _dispatch(cls: type, op: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    found = next(x for x in dispatch.tree_flatten((args, kwargs))[0] if isinstance(x, STAND_INS))
    return found.owner.reached_dispatcher(op)


class StandIn(Tensor):
    """It has a shape, strides and a dtype but no data, until `become` makes it a plain tensor."""

    owner: Owner
    slot: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__: Any = classmethod(_dispatch)


class DTensorStandIn(Tensor):
    """The same for a DTensor. An object can only change to a class that has the same base and slots."""

    __slots__ = DTensor.__slots__
    owner: Owner
    slot: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__: Any = classmethod(_dispatch)


STAND_INS = StandIn, DTensorStandIn
make = Tensor._make_wrapper_subclass


def is_distributed(x: Tensor) -> bool:
    return type(x) is DTensorStandIn or isinstance(x, DTensor)


def can_become(stand_in: Tensor) -> bool:
    """False while C++ holds it too, since that would go on with the empty tensor."""
    return bool(stand_in._use_count() == 1)


def become(stand_in: Tensor, value: Tensor) -> None:
    """Turn the object `stand_in` into a view of `value`, for whoever holds it."""
    with dispatch.inference_like(value), torch.enable_grad():
        view = torch.ops.aten.alias(value)  # nobody else holds this one
    torch.utils.swap_tensors(stand_in, view)


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode AD is at work, which a kernel's raw pointers would bypass."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(x: Tensor) -> bool:
    """Whether `x` is a gradient of `is_grads_batched=True`, which has a vmap of its own."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(x))


def never_compiled(function: Function) -> Function:
    """Where torch.compile has given up on its caller, `function` and all that it calls run as they are.

    Unlike `torch.compiler.disable`, this costs nothing a call, and does not import Dynamo, which takes a second.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Switches(NamedTuple):
    """All that a call into PyTorch depends on besides its arguments."""

    grad: bool
    inference: bool
    dtype: torch.dtype
    device: torch.device | None
    autocast: tuple[torch.dtype | None, ...]


def switches() -> tuple[Any, ...]:
    """The fields of `Switches` as they are now. A plain tuple is made faster."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        _device.CURRENT_DEVICE,
        dispatch.autocast_dtypes(),
    )


@contextmanager
def switched(wanted: Switches) -> Iterator[None]:
    now = Switches(*switches())
    with ExitStack() as stack:
        if wanted.inference != now.inference:
            stack.enter_context(torch.inference_mode(wanted.inference))
        stack.enter_context(torch.set_grad_enabled(wanted.grad))
        if wanted.dtype != now.dtype:
            stack.callback(torch.set_default_dtype, now.dtype)
            torch.set_default_dtype(wanted.dtype)
        if wanted.device != now.device:
            stack.enter_context(wanted.device or torch.device("cpu"))
        if wanted.autocast != now.autocast:
            devices = filter(None, (torch.device("cpu"), torch.accelerator.current_accelerator()))
            for device, dtype in zip(devices, wanted.autocast or (None, None), strict=False):
                stack.enter_context(torch.autocast(device.type, dtype, enabled=dtype is not None))
        yield

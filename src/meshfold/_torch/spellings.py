"""Every callable by which a program can reach an op."""

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch

from meshfold._torch import dispatch

# Wrappers such as `F.softmax` and `F.cross_entropy` need no entry: they end in one of these.
_NAMESPACES = (
    (torch, ""),
    (torch.Tensor, ""),
    (torch._C._nn, ""),
    (torch._C._linalg, ""),
    (torch._C._special, "special_"),
)


def spellings(name: str) -> Iterator[Callable[..., Any]]:
    """The functions, methods and ATen overloads called `name`."""
    for namespace, prefix in _NAMESPACES:
        if (found := getattr(namespace, prefix + name, None)) and not isinstance(found, FunctionType):
            yield found
    if packet := getattr(torch.ops.aten, name, None):
        yield packet
        overloads = (getattr(packet, overload) for overload in packet.overloads())
        yield from (each for each in overloads if torch._C._dispatch_has_kernel(each.name()))


def public_name(name: str) -> str:
    """What users call the function that ATen calls `name`."""
    return {"cross_entropy_loss": "cross_entropy"}.get(name, name.replace("linalg_", "linalg."))


def out_keywords(function: Callable[..., Any]) -> tuple[str, ...]:
    """The keywords that name tensors to write to. ATen has a name for each, where Python has one `out`."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return tuple(
            dict.fromkeys(name for each in function.overloads() for name in out_keywords(getattr(function, each)))
        )
    return dispatch.out_names(function) if isinstance(function, torch._ops.OpOverload) else ("out",)


def _writes_elements(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or name == "requires_grad_":
        return False
    return not any(torch.Tag.inplace_view in getattr(packet, each).tags for each in packet.overloads())


def in_place_functions() -> Iterator[Callable[..., Any]]:
    """The functions and methods that write to the elements of their first argument."""
    for namespace in (torch, torch.Tensor, torch._C._nn):
        for name in dir(namespace):
            if name.endswith("_") and not name.startswith("_") and _writes_elements(name):
                yield getattr(namespace, name)
    operators = (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
    )
    yield from (getattr(torch.Tensor, f"__i{operator}__") for operator in operators)
    yield torch.Tensor.__setitem__

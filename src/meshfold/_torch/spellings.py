"""Every callable by which a program can reach an op."""

from collections.abc import Callable, Iterator
from functools import cache
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch

from meshfold._torch import dispatch

# Wrappers such as `F.softmax` and `F.cross_entropy` need no entry: they end in one of these.
_NAMESPACES = (
    (torch, ""),
    (torch._C._VariableFunctions, ""),  # Python functions such as `torch.einsum` hide the ones that they end in
    (torch.Tensor, ""),
    (torch._C._nn, ""),
    (torch._C._linalg, ""),
    (torch._C._fft, ""),
    (torch._C._special, "special_"),
)
_IN_PYTHON = {
    "__format__": torch.Tensor,
    "__array__": torch.Tensor,
    "__rmatmul__": torch.Tensor,
    "linear_cross_entropy": torch.nn.functional,
}
_SIMPLE_COMPOSITES = frozenset({"__getitem__", "contiguous", "log_softmax", "reshape", "softmax"})
PADDING_CHECK = torch._nested_tensor_from_mask_left_aligned  # of `nn.TransformerEncoder`
TOTAL_NORM = (torch.nn.utils, "get_total_norm"), (torch.nn.utils.clip_grad, "_get_total_norm")
_PUBLIC_NAMES = {
    "cross_entropy_loss": "cross_entropy",
    "upsample_bilinear2d": "interpolate",
    "grid_sampler": "grid_sample",
    "col2im": "fold",
}


def spellings(name: str) -> Iterator[Callable[..., Any]]:
    """The functions, methods and ATen overloads called `name`, or those of the op `library::name`."""
    if "::" in name:
        overload = overload_of(name if "." in name else f"{name}.default")
        yield from [overload, overload.overloadpacket][: 1 + (len(overload.overloadpacket.overloads()) == 1)]
    if name in _IN_PYTHON and hasattr(_IN_PYTHON[name], name):  # the hook takes these whole
        yield getattr(_IN_PYTHON[name], name)
    for namespace, prefix in _NAMESPACES:
        if callable(found := getattr(namespace, prefix + name, None)) and not isinstance(found, FunctionType):
            yield found
    if isinstance(packet := getattr(torch.ops.aten, name, None), torch._ops.OpOverloadPacket):
        yield packet
        overloads = (getattr(packet, overload) for overload in packet.overloads())
        yield from (each for each in overloads if torch._C._dispatch_has_kernel(each.name()))


def out_of_place(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The op `name`, in a spelling that takes the arguments of its in-place form `function`."""
    is_aten = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    found: Callable[..., Any] = getattr(torch.ops.aten if is_aten else torch.Tensor, name)
    return found


def functional(op: dispatch.Overload) -> dispatch.Overload | None:
    """The op that returns what `op` writes, be it in place, to `out`, or through a view."""

    def signature(each: dispatch.Overload) -> list[tuple[str, str]]:
        return [(one.name, str(one.type)) for one in each._schema.arguments if not one.is_out]

    name = op._schema.name.partition("::")[2]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    found = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return next((each for each in found if not dispatch.mutates(each) and signature(each) == signature(op)), None)


def is_view(name: str) -> bool:
    return any(dispatch.is_view(each) for each in spellings(name) if isinstance(each, torch._ops.OpOverload))


def is_op(function: object) -> bool:
    """Whether it is one of PyTorch's compiled functions, or anything that `torch.library` gives users for an op."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket | torch.library.CustomOpDef):
        return True
    return isinstance(function, BuiltinFunctionType) and str(function.__module__).partition(".")[0] == "torch"


def is_simple(function: Callable[..., Any]) -> bool:
    """Whether it is a function of PyTorch's, written in C++, that makes no plain tensor on its way."""
    if (name := getattr(function, "__name__", "")) in _SIMPLE_COMPOSITES:
        return not isinstance(function, FunctionType)
    if isinstance(function, FunctionType) or not any(
        function is each for each in (getattr(torch, name, None), getattr(torch.Tensor, name, None))
    ):
        return False
    overloads = [each for each in spellings(name) if isinstance(each, torch._ops.OpOverload)]
    usual = (each for each in overloads if "imname" not in str(each._schema))
    return bool(overloads) and not any(
        dispatch.is_composite(each) or torch.Tag.inplace_view in each.tags for each in usual
    )


def overload_of(op: object) -> dispatch.Overload:
    """From whatever `torch.library` gives users for an op, or from its name."""
    if isinstance(op, str):
        namespace, _, name = op.partition("::")
        name, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops, namespace), name, op) if name else op
        op = getattr(op, overload, op) if overload else op
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    if not isinstance(op, torch._ops.OpOverload):
        raise TypeError(f"a rule needs one overload of a torch.library op, or its name as 'library::op'; got {op!r}")
    return op


def method(name: str) -> Callable[..., Any]:
    """A spelling that takes the arguments of all others."""
    found: Callable[..., Any] = getattr(torch.Tensor, name, None) or getattr(torch.ops.aten, name)
    return found


def public_name(name: str) -> str:
    """What users call the function that ATen calls `name`."""
    return _PUBLIC_NAMES.get(
        name, name.replace("linalg_", "linalg.").replace("fft_", "fft.").replace("meshfold::", "ops.")
    )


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


@cache
def in_place_functions() -> frozenset[Callable[..., Any]]:
    """The functions and methods that write to the elements of their first argument."""
    found = {
        getattr(namespace, name)
        for namespace in (torch, torch.Tensor, torch._C._nn)
        for name in dir(namespace)
        if name.endswith("_") and not name.startswith("_") and _writes_elements(name)
    }
    arithmetic = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")
    found |= {getattr(torch.Tensor, f"__i{name}__") for name in (*arithmetic, "and", "or", "xor", "lshift", "rshift")}
    return frozenset({*found, torch.Tensor.__setitem__})


def may_write(function: Callable[..., Any]) -> bool:
    """Whether `written` can find anything in a call without `out=`."""
    if isinstance(function, torch._ops.OpOverload):
        return dispatch.mutates(function)
    if isinstance(function, torch._ops.OpOverloadPacket):
        return bool(_mutating_overloads(function))
    name = getattr(function, "__name__", "")
    return function in in_place_functions() or (name.startswith("_foreach_") and name.endswith("_"))


def written(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call writes to, as far as its spelling tells."""
    if isinstance(function, torch._ops.OpOverload):
        if not dispatch.mutates(function):
            return []
        outs = dispatch.out_names(function)
        names = (each.name for each in dispatch.parameters(function) if each.name not in outs)
        given = dict(zip(names, args, strict=False)) | kwargs
        return [given.get(each) for each in dispatch.mutated_names(function)]
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [given for each in _mutating_overloads(function) for given in written(each, args, kwargs)]
    return list(args[:1]) if may_write(function) else [kwargs.get("out")]


@cache
def _mutating_overloads(packet: Any) -> list[dispatch.Overload]:
    """One for each set of arguments that some overload writes to. Only an `out` form may leave its own out."""
    overloads = [getattr(packet, name) for name in packet.overloads()]
    is_in_place = all(map(dispatch.mutates, overloads))
    return [*{dispatch.mutated_names(op): op for op in overloads if is_in_place or dispatch.out_names(op)}.values()]


def works_on_lists(function: Callable[..., Any]) -> bool:
    """Whether it does the same to each tensor of a list, as optimizers do."""
    return getattr(function, "__name__", "").startswith(
        ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd", "_amp_foreach")
    )


def samplers() -> list[tuple[type, str]]:
    """The methods of `torch.distributions` that draw noise."""
    kinds: list[Any] = [torch.distributions.Distribution]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each.__module__.startswith("torch.") and each not in kinds]
    return [(kind, name) for kind in kinds for name in ("sample", "rsample") if name in vars(kind)]

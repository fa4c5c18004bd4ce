"""What a call does with its tensors, as far as its name tells. Any call that is not known here may do anything."""

from functools import cache
from types import FunctionType
from typing import Any

import torch

from meshfold._torch import hook, spellings, stack
from meshfold.engine.arguments import Args, Kwargs

METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "stride", "storage_offset"}
    | {"dtype", "element_size", "itemsize", "nbytes", "device", "get_device", "layout", "is_floating_point"}
    | {f"is_{what}" for what in ("complex", "contiguous", "cpu", "cuda", "meta", "mkldnn", "nested", "quantized")}
    | {"is_sparse", "is_sparse_csr", "is_inference"}
)
CASTS = frozenset(
    {"to", "type", "type_as", "cpu", "cuda", "bool", "byte", "int", "long", "half", "bfloat16", "float", "double"}
    | {"cfloat", "cdouble"}
)
# These take only a shape, a dtype or a device from their second tensor.
LIKE_ANOTHER = frozenset({"expand_as", "view_as", "reshape_as", "type_as", "to"})
# The forms of these that are not in place give a changed copy of their first tensor.
SCATTERS = frozenset(
    {"scatter", "scatter_add", "scatter_reduce", "masked_scatter", "slice_scatter", "select_scatter"}
    | {f"index_{how}" for how in ("add", "copy", "fill", "put", "reduce")}
)
JOINS = frozenset({"cat", "concat", "concatenate", "stack"})
PRODUCTS = frozenset({"einsum", "matmul", "mm", "bmm", "tensordot"})

_OPERATORS = frozenset({"rdiv", "rtruediv", "rpow", "and", "or", "xor", "invert", "masked_fill", "fill", "zero"})


def name_of(func: hook.Function) -> str:
    """That of the attribute, for one that is read."""
    name = {"__getitem__": "getitem", "__setitem__": "setitem"}.get(getattr(func, "__name__", ""))
    name = name or stack.function_name(func)
    return str(getattr(func.__self__, "__name__", name)) if name == "get" else name  # type: ignore[attr-defined]


def _overloads(name: str) -> list[Any]:
    return [each for each in spellings.spellings(name) if hasattr(each, "tags")]


@cache
def _is_pointwise(name: str) -> bool:
    tags = {tag for each in _overloads(name) for tag in each.tags}
    is_tagged = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return (is_tagged and name not in ("max", "min", "equal")) or name in _OPERATORS


def is_pytorchs(func: hook.Function) -> bool:
    """Another library's function may have the name of one of PyTorch's."""
    if isinstance(func, FunctionType):
        return func.__module__ in ("torch._tensor", "torch.functional", "torch.nn.functional")
    return (
        getattr(func, "namespace", "aten") == "aten" and str(getattr(func, "_qualified_op_name", "aten"))[:4] == "aten"
    )


def is_pointwise(func: hook.Function, args: Args, kwargs: Kwargs) -> bool:
    """In place or not."""
    name = name_of(func).removesuffix("_")
    if not is_pytorchs(func) or kwargs.get("inplace") or kwargs.get("out") is not None:
        return False
    return _is_pointwise(name) and (name != "where" or len(args) + len(kwargs) == 3)


@cache
def _may_be_view(name: str) -> bool:
    is_listed = name in ("getitem", "T", "mT", "real", "imag")
    return is_listed or (name not in ("to", "pin_memory", "as_strided") and spellings.is_view(name))


def may_be_view(func: hook.Function) -> bool:
    return is_pytorchs(func) and _may_be_view(name_of(func))


def is_basic(subscript: object) -> bool:
    """Whether it has only numbers, slices of numbers, None and the ellipsis."""
    entries = subscript if type(subscript) is tuple else (subscript,)
    parts = [
        part for each in entries for part in ((each.start, each.stop, each.step) if type(each) is slice else [each])
    ]
    return all(each is None or each is ... or type(each) is int for each in parts)

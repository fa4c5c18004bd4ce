"""Tensors that stand for IR nodes, and the few ways to make new ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from meshfold._torch.dispatch import StoragelessTensor
from meshfold.folds import Dims, State, TypedFold, kept_shape
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import (
    STORABLE,
    FoldOver,
    Node,
    Place,
    Shape,
    Sources,
    UnsupportedOpError,
    node,
    register_dtype,
)


class UnsupportedDtypeError(UnsupportedOpError):
    """A value has a dtype or a device for which there are no kernels; PyTorch ops can still run it."""


class Traced(StoragelessTensor):
    """Its dtype is what PyTorch would give; its node's is the wider one that a kernel computes in."""

    node: Node
    writable: bool  # False for inputs and anything that shares memory, where a write would be lost

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnsupportedOpError(f"{func} was called on a tensor that escaped from a fused function")

    def data_ptr(self) -> int:
        raise UnsupportedOpError("fuse cannot trace code that reads a tensor's memory")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.node.op}, shape={tuple(self.shape)}, dtype={self.dtype})"


def traced(value: Node, dtype: torch.dtype | None = None) -> Traced:
    dtype = dtype or value.dtype
    if dtype not in STORABLE or 0 in value.shape:
        raise UnsupportedDtypeError(f"there are no kernels for {dtype} of shape {value.shape}")
    tensor = Traced.make(value.shape, value.place.strides if value.op is Kind.WINDOW else None, dtype)
    tensor.node, tensor.writable = value, True
    return tensor


def stand_in(x: torch.Tensor) -> torch.Tensor:
    """A real tensor of one element that promotes as `x` does."""
    return torch.ones((1,) * x.ndim, dtype=x.dtype, device="cpu")


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = [set(sizes) - {1} for sizes in zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise RuntimeError(f"tensors of shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in columns)


def pointwise(op: Primitive, dtype: torch.dtype, *args: Node, attr: torch.dtype | None = None) -> Node:
    return node(op, dtype, *args, attr=attr, shape=broadcast([arg.shape for arg in args]))


def like(value: Node, *args: Node) -> Node:
    """A pointwise node, of other arguments."""
    return node(value.op, value.dtype, *args, attr=value.attr, shape=broadcast([arg.shape for arg in args]))


def widened(value: Node, dtype: torch.dtype) -> Node:
    """`value` in the registers of `dtype`, with no rounding to a narrow storage type."""
    dtype = register_dtype(dtype)
    if value.op is Primitive.CAST and value.dtype == torch.float64 and value.args[0].dtype == torch.float32:
        value = value.args[0]  # a detour through float64 changes nothing, but halves the lanes of a kernel
    return value if value.dtype == dtype else pointwise(Primitive.CAST, dtype, value)


def rounded(value: Node, dtype: torch.dtype) -> Node:
    """`value` as it would be after storing it as `dtype`."""
    value = widened(value, dtype)
    return value if value.dtype == dtype else pointwise(Primitive.ROUND, value.dtype, value, attr=dtype)


def rearranged(value: Node, dims: Iterable[int | None], shape: Shape) -> Node:
    return node(Kind.REARRANGE, value.dtype, value, attr=Sources(tuple(dims)), shape=shape)


def expanded(value: Node, shape: Shape) -> Node:
    if value.shape == shape:
        return value
    new = len(shape) - len(value.shape)
    dims = (None,) * new + tuple(dim if size != 1 else None for dim, size in enumerate(value.shape))
    return rearranged(value, dims, shape)


def window(base: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    return node(Kind.WINDOW, base.dtype, base, attr=Place(tuple(strides), offset), shape=tuple(shape))


def viewed(value: Node, before: torch.Tensor, after: torch.Tensor) -> Node:
    """The view of `value` that `after` is of `before`, which are meta tensors."""
    offset = int(after.storage_offset())
    if (after.shape, after.stride(), offset) == (before.shape, before.stride(), 0):
        return value
    if value.op is Kind.WINDOW:
        return window(value.args[0], after.shape, after.stride(), value.place.offset + offset)
    old = {step: dim for dim, step in enumerate(zip(before.shape, before.stride(), strict=True)) if step[0] != 1}
    steps = [
        (size, stride) if size != 1 and stride else None
        for size, stride in zip(after.shape, after.stride(), strict=True)
    ]
    if offset == 0 and sorted(filter(None, steps)) == sorted(old):
        dims = tuple(old[step] if step else None for step in steps)
        return rearranged(value, dims, tuple(after.shape))
    return window(value, after.shape, after.stride(), offset)


def parts_of(state: Node) -> list[Node]:
    dtypes = (dtype for _, dtype in state.over.fold.identity())
    return [node(Kind.PART, dtype, state, attr=index, shape=state.shape) for index, dtype in enumerate(dtypes)]


def folded(fold: TypedFold, dims: Dims, inputs: Sequence[Traced]) -> State:
    domain = broadcast([x.node.shape for x in inputs])
    shape = kept_shape(domain, dims)
    args = (expanded(x.node, domain) for x in inputs)
    state = node(Kind.FOLD, inputs[0].node.dtype, *args, attr=FoldOver(fold, dims), shape=shape)
    return tuple(map(traced, parts_of(state)))

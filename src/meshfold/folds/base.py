"""What a fold is, and how one runs as PyTorch ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import torch
from torch import Tensor

from meshfold.folds.library import uses_library

Dims = tuple[int, ...]
State = tuple[Tensor, ...]
Identity = tuple[tuple[float, torch.dtype], ...]


class RuleError(ValueError):
    """A rule or fold is malformed, or does not fit the operands that it is used with."""

    __module__ = "meshfold"


class Block(Protocol):
    """The piece of data that `Fold.lift` looks at: a shard, or one tile of a kernel. Results broadcast back."""

    def sum(self, x: Tensor) -> Tensor: ...
    def prod(self, x: Tensor) -> Tensor: ...
    def max(self, x: Tensor) -> Tensor: ...
    def min(self, x: Tensor) -> Tensor: ...
    def count(self, x: Tensor) -> Tensor: ...
    def first(self, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class Fold:
    """A reduction that may be cut into pieces anywhere. A state is a tensor, or a tuple of them.

    lift: from an op's arguments, as one rank has them, to a state. By default, the op itself.
    merge: from two states to one. It must be associative and commutative. It never sees an empty shard.
    finish: from the state of all shards to the op's outputs. By default, the state is the outputs.
    """

    __module__ = "meshfold"

    merge: Callable[[Any, Any], Any]
    lift: Callable[..., Any] | None = None
    finish: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name in ("merge", "lift", "finish"):
            if not (callable(step := getattr(self, name)) or (step is None and name != "merge")):
                raise RuleError(f"a Fold needs {name} to be a function, got {step!r}")


if TYPE_CHECKING:  # a type checker cannot be told that a subclass has fewer fields
    _Fold = object
else:
    _Fold = Fold


@dataclass(frozen=True)
class TypedFold(_Fold):
    """For data of one dtype, with the steps as methods. It has an identity, so kernels can cut it into tiles."""

    dtype: torch.dtype
    list_dims: ClassVar[int] = 0  # trailing dims of the state that `merge` needs whole
    if not TYPE_CHECKING:
        merge: ClassVar
        lift: ClassVar
        finish: ClassVar

    def identity(self) -> Identity:
        """The value and dtype of each part of the state of no data."""
        raise NotImplementedError

    def lift(self, block: Block, *inputs: Tensor) -> State:
        """The state of a non-empty block."""
        raise NotImplementedError

    def lift_by_library(self, dims: Dims, *inputs: Tensor) -> State:
        """`lift` of a whole shard, in as few passes as ATen's kernels allow."""
        return self.lift(TensorBlock(dims), *inputs)

    def merge(self, left: State, right: State) -> State:
        raise NotImplementedError

    def merge_by_library(self, stacked: State) -> State:
        """`merge` of the states along dim 0, in a number of launches that does not grow with theirs."""
        return tuple(part.squeeze(0) for part in self.lift_by_library((0,), *stacked))

    def finish(self, state: State) -> Tensor:
        return state[0]

    def empty(self, shape: Sequence[int], device: torch.device) -> State:
        """The identity, once for each element of `shape`."""
        return tuple(torch.full(shape, value, dtype=dtype, device=device) for value, dtype in self.identity())


def kept_shape(shape: Sequence[int], dims: Dims) -> tuple[int, ...]:
    """`shape` after a reduction over `dims` with keepdim."""
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


@dataclass(frozen=True)
class TensorBlock:
    """A block that spans `dims` of real tensors. No dims means single elements, not all of them."""

    dims: Dims

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(self.dims, keepdim=True, dtype=x.dtype) if self.dims else x.clone()

    def prod(self, x: Tensor) -> Tensor:
        for dim in self.dims:
            x = x.prod(dim, keepdim=True, dtype=x.dtype)
        return x if self.dims else x.clone()

    def max(self, x: Tensor) -> Tensor:
        return x.amax(self.dims, keepdim=True) if self.dims else x.clone()

    def min(self, x: Tensor) -> Tensor:
        return x.amin(self.dims, keepdim=True) if self.dims else x.clone()

    def count(self, x: Tensor) -> Tensor:
        return x.new_full(kept_shape(x.shape, self.dims), math.prod(x.shape[d] for d in self.dims), dtype=torch.int64)

    def first(self, x: Tensor) -> Tensor:
        return self.sum(x[tuple(slice(1 if dim in self.dims else None) for dim in range(x.ndim))].detach())


def as_rows(x: Tensor, dims: Dims) -> tuple[Tensor, int]:
    """`x` with `dims` joined into one, for a kernel that takes a single dim; and which that is."""
    if len(dims) == 1:
        return x, dims[0]
    return x.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)), -1


def merge_stacked(fold: TypedFold, stacked: State) -> State:
    """Merge states stacked along dim 0, in an order that only their shape decides."""
    if uses_library(*stacked) and stacked[0].numel():
        return fold.merge_by_library(stacked)
    while (count := stacked[0].shape[0]) > 1:
        paired = count - count % 2
        merged = fold.merge(tuple(p[0:paired:2] for p in stacked), tuple(p[1:paired:2] for p in stacked))
        if paired < count:
            merged = tuple(torch.cat([pairs, part[paired:]]) for pairs, part in zip(merged, stacked, strict=True))
        stacked = merged
    return tuple(part[0] for part in stacked)

"""What a fold is, and how one runs as PyTorch ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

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


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Fold:
    """A reduction that may be cut into pieces anywhere. A state is a tensor, or a tuple of them.

    lift: from an op's arguments, as one rank has them, to a state. By default, the op itself.
    merge: from two states to one. It must be associative and commutative. It never sees an empty shard.
    finish: from the state of all shards to the op's outputs. By default, the state is the outputs.
    """

    __module__ = "meshfold"

    # Subclasses write the steps as methods, for data of one dtype. With an identity, kernels can cut them into tiles.
    dtype: torch.dtype
    list_dims: ClassVar[int] = 0  # trailing dims of the state that `merge` needs whole

    def __init__(
        self,
        *,
        merge: Callable[[Any, Any], Any],
        lift: Callable[..., Any] | None = None,
        finish: Callable[[Any], Any] | None = None,
    ) -> None:
        vars(self).update(merge=merge, lift=lift, finish=finish)
        for name, step in vars(self).items():
            if not (callable(step) or (step is None and name != "merge")):
                raise RuleError(f"a Fold needs {name} to be a function, got {step!r}")

    def identity(self) -> Identity:
        """The value and dtype of each part of the state of no data."""
        raise NotImplementedError

    def lift(self, block: Block, *inputs: Tensor) -> State:
        """The state of a non-empty block."""
        raise NotImplementedError

    def merge(self, left: State, right: State) -> State:
        raise NotImplementedError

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


def merge_stacked(fold: Fold, stacked: State) -> State:
    """Merge states stacked along dim 0, neighbour with neighbour, in an order that only their number decides."""
    while (count := stacked[0].shape[0]) > 1:
        paired = count - count % 2
        merged = fold.merge(tuple(p[0:paired:2] for p in stacked), tuple(p[1:paired:2] for p in stacked))
        if paired < count:
            merged = tuple(torch.cat([pairs, part[paired:]]) for pairs, part in zip(merged, stacked, strict=True))
        stacked = merged
    return tuple(part[0] for part in stacked)

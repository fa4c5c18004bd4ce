"""An expression is a graph of steps over small leaves, from which any box of a large tensor can be computed.

    rows, columns = Leaf.of(places[:, None]), Leaf.of(places[None, :])
    causal = Step((rows, columns), torch.bool, aten.ge.Tensor, (PART, PART))
    causal.evaluate(lambda leaf: cut_to_a_tile(leaf.values))

All leaves have as many dims as the tensor, or none, and broadcast to it. A view of the tensor is therefore the same
steps over views of the leaves. Steps are ATen ops, so a replay has PyTorch's bits on any device.
"""

import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._cache import cached_property
from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold._torch.saved import saving
from meshfold.dtensor.boundary import whole
from meshfold.dtensor.deferred.formulas.views import (
    Cast,
    Inexpressible,
    Rearrangement,
    Reshape,
    Take,
    compact,
    is_large,
)

PART: Any = object()  # stands for the next part among the arguments of a step

_serial_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class Expression:
    parts: tuple["Expression", ...]
    dtype: torch.dtype
    needs_gradient: bool = field(init=False)
    has_product: bool = field(init=False)

    def __post_init__(self) -> None:
        is_source = isinstance(self, Leaf) and self.source is not None
        vars(self).update(
            needs_gradient=is_source or any(part.needs_gradient for part in self.parts),
            has_product=isinstance(self, Product) or any(part.has_product for part in self.parts),
        )

    def apply(self, *values: Tensor) -> Tensor:
        """Its values in a box, given those of its parts. They may only broadcast to the box."""
        raise NotImplementedError

    def nodes(self) -> list["Expression"]:
        """Those that it is made from, each after its own parts, and at last itself."""
        done: dict[Expression, None] = {}
        waiting: list[Expression] = [self]
        while waiting:
            if missing := [part for part in waiting[-1].parts if part not in done]:
                waiting += missing
            else:
                done[waiting.pop()] = None
        return [*done]

    def leaves(self) -> list["Leaf"]:
        return [node for node in self.nodes() if isinstance(node, Leaf)]

    def varies_along(self, dim: int) -> bool:
        """For an expression that has no product."""
        return any(x.values.ndim and x.values.shape[dim] > 1 for x in self.leaves() if not isinstance(x, Table))

    def _own_key(self) -> Hashable:
        return type(self).__name__, self.dtype

    def key(self) -> Hashable:
        """Equal for the same steps over the same leaves, as when each layer converts a mask in the same way."""
        places = {node: n for n, node in enumerate(self.nodes())}
        return tuple((node._own_key(), *(places[part] for part in node.parts)) for node in places)

    def evaluate(self, read: Callable[["Leaf"], Tensor]) -> Tensor:
        """`read` gives a leaf's part of the box."""
        nodes, found = self.nodes(), dict[Expression, Tensor]()
        last_use = {part: node for node in nodes for part in node.parts}
        with hook.unheard(), dispatch.without_autocast():
            for node in nodes:
                found[node] = read(node) if isinstance(node, Leaf) else node.apply(*(found[x] for x in node.parts))
                for part in node.parts:
                    if last_use[part] is node:
                        found.pop(part, None)
        return found[self]

    def rebuilt(self, change: Callable[["Expression"], "Expression | None"]) -> "Expression":
        """With other nodes in place of those for which `change` gives one."""
        new: dict[Expression, Expression] = {}
        for node in self.nodes():
            new[node] = change(node) or (replace(node, parts=tuple(new[x] for x in node.parts)) if node.parts else node)
        return new[self]

    def viewed(self, views: Sequence[Rearrangement]) -> "Expression":
        """It raises `Inexpressible` if the leaves cannot follow."""
        if self.has_product and not all(view.keeps_matrices for view in views):
            raise Inexpressible
        return (
            self.rebuilt(lambda x: reduce(type(x).through, views, x) if isinstance(x, Leaf) else None)
            if views
            else self
        )

    def detached(self) -> "Expression":
        if not self.needs_gradient:
            return self
        return self.rebuilt(lambda node: replace(node, source=None) if isinstance(node, Leaf) else None)


@dataclass(frozen=True, eq=False)
class Leaf(Expression):
    """A snapshot of a tensor, whole on every rank."""

    snapshot: Tensor
    source: Tensor | None = None  # the tensor itself, if it needs a gradient
    version: int = 0  # of the source, when it was read
    views: tuple[Rearrangement, ...] = ()  # that lead from the snapshot to the values
    number: int = field(default_factory=lambda: next(_serial_numbers))
    # Somebody may ask for the gradient of a formula that is made from it, so autograd must not be led round that.
    is_watched: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """A sharded tensor is gathered now, so that reading a mask never communicates."""
        source = x if x.requires_grad and torch.is_grad_enabled() else None
        with hook.unheard(), torch.no_grad():
            snapshot = cls._snapshot(x)
        leaf = cls((), x.dtype, snapshot, source, dtensor.version(x))
        return leaf if cls is not Leaf else leaf._without_repeats()

    @staticmethod
    def _snapshot(x: Tensor) -> Tensor:
        may_be_a_weight = x.is_floating_point() and (x.requires_grad or type(dtensor.base_of(x)) is not Tensor)
        if isinstance(x, DTensor):
            x = dtensor.local_of(x) if dtensor.is_replicated(x) else whole(compact(x), x.device_mesh).expand(x.shape)
        stored = compact(x.detach())
        return (saving.snapshot(stored, may_be_a_weight) if is_large(stored) else stored.clone()).expand(x.shape)

    def _without_repeats(self) -> Self:
        with hook.unheard():
            pairs = enumerate(zip(self.snapshot.shape, compact(self.snapshot).shape, strict=True))
            return replace(self, views=tuple(Take(d, range(1), self.snapshot.ndim) for d, (a, b) in pairs if a != b))

    @property
    def is_stale(self) -> bool:
        """Whether the source has been written to, and so can no longer take this leaf's gradient."""
        return self.source is not None and dtensor.version(self.source) != self.version

    def follow(self, x: Tensor) -> Tensor:
        """From something like the snapshot to something like the values."""
        for view in self.views:
            x = view(x)
        return x

    @cached_property
    def values(self) -> Tensor:
        with hook.unheard():
            return self.follow(self.snapshot)

    def _own_key(self) -> Hashable:
        is_number = type(self) is Leaf and not self.snapshot.ndim and self.snapshot.is_cpu and self.source is None
        return (self.dtype, repr(self.snapshot.item())) if is_number else (self.number, self.views)

    def through(self, view: Rearrangement) -> "Leaf":
        if not self.snapshot.ndim:
            return self
        if isinstance(view, Reshape) and self.views[-1:] == (view.inverse(),):
            return replace(self, views=self.views[:-1])
        if isinstance(view, Reshape) and type(self) is Leaf:
            view.check(self.values.shape)
        return replace(self, views=(*self.views, view))


class Table(Leaf):
    """A tensor in which a step looks values up. It is read whole for any box."""

    def through(self, view: Rearrangement) -> Leaf:
        return self


class Factor(Leaf):
    """One side of a product, or keys with repeated heads. It stays sharded, since attention decides what to send."""

    @staticmethod
    def _snapshot(x: Tensor) -> Tensor:
        assert isinstance(x, DTensor)
        return dtensor.wrap(saving.snapshot(dtensor.local_of(x).detach()), watched.plain_spec(x))

    def converted(self, dtype: torch.dtype) -> "Factor":
        return self if dtype == self.dtype else replace(self, dtype=dtype, views=(*self.views, Cast(dtype)))


@dataclass(frozen=True, eq=False)
class Step(Expression):
    """A pointwise call. `args` has `PART` in place of each tensor."""

    op: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, *values: Tensor) -> Tensor:
        remaining = iter(values)
        return self.op(*[next(remaining) if each is PART else each for each in self.args], **self.kwargs)

    def _own_key(self) -> Hashable:
        return self.op, self.dtype, repr((self.args, self.kwargs))

    @property
    def name(self) -> str:
        return self.op.__name__.partition(".")[0]


def step(op: Callable[..., Tensor], dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Step:
    parts = tuple(each for each in args if isinstance(each, Expression))
    return Step(parts, dtype, op, tuple(PART if isinstance(each, Expression) else each for each in args), kwargs)


def cast(x: Expression, dtype: torch.dtype) -> Expression:
    return x if x.dtype == dtype else step(torch.ops.aten._to_copy.default, dtype, x, dtype=dtype)


def constant(value: Any, dtype: torch.dtype, ndim: int, device: torch.device) -> Leaf:
    with hook.unheard():
        return Leaf((), dtype, torch.full([1] * ndim, value, dtype=dtype, device=device))


def places(dim: int, shape: Sequence[int], device: torch.device, first: int = 0) -> Leaf:
    """Each element's index along `dim`, counted from `first`."""
    with hook.unheard():
        ramp = torch.arange(first, first + shape[dim], device=device)
        return Leaf((), torch.int64, ramp.view([-1 if d == dim % len(shape) else 1 for d in range(len(shape))]))


# The kinds below occur only in scores. A box of those always has whole rows.


class Product(Expression):
    def apply(self, *values: Tensor) -> Tensor:
        return torch.matmul(*values)


class Softmax(Expression):
    def apply(self, *values: Tensor) -> Tensor:
        return values[0].softmax(-1, dtype=self.dtype)


class RowMaximum(Expression):
    """The largest number in each row, or its place if the dtype is an integer."""

    def apply(self, *values: Tensor) -> Tensor:
        return values[0].max(-1, keepdim=True)[0 if self.dtype.is_floating_point else 1]


class RowSum(Expression):
    def apply(self, *values: Tensor) -> Tensor:
        return values[0].sum(-1, keepdim=True)


class WithSink(Expression):
    """Scores, and one more column."""

    def apply(self, *values: Tensor) -> Tensor:
        scores, sink = values
        leading = torch.broadcast_shapes(scores.shape[:-1], sink.shape[:-1])
        return torch.cat([scores.expand(*leading, -1), sink.expand(*leading, 1)], -1)


class WithoutSink(Expression):
    def apply(self, *values: Tensor) -> Tensor:
        return values[0][..., :-1]

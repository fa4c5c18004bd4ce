"""`Formula`, the kind of deferred tensor that holds an expression in place of its values.

Formulas are made below autograd, so each has the graph, the version and the views that its stored form would have.
A formula and its views share a `Memory`. A write that can be recorded gives that a new expression, and all see it.

A call that needs the values gets them from `stored`, and the tensor itself stays a formula. So a checkpoint finds its
inputs as it did the first time. Only a call that may write to the memory, or hand it out, makes the tensor ordinary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold.dtensor.boundary import communicator, layout_on
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.deferred.formulas import storing
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor
from meshfold.dtensor.deferred.formulas.views import Rearrangement, has_two_long_dims
from meshfold.dtensor.views import copies
from meshfold.kernel.ir.strides import dense_strides
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports


@dataclass(eq=False)
class Memory:
    """What a formula and its views would share if they were stored."""

    expression: Expression
    mesh: DeviceMesh
    layout: Layout
    device: torch.device
    has_merged_view: bool = False  # The present leaves can follow that view, but others might not.
    base: DTensor | None = None  # the values, once the tensors have become ordinary


class Link(NamedTuple):
    """One view op on the way from the base to a tensor."""

    replay: Callable[[Tensor], Tensor]  # on a stored tensor
    change: Callable[[Expression], Expression]
    views: Sequence[Rearrangement]
    is_writable: bool  # Each of its elements is one of its parent's, and `views` says which.


def _without_memory(mesh: DeviceMesh, layout: Layout, device: torch.device) -> Tensor:
    shape = layout.local_shape(communicator(mesh).coordinate)
    return torch.empty_strided(shape, [0] * len(shape), dtype=layout.dtype, device=device)


def moved(placements: Sequence[Placement], views: Sequence[Rearrangement]) -> tuple[Placement, ...]:
    """A formula can be computed in any layout. It claims the one that its operands suggest."""
    dims = [found[0] if (found := dtensor.sharding(each)) else None for each in placements]
    for view in views:
        dims = [None if dim is None else view.moved(dim) for dim in dims]
    return tuple(Replicate() if dim is None else Shard(dim) for dim in dims)


class Formula(Deferred):
    """The watcher of one tensor."""

    holds_no_data = True

    def __init__(self, memory: Memory, layout: Layout, path: tuple[Link, ...] = ()) -> None:
        super().__init__(layout)
        self.memory, self.path = memory, path
        self._seen: Expression | None = None  # the memory's expression, when the next two were made
        self._expression = memory.expression
        self._stored: DTensor | None = None

    @staticmethod
    def tensor(expression: Expression, mesh: DeviceMesh, layout: Layout, device: torch.device) -> DTensor:
        strides = dense_strides(layout.shape, tuple(range(len(layout.shape))))
        spec = dtensor.make_spec(mesh, layout.placements, layout.shape, strides, layout.dtype, False)
        with hook.unheard():
            made = dtensor.wrap(_without_memory(mesh, layout, device), spec)
        return watched.watch(made, Formula(Memory(expression, mesh, layout, device), layout))

    def view(self, x: DTensor, like: Tensor, link: Link, new: Expression | None) -> DTensor:
        """A view of `x`, which this watches, with the shape and strides of `like`, and the expression `new`."""
        mesh, device = self.memory.mesh, self.memory.device
        layout = layout_on(mesh, like.shape, like.dtype, moved(self.layout.placements, link.views))
        spec = dtensor.make_spec(mesh, layout.placements, layout.shape, like.stride(), layout.dtype, False)
        watcher = Formula(self.memory, layout, (*self.path, link))
        if new:
            watcher._seen, watcher._expression = self.memory.expression, new
        return watched.watch(dtensor.wrap_as_view(x, _without_memory(mesh, layout, device), spec), watcher)

    @property
    def is_usable(self) -> bool:
        return self.memory.base is None

    @property
    def expression(self) -> Expression:
        if self._seen is not self.memory.expression:
            found = self.memory.expression
            for link in self.path:
                found = link.change(found)
            self._seen, self._expression, self._stored = self.memory.expression, found, None
        return self._expression

    def _stored_layout(self) -> Layout:
        """An expanded view is stored as one, with a size of 1 along the dims in which nothing varies."""
        expression, layout = self.expression, self.layout
        if expression.has_product or isinstance(expression, Factor) or all(link.is_writable for link in self.path):
            return layout
        for dim, cuts in enumerate(layout.cuts):
            layout = layout if cuts or expression.varies_along(dim) else layout.resized(dim, 1)
        return layout

    def stored(self) -> DTensor:
        """An ordinary tensor with the values, to be read only. All ranks call this."""
        expression = self.expression
        if self._stored is None:
            self._report()
            self._stored = storing.stored(expression, self.memory.mesh, self._stored_layout(), self.memory.device)
            if self._stored.shape != self.layout.shape:
                with copies.below_autograd():
                    self._stored = cast(DTensor, self._stored.expand(self.layout.shape))
        return dtensor.detached_alias(self._stored)

    def report(self) -> None:
        """Say that the running call has its values stored."""
        self._report()

    def cost(self) -> str | None:
        """Repeated keys, or one row of a mask, cost what the model has asked for."""
        layout = self._stored_layout()
        if isinstance(self.expression, Factor) or not has_two_long_dims(layout.shape):
            return None
        return f"stores {reports.format_bytes(layout.largest_shard * layout.dtype.itemsize)} on each rank"

    def compute(self) -> None:
        memory = self.memory
        memory.base = storing.stored(memory.expression, memory.mesh, memory.layout, memory.device)
        for leaf in () if isinstance(memory.expression, Factor) else memory.expression.leaves():
            leaf.is_watched.set()

    def before_read(self, x: Any) -> None:
        if self.memory.base is None:
            Formula(self.memory, self.memory.layout)._report()
            self.compute()
        with dispatch.inference_like(x), copies.below_autograd(), hook.unheard():
            values: Any = self.memory.base
            for link in self.path:
                values = link.replay(values)
            watched.take_over(x, values)

    def _is_from_outside_checkpoint(self) -> bool:
        """It may be, but it will still be a formula in the second pass."""
        return False

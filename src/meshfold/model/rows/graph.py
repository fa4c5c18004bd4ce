"""The graph of a formula: steps that treat each row by itself, over leaves that are in memory.

A tensor of a formula has leading dims, which may be sharded, and *features*, which are whole. A *row* is one place in
the leading dims. Steps see only blocks of the shape `[rows, *features]`, so they do not mind how the rows are arranged.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from meshfold._cache import BoundedCache, cached_property
from meshfold._torch import dtensor, hook
from meshfold._torch.saved.once import Kept
from meshfold._torch.saved.saving import snapshot
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, layout_on, leave, on_mesh
from meshfold.dtensor.deferred.observers import Mark
from meshfold.dtensor.deferred.permuted import Shuffle
from meshfold.dtensor.keys import plan_cache
from meshfold.mesh.layout import Layout

Shape = tuple[int, ...]

VERY_WIDE = 8  # Logits are more than this many times as wide as their input, and a feed-forward block is not.

_exits: BoundedCache[Exit] = plan_cache(256)


@dataclass(frozen=True)
class Rows:
    """The leading dims that the tensors of a formula have in common, and where their rows lie."""

    mesh: DeviceMesh
    shape: Shape
    placements: tuple[Placement, ...]
    order: Shuffle | None = None  # that of the leaves, if the rows were picked and not sent, as an expert's are

    @staticmethod
    def of(x: DTensor, ndim: int) -> "Rows":
        """With the placements of `x`, as far as they shard its first `ndim` dims."""
        shardings = zip(x.placements, map(dtensor.sharding, x.placements), strict=True)
        placements = tuple(each if found and found[0] < ndim else Replicate() for each, found in shardings)
        return Rows(x.device_mesh, tuple(x.shape[:ndim]), placements)

    def layout(self, features: Shape = (), dtype: torch.dtype = torch.bool) -> Layout:
        return layout_on(self.mesh, (*self.shape, *features), dtype, self.placements)

    def exit(self, features: Shape, dtype: torch.dtype) -> Exit:
        key = self.mesh, id(self.mesh), self.shape, self.placements, features, dtype
        if (found := _exits.get(key)) is None:
            layout = self.layout(features, dtype)
            found = _exits.store(key, Exit(self.mesh, layout, layout))
        return found

    def stored(self, x: Tensor) -> Tensor:
        """`x` in the order of the leaves."""
        return self.order.stored(x) if self.order else x

    def restored(self, x: Tensor) -> DTensor:
        """The reverse of `stored`, which sends nothing."""
        return cast(DTensor, self.order.restored(cast(DTensor, x)) if self.order else x)

    @cached_property
    def local_shape(self) -> Shape:
        return self.layout().local_shape(communicator(self.mesh).coordinate)


class Role(Enum):
    PRODUCT = auto()  # of rows and a matrix
    VIEW = auto()
    SUM = auto()  # Its derivative reads no operand that has a gradient, as with a sum, a copy or a cast.
    OTHER = auto()


@dataclass(frozen=True, eq=False)
class Step:
    run: Callable[..., Tensor]  # It takes a block of each operand that has rows, and the others whole.
    role: Role
    is_recorded: bool  # by autograd


class Leaf:
    """An operand with the values that it had when it was used, whatever is written to it or freed later."""

    def __init__(self, x: Tensor, rows: Rows, has_rows: bool, is_recorded: bool) -> None:
        """`is_recorded` tells whether autograd has recorded the call that uses `x`."""
        self.key: Hashable = id(reference := weakref.ref(x)), dtensor.version(x), has_rows, is_recorded
        if x.is_inference():  # It counts no writes, so two uses may have seen different values.
            self.key = id(self)
        self._reference, given = reference, on_mesh(x, rows.mesh)
        if has_rows:
            features = tuple(x.shape[len(rows.shape) :])
            is_broadcast = given.shape[: len(rows.shape)] != rows.shape
            given = cast(DTensor, rows.stored(given.expand(*rows.shape, *features) if is_broadcast else given))
            own = rows.exit(features, x.dtype)
            local = enter(given, Entry(own.computed, Exit(rows.mesh, own.computed, layout_of(given).settled())))
            self.tensor: DTensor = leave([snapshot(local) if local.is_contiguous() else local], [own])[0]
        else:
            # FSDP frees a weight by resizing its storage, which a copy-on-write snapshot does not survive.
            self.tensor = given.clone()  # type: ignore[assignment]
        # A backward gets a weight back from FSDP, so its copy can go as soon as the formula has been computed.
        is_weight = not has_rows and is_recorded and (x.requires_grad or x.ndim > 1)
        self._for_backward = dtensor.local_of(given if is_weight else self.tensor)
        self.has_rows, self._entered = has_rows, dict[tuple[Rows, bool], Tensor]()

    @cached_property
    def kept(self) -> Kept:
        return Kept(self._for_backward)

    def entered(self, rows: Rows) -> Tensor:
        """This rank's part, which autograd follows. Each rank's rows give a share of a weight's gradient."""
        if (known := self._entered.get(key := (rows, torch.is_grad_enabled()))) is not None:
            return known
        layout = of_gradient = layout_of(self.tensor)
        if not self.has_rows:
            shares = rows.layout().sharding_mesh_dims
            of_gradient = layout.placed([Partial() if m in shares else Replicate() for m in range(rows.mesh.ndim)])
        entry = Entry(layout, Exit(rows.mesh, of_gradient, of_gradient), fills_in=False)
        return self._entered.setdefault(key, enter(self.tensor, entry))


@dataclass(eq=False)
class Node:
    """A value of a formula. Once it is *sealed* it has a leaf, and later formulas begin there."""

    rows: Rows | None  # None for an operand that every block reads whole
    features: Shape
    dtype: torch.dtype
    step: Step | None = None
    args: Sequence["Node"] = ()
    leaf: Leaf | None = None
    own_tensor: Callable[[], Tensor | None] = lambda: None
    marks: list[Mark] = field(default_factory=list)  # of the tensors that stand for it
    hooks: list[hook.Function] = field(default_factory=list)  # They must run before any backward through it.

    @staticmethod
    def of_operand(x: Tensor, rows: Rows, has_rows: bool, is_recorded: bool) -> "Node":
        features = tuple(x.shape[len(rows.shape) if has_rows else 0 :])
        return Node(rows if has_rows else None, features, x.dtype, leaf=Leaf(x, rows, has_rows, is_recorded))

    @cached_property
    def width(self) -> int:
        return math.prod(self.features)

    def has_role(self, role: Role) -> bool:
        return self.step is not None and self.step.role is role

    @cached_property
    def is_dense(self) -> bool:
        """Whether it has activations, rather than labels, a mask or a weight."""
        return self.rows is not None and self.dtype.is_floating_point

    @property
    def widening(self) -> float:
        """For a product, how many times as wide as its input it is."""
        return self.width / max(next(x.width for x in self.args if x.rows), 1) if self.has_role(Role.PRODUCT) else 0


def in_order(roots: Iterable[Node]) -> list[Node]:
    """All that these need, each after its arguments."""
    found: dict[Node, None] = {}

    def add(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node not in found:
                add(node.args)
                found[node] = None

    add(roots)
    ordered = [*found]
    found.clear()  # The function refers to itself, and would keep the leaves alive until the next garbage collection.
    return ordered

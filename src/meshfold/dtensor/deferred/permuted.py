"""Rows that were picked by a sharded index, and have not been sent yet.

`x[index]` would send each row to the rank that has its place in the result. A mixture of experts only works on each
row by itself, and then picks them back. So the result is *stored* in an order that leaves rows where they were, calls
that do not care for the order run on what is stored, and any other use first sends the rows to their places.
The rows may lie along any dim, as the edges of a batch of graphs do.

`Shuffle.stored` and `Shuffle.restored` lead to the stored rows and back, and each is the other's gradient. So gradients
stay unsent too. Such a gradient must only reach the node of a deferred tensor, since others may read its shard unseen.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from meshfold._torch import dispatch, dtensor, patches, watched
from meshfold.dtensor.boundary import Exit, communicator, layout_of, on_mesh, relayout
from meshfold.dtensor.deferred.base import Deferred, at_once, compute
from meshfold.dtensor.deferred.packing import Packing
from meshfold.dtensor.views import copies
from meshfold.mesh.algorithms.by_index import Delivery
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.reports import format_bytes

Replay = Callable[[], DTensor]  # makes a view again, of a base that has been computed


class Shuffle:
    """The order of storage for rows that lie in the shards `holders`, which is whole. `home` is their table's layout.

    Shards keep their usual lengths, and so the work stays balanced: only a rank's surplus goes to its neighbours.
    """

    def __init__(self, mesh: DeviceMesh, home: Layout, holders: Tensor) -> None:
        self.mesh, self.home, self.count = mesh, home, len(holders)
        self.placements, count = Packing(mesh, home).placements, max(self.count, 1)
        self.shards = Packing(mesh, home.resized(0, self.count).placed(self.placements)).holders(holders.device)
        by_source = holders.argsort(stable=True)
        self.places = (
            self.shards * count + by_source
        ).sort().values % count  # of each stored row; they ascend in a shard
        self.slots = self.places.argsort()  # where the row of each place is stored
        self.bytes_saved = home.resized(0, self.count).nbytes  # by not sending the rows as they were picked
        self.bytes_sent, self.is_of_edges = 0, False
        self._lease = patches.lease()  # for the gradients

    def is_like(self, other: "Shuffle") -> bool:
        """Two picks by one index give the same order."""
        same_shards = (other.mesh, other.placements) == (self.mesh, self.placements)
        return other.places is self.places or (same_shards and torch.equal(other.places, self.places))

    def sharded(self, x: Tensor, dim: int = 0) -> DTensor:
        x, placements = on_mesh(x, self.mesh), tuple(Shard(dim) if p.is_shard() else p for p in self.placements)
        return x if x.placements == placements else relayout(x, layout_of(x).placed(placements))

    def own_places(self) -> Tensor:
        return dtensor.local_of(self.sharded(self.places))

    def taken(self, x: Tensor, index: Tensor, dim: int = 0) -> DTensor:
        """The rows of `x` at `index`, which is whole, sent at once."""
        return self.sharded(at_once(torch.index_select, on_mesh(x, self.mesh), dim, self.sharded(index)), dim)

    def stored(self, x: Tensor, dim: int = 0) -> DTensor:
        """The rows of `x` in this order, as an ordinary DTensor."""
        found = Reorderable.of(x)
        if found and found.dim != dim:
            compute([x])
        elif isinstance(found, Permuted) and not self.is_like(other := found.shuffle):
            return self.taken(other.stored(x, dim), other.slots[self.places], dim)
        elif found:
            unmarked: DTensor = _Stored.apply(x, self, found)
            return unmarked
        return self.taken(x, self.places, dim)

    def restored(self, data: DTensor, dim: int = 0) -> Tensor:
        """What `data` is the stored form of."""
        if (layout := layout_of(data)).is_pending or any(cut.split_factor > 1 for cut in layout.cuts[dim]):
            return self.taken(data, self.slots, dim)
        marked: Tensor = _Restored.apply(data, self, dim)
        return marked


class Reorderable(Deferred):
    """A tensor that can give its rows in the order of a shuffle without sending them."""

    dim = 0  # along which the rows lie

    def in_order(self, x: DTensor, shuffle: Shuffle) -> DTensor:
        raise NotImplementedError


class Permuted(Reorderable):
    """A tensor whose shards hold `data`, its rows in the order of `shuffle`. Views that keep the rows share this."""

    def __init__(self, shuffle: Shuffle, data: DTensor, dim: int = 0) -> None:
        super().__init__(layout_of(data))
        self.shuffle, self.dim, self.has_pieces = shuffle, dim, False
        self._data = dtensor.local_of(data).detach()
        self._locals: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def watching(self, x: DTensor, replay: Replay | None = None) -> DTensor:
        """`x` has a local tensor of its own, in the memory of the stored rows."""
        local = dtensor.local_of(x)
        self._locals[id(local)] = local
        return watched.watch(x, self)

    def replay_of(self, x: DTensor) -> Replay:
        """Gives a tensor with the values of `x`, that lies outside autograd, and is computed."""
        local = watched.stale_local(x).detach()
        alias = self.watching(dtensor.wrap(local, watched.plain_spec(x)))
        return lambda: (compute([alias]), alias)[1]

    def in_order(self, x: DTensor, shuffle: Shuffle) -> DTensor:
        return dtensor.detached_alias(x)

    def cost(self) -> str | None:
        """Up to what the pick would have sent, nothing is lost by sending later."""
        sent, saved = self.shuffle.bytes_sent + self.layout.nbytes, self.shuffle.bytes_saved
        if sent <= saved or not self.layout.cuts[self.dim]:
            return None
        return f"sends its rows to their places ({format_bytes(sent)} so far, for a pick of {format_bytes(saved)})"

    def compute(self) -> None:
        layout, dim, comm, slots = self.layout, self.dim, communicator(self.shuffle.mesh), self.shuffle.slots
        group = Group(comm, tuple(cut.mesh_dim for cut in layout.cuts[dim]))
        wanted = slots[layout.held(dim, comm.coordinate).indices(slots.device)]
        shards = [layout.held(dim, each) for each in group.coordinates()]
        rows = Delivery(group, shards, wanted, by_element=False).read(self._data.movedim(dim, 0))
        self._move_to(rows.movedim(0, dim).contiguous())
        self.shuffle.bytes_sent += layout.nbytes
        del self._data

    def before_write(self) -> None:
        self._move_to(self._data.clone())

    def _move_to(self, fresh: Tensor) -> None:
        """Values change only in new memory, because a backward may have kept the stored rows."""
        shift = fresh.storage_offset() - self._data.storage_offset()
        for local in list(self._locals.values()):
            local.set_(fresh.untyped_storage(), max(local.storage_offset() + shift, 0), local.shape, local.stride())
        self._data = fresh


class Piece(Permuted):
    """A run of the rows of another such tensor, in an order of its own.

    It is a view, but has other memory. So once either is computed, as for a write, it becomes the usual copy that
    stands in for a view.
    """

    def __init__(self, shuffle: Shuffle, data: DTensor, base: Permuted) -> None:
        super().__init__(shuffle, data)
        self._base, self._replays = base, dict[int, Replay]()
        base.has_pieces = True

    @property
    def is_usable(self) -> bool:
        return not self.is_computed and self._base.is_usable

    def watching(self, x: DTensor, replay: Replay | None = None) -> DTensor:
        assert replay
        self._replays[id(dtensor.local_of(x))] = replay
        return watched.watch(x, self)

    def replay_of(self, x: DTensor) -> Replay:
        return self._replays[id(watched.stale_local(x))]

    def cost(self) -> None:
        """The base reports."""

    def compute(self) -> None:
        del self._data

    def release(self, x: Any) -> None:
        with dispatch.inference_like(x), copies.below_autograd():
            watched.take_over(x, self.replay_of(x)())


def shuffle_of(x: object, dim: int = 0) -> Shuffle | None:
    return found.shuffle if (found := Permuted.of(x)) and found.dim == dim else None


def first_shuffle(tensors: Sequence[Tensor]) -> Shuffle | None:
    """That of the largest tensor which has one. Fewer than two rows have no order to speak of."""
    found = [each for x in tensors if (each := Permuted.of(x))]
    return max(found, key=lambda each: (each.shuffle.count > 1, each.layout.nbytes)).shuffle if found else None


def dense_alias(data: DTensor) -> DTensor:
    """The same values, row-major, in a local tensor of their own that has no lazy conjugation."""
    layout, local = layout_of(data), dtensor.local_of(cast(DTensor, data.resolve_conj().resolve_neg()))
    return Exit(data.device_mesh, layout, layout).wrap(local.detach().resolve_conj().resolve_neg())


class _Stored(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: DTensor, shuffle: Shuffle, deferred: Reorderable) -> DTensor:
        ctx.shuffle, ctx.dim = shuffle, deferred.dim
        return deferred.in_order(x, shuffle)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None]:
        return ctx.shuffle.restored(gradient, ctx.dim), None, None


class _Restored(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, data: DTensor, shuffle: Shuffle, dim: int) -> DTensor:
        ctx.shuffle, ctx.dim, data = shuffle, dim, dense_alias(data)
        return Permuted(shuffle, data, dim).watching(data)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None]:
        return ctx.shuffle.stored(gradient, ctx.dim), None, None

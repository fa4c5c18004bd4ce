"""Rows that were picked by a sharded index, and have not been sent yet.

`x[index]` would send each row to the rank that has its place in the result. A mixture of experts only works on each
row by itself, and then picks them back. So the result is *stored* in an order that leaves rows where they were, calls
that do not care for the order run on what is stored, and any other use first sends the rows to their places.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, dtensor, hook, patches, watched
from meshfold.dtensor.boundary import Exit, communicator, layout_of, on_mesh, relayout
from meshfold.dtensor.deferred.packing import Packing
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.algorithms.by_index import Delivery
from meshfold.mesh.comm.collective import Group

handlers: list[hook.Handler] = []  # for calls that have such rows among their arguments


class Shuffle:
    """The order of storage for the rows of `table` at `index`, which is whole.

    Shards keep their usual lengths, and so the work stays balanced: only a rank's surplus goes to its neighbours.
    """

    def __init__(self, table: DTensor, index: Tensor) -> None:
        self.mesh, self.home, count = table.device_mesh, layout_of(table), len(index)
        self.placements = (source := Packing(self.mesh, self.home)).placements
        by_source = source.holders(index.device)[index].argsort(stable=True)
        shards = Packing(self.mesh, self.home.resized(0, count).placed(self.placements)).holders(index.device)
        self.places = (shards * count + by_source).sort().values % count  # of each stored row; in a shard they ascend
        self.slots = torch.empty_like(self.places).scatter_(0, self.places, torch.arange(count, device=index.device))
        copies.alive.add(id(self))
        weakref.finalize(self, copies.alive.discard, id(self))
        self._lease = patches.lease()  # for the gradients

    def sharded(self, x: Tensor) -> DTensor:
        x = on_mesh(x, self.mesh)
        return x if x.placements == self.placements else relayout(x, layout_of(x).placed(self.placements))

    def stored(self, x: Tensor) -> DTensor:
        """The rows of `x` in this order, as an ordinary DTensor."""
        if shuffle_of(x) is self:
            unmarked: DTensor = _Stored.apply(x, self)
            return unmarked
        return self.sharded(on_mesh(x, self.mesh).index_select(0, self.sharded(self.places)))

    def restored(self, data: DTensor, is_piece_of: Tensor | None = None) -> Tensor:
        """What `data` is the stored form of."""
        if (layout := layout_of(data)).is_pending or any(cut.split_factor > 1 for cut in layout.cuts[0]):
            return data.index_select(0, self.sharded(self.slots))
        marked: Tensor = _Restored.apply(data, self, watched.watcher(is_piece_of))
        return marked


def _in_place_order(data: DTensor, slots: Tensor) -> Tensor:
    layout, comm, local = layout_of(data), communicator(data.device_mesh), dtensor.local_of(data)
    group = Group(comm, tuple(cut.mesh_dim for cut in layout.cuts[0]))
    wanted = slots[layout.held(0, comm.coordinate).indices(slots.device)]
    return Delivery(group, [layout.held(0, each) for each in group.coordinates()], wanted, by_element=False).read(local)


class _Unsent:
    """The watcher of a tensor in the order of a shuffle, and of its pieces."""

    def __init__(self, shuffle: Shuffle, data: DTensor) -> None:
        self.shuffle: Shuffle | None = shuffle
        self._data: DTensor | None = data
        self._locals: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def watching(self, x: DTensor) -> DTensor:
        local = dtensor.local_of(x).detach()
        self._locals[id(local)] = local
        return watched.watch(dtensor.wrap(local, watched.plain_spec(x)), self)

    def before_read(self, x: Tensor) -> None:
        shuffle, data, self.shuffle, self._data = self.shuffle, self._data, None, None
        if shuffle and data is not None:
            with copies.below_autograd():
                fresh = _in_place_order(data, shuffle.slots)  # new memory: a backward may have kept the stored rows
                shift = fresh.storage_offset() - dtensor.local_of(data).storage_offset()
                for local in list(self._locals.values()):
                    local.set_(
                        fresh.untyped_storage(), max(local.storage_offset() + shift, 0), local.shape, local.stride()
                    )
        watched.release(x)

    def after_write(self, x: Tensor) -> None:
        """A write comes after a read."""


def shuffle_of(x: object) -> Shuffle | None:
    return found.shuffle if isinstance(found := watched.watcher(x), _Unsent) else None


def shared_by(operands: Args) -> Shuffle | None:
    """That of operands which all have it, and one number of dims."""
    shuffle = shuffle_of(operands[0])
    return (
        shuffle if shuffle and all(shuffle_of(x) is shuffle and x.ndim == operands[0].ndim for x in operands) else None
    )


class _Stored(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: DTensor, shuffle: Shuffle) -> DTensor:
        ctx.shuffle = shuffle
        return dtensor.detached_alias(x)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None]:
        return ctx.shuffle.restored(gradient), None


class _Restored(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, data: DTensor, shuffle: Shuffle, unsent: _Unsent | None) -> DTensor:
        ctx.shuffle = shuffle
        if unsent is None:
            layout = layout_of(data)
            data = Exit(shuffle.mesh, layout, layout).wrap(dtensor.local_of(data).detach())
            unsent = _Unsent(shuffle, data)
        return unsent.watching(data)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor, None, None]:
        return ctx.shuffle.stored(gradient), None, None


def send(tensors: list[DTensor]) -> bool:
    """Put their rows in place. False if there was nothing to do."""
    unsent = [x for x in tensors if isinstance(watched.watcher(x), _Unsent)]
    for x in unsent:
        dtensor.local_of(x)
    return bool(unsent)


def below_autograd(op: dispatch.Overload, args: Args, kwargs: Kwargs, spread: list[DTensor]) -> Any:
    """Run an op that has reached the dispatcher with such rows. NotImplemented if it has none."""
    with copies.below_autograd():
        if op is torch.ops.aten.add.Tensor and (shuffle := shared_by(args)):  # Autograd adds up gradients.
            return shuffle.restored(op(*map(shuffle.stored, args), **kwargs))
        return op(*args, **kwargs) if send(spread) else NotImplemented


def watch(function: hook.Function, args: Args, kwargs: Kwargs, work: Callable[[], Any]) -> Any:
    """`copies.watch`, unless the call can do without the rows being in place."""
    if any(map(shuffle_of, tensors_in(*args))) and not compiling.is_active():
        for handler in handlers:
            if (result := handler(function, args, kwargs)) is not NotImplemented:
                return result
    return copies.watch(function, args, kwargs, work)

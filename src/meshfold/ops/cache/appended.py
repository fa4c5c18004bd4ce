"""A sharded cache of `[batch, heads, positions, features]` to which plain rows have been appended.

A DTensor's shards must be as long as `torch.chunk` makes them, so each new row would shift rows between ranks. Here
nothing moves: each rank keeps the run that it had, and the new rows are dealt out in turn. With a prompt of 6 tokens:

    position   0 1 2 3 4 5 | 6 7 8 9 10
    rank       0 0 1 1 2 2 | 0 1 2 0 1

A rank's rows lie in a buffer with room to spare, which the old tensor and the new one share. So appending copies only
the new rows. The result is deferred: any use but those in this folder gives it the usual shards.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold._torch.lazy import identity
from meshfold.dtensor.boundary import communicator, in_order, is_here, layout_on
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs
from meshfold.folds import Dims
from meshfold.kernel.ir.strides import dense_strides
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout

POSITIONS = 2  # the dim
_FEWEST_SPARE_ROWS, _SPARE_SHARE = 32, 64
_PLAIN = (Tensor, torch.nn.Parameter, identity.Ordinary)


class Dealing:
    """Which positions one rank holds. `first` is the layout that the cache had before anything was appended."""

    def __init__(self, first: Layout, coordinate: Coordinate) -> None:
        self.first, self._run = first, first.held(POSITIONS, coordinate).run
        self._dealt_from, self._turn, self._ranks = first.shape[POSITIONS], 0, math.prod(first.mesh_shape)
        for place, size in zip(coordinate, first.mesh_shape, strict=True):
            self._turn = self._turn * size + place
        self.was_in_vain = False  # A tensor whose rows were dealt out in this way has needed the usual shards.

    def held(self, begin: int, end: int) -> tuple[range, range]:
        """Between `begin` and `end`, in order: of the rank's own run, and of those dealt out."""
        run, start = self._run, max(begin, self._dealt_from)
        start += (self._dealt_from + self._turn - start) % self._ranks
        return range(max(run.start, begin), min(run.stop, end)), range(start, end, self._ranks)

    def count(self, begin: int, end: int) -> int:
        run, dealt = self.held(begin, end)
        return len(run) + len(dealt)


@dataclass
class _Buffer:
    data: Tensor  # It has this rank's rows from position `begin` on, and then room.
    begin: int
    end: int  # Rows before this never change, since older tensors show them.


class Rows(NamedTuple):
    """This rank's part of a tensor that shows the positions from `begin` to `end` along `dim`."""

    mesh: DeviceMesh
    dealing: Dealing
    begin: int
    end: int
    local: Tensor
    buffer: _Buffer | None = None  # which `local` is a view of
    dim: int = POSITIONS

    def lies_like(self, other: "Rows") -> bool:
        own, others = ((x.dealing.first.shape[POSITIONS], x.begin, x.end) for x in (self, other))
        return self.mesh is other.mesh and own == others

    def take(self, x: Tensor, dim: int, begin: int, end: int) -> Tensor:
        """This rank's part of a plain tensor that has the positions from `begin` to `end` along `dim`."""
        before, held = (slice(None),) * dim, self.dealing.held(begin, end)
        parts = [x[(*before, slice(each.start - begin, each.stop - begin, each.step))] for each in held if each]
        return x.narrow(dim, 0, 0) if not parts else parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def with_local(self, local: Tensor, dim: int) -> "Rows":
        return Rows(self.mesh, self.dealing, self.begin, self.end, local, None, dim)

    def extended(self, new: Tensor) -> "Rows":
        dim, buffer = self.dim, self.buffer
        end, count = self.end + new.shape[dim], self.local.shape[dim]
        added = self.dealing.count(self.end, end)
        start = self.dealing.count(buffer.begin, self.begin) if buffer else 0
        if not (buffer and buffer.end == self.end and _can_write(buffer.data, dim, start + count + added)):
            room = count + added + max(count // _SPARE_SHARE, _FEWEST_SPARE_ROWS)
            buffer, start = _Buffer(new.new_empty(resized(new, dim, room)), self.begin, self.end), 0
            buffer.data.narrow(dim, 0, count).copy_(self.local)
        if added:
            buffer.data.narrow(dim, start + count, added).copy_(self.take(new, dim, self.end, end))
        buffer.end = end
        local = buffer.data.narrow(dim, start, count + added)
        return Rows(self.mesh, self.dealing, self.begin, end, local, buffer, dim)

    def narrowed(self, start: int, stop: int) -> "Rows":
        begin, end = self.begin + start, self.begin + stop
        skipped, count = (self.dealing.count(*each) for each in ((self.begin, begin), (begin, end)))
        return self._replace(begin=begin, end=end, local=self.local.narrow(self.dim, skipped, count))


def _can_write(data: Tensor, dim: int, rows: int) -> bool:
    return rows <= data.shape[dim] and (torch.is_inference_mode_enabled() or not data.is_inference())


class Appended(Deferred):
    is_writable = False  # Older caches may show the same memory.

    def __init__(self, rows: Rows, order: Dims | None = None) -> None:
        """`order` is that of its dims in memory, unless it is row-major."""
        first, shape = rows.dealing.first, tuple(resized(rows.local, rows.dim, rows.end - rows.begin))
        placements = first.placements if rows.dim == POSITIONS else (Shard(rows.dim),) * len(first.placements)
        super().__init__(first.beside(placements, shape, rows.local.dtype))
        self.rows, self._order, self._shard = rows, order, rows.local.new_empty((0,) * len(shape))

    def tensor(self, strides: tuple[int, ...] | None = None, view_of: DTensor | None = None) -> DTensor:
        layout = self.layout
        strides = strides or dense_strides(layout.shape, self._order or tuple(range(len(layout.shape))))
        spec = dtensor.make_spec(self.rows.mesh, layout.placements, layout.shape, strides, layout.dtype, False)
        made = dtensor.wrap(self._shard, spec) if view_of is None else dtensor.wrap_as_view(view_of, self._shard, spec)
        return watched.watch(made, self)

    def cost(self) -> None:
        """Rows only change hands, as they would have at each append."""

    def compute(self) -> None:
        rows, comm = self.rows, communicator(self.rows.mesh)

        def held(coordinate: Coordinate) -> list[IndexSet]:
            run, dealt = Dealing(rows.dealing.first, coordinate).held(rows.begin, rows.end)
            runs = [run, *(range(n, n + 1) for n in dealt)]
            return [IndexSet.of(range(each.start - rows.begin, each.stop - rows.begin) for each in runs if each)]

        group = Group(comm, tuple(range(len(comm.shape))))
        exchange = Exchange(group, rows.dim, held, lambda coordinate: [self.layout.held(rows.dim, coordinate)])
        with dispatch.inference_like(self._shard):
            own = in_order(exchange.carry([rows.local], back=False)[0], self._order)
            self._shard.set_(own.untyped_storage(), own.storage_offset(), own.shape, own.stride())
        rows.dealing.was_in_vain = True
        del self.rows


class View(Appended):
    """Once this or `base` is computed, `again` makes the view of `base` that this stands for."""

    def __init__(self, rows: Rows, base: DTensor, again: Callable[[Tensor], Any], is_writable: bool = False) -> None:
        super().__init__(rows)
        self._base, self._of_base, self._again, self.is_writable = base, watched.watcher(base), again, is_writable

    @property
    def is_usable(self) -> bool:
        return not self.is_computed and self._of_base.is_usable

    def compute(self) -> None:
        del self.rows

    def release(self, x: Any) -> None:
        with dispatch.inference_like(x), copies.below_autograd():
            dtensor.local_of(self._base)
            watched.take_over(x, self._again(self._base))


def rows_of(x: object) -> Rows | None:
    """None unless `x` has four dims, is sharded by position alone, and needs no gradient. The hook must be off."""
    if found := Appended.of(x):
        is_cache = found.rows.dim == POSITIONS and found.rows.local.ndim == 4
        return found.rows if is_cache and not needs_gradient(cast(Tensor, x)) else None
    if not (type(x) is DTensor and x.ndim == 4 and x.numel() and is_here(x)):
        return None
    if any(type(each) is not Shard or each.dim != POSITIONS for each in x.placements) or needs_gradient(x):
        return None
    layout, local = layout_on(x.device_mesh, x.shape, x.dtype, x.placements), dtensor.local_of(x)
    coordinate = communicator(x.device_mesh).coordinate
    if type(local) is not Tensor or local.shape != layout.local_shape(coordinate):
        return None
    return Rows(x.device_mesh, Dealing(layout, coordinate), 0, x.shape[POSITIONS], local.detach())


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def plain(x: object) -> Tensor | None:
    """The values of a tensor that every rank has whole, unless it needs a gradient. The hook must be off."""
    if type(x) is DTensor and is_here(x) and dtensor.is_replicated(x) and not needs_gradient(x):
        x = None if Deferred.of(x) else dtensor.local_of(x).detach()
    return x if isinstance(x, Tensor) and type(x) in _PLAIN and not needs_gradient(x) else None


def appended(rows: Rows, x: object) -> Any:
    """NotImplemented unless `x` is a plain tensor with more such rows. The hook must be off."""
    new, own = plain(x), rows.local
    if new is None or (new.dtype, new.device, new.ndim) != (own.dtype, own.device, own.ndim):
        return NotImplemented
    fits = new.shape == resized(own, rows.dim, new.shape[rows.dim])
    return Appended(rows.extended(new)).tensor() if fits else NotImplemented


def append(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`torch.cat([cache, new], -2)`."""
    pair: Any = args[0] if args else ()
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    if type(pair) not in (list, tuple) or len(pair) != 2 or type(pair[0]) is not DTensor:
        return NotImplemented
    if type(dim) is not int or dim not in (POSITIONS, -2) or len(args) + len(kwargs) != 2 or is_traced():
        return NotImplemented
    with hook.unhooked():
        return appended(rows, pair[1]) if plain(pair[1]) is not None and (rows := rows_of(pair[0])) else NotImplemented


def is_traced() -> bool:
    return torch.compiler.is_compiling() or dispatch.is_transforming() or dispatch.is_recording()


def _keep_window(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`cache[:, :, start:stop]`, for a sliding window or to take tokens back."""
    if function is not Tensor.__getitem__ or type(index := args[1]) is not tuple:
        return NotImplemented
    if index and index[0] is ... and len(index) == 3:
        index = (slice(None), slice(None), *index[1:])
    if not (len(index) in (3, 4) and all(type(each) is slice for each in index)):
        return NotImplemented
    others, positions = index[:POSITIONS] + index[POSITIONS + 1 :], index[POSITIONS]
    ends = [each for part in index for each in (part.start, part.stop, part.step)]
    if any(type(each) not in (int, type(None)) for each in ends) or positions.step not in (None, 1):
        return NotImplemented
    with hook.unhooked():
        if any(each != slice(None) for each in others) or not Appended.of(x := args[0]) or x.requires_grad:
            return NotImplemented
        if not ((rows := rows_of(x)) and (kept := range(x.shape[POSITIONS])[positions])):
            return NotImplemented
        again = partial(torch.ops.aten.slice.Tensor, dim=POSITIONS, start=kept.start, end=kept.stop)
        with dispatch.inference_like(x):
            return View(rows.narrowed(kept.start, kept.stop), x, again).tensor(x.stride())


def _reorder_batch(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`cache.index_select(0, beams)`."""
    if function not in (Tensor.index_select, torch.index_select) or len(args) != 3 or args[1] != 0:
        return NotImplemented
    with hook.unhooked():
        if not Appended.of(args[0]) or (index := plain(args[2])) is None or not (rows := rows_of(args[0])):
            return NotImplemented
        if index.ndim != 1 or not len(index):
            return NotImplemented
        # An empty shard would not notice an index that is out of range, which must raise on every rank.
        index = torch.arange(len(rows.local), device=rows.local.device).index_select(0, index)
        return Appended(rows._replace(local=rows.local.index_select(0, index), buffer=None)).tensor()


Appended.uses += [_keep_window, _reorder_batch]

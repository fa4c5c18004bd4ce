"""Change a tensor's layout. The steps are plain data, so the planner prices what later runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from meshfold.folds import Extreme, compute_dtype
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.bytewise import as_bytes, from_bytes
from meshfold.mesh.comm.communicator import Communicator, mechanism
from meshfold.mesh.comm.merge import merge_across
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Cut, Layout, held, shard_lengths

_EVERY_BACKEND_SENDS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


@dataclass(frozen=True)
class Settle:
    """Carry out a pending reduction, or with `stays_pending` only turn an average into a sum."""

    mesh_dim: int
    placement: Partial
    stays_pending: bool
    received: int  # bytes, on the rank that receives most


@dataclass(frozen=True)
class Recut:
    """Undo the last cut of one dim, make a new cut of another, or both in one exchange."""

    undone: tuple[int, tuple[Cut, ...]] | None  # a dim, and its cuts before the step
    made: tuple[int, Cut] | None
    received: int


Step = Settle | Recut


@lru_cache(maxsize=4096)
def steps(source: Layout, target: Layout) -> tuple[Step, ...]:
    found: list[Step] = []
    cuts = list(source.cuts)

    def shard_bytes() -> int:
        return math.prod(map(max, map(shard_lengths, source.shape, cuts))) * source.dtype.itemsize

    for mesh_dim, (old, new) in enumerate(zip(source.placements, target.placements, strict=True)):
        if isinstance(old, Partial) and old != new:
            ranks, stays = source.mesh_shape[mesh_dim], new.is_partial()
            found.append(Settle(mesh_dim, old, stays, 0 if stays else 2 * shard_bytes() * (ranks - 1) // ranks))

    while tuple(cuts) != target.cuts:
        astray = [dim for dim, goal in enumerate(target.cuts) if cuts[dim] != goal[: len(cuts[dim])]]
        wanted = {
            goal[len(cuts[dim])].mesh_dim: (dim, goal[len(cuts[dim])])
            for dim, goal in enumerate(target.cuts)
            if dim not in astray and cuts[dim] != goal
        }
        busy = {cut.mesh_dim for each in cuts for cut in each}
        made = next((cut for mesh_dim, cut in wanted.items() if mesh_dim not in busy), None)
        undone, received = None, 0
        if made is None:
            dim = max(astray, key=lambda dim: cuts[dim][-1].mesh_dim in wanted)
            undone, last = (dim, cuts[dim]), cuts[dim][-1]
            made, (*outer, _) = wanted.get(last.mesh_dim), cuts[dim]
            goal = target.cuts[dim][: len(outer) + 1]
            if goal[:-1] == tuple(outer) and len(goal) > len(outer) and goal[-1].mesh_dim == last.mesh_dim:
                made = dim, goal[-1]  # the same ranks, with another split factor
            received = shard_bytes() * (last.ranks - 1) // (last.ranks if made else 1)
            cuts[dim] = cuts[dim][:-1]
        if made:
            cuts[made[0]] += (made[1],)
        found.append(Recut(undone, made, received))
    return tuple(found)


def _settle(local: Tensor, step: Settle, comm: Communicator) -> Tensor:
    placement, ranks = step.placement, comm.shape[step.mesh_dim]
    if step.stays_pending:
        return local / ranks
    if type(placement) is not Partial:
        return comm.reduce(placement, local, step.mesh_dim)
    if ranks == 1:
        return local
    if placement.reduce_op == "sum" and local.is_floating_point() and comm.prices.is_accelerator:
        return comm.reduce(placement, local, step.mesh_dim)  # in its own width, as DTensor's would travel
    wide = local.resolve_conj().to(compute_dtype(local.dtype))
    if placement.reduce_op in ("max", "min"):  # an all-reduce would drop NaN
        ((_, (extreme,)),) = merge_across(
            [(Extreme(local.dtype, placement.reduce_op == "max"), (wide,))], comm, step.mesh_dim
        )
        return extreme
    if placement.reduce_op == "avg":
        return comm.reduce(Partial(), wide, step.mesh_dim) / ranks
    return comm.reduce(placement, wide, step.mesh_dim)


def resized(x: Tensor, dim: int, length: int) -> tuple[int, ...]:
    return (*x.shape[:dim], length, *x.shape[dim + 1 :])


def _joined(pieces: list[Tensor], shares: list[IndexSet], dim: int, cut: Cut) -> Tensor:
    whole = torch.cat(pieces, dim)
    if cut.split_factor == 1:
        return whole
    return whole.index_select(dim, torch.cat([share.indices(whole.device) for share in shares]).argsort())


def _redealt(local: Tensor, dim: int, old: list[IndexSet], new: list[IndexSet], comm: Communicator, cut: Cut) -> Tensor:
    """Go from one division of a dim to another among the same ranks, sending only what changes hands."""
    rank = comm.coordinate[cut.mesh_dim]
    leaving, coming = [old[rank] & share for share in new], [new[rank] & share for share in old]
    sent = [local.index_select(dim, old[rank].to_local(each.indices(local.device))[0]) for each in leaving]
    received = wire.exchange(sent, [resized(local, dim, each.size) for each in coming], comm, cut.mesh_dim)
    return torch.cat(received, dim).index_select(dim, torch.cat([x.indices(local.device) for x in coming]).argsort())


def _divides(cut: Cut, length: int) -> bool:
    """Into equal runs, which one copy can pack, however many ranks there are."""
    return cut.split_factor == 1 and length % cut.ranks == 0 and not cut.given_lengths(length)


def _recut(local: Tensor, step: Recut, shape: tuple[int, ...], comm: Communicator) -> Tensor:
    def part(rank: int) -> Tensor:
        assert step.made
        dim, cut = step.made
        return cut.share(local.shape[dim], rank).take(local, dim)

    if step.undone is None:
        assert step.made
        return part(comm.coordinate[step.made[1].mesh_dim])
    dim, (*outer, cut) = step.undone
    length = held(shape[dim], tuple(outer), comm.coordinate).size
    shares = [cut.share(length, rank) for rank in range(cut.ranks)]
    if step.made and step.made[0] == dim:
        return _redealt(local, dim, shares, [step.made[1].share(length, rank) for rank in range(cut.ranks)], comm, cut)
    if step.made and _divides(cut, length) and _divides(step.made[1], local.shape[across := step.made[0]]):
        piles = local.unflatten(across, (cut.ranks, local.shape[across] // cut.ranks)).movedim(across, 0)
        return wire.transpose([piles], comm, cut.mesh_dim)[0].movedim(0, dim).flatten(dim, dim + 1)
    if step.made:
        sent = [part(rank) for rank in range(cut.ranks)]
        shapes = [resized(sent[comm.coordinate[cut.mesh_dim]], dim, share.size) for share in shares]
        return _joined(wire.exchange(sent, shapes, comm, cut.mesh_dim), shares, dim, cut)
    longest = max(share.size for share in shares)
    padded = torch.cat([local, local.new_zeros(resized(local, dim, longest - local.shape[dim]))], dim)
    (stacked,) = wire.gather_from_all([padded], comm, cut.mesh_dim)
    return _joined(
        [piece.narrow(dim, 0, share.size) for piece, share in zip(stacked, shares, strict=True)], shares, dim, cut
    )


class _Swap:
    """One all-to-all that moves a plain cut from one dim to another. All but the data is worked out beforehand.

    The pieces of one of the two dims must be equal. If those of the other are not, that dim travels outermost, so
    that one copy packs or unpacks all pieces, however many ranks there are.
    """

    def __init__(self, source: Layout, target: Layout, step: Recut, comm: Communicator) -> None:
        assert step.undone and step.made
        (joined, (cut,)), (split, new) = step.undone, step.made
        before, after = source.local_shape(comm.coordinate), target.local_shape(comm.coordinate)
        self._comm, self._mesh_dim, self._dtype = comm, cut.mesh_dim, source.dtype
        # Models keep `[batch, heads, length, features]` with the length before the heads, and so does the result.
        self._transposes = len(before) == 4 and {joined, split} == {1, 2} and source.shape[2] > source.shape[1]
        dims, ranks = [0, 2, 1, 3] if self._transposes else range(len(before)), range(cut.ranks)
        self._after = [after[dim] for dim in dims]
        coming = [cut.share(after[joined], rank).size for rank in ranks]
        leaving = [new.share(before[split], rank).size for rank in ranks]
        self._as_bytes = source.dtype not in _EVERY_BACKEND_SENDS
        row = math.prod(size for dim, size in enumerate(before) if dim not in (joined, split))
        row *= source.dtype.itemsize if self._as_bytes else 1
        self._received, self._sent = (
            [n * after[split] * row for n in coming],
            [n * before[joined] * row for n in leaving],
        )
        outer = [split] if len(set(leaving)) > 1 else [joined] if len(set(coming)) > 1 else []
        order = [*outer, *(dim for dim in dims if dim not in outer)]  # of the dims of a piece
        places, inner = [order.index(dim) for dim in dims], dims.index(joined)
        if outer == [split]:
            self._piles, self._packing = before, order
        else:  # A dim for the ranks goes in front of `split`, and then outermost.
            self._piles = (*before[:split], cut.ranks, after[split], *before[split + 1 :])
            self._packing = [split, *(dim + (dim >= split) for dim in order)]
        if outer == [joined]:
            self._arrived, self._unpacking = [after[dim] for dim in order], places
        else:
            self._arrived = [cut.ranks, *(before[dim] if dim == joined else after[dim] for dim in order)]
            self._unpacking = [*(n + 1 for n in places[:inner]), 0, *(n + 1 for n in places[inner:])]

    @staticmethod
    def suits(source: Layout, step: Step) -> bool:
        if not (isinstance(step, Recut) and step.undone and step.made and len(step.undone[1]) == 1):
            return False
        (joined, (cut,)), (split, new) = step.undone, step.made
        if joined == split or source.cuts[split] or cut.split_factor > 1 or new.split_factor > 1:
            return False
        uneven = [dim for dim, each in ((joined, cut), (split, new)) if not _divides(each, source.shape[dim])]
        return len(uneven) < 2 and len(source.shape) - 1 not in uneven  # A copy that transposes is slow.

    @mechanism("reshard")
    def __call__(self, local: Tensor) -> Tensor:
        piles = (local if local.dtype is self._dtype else local.to(self._dtype)).reshape(self._piles)
        piles = piles.permute(self._packing)
        data = as_bytes(piles) if self._as_bytes else piles.contiguous().resolve_neg().view(-1)
        arrived = self._comm.all_to_all(data, self._received, self._sent, self._mesh_dim)
        arrived = from_bytes(arrived, self._arrived, self._dtype) if self._as_bytes else arrived.view(self._arrived)
        result = arrived.permute(self._unpacking).reshape(self._after)
        return result.transpose(1, 2) if self._transposes else result


def mover(source: Layout, target: Layout, comm: Communicator, any_strides: bool) -> Callable[[Tensor], Tensor]:
    """`move`, for one that is made again and again. With `any_strides`, what arrives may stay in its own order."""
    found = steps(source, target) if source.placements != target.placements else ()
    if len(found) == 1 and isinstance(found[0], Recut) and _Swap.suits(source, found[0]):
        swap = _Swap(source, target, found[0], comm)
        return swap if any_strides else lambda local: swap(local).contiguous()
    return partial(move, source=source, target=target, comm=comm)


@mechanism("reshard")
def move(local: Tensor, source: Layout, target: Layout, comm: Communicator) -> Tensor:
    """This rank's part under `target`, given its part under `source`. Autograd does not see this."""
    if source.placements == target.placements:
        return local
    for step in steps(source, target):
        if isinstance(step, Settle):
            local = _settle(local, step, comm)  # stays wide until the last pending mesh dim is done
        else:
            local = _recut(local.to(source.dtype), step, source.shape, comm)
    return local.to(source.dtype)

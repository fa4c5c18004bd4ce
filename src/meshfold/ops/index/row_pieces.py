"""Views of unsent rows, and `cat` of them (see `dtensor.deferred.permuted`).

Views are made below autograd, so their gradients, versions and errors are PyTorch's own. One that keeps all the rows
shares their memory. A run of the rows, as each expert gets from `split`, is stored in an order of its own.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold.dtensor.boundary import Entry, Exit, as_meta, enter, layout_of, leave
from meshfold.dtensor.deferred.packing import Packing, is_cut_by_rows
from meshfold.dtensor.deferred.permuted import Permuted, Piece, Replay, Shuffle, dense_alias, shuffle_of
from meshfold.dtensor.views import bases, copies
from meshfold.engine.arguments import Args, Kwargs, replaying, tensors_in
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.layout import shard_lengths
from meshfold.ops.index.rowwise import follow_view


def _spec_like(x: DTensor, like: Tensor) -> dtensor.Spec:
    return dtensor.make_spec(x.device_mesh, x.placements, like.shape, like.stride(), x.dtype, False)


def _true_view(x: DTensor, base: Permuted, like: Tensor, replay: Replay) -> DTensor:
    """Only the rows are sharded, and memory is row-major, so only steps over all the rows are shorter in a shard."""
    local, shape = watched.stale_local(x), base.layout.shape
    count, width = local.shape[base.dim], math.prod(shape[base.dim + 1 :])

    def in_shard(step: int) -> int:
        passes, rest = divmod(step, max(shape[base.dim] * width, 1)) if base.dim else (0, step)
        return passes * count * width + rest

    with dispatch.inference_like(local):
        offset = local.storage_offset() + in_shard(int(like.storage_offset())) if count else 0
        local = local.as_strided(resized(like, base.dim, count), [*map(in_shard, like.stride())], offset)
    return base.watching(dtensor.wrap_as_view(x, local, _spec_like(x, like)), replay)


def _run_of_rows(x: DTensor, base: Permuted, rows: range, like: Tensor, replay: Replay) -> DTensor:
    slots = base.shuffle.slots[rows.start : rows.stop]
    shuffle = Shuffle(base.shuffle.mesh, base.shuffle.home, base.shuffle.shards[slots])
    data = dense_alias(shuffle.taken(base.shuffle.stored(x), slots[shuffle.places]))
    view = dtensor.wrap_as_view(x, dtensor.local_of(data), _spec_like(x, like))
    return Piece(shuffle, data, base).watching(view, replay)


def _viewing(base: Replay, op: dispatch.Overload, others: Args, kwargs: Kwargs, number: int = 0) -> Replay:
    again = replaying(op, others, kwargs, number)
    return lambda: cast(DTensor, again(base()))


def view(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    if dispatch.is_composite(op) or not (
        dispatch.is_view(op) and (base := Permuted.of(x := args[0])) and is_cut_by_rows(x, base.dim)
    ):
        return NotImplemented
    with dispatch.without_dispatch_modes():
        found = follow_view(op, args, kwargs, base.dim)
        if not found or any(each.dim != base.dim for each in found):
            return NotImplemented
        likes = op(as_meta(x), *args[1:], **kwargs)
    everything = range(x.shape[base.dim])
    can_cut = x.is_contiguous() and x.placements == base.shuffle.placements
    if not all(each.rows == everything or (each.is_whole and can_cut) for each in found):
        return NotImplemented
    views = []
    with bases.remembering(x, False) if dispatch.is_differentiable_view(op) else nullcontext(), copies.below_autograd():
        replay = base.replay_of(x)
        for n, (each, like) in enumerate(zip(found, tensors_in(likes), strict=True)):
            if each.rows == everything:
                views.append(_true_view(x, base, like, _viewing(replay, op, args[1:], kwargs, n)))
            else:
                again = _viewing(replay, torch.ops.aten.slice.Tensor, (0, each.rows.start, each.rows.stop), {})
                views.append(_run_of_rows(x, base, each.rows, like, again))
    return views[0] if isinstance(likes, Tensor) else views


def _joined(first: Shuffle, parts: Sequence[Tensor]) -> Tensor:
    """Each rank lays its shards of the parts end to end, each padded to the longest. Then only a surplus is sent."""
    mesh, device = first.mesh, first.slots.device
    locals_, holders, positions, start = [], [], [], 0
    for x in parts:
        own = shuffle_of(x)
        data = first.sharded(own.stored(x) if own else x)
        layout = layout_of(data)
        longest = max(shard_lengths(len(x), layout.cuts[0]))
        with hook.unhooked():
            local = enter(data, Entry(layout, Exit(mesh, layout, layout)))
        locals_.append(F.pad(local, [0, 0] * (local.ndim - 1) + [0, longest - len(local)]))
        slots = own.slots if own else torch.arange(len(x), device=device)
        holders.append(Packing(mesh, layout).holders(device)[slots])
        positions.append(Packing(mesh, layout).places_in_shards(device)[slots] + start)
        start += longest
    holder = torch.cat(holders)
    shuffle = Shuffle(mesh, first.home, holder)
    layout = layout.resized(0, start * Packing(mesh, layout).shard_count)
    with hook.unhooked():
        packed = leave([torch.cat(locals_)], [Exit(mesh, layout, layout)])[0]
    return shuffle.restored(shuffle.taken(packed, (holder * start + torch.cat(positions))[shuffle.places]))


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Along the rows, if most of them are unsent."""
    if not (shuffles := [each for each in map(shuffle_of, tensors) if each]):
        return NotImplemented
    like, first = tensors[0], shuffles[0]
    fits = all(
        (x.ndim, x.shape[1:], x.dtype, x.device) == (like.ndim, like.shape[1:], like.dtype, like.device)
        for x in tensors
    )
    if not (fits and dim in (0, -like.ndim) and 2 * sum(each.count for each in shuffles) > sum(map(len, tensors))):
        return NotImplemented
    if any(isinstance(x, DTensor) and x.device_mesh != first.mesh for x in tensors):
        return NotImplemented
    return _joined(first, tensors) if all(each.placements == first.placements for each in shuffles) else NotImplemented

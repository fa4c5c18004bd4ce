"""`meshfold.across`: a function of whole tensors, for a caller who has local pieces and a process group."""

import functools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook
from meshfold._torch.patches import lease
from meshfold._torch.saved import selective
from meshfold.dtensor import group_mesh, keys, patches
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, layout_on, leave
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.engine import arguments
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.constants import constant

Piece = tuple[Tensor, int | None]  # an argument, and its dim that is split


class _Plan(NamedTuple):
    mesh: GroupMesh
    exits: list[Exit | None]  # for each tensor
    splits: frozenset[tuple[tuple[int, ...], int]]  # the whole shape of each split tensor, and its split dim
    statement: Tensor  # all that the other ranks must agree with, and this rank's length
    expected: Tensor  # their statements


_plans: BoundedCache[_Plan] = keys.plan_cache(1024)
_entries: BoundedCache[Entry] = keys.plan_cache(1024)


def _planned(group: dist.ProcessGroup, pieces: Sequence[Piece], lengths: tuple[int, ...] | None) -> _Plan:
    """A wrong dim counts as a wrong length, since other ranks may have nothing to object to."""
    device = next(x.device for x, dim in pieces if dim is not None)
    mesh = group_mesh.mesh_of(group, device.type, lengths if lengths and len(set(lengths)) > 1 else ())
    exits: list[Exit | None] = []
    own, splits, described = [], set(), [repr(lengths)]
    for x, dim in pieces:
        layout = layout_on(mesh, x.shape, x.dtype)
        if is_split := dim is not None and -x.ndim <= dim < x.ndim:
            assert dim is not None
            total = sum(lengths) if lengths else x.shape[dim] * group.size()
            layout = layout.resized(dim % x.ndim, total).placed([Shard(dim % x.ndim)])
            splits.add((layout.shape, dim % x.ndim))
        own += [] if dim is None else [x.shape[dim] if is_split else -1]
        exits.append(Exit(mesh, layout, layout) if is_split else None)
        described.append(f"{layout} {layout.placements} {x.requires_grad and torch.is_grad_enabled()}")
    wanted = lengths or (max(own[0], 0),) * group.size()
    length = next((each for each in own if each < 0 or (lengths and each != lengths[group.rank()])), own[0])
    digest = zlib.crc32(" ".join(described).encode())
    expected = constant([number for each in wanted for number in (digest, each)], device)
    return _Plan(mesh, exits, frozenset(splits), constant([digest, length], device), expected)


@mechanism("error check")
def _require_agreement(plan: _Plan, pieces: Sequence[Piece], lengths: Sequence[int] | None, may_wait: bool) -> None:
    stated = wire.gather_from_all([plan.statement], communicator(plan.mesh), 0)[0].flatten()
    if stated.is_meta:
        return
    if not (may_wait or stated.is_cpu):
        dispatch.assert_on_device((stated == plan.expected).all(), "meshfold.across: the ranks' shapes do not fit")
    elif not torch.equal(stated, plan.expected):
        found, shapes = stated[1::2].tolist(), [list(x.shape) for x, _ in pieces]
        if min(found) < 0:
            raise IndexError(f"across got dims {[dim for _, dim in pieces]} that some rank lacks; here: {shapes}")
        if lengths and found != list(lengths):
            raise ValueError(f"across got lengths={list(lengths)}, but the ranks' tensors have the lengths {found}")
        if not lengths and len(set(found)) > 1:
            raise ValueError(f"across needs lengths={found}, since the ranks' tensors differ in length")
        raise ValueError(
            f"across needs the same lengths, dtypes, other sizes and requires_grad on all ranks; here: {shapes}"
        )


def _surviving_dim(plan: _Plan, x: DTensor) -> int | None:
    if not (sharded := dtensor.sharding(x.placements[0])):
        return None
    fitting = {d for d, length in enumerate(x.shape) if any(length == shape[dim] for shape, dim in plan.splits)}
    if sharded[0] in fitting:
        return sharded[0]
    # Another dim has taken over the split, for an op that needed this one whole.
    dims = {dim for shape, dim in plan.splits if shape == x.shape} or fitting
    return dims.pop() if len(dims) == 1 else None


def _returned(plan: _Plan, x: DTensor) -> Tensor:
    """The rank's piece if a split dim survives, and otherwise all of `x`."""
    if (entry := _entries.get(key := (dtensor.cache_key(x), plan.splits))) is None:
        dim = _surviving_dim(plan, x)
        layout = layout_of(x).placed([Replicate() if dim is None else Shard(dim)])
        entry = _entries.store(key, Entry(layout, Exit(plan.mesh, layout, layout)))
    local = enter(x, entry)
    node: Any = local.grad_fn
    if node:
        node.metadata["meshfold"] = lease()  # Only meshfold can run a backward on a `GroupMesh`.
    return local


def _admitted(x: Tensor, exit: Exit | None) -> Tensor:
    return x if exit is None else leave([x], [exit])[0]


def _hand_back_writes(piece: Tensor, whole: DTensor) -> None:
    if piece.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("across cannot follow a write to a split argument that needs a gradient; work on a copy")
    piece.copy_(dtensor.local_of(whole))


def across(
    group: dist.ProcessGroup | None,
    function: Callable[..., Any],
    dims: Sequence[int | None],
    *,
    lengths: Sequence[int] | None = None,
) -> Callable[..., Any]:
    """`function`, which is written for whole tensors, as a function of each rank's pieces. It needs no `enable()`.

    group: None is the default group.
    dims: for each positional argument, the dim that is split over the group in rank order, or None if all ranks
        hold it whole. Keyword arguments, and tensors that the function captures, are whole.
    lengths: each rank's length of the split dims, if they differ.

    A result is the rank's piece where a split dim survives, and whole otherwise. So is a gradient.
    """
    if not callable(function):
        raise TypeError(f"across needs a function, got {type(function).__name__}")
    ranks = dist.group.WORLD if group is None else group
    if not isinstance(ranks, dist.ProcessGroup):
        raise ValueError(f"across needs a process group that this rank is in, got {ranks!r}")
    split = tuple(dim if dim is None else operator.index(dim) for dim in dims)
    sizes = None if lengths is None else tuple(map(operator.index, lengths))
    if sizes is not None and (len(sizes) != ranks.size() or min(sizes) < 0):
        raise ValueError(f"across needs a length of at least 0 for each of {ranks.size()} ranks, got {list(sizes)}")

    @selective.shielded()
    def on_pieces(*args: Any, **kwargs: Any) -> Any:
        if len(args) != len(split):
            raise TypeError(f"across got {len(split)} dims, but the call has {len(args)} positional arguments")
        pieces = [(x, dim) for arg, dim in zip(args, split, strict=True) for x in arguments.tensors_in(arg)]
        if any(isinstance(x, DTensor) for x, _ in pieces):
            raise TypeError("across takes plain tensors; with meshfold enabled, call the function itself on DTensors")
        if all(dim is None for _, dim in pieces):
            return function(*args, **kwargs)
        described = ((x.shape, x.dtype, x.device, x.requires_grad, dim) for x, dim in pieces)
        key = ranks, sizes, torch.is_grad_enabled(), *described
        known = _plans.get(key)
        plan = known or _planned(ranks, pieces, sizes)
        _require_agreement(plan, pieces, sizes, may_wait=not known)
        if not known:
            _plans.store(key, plan)
        with patches.borrowed():
            with hook.unhooked():
                wholes = [_admitted(x, exit) for (x, _), exit in zip(pieces, plan.exits, strict=True)]
                versions = [dtensor.version(x) for x in wholes]
            result = function(*arguments.replaced(args, {}, wholes)[0], **kwargs)
            with hook.unhooked():
                for (piece, _), whole, version in zip(pieces, wholes, versions, strict=True):
                    if isinstance(whole, DTensor) and dtensor.version(whole) != version:
                        _hand_back_writes(piece, whole)
                if isinstance(result, DTensor):
                    return _returned(plan, result)
                return dispatch.tree_map_only(DTensor, functools.partial(_returned, plan), result)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(on_pieces) if torch.compiler.is_compiling() else on_pieces)(*args, **kwargs)

    return call

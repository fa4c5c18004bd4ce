"""Cut a tensor into the pieces of a layout, and put pieces together again, without any collective."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement

from meshfold._torch import dtensor
from meshfold.dtensor.boundary import Exit, layout_of, layout_on, memory_order
from meshfold.dtensor.partials import settled
from meshfold.folds import state_dtype
from meshfold.mesh.layout import Layout

# PyTorch cannot write by an index to these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class Mismatch(AssertionError):
    """The ranks did not do what one process does."""


def _term(x: Tensor, rank: int, ranks: int, cancelling: bool) -> Tensor:
    """One rank's term of a `Partial` sum. Terms are `2x`, `-x` and zeros: unlike `x`, yet adding up to it exactly."""
    turn = (torch.arange(x.numel(), device=x.device).view(x.shape) + rank) % ranks
    safe = (4 * x).isfinite() & (cancelling and ranks > 1)
    return torch.where(turn == 0, torch.where(safe, 2 * x, x), torch.where(safe & (turn == 1), -x, 0))


def distribute(x: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """This rank's piece of `x`, in memory of its own."""
    layout = layout_on(mesh, x.shape, x.dtype, placements)
    coordinate, local = tuple(mesh.get_coordinate() or ()), x.detach()
    pending = [mesh_dim for mesh_dim, placement in enumerate(placements) if placement == Partial()]
    for mesh_dim in pending:
        local = _term(local, coordinate[mesh_dim], mesh.size(mesh_dim), cancelling=mesh_dim == pending[0])
    for dim in range(x.ndim):
        local = layout.held(dim, coordinate).take(local, dim)
    return Exit(mesh, layout, layout, memory_order(x)).wrap(local.clone())


class Piece(NamedTuple):
    layout: Layout
    local: Tensor


def piece_of(x: Tensor, mesh: DeviceMesh) -> Piece:
    if isinstance(x, DTensor) and any(p.is_partial() and p != Partial() for p in x.placements):
        x = settled(x)
    return Piece(layout_of(x, mesh), (dtensor.local_of(x) if isinstance(x, DTensor) else x).detach().clone())


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())


def assemble(pieces: Sequence[Piece]) -> Tensor:
    """The whole tensor, from one piece for each rank in row-major order."""
    if not all(isinstance(piece, Piece) for piece in pieces):
        raise Mismatch("is missing on some ranks")
    layout = pieces[0].layout
    whole = pieces[0].local.new_zeros(
        layout.shape, dtype=state_dtype(layout.dtype) if layout.is_pending else layout.dtype
    )
    by_coordinate = dict(zip(itertools.product(*map(range, layout.mesh_shape)), pieces, strict=True))
    for coordinate, (own_layout, local) in by_coordinate.items():
        expected = (layout, layout.local_shape(coordinate), layout.dtype)
        if (own_layout, local.shape, local.dtype) != expected:
            raise Mismatch(
                f"has a piece of {local.dtype}{list(local.shape)} that does not fit {layout} {layout.placements}"
            )
        original = tuple(0 if p.is_replicate() else rank for p, rank in zip(layout.placements, coordinate, strict=True))
        if original != coordinate:
            if not _same_bits(local, by_coordinate[original].local):
                raise Mismatch("differs between ranks that should hold the same values")
            continue
        place = tuple(
            layout.held(dim, coordinate).indices(whole.device).view(-1, *[1] * (whole.ndim - dim - 1))
            for dim in range(whole.ndim)
        )
        if layout.dtype in _SIGNED:
            whole.view(_SIGNED[layout.dtype])[place] = local.view(_SIGNED[layout.dtype])
        else:
            whole[place] = whole[place] + local if layout.is_pending else local
    return whole.to(layout.dtype)

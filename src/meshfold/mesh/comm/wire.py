"""Collectives that carry several tensors at once, of any dtypes."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold.kernel.targets.memory import joined
from meshfold.mesh.comm.bytewise import as_bytes, from_bytes
from meshfold.mesh.comm.communicator import Communicator

Parcels = Sequence[Sequence[Tensor]]  # for each rank, its rows in one or more pieces


def side_by_side(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)


def _unpack(rows: Tensor, like: Sequence[Tensor], skip: int) -> list[Tensor]:
    """Split a row of bytes from each rank into tensors like `like`, without their first `skip` dims."""
    shapes = [x.shape[skip:] for x in like]
    pieces = rows.split([math.prod(shape) * x.element_size() for shape, x in zip(shapes, like, strict=True)], dim=1)
    return [from_bytes(p, (len(rows), *shape), x.dtype) for p, shape, x in zip(pieces, shapes, like, strict=True)]


def gather_from_all(tensors: Sequence[Tensor], comm: Communicator, mesh_dim: int) -> list[Tensor]:
    """Each tensor as all ranks have it, stacked. Shapes must agree among the ranks."""
    data, ranks = side_by_side([as_bytes(x) for x in tensors]), comm.shape[mesh_dim]
    return _unpack(comm.all_gather(data, mesh_dim) if len(data) else data.view(ranks, 0), tensors, skip=0)


def transpose(tensors: Sequence[Tensor], comm: Communicator, mesh_dim: int) -> list[Tensor]:
    """Rank i gets row i of each tensor from all ranks, stacked. Shapes must agree among the ranks."""
    ranks = comm.shape[mesh_dim]
    rows = side_by_side([as_bytes(x).view(ranks, x[0].numel() * x.element_size()) for x in tensors])
    lengths = [rows.shape[1]] * ranks
    return _unpack(comm.all_to_all(rows.view(-1), lengths, lengths, mesh_dim).view(rows.shape), tensors, skip=1)


def exchange(
    pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], comm: Communicator, mesh_dim: int | None
) -> list[Tensor]:
    """Send piece i to rank i, and receive a piece of each of `shapes`."""
    dtype = pieces[0].dtype
    sent = [as_bytes(piece) for piece in pieces]
    lengths = [math.prod(shape) * dtype.itemsize for shape in shapes]
    received = comm.all_to_all(joined(sent), lengths, [len(data) for data in sent], mesh_dim)
    return [from_bytes(data, shape, dtype) for data, shape in zip(received.split(lengths), shapes, strict=True)]


class Awaited(NamedTuple):
    """A tensor that is to come from another rank."""

    source: int
    shape: Sequence[int]
    dtype: torch.dtype


def start_passing(
    leaving: Sequence[tuple[int, Tensor]],
    coming: Sequence[Awaited],
    device: torch.device,
    ranks: int,
    comm: Communicator,
    mesh_dim: int | None,
) -> Callable[[], list[Tensor]]:
    """Send each tensor to its rank. Those between two ranks keep their order. Gives a function that waits."""
    received, sent = [0] * ranks, [0] * ranks
    lengths = [math.prod(each.shape) * each.dtype.itemsize for each in coming]
    for to, x in leaving:
        sent[to] += x.numel() * x.element_size()
    for each, length in zip(coming, lengths, strict=True):
        received[each.source] += length
    pieces = [as_bytes(x) for _, x in sorted(leaving, key=lambda each: each[0])]
    data = joined(pieces) if pieces else torch.empty(0, dtype=torch.uint8, device=device)
    arrival = comm.start_all_to_all(data, received, sent, mesh_dim)

    def wait() -> list[Tensor]:
        order, arrived = sorted(range(len(coming)), key=lambda n: coming[n].source), arrival()
        parts = dict(zip(order, arrived.split([lengths[n] for n in order]) if order else (), strict=True))
        return [from_bytes(parts[n], each.shape, each.dtype) for n, each in enumerate(coming)]

    return wait


def send_rows(columns: Sequence[Parcels], received: list[int], comm: Communicator, mesh_dim: int) -> list[Tensor]:
    """Send parcel i of each column to rank i, and join what arrives: `received[i]` rows from rank i."""
    own, like = comm.coordinate[mesh_dim], [column[0][0] for column in columns]
    widths = [math.prod(x.shape[1:]) * x.element_size() for x in like]
    # A rank's own parcel stays out of the collective, which spares it two copies.
    data = [
        [as_bytes(x[:0] if rank == own else x) for parcel in parcels for x in parcel]
        for rank, parcels in enumerate(zip(*columns, strict=True))
    ]
    coming = [0 if rank == own else n for rank, n in enumerate(received)]
    lengths = [n * sum(widths) for n in coming], [sum(map(len, each)) for each in data]
    arrived = comm.all_to_all(joined([*chain(*data)]), *lengths, mesh_dim)
    parts, results = arrived.split([n * width for n in coming for width in widths]), []
    for n, (column, x) in enumerate(zip(columns, like, strict=True)):
        others = parts[n :: len(columns)]
        whole = joined([*others[:own], *map(as_bytes, column[own]), *others[own + 1 :]])
        results.append(from_bytes(whole, (sum(received), *x.shape[1:]), x.dtype))
    return results

"""Collectives that carry several tensors at once, of any dtypes."""

import math
from collections.abc import Callable, Sequence
from itertools import chain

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


def start_passing(
    tensors: Sequence[Tensor],
    shapes: Sequence[Sequence[int]],
    to: int,
    source: int,
    ranks: int,
    comm: Communicator,
    mesh_dim: int | None,
) -> Callable[[], list[Tensor]]:
    """Send tensors to one rank, while as many of these shapes come from another. Gives a function that waits."""
    dtypes, data = [x.dtype for x in tensors], joined([as_bytes(x) for x in tensors])
    lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
    received, sent = [0] * ranks, [0] * ranks
    received[source], sent[to] = sum(lengths), len(data)
    arrival = comm.start_all_to_all(data, received, sent, mesh_dim)
    return lambda: [*map(from_bytes, arrival().split(lengths), shapes, dtypes)]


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

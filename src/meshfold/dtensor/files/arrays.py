"""`from_array` and `store`: each rank reads or writes only its part of an array that none of them could hold."""

import math
import operator
import socket
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfold._torch import dtensor
from meshfold.dtensor.boundary import Exit, communicator, layout_of, layout_on
from meshfold.dtensor.files.boxes import boxes_of, ready_for_writing
from meshfold.dtensor.plain import equality
from meshfold.mesh.algorithms.route import Route
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout

Result = TypeVar("Result")


def _everyone(mesh: DeviceMesh, caller: str) -> Group:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"{caller} needs a DeviceMesh, got a {type(mesh).__name__}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"{caller} was called on a rank that is not in the mesh")
    return Group(communicator(mesh), tuple(range(mesh.ndim)))


def _together(everyone: Group, work: Callable[[], Result]) -> Result:
    """Return when all ranks have done `work`. Any error of one, such as a file's, is raised on all."""
    try:
        result = work()
    except Exception as error:
        everyone.comm.compare(error, waits=True)
        raise
    everyone.comm.compare(waits=True)
    return result


def _checksums(everyone: Group, *facts: object) -> list[list[int]]:
    """For each fact, a number from each rank. It is 0 for None."""
    own = [0 if each is None else zlib.crc32(repr(each).encode()) + 1 for each in facts]
    found: list[list[int]] = everyone.gather(torch.tensor(own, device=everyone.comm.device_type)).T.tolist()
    return found


def _described(array: Any, caller: str) -> tuple[tuple[int, ...], torch.dtype]:
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")) or isinstance(array, DTensor):
        raise TypeError(f"{caller} needs an array with a shape and a dtype, got a {type(array).__name__}")
    dtype = array.dtype if isinstance(array.dtype, torch.dtype) else vars(torch).get(np.dtype(array.dtype).name)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{caller} needs an array of a dtype that PyTorch has, got {array.dtype}")
    return tuple(map(operator.index, array.shape)), dtype


def _like_array(x: Tensor, array: Any) -> Any:
    """The memory of `x` as the kind of value that `array` gives and takes. Bytes also serve for bfloat16."""
    if isinstance(array.dtype, torch.dtype):
        return x
    data = x.reshape(-1).view(torch.uint8).numpy() if x.numel() else np.empty(0, np.uint8)
    return data.view(np.dtype(array.dtype).newbyteorder("=")).reshape(x.shape)


def _checked_placements(placements: Sequence[Placement], mesh: DeviceMesh, ndim: int) -> list[Placement]:
    if not (isinstance(placements, Sequence) and all(isinstance(each, Placement) for each in placements)):
        raise TypeError(f"from_array needs a list of placements, such as [Shard(0)]; got {placements!r}")
    if len(placements) != mesh.ndim or any(each.is_partial() for each in placements):
        raise ValueError(f"from_array needs a Shard or Replicate for each of {mesh.ndim} mesh dims, got {placements}")
    shardings = [dtensor.sharding(each) for each in placements]
    if any(own and not -ndim <= own[0] < ndim for own in shardings):
        raise IndexError(f"from_array cannot place an array of {ndim} dims as {placements}")
    pairs = zip(placements, shardings, strict=True)
    return [dtensor.make_shard(own[0] % ndim, own[1]) if own else each for each, own in pairs]


def from_array(array: Any, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Make a DTensor of `array`, reading only this rank's part of it. All ranks of `mesh` must call this.

    array: anything with a `shape` and a `dtype` that can be sliced, such as a memory map or a dataset of h5py or zarr.
        The result has its dtype, and shares no memory with it.
    placements: a `Shard` or `Replicate` for each dim of `mesh`.

    If a read fails on one rank, or the ranks' arrays differ in shape or dtype, every rank raises.
    """
    everyone = _everyone(mesh, "from_array")

    def plan() -> Layout:
        shape, dtype = _described(array, "from_array")
        return layout_on(mesh, shape, dtype, _checked_placements(placements, mesh, len(shape)))

    layout = _together(everyone, plan)
    if len(set(_checksums(everyone, (layout.shape, layout.dtype, layout.placements))[0])) > 1:
        raise ValueError(
            f"from_array needs the same shape, dtype and placements on all ranks. This one has {layout} as "
            f"{layout.placements}, and another differs"
        )

    @torch.no_grad()
    def read() -> Tensor:
        local = torch.empty(layout.local_shape(everyone.comm.coordinate), dtype=layout.dtype, device="cpu")
        target = _like_array(local, array)
        for box in boxes_of(layout, everyone.comm.coordinate):
            if tuple(np.shape(values := array[box.in_whole])) != box.sizes:
                raise ValueError(f"from_array asked for {list(box.sizes)} elements, and got {list(np.shape(values))}")
            target[box.in_shard] = values
        return local.to(mesh.device_type)

    return Exit(mesh, layout, layout).wrap(_together(everyone, read))


class _Sharing(NamedTuple):
    """What several processes may do to an array at once."""

    has_one_writer: bool  # Each process caches parts of the file, so only one may ever write.
    must_grow: bool  # Another process that has the file open for writing would undo that when it closes the file.
    block: tuple[int, ...] | None  # A write rewrites each block of this shape that it touches. None if unknown.


def _sharing(array: Any) -> _Sharing:
    if isinstance(array, np.ndarray | Tensor):
        return _Sharing(False, False, (1,) * array.ndim)
    if getattr(getattr(array, "file", None), "driver", "mpio") != "mpio":  # HDF5 has one writer, unless it runs on MPI.
        return _Sharing(True, array.id.get_offset() is None, None)
    block = getattr(array, "shards", None) or getattr(array, "chunks", None)
    is_regular = isinstance(block, tuple) and len(block) == len(array.shape) and all(type(n) is int for n in block)
    return _Sharing(False, False, block if is_regular else None)


def _turns(layout: Layout, writers: Sequence[Coordinate], block: tuple[int, ...] | None) -> list[list[Coordinate]]:
    """Ranks that touch the same block would undo each other's writes, so they are in different turns."""
    if block is None:
        return [[each] for each in writers]

    def touched(coordinate: Coordinate, dim: int) -> IndexSet:
        runs, size = layout.held(dim, coordinate).runs, block[dim]
        return IndexSet.union(IndexSet((range(run[0] // size, run[-1] // size + 1),)) for run in runs)

    blocks = {each: [touched(each, dim) for dim in range(len(block))] for each in writers}
    turns: list[list[Coordinate]] = []
    for writer in writers:
        for turn in turns:
            if not any(all((a & b).size for a, b in zip(blocks[writer], blocks[other], strict=True)) for other in turn):
                turn.append(writer)
                break
        else:
            turns.append([writer])
    return turns


def _write(array: Any, local: Tensor | None, layout: Layout, coordinate: Coordinate) -> None:
    if local is None:  # It is another rank's turn.
        return
    source = _like_array(local.resolve_conj().resolve_neg().cpu().contiguous(), array)
    for box in boxes_of(layout, coordinate):
        array[box.in_whole] = source[box.in_shard]
    if callable(flush := getattr(array, "flush", None)):
        flush()


def _sent_to(receiver: int, everyone: Group, local: Tensor, layout: Layout, sender: Coordinate) -> Tensor | None:
    """The shard of `sender`, on the rank `receiver`."""
    shape = layout.local_shape(sender)
    parcel = local.reshape(1, -1) if sender == everyone.comm.coordinate else local.new_empty(0, math.prod(shape))
    (arrived,) = Route(everyone, torch.full((len(parcel),), receiver, device=local.device)).carry([parcel], False)
    return arrived.view(shape) if len(arrived) else None


@torch.no_grad()
def store(tensor: DTensor, array: Any) -> None:
    """Write a DTensor of any placements into `array`, each element once. It returns when all ranks have written.

    array: anything of the same shape and dtype that takes `array[slices] = values`, such as a memory map or a dataset
        of h5py or zarr. Each rank opens the same one, and writes its own part. Ranks whose parts share a chunk take
        turns. A rank may pass None instead, and then the first rank that has the array writes all parts, one at a
        time. HDF5 allows only one writer, so open such a file on one rank.

    A wrong shape or dtype on one rank raises on all, before anything is written. A write that fails raises on all too.
    """
    if not isinstance(tensor, DTensor):
        raise TypeError(f"store needs a DTensor, got a {type(tensor).__name__}. One rank can write a plain tensor")
    everyone, given = _everyone(tensor.device_mesh, "store"), layout_of(tensor)

    def check() -> _Sharing | None:
        if array is None:
            return None
        shape, dtype = _described(array, "store")
        if shape != given.shape:
            raise ValueError(f"store needs an array of the tensor's shape, {list(given.shape)}; got {list(shape)}")
        if dtype != given.dtype:
            raise TypeError(f"store needs an array of the tensor's dtype, {given.dtype}; got {array.dtype}")
        return _sharing(array)

    sharing = _together(everyone, check)
    facts = (given.shape, given.placements), sharing, (sharing and sharing.must_grow) or None, socket.gethostname()
    layouts, kinds, growing, hosts = _checksums(everyone, *facts)
    if sum(map(bool, growing)) > 1:
        raise ValueError("store needs an HDF5 file to be open on one rank only. Pass None as the others' array")
    if len(set(layouts)) > 1 or not any(kinds):
        raise ValueError("store needs the same tensor on all ranks, and an array on at least one")
    equality.before_read(tensor)
    layout, here = layout_of(tensor := ready_for_writing(tensor)), everyone.comm.coordinate
    local = dtensor.local_of(tensor)
    writers = [  # Of the ranks that hold the same elements, the first one writes them.
        each
        for each in everyone.coordinates()
        if all(not at or m in layout.sharding_mesh_dims for m, at in enumerate(each))
        and 0 not in layout.local_shape(each)
    ]
    if sharing is None or sharing.has_one_writer or len(set(kinds)) > 1:
        first = next(rank for rank, kind in enumerate(kinds) if kind)
        for writer in writers:
            part = _sent_to(first, everyone, local, layout, writer)
            _together(everyone, partial(_write, array, part, layout, writer))
        return
    # Hosts write a mapped file back in whole pages.
    is_mapped_by_hosts = isinstance(array, np.ndarray | Tensor) and len(set(hosts)) > 1
    for turn in _turns(layout, writers, None if is_mapped_by_hosts else sharing.block):
        _together(everyone, partial(_write, array, local if here in turn else None, layout, here))

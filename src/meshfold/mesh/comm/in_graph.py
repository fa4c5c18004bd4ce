"""A move between layouts as one node of a compiled graph, which is planned when the graph runs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate

from meshfold._torch import dtensor
from meshfold._torch.graphs import opaque, symbols
from meshfold._torch.graphs.symbols import Size
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.comm.reshard import move
from meshfold.mesh.layout import Layout, held

_UNSHARDED: dict[str, Placement] = {"Replicate": Replicate(), "Partial": Partial()}


def spelled(placements: Sequence[Placement]) -> list[Any] | None:
    """As JSON. None if one of them is a `Partial` other than a sum."""
    names = [next((name for name, known in _UNSHARDED.items() if known == each), None) for each in placements]
    found = [name or dtensor.sharding(each) for name, each in zip(names, placements, strict=True)]
    return found if all(found) else None


def placements_in(spelling: Sequence[Any]) -> tuple[Placement, ...]:
    return tuple(_UNSHARDED[each] if isinstance(each, str) else dtensor.make_shard(*each) for each in spelling)


def local_shape(layout: Layout, coordinate: Coordinate) -> list[Size] | None:
    """Of a layout whose sizes may be open. None if such a dim has a strided cut."""
    found = []
    for size, cuts in zip(layout.shape, layout.cuts, strict=True):
        if not symbols.is_open(size):
            size = held(int(size), cuts, coordinate).size if cuts else int(size)
        else:
            for cut in cuts:
                if cut.split_factor > 1:
                    return None
                size, _ = symbols.chunk(size, cut.ranks, coordinate[cut.mesh_dim])
        found.append(size)
    return found


def moved(local: Tensor, source: Layout, target: Layout, comm: Communicator) -> Tensor | None:
    """`move`. None if the layouts are not of the usual kinds."""
    spellings, shape = [spelled(each.placements) for each in (source, target)], local_shape(target, comm.coordinate)
    if None in spellings or shape is None or comm.lengths is not None:
        return None
    details = [comm.shape, comm.coordinate, comm.groups, comm.device_type, *spellings]
    promise = opaque.Promise(shape, None, local.dtype, local.device)
    return opaque.call("move", details, [local], source.shape, [promise])[0]


def _move(details: Any, tensors: list[Tensor], shape: list[int]) -> list[Tensor]:
    (local,), (mesh_shape, coordinate, groups, device_type) = tensors, details[:4]
    comm = Communicator(tuple(mesh_shape), tuple(coordinate), tuple(groups), device_type)
    source, target = (Layout(comm.shape, placements_in(each), tuple(shape), local.dtype) for each in details[4:])
    return [move(local, source, target, comm)]


opaque.RUNNERS["move"] = _move

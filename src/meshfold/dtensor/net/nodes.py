"""What a backward formula cannot see: how the base of a view was laid out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfold._cache import BoundedCache
from meshfold._torch import stack

placements: BoundedCache[tuple[Placement, ...]] = BoundedCache(1 << 16)  # by mesh, and the number of an autograd node


@contextmanager
def remembering(x: DTensor) -> Iterator[None]:
    """Around an op on `x`. Its node is the last one made before; a write through a view makes another right after."""
    own, recorded = stack.nodes_made() - 1, torch.is_grad_enabled() and x.requires_grad
    yield
    for number in (own, stack.nodes_made()) if recorded else ():
        placements.store((id(x.device_mesh), number), x.placements)


def recall(mesh: DeviceMesh) -> tuple[Placement, ...] | None:
    node = stack.running_node()
    return node and placements.get((id(mesh), node[0]))


def is_of_split() -> bool:
    node = stack.running_node()
    return node is not None and node[1].startswith("Split")

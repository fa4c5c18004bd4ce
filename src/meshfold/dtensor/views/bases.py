"""What a backward formula cannot see: how the base of a view was laid out.

A view is made below autograd, where its node is out of reach. Only the node's number is known, which each thread
counts for itself, and the node that comes after it. Once the call has returned, the node is found from the call's
results, and keeps the base's placements from then on.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from meshfold._cache import BoundedCache
from meshfold._torch import autograd, dtensor, patches, stack

_KEY = "meshfold base"
_MOST_UNATTACHED = 1024  # Calls that the hook does not see leave theirs behind.


class _Base(NamedTuple):
    mesh: DeviceMesh
    placements: tuple[Placement, ...]


class _Unattached(NamedTuple):
    base: _Base
    following: autograd.Node  # None for a leaf


unattached: dict[int | None, BoundedCache[_Unattached]] = {}  # by thread, and then by the number of a node


def _thread() -> int | None:
    """None for autograd's own threads."""
    return None if autograd.is_on_engine_thread() else threading.get_ident()


@contextmanager
def remembering(x: DTensor, is_write: bool) -> Iterator[None]:
    """Around an op on `x`. A view's node is the last one made before; a write's is the first one made after."""
    if not (torch.is_grad_enabled() and x.requires_grad):
        yield
        return
    number, following = stack.nodes_made() - 1, (dtensor.base_of(x) if is_write else x).grad_fn
    yield
    known = unattached.setdefault(_thread(), BoundedCache(_MOST_UNATTACHED))
    known.store(stack.nodes_made() if is_write else number, _Unattached(_Base(x.device_mesh, x.placements), following))


def _is_no_older(number: int, node: autograd.Node) -> bool:
    return stack.node_number(node) >= number


def attach(made: Iterable[Tensor | None], ends_backward: bool = False) -> None:
    """Find the nodes of the views that have led to these tensors."""
    for thread in {_thread(), None} if ends_backward else {_thread()}:
        if not (known := unattached.get(thread)):
            continue
        roots = [x.grad_fn for x in made if x is not None]
        for node in autograd.users_below(roots, partial(_is_no_older, min(cast(Iterable[int], known)))):
            if found := known.get(stack.node_number(node)):
                following = node.next_functions[0][0] if node.next_functions else None
                if following is found.following or (
                    found.following is None and autograd.leaf_of(following) is not None
                ):
                    node.metadata[_KEY] = known.pop(stack.node_number(node)).base, patches.lease()
        # What derivative formulas have made is found when the backward ends.
        if not known or ends_backward or not autograd.is_in_backward():
            del unattached[thread]


def recall(mesh: DeviceMesh) -> tuple[Placement, ...] | None:
    """The placements of the base, in the backward of a view."""
    node = stack.running_node()
    base = node and node.metadata.get(_KEY, [None])[0]
    return base.placements if base and base.mesh is mesh else None


def is_of_split() -> bool:
    node = stack.running_node()
    return node is not None and node.name().startswith("Split")

"""Message passing on a graph whose nodes are sharded, with its edges in any order.

The first pick of nodes by a list of edges gives each edge to the rank that has its node. Later picks by a list as long,
for the other end or in the next layer, use that order too. All results are `Permuted`, so the messages are computed
where they are, and a scatter of them sends only what crosses ranks:

    sources, targets = x[edges[0]], x[edges[1]]  # the second fetches each remote node once
    totals.index_add_(0, edges[1], f(sources, targets))  # one row for each remote node

Any order gives the right values. All that matters is that the ranks choose the same one.
"""

import copy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor, Replicate

from meshfold import _scope
from meshfold._options import NOTABLE_BYTES
from meshfold._torch import dtensor, hook, stack
from meshfold.dtensor import boundary
from meshfold.dtensor.boundary import communicator, is_here, layout_of, relayout
from meshfold.dtensor.deferred import lookup
from meshfold.dtensor.deferred.base import Deferred, at_once
from meshfold.dtensor.deferred.packing import Packing, is_cut_by_rows
from meshfold.dtensor.deferred.permuted import Permuted, Shuffle, shuffle_of
from meshfold.dtensor.group_mesh import GroupMesh
from meshfold.engine.arguments import Args, Kwargs, canonical
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.layout import Layout
from meshfold.ops.index.index_select import as_list
from meshfold.ops.index.merged import expanded

_FEWEST_EDGES = 1024  # Fewer are not worth the host's time, unless their rows are large.
_SCATTERS = frozenset({"scatter_add", "scatter_reduce", "index_add", "index_reduce"})


@dataclass
class _EdgeList:
    """What one forward has learnt of its lists of edges of one length. Memory could not tell all ranks the same."""

    shuffle: Shuffle | None  # None if the edges lie with their nodes as they are
    # Sharded lists that have been sent into that order, by where they lie in memory.
    sent: "WeakKeyDictionary[UntypedStorage, dict[object, DTensor]]" = field(default_factory=WeakKeyDictionary)


_known: "WeakKeyDictionary[_scope.Scope, dict[int, _EdgeList]]" = WeakKeyDictionary()


def _lists() -> dict[int, _EdgeList]:
    """By their length. There are none outside a forward."""
    return _known.setdefault(scope, {}) if (scope := _scope.running.get()) else {}


def _is_one_of_two_rows(index: DTensor) -> bool:
    """In inference mode a view has no base, but it still has that one's storage."""
    base = dtensor.base_of(index)
    with hook.unhooked():
        return 2 * index.nbytes == (index.untyped_storage().nbytes() if base is index else base.nbytes)


def _nodes_first(x: DTensor, dim: int) -> Layout:
    """The layout that `x`, which has no other sharded dim, would have if `dim` came first."""
    layout, shardings = layout_of(x), map(dtensor.sharding, x.placements)
    placements = [dtensor.make_shard(0, own[1]) if own else Replicate() for own in shardings]
    return layout.beside(placements, (x.shape[dim], *x.shape[:dim], *x.shape[dim + 1 :]), x.dtype)


def is_graph(x: Any, dim: int, index: Any) -> bool:
    """Whether a pick along `dim` looks like one of nodes by their edges."""
    if not (_scope.running.get() and is_here(x) and is_here(index) and x.shape[dim]) or Deferred.of(x):
        return False
    if x.is_meta or index.device_mesh != x.device_mesh or isinstance(x.device_mesh, GroupMesh) or Deferred.of(index):
        return False
    is_whole = layout_of(x) == layout_of(x).replicated()
    if not (is_cut_by_rows(index) or dtensor.is_replicated(index)) or not (is_whole or is_cut_by_rows(x, dim)):
        return False
    if known := _lists().get(len(index)):
        return known.shuffle is None or known.shuffle.mesh == x.device_mesh
    is_short = len(index) < _FEWEST_EDGES and layout_of(x).resized(dim, len(index)).nbytes < NOTABLE_BYTES
    # Experts pick by a long sharded list too.
    return (
        not (is_whole or is_short)
        and len(index) > x.shape[dim]
        and (dtensor.is_replicated(index) or _is_one_of_two_rows(index))
    )


def _cut_like(home: Layout, index: DTensor) -> DTensor:
    if not (dtensor.is_replicated(index) and home.cuts[0]):
        return index
    return relayout(index, layout_of(index).placed(Packing(index.device_mesh, home).placements))


def _lie_with_their_nodes(home: Layout, index: DTensor) -> bool:
    """As when the user has sorted or partitioned the edges. Then no rank needs to see those of the others."""
    comm = communicator(index.device_mesh)
    with hook.unhooked():
        _, is_own = home.held(0, comm.coordinate).to_local(dtensor.local_of(index))
        (count,) = Group(comm, tuple(sorted(layout_of(index).sharding_mesh_dims))).sum(is_own.sum())
    return index.placements == home.placements and 4 * int(count) > 3 * len(index)


def _learnt(home: Layout, index: DTensor) -> _EdgeList:
    mesh, count = index.device_mesh, home.shape[0]
    if _lie_with_their_nodes(home, _cut_like(home, index)):
        return _EdgeList(None)
    nodes = boundary.whole(lookup.narrowed(index, count) if is_cut_by_rows(index) else index, mesh)
    shuffle = Shuffle(mesh, home, Packing(mesh, home).holders(nodes.device)[nodes.long() % count])
    shuffle.is_of_edges = True
    return _EdgeList(shuffle)


def _in_order(index: Tensor, shuffle: Shuffle) -> DTensor:
    """A sharded list has to be sent for this, which is done once if writes to it can be noticed."""
    known = _lists().get(len(index))
    if not (known and known.shuffle and known.shuffle.places is shuffle.places and isinstance(index, DTensor)):
        return shuffle.stored(index)
    # An empty shard has no place in memory.
    if index.is_inference() or Deferred.of(index) or dtensor.is_replicated(index) or layout_of(index).has_empty_shard:
        return shuffle.stored(index)
    local = dtensor.local_of(index)
    key = local.storage_offset(), index.stride(), index.dtype, dtensor.version(index), dtensor.version(local)
    if key not in (sent := known.sent.setdefault(local.untyped_storage(), {})):
        sent[key] = shuffle.stored(index)
    return sent[key]


def picked(x: DTensor, dim: int, index: DTensor, wraps: bool) -> Any:
    """The pick for which `is_graph` holds."""
    home = _nodes_first(x, dim)
    if len(index) not in (lists := _lists()):
        lists[len(index)] = _learnt(home, index)
    found = lists[len(index)].shuffle
    own = _in_order(index, found) if found else _cut_like(home, index)
    rows = at_once(torch.ops.aten.index, x, [*[None] * dim, own]) if wraps else at_once(torch.index_select, x, dim, own)
    if found is None:
        return rows
    shuffle = copy.copy(found)
    shuffle.bytes_saved, shuffle.bytes_sent = layout_of(rows).nbytes, 0
    return shuffle.restored(shuffle.sharded(rows, dim), dim)


def scattered(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A scatter of unsent rows that does not depend on their order. NotImplemented for any other call."""
    name = stack.function_name(function).removesuffix("_")
    if name == "index_put" and len(args) == 4 and args[3] is True and len(args[1]) == 1:
        target, (index,), rows = args[:3]
        shuffle = shuffle_of(rows)
        if shuffle and shuffle.is_of_edges and _is_list(index, shuffle) and rows.ndim == target.ndim:
            return function(target, (_in_order(index, shuffle),), shuffle.stored(rows), True)
    if name not in _SCATTERS or "out" in kwargs:
        return NotImplemented
    names = "input", "dim", "index", "src" if name.startswith("scatter") else "source"
    given = dict(zip(names, args, strict=False)) | canonical(kwargs)
    target, dim, index, rows = (given.pop(each, None) for each in names)
    if not (found := Permuted.of(rows)) or dim not in (found.dim, found.dim - rows.ndim):
        return NotImplemented
    shuffle, dim = found.shuffle, found.dim
    if name == "index_add" and not shuffle.is_of_edges:
        return NotImplemented
    is_expanded = name.startswith("scatter") and index.shape == rows.shape
    if is_expanded and all(d == dim or size == 1 or not index.stride(d) for d, size in enumerate(index.shape)):
        index = as_list(index, dim)
    if not _is_list(index, shuffle) or (name.startswith("scatter") and not is_expanded):
        return NotImplemented
    own, stored = _in_order(index, shuffle), shuffle.stored(rows, dim)
    return function(target, dim, expanded(own, rows.shape, dim) if is_expanded else own, stored, *args[4:], **given)


def _is_list(index: Any, shuffle: Shuffle) -> bool:
    return isinstance(index, Tensor) and index.shape == (shuffle.count,) and index.dtype in (torch.int64, torch.int32)

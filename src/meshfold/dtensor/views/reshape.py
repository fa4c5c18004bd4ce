"""Give a DTensor another shape, moving only the elements whose owner changes."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor
from meshfold.dtensor.boundary import Exit, communicator
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Cut, Layout


class _Regrouping(NamedTuple):
    """Dims of the input, and the dims of the output that have the same elements."""

    old: range
    new: range


def _regroupings(old: Sequence[int], new: Sequence[int]) -> list[_Regrouping]:
    """The shortest there are. Dims of size 1 go with those that follow, or at the end with those before."""
    found: list[_Regrouping] = []
    start = stop = (0, 0)
    while math.prod(old[stop[0] :]) > 1:
        ours, theirs = math.prod(old[start[0] : stop[0]]), math.prod(new[start[1] : stop[1]])
        stop = (stop[0] + 1, stop[1]) if ours <= theirs else (stop[0], stop[1] + 1)
        while math.prod(new[start[1] : stop[1]]) < math.prod(old[start[0] : stop[0]]):
            stop = stop[0], stop[1] + 1
        if math.prod(old[start[0] : stop[0]]) == math.prod(new[start[1] : stop[1]]) > 1:
            found.append(_Regrouping(range(start[0], stop[0]), range(start[1], stop[1])))
            start = stop
    last = found.pop() if found else _Regrouping(range(0), range(0))
    return [*found, _Regrouping(range(last.old.start, len(old)), range(last.new.start, len(new)))]


def _target(source: Layout, shape: tuple[int, ...], groups: Sequence[_Regrouping]) -> Layout:
    """The layout that comes nearest to leaving each element where it is."""
    old, new, placements = list(source.shape), list(shape), list(source.placements)
    for mesh_dim, ranks in enumerate(source.mesh_shape):
        if sharding := dtensor.sharding(placements[mesh_dim]):
            dim, repeats = sharding
            group = next(each for each in groups if dim in each.old)
            repeats *= math.prod(old[group.old.start : dim])
            for found in group.new:
                if repeats < new[found] or found == group.new[-1]:
                    break
                repeats //= new[found]
            placements[mesh_dim] = dtensor.make_shard(found, repeats if new[found] % repeats == 0 else 1)
            old[dim], new[found] = -(-old[dim] // ranks), -(-new[found] // ranks)
    return source.beside(placements, shape, source.dtype)


def _flat_indices(layout: Layout, dims: range, coordinate: Coordinate) -> IndexSet:
    last = max((dim for dim in dims if layout.cuts[dim]), default=dims.start)
    starts, width = [0], math.prod(layout.shape[last + 1 : dims.stop])
    if not any(layout.cuts[dims.start : last]):
        in_one_period = layout.held(last, coordinate).widened(width)
        return in_one_period.repeated(layout.shape[last] * width, math.prod(layout.shape[dims.start : last]))
    for dim in range(dims.start, last):
        held = [index for run in layout.held(dim, coordinate).runs for index in run]
        starts = [(start + index) * layout.shape[dim + 1] for start, index in product(starts, held)]
    runs = product(starts, layout.held(last, coordinate).runs)
    return IndexSet.of(range((start + run.start) * width, (start + run.stop) * width) for start, run in runs)


class Reshape:
    def __init__(self, mesh: DeviceMesh, source: Layout, shape: tuple[int, ...]) -> None:
        groups, coordinate = _regroupings(source.shape, shape), tuple(mesh.get_coordinate() or ())
        target = _target(source, shape, groups)
        self._exit = Exit(mesh, target, target)
        held = source.local_shape(coordinate)
        self._flat_shape = [math.prod(held[dim] for dim in each.old) for each in groups]
        self._shape, self._exchanges = target.local_shape(coordinate), list[tuple[Group, Exchange]]()
        for n, each in enumerate(groups):
            if mesh_dims := sorted(cut.mesh_dim for dim in each.old for cut in source.cuts[dim]):
                group = Group(communicator(mesh), tuple(mesh_dims))
                if all(
                    _flat_indices(source, each.old, c) == _flat_indices(target, each.new, c)
                    for c in group.coordinates()
                ):
                    continue
                exchange = Exchange(
                    group,
                    n,
                    lambda c, dims=each.old: [_flat_indices(source, dims, c)],  # type: ignore[misc]
                    lambda c, dims=each.new: [_flat_indices(target, dims, c)],  # type: ignore[misc]
                )
                self._exchanges += [] if exchange.changes_nothing else [(group, exchange)]

    def __call__(self, x: DTensor) -> DTensor:
        local = dtensor.local_of(x).reshape(self._flat_shape)
        for group, exchange in self._exchanges:
            (local,) = exchange(group, local)
        return self._exit.wrap((local if self._exchanges else local.clone()).view(self._shape))


def nearest_layout(source: Layout, shape: tuple[int, ...]) -> Layout:
    return _target(source, shape, _regroupings(source.shape, shape))


def _long_dims(layout: Layout, dims: range) -> list[tuple[int, tuple[Cut, ...]]]:
    """The sizes and cuts of those dims that decide where an element lies."""
    return [(layout.shape[dim], layout.cuts[dim]) for dim in dims if layout.shape[dim] > 1 or layout.cuts[dim]]


def keeps_elements(source: Layout, viewed: Layout) -> bool:
    """Whether each element stays on its rank. Some of DTensor's own uneven views claim the wrong shards."""
    if not source.sharding_mesh_dims | viewed.sharding_mesh_dims:
        return True
    for each in _regroupings(source.shape, viewed.shape):
        if _long_dims(source, each.old) == _long_dims(viewed, each.new):
            continue
        before, after = (
            {cut.mesh_dim for dim in dims for cut in layout.cuts[dim]}
            for layout, dims in ((source, each.old), (viewed, each.new))
        )
        ranks = product(*(range(size if m in before else 1) for m, size in enumerate(source.mesh_shape)))
        if before != after or (
            before and any(_flat_indices(source, each.old, c) != _flat_indices(viewed, each.new, c) for c in ranks)
        ):
            return False
    return True

"""view, reshape, flatten and unflatten, where DTensor's own would raise or gather: shards that do not line up."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook, spellings
from meshfold.mesh.boundary import Entry, Exit, enter, leave, relayout
from meshfold.mesh.collective import Group
from meshfold.mesh.exchange import Coordinate, Exchange
from meshfold.mesh.layout import Layout
from meshfold.mesh.span import Span
from meshfold.ops import arguments, calls, copies, views
from meshfold.ops.arguments import Args, Kwargs

NAMES = ("view", "reshape", "flatten", "unflatten")
ALONG = "nothing where DTensor can name the result's layout. Otherwise the elements that change hands, in one exchange"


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
    return Layout(source.mesh_shape, tuple(placements), shape, source.dtype)


def _flat_span(layout: Layout, dims: range, coordinate: Coordinate) -> Span:
    last = max((dim for dim in dims if layout.cuts[dim]), default=dims.start)
    starts, width = [0], math.prod(layout.shape[last + 1 : dims.stop])
    for dim in range(dims.start, last):
        held = [index for run in layout.span(dim, coordinate).runs for index in run]
        starts = [(start + index) * layout.shape[dim + 1] for start, index in product(starts, held)]
    runs = product(starts, layout.span(last, coordinate).runs)
    return Span.of(range((start + run.start) * width, (start + run.stop) * width) for start, run in runs)


class _Reshape:
    def __init__(self, mesh: DeviceMesh, source: Layout, shape: tuple[int, ...]) -> None:
        groups, coordinate = _regroupings(source.shape, shape), tuple(mesh.get_coordinate() or ())
        target = _target(source, shape, groups)
        self._entry = Entry(source, Exit(mesh, source.settled(), source.settled()))
        through = frozenset(m for m, placement in enumerate(source.placements) if placement.is_partial())
        self._exit = Exit(mesh, target, target, passed_through=through)
        held = source.local_shape(coordinate)
        self._flat_shape = [math.prod(held[dim] for dim in each.old) for each in groups]
        self._shape, self._exchanges = target.local_shape(coordinate), list[tuple[Group, Exchange]]()
        for n, each in enumerate(groups):
            if mesh_dims := sorted(cut.mesh_dim for dim in each.old for cut in source.cuts[dim]):
                group = Group(mesh, tuple(mesh_dims), coordinate)
                exchange = Exchange(
                    group,
                    n,
                    lambda c, dims=each.old: [_flat_span(source, dims, c)],  # type: ignore[misc]
                    lambda c, dims=each.new: [_flat_span(target, dims, c)],  # type: ignore[misc]
                )
                self._exchanges += [] if exchange.changes_nothing else [(group, exchange)]

    def __call__(self, x: DTensor) -> DTensor:
        local = enter(x, self._entry).reshape(self._flat_shape)
        for group, exchange in self._exchanges:
            (local,) = exchange(group, local)
        return leave([(local if self._exchanges else local.clone()).view(self._shape)], [self._exit])[0]


_plans: BoundedCache[_Reshape] = calls.plan_cache(256)
_verdicts: BoundedCache[tuple[tuple[int, ...], bool] | None] = calls.plan_cache(2048)


def _reshaped(shape: tuple[int, ...], x: Tensor) -> Tensor:
    assert isinstance(x, DTensor)
    with hook.unhooked():
        if x.numel() < 2 or not dtensor.can_reduce_twice(x):
            layout = Layout.of(x, x.device_mesh.shape)
            x = relayout(x, layout.replicated() if x.numel() < 2 else layout.settled())
        plan = _plans.get(key := (dtensor.cache_key(x), shape))
        mesh = x.device_mesh
        return (plan or _plans.store(key, _Reshape(mesh, Layout.of(x, mesh.shape), shape)))(x)


def _stock_can(x: DTensor, shape: tuple[int, ...]) -> bool:
    """Whether DTensor's own view leaves each element on its rank. Some of its uneven ones claim the wrong shards."""
    source, groups = Layout.of(x, x.device_mesh.shape), _regroupings(x.shape, shape)
    if not x.numel() or (target := dtensor.stock_view(x, shape)) is None:  # on an empty tensor it may never end
        return False
    viewed = Layout(source.mesh_shape, target, shape, source.dtype)
    for each in groups:
        before, after = (
            {cut.mesh_dim for dim in dims for cut in layout.cuts[dim]}
            for layout, dims in ((source, each.old), (viewed, each.new))
        )
        group = Group(x.device_mesh, tuple(sorted(before)), (0,) * len(source.mesh_shape))
        if before != after or (
            before
            and any(_flat_span(source, each.old, c) != _flat_span(viewed, each.new, c) for c in group.coordinates())
        ):
            return False
    return True


def _verdict(function: hook.Function, args: Args, kwargs: Kwargs) -> tuple[tuple[int, ...], bool] | None:
    """The new shape and whether PyTorch promises a view; None to leave the call to DTensor."""
    tensors = arguments.tensors_in(*args, *kwargs.values())
    x = tensors[0]
    if not views.is_ours(x) or (x.numel() and not any(map(dtensor.sharding, cast(DTensor, x).placements))):
        return None
    with dispatch.without_dispatch_modes():
        metas = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta") for each in tensors]
        args, kwargs = arguments.replaced(args, kwargs, metas)
        result = function(*args, **kwargs)
        shape = tuple(result.shape)
        if result.dtype != x.dtype or shape == x.shape or _stock_can(cast(DTensor, x), shape):
            return None
        return shape, result.untyped_storage() is metas[0].untyped_storage()


def _key(function: hook.Function, args: Args, kwargs: Kwargs) -> Hashable:
    """It has a short way for `x.view(2, -1)` and its like, which programs call all the time."""
    if not kwargs and type(args[0]) is DTensor:
        sizes = args[1:] if len(args) != 2 or type(args[1]) not in (tuple, list, torch.Size) else tuple(args[1])
        if {*map(type, sizes)} <= {int}:
            return function, dtensor.layout_key(args[0]), sizes
    with hook.unhooked():
        return arguments.described(function, args, kwargs)[0]


def _reshape(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    try:
        verdict = _verdicts.get(key := _key(function, args, kwargs), False)
    except TypeError:
        return NotImplemented  # sizes that torch.compile keeps symbolic
    if verdict is False:
        with hook.unhooked():
            verdict = _verdicts.store(key, _verdict(function, args, kwargs))
    if not isinstance(verdict, tuple):
        return NotImplemented
    x, (shape, is_view) = cast(DTensor, arguments.tensors_in(*args, *kwargs.values())[0]), verdict
    if is_view:
        copies.admit("view")
    result = _reshaped(shape, x)
    if is_view:
        copies.remember(result, x, partial(_reshaped, shape), lambda base, new: _reshaped(tuple(base.shape), new))
    return result


def handlers() -> Iterator[tuple[hook.Function, hook.Handler]]:
    for name in (*NAMES, "view_as", "reshape_as", "ravel"):
        yield from ((function, _reshape) for function in spellings.spellings(name))
    yield Tensor.unflatten, _reshape  # written in Python, unlike the others

"""unique and unique_consecutive. Each rank first drops its own repeats, so few distinct values send little."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import Exit, communicator, layout_of
from meshfold.engine.registry import Recipe, op
from meshfold.folds import integer_holding
from meshfold.local.sort import as_bits, keys_of
from meshfold.mesh.algorithms.compaction import Compaction, Stretches
from meshfold.mesh.algorithms.route import Route
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.comm.reshard import move
from meshfold.mesh.layout import Layout
from meshfold.ops.index.masked import outside_graph

_SAMPLES_PER_RANK = 2  # of the group, from each rank: then none gets over one and a half shares


def _distinct(function: Callable[..., Any], items: Tensor) -> Sequence[Tensor]:
    """The distinct numbers or rows, which of them each item is, and how often each occurs."""
    if not len(items):
        return items, *[items.new_zeros(0, dtype=torch.int64)] * 2
    found: Sequence[Tensor] = function(
        items, return_inverse=True, return_counts=True, dim=0 if items.ndim > 1 else None
    )
    return found


def _spread(items: Tensor, count: int) -> Tensor:
    """Evenly spaced ones, from the first to the last. Zeros stand in if there are none."""
    if not len(items):
        return items.new_zeros((count, *items.shape[1:]))
    return items[torch.arange(count, device=items.device) * (len(items) - 1) // (count - 1)]


def _owners(group: Group, items: Tensor) -> Tensor:
    """A rank for each of some sorted items. Equal ones get the same, and larger ones no earlier one."""
    samples, sizes = group.gather_all(
        _spread(items, _SAMPLES_PER_RANK * group.size), torch.tensor(len(items), device=items.device)
    )
    both = torch.cat([samples.flatten(0, 1), items])
    keys = keys_of(as_bits(both), both)
    keys = keys if keys.ndim == 1 else keys.unique(dim=0, return_inverse=True)[1]
    sampled, order = keys[: len(both) - len(items)].sort(stable=True)
    passed = sizes.repeat_interleave(samples.shape[1])[order].cumsum(0)
    shares = passed[-1] * torch.arange(1, group.size, device=items.device) // group.size
    return torch.searchsorted(sampled[torch.searchsorted(passed, shares)], keys[len(sampled) :])


Found = tuple[Tensor, Tensor, Tensor, Tensor]  # this rank's values, inverse and counts, and how many values each has


@mechanism("routing")
def _sorted(group: Group, items: Tensor, total: int, wants_inverse: bool, wants_counts: bool) -> Found:
    values, inverse, counts = _distinct(torch.unique, items)
    route, integer = Route(group, _owners(group, values)), integer_holding(total)
    arrived, *tallies = route.send(values, *[counts.to(integer)] * wants_counts)
    values, places, counts = _distinct(torch.unique, arrived)
    if wants_counts:
        counts = torch.zeros_like(counts).index_add_(0, places, tallies[0].long())
    sizes = group.gather(counts.new_tensor(len(values)))
    if wants_inverse:
        inverse = route.reply((places + sizes[: group.rank].sum()).to(integer)).long()[inverse]
    return values, inverse, counts, sizes


@mechanism("carry")
def _consecutive(group: Group, items: Tensor, total: int, wants_inverse: bool, wants_counts: bool) -> Found:
    """A run that crosses ranks belongs to the first of them."""
    values, inverse, counts = _distinct(torch.unique_consecutive, items)
    ends, first_counts, sizes = group.gather_all(_spread(values, 2), counts[:1].sum(), counts.new_tensor(len(values)))
    holders, continues = sizes.nonzero().flatten(), torch.zeros_like(sizes)
    equal = ends[holders[1:], 0] == ends[holders[:-1], 1]
    continues[holders[1:]] = (equal.flatten(1).all(1) if equal.ndim > 1 else equal).long()
    sizes, dropped = sizes - continues, int(continues[group.rank])
    starts = sizes.cumsum(0) - sizes
    is_own_last = starts == starts[group.rank] + sizes[group.rank]
    counts = counts[dropped:]
    counts[-1:] += (first_counts * continues * is_own_last).sum()
    return values[dropped:], inverse + starts[group.rank] - dropped, counts, sizes


def _unique(
    merge: Callable[[Group, Tensor, int, bool, bool], Found],
    native: Callable[[Tensor], Sequence[Tensor]],
    x: Tensor,
    dim: int | None,
) -> tuple[Tensor, ...]:
    """`native` is the call on a plain tensor. Its results are values, inverse and perhaps counts."""
    outside_graph("unique")
    mesh, shape = cast(DTensor, x).device_mesh, x.shape
    comm, source = communicator(mesh), layout_of(x)

    def wrapped(local: Tensor, layout: Layout, shape: Sequence[int]) -> Tensor:
        layout = replace(layout, shape=tuple(shape), dtype=local.dtype)
        return Exit(mesh, layout, layout).wrap(local)

    def local_part(layout: Layout) -> Tensor:
        return move(dtensor.local_of(cast(DTensor, x)).detach(), source, layout, comm)

    if not source.sharding_mesh_dims or 0 in shape:
        whole = source.replicated()
        return tuple(wrapped(each, whole, each.shape) for each in native(local_part(whole)))

    tried = native(torch.zeros([1] * len(shape), dtype=x.dtype, device=x.device))  # what is not asked for is empty
    wants_inverse, wants_counts = (len(tried) > n and tried[n].numel() > 0 for n in (1, 2))
    if flattens := dim is None and merge is _consecutive and len(shape) > 1:
        with torch.no_grad():
            source = layout_of(x := x.reshape(-1))
    with hook.unhooked():
        group = Group(comm, tuple(sorted(source.sharding_mesh_dims)))

        def listed(along: int) -> Layout:
            return source.placed([Shard(along) if m in group.mesh_dims else Replicate() for m in range(mesh.ndim)])

        along = (dim or 0) % len(shape)
        if dim is None and merge is _sorted:
            local = local_part(layout := source.settled())
            items, inverse_shapes = local.flatten(), (local.shape, source.shape)
        else:
            items, layout = local_part(listed(along)).movedim(along, 0), listed(0)
            inverse_shapes = items.shape[:1], source.shape[along : along + 1]
        values, inverse, counts, sizes = merge(group, items, shape.numel(), wants_inverse, wants_counts)
        length = int(sizes.sum())
        tallies = [counts.to(integer_holding(shape.numel()))] * wants_counts
        values, *tallies = Compaction(Stretches.in_rank_order(group, sizes), length).deal(values, *tallies)
        values_shape = [length] if dim is None else source.resized(along, length).shape
        results = [wrapped(values.movedim(0, along), listed(along), values_shape)]
        results += [wrapped(each, source.replicated(), each.shape) for each in tried[1:]]
        if wants_inverse:
            results[1] = wrapped(inverse.view(inverse_shapes[0]), layout, inverse_shapes[1])
        if wants_counts:
            results[2] = wrapped(tallies[0].long(), listed(0), [length])
    if flattens and wants_inverse:
        results[1] = results[1].reshape(shape).clone()
    return tuple(results)


def _overload(name: str, *args: Any) -> Callable[[Tensor], Sequence[Tensor]]:
    return lambda x: getattr(torch.ops.aten, name)(x, *args)


@op("_unique")
@Recipe
def _without_counts(input: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    return _unique(_sorted, _overload("_unique", sorted, return_inverse), input, None)


@op("_unique2")
@Recipe
def _flat(input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _unique(_sorted, _overload("_unique2", sorted, return_inverse, return_counts), input, None)


@op("unique_dim")
@Recipe
def _along(
    input: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    return _unique(_sorted, _overload("unique_dim", dim, sorted, return_inverse, return_counts), input, dim)


@op("unique_consecutive")
@Recipe
def _runs(input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
    return _unique(_consecutive, _overload("unique_consecutive", return_inverse, return_counts, dim), input, dim)


@op("unique_dim_consecutive")
@Recipe
def _runs_along(input: Tensor, dim: int, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _runs.steps(input, return_inverse, return_counts, dim)


op(
    "unique",
    sends="each distinct value of a shard, to the rank whose range it is in. The result is sharded",
    sample="torch.OP(ties.detach(), return_inverse=True, return_counts=True)",
)(Recipe(torch.unique))

"""unique and unique_consecutive. Each rank first drops its own repeats, so few distinct values send little."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, hook
from meshfold.dtensor import boundary, calls
from meshfold.engine.op import Op, Operand, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import integer_holding
from meshfold.local.sort import as_bits, keys_of
from meshfold.mesh.algorithms.compaction import Compaction, Stretches
from meshfold.mesh.algorithms.route import Route
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, term

_NAME = "unique with chosen results"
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


def _on_one_rank(x: Tensor, dim: int | None, is_consecutive: bool, wanted: Sequence[bool]) -> Tensors:
    function = torch.unique_consecutive if is_consecutive else torch.unique
    found = function(x, return_inverse=wanted[0], return_counts=wanted[1], dim=dim)
    return cast(Tensors, found if any(wanted) else (found,))


@op(_NAME)
class Unique(Op):
    """It gives the values, and then the inverse and the counts if they are `wanted`."""

    traceable = False

    def __init__(self, input: Operand, dim: int | None, is_consecutive: bool, wanted: Sequence[bool]) -> None:
        self.operands, self.input, self.wanted = (input,), input, wanted
        self.merge = _consecutive if is_consecutive else _sorted
        self.dim = 0 if is_consecutive and input.ndim == 1 else None if dim is None else input.dim(dim)

    def rule(self, dtype: torch.dtype) -> Rule:
        names, lists = term(self.input.ndim), frozenset({"distinct"})
        if self.dim is None:
            outputs = [["distinct"], *compress([names, ["distinct"]], self.wanted)]
            return Rule([names], outputs, listed=frozenset(names), lists=lists)
        along = names[self.dim]
        outputs = [term(len(names), {self.dim: "distinct"}), *compress([[along], ["distinct"]], self.wanted)]
        becomes = {name: along for name in names if name != along}  # A rank must have whole rows to compare them.
        return Rule([names], outputs, ordered=frozenset(names), becomes=becomes, listed=frozenset({along}), lists=lists)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x,), group, total = inputs, context.group_listing(), math.prod(self.input.shape)
        items = x.flatten() if self.dim is None else x.movedim(self.dim, 0)
        values, inverse, counts, sizes = self.merge(group, items, total, *self.wanted)
        context.found_length = length = int(sizes.sum())
        tallies = [counts.to(integer_holding(total))] if self.wanted[1] else []
        values, *tallies = Compaction(Stretches.in_rank_order(group, sizes), length).deal(values, *tallies)
        return [values.movedim(0, self.dim or 0), *([inverse] if self.wanted[0] else []), *tallies]


def _unique(
    is_consecutive: bool, native: Callable[[Tensor], Sequence[Tensor]], x: Tensor, dim: int | None
) -> tuple[Tensor, ...]:
    """`native` is the call on a plain tensor. Its results are values, inverse and perhaps counts."""
    if compiling.is_active():
        compiling.admit("unique", eager=True)
    mesh, shape = cast(DTensor, x).device_mesh, x.shape
    with hook.unhooked():
        # Which results PyTorch leaves empty depends on the device. So do their shapes, for an empty input.
        tried = native(
            torch.zeros([min(size, 1) if x.numel() else size for size in shape], dtype=x.dtype, device=x.device)
        )
        results: list[Tensor] = [boundary.replicated(each, mesh) for each in tried]
    if 0 in shape:
        return tuple(results)
    wanted = [len(tried) > n and tried[n].numel() > 0 for n in (1, 2)]
    flattens = is_consecutive and dim is None and len(shape) > 1
    with torch.no_grad():
        found = calls.by_name(_NAME, _on_one_rank, x.reshape(-1) if flattens else x, dim, is_consecutive, wanted)
    for place, result in zip([0, *compress([1, 2], wanted)], found, strict=True):
        results[place] = result.reshape(shape).clone() if flattens and place == 1 else result
    return tuple(results)


def _overload(name: str, *args: Any) -> Callable[[Tensor], Sequence[Tensor]]:
    return lambda x: getattr(torch.ops.aten, name)(x, *args)


@op("_unique")
@Recipe
def _without_counts(input: Tensor, sorted: bool = True, return_inverse: bool = False) -> Any:
    return _unique(False, _overload("_unique", sorted, return_inverse), input, None)


@op("_unique2")
@Recipe
def _flat(input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _unique(False, _overload("_unique2", sorted, return_inverse, return_counts), input, None)


@op("unique_dim")
@Recipe
def _along(
    input: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    return _unique(False, _overload("unique_dim", dim, sorted, return_inverse, return_counts), input, dim)


@op("unique_consecutive")
@Recipe
def _runs(input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None) -> Any:
    return _unique(True, _overload("unique_consecutive", return_inverse, return_counts, dim), input, dim)


@op("unique_dim_consecutive")
@Recipe
def _runs_along(input: Tensor, dim: int, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _runs.steps(input, return_inverse, return_counts, dim)


op(
    "unique",
    sends="each distinct value of a shard, to the rank whose range it is in. The result is sharded",
    sample="torch.OP(ties.detach(), return_inverse=True, return_counts=True)",
)(Recipe(torch.unique))

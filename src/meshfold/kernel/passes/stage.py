"""Pass 3: put a segment's axes in memory order, join those that can be, and set its sizes aside.

What remains, a `Stage`, holds no size, stride or number, so it is compiled once for all of them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from meshfold.folds import Dims
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Address, Node, in_rounds, node, rewrite, walk
from meshfold.kernel.ir.strides import dense_strides
from meshfold.kernel.passes.segment import Buffer, Domain, Result

_THROUGH_ACCESS: dict[Kind | Primitive, Kind] = {Kind.LOAD_AT: Kind.LOAD, Kind.POSITION_AT: Kind.POSITION}


class Access(NamedTuple):
    """One way of stepping through memory. A stride is 0, 1, or None for "passed at run time"."""

    dtype: torch.dtype | None  # None for a position, which has no memory
    strides: tuple[int | None, ...]


@dataclass(frozen=True)
class Stage:
    reduced: tuple[bool, ...]  # one for each axis, outermost in memory first
    accesses: tuple[Access, ...]
    scalars: tuple[torch.dtype, ...]
    writes: tuple[tuple[int, Node], ...]  # an access, and what is stored through it

    def fold_rounds(self) -> list[list[Node]]:
        return in_rounds((value for _, value in self.writes), lambda each: each.op is Kind.DOMAIN_FOLD)

    def names(self) -> dict[Node, str]:
        """What listings and schedules call each value."""
        computed = itertools.count()
        values = walk(value for _, value in self.writes)
        return {each: f"in{each.index}" if each.op is Kind.LOAD else f"t{next(computed)}" for each in values}


@dataclass(frozen=True)
class Binding:
    """The run-time arguments of a stage, apart from where its buffers lie."""

    extents: tuple[int, ...]
    addresses: tuple[Address, ...]
    scalars: tuple[float, ...]
    places: tuple[int, ...]  # of the scalars, among the numbers of the graph


def _memory_order(domain: Domain, loads: Sequence[Address]) -> Dims:
    dims = [dim for dim, size in enumerate(domain.shape) if size != 1]
    full = [load for load in loads if all(load.strides[dim] for dim in dims)]
    return tuple(sorted(dims, key=lambda dim: -full[0].strides[dim]) if full else dims)


def _write_address(result: Result, buffer: Buffer, domain: Domain, order: Dims) -> Address:
    if buffer.strides is None:
        dims = tuple(range(len(result.axes)))
        spread = [dim for dim in dims if result.axes[dim] is not None]
        if len(spread) == len(order):  # as large as the domain, so worth laying out like the input
            by_memory = iter(sorted(spread, key=lambda dim: order.index(result.axes[dim])))
            dims = tuple(next(by_memory) if dim in spread else dim for dim in dims)
        buffer.strides = dense_strides(buffer.shape, dims)
    along = dict(zip(result.axes, buffer.strides if result.strides is None else result.strides, strict=True))
    return Address(result.buffer, tuple(along.get(dim, 0) for dim in range(len(domain.shape))), result.offset)


def _coalesce(domain: Domain, order: Dims, addresses: Sequence[Address]) -> list[tuple[int, int]]:
    """The extent of each joined axis, and the dim whose strides step through it."""
    axes: list[tuple[int, int]] = []
    for dim in order:
        extent = domain.shape[dim]
        if axes:
            outer_extent, outer = axes[-1]
            alike = (outer in domain.reduced) == (dim in domain.reduced)
            if alike and all(each.strides[outer] == each.strides[dim] * extent for each in addresses):
                axes[-1] = (outer_extent * extent, dim)
                continue
        axes.append((extent, dim))
    return axes


def make_stage(
    domain: Domain,
    results: Sequence[Result],
    buffers: dict[int, Buffer],
    input_dtypes: Sequence[torch.dtype],
    numbers: Sequence[float],
) -> tuple[Stage, Binding]:
    """Also settles the strides of the buffers that this stage writes."""
    leaves = [each for each in walk(result.value for result in results) if not each.args]
    reads = [leaf for leaf in leaves if leaf.op in _THROUGH_ACCESS]
    scalars = [leaf for leaf in leaves if leaf.op is Kind.SCALAR]
    order = _memory_order(domain, [leaf.address for leaf in reads if leaf.op is Kind.LOAD_AT])
    addresses = [leaf.address for leaf in reads]
    addresses += [_write_address(result, buffers[result.buffer], domain, order) for result in results]

    axes = _coalesce(domain, order, addresses)
    addresses = [each._replace(strides=tuple(each.strides[dim] for _, dim in axes) or (1,)) for each in addresses]

    def access(address: Address) -> Access:
        strides = tuple(stride if stride in (0, 1) else None for stride in address.strides)
        if address.buffer is None:
            return Access(None, strides)
        return Access(
            buffers[address.buffer].dtype if address.buffer in buffers else input_dtypes[address.buffer], strides
        )

    renumbered = {leaf: node(_THROUGH_ACCESS[leaf.op], leaf.dtype, attr=n) for n, leaf in enumerate(reads)}
    renumbered |= {leaf: node(Kind.SCALAR, leaf.dtype, attr=n) for n, leaf in enumerate(scalars)}
    stage = Stage(
        reduced=tuple(dim in domain.reduced for _, dim in axes) or (False,),
        accesses=tuple(map(access, addresses)),
        scalars=tuple(leaf.dtype for leaf in scalars),
        writes=tuple(enumerate(rewrite((result.value for result in results), renumbered.get), start=len(reads))),
    )
    extents = tuple(extent for extent, _ in axes) or (1,)
    places = tuple(leaf.index for leaf in scalars)
    return stage, Binding(extents, tuple(addresses), tuple(numbers[n] for n in places), places)

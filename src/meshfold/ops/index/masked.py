"""Read and write by a mask: masked_select, masked_scatter, nonzero, and masks among indices.

Lengths that depend on values cannot be planned, so these are recipes on local tensors. Nothing is cached by length.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from meshfold._cache import BoundedCache
from meshfold._torch import compiling, dtensor, hook
from meshfold.dtensor import keys, partials
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, leave
from meshfold.engine.registry import Recipe, op
from meshfold.folds import integer_holding
from meshfold.mesh.algorithms.compaction import Compaction, Stretches, picked_by
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.errors import fail_together
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.planner import Pending, Plan, Role, Split
from meshfold.mesh.plan.rule import Rule, dim_name, term
from meshfold.ops.index import masks

Indices = Sequence[Tensor | None]  # as ATen takes them: a mask stands for all of its dims

_PICKED = "picked"


def outside_graph(name: str) -> None:
    """Call in an op whose shapes depend on values."""
    if compiling.is_active():
        compiling.admit(name, eager=True)


def _mesh_of(name: str, tensors: Sequence[Tensor]) -> DeviceMesh:
    mesh, *others = (x.device_mesh for x in tensors if isinstance(x, DTensor))
    if other := next((each for each in others if each != mesh), None):
        raise ValueError(f"{name} needs all tensors on one mesh, got {mesh} and {other}")
    return mesh


def _entered(name: str, mesh: DeviceMesh, plan: Plan, operand: int, x: Tensor) -> Tensor:
    layout = plan.inputs[operand]
    if layout.placements != plan.sources[operand].placements:
        reports.report_move(name, plan.sources[operand], layout, communicator(mesh))
    gradient = plan.gradient(operand) if x.requires_grad else (layout, layout)
    return enter(x, Entry(layout, Exit(mesh, *gradient)))


def _aligned(sources: Sequence[Layout], ndim: int, masked: range, keeps_first: bool, linear: bool) -> Plan:
    """Each mesh dim splits what it splits of the largest operand. The mask is the last."""
    names = term(ndim)
    terms = [names[ndim - len(source.shape) :] for source in sources[:-1]]
    rule = Rule([*terms, names[masked.stop - len(sources[-1].shape) : masked.stop]], [names])
    bound = rule.bind([source.shape for source in sources])
    leading = [0] if keeps_first else sorted(range(len(sources)), key=lambda n: -math.prod(sources[n].shape))

    def role(mesh_dim: int) -> Role:
        for n in leading:
            sharding = dtensor.sharding(sources[n].placements[mesh_dim])
            if sharding and (label := bound.inputs[n][sharding[0]]):
                return Split(label, sharding[1])
        is_exact = linear and sources[0].dtype in (torch.float32, torch.float64)
        return Pending((0,)) if is_exact and sources[0].placements[mesh_dim] == Partial() else None

    return Plan(bound, tuple(sources), tuple(map(role, range(len(sources[0].mesh_shape)))))


_plans: BoundedCache[tuple[Plan, Layout]] = keys.plan_cache(256)


class _Picking:
    """A tensor and a mask on this rank, and the list of what the mask picks.

    The mask lies over the dims `masked`, or else the two broadcast. Lists of indices go with it over the dims `listed`.
    """

    def __init__(
        self,
        name: str,
        operands: Sequence[Tensor],
        masked: range | None = None,
        listed: Collection[int] = (),
        keeps_first: bool = False,
        linear: bool = False,
    ) -> None:
        outside_graph(name)
        self.name, self.mesh, self._given_mask = name, _mesh_of(name, operands), operands[-1]
        ndim = max(x.ndim for x in operands)
        self.masked = masked = masked or range(ndim)
        key, _ = keys.described((masked, keeps_first, linear), tuple(operands), {})
        if not (found := _plans.get(key)):
            plan = _aligned([layout_of(x, self.mesh) for x in operands], ndim, masked, keeps_first, linear)
            found = _plans.store(key, (plan, plan.output(0, operands[0].dtype)))
        self.plan, self.layout = found
        self.comm = communicator(self.mesh)
        self._stretches: Stretches | None = None
        self.group = Group(self.comm, tuple(sorted(cut.mesh_dim for dim in masked for cut in self.layout.cuts[dim])))

        local = [_entered(name, self.mesh, self.plan, n, x) for n, x in enumerate(operands)]
        shape = self.layout.local_shape(self.comm.coordinate)
        self.x, self.mask = local[0].expand(shape), local[-1].expand(shape[masked.start : masked.stop])
        indexed = sorted([*masked, *listed])
        self.at = indexed[0] if indexed and indexed[-1] - indexed[0] < len(indexed) else 0  # the list's dim
        self.dims: list[int | None] = [dim for dim in range(ndim) if dim not in indexed]
        self.dims.insert(self.at, None)

    @cached_property
    def positions(self) -> Sequence[Tensor]:
        return cast(Sequence[Tensor], self.mask.nonzero(as_tuple=True))

    @property
    def stretches(self) -> Stretches:
        # Up to Python 3.11 a cached_property holds one lock for all instances, so threaded ranks would never meet.
        self._stretches = self._stretches or self._counted()
        return self._stretches

    def _counted(self) -> Stretches:
        shape, source = self.layout.shape[self.masked.start : self.masked.stop], self.plan.sources[-1]
        placements = self._placements({dim: n for n, dim in enumerate(self.masked)}, Replicate())
        layout, mask = self.layout.beside(placements, shape, torch.bool), self.mask
        if is_whole := not (source.sharding_mesh_dims or source.is_pending):
            given = self._given_mask
            mask = (dtensor.local_of(given) if isinstance(given, DTensor) else given).expand(shape)
        return picked_by(self.group, layout, mask, is_whole)

    @property
    def count(self) -> int:
        return int(self.stretches.counts.sum()) if self.group.mesh_dims else len(self.positions[0])

    def _placements(self, new_dims: dict[int, int], otherwise: Placement) -> tuple[Placement, ...]:
        """Those of the tensor, with its dims renumbered."""

        def renumbered(placement: Placement) -> Placement:
            if not (sharding := dtensor.sharding(placement)):
                return placement
            return dtensor.make_shard(new_dims[sharding[0]], sharding[1]) if sharding[0] in new_dims else otherwise

        return tuple(map(renumbered, self.layout.placements))

    def shape(self, count: int) -> tuple[int, ...]:
        return tuple(count if dim is None else self.layout.shape[dim] for dim in self.dims)

    def dealt(self, picked: Tensor) -> Tensor:
        """This rank's shard of the list, given what it has picked."""
        if not self.group.mesh_dims:
            return picked
        return Compaction(self.stretches, self.count).deal(picked.movedim(self.at, 0))[0].movedim(0, self.at)

    def as_list(self, shard: Tensor, trailing: Sequence[int] = ()) -> DTensor:
        placements = self._placements({dim: n for n, dim in enumerate(self.dims) if dim is not None}, Shard(self.at))
        shape = (*self.shape(self.count), *trailing)
        layout = replace(self.layout, placements=placements, shape=shape, dtype=shard.dtype)
        passed = frozenset(mesh_dim for mesh_dim, each in enumerate(placements) if each.is_partial())
        return leave([shard], [Exit(self.mesh, layout, layout, passed_through=passed)])[0]

    def as_tensor(self, local: Tensor) -> DTensor:
        return leave([local], [Exit(self.mesh, self.layout, self.layout)])[0]

    def own_part(self, values: Tensor, dims: Sequence[int | None], broadcasts: bool = True) -> Tensor:
        """Of values for the list, those for what this rank picks. `dims` ends like `self.dims`, or is `[None]`."""
        source, names = layout_of(values, self.mesh), [_PICKED if d is None else dim_name(d) for d in dims]
        own = [*["1"] * values.ndim, *names][len(names) :]
        along = own.index(_PICKED) if _PICKED in own else None
        if along is not None and broadcasts and values.shape[along] == 1:
            own[along], along = "1", None
        travels = along is not None and bool(source.cuts[along])
        sizes = {dim_name(dim): size for dim, size in enumerate(self.layout.shape)}
        roles = list(self.plan.roles)
        for mesh_dim, role in enumerate(roles):
            if isinstance(role, Pending):
                roles[mesh_dim] = None
            elif travels and mesh_dim in self.group.mesh_dims:
                roles[mesh_dim] = Split(_PICKED, 1)
        plan = Plan(Rule([own], [], sizes=sizes).bind([source.shape]), (source,), tuple(roles))
        local = _entered(self.name, self.mesh, plan, 0, values)
        if along is None:
            return local
        if not self.group.mesh_dims:
            return local.narrow(along, 0, self.count)
        if not travels:
            return local.index_select(along, self.stretches.own_places())
        return Compaction(self.stretches, values.shape[along]).collect(local.movedim(along, 0)).movedim(0, along)


class _Subscript:
    """One mask, and perhaps lists of indices into dims that are not sharded."""

    def __init__(self, picking: _Picking, lists: dict[int, Tensor]) -> None:
        self.picking, self._checks = picking, picking.plan.splits if lists else ()
        own = {dim: picking.own_part(each, [None]) for dim, each in lists.items()}
        own.update(zip(picking.masked, picking.positions, strict=True))
        self._indices = [*map(own.get, range(max(own) + 1))]

    @staticmethod
    def of(name: str, x: Tensor, indices: Indices, writes: bool) -> "_Subscript | None":
        """None for any other kind of indices."""
        spans, dim = list[tuple[range, Tensor]](), 0
        for index in indices:
            if index is None:
                dim += 1
                continue
            is_mask = index.dtype in masks.DTYPES
            span = range(dim, dim := dim + (index.ndim if is_mask else 1))
            if is_mask:
                masks.check_fit(index, x, span.start)
            if not span or dim > x.ndim or not (is_mask or (index.ndim < 2 and not index.is_floating_point())):
                return None
            spans.append((span, index))
        _mesh_of(name, [x, *(index for _, index in spans)])
        cuts = layout_of(x).cuts
        spans.sort(key=lambda each: (not any(cuts[dim] for dim in each[0]), each[1].dtype not in masks.DTYPES))
        (masked, mask), *others = spans
        listed = [dim for span, _ in others for dim in span]
        if mask.dtype not in masks.DTYPES or any(cuts[dim] for dim in listed):
            return None
        picking = _Picking(name, [x, mask], masked, listed, keeps_first=writes, linear=not writes)
        lists: dict[int, Tensor] = {}
        for span, index in others:
            lists.update(zip(span, _positions(index) if index.dtype in masks.DTYPES else [index], strict=True))
        fits = all(each.numel() in (1, picking.count) for each in lists.values())
        return _Subscript(picking, lists) if fits else None

    def apply(self, function: Any, *args: Any) -> Tensor:
        work = partial(function, self.picking.x, self._indices, *args)
        return cast(Tensor, fail_together(work, self.picking.comm, self._checks) if self._checks else work())


def read(x: Tensor, indices: Indices) -> Tensor:
    """`aten.index`, with a mask among the indices."""
    with hook.unhooked():
        if found := _Subscript.of("x[mask]", x, indices, writes=False):
            return found.picking.as_list(found.picking.dealt(found.apply(torch.ops.aten.index)))
    return cast(Tensor, torch.ops.aten.index(x, masks.as_positions(x, indices)))


def written(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """`aten.index_put`, with a mask among the indices."""
    with hook.unhooked():
        if found := _Subscript.of("x[mask] = values", x, indices, writes=True):
            picking = found.picking
            shape = picking.shape(picking.count)
            matched = [*[1] * values.ndim, *shape][len(shape) :]
            if any(size not in (1, length) for size, length in zip(values.shape, matched, strict=True)):
                raise RuntimeError(f"a value of shape {list(values.shape)} does not fit {list(shape)}")
            own = picking.own_part(values, picking.dims)
            own = own.reshape(own.shape[max(own.ndim - len(shape), 0) :])
            return picking.as_tensor(found.apply(torch.ops.aten.index_put, own, accumulate))
    return cast(Tensor, torch.ops.aten.index_put(x, masks.as_positions(x, indices), values, accumulate))


def _check(function: Any, input: Tensor, mask: Tensor, *others: Tensor) -> None:
    """Raise PyTorch's errors of dtype and shape on all ranks."""
    outside_graph(function.__name__)
    function(*(torch.zeros(1, dtype=x.dtype) for x in (input, mask, *others)))
    if input.shape != mask.shape:
        torch.broadcast_shapes(input.shape, mask.shape)


_ALONG = "a count for each stretch of a sharded mask, and the elements that change hands. The list is sharded"


@op("masked_select", sends=_ALONG, sample="torch.OP(x, x > 0)")
@Recipe
def _masked_select(input: Tensor, mask: Tensor) -> Tensor:
    with hook.unhooked():
        _check(torch.masked_select, input, mask)
        picking = _Picking("masked_select", [input, mask], linear=True)
        return picking.as_list(picking.dealt(torch.atleast_1d(picking.x)[picking.positions]))


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor, in_place: bool = False) -> Tensor:
    flat = source if source.ndim == 1 else source.reshape(-1)
    with hook.unhooked():
        _check(torch.masked_scatter, input, mask, source)
        if in_place and torch.broadcast_shapes(input.shape, mask.shape) != input.shape:
            raise RuntimeError(f"a mask of shape {list(mask.shape)} does not fit {list(input.shape)}")
        _mesh_of("masked_scatter", [input, mask, source])
        if not isinstance(input, DTensor) and not isinstance(mask, DTensor):
            mask = DTensor.from_local(mask, cast(DTensor, source).device_mesh)
        picking = _Picking("masked_scatter", [input, mask], keeps_first=in_place)
        if picking.count > len(flat):
            raise RuntimeError(f"masked_scatter needs {picking.count} elements, but the source has {len(flat)}")
        own = picking.own_part(flat, [None], broadcasts=False)
        return picking.as_tensor(torch.atleast_1d(picking.x).index_put(picking.positions, own).view(picking.x.shape))


op("masked_scatter", sends="as masked_select, from a sharded source", sample="torch.OP(x, x > 0, image)")(
    Recipe(lambda input, mask, source: _masked_scatter(input, mask, source))
)


@op("masked_scatter_")
@Recipe
def _masked_scatter_in_place(input: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not isinstance(input, DTensor):
        return NotImplemented
    partials.assign("masked_scatter_", input, _masked_scatter(input, mask, source, in_place=True))
    return input


def _coordinates(x: Tensor) -> tuple[_Picking, Sequence[Tensor]]:
    """This rank's shard of the positions along each dim. They travel as one narrow number."""
    with torch.no_grad():
        picking = _Picking("nonzero", [x])
    if not picking.group.mesh_dims:
        return picking, picking.positions
    flat, *rest = (
        picking.layout.held(dim, picking.comm.coordinate).to_global(own) for dim, own in enumerate(picking.positions)
    )
    for size, index in zip(x.shape[1:], rest, strict=True):
        flat = flat * size + index
    flat, found = picking.dealt(flat.to(integer_holding(x.numel()))).long(), list[Tensor]()
    for size in reversed(x.shape[1:]):
        flat, found = flat // max(size, 1), [flat % max(size, 1), *found]
    return picking, [flat, *found]


@op("nonzero_numpy")
@Recipe
def _nonzero_numpy(input: Tensor) -> Sequence[Tensor]:
    return list(_positions(input))


def _positions(x: Tensor) -> tuple[Tensor, ...]:
    with hook.unhooked():
        if not isinstance(x, DTensor):
            return tuple(x.nonzero(as_tuple=True))
        picking, found = _coordinates(x)
        return tuple(map(picking.as_list, found))


@op("nonzero", "argwhere", sends="as masked_select, with one number for each position", sample="torch.OP(x > 0)")
@Recipe
def _nonzero(input: Tensor, as_tuple: bool = False) -> Any:
    if as_tuple:
        return _positions(input)
    with hook.unhooked():
        picking, found = _coordinates(input)
        return picking.as_list(torch.stack(list(found), 1)[:, : input.ndim], [input.ndim])


@op("where", when=lambda *args, **kwargs: len(args) + len(kwargs) == 1)
@Recipe
def _where(condition: Tensor) -> Sequence[Tensor]:
    return _positions(condition)

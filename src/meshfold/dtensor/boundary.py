"""The crossings between DTensors and local tensors. Each is the other's gradient, to any order."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from meshfold._cache import BoundedCache, cached_property
from meshfold._torch import compiling, dispatch, dtensor, hook
from meshfold._torch.graphs import symbols
from meshfold.dtensor.group_mesh import lengths_of
from meshfold.dtensor.keys import plan_cache
from meshfold.folds import Dims
from meshfold.kernel.ir.strides import dense_strides
from meshfold.kernel.targets import memory
from meshfold.mesh.comm import in_graph
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.comm.prices import ACCELERATORS_ON_A_HOST
from meshfold.mesh.comm.reshard import mover, resized
from meshfold.mesh.layout import Layout

_SUM = Partial()


@dataclass(frozen=True, eq=False, kw_only=True)
class _OnMesh(Communicator):
    mesh: DeviceMesh

    def world(self) -> list[Coordinate] | None:
        return dtensor.coordinates_if_world(self.mesh)

    def _all_reduce(self, placement: Partial, local: Tensor, mesh_dim: int) -> Tensor:
        return dtensor.reduce_partial(placement, local, self.mesh, mesh_dim)  # DTensor has kinds of its own


_communicators: BoundedCache[Communicator] = plan_cache(256)


def communicator(mesh: DeviceMesh) -> Communicator:
    """For a rank that is in the mesh."""
    if found := _communicators.get(id(mesh)):
        return found
    groups, coordinate = (
        tuple(mesh.get_group(m).group_name for m in range(mesh.ndim)),
        tuple(mesh.get_coordinate() or ()),
    )
    with dispatch.without_dispatch_modes():
        spans_hosts = len({rank // ACCELERATORS_ON_A_HOST for rank in mesh.mesh.flatten().tolist()}) > 1
    shape, names = tuple(mesh.shape), mesh.mesh_dim_names
    made = _OnMesh(shape, coordinate, groups, mesh.device_type, names, spans_hosts, lengths_of(mesh), mesh=mesh)
    return _communicators.store(id(mesh), made)


def is_here(x: object) -> bool:
    """Whether `x` is a DTensor that meshfold can work on."""
    return isinstance(x, DTensor) and dtensor.is_ordinary(x)


def layout_on(
    mesh: DeviceMesh, shape: Sequence[int], dtype: torch.dtype, placements: Sequence[Placement] | None = None
) -> Layout:
    """Replicated by default."""
    placements = (Replicate(),) * mesh.ndim if placements is None else tuple(placements)
    return Layout(tuple(mesh.shape), placements, tuple(shape), dtype, lengths=lengths_of(mesh))


def layout_of(x: Tensor, mesh: DeviceMesh | None = None) -> Layout:
    """A plain tensor counts as replicated on `mesh`."""
    if not isinstance(x, DTensor):
        return Layout.alone(x.shape, x.dtype) if mesh is None else layout_on(mesh, x.shape, x.dtype)
    mesh, order = x.device_mesh, dtensor.strided_means_order(x)
    return Layout(tuple(mesh.shape), tuple(x.placements), tuple(x.shape), x.dtype, order, lengths_of(mesh))


def layout_in(spec: dtensor.Spec, shape: Sequence[int], dtype: torch.dtype) -> Layout:
    return layout_on(spec.mesh, tuple(map(int, shape)), dtype, spec.placements)


def memory_order(x: Tensor) -> Dims | None:
    """The dims of `x` from outermost to innermost; None for row-major."""
    return None if x.is_contiguous() or 0 in x.stride() else tuple(sorted(range(x.ndim), key=lambda d: -x.stride()[d]))


def in_order(local: Tensor, order: Dims | None) -> Tensor:
    """DTensor decides whether a view is possible from the global strides, so the local ones must agree."""
    if not order:
        return memory.contiguous(local)
    if (permuted := local.permute(order)).is_contiguous():
        return local
    return permuted.contiguous().permute(sorted(range(local.ndim), key=order.__getitem__))


def _in_graph(local: Tensor, source: Layout, target: Layout, mesh: DeviceMesh) -> Tensor | None:
    """A move under torch.compile. None for a mere cut of known sizes, which the compiler can trace and fuse."""
    is_cut = all(
        old == new or old.is_replicate() for old, new in zip(source.placements, target.placements, strict=True)
    )
    if (is_cut and not any(map(symbols.is_open, source.shape))) or not dispatch.is_recording():
        return None
    return in_graph.moved(local, source, target, communicator(mesh))


@dataclass(frozen=True)
class Exit:
    """How a local tensor becomes a DTensor."""

    mesh: DeviceMesh
    computed: Layout
    returned: Layout
    order: Dims | None = None  # of the dims in memory; row-major by default
    passed_through: frozenset[int] = frozenset()  # mesh dims on which an operand came in as `Partial`
    copies: bool = False  # autograd cannot see that two DTensors share a local tensor, and would add to both
    repeated: Dims = ()  # along which it is constant, and has a stride of 0, as after `expand`

    @cached_property
    def spec(self) -> dtensor.Spec:
        layout = self.returned
        stored = tuple(1 if dim in self.repeated else size for dim, size in enumerate(layout.shape))
        strides = dense_strides(stored, self.order or tuple(range(len(layout.shape))))
        strides = tuple(
            stride if size == own else 0 for stride, size, own in zip(strides, layout.shape, stored, strict=True)
        )
        return dtensor.make_spec(
            self.mesh, layout.placements, layout.shape, strides, layout.dtype, layout.strided_means_order
        )

    def wrap(self, local: Tensor) -> DTensor:
        local = local.clone() if self.copies else local
        if self.computed is not self.returned:
            traced = _in_graph(local, self.computed, self.returned, self.mesh) if compiling.is_active() else None
            local = self._move(local) if traced is None else traced
        if self.repeated:
            stored = local[tuple(slice(1 if dim in self.repeated else None) for dim in range(local.ndim))]
            return dtensor.wrap(stored.contiguous().expand(local.shape), self.spec)
        return dtensor.wrap(in_order(local, self.order), self.spec)

    @cached_property
    def _move(self) -> Callable[[Tensor], Tensor]:
        return mover(self.computed, self.returned, communicator(self.mesh), any_strides=True)

    @cached_property
    def sharers(self) -> int | None:
        """Among how many ranks what is computed is a sum. None unless each has a term of the whole tensor's shape."""
        pairs = [*zip(self.mesh.shape, self.computed.placements, strict=True)]
        is_sum = all(each == Partial() or each.is_replicate() for _, each in pairs)
        return math.prod(n for n, each in pairs if each.is_partial()) if is_sum and not self.copies else None

    @cached_property
    def unfinished(self) -> "Exit":
        """The same, without a move to another layout."""
        return replace(self, returned=self.computed)

    @cached_property
    def reverse(self) -> "Entry":
        """How this tensor's gradient comes in."""
        placements = [Replicate() if m in self.passed_through else p for m, p in enumerate(self.computed.placements)]
        layout = self.computed.placed(placements)
        return Entry(self.computed.settled(), Exit(self.mesh, layout, layout), any_strides=True)


@dataclass(frozen=True)
class Entry:
    """How a DTensor becomes a local tensor, and how its gradient goes back."""

    layout: Layout
    reverse: Exit
    fills_in: bool = True  # A missing gradient counts as zeros, since some ops give none for an empty shard.
    any_strides: bool = False  # Some of PyTorch's derivatives take views that only a row-major operand allows.

    def unwrap(self, x: Tensor) -> Tensor:
        local, placements = (dtensor.local_of(x), x.placements) if isinstance(x, DTensor) else (x, None)
        local = local.detach() if local.requires_grad else local
        if placements == self.layout.placements or (placements is None and self._is_whole):
            return local
        mesh = self.reverse.mesh
        if compiling.is_active() and (traced := _in_graph(local, layout_of(x, mesh), self.layout, mesh)) is not None:
            return traced
        if not (found := self._moves.get(key := (placements, local.dtype))):
            found = self._moves[key] = mover(layout_of(x, mesh), self.layout, communicator(mesh), self.any_strides)
        return found(local)

    @cached_property
    def _is_whole(self) -> bool:
        return all(each.is_replicate() for each in self.layout.placements)

    @cached_property
    def _moves(self) -> dict[object, Callable[[Tensor], Tensor]]:
        return {}


class _Enter(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, entry: Entry) -> Tensor:
        ctx.exit, ctx.keeps_share = entry.reverse, False
        ctx.set_materialize_grads(entry.fills_in)
        return entry.unwrap(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        with hook.unhooked():
            exit = ctx.exit.unfinished if ctx.keeps_share else ctx.exit
            if gradient is None:
                return None, None
            # A product with a sparse tensor gives a sparse gradient, which a DTensor cannot be.
            return leave([gradient if gradient.layout is torch.strided else gradient.to_dense()], [exit])[0], None


class _EnterPlain(dispatch.AutogradFunction):
    """`_Replicated` and `_Enter` in one node, which spares a weight the DTensor in between."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, entry: Entry) -> Tensor:
        ctx.exit, ctx.label = entry.reverse, "Enter"
        _mark_as_entrance(ctx, x, entry.reverse.mesh)
        ctx.set_materialize_grads(entry.fills_in)
        return entry.unwrap(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        if ctx.keeps_share and (ranks := ctx.exit.sharers) and gradient.layout == torch.strided:
            return gradient if ranks == ctx.divisor else gradient * (ranks / ctx.divisor), None
        with hook.unhooked():
            return _made_plain(ctx, leave([gradient], [ctx.exit.unfinished if ctx.keeps_share else ctx.exit])[0]), None


class _Leave(dispatch.AutogradFunction):
    @staticmethod
    def forward(
        ctx: Any, exits: Sequence[Exit], watched: Sequence[Tensor | int], *locals_: Tensor
    ) -> tuple[DTensor, ...]:
        ctx.exits, ctx.mesh = exits, exits[0].mesh
        ctx.set_materialize_grads(False)
        results = tuple([exit.wrap(local.detach()) for exit, local in zip(exits, locals_, strict=True)])
        if len(results) > 1:
            ctx.mark_non_differentiable(*(x for x, own in zip(results, locals_, strict=True) if not own.requires_grad))
        if watched:
            ctx.save_for_backward(*[dtensor.stand_in(results[x] if isinstance(x, int) else x) for x in watched])
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.saved_tensors  # noqa: B018 (raises if one was written to, which its local tensor would not show)
        with hook.unhooked():
            pairs = zip(gradients, ctx.exits, strict=True)
            return (
                None,
                None,
                *(None if gradient is None else enter(gradient, exit.reverse) for gradient, exit in pairs),
            )


def enter(x: Tensor, entry: Entry) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        return entry.unwrap(x)
    if isinstance(x, DTensor):
        local: Tensor = _Enter.apply_directly(x, entry)
    else:
        local = _EnterPlain.apply_directly(_on_device(x, entry.reverse.mesh), entry)
    return local


def leave(locals_: Sequence[Tensor], exits: Sequence[Exit], watched: Sequence[Tensor | int] = ()) -> Sequence[DTensor]:
    """`watched` lists the DTensors whose data the backward reads: operands, and results by their position."""
    if torch.is_grad_enabled() and any(local.requires_grad for local in locals_):
        results: Sequence[DTensor] = _Leave.apply_directly(exits, watched, *locals_)
        return results
    return [exit.wrap(local) for exit, local in zip(exits, locals_, strict=True)]


def relayout(x: DTensor, layout: Layout) -> DTensor:
    """Like `redistribute`, but exact for low precision and NaN. `layout` may not add a `Partial` placement."""
    mesh = x.device_mesh
    back = Exit(mesh, layout.settled(), layout_of(x, mesh).settled())
    return leave([enter(x, Entry(layout, back))], [Exit(mesh, layout, layout)])[0]


def empty(mesh: DeviceMesh, layout: Layout, device: torch.device | str, order: Dims | None = None) -> DTensor:
    shape = layout.local_shape(communicator(mesh).coordinate)
    local = torch.empty_permuted(shape, order or [*range(len(shape))], dtype=layout.dtype, device=device)
    return Exit(mesh, layout, layout, order).wrap(local)


_replicated_specs: "BoundedCache[dtensor.Spec]" = plan_cache(1024)


def _replicated_spec(x: Tensor, mesh: DeviceMesh) -> dtensor.Spec:
    """The same object each time, by which the short path finds its steps."""
    key = id(mesh), x.shape, x.stride(), x.dtype
    is_kept = type(x) in (Tensor, torch.nn.Parameter)  # A tracer's sizes may be symbols.
    if is_kept and (found := _replicated_specs.get(key)):
        return found
    spec = dtensor.make_spec(mesh, (Replicate(),) * mesh.ndim, *key[1:], False)
    return _replicated_specs.store(key, spec) if is_kept else spec


def _on_device(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return x if x.device.type == mesh.device_type or x.is_meta else x.to(mesh.device_type)


def replicated(x: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor that all ranks have alike, with its strides. Autograd does not see this."""
    return dtensor.wrap(x, _replicated_spec(x, mesh))


def whole(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The values of a DTensor as a plain tensor. Autograd follows this."""
    layout = layout_on(mesh, x.shape, x.dtype)
    return enter(x, Entry(layout, Exit(mesh, layout, layout)))


def _terms(mesh_shape: Sequence[int], placements: Sequence[Placement]) -> int:
    """How many ranks' parts add up to a tensor, if shards count as padded with zeros. 0 unless it is such a sum."""
    if any(each.is_partial() and each != _SUM for each in placements):
        return 0
    return math.prod([n for n, each in zip(mesh_shape, placements, strict=True) if not each.is_replicate()])


def scaled_share(gradient: Tensor, mesh: DeviceMesh, divisor: int) -> Tensor:
    """A plain tensor whose mean over the ranks is `gradient / divisor`. For a sum or a shard, nothing is sent."""
    local, ranks = gradient, 0
    if isinstance(gradient, DTensor) and gradient.device_mesh == mesh:
        local, ranks = dtensor.local_of(gradient), _terms(communicator(mesh).shape, gradient.placements)
    if not ranks or local.layout != torch.strided:
        return whole(gradient, mesh) / divisor if divisor > 1 else whole(gradient, mesh)
    local = local if ranks == divisor else local * (ranks / divisor)
    if local.shape == gradient.shape:
        return local
    layout = layout_of(gradient)
    for dim in (dim for dim, cuts in enumerate(layout.cuts) if cuts):
        places = layout.held(dim, communicator(mesh).coordinate).indices(local.device)
        local = local.new_zeros(resized(local, dim, layout.shape[dim])).index_copy_(dim, places, local)
    return local


def _mark_as_entrance(ctx: Any, x: Tensor, mesh: DeviceMesh) -> None:
    """For a node through which the plain tensor `x` comes onto the mesh."""
    ctx.mesh, ctx.plain, ctx.gives_plain_gradient = mesh, weakref.ref(x), True
    ctx.keeps_share, ctx.divisor = False, 1  # `plain.averages` decides these for each backward.


def _made_plain(ctx: Any, gradient: Tensor) -> Tensor:
    return scaled_share(gradient, ctx.mesh, ctx.divisor) if ctx.keeps_share else whole(gradient, ctx.mesh)


class _Replicated(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh) -> Tensor:
        _mark_as_entrance(ctx, x, mesh)
        ctx.set_materialize_grads(False)
        return dtensor.wrap_sharing_version(x.detach(), _replicated_spec(x, mesh))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        with hook.unhooked():
            return gradient if gradient is None else _made_plain(ctx, gradient), None


def on_mesh(x: Tensor, mesh: DeviceMesh) -> DTensor:
    """A plain tensor counts as replicated, and its gradient comes back whole."""
    if isinstance(x, DTensor):
        return x
    x = _on_device(x, mesh)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return dtensor.wrap_sharing_version(x.detach(), _replicated_spec(x, mesh))
    wrapped: DTensor = _Replicated.apply_directly(x, mesh)
    return wrapped


def as_meta(x: Tensor) -> Tensor:
    with dispatch.without_dispatch_modes():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

"""Choose a way for each call that reaches DTensor's dispatcher: from C++ composites, autograd, or the hook."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import compiling, dispatch, hook, propagation, spellings, watched
from meshfold._torch.propagation import Proposal
from meshfold.dtensor import calls, keys, pending, shuffles, view_copies
from meshfold.dtensor.boundary import is_here, layout_of, on_mesh, relayout, replicated
from meshfold.dtensor.group_mesh import GroupMesh, leases
from meshfold.dtensor.net import derived, last_resort, nodes, noise, stock, views, writes
from meshfold.dtensor.net.writes import Way
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import REGISTRY, Declaration, Recipe
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports

_bypassed = ContextVar("bypassed", default=False)
_ways: BoundedCache[Way | None] = keys.plan_cache(4096)  # None is DTensor's own


@contextmanager
def bypassed() -> Iterator[None]:
    """Inside, calls run as in stock DTensor."""
    before = _bypassed.set(True)
    try:
        with hook.unhooked():
            yield
    finally:
        _bypassed.reset(before)


def _is_whole(x: Tensor) -> bool:
    return all(each.is_replicate() for each in layout_of(x).placements)


def _on_one_mesh(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """Operands that are whole on another mesh are as good as plain ones."""
    given = arguments.tensors_in(*args, *kwargs.values())
    spread = [x for x in (*writes.targets(op, args, kwargs), *given) if isinstance(x, DTensor)]
    mesh = next((x for x in spread if dispatch.mutates(op) or layout_of(x).sharding_mesh_dims), spread[0]).device_mesh

    def brought(x: Tensor) -> Tensor:
        if not isinstance(x, DTensor) or x.device_mesh == mesh:
            return x
        if layout_of(x).sharding_mesh_dims:
            raise ValueError(f"{last_resort.name_of(op)} needs all tensors on one mesh, got {mesh} and {x.device_mesh}")
        return replicated(last_resort.moved(x, layout_of(x).replicated()), mesh)

    args, kwargs = arguments.replaced(args, kwargs, map(brought, given))
    return op(*args, **kwargs)


def _after_moving(layouts: list[Layout | None], op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """DTensor's own way, with the moves that it gets wrong made here."""

    given = arguments.tensors_in(*args, *kwargs.values())
    mesh = next(x.device_mesh for x in given if isinstance(x, DTensor))

    def brought(x: Tensor, layout: Layout | None) -> Tensor:
        if layout and reports.strict:
            reports.check_implicit(dispatch.op_name(op), layout_of(x, mesh.shape), layout, mesh.mesh_dim_names)
        return relayout(on_mesh(x, mesh), layout) if layout else x

    args, kwargs = arguments.replaced(args, kwargs, map(brought, given, layouts))
    return op(*args, **kwargs)


def _own_way_of_stock(call: Proposal) -> Way | None:
    def is_hard(x: Tensor, to: Layout) -> bool:
        return stock.is_hard_to_move(layout_of(x), to.placements) if isinstance(x, DTensor) else to.has_given_lengths

    hard = [to if is_hard(x, to) else None for x, to in zip(stock.tensors(call), stock.wanted(call), strict=True)]
    return partial(_after_moving, hard) if any(hard) else None


def _as_copy(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """`permute_copy` and its like."""
    view = getattr(torch.ops.aten, dispatch.op_name(op).removesuffix("_copy").removeprefix("_unsafe_"))(*args, **kwargs)
    return dispatch.tree_map_only(Tensor, partial(Tensor.clone, memory_format=torch.contiguous_format), view)


def _undeclared(call: Proposal) -> Way | None:
    op, given = call.op, stock.tensors(call)
    is_whole = all(map(_is_whole, given))
    if dispatch.is_composite(op):
        return dispatch.decomposed
    if noise.is_noise(op) and not is_whole:
        is_apart = propagation.draws_apart(op, given[0].device) and stock.is_sound(call) and not stock.moved(call)
        return None if is_apart else noise.run
    if dispatch.is_view(op):
        return views.choose(call)
    if dispatch.mutates(op):
        return writes.choose(call) or (_own_way_of_stock(call) if call.exists else None)
    if torch.Tag.view_copy in op.tags and not is_whole:
        return _as_copy
    if call.needs_long_search and (is_whole or derived.has_decomposition(op, call.args, call.kwargs)):
        return last_resort.run if is_whole else derived.decomposed
    if stock.is_sound(call) and not (dispatch.is_pointwise(op) and stock.gathers(call)):
        return _own_way_of_stock(call)
    if is_whole:
        return last_resort.run
    if dispatch.is_pointwise(op):
        return derived.pointwise
    last_resort.refuse_bad_arguments(op, call.args, call.kwargs)
    return derived.decomposed if derived.has_decomposition(op, call.args, call.kwargs) else last_resort.run


def _declared(call: Proposal) -> Declaration | None:
    declaration = REGISTRY.get(dispatch.op_name(call.op)) or REGISTRY.get(call.op.name())
    if declaration is None or dispatch.is_view(call.op) or dispatch.out_names(call.op):
        return None
    return declaration if declaration.when is None or declaration.when(*call.args, **call.kwargs) else None


def _choose(call: Proposal) -> Way | None:
    if len({x.device_mesh for x in stock.tensors(call) if isinstance(x, DTensor)}) > 1:
        if dispatch.op_name(call.op).startswith("_foreach_") and len(call.args[0]) > 1:
            is_right = stock.is_sound(call) and not any(map(pending.is_pending, stock.tensors(call)))
            return None if is_right else writes.each_by_itself
        return _on_one_mesh
    if (declaration := _declared(call)) is None:
        return _undeclared(call)
    if isinstance(declaration.decide, Recipe):
        return partial(calls.follow, declaration, declaration.decide)
    if calls.is_local(declaration, call.op, call.args, call.kwargs) and stock.is_sound(call) and not stock.moved(call):
        return None
    return partial(calls.call, declaration)


def _is_on(x: DTensor) -> bool:
    """Results of meshfold keep their backward after it is switched off."""
    if _bypassed.get():
        return False
    is_on = hook.is_installed() or view_copies.carrying.get() or isinstance(x.device_mesh, GroupMesh)
    return is_on or nodes.recall(x.device_mesh) is not None


def _with_copies(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    if dispatch.is_composite(op):
        return dispatch.decomposed(op, args, kwargs)
    if dispatch.is_view(op):
        return views.of_copy(op, args, kwargs)
    if dispatch.op_name(op).startswith("_foreach_") and dispatch.mutates(op) and len(args[0]) > 1:
        return writes.each_by_itself(op, args, kwargs)
    return view_copies.run(op, args, kwargs)


def _with_symbolic_sizes(call: Proposal, key: tuple[Any, ...]) -> Any:
    """A plan needs numbers, so DTensor's own way is preferred while sizes are dynamic."""
    changes_target = call.op.is_view or dispatch.mutates(call.op)
    if call.exists and not (changes_target and any(x is call.args[0] for x in stock.moved(call))):
        return call.accept()
    args, kwargs = compiling.with_static_sizes(dispatch.op_name(call.op), key, (call.args, call.kwargs)) or ((), {})
    return call.op(*args, **kwargs)


def _answer(call: Proposal, key: tuple[Any, ...], has_copies: bool) -> Any:
    op, args, kwargs = call.op, call.args, call.kwargs
    if torch.Tag.inplace_view in op.tags and dispatch.op_name(op) != "detach_":
        is_view = getattr(spellings.functional(op), "is_view", False)
        return (writes.change_view if is_view else last_resort.run)(op, args, kwargs)
    if has_copies:
        return _with_copies(op, args, kwargs)
    if op is torch.ops.aten.cat.default and (joined := views.joined_like_base(*args)) is not None:
        return joined
    try:
        is_known = key in _ways
    except TypeError:
        return _with_symbolic_sizes(call, key)
    way = _ways.get(key) if is_known else _ways.store(key, _choose(call))
    if way and (result := way(op, args, kwargs)) is NotImplemented and (way := _undeclared(call)):
        result = way(op, args, kwargs)
    return result if way else call.accept()


def answer(call: Proposal) -> Any:
    with hook.unhooked():
        key, given = keys.described(call.op, call.args, call.kwargs)
        spread = [x for x in given if isinstance(x, DTensor)]
        if not (has_copies := any(map(watched.is_marked, spread))):
            if not _is_on(spread[0]):
                return call.accept_unchecked()
            if not all(map(is_here, spread)):
                return call.accept()
        elif call.op is torch.ops.aten.add.Tensor and (shuffle := shuffles.shared_by(call.args)):
            with view_copies.below_autograd():  # autograd adds up gradients
                return shuffle.restored(call.op(*map(shuffle.stored, call.args), **call.kwargs))
        elif shuffles.send(spread):
            with view_copies.below_autograd():
                return call.op(*call.args, **call.kwargs)
        if dispatch.is_composite(call.op) and dispatch.op_name(call.op) not in REGISTRY and hook.is_installed():
            propagation.always_decompose(call.op)
        is_of_view = call.op.is_view or (has_copies and dispatch.mutates(call.op))
        with nodes.remembering(spread[0]) if is_of_view else nullcontext(), view_copies.below_autograd():
            return _answer(call, key, has_copies)


def install() -> None:
    propagation.listen(answer, _may_need_plain)
    propagation.take_over({*REGISTRY, "as_strided"})


def _may_need_plain() -> bool:
    return not _bypassed.get() and (hook.is_installed() or bool(nodes.placements or leases))


def uninstall() -> None:
    """Copies, and their backwards and those of `across`, still need the net. For other calls it then steps aside."""
    propagation.hand_back(keeps_stock_out=bool(leases))
    if not (nodes.placements or view_copies.alive or leases):
        propagation.stop_listening()

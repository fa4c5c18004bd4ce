"""View ops: true views where each element can stay on its rank, and otherwise `view_copies`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshfold._torch import compiling, dispatch, dtensor, watched
from meshfold._torch.proposal import Proposal
from meshfold.dtensor import calls, partials
from meshfold.dtensor.boundary import Exit, as_meta, communicator, empty, layout_in, layout_of, layout_on
from meshfold.dtensor.dispatch import gather, stock
from meshfold.dtensor.views import bases, copies
from meshfold.dtensor.views.reshape import keeps_elements
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.registry import REGISTRY, View, Views
from meshfold.kernel.ir.nodes import Place
from meshfold.kernel.ir.strides import matched_dims
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.layout import Layout

_RESHAPES = ("view", "_unsafe_view")
_NOT_LINEAR = ("view.dtype",)


def _are_small_pieces_of_partial(x: Tensor, shapes: Sequence[Sequence[int]]) -> bool:
    """Such views are copies, which hold the finished values. A small `Partial` base is one that the user has made."""
    layout = layout_of(x)
    return not layout.is_small_partial and any(replace(layout, shape=tuple(each)).is_small_partial for each in shapes)


def is_stock_right(call: Proposal) -> bool:
    x = call.args[0]
    if not x.numel() or not call.exists:  # on an empty tensor, it may never end
        return False
    strided = [(m, own[0]) for m, own in enumerate(map(dtensor.sharding, x.placements)) if own and own[1] > 1]
    if strided and dispatch.op_name(call.op) not in _RESHAPES:  # some versions forget to renumber their dims
        dims = _surviving_dims(call.op, x, call.args[1:], call.kwargs)
        if any(getattr(spec.placements[m], "dim", -1) != dims.get(dim) for spec in call.outputs for m, dim in strided):
            return False
    if not stock.is_sound(call) or stock.moved(call):
        return False
    if _are_small_pieces_of_partial(x, [spec.shape for spec in call.outputs]):
        return False
    if call.op.__name__ in _NOT_LINEAR:
        return not layout_of(x).is_pending
    if dispatch.op_name(call.op) not in _RESHAPES:
        return True
    return keeps_elements(layout_of(x), layout_in(call.outputs[0], call.outputs[0].shape, x.dtype))


def _on_meta(op: dispatch.Overload, x: Tensor, rest: Args, kwargs: Kwargs) -> list[Tensor]:
    with dispatch.without_dispatch_modes():
        return arguments.tensors_in(op(x, *rest, **kwargs))


def _surviving_dims(op: dispatch.Overload, x: Tensor, rest: Args, kwargs: Kwargs) -> dict[int, int]:
    """For each dim of `x` that the op leaves as it is, its place in the results."""
    with dispatch.without_dispatch_modes():
        results = _on_meta(op, torch.empty(x.shape, dtype=x.dtype, device="meta"), rest, kwargs)
    found = []
    for each in results if x.numel() and dispatch.op_name(op) not in (*_RESHAPES, "as_strided") else ():
        steps = [step * each.element_size() for step in (*each.stride(), int(each.storage_offset()))]
        *strides, offset = (step // x.element_size() for step in steps)
        dims = matched_dims(tuple(each.shape), Place(tuple(strides), offset), tuple(x.shape))
        found.append({(own, dim) for dim, own in enumerate(dims) if own is not None})
    return dict(set.intersection(*found)) if found else {}


def _on_shards(op: dispatch.Overload, dims: dict[int, int], rest: Args, kwargs: Kwargs, x: Any) -> list[DTensor]:
    """For an `x` that is sharded only along `dims`."""
    layout, local, metas = layout_of(x), dtensor.local_of(x), _on_meta(op, as_meta(x), rest, kwargs)
    placements = tuple(
        dtensor.make_shard(dims[sharding[0]], sharding[1]) if (sharding := dtensor.sharding(each)) else each
        for each in layout.placements
    )
    layouts = [layout.beside(placements, each.shape, each.dtype) for each in metas]
    if (name := dispatch.op_name(op)) in ("expand", "squeeze"):  # their arguments are about global sizes
        shape = layouts[0].local_shape(communicator(x.device_mesh).coordinate)
        results = [local.expand(shape) if name == "expand" else local.view(shape)]
    else:
        results = arguments.tensors_in(op(local, *rest, **kwargs))
    specs = (
        dtensor.make_spec(x.device_mesh, placements, each.shape, each.stride(), each.dtype, layout.strided_means_order)
        for each in metas
    )
    return list(map(dtensor.wrap, results, specs))


def _resharded(op: dispatch.Overload, target: Layout, x: Any) -> DTensor:
    gather.report(op, x, target)
    spec = dtensor.make_spec(x.device_mesh, target.placements, x.shape, x.stride(), x.dtype, target.strided_means_order)
    return dtensor.wrap(gather.moved(x, target).detach(), spec)


def _picking(read: Callable[[Tensor], Sequence[Tensor]], n: int) -> View:
    return View(lambda x: read(x)[n], None)


def _of_any_view(op: dispatch.Overload, base: DTensor, rest: Args, kwargs: Kwargs) -> list[Tensor]:
    """Bring together the dims that the op changes, if any is sharded, and take true views of that."""
    source, dims = layout_of(base), _surviving_dims(op, base, rest, kwargs)

    def may_stay(placement: Any) -> bool:
        sharding = dtensor.sharding(placement)
        return sharding[0] in dims if sharding else op.__name__ not in _NOT_LINEAR

    target = source.placed([each if may_stay(each) else Replicate() for each in source.placements])
    steps = [] if target == source else [View(partial(_resharded, op, target), partials.overwrite)]  # type: ignore[arg-type]
    copy = cast(DTensor, steps[0].read(dtensor.alias(base))) if steps else None
    read = partial(_on_shards, op, dims, rest, kwargs)
    results = read(dtensor.alias(base) if copy is None else copy)

    def as_view(n: int, x: DTensor) -> Tensor:
        if steps or not _are_small_pieces_of_partial(base, [x.shape]):
            return copies.as_view(base, x, [*steps, _picking(read, n)], copy)

        def finished(piece: DTensor) -> DTensor:
            return copies.restrided(partials.settled(piece), piece.stride())

        view = View(lambda x: finished(read(x)[n]), lambda x, new: partials.overwrite(read(x)[n], new))
        return copies.as_view(base, x := finished(x), [view], x)

    return [as_view(n, x) for n, x in enumerate(results)]


def _of_declared(views: Views, base: DTensor, metas: Sequence[Tensor]) -> list[Tensor]:
    def with_strides(view: View, strides: tuple[int, ...]) -> View:
        return View(lambda x: copies.restrided(view.read(x), strides), view.write) if view.write else view

    results: list[Tensor] = []
    for x, view, meta in zip(views.read(dtensor.alias(base)), views.each, metas, strict=True):
        copy = copies.restrided(x, meta.stride()) if view.write else None
        data = cast(DTensor, x) if copy is None else copy
        results.append(copies.as_view(base, data, [with_strides(view, meta.stride())], copy))
    return results


def _refuse_unknown_memory(
    x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> None:
    if not dispatch.is_dense(x) or (
        storage_offset is not None and (dtensor.is_view(x) or compiling.is_remaking_a_result())
    ):
        raise RuntimeError("as_strided of a DTensor needs one without gaps, and with an offset one that is no view")


def _returned(op: dispatch.Overload, results: list[Tensor]) -> Any:
    return results if dispatch.returns_list(op) else results[0]


def declared(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Views | None:
    declaration = REGISTRY.get(dispatch.op_name(op))
    if declaration is None or not args[0].numel():
        return None
    answer = declaration.decide(calls.operand(0, args[0]), *args[1:], **kwargs)  # type: ignore[operator]
    return Views([answer], lambda x: [answer.read(x)]) if isinstance(answer, View) else cast(Views | None, answer)


def choose(call: Proposal) -> Callable[[dispatch.Overload, Args, Kwargs], Any] | None:
    """How to run such calls; None if DTensor's own way serves."""
    x, *rest = call.args
    if (
        call.op is torch.ops.aten.as_strided.default
        and ([*x.shape], [*x.stride()]) == (rest[0], rest[1])
        and not any(rest[2:])
    ):
        return lambda op, args, kwargs: torch.ops.aten.alias(args[0])
    metas = _on_meta(call.op, as_meta(x), call.args[1:], call.kwargs)  # which raises as one process would
    views = declared(call.op, call.args, call.kwargs)
    cuts_shards = views and views.each[0].write and dispatch.op_name(call.op) not in _RESHAPES
    if not cuts_shards and is_stock_right(call):
        return None

    def run(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
        if op is torch.ops.aten.as_strided.default:
            _refuse_unknown_memory(*args, **kwargs)
        results = _of_declared(views, args[0], metas) if views else _of_any_view(op, args[0], args[1:], kwargs)
        if op.is_view and results and watched.is_marked(results[0]) and compiling.is_tracing_a_line():
            compiling.leave_frame("a piece of a sharded dim could leave the graph as a mere copy")
        return _returned(op, results) if op.is_view else dtensor.alias(cast(DTensor, results[0]))

    return run


def of_copy(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """A view of a copy is found as that of any tensor, and then traced back to the first base."""
    base, rest = args[0], args[1:]
    dtensor.local_of(base)  # brings it up to date
    results = arguments.tensors_in(op(dtensor.alias(base), *rest, **kwargs))

    def read(x: Tensor) -> list[Tensor]:
        return arguments.tensors_in(op(x, *rest, **kwargs))

    return _returned(op, [copies.continued(base, cast(DTensor, x), _picking(read, n)) for n, x in enumerate(results)])


def as_copy(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """`permute_copy` and its like."""
    view = getattr(torch.ops.aten, dispatch.op_name(op).removesuffix("_copy").removeprefix("_unsafe_"))(*args, **kwargs)
    return dispatch.tree_map_only(Tensor, partial(Tensor.clone, memory_format=torch.contiguous_format), view)


def is_about_memory(call: Proposal) -> bool:
    """Forward-mode AD asks these, so that a tangent lies in memory like its tensor."""
    return dispatch.op_name(call.op) in ("_has_same_storage_numel", "_new_zeros_with_same_feature_meta")


def about_memory(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    tangent, x = args[:2]
    with dispatch.without_dispatch_modes():
        found = op(as_meta(tangent), as_meta(x), **kwargs)
    if not isinstance(found, Tensor):
        return found
    mesh, new_dims = next(each.device_mesh for each in (x, tangent) if isinstance(each, DTensor)), found.ndim - x.ndim
    old = layout_of(x, mesh).settled().placements
    placements = [dtensor.make_shard(own[0] + new_dims, own[1]) if (own := dtensor.sharding(p)) else p for p in old]
    zeros = empty(mesh, layout_on(mesh, found.shape, found.dtype, placements), x.device)
    dtensor.local_of(zeros).zero_()
    return copies.restrided(zeros, found.stride())


def may_be_gradient_of_split(call: Proposal) -> bool:
    dim = call.args[1] if call.args[1:] else 0
    return call.op is torch.ops.aten.cat.default and any(
        x.ndim and layout_of(x).cuts[dim % x.ndim] for x in call.args[0]
    )


def joined_like_base(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """The gradient of a split of strided shards, in those shards again. NotImplemented for any other `cat`."""
    pieces, dim = args[0], args[1] if args[1:] else 0
    like = next(x for x in pieces if isinstance(x, DTensor))
    placements, comm, dim = bases.recall(like.device_mesh) or (), communicator(like.device_mesh), dim % like.ndim
    shardings = [dtensor.sharding(each) for each in placements]
    if not any(each and each[0] == dim and each[1] > 1 for each in shardings) or not bases.is_of_split():
        return NotImplemented
    *starts, length = accumulate((x.shape[dim] for x in pieces), initial=0)
    base = layout_on(like.device_mesh, like.shape, like.dtype, placements).resized(dim, length).settled()
    plain = base.placed(
        [Shard(dim) if own and own[0] == dim else each for own, each in zip(shardings, base.placements, strict=True)]
    )
    parts = [plain.resized(dim, x.shape[dim]) for x in pieces]
    exchange = Exchange(
        Group(comm, tuple(cut.mesh_dim for cut in base.cuts[dim])),
        dim,
        held=lambda c: [part.held(dim, c).shifted(start) for part, start in zip(parts, starts, strict=True)],
        wanted=lambda c: [base.held(dim, c)],
    )
    (local,) = exchange.carry(
        [partials.local_share(x, part, like.device_mesh) for x, part in zip(pieces, parts, strict=True)], back=False
    )
    return Exit(like.device_mesh, base, base).wrap(local)

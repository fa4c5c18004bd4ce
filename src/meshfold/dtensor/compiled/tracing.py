"""Put a declared op into the graph that torch.compile is tracing.

The op is planned for the sizes of the call that is being compiled. If that comes to PyTorch's own op on the shards,
the op is traced, at any sizes, and the compiler may fuse it. Any other call becomes one opaque node, which is planned
again for each length. Ranks may compile at different times, so nothing that they must agree on depends on the sizes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, hook
from meshfold._torch.graphs import opaque, symbols
from meshfold._torch.graphs.symbols import Size
from meshfold.dtensor.boundary import Entry, Exit, enter, layout_of, leave, memory_order
from meshfold.dtensor.compiled.running import Template, templates
from meshfold.dtensor.crossing import Crossing
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.comm import in_graph
from meshfold.mesh.layout import Layout

_CONSTANTS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.memory_format)


class Call(NamedTuple):
    function: hook.Function
    args: Args
    kwargs: Kwargs
    tensors: Sequence[Tensor]
    hinted: Sequence[Tensor]  # the same, at the sizes that were planned for
    crossing: Crossing

    def on(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = arguments.replaced(self.args, self.kwargs, tensors)
        return tensors_in(self.function(*args, **kwargs))


def _shard(x: Tensor) -> Tensor:
    return dtensor.local_of(x) if isinstance(x, DTensor) else x


def _guard_empty_shards(x: Tensor) -> None:
    """An empty shard changes the plan, so all ranks must compile again when any of them has one."""
    layout = layout_of(x)
    for size, cuts in zip(layout.shape, layout.cuts, strict=True):
        for cut in cuts if symbols.is_open(size) else ():
            size, _ = symbols.chunk(size, cut.ranks, cut.ranks - 1)


def _result_shapes(call: Call, has_open_sizes: bool) -> list[tuple[Size, ...]] | None:
    """None if one has an open size that no operand has."""
    if not has_open_sizes:
        return [layout.shape for layout in call.crossing.planned.returned]
    known = [size for x in call.tensors for size in x.shape]
    shapes = [
        tuple(symbols.among(size, known) for size in x.shape) for x in symbols.on_whole_tensors(call.on, call.tensors)
    ]
    return None if any(size is None for shape in shapes for size in shape) else shapes


def _on_shards(call: Call, shapes: Sequence[tuple[Size, ...]]) -> Sequence[DTensor]:
    crossing, tensors = call.crossing, [*call.tensors]

    def resized(exit: Exit, shape: Sequence[Size]) -> Exit:
        layout = replace(exit.computed, shape=tuple(shape))
        return replace(exit, computed=layout, returned=layout)

    for operand, entry in zip(crossing.op.operands, crossing.entries, strict=True):
        x = tensors[operand.position]
        layout = replace(entry.layout, shape=tuple(x.shape))
        tensors[operand.position] = enter(x, Entry(layout, resized(entry.reverse, x.shape), entry.fills_in))
    return leave(call.on(tensors), [*map(resized, crossing.exits, shapes)])


def _template(value: Any, numbers: list[Size]) -> Any:
    """Raises TypeError for a value that has no text of its own."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_template(each, numbers) for each in value])
    if symbols.is_open(value):
        numbers.append(value)
        return int
    if (
        isinstance(value := Tensor if isinstance(value, Tensor) else symbols.at_hints(value), _CONSTANTS)
        or value is Tensor
    ):
        return value
    raise TypeError


def _local_shape(layout: Layout, call: Call) -> list[Size] | None:
    """A shard that is cut like an operand's has the same symbol, so that the compiler knows them to be equal."""
    shape = in_graph.local_shape(layout, call.crossing.planned.comm.coordinate)
    for x in call.tensors if shape else ():
        for size, cuts, own in zip(x.shape, layout_of(x).cuts, _shard(x).shape, strict=True):
            for dim in range(len(layout.shape)):
                if shape and cuts and cuts == layout.cuts[dim] and symbols.are_same(size, layout.shape[dim]):
                    shape[dim] = own
    return shape


class _Node(NamedTuple):
    details: dict[str, Any]
    numbers: Sequence[Size]
    exits: Sequence[Exit]
    promises: Sequence[opaque.Promise]
    differentiable: Sequence[bool]


class _Opaque(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, node: _Node, *tensors: Tensor) -> tuple[DTensor, ...]:
        shards, kept = [_shard(x).detach() for x in tensors], node.details["kept"]
        ticket = [] if kept is None else [opaque.Promise([1], None, torch.uint8, torch.device("cpu"))]
        found = opaque.call("forward", node.details, shards, node.numbers, [*node.promises, *ticket])
        results = tuple(dtensor.wrap(local, exit.spec) for exit, local in zip(node.exits, found, strict=False))
        if kept is not None:
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(found[-1], *([*shards, *found][n].detach() for n in kept))
            ctx.mark_non_differentiable(*(x for x, own in zip(results, node.differentiable, strict=True) if not own))
            ctx.mesh, ctx.gradients = node.exits[0].mesh, []
            for x, local, (_, order, is_wanted) in zip(tensors, shards, node.details["operands"], strict=True):
                layout = layout_of(x).settled()
                exit = Exit(ctx.mesh, layout, layout, order) if isinstance(x, DTensor) else None
                ctx.gradients.append(is_wanted and (opaque.Promise(local.shape, order, x.dtype, local.device), exit))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        with hook.unhooked():
            (ticket, *kept), given = ctx.saved_tensors, {n: x for n, x in enumerate(gradients) if x is not None}
            if not given:
                return (None,) * (1 + len(ctx.gradients))
            details = [[n, in_graph.spelled(layout_of(x, ctx.mesh).placements)] for n, x in given.items()]
            tensors, promises = [ticket, *map(_shard, given.values()), *kept], [x[0] for x in ctx.gradients if x]
            found = iter(opaque.call("backward", details, tensors, [], promises))

            def next_gradient(exit: Exit | None) -> Tensor:
                return dtensor.wrap(next(found), exit.spec) if exit else next(found)

            return None, *[next_gradient(each[1]) if each else None for each in ctx.gradients]


def _kept(call: Call) -> list[int]:
    """The positions, among the operands and then the results, of those that the backward should read as they are."""
    op, planned = call.crossing.op, call.crossing.planned
    operands = [n for n in op.saves.inputs if planned.plan.sources[n].placements == planned.plan.inputs[n].placements]
    results = [n for n in op.saves.outputs if planned.outputs[n : n + 1] and planned.outputs[n] == planned.returned[n]]
    return [*(op.operands[n].position for n in operands), *(len(call.tensors) + n for n in results)]


def _as_one_node(name: str, call: Call, shapes: Sequence[tuple[Size, ...]]) -> Sequence[DTensor] | None:
    """Its results are never `Partial`, since whether an eager one is depends on its size."""
    crossing, device = call.crossing, call.tensors[0].device
    numbers = [size for x in call.tensors if isinstance(x, DTensor) for size in x.shape]
    try:
        args, values = _template((call.args, [*call.kwargs.values()]), numbers)
    except TypeError:
        return None
    layouts = [
        replace(each.settled(), shape=shape) for each, shape in zip(crossing.planned.returned, shapes, strict=True)
    ]
    exits = [
        Exit(crossing.mesh, layout, layout, exit.order) for layout, exit in zip(layouts, crossing.exits, strict=True)
    ]
    local_shapes = [_local_shape(layout, call) for layout in layouts]
    spellings = [in_graph.spelled(x.placements) if isinstance(x, DTensor) else () for x in call.tensors]
    if None in local_shapes or None in spellings or crossing.planned.comm.lengths is not None:
        return None
    kwargs, comm = dict(zip(call.kwargs, values, strict=True)), crossing.planned.comm
    key = f"{name} as {getattr(call.function, '__qualname__', call.function)}{args}{kwargs} on {comm.groups}"
    templates[key] = Template(call.function, args, kwargs, symbols.real_mesh(crossing.mesh))
    wanted = [x.requires_grad and torch.is_grad_enabled() for x in call.tensors]
    is_recorded = any(wanted) and any(crossing.differentiable)
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    details = {
        "call": key,
        "operands": [
            [spelling or None, memory_order(x), is_wanted and is_recorded]
            for spelling, x, is_wanted in zip(spellings, call.hinted, wanted, strict=True)
        ],
        "results": [[in_graph.spelled(each.returned.placements), each.order] for each in exits],
        "kept": _kept(call) if is_recorded else None,
        "autocast": is_cast and str(torch.get_autocast_dtype(device.type)).removeprefix("torch."),
    }
    on_device = _shard(next(x for x in call.tensors if isinstance(x, DTensor))).device
    promises = [
        opaque.Promise(shape or [], exit.order, exit.returned.dtype, on_device)
        for shape, exit in zip(local_shapes, exits, strict=True)
    ]
    node = _Node(details, numbers, exits, promises, crossing.differentiable)
    results: Sequence[DTensor] = _Opaque.apply_directly(
        node, *(call.tensors if is_recorded else map(Tensor.detach, call.tensors))
    )
    return results


def traced(name: str, call: Call, has_open_sizes: bool) -> Sequence[DTensor] | None:
    """The results of the call. None if it must be traced with its collectives, for one length."""
    crossing = call.crossing
    if crossing.op.writes or not crossing.op.traceable or crossing.planned.finds_length or not crossing.exits:
        return None
    for x in call.tensors:
        _guard_empty_shards(x)
    if (shapes := _result_shapes(call, has_open_sizes)) is None:
        return None
    is_local = crossing.is_bare and not any(layout.is_pending for layout in crossing.planned.outputs)
    return _on_shards(call, shapes) if is_local else _as_one_node(name, call, shapes)

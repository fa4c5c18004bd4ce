"""Make an eager call for a compiled graph, and later its backward.

The forward records autograd's graph as any eager call does. It hands the compiled graph a *ticket*, a tiny tensor which
that saves like any other, and which keeps the record alive. A checkpoint drops the ticket, and gets a new one.

The compiled graph reuses the memory of the call's operands and results. So where the record has saved one of those, it
holds a copy, or else lets go of it and is given it again in the backward.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import autograd, dispatch, dtensor, hook, propagation, watched
from meshfold._torch.graphs import opaque
from meshfold.dtensor.boundary import Exit, layout_of, layout_on, memory_order, on_mesh, relayout
from meshfold.dtensor.deferred import base as deferred
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.comm.in_graph import placements_in


class Template(NamedTuple):
    """A call with `Tensor` in place of each tensor, and `int` in place of each size that is left open."""

    function: hook.Function
    args: Args
    kwargs: Kwargs
    mesh: DeviceMesh


templates: dict[str, Template] = {}  # by a text that is the same in any process


@dataclass
class _Saved:
    local: Tensor | None
    spec: "dtensor.Spec | None"
    place: tuple[Any, ...] = ()  # among the kept tensors: a position, that one's strides, and then its own geometry


@dataclass
class _Record:
    saved: list[_Saved] = field(default_factory=list)
    kept: list[Tensor] = field(default_factory=list)  # only during the backward

    def pack(self, x: Tensor) -> _Saved:
        with hook.unhooked():
            is_spread = isinstance(x, DTensor)
            local, spec = (dtensor.local_of(x), watched.plain_spec(x)) if is_spread else (x, None)  # type: ignore[arg-type]
            self.saved.append(_Saved(local.detach(), spec))
            return self.saved[-1]

    def unpack(self, saved: _Saved) -> Tensor:
        if (local := saved.local) is None:
            position, strides, *geometry = saved.place
            x = self.kept[position]
            x = x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)
            local = x.as_strided(*geometry, x.storage_offset())
        return local if saved.spec is None else dtensor.wrap(local, saved.spec)

    def let_go(self, of: Sequence[Tensor], kept: Sequence[Tensor]) -> None:
        for saved in self.saved:
            x = saved.local
            if x is not None and x.numel() and any(dispatch.share_memory(x, each) for each in of):
                position = next((n for n, each in enumerate(kept) if _has_same_elements(x, each)), None)
                saved.local = x.clone() if position is None else None
                saved.place = () if position is None else (position, kept[position].stride(), x.shape, x.stride())
        self.saved = []


def _has_same_elements(x: Tensor, other: Tensor) -> bool:
    if (x.dtype, x.storage_offset(), x.numel()) != (other.dtype, other.storage_offset(), other.numel()):
        return False
    steps = [[(size, stride) for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1] for y in (x, other)]
    is_alike = steps[0] == steps[1]
    return dispatch.share_memory(x, other) and (is_alike or (dispatch.is_dense(x) and dispatch.is_dense(other)))


class _Ticket(NamedTuple):
    record: _Record
    leaves: Sequence[DTensor]
    results: Sequence[DTensor]


_tickets: "WeakKeyDictionary[UntypedStorage, _Ticket]" = WeakKeyDictionary()


def is_ticket(x: Tensor) -> bool:
    """A saved-tensor hook must not exchange it for a copy."""
    return bool(_tickets) and type(x) is Tensor and x.layout == torch.strided and x.untyped_storage() in _tickets


def _filled(value: Any, tensors: Any, numbers: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_filled(each, tensors, numbers) for each in value])
    return next(tensors) if value is Tensor else next(numbers) if value is int else value


def _operand(local: Tensor, details: Any, numbers: Any, mesh: DeviceMesh) -> Tensor:
    spelling, order, needs_gradient = details
    if spelling is None:
        return on_mesh(local.detach(), mesh).requires_grad_() if needs_gradient else local
    layout = layout_on(mesh, [*islice(numbers, local.ndim)], local.dtype, placements_in(spelling))
    return dtensor.wrap(local.detach(), Exit(mesh, layout, layout, order and tuple(order)).spec).requires_grad_(
        needs_gradient
    )


def _placed(x: Any, spelling: Any) -> DTensor:
    """The plan may have changed with the length, but the graph knows one layout."""
    return x if x.placements == (wanted := placements_in(spelling)) else relayout(x, layout_of(x).placed(wanted))


def _forward(details: Any, shards: list[Tensor], sizes: list[int]) -> list[Tensor]:
    (function, args, kwargs, mesh), numbers, record = templates[details["call"]], iter(sizes), _Record()
    is_recorded, device, dtype = details["kept"] is not None, shards[0].device.type, details["autocast"]
    with (
        autograd.autograd_of_its_own(device) if is_recorded else torch.no_grad(),
        autograd.saving_by(record.pack, record.unpack) if is_recorded else nullcontext(),
        torch.autocast(device, getattr(torch, dtype)) if dtype else nullcontext(),
        propagation.plain_as_replicated(),
    ):
        with hook.unhooked():
            operands = [_operand(*each, numbers, mesh) for each in zip(shards, details["operands"], strict=True)]
        tensors = iter(operands)
        args, values = _filled((args, [*kwargs.values()]), tensors, numbers)
        with hook.heard():
            returned = deferred.at_once(lambda: function(*args, **dict(zip(kwargs, values, strict=True))))
        with hook.unhooked():
            results = [_placed(x, each) for x, (each, _) in zip(tensors_in(returned), details["results"], strict=True)]
    with hook.unhooked():
        found: list[Tensor] = []
        for x, (_, order) in zip(results, details["results"], strict=True):
            found.append(opaque.as_promised(dtensor.local_of(x).detach(), order, [*shards, *found]))
        if not is_recorded:
            return found
        record.let_go([*shards, *found], [[*shards, *found][n] for n in details["kept"]])
        leaves = [x for x in operands if isinstance(x, DTensor) and x.requires_grad]
        for x in (*leaves, *results):  # Only their places in the record are needed.
            dtensor.fill_in(x, dtensor.local_of(x).new_empty(0))
    ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
    _tickets[ticket.untyped_storage()] = _Ticket(record, leaves, results)
    return [*found, ticket]


def _backward(details: Any, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """The tensors are the ticket, the gradients and the kept ones. `details` has each gradient's place and layout."""
    record, leaves, results = _tickets[tensors[0].untyped_storage()]
    mesh, used, gradients = leaves[0].device_mesh, [], []
    with hook.unhooked():
        for local, (position, spelling) in zip(tensors[1:], details, strict=False):
            if (result := results[position]).requires_grad:
                layout = layout_of(result).placed(placements_in(spelling))
                used.append(result)
                gradients.append(Exit(mesh, layout, layout, memory_order(local)).wrap(local))
    record.kept = tensors[1 + len(details) :]
    try:
        with hook.heard(), autograd.autograd_of_its_own(tensors[-1].device.type):
            found = torch.autograd.grad(used, leaves, gradients, autograd.keeps_graph(), allow_unused=True)
    finally:
        record.kept = []
    with hook.unhooked(), torch.no_grad():
        coordinate, shards = tuple(mesh.get_coordinate() or ()), []
        for leaf, gradient in zip(leaves, found, strict=True):
            layout = layout_of(leaf).settled()
            if gradient is None:
                shards.append(dtensor.local_of(leaf).new_zeros(layout.local_shape(coordinate)))
            else:
                shards.append(dtensor.local_of(relayout(on_mesh(gradient, mesh), layout)).to_dense())
        return shards


opaque.RUNNERS.update(forward=_forward, backward=_backward)

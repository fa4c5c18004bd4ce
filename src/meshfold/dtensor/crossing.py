"""Run a planned op on DTensors: bring the operands in, and hand the results out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._cache import cached_property
from meshfold._torch import dtensor
from meshfold._torch.saved import saving
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, leave, memory_order
from meshfold.dtensor.partials import overwrite
from meshfold.engine.op import Native, Op, Saves
from meshfold.engine.run import PlannedOp
from meshfold.mesh.comm.reshard import move
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.planner import Pending

_CHANNELS_LAST = (0, 2, 3, 1), (0, 2, 3, 4, 1)


def _with_layout(exit: Exit, computed: Layout) -> Exit:
    return replace(exit, computed=computed, returned=computed.for_user())


class Crossing:
    """Built once for each kind of call, and cached."""

    def __init__(
        self,
        name: str,
        op: Op,
        operands: Sequence[Tensor],
        rehearsed: Sequence[Tensor],
        mesh: DeviceMesh,
        saved: saving.SavedPlaces | None = None,
    ) -> None:
        """`saved` is what PyTorch's own op has saved in the dry run, if that is known."""
        comm = communicator(mesh)
        sources = [
            each.layout if each.layout and each.layout.mesh_shape else layout_of(x, mesh)
            for each, x in zip(op.operands, operands, strict=True)
        ]
        self.op, self.mesh = op, mesh
        self.planned = planned = PlannedOp(name, op, sources, [x.dtype for x in rehearsed], comm)
        # What is merged across ranks goes by the sizes that the placements imply. An op on one shard does not.
        on_one_shard = planned.plan.is_local and planned.returned is planned.outputs
        self._shapes = [] if on_one_shard else [x.local_shape(planned.comm.coordinate) for x in sources]
        self._name, self._orders = name, [memory_order(x) for x in operands]
        passed = frozenset(m for m, role in enumerate(planned.plan.roles) if isinstance(role, Pending))
        keeps = op.keeps_memory_order and operands[0].ndim == rehearsed[0].ndim
        order = self._orders[0] if keeps or (op.keeps_channels_last and self._orders[0] in _CHANNELS_LAST) else None
        self.exits = [Exit(mesh, *each, order, passed) for each in zip(planned.outputs, planned.returned, strict=True)]
        self.differentiable = [x.requires_grad for x in rehearsed]
        in_place = all(old.placements == new.placements for old, new in zip(sources, planned.plan.inputs, strict=True))
        stays = in_place and all(isinstance(x, DTensor) for x in operands)
        self._direct = stays and not planned.records
        as_called = planned.is_native_alone and type(op).native is Op.native
        # A later write must raise just where it does in one process. What else the backward reads is a snapshot.
        self._guarded = op.guards or op.saves
        if saved and not op.guards:
            kept = [n for n, each in enumerate(op.operands) if each.position in saved.arguments and n not in op.writes]
            self._guarded = Saves(kept, sorted(saved.results))
        unguarded = ([n for n in ours if n not in its] for ours, its in zip(op.saves, self._guarded, strict=True))
        is_safe = not planned.records or (as_called and saved and saved.is_exact)
        self._snapshots = Saves() if is_safe else Saves(*unguarded)
        self.is_bare = in_place and as_called and not (op.writes or planned.gather)  # PyTorch's op, and nothing else
        self.is_plain = stays and self.is_bare and not any(self._snapshots)

    def run_on_shard(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> DTensor:
        """A short way for a plain call of one operand: small ops should cost no more than in stock DTensor."""
        if self.planned.records:
            output = function(enter(args[0], self.entries[0]), *args[1:], **kwargs)
            return leave([output], self.exits, self._watched(args, 1))[0]
        local = dtensor.local_of(args[0])
        return self.exits[0].wrap(function(local.detach() if local.requires_grad else local, *args[1:], **kwargs))

    def _watched(self, operands: Sequence[Tensor], outputs: int) -> list[Tensor | int]:
        return [operands[n] for n in self._guarded.inputs] + [n for n in self._guarded.outputs if n < outputs]

    @cached_property
    def entries(self) -> list[Entry]:
        # A gradient lies in memory like its operand, which spares a transposed one two copies.
        plan = self.planned.plan
        fills_in = any(each.has_empty_shard for each in (*plan.inputs, *self.planned.outputs))
        exits = [
            Exit(self.mesh, *plan.gradient(n), order, copies=n in self.op.copied_gradients)
            for n, order in enumerate(self._orders)
        ]
        if self.op.uniform_gradient and exits[0].computed == exits[0].returned:
            exits[0] = replace(exits[0], order=None, repeated=self.op.uniform_gradient)
        pairs = zip(plan.inputs, exits, strict=True)
        return [Entry(layout, exit, fills_in, self.op.keeps_memory_order) for layout, exit in pairs]

    def run(self, operands: Sequence[Any], native: Native | None = None) -> Sequence[DTensor]:
        planned = self.planned
        for x, shape in zip(operands, self._shapes, strict=False):
            if isinstance(x, DTensor) and (held := dtensor.local_of(x).shape) != shape:
                error = ValueError(
                    f"{self._name} needs shards of the sizes that torch.chunk gives: of {list(x.shape)} as "
                    f"{x.placements}, this rank should hold {list(shape)}, but it holds {list(held)}"
                )
                planned.comm.compare(error, planned.plan.splits)
        if planned.gather:
            reports.report(planned.gather)
        if self._direct:
            inputs = [x.detach() if x.requires_grad else x for x in map(dtensor.local_of, operands)]
        else:
            inputs = [enter(x, entry) for x, entry in zip(operands, self.entries, strict=True)]
        for n in self.op.writes:
            inputs[n] = inputs[n].clone()
        for n in self._snapshots.inputs:
            inputs[n] = saving.snapshot(inputs[n], inputs[n].is_floating_point() and not self.op.operands[n].sharded)
        wants_given = planned.validates or self.op.reads_given
        given = [dtensor.local_of(x) if isinstance(x, DTensor) else x for x in operands] if wants_given else None
        if planned.finds_length:
            outputs, layouts = planned.run_and_measure(inputs, native, given)
            exits = [*map(_with_layout, self.exits, layouts)]
        else:
            outputs, exits = planned.run(inputs, native, given), self.exits
        for n in self.op.writes:
            self._write_back(operands[n], inputs[n], planned.plan.inputs[n])
        if not planned.records:
            return list(map(Exit.wrap, exits, outputs))
        outputs = [x if wanted else x.detach() for x, wanted in zip(outputs, self.differentiable, strict=True)]
        outputs = [saving.snapshot(x) if n in self._snapshots.outputs else x for n, x in enumerate(outputs)]
        return leave(outputs, exits, self._watched(operands, len(outputs)))

    @torch.no_grad()
    def _write_back(self, operand: Tensor, local: Tensor, layout: Layout) -> None:
        if isinstance(operand, DTensor):
            overwrite(operand, Exit(self.mesh, layout, layout).wrap(local))
        else:
            operand.copy_(move(local, layout, layout.replicated(), self.planned.comm))

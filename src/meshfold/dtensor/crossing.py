"""Run a planned op: bring the operands in, compute on this rank, and hand the results out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor
from meshfold.dtensor.boundary import Entry, Exit, enter, leave, memory_order
from meshfold.dtensor.pending import overwrite
from meshfold.engine.autograd import OwnBackward, WatchedNative, backward_may_fail
from meshfold.engine.op import Native, Op
from meshfold.mesh.comm.lockstep import Tether
from meshfold.mesh.comm.reshard import move
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Pending, decide


def _is_channels_last(order: tuple[int, ...] | None) -> bool:
    return order in ((0, 2, 3, 1), (0, 2, 3, 4, 1))


class Executor:
    """Everything about a call that its data does not decide. Built once, and cached."""

    def __init__(
        self, name: str, op: Op, operands: Sequence[Tensor], rehearsed: Sequence[Tensor], mesh: DeviceMesh
    ) -> None:
        self.op, self.mesh, self.dtypes = op, mesh, [x.dtype for x in rehearsed]
        self.coordinate = tuple(mesh.get_coordinate() or ())
        sources = [Layout.of(x, mesh.shape) for x in operands]
        rule = op.rule([*self.dtypes, sources[0].dtype][0])
        # Another operand's gradient would be a share on each rank, beside this one's whole.
        wanted = {n for n, operand in enumerate(op.operands) if operand.needs_gradient}
        rule = replace(rule, linear=frozenset(n for n in rule.linear if wanted <= {n}))
        self.plan, found = decide(rule.bind([source.shape for source in sources]), sources)

        self._orders = [memory_order(x) for x in operands]
        passed = frozenset(m for m, role in enumerate(self.plan.roles) if isinstance(role, Pending))
        layouts = [self.plan.output(n, dtype) for n, dtype in enumerate(self.dtypes)]
        order = self._orders[0] if op.keeps_channels_last and _is_channels_last(self._orders[0]) else None
        self._exits = [Exit(mesh, layout, layout, order, passed) for layout in layouts]
        self._shapes = [layout.local_shape(self.coordinate) for layout in layouts]
        self._differentiable = [x.requires_grad for x in rehearsed]
        empty = any(0 in layout.local_shape(self.coordinate) for layout in self.plan.inputs)
        prefers_own = op.always_forward or (empty and not op.native_when_empty)
        self._native = self.plan.is_local and not (prefers_own and (self.plan.splits or op.even_if_unsplit))
        if not self._native:
            op.prepare(RankContext(self.plan, mesh, self.coordinate, self.dtypes))
        found = found or self.plan.gathers_for(op.moves_most)
        self._gather = reports.describe(name, found, sources, mesh) if found else None
        self._validates = type(op).validate is not Op.validate
        self._records = any(operand.needs_gradient for operand in op.operands)
        followed = not (self._native or op.has_backward)
        self._needs_tether = self._records and (followed or any(x.has_empty_shard for x in self.plan.inputs))
        in_place = all(old.placements == new.placements for old, new in zip(sources, self.plan.inputs, strict=True))
        stays = in_place and all(isinstance(x, DTensor) for x in operands)
        self._direct = stays and not self._records

        context = RankContext(self.plan, mesh, self.coordinate, self.dtypes)
        is_shared = self._records and any(context.group_lacking(n).mesh_dims for n in range(len(self.dtypes)))
        self._needs_context = not self._native or self._validates or op.may_fail or self._needs_tether or is_shared
        self.is_plain = (
            stays and type(op).native is Op.native and not (self._needs_context or op.writes or self._gather)
        )

    def run_on_shard(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> DTensor:
        """A short way for a plain call of one operand: small ops should cost no more than in stock DTensor."""
        if self._records:
            output = function(enter(args[0], self._entries[0]), *args[1:], **kwargs)
            return leave([output], self._exits, self._watched(args, 1))[0]
        local = dtensor.local_of(args[0])
        return self._exits[0].wrap(function(local.detach() if local.requires_grad else local, *args[1:], **kwargs))

    def _watched(self, operands: Sequence[Tensor], outputs: int) -> list[Tensor | int]:
        return [operands[n] for n in self.op.reads_inputs] + [n for n in self.op.reads_outputs if n < outputs]

    @cached_property
    def _entries(self) -> list[Entry]:
        # A gradient lies in memory like its operand, which spares a transposed one two copies.
        return [
            Entry(layout, Exit(self.mesh, *self.plan.gradient(n), order, copies=n in self.op.copied_gradients))
            for n, (layout, order) in enumerate(zip(self.plan.inputs, self._orders, strict=True))
        ]

    def run(self, operands: Sequence[Any], native: Native) -> Sequence[DTensor]:
        if self._gather:
            reports.report(self._gather)
        if self._direct:
            inputs = [x.detach() if x.requires_grad else x for x in map(dtensor.local_of, operands)]
        else:
            inputs = [enter(x, entry) for x, entry in zip(operands, self._entries, strict=True)]
        for n in self.op.writes:
            inputs[n] = inputs[n].clone()
        if self._needs_context:
            context = self._context(operands, inputs)
            work = partial(self._tethered if self._needs_tether else self._compute, context, inputs, native)
            outputs = context.fail_together(work) if self.op.may_fail and not inputs[0].is_meta else work()
        else:
            outputs = self.op.native(native, inputs)
        for n in self.op.writes:
            self._write_back(operands[n], inputs[n], self.plan.inputs[n])
        if not self._records:
            return list(map(Exit.wrap, self._exits, outputs))
        outputs = [x if wanted else x.detach() for x, wanted in zip(outputs, self._differentiable, strict=True)]
        return leave(outputs, self._exits, self._watched(operands, len(outputs)))

    def _tethered(self, context: RankContext, inputs: Sequence[Tensor], native: Native) -> Sequence[Tensor]:
        context.tether = tether = Tether()
        outputs = tether.lead_to(self._compute(context, tether.start_at(inputs), native))
        context.tether = None  # an op's own backward is written to record alike on all ranks
        return outputs

    def _compute(self, context: RankContext, inputs: Sequence[Tensor], native: Native) -> Sequence[Tensor]:
        if self._native:
            context.raise_faults()
            run = partial(self.op.native, native)
            watched = self._records and self.plan.splits and backward_may_fail(self.op, context)
            outputs = WatchedNative.apply(run, context, *inputs) if watched else run(inputs)
            return [context.group_lacking(n).alike(x) for n, x in enumerate(outputs)]
        if self._records and self.op.has_backward:
            outputs = OwnBackward.apply(self.op, context, *inputs)
        else:
            outputs = self.op.around(context, native, inputs)
        context.raise_faults()
        return [x.to(dtype).reshape(shape) for x, dtype, shape in zip(outputs, self.dtypes, self._shapes, strict=False)]

    def _context(self, operands: Sequence[Tensor], inputs: Sequence[Tensor]) -> RankContext:
        context = RankContext(self.plan, self.mesh, self.coordinate, self.dtypes)
        if self._validates:
            given = [
                (local, new) if old.is_pending else (dtensor.local_of(x) if isinstance(x, DTensor) else x, old)
                for x, local, old, new in zip(operands, inputs, self.plan.sources, self.plan.inputs, strict=True)
            ]
            self.op.validate(context, given)
        return context

    @torch.no_grad()
    def _write_back(self, operand: Tensor, local: Tensor, layout: Layout) -> None:
        if isinstance(operand, DTensor):
            overwrite(operand, Exit(self.mesh, layout, layout).wrap(local))
        else:
            operand.copy_(move(local, layout, Layout.of(operand, layout.mesh_shape), self.mesh))

"""Plan a call from its operands' layouts, and run it on this rank's tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from meshfold.engine.autograd import OwnBackward, WatchedNative, backward_may_fail
from meshfold.engine.op import Native, Op, Runs, Tensors
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.lockstep import Tether
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.context import RankContext


class PlannedOp:
    """Everything about a call that its data does not decide.

    The caller brings the operands into `plan.inputs`, and the results from `outputs` into `returned`.
    """

    def __init__(
        self, name: str, op: Op, sources: Sequence[Layout], dtypes: Sequence[torch.dtype], comm: Communicator
    ) -> None:
        self.op, self.comm, self.dtypes = op, comm, dtypes
        rule = op.rule([*dtypes, sources[0].dtype][0])
        # Another operand's gradient would be a share on each rank, beside this one's whole.
        wanted = {n for n, operand in enumerate(op.operands) if operand.needs_gradient}
        if (linear := frozenset(n for n in rule.linear if wanted <= {n})) != rule.linear:
            rule = replace(rule, linear=linear)
        self.plan, returned, found = op.plan(rule.bind([source.shape for source in sources]), sources, comm, dtypes)
        self.outputs = [self.plan.output(n, dtype) for n, dtype in enumerate(dtypes)]
        returned = [layout.for_user() for layout in returned]
        self.returned = self.outputs if returned == self.outputs else returned
        self._shapes = [layout.local_shape(comm.coordinate) for layout in self.outputs]

        context, self._native = self.context(), not self._runs_forward()
        moves_most = None if self._native else op.prepare(context)
        found = found or self.plan.gathers_for(moves_most)
        self.gather = reports.describe(name, found, sources, comm.dim_names) if found else None
        self.records, self.validates = bool(wanted), type(op).validate is not Op.validate
        followed = not (self._native or op.has_backward)
        self._needs_tether = self.records and (followed or any(x.has_empty_shard for x in self.plan.inputs))
        is_shared = self.records and any(context.group_lacking(n).mesh_dims for n in range(len(dtypes)))
        self.finds_length = self.plan.rule.found is not None
        needs_context = self.validates or op.may_fail or self.finds_length
        self.is_native_alone = self._native and not (needs_context or self._needs_tether or is_shared)

    def _runs_forward(self) -> bool:
        """Without a mesh, the caller is the op itself."""
        if self.op.runs is Runs.ALWAYS or not (self.plan.is_local and self.comm.shape):
            return True
        empty = any(0 in layout.local_shape(self.comm.coordinate) for layout in self.plan.inputs)
        return bool(self.plan.splits) and (
            self.op.runs is Runs.WHEN_SPLIT or (empty and self.op.runs is Runs.ON_EMPTY_SHARD)
        )

    def context(self) -> RankContext:
        return RankContext(self.plan, self.comm, self.dtypes)

    def run(self, inputs: Tensors, call: Native | None = None, given: Tensors | None = None) -> Tensors:
        """`given` has the operands as they were before they were moved, for an op that validates or reads those."""
        if self.is_native_alone and call:
            return self.op.native(call, inputs)
        return self._run(self.context(), inputs, call, given)

    def run_and_measure(
        self, inputs: Tensors, call: Native | None = None, given: Tensors | None = None
    ) -> tuple[Tensors, list[Layout]]:
        """`run` for an op that `finds_length`. It also gives the layouts of the outputs, with that length."""
        context = self.context()
        return self._run(context, inputs, call, given), self._with_length(context.found_length)

    def _with_length(self, length: int | None) -> list[Layout]:
        assert length is not None, "the forward must set the length of its list"
        found, pairs = self.plan.rule.found, zip(self.outputs, self.plan.rule.outputs, strict=False)
        return [layout.resized(own.index(found), length) if found in own else layout for layout, own in pairs]

    def _run(self, context: RankContext, inputs: Tensors, call: Native | None, given: Tensors | None) -> Tensors:
        context.call, context.given = call or context.call, given
        if self.validates:
            both = zip(inputs, self.plan.inputs, given or inputs, self.plan.sources, strict=True)
            self.op.validate(context, [(x, new) if old.is_pending else (raw, old) for x, new, raw, old in both])
        work = partial(self._tethered if self._needs_tether else self._compute, context, inputs)
        outputs = context.fail_together(work) if self.op.may_fail and not inputs[0].is_meta else work()
        context.end_forward()
        return outputs

    def _tethered(self, context: RankContext, inputs: Tensors) -> Tensors:
        context.tether = tether = Tether()
        return tether.lead_to(self._compute(context, tether.start_at(inputs)))

    def _compute(self, context: RankContext, inputs: Tensors) -> Tensors:
        outputs: Sequence[Tensor]
        if self._native:
            context.raise_faults()
            run = partial(self.op.native, context.call)
            watched = self.records and self.plan.splits and backward_may_fail(self.op, context)
            outputs = WatchedNative.apply(run, context, *inputs) if watched else run(inputs)
            if found := self.plan.rule.found:  # Each rank has the whole list.
                pairs = zip(outputs, self.plan.rule.outputs, strict=False)
                context.found_length = next(x.shape[own.index(found)] for x, own in pairs if found in own)
            return [context.group_lacking(n).alike(x) for n, x in enumerate(outputs)]
        if self.records and self.op.has_backward:
            outputs = OwnBackward.apply(self.op, context, *inputs)
        else:
            outputs = self.op.forward(context, *inputs)
        context.raise_faults()
        shapes = self._shapes
        if self.finds_length:
            shapes = [layout.local_shape(self.comm.coordinate) for layout in self._with_length(context.found_length)]
        return [x.to(dtype).reshape(shape) for x, dtype, shape in zip(outputs, self.dtypes, shapes, strict=False)]

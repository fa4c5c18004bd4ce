"""One rank's part in one call: what an op's forward and backward may ask of the mesh."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshfold._torch import dispatch
from meshfold.folds import Extreme, Fold, State, Sum
from meshfold.mesh.layout import Layout
from meshfold.mesh.merge import Folded, merge_across
from meshfold.mesh.planner import Plan
from meshfold.mesh.span import Span

_FAULTS = Extreme(torch.int64, largest=True)
_NO_FAULT = torch.iinfo(torch.int64).min


class _Total(dispatch.AutogradFunction):
    """The sum of what each rank has. Like any value that all ranks have alike, it gets its whole gradient on each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
        ctx.where = mesh, mesh_dims
        for mesh_dim in mesh_dims:
            ((_, (x,)),) = merge_across([(Sum(x.dtype), (x,))], mesh, mesh_dim)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Shared.apply(gradient, *ctx.where), None, None


class _Shared(dispatch.AutogradFunction):
    """A value that all ranks have alike, about to be used in their own ways: its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, mesh_dims: Sequence[int]) -> Tensor:
        ctx.where = mesh, mesh_dims
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Total.apply(gradient, *ctx.where), None, None


class Site:
    def __init__(
        self, plan: Plan, mesh: DeviceMesh, coordinate: tuple[int, ...], dtypes: Sequence[torch.dtype]
    ) -> None:
        self.plan, self.mesh, self.coordinate = plan, mesh, coordinate
        self.dtypes = dtypes  # of the outputs, as PyTorch would give them
        self._fault: Tensor | None = None
        self._fault_unseen: set[int] = set()
        self._make_error: Callable[[int], Exception] = RuntimeError

    def span(self, dim: int, operand: int = 0) -> Span:
        """The global indices that this rank holds along a dim of an operand."""
        return self.plan.inputs[operand].span(dim, self.coordinate)

    def local_shape(self, operand: int = 0) -> tuple[int, ...]:
        return self.plan.inputs[operand].local_shape(self.coordinate)

    def merge_all(self, folded: Sequence[Folded], labels: Collection[str] | None = None) -> list[State]:
        """Merge across the ranks that split `labels`, or any folded dim: one collective for each mesh dim."""
        for mesh_dim in self.plan.merged:
            if labels is None or self.plan.splits[mesh_dim] in labels:
                folded = self._merge_with_fault(folded, mesh_dim)
        return [state for _, state in folded]

    def merge(self, fold: Fold, state: State) -> State:
        return self.merge_all([(fold, state)])[0]

    def total(self, x: Tensor) -> Tensor:
        """The sum of `x` over the ranks that split the folded dims. A backward may use this: it is differentiable."""
        where = self.mesh, self.plan.merged
        result: Tensor = _Shared.apply(_Total.apply(x, *where), *where) if self.plan.merged else x
        return result

    def shared(self, x: Tensor | None, output: int) -> Tensor | None:
        """Prepare an output, or its gradient, for a backward that will itself be differentiated."""
        labels = self.plan.rule.outputs[output]
        alike = [mesh_dim for mesh_dim in self.plan.merged if self.plan.splits[mesh_dim] not in labels]
        return _Shared.apply(x, self.mesh, alike) if alike and x is not None and x.requires_grad else x

    def note_faults(self, values: Tensor, bad: Tensor, layout: Layout, make_error: Callable[[int], Exception]) -> None:
        """Have all ranks raise `make_error(value)` if one finds a bad value. The news rides on the op's merges."""
        flagged = torch.where(bad, values.long().clamp(min=_NO_FAULT + 1), _NO_FAULT)
        self._fault = flagged.amax() if flagged.numel() else flagged.new_full((), _NO_FAULT)
        self._fault_unseen, self._make_error = layout.sharding_mesh_dims, make_error

    def _merge_with_fault(self, folded: Sequence[Folded], mesh_dim: int) -> Sequence[Folded]:
        if self._fault is None or mesh_dim not in self._fault_unseen:
            return merge_across(folded, self.mesh, mesh_dim)
        self._fault_unseen.remove(mesh_dim)
        *folded, (_, (self._fault,)) = merge_across([*folded, (_FAULTS, (self._fault,))], self.mesh, mesh_dim)
        return folded

    def raise_faults(self) -> None:
        if self._fault is None:
            return
        for mesh_dim in sorted(self._fault_unseen):
            self._merge_with_fault([], mesh_dim)
        fault, self._fault = self._fault, None
        if not fault.is_cpu or dispatch.is_recording():
            dispatch.assert_on_device(fault == _NO_FAULT, "meshfold: an index or label is out of bounds")
        elif (value := int(fault)) != _NO_FAULT:
            raise self._make_error(value)

"""One rank's part in one call: what an op's forward and backward may ask of the mesh."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from meshfold.folds import State, TypedFold
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Communicator
from meshfold.mesh.comm.errors import BadValues, Result, fail_together
from meshfold.mesh.comm.lockstep import Tether
from meshfold.mesh.comm.merge import Folded, merge_across
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.planner import Plan


def _no_call(inputs: Sequence[Tensor]) -> Any:
    raise RuntimeError("only a forward can make the user's call")


class RankContext:
    def __init__(self, plan: Plan, comm: Communicator, dtypes: Sequence[torch.dtype]) -> None:
        self.plan, self.comm, self.coordinate = plan, comm, comm.coordinate
        self.dtypes = dtypes  # of the outputs, as PyTorch would give them
        self.call: Callable[[Sequence[Tensor]], Any] = _no_call  # the user's, as a function of the operands
        self.tether: Tether | None = None
        self.given: Sequence[Tensor] | None = None  # the operands before they were moved, if the op asks for them
        self.found_length: int | None = None  # of the rule's list. The forward sets it, alike on all ranks
        self._bad_values: BadValues | None = None

    def end_forward(self) -> None:
        """A backward must not keep the arguments alive, and is written to record alike on all ranks."""
        self.call, self.tether, self.given = _no_call, None, None

    def held(self, dim: int, operand: int = 0) -> IndexSet:
        """The global indices that this rank holds along a dim of an operand."""
        return self.plan.inputs[operand].held(dim, self.coordinate)

    def held_by_group(self, dim: int) -> list[IndexSet]:
        """What each rank of `group()` holds along a dim of the first operand."""
        return [self.plan.inputs[0].held(dim, coordinate) for coordinate in self.group().coordinates()]

    def output_layout(self, output: int = 0) -> Layout:
        return self.plan.output(output, self.dtypes[output])

    def held_of_output(self, dim: int) -> IndexSet:
        return self.output_layout().held(dim, self.coordinate)

    def local_shape(self, operand: int = 0) -> tuple[int, ...]:
        return self.plan.inputs[operand].local_shape(self.coordinate)

    def group(self, labels: Collection[str] | None = None) -> Group:
        """The ranks that split `labels`, or any folded dim."""
        mesh_dims = tuple(m for m in self.plan.merged if labels is None or self.plan.splits[m] in labels)
        return Group(
            self.comm, mesh_dims, self.tether, self._bad_values.merge_with if self._bad_values else merge_across
        )

    def group_splitting(self, label: str) -> Group:
        """The ranks that split `label`, whether it is folded or not."""
        mesh_dims = tuple(m for m, split in self.plan.splits.items() if split == label)
        return Group(self.comm, mesh_dims, self.tether)

    def group_listing(self) -> Group:
        """The ranks that split the listed dims, and so share out the lists."""
        mesh_dims = tuple(m for m, label in self.plan.splits.items() if label in self.plan.rule.rule.listed)
        return Group(self.comm, mesh_dims, self.tether)

    def group_lacking(self, output: int) -> Group:
        """The ranks that split the work, and yet have an output alike."""
        rule = self.plan.rule
        labels, splits = rule.outputs[output], self.plan.splits.items()
        lacking = (m for m, label in splits if label not in labels and not rule.rule.lists_of(label, labels))
        return Group(self.comm, () if rule.rule.defers_sum else tuple(lacking), self.tether)

    def merge_all(self, folded: Sequence[Folded], labels: Collection[str] | None = None) -> list[State]:
        """Merge across `group(labels)`, in one collective for each mesh dim. Autograd does not see this."""
        return self.group(labels).merge(folded)

    def merge(self, fold: TypedFold, state: State) -> State:
        return self.merge_all([(fold, state)])[0]

    def followed(self, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Sequence[Tensor]:
        """For an autograd function that communicates: it keeps its place among the collectives of any backward."""
        return self.group().tethered(function, *tensors)

    def total(self, x: Tensor) -> Tensor:
        """The sum over the ranks that split the folded dims. A backward may use this: it is differentiable."""
        return self.group().total(x)[0]

    def note_faults(self, values: Tensor, bad: Tensor, layout: Layout, make_error: Callable[[int], Exception]) -> None:
        """Have all ranks raise `make_error(value)` if one finds a bad value."""
        self._bad_values = self._bad_values or BadValues()
        self._bad_values.note(values, bad, layout.sharding_mesh_dims, make_error)

    def raise_faults(self) -> None:
        bad_values, self._bad_values = self._bad_values, None
        if bad_values:
            bad_values.raise_if_any(self.comm)

    def fail_together(self, work: Callable[[], Result]) -> Result:
        """If `work` raises on one rank, raise on all. Ranks that merge have the same numbers, and fail alike."""
        return fail_together(work, self.comm, [m for m in self.plan.splits if m not in self.plan.merged])

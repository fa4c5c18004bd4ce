"""Errors that depend on data, and so are seen by some ranks only. All ranks must raise them, or the rest would hang."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.folds import Extreme
from meshfold.mesh.comm.agreement.statements import ERROR_TYPES
from meshfold.mesh.comm.communicator import Communicator, mechanism
from meshfold.mesh.comm.merge import Folded, merge_across

Result = TypeVar("Result")

_WORST = Extreme(torch.int64, largest=True)
_NONE = torch.iinfo(torch.int64).min


class BadValues:
    """News of bad values in operands, which rides on the op's own merges where it can."""

    def __init__(self) -> None:
        self._worst: list[Tensor] = []
        self._errors: list[Callable[[int], Exception]] = []
        self._untold: set[int] = set()

    def note(self, values: Tensor, bad: Tensor, mesh_dims: set[int], make_error: Callable[[int], Exception]) -> None:
        if values.is_cpu and not dispatch.is_recording():
            flagged = torch.where(bad, values.long().clamp(min=_NONE + 1), _NONE)
            self._worst.append(flagged.amax() if flagged.numel() else flagged.new_full((), _NONE))
        else:  # the host will not see the value
            self._worst.append(bad.any())
        self._errors.append(make_error)
        self._untold |= mesh_dims

    def merge_with(self, folded: Sequence[Folded], comm: Communicator, mesh_dim: int) -> Sequence[Folded]:
        if mesh_dim not in self._untold:
            return merge_across(folded, comm, mesh_dim)
        self._untold.remove(mesh_dim)
        merged = merge_across([*folded, *((_WORST, (each,)) for each in self._worst)], comm, mesh_dim)
        self._worst = [worst for _, (worst,) in merged[len(folded) :]]
        return merged[: len(folded)]

    @mechanism("error check")
    def raise_if_any(self, comm: Communicator) -> None:
        for mesh_dim in sorted(self._untold):
            self.merge_with([], comm, mesh_dim)
        for worst, make_error in zip(self._worst, self._errors, strict=True):
            if worst.dtype == torch.bool:
                dispatch.assert_on_device(~worst, "meshfold: an index, label or probability is out of bounds")
            elif (value := int(worst)) != _NONE:
                raise make_error(value)


def fail_together(work: Callable[[], Result], comm: Communicator, mesh_dims: Iterable[int]) -> Result:
    """Run `work`. If it raises on one rank, raise the same on all. Success costs a header on each of `mesh_dims`."""
    try:
        result = work()
    except ERROR_TYPES as error:
        comm.compare(error, mesh_dims, waits=True)
        raise
    comm.compare(None, mesh_dims, waits=True)
    return result

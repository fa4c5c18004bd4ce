"""Errors that depend on data, and so are seen by some ranks only. All ranks must raise them, or the rest would hang."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.folds import Extreme
from meshfold.mesh.comm import wire
from meshfold.mesh.comm.communicator import Communicator, mechanism
from meshfold.mesh.comm.merge import Folded, merge_across

Result = TypeVar("Result")

_WORST = Extreme(torch.int64, largest=True)
_NONE = torch.iinfo(torch.int64).min
_ERROR_TYPES = (dispatch.LinAlgError, NotImplementedError, IndexError, ValueError, RuntimeError)
_MESSAGE_BYTES = 1024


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


@mechanism("error check")
def _from_all(data: list[int], comm: Communicator, mesh_dim: int) -> Tensor:
    return wire.gather_from_all([torch.tensor(data, dtype=torch.uint8, device=comm.device_type)], comm, mesh_dim)[0]


def fail_together(work: Callable[[], Result], comm: Communicator, mesh_dims: Iterable[int]) -> Result:
    """Run `work`. If it raises on one rank, raise the same on all. Success costs a byte on each of `mesh_dims`."""
    error: Exception | None = None
    try:
        result = work()
    except _ERROR_TYPES as caught:
        caught.add_note(f"This happened on rank {dist.get_rank()}; a batch element's number counts within its shard.")
        error = caught
    for mesh_dim in mesh_dims:
        kind = next((n for n, each in enumerate(_ERROR_TYPES, 1) if isinstance(error, each)), 0)
        kinds = _from_all([kind], comm, mesh_dim)[:, 0]
        if kinds.any():
            text = "\n".join([str(error), *getattr(error, "__notes__", ())]).encode()[:_MESSAGE_BYTES]
            texts = _from_all(list(text.ljust(_MESSAGE_BYTES)), comm, mesh_dim)
            first = int(kinds.nonzero()[0])
            error = error or _ERROR_TYPES[int(kinds[first]) - 1](
                bytes(texts[first].tolist()).decode(errors="ignore").strip()
            )
    if error:
        raise error
    return result

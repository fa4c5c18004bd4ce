"""Masks among indices."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold.dtensor.boundary import communicator, layout_of
from meshfold.engine.op import Operand
from meshfold.mesh.plan import reports

DTYPES = (torch.bool, torch.uint8)


def are_among(indices: Sequence[Operand | Tensor | None]) -> bool:
    return any(each is not None and each.dtype in DTYPES for each in indices)


def check_fit(mask: Tensor, x: Tensor, first_dim: int) -> None:
    if mask.shape != x.shape[first_dim : first_dim + mask.ndim]:
        raise IndexError(f"a mask of shape {list(mask.shape)} does not fit {list(x.shape)} there")


def _positions(mask: Tensor) -> Sequence[Tensor]:
    """Every rank needs the whole mask, to know the size of what it picks."""
    if isinstance(mask, DTensor):
        layout = layout_of(mask)
        reports.report_move("indexing by a mask", layout, layout.replicated(), communicator(mask.device_mesh))
        mask = mask.full_tensor()
    return torch.atleast_1d(mask).nonzero(as_tuple=True)  # type: ignore[no-any-return]


def as_positions(viewed: Tensor, entries: Sequence[int | slice | Tensor | None]) -> list[Tensor | None]:
    """For the dims that numbers and slices have left."""
    found: list[Tensor | None] = []
    for entry in entries:
        if isinstance(entry, Tensor) and entry.dtype in DTYPES:
            check_fit(entry, viewed, len(found))
            found += _positions(entry)
        elif not isinstance(entry, int):
            found.append(entry if isinstance(entry, Tensor) else None)
    while found[-1] is None:
        found.pop()
    return found

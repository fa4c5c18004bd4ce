"""A lookup with `sparse=True` in a plain table, whose gradient must be sparse, as `SparseAdam` needs it.

Every rank takes the rows that any rank uses, by PyTorch's own sparse lookup, and the call then runs on those.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, hook
from meshfold.dtensor.boundary import whole


class _Unwrapped(dispatch.AutogradFunction):
    """The plain tensor inside a DTensor that stands for one. Its gradient goes back to that as it is."""

    @staticmethod
    def forward(ctx: Any, x: DTensor) -> Tensor:
        return dtensor.local_of(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def on_used_rows(
    table: Tensor, ids: Tensor, padding: int | None, look_up: Callable[[Tensor, Tensor, int | None], Any]
) -> Any:
    """Call `look_up(table, ids, padding)` on the rows that are used. NotImplemented unless the table is plain."""
    with hook.unhooked():
        is_wrapped = getattr(table.grad_fn, "gives_plain_gradient", False)
        if not isinstance(ids, DTensor) or (isinstance(table, DTensor) and not is_wrapped) or dispatch.is_recording():
            return NotImplemented
        table = _Unwrapped.apply(table) if is_wrapped else table
        used = whole(ids, ids.device_mesh).flatten()
    padding = None if padding is None else padding % len(table)
    used = torch.cat([used, used.new_tensor([] if padding is None else [padding])]).unique()
    rows = torch.embedding(table, used, -1 if padding is None else padding, False, True)
    places = torch.searchsorted(used, ids.contiguous(), out_int32=ids.dtype == torch.int32)
    return look_up(rows, places, None if padding is None else int(torch.searchsorted(used, padding)))

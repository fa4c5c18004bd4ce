"""Save a tensor once, however many autograd nodes read it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dtensor


class Kept:
    """A plain tensor, packed by the saved-tensor hooks that are on, such as a checkpoint's or an offloader's."""

    def __init__(self, x: Tensor) -> None:
        self._value: Tensor | None = x.detach()
        self._version: int | None = dtensor.version(x)
        if hooks := torch._C._autograd._top_saved_tensors_default_hooks(False):
            with torch.no_grad():
                self._packed, self._unpack = hooks[0](x.detach()), hooks[1]
            self._value = self._version = None

    def unpacked(self) -> Tensor:
        if self._value is None:  # A checkpoint hands each tensor out only once.
            self._value, self._packed = self._unpack(self._packed), None
        x = self._value
        if self._version is not None and dtensor.version(x) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"tensor of shape {list(x.shape)} is at version {dtensor.version(x)}; expected version {self._version}"
            )
        if x.numel() and not x.untyped_storage().nbytes():
            raise RuntimeError(f"a tensor of shape {list(x.shape)} was freed before the backward that needs it")
        return x


def saving_as(kept: Sequence[Kept]) -> AbstractContextManager[Any]:
    """Inside, the tensors that autograd saves are these, in order."""
    remaining = iter(kept)
    return torch.autograd.graph.saved_tensors_hooks(lambda _: next(remaining), Kept.unpacked)

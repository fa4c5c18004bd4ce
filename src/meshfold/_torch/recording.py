"""Autograd for code that may be called from under it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from meshfold._torch import dispatch


@contextmanager
def autograd_of_its_own(device_type: str) -> Iterator[None]:
    """Record ops, whatever the caller has turned off. The caller's autocast and saved-tensor hooks do not apply."""
    with (
        torch.inference_mode(False),  # this also brings back the dispatch keys that a kernel under autograd lacks
        torch.enable_grad(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.autocast(device_type, enabled=False),
        dispatch.without_saved_tensor_hooks(),
    ):
        yield

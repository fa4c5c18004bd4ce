"""On an accelerator, each PyTorch op is a launch and a pass over memory. So work goes to ATen's fused kernels there.

On the host, generated kernels fuse the plain definitions, and small tensors gain nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from meshfold._torch import dispatch

HOSTS = frozenset({"cpu"})


def is_accelerator(device_type: str) -> bool:
    """Meta tensors count as being on one."""
    return device_type not in HOSTS


def uses_library(*tensors: Tensor) -> bool:
    """Not if autograd must follow the steps, or if a tracer is to fuse them."""
    if not is_accelerator(tensors[0].device.type) or dispatch.is_recording():
        return False
    followed = torch.is_grad_enabled()
    return not any(
        isinstance(x, dispatch.StoragelessTensor) or x.is_complex() or (followed and x.requires_grad) for x in tensors
    )


def reusing(temporary: Tensor, name: str, *others: Tensor, dtype: torch.dtype | None = None, **options: int) -> Tensor:
    """`torch.<name>(temporary, *others).to(dtype)`, as one kernel that may overwrite `temporary`.

    For add, sub, mul and addcmul, whose kernels compute in the operands' common dtype whatever they write, and for exp.
    """
    dtype = dtype or temporary.dtype
    compute: Callable[..., Tensor] = getattr(torch, name)
    if not uses_library(temporary, *others):
        return compute(temporary, *others, **options).to(dtype)
    if dtype != temporary.dtype:
        return compute(temporary, *others, **options, out=torch.empty_like(temporary, dtype=dtype))
    getattr(temporary, f"{name}_")(*others, **options)
    return temporary

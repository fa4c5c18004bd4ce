"""A matrix product that is made a block at a time."""

import torch
from torch import Tensor

from meshfold.folds import is_accelerator
from meshfold.kernel.targets.memory import with_huge_pages

# Of a block, on the host and on an accelerator. Fewer elements would not pay for the calls that they take.
FEWEST_ELEMENTS = (1 << 19, 1 << 25)
_ROWS_AT_FULL_SPEED = (256, 2048)
_ALIGNMENT = 16


def fewest_elements(device_type: str) -> int:
    return FEWEST_ELEMENTS[is_accelerator(device_type)]


def block_length(row_elements: int, reread_elements: int, device_type: str) -> int:
    """Rows in a block. It is no larger than the factor that each block reads again, unless that is small."""
    fast = _ROWS_AT_FULL_SPEED[is_accelerator(device_type)] * row_elements
    length = max(fewest_elements(device_type), min(fast, reread_elements)) // max(row_elements, 1)
    return length - length % _ALIGNMENT or max(length, 1)


def add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + left @ right` in `dtype`, which may be wider than the factors. `total` is overwritten."""
    is_wider = dtype != left.dtype
    if left.ndim == 2 and is_wider and left.is_cuda and left.numel() and right.numel():
        total = left.new_zeros((len(left), right.shape[1]), dtype=dtype) if total is None else total
        return torch.addmm(total, left, right, out_dtype=dtype, out=total)
    if total is not None and not is_wider:
        return total.addmm_(left, right) if left.ndim == 2 else total.baddbmm_(left, right)
    product = torch.matmul(left, right, out=with_huge_pages(left.new_empty((*left.shape[:-1], right.shape[-1]))))
    return product.to(dtype) if total is None else total.add_(product)

"""PyTorch's attention kernels, and the choice among them."""

import torch
from torch.backends.cuda import flash_sdp_enabled
from torch.distributed.tensor import DTensor

from meshfold._torch.attention.base import Block, CpuFlash, Kernel, Lengths, allowing, is_swallowed, without_overrides
from meshfold._torch.attention.cuda import cuda_kernel

__all__ = ["Block", "Kernel", "Lengths", "allowing", "is_swallowed", "without_overrides"]

_aten = torch.ops.aten


def fused_kernel(block: Block, bias_dtype: torch.dtype | None, is_regular: bool = False) -> Kernel | None:
    """A kernel that takes blocks like this, if there is one and `sdpa_kernel` allows it. Grad mode has no say."""
    query, _, value = block[:3]
    if query.is_cuda:
        return cuda_kernel(block, bias_dtype, is_regular)
    is_plain = not block.dropout and query.shape[3] == value.shape[3] > 0
    return CpuFlash() if (query.is_cpu or query.is_meta) and is_plain and flash_sdp_enabled() else None


def op_names(device: torch.device) -> list[str]:
    """The ATen ops of which one process would run one for the whole call."""
    kinds = ["flash_attention", "efficient_attention", "cudnn_attention"]
    return [f"_scaled_dot_product_{kind}" for kind in (["flash_attention_for_cpu"] if device.type == "cpu" else kinds)]


def is_context_parallel() -> bool:
    """Whether PyTorch's own `context_parallel` is at work. Its shards are in an order that only it knows."""
    return _aten._scaled_dot_product_flash_attention.default in DTensor._op_dispatcher._custom_op_handlers

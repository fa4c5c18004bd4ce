"""PyTorch's fused attention kernels, behind one convention.

Tensors are [batch, heads, length, features]. There may be fewer heads of keys and values than of queries. The
log-sum-exp is [batch, heads, queries]; for a row that a bias masks whole, its value is up to the kernel. A causal call
is square, since the kernels align a rectangle's diagonal differently.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.distributed.tensor import DTensor

_aten = torch.ops.aten


class Block(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # it has four dims, and broadcasts
    causal: bool
    scale: float
    dropout: float


class Kernel(Protocol):
    def forward(self, block: Block) -> Sequence[Tensor]:
        """The output and the log-sum-exp, and then whatever repeats its dropout."""

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        """Of the query, the key, the value and perhaps the bias. The output and log-sum-exp are those of all keys."""


class CpuFlash:
    def forward(self, block: Block) -> Sequence[Tensor]:
        options = {"attn_mask": block.bias, "scale": block.scale}
        return tuple(_aten._scaled_dot_product_flash_attention_for_cpu(*block[:3], 0.0, block.causal, **options))

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        kernel, options = _aten._scaled_dot_product_flash_attention_for_cpu_backward, {"scale": block.scale}
        return tuple(kernel(gradient, *block[:3], *results, 0.0, block.causal, attn_mask=block.bias, **options))


def _random_state(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """The kernels want two tensors even without dropout, and then read neither."""
    return results[2:] or [results[0].new_empty(2, dtype=torch.int64)] * 2


class CudaFlash:
    def forward(self, block: Block) -> Sequence[Tensor]:
        found = _aten._scaled_dot_product_flash_attention(*block[:3], block.dropout, block.causal, scale=block.scale)
        return *found[:2], *(found[6:8] if block.dropout else ())

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        lengths = None, None, block.query.shape[2], block.key.shape[2]
        rest = results[0], results[1].contiguous(), *lengths, block.dropout, block.causal, *_random_state(results)
        return tuple(_aten._scaled_dot_product_flash_attention_backward(gradient, *block[:3], *rest, scale=block.scale))


class CudaEfficient:
    """It takes no grouped heads, and wants a bias of the full shape whose rows start at multiples of 16 bytes."""

    def _operands(self, block: Block) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        (query, key, value, bias), keys = block[:4], block.key.shape[2]
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
        if bias is not None:
            padded = bias.new_empty((*bias.shape[:3], -(-keys // 16) * 16), dtype=query.dtype)
            bias = padded[..., :keys].copy_(bias).expand(*query.shape[:3], keys)
        return query, key, value, bias

    def forward(self, block: Block) -> Sequence[Tensor]:
        options = True, block.dropout, block.causal
        found = _aten._scaled_dot_product_efficient_attention(*self._operands(block), *options, scale=block.scale)
        return found[0], found[1][..., : block.query.shape[2]], *(found[2:] if block.dropout else ())

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        output = results[0].transpose(1, 2).contiguous().transpose(1, 2)  # the kernel takes this layout for granted
        padding = 0 if torch.version.hip else -output.shape[2] % 32
        saved = output, F.pad(results[1], (0, padding), value=math.inf).contiguous(), *_random_state(results)
        options = block.dropout, [True, True, True, of_bias], block.causal
        of_query, *of_pairs, of_scores = _aten._scaled_dot_product_efficient_attention_backward(
            gradient, *self._operands(block), *saved, *options, scale=block.scale
        )
        if (heads := block.key.shape[1]) < block.query.shape[1]:
            of_pairs = [x.unflatten(1, (heads, -1)).sum(2) for x in of_pairs]
        return of_query, *of_pairs, *[of_scores] * of_bias


def _cuda_kernel(query: Tensor, key: Tensor, value: Tensor, has_bias: bool, dropout: float) -> Kernel | None:
    if query.shape[3] % 8 or value.shape[3] % 8:
        return None  # `scaled_dot_product_attention` would pad them
    # Some head sizes have a forward but no backward, which PyTorch tests only where a gradient is wanted.
    with torch.inference_mode(False), torch.enable_grad():
        query, key, value = (x.new_empty((1, 1, 8, x.shape[3])).requires_grad_() for x in (query, key, value))
        call = cuda.SDPAParams(query, key, value, None, dropout, False, False)
        if not has_bias and cuda.can_use_flash_attention(call):
            return CudaFlash()
        return CudaEfficient() if cuda.can_use_efficient_attention(call) else None


def fused_kernel(block: Block, has_bias: bool, of_bias: bool) -> Kernel | None:
    """One that takes blocks like this, if there is one and `sdpa_kernel` allows it."""
    query, key, value = block[:3]
    if query.is_cuda:
        return _cuda_kernel(query, key, value, has_bias, block.dropout)
    is_plain = not (block.dropout or of_bias) and query.shape[3] == value.shape[3] > 0
    return CpuFlash() if (query.is_cpu or query.is_meta) and is_plain and cuda.flash_sdp_enabled() else None


def is_context_parallel() -> bool:
    """Whether PyTorch's own `context_parallel` is at work. Its shards are in an order that only it knows."""
    return _aten._scaled_dot_product_flash_attention.default in DTensor._op_dispatcher._custom_op_handlers

"""CUDA's fused attention kernels. They follow PyTorch's source, and have run only as stand-ins on the CPU."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from meshfold._torch.attention.base import SWITCHES, Block, Kernel, allowing, is_swallowed, switching

_aten = torch.ops.aten
_SAFE_FLOOR = -(2.0**126)  # float32 can multiply this by log2(e) and divide it again, and get the same bits
_FEWEST_FOR_CUDNN = 128  # queries and keys. It builds a plan for each shape, and refuses some of the smallest.


def _random_state(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """The kernels want two tensors even without dropout, and then read neither."""
    return results[2:] or [results[0].new_empty(2, dtype=torch.int64)] * 2


def _by_position(block: Block, *tensors: Tensor) -> list[Tensor]:
    """As flash's inner calls take them: with positions before heads, and for variable lengths without the batch."""
    return [x[0].transpose(0, 1) if block.lengths else x.transpose(1, 2) for x in tensors]


def _by_head(block: Block, *tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] if block.lengths else x.transpose(1, 2) for x in tensors]


def _extents(block: Block) -> tuple[Tensor | None, Tensor | None, int, int]:
    """Where the documents begin among the queries and among the keys, and the most of each in a document."""
    if not block.lengths:
        return None, None, block.query.shape[2], block.key.shape[2]
    starts = torch.tensor([[0, *itertools.accumulate(x)] for x in block.lengths], dtype=torch.int32, device="cpu")
    queries, keys = starts.to(block.query.device, non_blocking=True)
    # If told that each document has one query, the kernel takes a way for decoding.
    return queries, keys, max(*block.lengths.queries, 2), max(block.lengths.keys)


def _flash_options(block: Block) -> dict[str, Any]:
    behind, ahead = block.window or (-1, -1)
    return {"scale": block.scale, "window_size_left": behind, "window_size_right": ahead}


class CudaFlash:
    """A window, and documents of any lengths, take one call of the inner op. It needs no fewer keys than queries."""

    hides_blind_rows, differentiates_bias, takes_windows = False, False, not torch.version.hip

    def forward(self, block: Block) -> Sequence[Tensor]:
        if block.window:
            given = *_by_position(block, *block[:3]), *_extents(block), block.dropout, False, False
            output, log_total, *random_state, _ = _aten._flash_attention_forward(*given, **_flash_options(block))
            (output,), log_total = _by_head(block, output), log_total.view(block.query.shape[:3])
        else:
            found = _aten._scaled_dot_product_flash_attention(
                *block[:3], block.dropout, block.causal, scale=block.scale
            )
            output, log_total, random_state = found[0], found[1], found[6:8]
        # The kernel marks blind rows with +inf. It does the same for rows with NaN, which their output shows.
        return output, log_total.nan_to_num(math.nan, -math.inf, -math.inf), *(random_state if block.dropout else ())

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        tensors, log_total = (gradient, *block[:3], results[0]), results[1].contiguous()
        rest = *_extents(block), block.dropout, block.causal, *_random_state(results)
        if not block.window:
            return tuple(
                _aten._scaled_dot_product_flash_attention_backward(*tensors, log_total, *rest, scale=block.scale)
            )
        given = *_by_position(block, *tensors), log_total[0] if block.lengths else log_total, *rest
        return _by_head(block, *_aten._flash_attention_backward(*given, **_flash_options(block)))


def _laid_out_like(x: Tensor, like: Tensor) -> Tensor:
    """Without gaps, and with the dims in the order of `like`."""
    order = [*sorted(range(3), key=like.stride().__getitem__, reverse=True), 3]
    return x.permute(order).contiguous().permute(sorted(range(4), key=order.__getitem__))


@dataclass
class Cudnn:
    """For full and causal blocks. Its plans go by the layout of the queries, which the output must then have too."""

    for_small: Kernel
    hides_blind_rows, differentiates_bias, takes_windows = True, False, False
    _log_total_dims: int = 4  # Some versions of PyTorch leave out the last, whose size is 1.

    def _is_small(self, block: Block) -> bool:
        return min(block.query.shape[2], block.key.shape[2]) < _FEWEST_FOR_CUDNN

    def forward(self, block: Block) -> Sequence[Tensor]:
        if self._is_small(block):
            return self.for_small.forward(block)
        options = None, True, block.dropout, block.causal
        found = _aten._scaled_dot_product_cudnn_attention(*block[:3], *options, scale=block.scale)
        self._log_total_dims = found[1].ndim
        return found[0], found[1].view(block.query.shape[:3]), *(found[6:8] if block.dropout else ())

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        if self._is_small(block):
            return self.for_small.backward(block, gradient, results, of_bias)
        gradient, output = (_laid_out_like(x, block.query) for x in (gradient, results[0]))
        log_total = results[1].contiguous().view((*output.shape[:3], 1)[: self._log_total_dims])
        saved = output, log_total, *_random_state(results), None, *_extents(block), block.dropout, block.causal
        kernel = _aten._scaled_dot_product_cudnn_attention_backward
        return tuple(kernel(gradient, *block[:3], *saved, scale=block.scale))


class CudaEfficient:
    """It takes no grouped heads, and wants a bias of the full shape whose rows start at multiples of 16 bytes.

    Its forward multiplies scores by log2(e) in float32, and its backward does not. So a bias of `finfo.min` would
    become -inf, and one of -1e30 would come back with other bits. Rows that are masked whole in such a way are moved
    to `_SAFE_FLOOR`, and their log-sum-exp is moved back.
    """

    hides_blind_rows, differentiates_bias, takes_windows = True, True, False

    def _operands(self, block: Block) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        (query, key, value, bias), keys = block[:4], block.key.shape[2]
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = (x.unsqueeze(2).expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (key, value))
        if bias is None:
            return query, key, value, None
        padded = bias.new_empty((*bias.shape[:3], -(-keys // 16) * 16), dtype=query.dtype)[..., :keys].copy_(bias)
        if (top := block.top) is not None and query.dtype != torch.float16:
            is_moved = is_swallowed(top)
            padded.masked_fill_(is_moved, -math.inf).masked_fill_(bias == top.where(is_moved, math.nan), _SAFE_FLOOR)
        return query, key, value, padded.expand(*query.shape[:3], keys)

    def forward(self, block: Block) -> Sequence[Tensor]:
        options = True, block.dropout, block.causal
        found = _aten._scaled_dot_product_efficient_attention(*self._operands(block), *options, scale=block.scale)
        log_total = found[1][..., : block.query.shape[2]]
        if block.top is not None:
            top = block.top.squeeze(-1)
            log_total = torch.where(is_swallowed(top) & (log_total < _SAFE_FLOOR / 2), top, log_total)
        return found[0], log_total, *(found[2:] if block.dropout else ())

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        output = results[0].transpose(1, 2).contiguous().transpose(1, 2)  # the kernel takes this layout for granted
        log_total, padding = results[1], 0 if torch.version.hip else -output.shape[2] % 32
        if block.top is not None:
            top = block.top.squeeze(-1)
            moved = torch.full_like(log_total, _SAFE_FLOOR).masked_fill_(log_total > top, math.inf)
            log_total = torch.where(is_swallowed(top), moved, log_total)
        saved = output, F.pad(log_total, (0, padding), value=math.inf).contiguous(), *_random_state(results)
        options = block.dropout, [True, True, True, of_bias], block.causal
        of_query, *of_pairs, of_scores = _aten._scaled_dot_product_efficient_attention_backward(
            gradient, *self._operands(block), *saved, *options, scale=block.scale
        )
        if (heads := block.key.shape[1]) < block.query.shape[1]:
            of_pairs = [x.unflatten(1, (heads, -1)).sum(2) for x in of_pairs]
        return of_query, *of_pairs, *[of_scores] * of_bias


def _preferred(call: Any) -> SDPBackend:
    """The backend that PyTorch would take. It must have one."""
    options = {"dropout_p": call.dropout, "enable_gqa": call.enable_gqa}
    return SDPBackend(torch._fused_sdp_choice(call.query, call.key, call.value, **options))


def cuda_kernel(block: Block, bias_dtype: torch.dtype | None, is_regular: bool = False) -> Kernel | None:
    """cuDNN serves only `is_regular` calls, whose tiles have no bias and the same shapes in each batch."""
    query, key, value = block[:3]
    if query.shape[3] % 8 or value.shape[3] % 8:
        return None  # `scaled_dot_product_attention` would pad them
    if (query.dtype, bias_dtype) == (torch.float16, torch.float32):
        return None  # the kernel takes a bias in the dtype of the queries, whose range is too small

    def call_with(group: int) -> Any:
        shapes = ((1, heads, _FEWEST_FOR_CUDNN, x.shape[3]) for heads, x in ((group, query), (1, key), (1, value)))
        tensors = [query.new_empty(shape).requires_grad_() for shape in shapes]
        return cuda.SDPAParams(tensors[0], tensors[1], tensors[2], None, block.dropout, False, group > 1)

    # Some head sizes have a forward but no backward, which PyTorch tests only where a gradient is wanted.
    with torch.inference_mode(False), torch.enable_grad(), switching:
        call, grouped = call_with(1), call_with(2 if query.shape[1] > key.shape[1] else 1)
        on_cudnn = is_regular and cuda.can_use_cudnn_attention(grouped)
        on_cudnn = on_cudnn and _preferred(grouped) == SDPBackend.CUDNN_ATTENTION
        # A user who asks for cuDNN alone is served better by another fused kernel than by none, where it cannot run.
        wants_cudnn = cuda.cudnn_sdp_enabled() and not any(is_on() for is_on, _ in SWITCHES.values())
        with allowing(*(("flash", "efficient") if wants_cudnn else ())):
            other: Kernel | None = CudaEfficient() if cuda.can_use_efficient_attention(call) else None
            if bias_dtype is None and cuda.can_use_flash_attention(call):
                other = other if other and _preferred(grouped) == SDPBackend.EFFICIENT_ATTENTION else CudaFlash()
    return Cudnn(other) if on_cudnn and other else other

"""PyTorch's fused attention kernels, behind one convention.

Tensors are [batch, heads, length, features]. There may be fewer heads of keys and values than of queries. The
log-sum-exp is [batch, heads, queries]. A row is *blind* if all its scores are -inf; its output is zero. A causal call
is square, since the kernels align a rectangle's diagonal differently. CUDA's kernels have only run as stand-ins.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.distributed.tensor import DTensor

_aten = torch.ops.aten
_switching = threading.RLock()  # the switches of `sdpa_kernel` belong to the whole process
_SWITCHES: dict[str, tuple[Callable[[], bool], Callable[[bool], object]]] = {
    "math": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "flash": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
}
_SAFE_FLOOR = -(2.0**126)  # float32 can multiply this by log2(e) and divide it again, and get the same bits


# A context in which neither a subclass nor a mode sees calls.
without_overrides: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction


class Lengths(NamedTuple):
    """The numbers of queries and of keys in documents that follow each other, and see nothing of each other."""

    queries: Sequence[int]
    keys: Sequence[int]


class Block(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # it has four dims, and broadcasts
    causal: bool
    scale: float
    dropout: float
    top: Tensor | None = None  # the largest of each row of the bias, if that may hold more than 0 and -inf
    # The last two need a kernel that `takes_windows`. With lengths, the batch has one row.
    window: tuple[int, int] | None = None  # keys behind and ahead, or -1 for all; the last query is at the last key
    lengths: Lengths | None = None


def is_swallowed(top: Tensor) -> Tensor:
    """Whether a row's largest bias is finite, yet so low that adding a score to it changes nothing."""
    return (top < -2 / torch.finfo(torch.promote_types(top.dtype, torch.float32)).eps) & (top > -math.inf)


class Kernel(Protocol):
    hides_blind_rows: bool  # by giving them a log-sum-exp of 0, rather than -inf
    differentiates_bias: bool
    takes_windows: bool

    def forward(self, block: Block) -> Sequence[Tensor]:
        """The output and the log-sum-exp, and then whatever repeats its dropout."""

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        """Of the query, the key, the value and perhaps the bias. The output and log-sum-exp are those of all keys."""


class CpuFlash:
    hides_blind_rows, differentiates_bias, takes_windows = True, False, False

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
    hides_blind_rows, differentiates_bias, takes_windows = False, False, False

    def forward(self, block: Block) -> Sequence[Tensor]:
        found = _aten._scaled_dot_product_flash_attention(*block[:3], block.dropout, block.causal, scale=block.scale)
        # The kernel marks blind rows with +inf. It does the same for rows with NaN, which their output shows.
        log_total = found[1].nan_to_num(math.nan, -math.inf, -math.inf)
        return found[0], log_total, *(found[6:8] if block.dropout else ())

    def backward(self, block: Block, gradient: Tensor, results: Sequence[Tensor], of_bias: bool) -> Sequence[Tensor]:
        lengths = None, None, block.query.shape[2], block.key.shape[2]
        rest = results[0], results[1].contiguous(), *lengths, block.dropout, block.causal, *_random_state(results)
        return tuple(_aten._scaled_dot_product_flash_attention_backward(gradient, *block[:3], *rest, scale=block.scale))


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


@contextmanager
def allowing(*backends: str) -> Iterator[None]:
    """Turn on these backends of `scaled_dot_product_attention`, whatever `sdpa_kernel` says."""
    with _switching:
        switches = [switch for is_on, switch in (_SWITCHES[name] for name in backends) if not is_on()]
        for switch in switches:
            switch(True)
        try:
            yield
        finally:
            for switch in switches:
                switch(False)


def cuda_kernel(block: Block, bias_dtype: torch.dtype | None, is_regular: bool = False) -> Kernel | None:
    query, key, value = block[:3]
    if query.shape[3] % 8 or value.shape[3] % 8:
        return None  # `scaled_dot_product_attention` would pad them
    if (query.dtype, bias_dtype) == (torch.float16, torch.float32):
        return None  # the kernel takes a bias in the dtype of the queries, whose range is too small
    # Some head sizes have a forward but no backward, which PyTorch tests only where a gradient is wanted.
    with torch.inference_mode(False), torch.enable_grad(), _switching:
        query, key, value = (x.new_empty((1, 1, 8, x.shape[3])).requires_grad_() for x in (query, key, value))
        call = cuda.SDPAParams(query, key, value, None, block.dropout, False, False)
        # Tiles never run on cuDNN. A user who asks for it alone is served better by another fused kernel than by none.
        wants_cudnn = cuda.cudnn_sdp_enabled() and not any(is_on() for is_on, _ in _SWITCHES.values())
        with allowing(*(("flash", "efficient") if wants_cudnn else ())):
            if bias_dtype is None and cuda.can_use_flash_attention(call):
                return CudaFlash()
            return CudaEfficient() if cuda.can_use_efficient_attention(call) else None


def fused_kernel(block: Block, bias_dtype: torch.dtype | None, is_regular: bool = False) -> Kernel | None:
    """A kernel that takes blocks like this, if there is one and `sdpa_kernel` allows it. Grad mode has no say."""
    query, _, value = block[:3]
    if query.is_cuda:
        return cuda_kernel(block, bias_dtype, is_regular)
    is_plain = not block.dropout and query.shape[3] == value.shape[3] > 0
    return CpuFlash() if (query.is_cpu or query.is_meta) and is_plain and cuda.flash_sdp_enabled() else None


def op_names(device: torch.device) -> list[str]:
    """The ATen ops of which one process would run one for the whole call."""
    kinds = ["flash_attention", "efficient_attention", "cudnn_attention"]
    return [f"_scaled_dot_product_{kind}" for kind in (["flash_attention_for_cpu"] if device.type == "cpu" else kinds)]


def is_context_parallel() -> bool:
    """Whether PyTorch's own `context_parallel` is at work. Its shards are in an order that only it knows."""
    return _aten._scaled_dot_product_flash_attention.default in DTensor._op_dispatcher._custom_op_handlers

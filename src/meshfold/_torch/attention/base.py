"""PyTorch's fused attention kernels, behind one convention.

Tensors are [batch, heads, length, features]. There may be fewer heads of keys and values than of queries. The
log-sum-exp is [batch, heads, queries]. A row is *blind* if all its scores are -inf; its output is zero. A causal call
is square, since the kernels align a rectangle's diagonal differently.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.backends import cuda

_aten = torch.ops.aten
switching = threading.RLock()  # the switches of `sdpa_kernel` belong to the whole process
SWITCHES: dict[str, tuple[Callable[[], bool], Callable[[bool], object]]] = {
    "math": (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    "flash": (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    "efficient": (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
}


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


@contextmanager
def allowing(*backends: str) -> Iterator[None]:
    """Turn on these backends of `scaled_dot_product_attention`, whatever `sdpa_kernel` says."""
    with switching:
        switches = [switch for is_on, switch in (SWITCHES[name] for name in backends) if not is_on()]
        for switch in switches:
            switch(True)
        try:
            yield
        finally:
            for switch in switches:
                switch(False)

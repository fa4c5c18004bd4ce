"""fla's and mamba_ssm's kernels, for one rank's part of a linear recurrence.

Each function here gets a rank's operands. It gives the kernel if its library is installed and suits them.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from meshfold.ops.recurrent.linear import Kernel

DEVICES = frozenset({"cuda"})
_HALVES = torch.bfloat16, torch.float16
_LARGEST_STATE = 256  # features of a key, in both libraries
_MAMBA2_CHUNK = 256


@cache
def _imported(module: str, name: str) -> Kernel | None:
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, gate: Tensor, *others: Any) -> Kernel | None:
    suits = query.dtype == key.dtype == value.dtype in _HALVES and key.shape[3] <= _LARGEST_STATE
    place = ("fla.ops.kda", "chunk_kda") if gate.ndim == 4 else ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
    if not (suits and value.device.type in DEVICES and (found := _imported(*place))):
        return None

    def kernel(*tensors: Tensor, gate: Tensor, beta: Tensor, normalize: bool, **options: Any) -> Any:
        return found(*tensors, g=gate, beta=beta, output_final_state=True, use_qk_l2norm_in_kernel=normalize, **options)

    return kernel


def _mamba2(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None) -> Kernel | None:
    suits = x.dtype == B.dtype == C.dtype and torch.float64 not in (x.dtype, dt.dtype, A.dtype)
    place = "mamba_ssm.ops.triton.ssd_combined", "mamba_chunk_scan_combined"
    if not (suits and x.device.type in DEVICES and (found := _imported(*place))):
        return None

    def kernel(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None) -> Any:
        documents = None if starts is None else starts.cumsum(1, dtype=torch.int32)
        return found(x, dt, A.float(), B, C, _MAMBA2_CHUNK, seq_idx=documents, return_final_states=True)

    return kernel


def _mamba(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, starts: Tensor | None) -> Kernel | None:
    suits = starts is None and A.shape[1] <= _LARGEST_STATE and all(y.dtype != torch.float64 for y in (x, dt, A, B, C))
    place = "mamba_ssm.ops.selective_scan_interface", "selective_scan_fn"
    if not (suits and x.device.type in DEVICES and (found := _imported(*place))):
        return None
    return lambda x, dt, A, B, C: found(x.mT, dt.mT, A, B.mT, C.mT).mT


KERNELS: dict[str, Callable[..., Kernel | None]] = {
    "gated_delta_rule": _delta_rule,
    "mamba2_scan": _mamba2,
    "selective_scan": _mamba,
}

"""The dry runs of attention, which give PyTorch's own dtypes and errors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold._torch.attention import allowing
from meshfold.engine import arguments
from meshfold.engine.dry_run import DryRun, small_sizes
from meshfold.folds import compute_dtype
from meshfold.ops.sdpa.op import Form


def _shortened(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Numbers of queries, keys and features are only compared with each other, so a few of each show as much."""
    small = small_sizes(shape[-2:] for shape in shapes)
    return [[*shape[:-2], *(small[size] for size in shape[-2:])] for shape in shapes]


def _rehearse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """PyTorch's plain form checks the shapes, which its fused kernels do not. Single elements show all else."""
    tensors = query, key, value, attn_mask
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {dropout_p}")

    def attend(make: Callable[[Tensor], Tensor], causal: bool) -> Tensor:
        stand_ins: list[Any] = [x if x is None else make(x) for x in tensors]
        return F.scaled_dot_product_attention(*stand_ins, 0.0, causal, **options)  # type: ignore[call-arg]

    # No fused CUDA kernel takes single elements, and only the fused kernels take a mask beside `is_causal`.
    with allowing("math"):
        causal = is_causal and query.is_cpu
        result = attend(lambda x: x.new_zeros([1] * x.ndim, requires_grad=x.requires_grad), causal)
        attend(lambda x: torch.empty(x.shape, dtype=x.dtype if x.dtype == torch.bool else None, device="meta"), False)
    if key.shape[-2] != value.shape[-2]:
        raise RuntimeError(f"attention needs as many values as keys, got {value.shape[-2]} and {key.shape[-2]}")
    return result


def rehearse_in_tiles(form: Form, *tensors: Any) -> Sequence[Tensor]:
    query, key, value, sinks, mask, biases, tables = tensors
    result = _rehearse(query, key, value, mask, form.dropout, enable_gqa=True)
    if any(x.requires_grad for x in arguments.tensors_in(sinks, biases, tables)) and torch.is_grad_enabled():
        result = result.detach().requires_grad_()
    log_total = result.to(compute_dtype(result.dtype))
    return (result, log_total, log_total.detach()) if form.statistics else (result,)


AS_PYTORCH, IN_TILES = (DryRun(shapes=_shortened, stand_in=each) for each in (_rehearse, rehearse_in_tiles))

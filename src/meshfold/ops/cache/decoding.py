"""Attention of a few plain queries to a cache that is sharded by position.

Each rank attends to its own keys, and one all-gather brings all ranks the states to merge. There is nothing to plan, so
a longer cache costs the host no more. The result is plain, and so is everything after it in the model.
"""

import math
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import hook, stack
from meshfold._torch.attention import Block
from meshfold.dtensor.boundary import communicator
from meshfold.engine.arguments import Args, Kwargs
from meshfold.folds import State, compute_dtype
from meshfold.folds.attention import Attention
from meshfold.mesh.comm.bytewise import from_bytes
from meshfold.mesh.comm.communicator import Communicator, mechanism
from meshfold.ops.cache.appended import Rows, append, is_traced, plain, rows_of
from meshfold.ops.cache.preallocated import write
from meshfold.ops.sdpa.states import state_of_block

_MOST_QUERIES = 128  # More are worth a plan, and tiles.


def _state(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> State:
    if not key.shape[2]:
        peak = query.new_full((*query.shape[:3], 1), -math.inf, dtype=compute_dtype(query.dtype))
        return query.new_zeros(*query.shape[:3], value.shape[3]), peak, torch.zeros_like(peak)
    bias, top = mask, None
    if mask is not None and mask.dtype == torch.bool:
        bias = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, -math.inf)
    elif mask is not None:
        bias, top = mask.contiguous(), mask.amax(-1, keepdim=True)
    query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
    block = Block(query, key, value, bias, False, scale, 0.0, top)
    return state_of_block(block)


def of_all_ranks(own: Tensor, comm: Communicator) -> Tensor:
    rows = own.contiguous().view(-1).view(torch.uint8)
    for mesh_dim in range(len(comm.shape)):
        rows = comm.all_gather(rows.reshape(-1), mesh_dim)
    return from_bytes(rows, (len(rows), rows.shape[1] // own.itemsize), own.dtype).reshape(-1, *own.shape)


@mechanism("fold (Attention)")
def _merged(state: State, has_bias: bool, comm: Communicator) -> Tensor:
    features = state[0].shape[3]
    if has_bias:
        states = of_all_ranks(torch.cat(state, 3), comm).split_with_sizes([features, 1, 1], 4)
        return Attention(state[0].dtype).merge_by_library(states)[0]
    # Only a huge bias needs the total beside the peak. Without it the merge takes half as many launches.
    own = torch.cat([state[0], state[1] + state[2].log()], 3)
    outputs, log_totals = of_all_ranks(own, comm).split_with_sizes([features, 1], 4)
    return (outputs * log_totals.clamp(min=torch.finfo(log_totals.dtype).min).softmax(0)).sum(0)


def _attend(query: Tensor, keys: Rows, values: Rows, mask: Tensor | None, scale: float | None) -> Tensor:
    (batch, heads, queries, features), groups = query.shape, keys.local.shape[1]
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, keys.end - keys.begin)
        mask = keys.take(mask, 3, keys.begin, keys.end)
    if mask is None or mask.shape[1:3] == (1, 1):  # Heads that share their keys then read them once.
        query = query.reshape(batch, groups, -1, features)
    state = _state(query, keys.local, values.local, mask, 1 / math.sqrt(features) if scale is None else scale)
    merged = _merged(state, mask is not None and mask.is_floating_point(), communicator(keys.mesh))
    return merged.to(query.dtype).reshape(batch, heads, queries, -1)


def _fit_together(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, allows_groups: bool) -> bool:
    """Any other call, a bad one included, takes the general way."""
    if query.ndim != 4 or not query.numel() or query.shape[2] > _MOST_QUERIES or not query.is_floating_point():
        return False
    if key.shape[:3] != value.shape[:3] or (query.shape[0], query.shape[3]) != (key.shape[0], key.shape[3]):
        return False
    if query.shape[1] % key.shape[1] if allows_groups else query.shape[1] != key.shape[1]:
        return False
    if mask is None:
        return query.device == key.device
    scores = (*query.shape[:3], key.shape[2])
    broadcasts = 2 <= mask.ndim <= 4 and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False))
    return broadcasts and query.device == key.device == mask.device


def _autocast(x: Tensor) -> Tensor:
    is_cast = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _decode(
    query: Any,
    key: DTensor,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    query, mask = plain(query), plain(attn_mask)
    if query is None or dropout_p or is_causal or (mask is None) != (attn_mask is None):
        return NotImplemented
    if not (
        (keys := rows_of(key)) and (values := rows_of(value)) and _fit_together(query, key, value, mask, enable_gqa)
    ):
        return NotImplemented
    if not keys.lies_like(values):
        return NotImplemented
    is_autocast = not query.is_meta and torch.is_autocast_enabled(query.device.type)
    if is_autocast:
        query, mask = _autocast(query), mask if mask is None else _autocast(mask)
        keys, values = (each._replace(local=_autocast(each.local)) for each in (keys, values))
    is_mask_fit = mask is None or mask.dtype in (torch.bool, query.dtype)
    if not (is_mask_fit and query.dtype == keys.local.dtype == values.local.dtype):
        return NotImplemented
    with torch.autocast(query.device.type, enabled=False) if is_autocast else nullcontext():
        return _attend(query, keys, values, mask, scale)


@stack.entrance
def _attention(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if type(args[1] if len(args) > 1 else kwargs.get("key")) is not DTensor or is_traced():
        return NotImplemented
    with hook.unhooked():
        return _decode(*args, **kwargs)


# For the forward of a model from `shard_input`. Elsewhere a call on a DTensor must give a DTensor.
CALLS: dict[hook.Function, hook.Handler] = {
    **dict.fromkeys([torch.cat, torch.concat, torch.concatenate], append),
    Tensor.index_copy_: write,
    F.scaled_dot_product_attention: _attention,
}

"""flash_attn's calls, and PyTorch's `varlen_attn`.

What meshfold's attention can express goes there. For the rest, such as capped scores, ALiBi or a log-sum-exp among the
results, the ranks exchange their tokens for heads, and each runs the kernel itself on whole sequences.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from meshfold import ops
from meshfold.adapters.kernels.packing import document_ids
from meshfold.extend.callables import Ruled
from meshfold.extend.interception import Handler, Stock
from meshfold.extend.rules import ruled

# Arguments that do not change the result.
_TUNING = frozenset({"deterministic", "is_grad_enabled", "num_splits", "pack_gqa", "sm_margin", "enable_gqa"}) | {
    f"max_{each}" for each in ("seqlen", "seqlen_q", "seqlen_k", "q", "k")
}
_ENDS = "cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seq_q", "cu_seq_k"
_FACTORS = "qkv", "q", "query", "kv", "k", "key", "v", "value"


def _factors(given: dict[str, Any]) -> list[Tensor]:
    """Queries, keys and values, however they were packed."""
    found = ((name, given[name]) for name in _FACTORS if name in given)
    return [each for name, x in found for each in (x.unbind(-3) if name.endswith("kv") else [x])]


def _by_our_attention(given: dict[str, Any]) -> Tensor | None:
    others = {name: x for name, x in given.items() if name not in {*_TUNING, *_ENDS, *_FACTORS}}
    scale, dropout = others.pop("softmax_scale", others.pop("scale", None)), others.pop("dropout_p", 0.0)
    left, right = others.pop("window_size", (-1, -1))
    causal = bool(others.pop("causal", False)) or right == 0
    if any(isinstance(x, Tensor) or x for x in others.values()) or not (causal or left == right):
        return None
    ends, window = [given[name] for name in _ENDS if name in given], left + 1 if left >= 0 else None
    query, key, value = ((x.unsqueeze(0) if ends else x).transpose(1, 2) for x in _factors(given))
    # With fewer queries than keys, flash_attn's masks start from the last key.
    causal &= bool(ends or window) or query.shape[2] > 1
    if (query.shape[2] != key.shape[2] and (causal or window or ends)) or (dropout and (window or ends)):
        return None
    if ends and not (ends[0] is ends[-1] or (ends[-1] is not None and torch.equal(ends[0], ends[-1]))):
        return None
    if dropout:
        found = F.scaled_dot_product_attention(query, key, value, None, dropout, causal, scale=scale, enable_gqa=True)
    else:
        ids = document_ids(ends[0], query.shape[2]) if ends and len(ends[0]) > 2 else None
        found = ops.attention(query, key, value, causal=causal, window=window, document_ids=ids, scale=scale)
    return found.transpose(1, 2).squeeze(0) if ends else found.transpose(1, 2)


@cache
def _by_heads(is_packed: bool, slopes: int) -> Ruled:
    """`slopes` is the number of dims that ALiBi's have."""
    batch, each = ("", "document") if is_packed else ("batch", "batch")
    terms = dict.fromkeys(("q", "query"), f"{batch} time head feature")
    terms |= dict.fromkeys(("k", "key"), f"{batch} past head feature")
    terms |= dict.fromkeys(("v", "value"), f"{batch} past head value")
    terms |= {"qkv": f"{batch} time part head feature", "kv": f"{batch} past part head feature"}
    terms |= dict.fromkeys(_ENDS, "end") | dict.fromkeys(("seqused_q", "seqused_k"), "document")
    terms |= {"alibi_slopes": f"{each} head" if slopes == 2 else "head"}
    inputs = ", ".join(f"{name}: {term}" for name, term in terms.items())
    outputs = f"{batch} time head value, {batch} head time, {batch} head rows columns"
    whole, exchange = "feature value part end document", {"time": "head", "past": "head"}
    return ruled("flash attention", f"{inputs} -> {outputs}", whole=whole, exchange=exchange)


def _by_the_kernel(kernel: Callable[[dict[str, Any]], Any], given: dict[str, Any]) -> Any:
    if functions := [name for name, x in given.items() if callable(x)]:
        raise NotImplementedError(f"flash attention on DTensors takes no {functions[0]}, which would get local indices")
    tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
    heads = next(tensors[name] for name in _FACTORS if name in tensors).shape[-2]
    for name in tensors.keys() & _FACTORS:
        if (groups := tensors[name].shape[-2]) != heads:
            tensors[name] = tensors[name].repeat_interleave(heads // groups, -2)

    def on_heads(**own: Tensor) -> Any:
        if not given.get("dropout_p"):
            return kernel(given | own)
        # The ranks' generators may be alike, but their heads must not drop the same scores.
        seed, device = int(torch.randint(2**62, ())) + dist.get_rank(), next(iter(own.values())).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            (torch.cuda if device.type == "cuda" else torch.default_generator).manual_seed(seed)
            return kernel(given | own)

    rule = _by_heads(not tensors.keys().isdisjoint(_ENDS), getattr(given.get("alibi_slopes"), "ndim", 1))
    return rule.run(on_heads, **tensors)


def _flash_attention(stock: Stock, *args: Any) -> Any:
    """Versions without `return_softmax` always give the log-sum-exp."""
    given = stock.arguments(args, {})
    found = _by_our_attention(given) if "return_softmax" in given else None
    return _by_the_kernel(lambda own: stock(*own.values()), given) if found is None else found


def _varlen_attention(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    given = stock.arguments(args, kwargs)
    heads, groups = given["query"].shape[1], given["key"].shape[-2]
    if heads != groups and not given.get("enable_gqa"):
        raise ValueError(f"varlen_attn needs enable_gqa=True for {heads} query heads and {groups} key heads")
    found = _by_our_attention(given)
    return _by_the_kernel(lambda own: stock(**own), given) if found is None else found


CLASSES: dict[tuple[str, str], Handler] = {
    (package, f"FlashAttn{varlen}{packed}Func"): _flash_attention
    for package in ("flash_attn", "flash_attn_3", "flash_attn_interface")
    for varlen in ("", "Varlen")
    for packed in ("", "KVPacked", "QKVPacked")
}
FUNCTIONS: dict[str, dict[str, Handler]] = {"torch.nn.attention.varlen": {"varlen_attn": _varlen_attention}}

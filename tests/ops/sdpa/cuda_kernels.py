"""CUDA's attention kernels for CPU tensors, with the conventions and demands that their source shows."""

import math

import torch
import torch.nn.functional as F
from torch.backends import cuda

from meshfold._torch import attention as adapter
from meshfold.ops.sdpa import tiles

_library = torch.library.Library("aten", "IMPL")
_LOG2_E = math.log2(math.e)
calls = []


def install(monkeypatch):
    """Tiles of CPU tensors choose among these kernels as CUDA's would, by what `sdpa_kernel` allows."""
    monkeypatch.setattr(tiles, "fused_kernel", adapter.cuda_kernel)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda call: cuda.flash_sdp_enabled())
    monkeypatch.setattr(cuda, "can_use_efficient_attention", lambda call: cuda.mem_efficient_sdp_enabled())
    calls.clear()


def _scores(query, key, bias, scale, diagonal):
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale + (0 if bias is None else bias)
    if diagonal is None:
        return scores
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), -math.inf)


def _seed(dropout):
    """Without dropout, the kernels leave it uninitialised."""
    return torch.randint(1 << 60, (2,)) if dropout else torch.full((2,), -1)


def _kept(scores, dropout, seed):
    if not dropout:
        return 1
    assert seed.shape == (2,) and seed[0] >= 0, "the seed is not one that a forward has drawn"
    return (torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed[0]))) >= dropout) / (1 - dropout)


def _forward(query, key, value, bias, scale, diagonal, dropout, seed):
    """The output, and the peak and total of each row. Both kernels work in powers of 2, and so may overflow."""
    scores = _scores(query, key, bias, scale, diagonal) * _LOG2_E
    peak = scores.amax(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
    weights = (scores - peak).exp2()
    total, values = weights.sum(-1, keepdim=True), value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    output = weights * _kept(scores, dropout, seed) @ values / total.where(total != 0, 1)
    return output, peak.squeeze(-1) / _LOG2_E, total.squeeze(-1)


def _backward(gradient, query, key, value, bias, output, log_total, scale, diagonal, dropout, seed):
    group = query.shape[1] // key.shape[1]
    weights = (_scores(query, key, bias, scale, diagonal) - log_total[..., None]).exp()
    key, value, kept = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), _kept(weights, dropout, seed)
    of_scores = weights * (gradient @ value.mT * kept - (gradient * output).sum(-1, keepdim=True))
    of_pairs = of_scores.mT @ query * scale, (weights * kept).mT @ gradient
    return of_scores @ key * scale, *(x.unflatten(1, (-1, group)).sum(2) for x in of_pairs), of_scores


def flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale):
    calls.append("flash")
    diagonal, seed, nothing = key.shape[2] - query.shape[2] if causal else None, _seed(dropout), torch.empty(0)
    output, peak, total = _forward(query, key, value, None, scale, diagonal, dropout, seed)
    log_total = torch.where((total == 0) | total.isnan(), math.inf, peak + total.log())
    return output, log_total, nothing, nothing, query.shape[2], key.shape[2], seed, nothing, nothing


def flash_backward(gradient, query, key, value, output, log_total, *others, scale):
    calls.append("flash backward")
    _, _, queries, keys, dropout, causal, seed, _ = others
    assert (queries, keys) == (query.shape[2], key.shape[2]) and log_total.is_contiguous()
    diagonal = keys - queries if causal else None
    return _backward(gradient, query, key, value, None, output, log_total, scale, diagonal, dropout, seed)[:3]


def _check_efficient(query, key, bias):
    assert query.shape[1] == key.shape[1]
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.stride(3)) == ((*query.shape[:3], key.shape[2]), query.dtype, 1)
        assert not any(each % 8 for each in (*bias.stride()[:3], bias.storage_offset()))


def efficient(query, key, value, bias, wants_log_total, dropout=0.0, causal=False, *, scale):
    calls.append("efficient")
    _check_efficient(query, key, bias)
    seed = _seed(dropout)
    output, peak, total = _forward(query, key, value, bias, scale, 0 if causal else None, dropout, seed)
    log_total = peak + total.where(total != 0, 1).log()  # so a row of -inf gives 0
    return output, F.pad(log_total, (0, -query.shape[2] % 32), value=math.inf), seed, torch.empty(0)


def efficient_backward(gradient, query, key, value, bias, output, log_total, seed, offset, dropout, *others, scale):
    calls.append("efficient backward")
    _check_efficient(query, key, bias)
    assert log_total.shape[2] % 32 == 0 and output.transpose(1, 2).is_contiguous()
    log_total, diagonal = log_total[..., : query.shape[2]], 0 if len(others) > 1 and others[1] else None
    return _backward(gradient, query, key, value, bias, output, log_total, scale, diagonal, dropout, seed)


for _name, _kernels in (("flash", (flash, flash_backward)), ("efficient", (efficient, efficient_backward))):
    for _suffix, _kernel in zip(("", "_backward"), _kernels, strict=True):
        _library.impl(f"_scaled_dot_product_{_name}_attention{_suffix}", _kernel, "CPU")

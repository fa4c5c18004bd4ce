"""CUDA's attention kernels for CPU tensors, with the conventions and demands that their source shows."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from meshfold._torch.attention import cuda as adapter
from meshfold.ops.sdpa import tiles

_library = torch.library.Library("aten", "IMPL")
_LOG2_E = math.log2(math.e)
calls = []


def install(monkeypatch):
    """Tiles of CPU tensors choose among these kernels as CUDA's would, by what `sdpa_kernel` allows."""
    monkeypatch.setattr(tiles, "fused_kernel", adapter.cuda_kernel)
    monkeypatch.setattr(cuda, "can_use_flash_attention", lambda call: cuda.flash_sdp_enabled())
    monkeypatch.setattr(cuda, "can_use_efficient_attention", lambda call: cuda.mem_efficient_sdp_enabled())
    monkeypatch.setattr(cuda, "can_use_cudnn_attention", lambda call: cuda.cudnn_sdp_enabled())
    monkeypatch.setattr(adapter, "_preferred", _preferred_on_hopper)
    monkeypatch.setattr(adapter, "_FEWEST_FOR_CUDNN", 2)
    calls.clear()


def _preferred_on_hopper(call):
    if cuda.cudnn_sdp_enabled():
        return SDPBackend.CUDNN_ATTENTION
    return SDPBackend.FLASH_ATTENTION if cuda.flash_sdp_enabled() else SDPBackend.EFFICIENT_ATTENTION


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


def _window_bias(query, key, starts, longest, behind, ahead):
    """Each document's last query stands at its last key. A window as wide as the most keys counts as none."""
    assert all(x is None or (x.dtype == torch.int32 and x[0] == 0 and x.is_contiguous()) for x in starts)
    ends = [[0, x.shape[2]] if own is None else own.tolist() for x, own in zip((query, key), starts, strict=True)]
    behind, ahead = (-1 if each >= longest else each for each in (behind, ahead))
    behind, ahead = (longest if each < 0 <= max(behind, ahead) else each for each in (behind, ahead))
    bias = query.new_full((query.shape[2], key.shape[2]), -math.inf)
    for own, seen in zip(*map(itertools.pairwise, ends), strict=True):
        distance = torch.arange(*seen) - seen[1] - (torch.arange(*own)[:, None] - own[1])
        bias[slice(*own), slice(*seen)].masked_fill_((distance >= -behind) & (distance <= ahead) | (ahead < 0), 0)
    return bias


def _heads_first(*tensors):
    return [x.transpose(0, 1)[None] if x.ndim == 3 else x.transpose(1, 2) for x in tensors]


def _positions_first(like, *tensors):
    return [x[0].transpose(0, 1) if like.ndim == 3 else x.transpose(1, 2) for x in tensors]


def inner_flash(query, key, value, *others, scale, window_size_left, window_size_right):
    *starts, _, longest, dropout, causal, _ = others
    calls.append("flash with a window" if starts[0] is None else "flash with documents")
    assert not causal and query.ndim == (4 if starts[0] is None else 3)
    tensors, seed = _heads_first(query, key, value), _seed(dropout)
    bias = _window_bias(*tensors[:2], starts, longest, window_size_left, window_size_right)
    output, peak, total = _forward(*tensors, bias, scale, None, dropout, seed)
    log_total = (peak + total.log()).contiguous()
    return *_positions_first(query, output), log_total[0] if query.ndim == 3 else log_total, seed, seed, torch.empty(0)


def inner_flash_backward(gradient, query, key, value, output, log_total, *others, scale, **window):
    *starts, _, longest, dropout, _, seed, _ = others
    assert log_total.is_contiguous() and log_total.ndim == query.ndim - 1
    *tensors, output = _heads_first(gradient, query, key, value, output)
    bias = _window_bias(*tensors[1:3], starts, longest, window["window_size_left"], window["window_size_right"])
    return tuple(_positions_first(query, *_backward(*tensors, bias, output, log_total, scale, None, dropout, seed)[:3]))


def cudnn(query, key, value, bias, wants_log_total, dropout=0.0, causal=False, *, scale):
    calls.append("cudnn")
    assert bias is None and wants_log_total and key.shape[2] > 1
    seed, nothing = _seed(dropout), torch.empty(0)
    output, peak, total = _forward(query, key, value, None, scale, 0 if causal else None, dropout, seed)
    log_total = (peak + total.where(total != 0, 1).log())[..., None]
    return output, log_total, nothing, nothing, query.shape[2], key.shape[2], seed, nothing, nothing


def cudnn_backward(gradient, query, key, value, output, log_total, seed, offset, bias, *others, scale):
    calls.append("cudnn backward")
    _, _, queries, keys, dropout, causal = others
    assert (queries, keys, bias) == (query.shape[2], key.shape[2], None)
    assert log_total.shape == (*query.shape[:3], 1) and log_total.is_contiguous()
    assert all(size == 1 or a == b for size, a, b in zip(output.shape, gradient.stride(), output.stride(), strict=True))
    saved = None, output, log_total[..., 0], scale, 0 if causal else None, dropout, seed
    return _backward(gradient, query, key, value, *saved)[:3]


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


for _name, _forward_kernel, _backward_kernel in (
    ("flash", flash, flash_backward),
    ("efficient", efficient, efficient_backward),
    ("cudnn", cudnn, cudnn_backward),
):
    _library.impl(f"_scaled_dot_product_{_name}_attention", _forward_kernel, "CPU")
    _library.impl(f"_scaled_dot_product_{_name}_attention_backward", _backward_kernel, "CPU")
_library.impl("_flash_attention_forward", inner_flash, "CPU")
_library.impl("_flash_attention_backward", inner_flash_backward, "CPU")

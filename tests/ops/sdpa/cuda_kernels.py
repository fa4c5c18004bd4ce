"""CUDA's attention kernels for CPU tensors, with the conventions and demands that their source shows."""

import math

import torch
import torch.nn.functional as F

_library = torch.library.Library("aten", "IMPL")
calls = []


def _scores(query, key, bias, scale, diagonal):
    scores = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT * scale + (0 if bias is None else bias)
    if diagonal is None:
        return scores
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), -math.inf)


def _forward(query, key, value, bias, scale, diagonal):
    scores = _scores(query, key, bias, scale, diagonal)
    log_total = scores.logsumexp(-1).nan_to_num(neginf=0)  # so a masked row gives 0
    values = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    return (scores - log_total[..., None]).exp() @ values, log_total


def _backward(gradient, query, key, value, bias, output, log_total, scale, diagonal):
    group = query.shape[1] // key.shape[1]
    weights = (_scores(query, key, bias, scale, diagonal) - log_total[..., None]).exp()
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    of_scores = weights * (gradient @ value.mT - (gradient * output).sum(-1, keepdim=True))
    shared = (x.unflatten(1, (-1, group)).sum(2) for x in (of_scores.mT @ query * scale, weights.mT @ gradient))
    return of_scores @ key * scale, *shared, of_scores


def flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale):
    calls.append("flash")
    found = _forward(query, key, value, None, scale, key.shape[2] - query.shape[2] if causal else None)
    return *found, *[torch.empty(0)] * 2, query.shape[2], key.shape[2], *[torch.empty(0)] * 3


def flash_backward(gradient, query, key, value, output, log_total, *others, scale):
    _, _, queries, keys, _, causal, _, _ = others
    assert (queries, keys) == (query.shape[2], key.shape[2]) and log_total.is_contiguous()
    return _backward(gradient, query, key, value, None, output, log_total, scale, keys - queries if causal else None)[
        :3
    ]


def _check_efficient(query, key, bias):
    assert query.shape[1] == key.shape[1]
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.stride(3)) == ((*query.shape[:3], key.shape[2]), query.dtype, 1)
        assert not any(each % 8 for each in (*bias.stride()[:3], bias.storage_offset()))


def efficient(query, key, value, bias, wants_log_total, dropout=0.0, causal=False, *, scale):
    calls.append("efficient")
    _check_efficient(query, key, bias)
    output, log_total = _forward(query, key, value, bias, scale, 0 if causal else None)
    return output, F.pad(log_total, (0, -query.shape[2] % 32), value=math.inf), torch.empty(0), torch.empty(0)


def efficient_backward(gradient, query, key, value, bias, output, log_total, *others, scale):
    _check_efficient(query, key, bias)
    assert log_total.shape[2] % 32 == 0 and output.transpose(1, 2).is_contiguous()
    diagonal = 0 if len(others) > 4 and others[4] else None
    return _backward(gradient, query, key, value, bias, output, log_total[..., : query.shape[2]], scale, diagonal)


for _name, _kernels in (("flash", (flash, flash_backward)), ("efficient", (efficient, efficient_backward))):
    for _suffix, _kernel in zip(("", "_backward"), _kernels, strict=True):
        _library.impl(f"_scaled_dot_product_{_name}_attention{_suffix}", _kernel, "CPU")

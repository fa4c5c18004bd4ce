"""Masks and eager attention as models write them. Each is an ordinary PyTorch function."""

import math

import torch
import torch.nn.functional as F
from torch import nn

LOWEST = torch.finfo(torch.float64).min


class Running(nn.Module):
    """A model that is just a function, so that `shard_input` can run it."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def grid(ids):
    """`ids` has a document for each token, and 0 for padding."""
    places = torch.arange(ids.shape[1], device=ids.device)
    return places[None, None, :, None], places[None, None, None, :]


def causal(ids):
    rows, columns = grid(ids)
    return columns <= rows


def padded(ids):
    return causal(ids) & (ids > 0)[:, None, None, :]


def packed(ids):
    return causal(ids) & (ids[:, None, :, None] == ids[:, None, None, :])


def windowed(ids):
    rows, columns = grid(ids)
    return (rows - columns).abs() <= ids.shape[1] // 5


def chunked(ids):
    rows, columns = grid(ids)
    return (rows // (ids.shape[1] // 4) == columns // (ids.shape[1] // 4)) & causal(ids)


def dilated(ids):
    rows, columns = grid(ids)
    return (rows - columns) % 3 == 0


def with_prefix(ids):
    return causal(ids) | (grid(ids)[1] < 7)


def as_floats(mask):
    return torch.where(mask, torch.zeros((), dtype=torch.float64, device=mask.device), LOWEST)


def alibi(ids):
    rows, columns = grid(ids)
    slopes = 0.5 ** torch.arange(1.0, 5, dtype=torch.float64).view(4, 1, 1)
    return (slopes * (columns - rows)).masked_fill(columns > rows, -math.inf)


def expanded(ids):
    """Padding alone."""
    shown = (ids > 0)[:, None, None, :].expand(-1, 1, ids.shape[1], -1).double()
    return (1 - shown) * LOWEST


def mapped(ids):
    def sees(row, query, key):
        return (key <= query) & (ids[row[None], query[None]] == ids[row[None], key[None]])[0]

    for dims in (None, None, 0), (None, 0, None), (0, None, None):
        sees = torch.vmap(sees, dims)
    places = torch.arange(ids.shape[1])
    return sees(torch.arange(len(ids)), places, places)[:, None]


def written(ids):
    """As older models do it, with writes to a box of a clone."""
    length = ids.shape[1]
    mask = torch.full((length, length), LOWEST, dtype=torch.float64).triu(1)
    mask = mask[None, None].expand(len(ids), 1, -1, -1).clone()
    seen = mask[..., :-3] + (ids > 0)[:, None, None, :-3]
    mask[..., :-3] = mask[..., :-3].masked_fill(seen == 0, LOWEST)
    return mask.mul(~torch.all(mask == LOWEST, -1, keepdim=True))


def filled_in_place(ids):
    length = ids.shape[1]
    mask, places = torch.full((length, length), -math.inf, dtype=torch.float64), torch.arange(length)
    mask.masked_fill_(places < (places + 1).view(length, 1), 0)
    return mask


def in_blocks(ids):
    length = ids.shape[1]
    mask = torch.zeros(1, length, length, dtype=torch.bool)
    for start in range(0, length, length // 18):
        mask[..., start : start + length // 18, start : start + length // 18] = True
    return mask


def by_subscripts(ids):
    mask = as_floats(causal(ids))
    mask[..., ~windowed(ids)[0, 0]] = LOWEST
    mask[0, 0, 3][torch.tensor([1, 5])] = torch.tensor([2.0, 3]).double()
    return mask


def with_memory(ids):
    return torch.cat([(ids > 0)[:, None, :, None].expand(-1, -1, -1, 5) | True, packed(ids)[..., 5:]], -1)


def with_own_key(ids):
    return padded(ids) | torch.eye(ids.shape[1], dtype=torch.bool)


def for_each_head(ids):
    return torch.stack([causal(ids)[0, 0].fill_diagonal_(False), windowed(ids)[0, 0]]).repeat_interleave(2, 0)


MASKS = [causal, padded, packed, windowed, chunked, dilated, with_prefix, alibi, expanded, mapped, with_memory]
MASKS += [written, filled_in_place, in_blocks, by_subscripts]
MASKS += [with_own_key, for_each_head]


def documents(length):
    """Two rows, of which one is padded on the left and one on the right."""
    ids = torch.arange(length).expand(2, -1) * torch.tensor([[3], [5]]) // length + 1
    ids[0, : length // 6], ids[1, -length // 4 :] = 0, 0
    return ids


def repeated(x, count=2):
    return x[:, :, None].expand(-1, -1, count, -1, -1).reshape(len(x), -1, *x.shape[2:])


# Each of these takes queries, keys and values with 4, 2 and 2 heads, `ids`, and a learned table of shape [9, 4].


def plain(q, k, v, ids, table):
    scores = q @ repeated(k).transpose(2, 3) * 0.5 + as_floats(padded(ids))
    return F.dropout(F.softmax(scores, -1, dtype=torch.float64), 0.0) @ repeated(v)


def capped(q, k, v, ids, table):
    scores = torch.tanh(q @ k.repeat_interleave(2, 1).mT / 2) * 2
    return (scores + as_floats(packed(ids))).softmax(-1) @ v.repeat_interleave(2, 1)


def with_sinks(q, k, v, ids, table):
    scores = q @ repeated(k).mT + as_floats(padded(ids))
    both = torch.cat([scores, table[0].view(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(v)


def learned_bias(ids, table):
    rows, columns = grid(ids)
    return F.embedding((columns - rows)[0, 0].clamp(-4, 4) + 4, table).permute(2, 0, 1)[None]


def with_learned_bias(q, k, v, ids, table):
    scores = q @ repeated(k).mT
    scores += learned_bias(ids, table) + as_floats(windowed(ids))
    return scores.softmax(-1) @ repeated(v)


def with_learned_slopes(q, k, v, ids, table):
    rows, columns = grid(ids)
    return (q @ repeated(k).mT - table[0].view(4, 1, 1) * (rows - columns).abs()).softmax(-1) @ repeated(v)


def filled(q, k, v, ids, table):
    """Some queries see nothing, and pass no gradient."""
    return (q @ repeated(k).mT).masked_fill(~padded(ids), LOWEST).softmax(-1) @ repeated(v)


def merged_heads(q, k, v, ids, table):
    q, k, v = (x.flatten(0, 1) for x in (q, repeated(k), repeated(v)))
    ramp = (table.detach()[1, :, None, None] * grid(ids)[1][0]).repeat(2, 1, 1)
    scores = ramp.baddbmm(q, k.transpose(1, 2), beta=0.1, alpha=0.5)
    scores = (scores.view(2, 4, *scores.shape[1:]) + as_floats(packed(ids))).view(scores.shape)
    return torch.bmm(torch.max(scores, torch.tensor(LOWEST, dtype=torch.float64)).softmax(-1), v)


def by_einsum(q, k, v, ids, table):
    q, k, v = (x.transpose(1, 2) for x in (q, repeated(k), repeated(v)))
    scores = torch.where(causal(ids), torch.einsum("bqhd,bkhd->bhqk", q, k), -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def in_groups(q, k, v, ids, table):
    return (q.unflatten(1, (2, 2)) @ k[:, :, None].mT).softmax(-1) @ v[:, :, None]


def one_head(q, k, v, ids, table):
    return (q[0, 0] @ k[0, 0].T).softmax(1) @ v[0, 0]


def with_log_totals(q, k, v, ids, table):
    scores = q @ repeated(k).mT + as_floats(packed(ids))
    return scores.softmax(-1) @ repeated(v) * (scores.logsumexp(-1) - table[0].view(4, 1)).sigmoid()[..., None]


def fused_with_learned_bias(q, k, v, ids, table):
    mask = torch.where(padded(ids), learned_bias(ids, table), LOWEST).contiguous()
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)


def zeroed_again(q, k, v, ids, table):
    hidden = ~padded(ids)
    return (q @ repeated(k).mT).masked_fill(hidden, LOWEST).softmax(-1).masked_fill(hidden, 0) @ repeated(v)


def with_gate_for_each_key(q, k, v, ids, table):
    gates = q.sum(-1)[:, :, None].expand(-1, -1, q.shape[2], -1)
    return F.scaled_dot_product_attention(q, repeated(k), repeated(v), gates.masked_fill(~packed(ids), LOWEST))


def in_a_module(q, k, v, ids, table):
    """PyTorch's own function, which returns the mean of the weights unless it is told not to."""
    x, weight = q[:, 0].transpose(0, 1), table.repeat(2, 1)[:12]
    options = {"attn_mask": ~windowed(ids)[0, 0], "key_padding_mask": ids == 9, "need_weights": False}
    return F.multi_head_attention_forward(
        x, x, x, 4, 2, weight, None, None, None, False, 0, table[:4], None, **options
    )[0]


def fused_in_three_dims(q, k, v, ids, table):
    return F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], packed(ids)[:, 0])


def fused_with_one_key_head(q, k, v, ids, table):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], packed(ids))


def written_out(q, k, v, ids, table):
    scores = q @ repeated(k).mT
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True) @ repeated(v)


def with_factors_for_rows(q, k, v, ids, table):
    weights = (q @ repeated(k).mT).masked_fill(~padded(ids), -math.inf).softmax(-1).nan_to_num()
    return (table[0].view(4, 1, 1) * weights).masked_fill((ids == 2)[:, None, :, None], 0) / 3 @ repeated(v)


def straight_through(q, k, v, ids, table):
    scores = q @ repeated(k).mT
    return (scores + (scores.round() - scores).detach()).softmax(-1) @ repeated(v)


def with_dropped_mean(q, k, v, ids, table):
    x, weight = q[:, 0].transpose(0, 1), table.repeat(2, 1)[:12]
    return F.multi_head_attention_forward(x, x, x, 4, 2, weight, None, None, None, False, 0, table[:4], None)[0]


ATTENTIONS = [plain, capped, with_sinks, with_learned_bias, with_learned_slopes, filled, merged_heads, by_einsum]
ATTENTIONS += [in_groups, one_head, with_log_totals, fused_with_learned_bias, zeroed_again, with_gate_for_each_key]
ATTENTIONS += [in_a_module, fused_in_three_dims]
ATTENTIONS += [fused_with_one_key_head, written_out, with_factors_for_rows, straight_through, with_dropped_mean]

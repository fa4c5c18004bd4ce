"""A cache to which plain rows are appended behaves like one process's, whatever is done to it."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import S, exhaustive_except, may_gather, on
from torch.distributed.tensor import DTensor, distribute_tensor

import meshfold
from meshfold._scope import Scope
from meshfold.model.scope import Listening
from meshfold.tools.meter import Meter


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).clone()


def in_forward(mesh, function, *caches):
    sharded = [distribute_tensor(x.clone(), mesh, [S(2)] * mesh.ndim, src_data_rank=None) for x in caches]
    with Scope(mesh, False, Listening).entered(), torch.no_grad():
        return function(*sharded)


@pytest.fixture
def ranks(ranks):
    with meshfold.enabled(replicate_plain=True):
        yield ranks


def program(seed, first):
    """Later steps also go back to earlier tensors, which share memory with newer ones."""
    chance, made, seen = random.Random(seed), [first], []
    for step in range(14):
        x = made[-1] if chance.random() < 0.7 else chance.choice(made)
        batch, _, length, _ = x.shape
        kind = chance.choices(["append", "window", "beams", "attend", "write", "read"], [6, 3, 1, 4, 1, 1])[0]
        if kind == "append":
            made.append(torch.cat([x, noise(batch, 2, chance.choice([0, 1, 1, 1, 3, 140]), 4, seed=step)], dim=-2))
        elif kind == "window":
            start = chance.randrange(length)
            made.append(x[:, :, start:] if chance.random() < 0.5 else x[..., : start + 1, :])
        elif kind == "beams":
            made.append(x.index_select(0, torch.tensor(chance.choices(range(batch), k=chance.randint(1, 3)))))
        elif kind == "attend":
            queries = chance.randint(1, 2)
            bias = noise(
                chance.choice([1, batch]), chance.choice([1, 4]), chance.choice([1, queries]), length, seed=step
            )
            lowest = torch.zeros_like(bias).masked_fill(bias < 1, torch.finfo(bias.dtype).min)
            mask = chance.choice([None, bias, bias > 1, lowest, bias[0, 0] > 0])
            seen.append(whole(F.scaled_dot_product_attention(noise(batch, 4, queries, 4), x, x, mask, enable_gqa=True)))
        elif kind == "write":
            x.mul_(2)
        else:
            seen.append(whole(x.sum(2)))
    return [*seen, *map(whole, made)]


@may_gather
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n > 4)) for n in range(60)])
def test_random_programs(ranks, seed):
    first, shape = noise(2, 2, [1, 5, 9][seed % 3], 4), [(4,), (2, 3)][seed % 2]
    for found in on(ranks, shape, lambda mesh: in_forward(mesh, lambda x: program(seed, x), first)):
        torch.testing.assert_close(found, program(seed, first.clone()))


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(len(x), 4, *x.shape[2:])


def scores_of(keys):
    hidden = torch.arange(keys.shape[2]) < torch.tensor([0, 4]).view(2, 1, 1, 1)  # It covers whole shards.
    return (noise(2, 4, 2, 4) @ repeated(keys).mT / 2).tanh().masked_fill(hidden, -torch.inf)


def with_sinks(keys, values):
    scores = torch.cat([scores_of(keys), noise(2, 4, 2, 1)], -1)
    weights = F.softmax(scores - scores.max(-1, keepdim=True).values, -1)[..., :-1]
    return F.dropout(weights, 0.1, training=False).float().double() @ repeated(values)


def with_merged_heads(keys, values):
    keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    scores = noise(4, 1, keys.shape[1]).baddbmm(batch1=noise(4, 1, 4), batch2=keys.mT, alpha=0.5)
    return torch.bmm(scores.view(2, 2, 1, -1).softmax(-1).view(4, 1, -1), values)


def latent(latents, shared):
    expanded = F.linear(latents[:, :1], noise(16, 4)).view(2, -1, 2, 8).transpose(1, 2)
    part, values = expanded.split([3, 5], -1)
    keys = expanded.new_empty(*part.shape[:3], 7)
    keys[..., :3].copy_(part)
    keys[..., 3:].copy_(shared[:, :1].expand(-1, 2, -1, -1))
    return F.scaled_dot_product_attention(noise(2, 2, 1, 11), torch.cat([keys, shared], -1), values)


ATTENTIONS = {
    "eager": lambda keys, values: scores_of(keys).softmax(-1) @ repeated(values),
    "a query that sees nothing": lambda keys, values: scores_of(keys).sub(torch.inf).softmax(-1) @ repeated(values),
    "sinks": with_sinks,
    "merged heads": with_merged_heads,
    "latent": latent,
}


def after_appending(function, *caches):
    return function(*(torch.cat([x, noise(2, 2, 3, 4, seed=n)], 2) for n, x in enumerate(caches)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_of_ones_own_takes_one_collective(ranks, name, mode):
    def decode(*caches):
        with mode(), Meter() as meter:
            result = after_appending(ATTENTIONS[name], *caches)
        return result, len(meter.transfers)

    for length in 2, 9:
        caches = noise(2, 2, length, 4, seed=5), noise(2, 2, length, 4, seed=6)
        for found, collectives in on(ranks, (4,), lambda mesh, caches=caches: in_forward(mesh, decode, *caches)):
            assert type(found) is torch.Tensor and collectives == 1
            torch.testing.assert_close(found, decode(*caches)[0], equal_nan=True, rtol=0, atol=1e-6)


def written_through_views(keys, values):
    doubled = keys * 2
    part, flat = doubled.transpose(1, 3)[:, 1:], doubled.flatten(0, 1)
    part.copy_(values.transpose(1, 3)[:, 1:])
    earlier = doubled + 1
    flat.copy_(values.flatten(0, 1).neg())
    keys[:, :1].copy_(values[:, 1:])
    return earlier, doubled, part, keys


def read_after_all(keys, values):
    scores = scores_of(keys)
    peak = scores.max(-1, keepdim=True)
    weights = (shifted := scores - peak.values).softmax(-1)
    part, result = weights[..., 1:], weights @ repeated(values)
    earlier = weights.float()
    part.mul_(2)
    return result, weights, earlier, *peak, shifted, part @ repeated(values)[:, :, 1:]


OTHER_USES = {
    "writes": written_through_views,
    "reads": read_after_all,
    "mixed positions": lambda keys, values: (keys.mT @ values, keys @ values.mT, (keys * 2).cumsum(2), keys.flatten()),
    "other lengths": lambda keys, values: (keys[:, :, 1:] * values[:, :, :-1], keys[:, :, :1] + values),
    "parts": lambda keys, values: (
        *keys.split(2, 2),
        *keys.unbind(1),
        keys[:, :1].squeeze(),
        keys.mT.exp().mT.view(-1),
    ),
    "a vector": lambda keys, values: (F.linear(keys, noise(4)), keys @ noise(4), noise(keys.shape[2]) @ values),
}


@may_gather
@pytest.mark.parametrize("mode", exhaustive_except([torch.no_grad, torch.inference_mode], torch.no_grad))
@pytest.mark.parametrize("name", OTHER_USES)
def test_other_uses_of_what_is_made_from_a_cache(ranks, name, mode):
    def use(*caches):
        with mode():
            return [*map(whole, after_appending(OTHER_USES[name], *caches))]

    caches = noise(2, 2, 5, 4, seed=5), noise(2, 2, 5, 4, seed=6)
    for found in on(ranks, (2, 3), lambda mesh: in_forward(mesh, use, *caches)):
        torch.testing.assert_close(found, use(*caches), rtol=0, atol=1e-6)


def test_traffic_does_not_grow_with_the_tokens_if_scores_need_the_usual_shards(ranks):
    def decode(cache):
        sent = []
        for _ in range(60):
            with Meter() as meter:
                cache = torch.cat([cache, noise(2, 2, 1, 4)], 2)
                (cache * 2).cumsum(2)
            sent.append(sum(each.sent for each in meter.transfers))
        return sent

    for sent in on(ranks, (3,), lambda mesh: in_forward(mesh, decode, noise(2, 2, 30, 4))):
        assert max(sent[30:]) <= max(sent[:30])


def test_appending_sends_nothing_and_spreads_the_rows(gloo):
    def decode(cache):
        with Meter() as appending:
            for step in range(60):
                cache = torch.cat([cache, torch.ones(1, 2, 10, 8) * step], 2)
        with Meter() as attending:
            result = F.scaled_dot_product_attention(torch.ones(1, 2, 1, 8), cache, cache)
        assert type(result) is torch.Tensor and (len(appending.transfers), len(attending.transfers)) == (0, 1)
        return appending.peak_bytes / (2 * 600 * 8 * 4)

    # While a buffer grows, the old one is still there.
    assert max(on(gloo, (4,), lambda mesh: in_forward(mesh, decode, torch.ones(1, 2, 10, 8)))) < 0.65


def test_bad_calls_raise_as_in_one_process(ranks):
    def misuse(cache):
        cache = torch.cat([cache, noise(2, 2, 1, 4)], 2)
        with pytest.raises(IndexError):
            cache.index_select(0, torch.tensor([2]))
        for call in (
            lambda: torch.cat([cache, noise(2, 3, 1, 4)], 2),
            lambda: F.scaled_dot_product_attention(noise(2, 2, 1, 5), cache, cache),
            lambda: F.scaled_dot_product_attention(noise(2, 2, 1, 4).float(), cache, cache),
            lambda: F.scaled_dot_product_attention(noise(2, 2, 1, 4), cache, cache, noise(1, 7)),
        ):
            with pytest.raises(RuntimeError):
                call()

    on(ranks, (4,), lambda mesh: in_forward(mesh, misuse, noise(2, 2, 2, 4)))


def test_a_gradient_takes_the_general_way(ranks):
    def gradient(cache):
        with torch.enable_grad():
            new = noise(1, 2, 1, 4).requires_grad_()
            cache = torch.cat([torch.cat([cache, noise(1, 2, 2, 4, seed=1)], 2), new], 2)
            return torch.autograd.grad(F.scaled_dot_product_attention(new, cache, cache).sum(), new)

    for found in on(ranks, (3,), lambda mesh: in_forward(mesh, gradient, noise(1, 2, 7, 4))):
        torch.testing.assert_close(found, gradient(noise(1, 2, 7, 4)))


@pytest.mark.parametrize("way", ["narrower values", "bfloat16", "autocast"])
def test_other_kernels_and_dtypes(ranks, way):
    def decode(keys, values):
        keys, values = (torch.cat([x, torch.ones(1, 2, 1, x.shape[3], dtype=x.dtype)], 2) for x in (keys, values))
        with torch.autocast("cpu", enabled=way == "autocast"):
            return F.scaled_dot_product_attention(noise(1, 2, 1, 8).to(keys.dtype), keys, values)

    dtype = torch.bfloat16 if way == "bfloat16" else torch.float32
    caches = noise(1, 2, 9, 8, seed=1).to(dtype), noise(1, 2, 9, 4 if way == "narrower values" else 8).to(dtype)
    for found in on(ranks, (4,), lambda mesh: in_forward(mesh, decode, *caches)):
        assert type(found) is torch.Tensor
        torch.testing.assert_close(found, decode(*caches), rtol=0, atol=1e-5 if way == "narrower values" else 2e-2)


@may_gather
def test_writes_to_a_cache_of_fixed_length(ranks):
    def fill(cache, prompt):
        start, seen = cache[:, :, 4:], []
        for positions, new in [
            (range(1, 6), prompt),
            ([8, 0, 2, 3, 1], prompt),
            *(([n], noise(1, 2, 1, 4)) for n in (0, 6)),
        ]:
            assert cache.index_copy_(2, torch.tensor(positions), new) is cache
            seen += [whole(cache), whole(start)]
        for position in (-1, 9):
            with pytest.raises(IndexError):
                cache.index_copy_(2, torch.tensor([position]), noise(1, 2, 1, 4))
        return seen

    given = noise(1, 2, 9, 4, seed=1), noise(1, 2, 5, 4, seed=2)
    for found in on(ranks, (4,), lambda mesh: in_forward(mesh, fill, *given)):
        torch.testing.assert_close(found, fill(*map(torch.clone, given)))

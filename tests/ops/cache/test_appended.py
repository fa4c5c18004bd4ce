"""A cache to which plain rows are appended behaves like one process's, whatever is done to it."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import S, may_gather, on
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

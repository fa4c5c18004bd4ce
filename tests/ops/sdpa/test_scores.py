"""Attention with masks that are read in tiles, with score functions and sinks, and with heads in stages."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, exhaustive_except, leaf, on, sent
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold.ops.sdpa import planning, tiles
from meshfold.ops.sdpa.attend import attend, attend_with_statistics
from meshfold.ops.sdpa.masks import survey
from meshfold.ops.sdpa.masks.base import Score
from meshfold.ops.sdpa.masks.given import Stored
from meshfold.tools.meter import Listener, Meter
from meshfold.tools.shards import distribute

LENGTH, LOWEST = 23, torch.finfo().min
QUERY, KEY = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
CAUSAL, DOCUMENT = KEY <= QUERY, torch.arange(6).repeat_interleave(torch.tensor([12, 1, 2, 2, 3, 3]))
PADDED = CAUSAL & (torch.tensor([0, 9]).view(2, 1, 1, 1) <= KEY)


def hiding(seen, low=LOWEST):
    return torch.zeros(seen.shape, dtype=torch.float64).masked_fill(~seen, low)


MASKS = {
    "packed": CAUSAL & (DOCUMENT[:, None] == DOCUMENT),
    "padded": PADDED,
    "padded with a finite number": hiding(PADDED),
    "sinks and a window": CAUSAL & ((QUERY - KEY < 3) | (KEY < 1)),
    "ALiBi": hiding(CAUSAL, -math.inf)
    + torch.rand(6, 1, 1, generator=torch.Generator().manual_seed(0)) * (KEY - QUERY),
}


@pytest.fixture
def small_tiles(monkeypatch):
    """So that short inputs are cut into many tiles, and idle ranks help."""
    monkeypatch.setattr(tiles, "_QUERIES", (4, 4))
    monkeypatch.setattr(tiles, "_ELEMENTS", (400, 400))
    monkeypatch.setattr(survey, "_SIDE", (4, 4))
    monkeypatch.setattr(planning, "BYTES_A_FLOP_TO_HELP", 0)


def force(monkeypatch, width, stages):
    """All calls take the ring, in teams of this width."""

    def ways(self, plan):
        return [planning.Way(plan, width, stages)] if plan.roles[-1] == planning.RING else []

    monkeypatch.setattr(planning.Planner, "_ways", ways)


def qkv(length=LENGTH, batch=2, heads=6, shared=2, features=4):
    return [leaf(batch, count, length, features) for count in (heads, shared, shared)]


def by_position(*tensors):
    return [(x, S(2)) for x in tensors]


def spelled_out(query, key, value, mask, steps=lambda scores: scores, sinks=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = steps(query @ key.mT / 2) + (mask if mask.is_floating_point() else hiding(mask, -math.inf))
    if sinks is not None:
        return torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ value
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0) @ value


def masked(mask, *tensors):
    return attend(*tensors, Stored(mask)) if isinstance(tensors[0], DTensor) else spelled_out(*tensors, mask)


def with_gradients(y, leaves):
    return y, *torch.autograd.grad(y.square().sum(), leaves)


@pytest.mark.parametrize("name", exhaustive_except(MASKS, "packed", "padded with a finite number"))
def test_masks_on_each_plan(ranks, small_tiles, name):
    call, tensors = partial(masked, MASKS[name]), qkv()
    for placements in ([S(2), S(2)], [S(0), S(2)], [S(2), S(1)]):
        agree(ranks, call, *((x, placements) for x in tensors), mesh=(2, 2))
    agree(ranks, call, (tensors[0], R), *by_position(*tensors[1:]), mesh=(3,))


@pytest.mark.parametrize("name", MASKS)
def test_masks_on_plain_tensors(small_tiles, name):
    tensors = qkv()
    found = with_gradients(attend(*tensors, Stored(MASKS[name])), tensors)
    torch.testing.assert_close(found, with_gradients(spelled_out(*tensors, MASKS[name]), tensors))


def capped(mask, query, key, value, bias, by_distance, sinks):
    """It has a bias for each pair, one for each head and distance, and sinks."""
    if not isinstance(query, DTensor):
        more = bias + by_distance[:, (QUERY - KEY).abs()]
        return spelled_out(query, key, value, mask, lambda scores: 3 * (scores / 3).tanh() + more, sinks)

    def steps(scores, tile, bias, by_distance):
        _, heads, queries, keys = tile.positions(scores.device)
        return 3 * (scores / 3).tanh() + bias + by_distance[heads, (queries - keys).abs()]

    return attend(query, key, value, Stored(mask), score=Score(steps, [bias], [by_distance]), sinks=sinks)


@pytest.mark.parametrize("name", exhaustive_except(MASKS, "padded with a finite number"))
def test_a_score_function_and_sinks(ranks, small_tiles, name):
    call, (query, *pairs) = partial(capped, MASKS[name]), qkv()
    bias, others = leaf(6, LENGTH, LENGTH), [(leaf(6, LENGTH), R), (leaf(6, 1, 1), R)]
    agree(ranks, call, *by_position(query, *pairs), (bias, S(1)), *others, mesh=(3,))
    agree(ranks, call, (query, R), *by_position(*pairs), (bias, R), *others, mesh=(2,))
    agree(ranks, call, *((x, S(1)) for x in (query, *pairs)), (bias, R), *others, mesh=(2,))


def test_second_gradient_of_a_score_function(ranks, small_tiles):
    others = [(leaf(LENGTH), R), (leaf(6, LENGTH), R), (leaf(6, 1, 1), R)]
    call = partial(capped, MASKS["packed"])
    agree(ranks, lambda *args: call(*args).square(), *by_position(*qkv(batch=1)), *others, mesh=(3,), order=2)


def test_the_log_sum_exp_has_a_gradient(ranks, small_tiles):
    def log_total(query, key, value):
        if isinstance(query, DTensor):
            return attend_with_statistics(query, key, value, Stored(MASKS["packed"]))[1] * value[..., :1].sum()
        scores = query @ key.mT / 2 + hiding(MASKS["packed"], -math.inf)
        return scores.logsumexp(-1, keepdim=True) * value[..., :1].sum()

    agree(ranks, log_total, *by_position(*qkv(heads=2)), mesh=(3,))


@pytest.mark.parametrize(
    ("width", "stages"), [(1, 3), (2, 2), pytest.param(4, 1, marks=pytest.mark.exhaustive), (4, 2)]
)
def test_heads_in_stages(ranks, small_tiles, monkeypatch, width, stages):
    force(monkeypatch, width, stages)
    agree(ranks, partial(masked, MASKS["padded with a finite number"]), *by_position(*qkv()))
    others = [(leaf(6, 1, LENGTH), R), (leaf(6, LENGTH), R), (leaf(6, 1, 1), R)]
    agree(ranks, partial(capped, MASKS["packed"]), *by_position(*qkv(batch=1)), *others)


def test_stages_with_an_empty_shard_and_a_second_gradient(ranks, monkeypatch):
    force(monkeypatch, 2, 2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        call = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        agree(ranks, lambda *args: call(*args).square(), *by_position(*qkv(5)), order=2)


def test_a_stored_window_sends_only_its_halo(ranks):
    distance = torch.arange(1200)[:, None] - torch.arange(1200)
    tensors, window = qkv(1200, batch=1, heads=1, shared=1), (distance >= 0) & (distance < 9)
    observed = agree(ranks, F.scaled_dot_product_attention, *by_position(*tensors), (window, R))
    assert sent(observed) == 3 * 8 * 6 * tensors[1].nbytes // 1200


def in_scope(mesh, low_memory):
    return _scope.Scope(mesh, low_memory, nullcontext).entered()


def test_low_memory_shrinks_the_copies(ranks, monkeypatch):
    monkeypatch.setattr(planning, "_LEAST_STAGE", (1, 1))
    tensors = qkv(256, batch=1, heads=32, shared=8, features=16)

    def job(mesh):
        def copies(low_memory):
            placed = [distribute(x.transpose(1, 2), mesh, [S(1)]).requires_grad_() for x in tensors]
            gradient = torch.ones_like(placed[0]).transpose(1, 2)
            with Meter() as meter:
                with in_scope(mesh, low_memory):
                    y = F.scaled_dot_product_attention(
                        *(x.transpose(1, 2) for x in placed), is_causal=True, enable_gqa=True
                    )
                y.backward(gradient)
            return meter.peak_bytes / placed[0].to_local().nbytes - 2.5  # the output and the gradients

        return copies(False), copies(True)

    for usual, lean in on(ranks, (2,), job):
        assert lean < min(1.5, usual / 2)


def test_each_exchange_overlaps_the_attention_before_it(ranks, monkeypatch):
    class Order(Listener):
        text = ""

        def run(self, func, args, kwargs):
            letters = {"all_to_all_single": "s", "wait_tensor": "w", "_scaled_dot_product_flash_attention_for_cpu": "c"}
            self.text += letters.get(func.__name__.partition(".")[0], "")
            return func(*args, **kwargs)

    force(monkeypatch, 2, 2)
    tensors = qkv(batch=1, heads=4)

    def job(mesh):
        placed = [distribute(x, mesh, [S(2)]) for x in tensors]
        with Order() as order:
            F.scaled_dot_product_attention(*placed, enable_gqa=True)
        return order.text

    # The keys and values go once. The next queries leave before a stage is computed, and its results during the next.
    assert on(ranks, (2,), job) == ["ssswww" + "s" + "c" + "sss" + "w" + "c" + "www" + "ssswww"] * 2

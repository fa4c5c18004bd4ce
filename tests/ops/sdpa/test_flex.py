"""`flex_attention` on sharded tensors. One process has no backward on the CPU, so the reference is spelled out."""

import math

import pytest
import torch
from support import R, S, leaf, on
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import meshfold
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

LENGTH = 300
DOCUMENT, PLACES = torch.tensor([[170], [100]]).le(torch.arange(LENGTH)).long(), torch.arange(LENGTH)


def packed(batch, head, query, key):
    return (query >= key) & (DOCUMENT[batch][query] == DOCUMENT[batch, key]) & (query - key < 200 + 50 * head)


def qkv():
    return [leaf(2, heads, LENGTH, 8) for heads in (2, 1, 1)]


@pytest.mark.parametrize("placement", [S(2), pytest.param(S(1), marks=pytest.mark.exhaustive)], ids=str)
def test_both_passes_with_captured_tensors(gloo, placement):
    tensors, slopes, by_key = qkv(), leaf(2), leaf(2, LENGTH)
    query, key, value = tensors
    distance, heads = PLACES[:, None] - PLACES, torch.arange(2).view(2, 1, 1)
    seen = (distance >= 0) & (DOCUMENT[:, None, :, None] == DOCUMENT[:, None, None]) & (distance < 200 + 50 * heads)
    scores = (query @ key.mT / math.sqrt(8)).tanh() + slopes[heads] * distance / 100 + by_key[:, None, None]
    scores = scores.masked_fill(~seen, -math.inf)
    y, log_total = scores.softmax(-1) @ value, scores.logsumexp(-1)
    expected = [y, log_total, *torch.autograd.grad(y.square().sum() + log_total.sum(), [*tensors, slopes, by_key])]

    def job(mesh):
        placed = [distribute(x, mesh, [placement]).requires_grad_() for x in tensors]
        own_slopes, own_by_key, divisor = slopes.detach().requires_grad_(), distribute(by_key, mesh, [S(1)]), 100
        own_by_key.requires_grad_()

        def score_mod(score, batch, head, query, key):
            return score.tanh() + own_slopes[head] * (query - key) / divisor + own_by_key[batch, key]

        block_mask = create_block_mask(packed, 2, 2, LENGTH, LENGTH, "cpu", BLOCK_SIZE=64)
        y, aux = flex_attention(*placed, score_mod, block_mask, enable_gqa=True, return_aux=AuxRequest(lse=True))
        divisor = 1  # The backward must not see this.
        found = torch.autograd.grad(y.square().sum() + aux.lse.sum(), [*placed, own_slopes, own_by_key])
        assert y.placements == (placement,) and type(found[3]) is torch.Tensor
        return [(x if x is found[3] else x.full_tensor()).detach() for x in (y, aux.lse, *found)]

    for found in on(gloo, (3,), job):
        torch.testing.assert_close(found, expected)


def test_a_window_sends_its_halo_and_follows_a_write(gloo):
    tensors = [x.detach()[:1, :1] for x in qkv()]

    def job(mesh):
        placed, width = [distribute(x, mesh, [S(2)]) for x in tensors], torch.tensor(9)
        block_mask = create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < width), None, None, LENGTH, LENGTH, "cpu")
        with Meter() as meter:
            wide = flex_attention(*placed, block_mask=block_mask)
        width.fill_(4)
        return meter.sent, wide.full_tensor(), flex_attention(*placed, block_mask=block_mask).full_tensor()

    sent, *found = on(gloo, (2,), job)[0]
    assert sent == 2 * 8 * tensors[0].nbytes // LENGTH
    torch.testing.assert_close(found, [meshfold.ops.attention(*tensors, causal=True, window=n) for n in (9, 4)])


def test_bad_calls_get_pytorchs_errors(ranks):
    tensors = [x.detach() for x in qkv()]

    def job(mesh):
        placed = [distribute(x, mesh, [R]) for x in tensors]
        with pytest.raises(ValueError, match="same number of heads"):
            flex_attention(*placed)
        with pytest.raises(RuntimeError, match="data-dependent"):
            flex_attention(*placed, lambda score, b, h, i, j: score if i > j else -score, enable_gqa=True)

    on(ranks, (2,), job)


@pytest.mark.exhaustive
def test_under_torch_compile_and_on_plain_tensors(gloo):
    tensors = [x.detach().float() for x in qkv()]

    def job(mesh):
        def call(function, *tensors):
            return function(*tensors, score_mod=lambda score, b, h, i, j: score + (i - j) / 50, enable_gqa=True)

        placed, compiled = (
            [distribute(x, mesh, [S(2)]) for x in tensors],
            torch.compile(flex_attention, backend="eager"),
        )
        expected = call(flex_attention, *tensors)
        torch.testing.assert_close(call(compiled, *placed).full_tensor(), expected)
        torch.testing.assert_close(
            call(torch.compile(flex_attention, backend="eager", fullgraph=True), *tensors), expected
        )

    on(gloo, (2,), job)

"""Quantiles, counts, pointwise losses and sampling."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    NAN,
    P,
    R,
    S,
    Strided,
    agree,
    collectives,
    exhaustive_except,
    fail_alike,
    leaf,
    on,
    sent,
    sweep,
)

from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

pytestmark = pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles_with_ties_and_nan(ranks, interpolation):
    x = torch.randint(4, (4, 9)).double()
    x[0, 2], x[1] = NAN, NAN

    def call(x, q):
        return [f(x, q, 1, interpolation=interpolation) for f in (torch.quantile, torch.nanquantile)]

    agree(ranks, call, (x.requires_grad_(), S(1)), (torch.tensor([0, 0.3, 0.8125, 1]).double(), R))


def test_quantiles_on_every_placement(ranks):
    q = torch.tensor([0.1, 0.55], dtype=torch.float64, requires_grad=True)
    sweep(ranks, lambda x, q: (x.quantile(q, 1, True), x.quantile(0.4)), leaf(3, 7), q, most=3)


def test_traffic_of_quantiles_and_counts_does_not_grow(gloo):
    def call(x):
        return x.quantile(0.9, 1), x[0].abs().clamp(max=2).long().bincount(x[1], minlength=5)

    short, long = (sent(agree(gloo, call, (torch.randn(2, n), S(1)))) for n in (10_001, 80_001))
    assert short == long


LOSSES = {
    "mse": F.mse_loss,
    "l1": lambda x, y: F.l1_loss(x, y, reduction="sum"),
    "smooth_l1": lambda x, y: F.smooth_l1_loss(x, y, beta=0.3),
    "huber": lambda x, y: torch.nn.HuberLoss(delta=0.2)(x, y),
    "logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y, y.detach()[0], pos_weight=y.detach()[:, :1]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_mean_of_unequal_parts(gloo, name):
    observed = agree(gloo, LOSSES[name], (leaf(3, 5), S(1)), (leaf(3, 5), S(1)))
    assert name == "logits" or (collectives(observed), collectives(observed, "backward")) == (1, 0)


@pytest.mark.parametrize(
    ("call", "x"),
    [
        (torch.bincount, torch.tensor([1, 2, 3, -1])),
        (torch.bincount, torch.ones(4)),
        (lambda x: x.quantile(1.5), torch.ones(4)),
        (lambda x: F.binary_cross_entropy(x, x), torch.tensor([0, 0.5, 1, 1.5])),
        (lambda x: x.multinomial(1), torch.tensor([[1, 1], [1, -1.0]])),
        (lambda x: x.multinomial(1), torch.tensor([[1, 1], [0, 0.0]])),
        (lambda x: x.multinomial(1), torch.tensor([1, 1, NAN])),
        (lambda x: x.multinomial(5), torch.ones(4)),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, call, x):
    fail_alike(ranks, RuntimeError, call, (x, S(0)))


WEIGHTS = torch.tensor([4.0, 0, 1, 2, 1])
DRAWS = 6000


@pytest.mark.parametrize("seeded_alike", [True, False])
@pytest.mark.parametrize("placements", [[S(1), S(1)], [S(0), Strided(1, 2)], [R, S(0)], [P, R]], ids=str)
def test_multinomial_is_one_draw_with_the_right_distribution(gloo, placements, seeded_alike):
    def job(mesh):
        torch.manual_seed(0 if seeded_alike else mesh.get_rank())
        x = distribute(WEIGHTS.expand(DRAWS, -1), mesh, placements)
        return [x.multinomial(2, replacement).full_tensor() for replacement in (True, False)]

    first, *others = on(gloo, (2, 2), job)
    assert all(torch.equal(a, b) for each in others for a, b in zip(first, each, strict=True))
    p = WEIGHTS / WEIGHTS.sum()
    pairs = p[:, None] * p, (p[:, None] * p / (1 - p[:, None])).fill_diagonal_(0)
    for drawn, chance in zip(first, pairs, strict=True):
        halves = torch.stack([drawn[: DRAWS // 2, 0], drawn[DRAWS // 2 :, 0]], 1)  # on different ranks
        for found, expected in ((drawn, chance), (halves, pairs[0])):
            share = (found[:, 0] * 5 + found[:, 1]).bincount(minlength=25).view(5, 5) / len(found)
            assert ((share - expected).abs() <= 4.5 * (expected / len(found)).sqrt()).all()


def test_multinomial_follows_its_generator_and_sends_little(gloo):
    def job(mesh):
        x = distribute(torch.ones(2, 50_001), mesh, [S(1)])
        with Meter() as meter:
            draws = [x.multinomial(3, generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
        return meter.sent, [each.to_local().tolist() for each in draws]

    for size, (first, again, other) in on(gloo, (3,), job):
        assert size < 1000
        assert first == again != other


def long_rows():
    n = 9001
    x = torch.stack([torch.randn(n), torch.arange(n) - 77.0, torch.randn(n).sign(), torch.randn(n).mul(30).exp()])
    odd = torch.stack([torch.zeros(n), torch.arange(n) % 35 == 0, torch.randn(n), torch.randn(n) / 0, torch.randn(n)])
    odd[2, ::3], odd[4, : n // 2] = NAN, NAN
    return torch.cat([x, odd])


@pytest.mark.parametrize(
    "dtype",
    exhaustive_except([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8], torch.float32),
    ids=str,
)
@pytest.mark.parametrize("placement", [S(1), Strided(1, 2)], ids=str)
def test_narrowing_long_rows_is_exact_for_any_distribution(ranks, dtype, placement):
    def call(x):
        ranked = x.sort(dim=1, stable=True) if type(x) is torch.Tensor else None
        places = (0, 4500, 8999)
        found = [[each[:, k] for each in ranked] if ranked else list(x.kthvalue(k + 1, 1)) for k in places]
        top = [each[:, :3] for each in ranked] if ranked else list(x.topk(3, 1, largest=False))
        return found, top, x.nanmedian(1).values, x[0].median(), x.double().nanquantile(0.3, 1), x.topk(2).values

    x = long_rows()
    agree(
        ranks,
        call,
        ((x if dtype.is_floating_point else x.nan_to_num().clamp(-1e18, 1e18).long()).to(dtype), placement),
        mesh=(2,),
        slack=0,
    )

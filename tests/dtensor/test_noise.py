"""Shards get independent noise and replicas the same, however the ranks are seeded."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import R, S, on
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.dtensor.dispatch import noise
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

DRAWS = {
    "dropout": lambda x: F.dropout(x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "exponential_": lambda x: torch.empty_like(x).exponential_(),
    "normal_": lambda x: x.clone().normal_(generator=torch.Generator().manual_seed(1)),
    "rand_like": torch.rand_like,
    "randint_like": lambda x: torch.randint_like(x, 9),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "normal": lambda x: torch.normal(x, x),
    "poisson": torch.poisson,
    "init": lambda x: torch.nn.init.kaiming_uniform_(x.clone()),
    "compiled": lambda x: torch.compile(F.dropout, backend="aot_eager", fullgraph=True)(x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_shards_differ_and_replicas_agree(gloo, name):
    def job(mesh):
        torch.manual_seed(0)
        x = distribute(torch.ones(5, 1000), mesh, [S(0), R])
        DRAWS[name](x)
        with Meter() as meter:
            drawn = DRAWS[name](x)
        assert drawn.placements == x.placements and (meter.sent == 0 or name == "compiled")
        return drawn.to_local(), torch.rand(())

    (first, its_replica, second, _), after = zip(*on(gloo, (2, 2), job), strict=True)
    assert torch.equal(first, its_replica)
    assert len(set(map(float, after))) == 1
    correlations = torch.cat([first, second]).corrcoef() - torch.eye(5)
    assert correlations.abs().max() < 0.15
    one_process = DRAWS[name](torch.ones(5, 1000)) if name != "compiled" else F.dropout(torch.ones(5, 1000))
    assert abs(torch.cat([first, second]).mean() - one_process.mean()) < 0.1 * one_process.std()


def test_a_replicated_tensor_gets_the_noise_of_one_process(gloo):
    def draw(x):
        torch.manual_seed(3)
        return F.dropout(x) + torch.empty_like(x).exponential_()

    found = on(gloo, (2,), lambda mesh: draw(distribute(torch.ones(9), mesh, [R])).to_local())
    torch.testing.assert_close(found, [draw(torch.ones(9))] * 2)


EXACT = {name: draw for name, draw in DRAWS.items() if name not in ("dropout", "native_dropout", "poisson", "compiled")}
EXACT |= {
    "randn_like of a transpose": lambda x: torch.randn_like(x.T, dtype=torch.float64),
    "a part in place": lambda x: x.clone()[:, ::2].normal_(),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.3),
    "normal of a row": lambda x: torch.normal(x, x.sum(0)),
    "gumbel softmax": F.gumbel_softmax,
}


def test_sharded_noise_is_that_of_one_process_with_the_first_ranks_seed(gloo):
    x = torch.rand(5, 21)

    def draws(x, seed):
        torch.manual_seed(seed)
        return {name: draw(x) for name, draw in EXACT.items()}, torch.rand(())

    def job(mesh):
        drawn, after = draws(distribute(x, mesh, [S(0), S(1)]), 3 + mesh.get_rank() // 3)
        return {name: each.full_tensor() for name, each in drawn.items()}, after

    found, (expected, after) = on(gloo, (2, 2), job), draws(x, 3)
    torch.testing.assert_close([drawn for drawn, _ in found], [expected] * 4)
    assert [bool(own == after) for _, own in found] == [True, True, True, False]


def test_dropout_and_noise_past_the_limit_store_only_a_shard(ranks, monkeypatch):
    def job(draw, mesh):
        x = distribute(torch.ones(64, 100), mesh, [S(0)])
        with Meter() as meter:
            draw(x)
        return meter.peak_bytes

    for draw in F.dropout, torch.randn_like:
        assert max(on(ranks, (8,), partial(job, draw))) < 64 * 100 * 4
        monkeypatch.setattr(noise, "MOST_DRAWN_WHOLE", 6399)


def test_a_race_of_equal_weights_is_won_on_every_rank(gloo):
    def job(mesh):
        torch.manual_seed(0)
        p = distribute(torch.ones(200, 6), mesh, [S(1)])
        return set((p / torch.empty_like(p).exponential_()).argmax(1).tolist())

    assert on(gloo, (3,), job) == [set(range(6))] * 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(gloo, reentrant):
    def job(mesh):
        torch.manual_seed(0)
        x = distribute(torch.ones(7, 50), mesh, [S(0)]).requires_grad_()
        y = checkpoint(F.dropout, x, use_reentrant=reentrant)
        y.sum().backward()
        return torch.equal(x.grad, y), 0 < y.count_nonzero().item() < 350

    assert on(gloo, (3,), job) == [(True, True)] * 3


OF_REPLICAS = DRAWS | {
    "alpha dropout": lambda x: F.alpha_dropout(x, training=True),
    "drop path": lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.5),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel softmax": F.gumbel_softmax,
    "dirichlet": torch._sample_dirichlet,
    "own generator": lambda x: x.clone().uniform_(generator=torch.Generator().manual_seed(torch.initial_seed())),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None].cumsum(2) / 99] * 3, dropout_p=0.5),
}


@pytest.mark.parametrize("name", OF_REPLICAS)
def test_replicas_agree_whatever_their_seeds(gloo, name):
    def job(mesh):
        found = []
        for seed in (7 + mesh.get_rank(), 7):
            torch.manual_seed(seed)
            draws = [OF_REPLICAS[name](distribute(torch.ones(8, 50), mesh, [R, R])).to_local() for _ in range(2)]
            found.append((draws, float(torch.rand(()))))
        return found

    (first, _), *others = outcomes = on(gloo, (2, 2), job)
    assert name in ("normal_", "own generator") or not torch.equal(*first[0])
    torch.testing.assert_close([draws for each in outcomes for draws, _ in each], [first[0]] * 8, rtol=0, atol=0)
    assert len({first[1], *(own[1] for own, _ in others)}) == 4  # Each rank has kept a stream of its own.


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_first_ranks_mask_again(gloo, reentrant):
    def job(mesh):
        torch.manual_seed(mesh.get_rank())
        x = distribute(torch.ones(7, 50), mesh, [S(0), R]).requires_grad_()
        y = checkpoint(lambda x: F.dropout(F.dropout(x)), x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad.to_local(), y.to_local())
        return y.to_local().detach()

    first, its_replica, second, _ = on(gloo, (2, 2), job)
    assert torch.equal(first, its_replica) and not torch.equal(first[:3], second)


DISTRIBUTIONS = {
    "Normal": lambda x: torch.distributions.Normal(x, x.exp()).rsample(),
    "Uniform": lambda x: torch.distributions.Uniform(x, x + 1).sample(),
    "Gumbel": lambda x: torch.distributions.Gumbel(x, x.exp()).sample(),
    "StudentT": lambda x: torch.distributions.StudentT(3 + x.exp(), x).rsample(),
    "RelaxedBernoulli": lambda x: torch.distributions.RelaxedBernoulli(torch.tensor(0.5), logits=x).rsample(),
    "MultivariateNormal": lambda x: torch.distributions.MultivariateNormal(x, torch.eye(6)).rsample(),
}


@pytest.mark.parametrize(
    ("name", "placement"), [*((name, R) for name in DISTRIBUTIONS), ("Normal", S(0)), ("Uniform", S(1))], ids=str
)
def test_a_distribution_samples_with_the_first_ranks_seed(gloo, name, placement):
    x = torch.randn(5, 6)

    def job(mesh):
        spread = distribute(x, mesh, [placement])
        torch.manual_seed(7 + mesh.get_rank())
        with meshfold.enabled(replicate_plain=True):
            return DISTRIBUTIONS[name](spread).full_tensor(), float(torch.rand(()))

    drawn, after = zip(*on(gloo, (3,), job), strict=True)
    torch.manual_seed(7)
    expected = DISTRIBUTIONS[name](x)
    for each in drawn:
        torch.testing.assert_close(each, expected)
    assert len(set(after)) == 3

"""cov, corrcoef and aminmax."""

from functools import partial

import pytest
import torch
from support import NAN, R, S, agree, collectives, fail_alike, leaf, may_gather, placements_of, sent, sweep

everywhere = partial(sweep, meshes=((4,), (2, 2)), most=3)


def weighted(x, fweights, aweights):
    return torch.cov(x, correction=2, fweights=fweights, aweights=aweights)


@may_gather
@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (5,)], ids=str)
def test_on_every_placement(ranks, shape):
    everywhere(ranks, torch.corrcoef if shape[1:] else torch.cov, leaf(*shape))
    agree(ranks, torch.cov, (leaf(*shape), S(0)), order=2)


@may_gather
def test_weights(ranks):
    everywhere(
        ranks, weighted, leaf(2, 5), torch.tensor([2, 0, 1, 3, 4]), (torch.rand(5).double() + 1).requires_grad_()
    )


@pytest.mark.parametrize("dtype", [torch.complex128, torch.int64, torch.bfloat16], ids=str)
def test_other_dtypes(ranks, dtype):
    x = (torch.randn(3, 9, dtype=torch.promote_types(dtype, torch.float32)) * 5).to(dtype)
    agree(ranks, lambda x: (torch.cov(x), torch.corrcoef(x)), (x, S(1)))


@pytest.mark.parametrize("fweights", [[1, 1, 1, -1], [0, 0, 0, 0]], ids=str)
def test_bad_weights_raise_on_every_rank(ranks, fweights):
    fail_alike(ranks, RuntimeError, weighted, (leaf(2, 4), S(1)), (torch.tensor(fweights), S(0)), (torch.ones(4), R))


def test_observations_stay_on_their_rank(ranks):
    observed = agree(ranks, torch.cov, (leaf(3, 1000), S(1)))
    assert (placements_of(observed), sent(observed)) == ((R,), 4 * 3 * 8 * (3 + 9 + 3))


@pytest.mark.parametrize("options", [{}, {"dim": 0}, {"dim": -1, "keepdim": True}], ids=str)
def test_aminmax(ranks, options):
    ties = torch.randn(3, 5).sign().double().requires_grad_(torch.__version__ >= "2.13")
    everywhere(ranks, partial(torch.aminmax, **options), ties)


def test_aminmax_with_an_empty_shard(ranks):
    x = torch.randn(6, 4).index_fill(1, torch.tensor(0), NAN)
    agree(ranks, lambda x: x[1:5].aminmax(dim=0), (x, S(0)), mesh=(3,))
    assert collectives(agree(ranks, torch.aminmax, (x > 0, S(0)))) == 1

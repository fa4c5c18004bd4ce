"""Functions that PyTorch builds from meshfold's ops in C++."""

import pytest
import torch
import torch.nn.functional as F
from support import NAN, P, S, Strided, agree, as_if_large, fail_alike, leaf, sent, sweep

CALLS = {
    "normalize": lambda x, y: F.normalize(x),
    "categorical": lambda x, y: torch.distributions.Categorical(logits=x).entropy(),
    "cosine_similarity": lambda x, y: F.cosine_similarity(x, y),
    "cosine_of_a_zero_row": lambda x, y: F.cosine_similarity(x * (x.amax(1, True) < x.amax()), y, eps=0.1),
    "cosine_loss": lambda x, y: F.cosine_embedding_loss(x, y, x[:, 0].detach().sign(), margin=-0.1),
    "squeeze_copy": lambda x, y: torch.squeeze_copy(x[:, None, :5]).sum(),
    "nanmean": lambda x, y: x.masked_fill(y > 0, NAN).nanmean(1, keepdim=True),
    "diff": lambda x, y: x.diff(n=2),
    "narrow_copy": lambda x, y: (x if torch.__version__ >= (2, 12) else x.detach()).narrow_copy(
        1, 1, 1000
    ),  # no derivative
    "trace": lambda x, y: x.trace(),
    "stacks": lambda x, y: (torch.vstack([x, y[0]]), torch.dstack([x, y]), torch.column_stack([x.T, y[0]])),
    "soft_margin": lambda x, y: F.soft_margin_loss(x, y.detach().sign()),
    "poisson": lambda x, y: F.poisson_nll_loss(x, y.exp(), full=True),
    "hinge": lambda x, y: F.hinge_embedding_loss(x, y.detach().sign(), margin=0.5),
    "ranking": lambda x, y: F.margin_ranking_loss(x, y, (x * y).detach().sign(), reduction="sum"),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_uneven_shards_send_a_few_numbers(ranks, name, mode):
    x, y = (leaf(3, 1001).requires_grad_(mode is torch.enable_grad) for _ in range(2))
    observed = agree(ranks, mode()(lambda x, y: CALLS[name](x * 1, y * 1)), (x, S(1)), (y, S(1)), mesh=(3,))
    assert sent(observed) < 2000


@pytest.mark.parametrize("call", [lambda x: torch.hstack([x, x]), lambda x: x.T.msort()], ids=["hstack", "msort"])
def test_exchanges_move_each_element_at_most_once(ranks, call):
    x = torch.randn(2, 30_001)
    assert sent(agree(ranks, call, (x, S(1)), mesh=(3,))) < 2 * x.nbytes


def test_out_is_written(ranks):
    agree(ranks, lambda x, out: torch.diff(x, out=out), (torch.randn(2, 7), S(1)), (torch.zeros(2, 6), S(1)))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda x: x.diff(n=-1)),
        (IndexError, lambda x: x.diff(dim=2)),
        (RuntimeError, lambda x: torch.hstack([x, x.T])),
        (IndexError, lambda x: F.cosine_similarity(x, x, 2)),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, error, call):
    fail_alike(ranks, error, call, (torch.ones(4, 5), S(1)))


@as_if_large
def test_no_differences_are_a_copy(ranks):
    sweep(ranks, lambda x, before: x.diff(0, 0, before), leaf(5, 1), leaf(2, 1))
    assert sent(agree(ranks, lambda x: x.diff(0), (leaf(5), [P, Strided(0, 2)]), mesh=(2, 3))) == 0

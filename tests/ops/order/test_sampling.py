import itertools

import pytest
import torch
import transformers
from support import INF, NAN, R, S, exhaustive_except, on, sweep
from torch.distributed.tensor import DTensor

from meshfold import across, ops
from meshfold.ops.order.sampling import nucleus
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 4},
    {"top_k": 70, "temperature": 30.0},
    {"top_p": 0.7},
    {"top_p": 0.0},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.15},
]
DRAWS = 4000


def warped(logits, filters):
    for name, warper in WARPERS.items():
        logits = warper(filters[name])(None, logits) if name in filters else logits
    return logits


def assert_drawn_from(tokens, chances):
    counts, wanted = tokens.bincount(minlength=len(chances)), chances * len(tokens)
    assert not counts[chances == 0].any()
    assert counts[wanted > 15].all()
    freedom = int((chances > 0).sum()) - 1
    assert ((counts - wanted) ** 2 / wanted)[chances > 0].sum() <= freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize("placements", exhaustive_except([None, [S(1)], [S(0), S(1)]], None, [S(1)]), ids=str)
def test_the_distribution_is_that_of_transformers(ranks, placements, filters):
    row = torch.randn(1, 77).index_fill(1, torch.tensor([3, 50]), -INF)
    logits = row.expand(DRAWS, -1)
    if placements is None:
        tokens = ops.sample(logits, **filters)
    else:

        def job(mesh):
            generator = torch.Generator().manual_seed(mesh.get_rank())
            return ops.sample(distribute(logits, mesh, placements), generator=generator, **filters).full_tensor()

        tokens, *others = on(ranks, (3,) if len(placements) == 1 else (2, 2), job)
        assert all(torch.equal(tokens, each) for each in others)
    assert_drawn_from(tokens, warped(row, filters).softmax(-1)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_top_p_keeps_what_a_sort_keeps_ties_included(ranks, dtype):
    logits = (torch.randn(6, 301) * 2).round(decimals=1).to(dtype)
    ranked, order = logits.double().sort(stable=True)
    for share, mesh in itertools.product((0.3, 0.95), [(1,), (4,)]):
        wanted = torch.empty_like(order, dtype=torch.bool).scatter(1, order, ranked.softmax(1).cumsum(1) > 1 - share)
        found = on(ranks, mesh, lambda mesh, p=share: nucleus(distribute(logits, mesh, [S(1)]), p).full_tensor())
        assert torch.equal(found[0], wanted)


def test_any_layout_and_rank(ranks):
    sweep(ranks, lambda x: ops.sample(x, top_p=0.001), torch.randn(2, 3, 5), most=4)
    assert ops.sample(torch.tensor([-INF, 0, -INF])).shape == ()
    assert ops.sample(torch.empty(0, 5), top_k=2, top_p=0.5).shape == (0,)


def test_on_an_accelerators_path(ranks, as_on_an_accelerator):
    sweep(ranks, lambda x: ops.sample(x, top_k=70, top_p=0.001), torch.randn(3, 90), meshes=[(4,)])


def test_a_generator_repeats_its_draws():
    logits = torch.randn(50, 100)
    first, again, other = (ops.sample(logits, generator=torch.Generator().manual_seed(n)) for n in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_through_across(ranks):
    logits = torch.randn(4, 12)

    def job(mesh):
        own = logits.split([7, 0, 5], 1)[mesh.get_local_rank()]
        return across(mesh.get_group(), ops.sample, [1], lengths=[7, 0, 5])(own, top_p=0.001)

    assert all(torch.equal(each, logits.argmax(1)) for each in on(ranks, (3,), job))


@pytest.mark.parametrize("mesh", [2, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_sends_under_a_twentieth_of_a_gather(ranks, mesh, dtype):
    logits = torch.randn(8, 131072).to(dtype)

    def job(mesh):
        x = distribute(logits, mesh, [S(1)])
        with Meter() as ours:
            tokens = ops.sample(x, top_k=50, top_p=0.9, min_p=0.01)
        with Meter() as gather:
            x.full_tensor()
        assert isinstance(tokens, DTensor) and tokens.placements == (R,)
        return ours.sent / gather.sent

    assert max(on(ranks, (mesh,), job)) < 1 / 20


@pytest.mark.parametrize("row", [[0, 1, NAN], [-INF] * 3, [0, 1, INF]])
@pytest.mark.parametrize("filters", [{}, {"top_k": 2, "top_p": 0.5, "min_p": 0.1}])
def test_a_row_with_no_distribution_fails_on_every_rank(ranks, row, filters):
    def job(mesh):
        with pytest.raises(RuntimeError, match="finite"):
            ops.sample(distribute(torch.tensor([row]), mesh, [S(1)]), **filters)

    on(ranks, (3,), job)


@pytest.mark.parametrize(
    "filters", [{"temperature": 0}, {"temperature": NAN}, {"top_k": 0}, {"top_p": 1.1}, {"min_p": -1}], ids=str
)
def test_bad_filters(filters):
    with pytest.raises(ValueError, match=next(iter(filters))):
        ops.sample(torch.zeros(2, 3), **filters)

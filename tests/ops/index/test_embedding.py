"""embedding, embedding_bag and embedding_renorm_."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import P, R, S, agree, as_if_large, collectives, fail_alike, leaf, may_gather, placements_of, sent, sweep

IDS = torch.tensor([[1, 1, 4], [0, 4, 2], [1, 3, 1], [1, 1, 1]])
OFFSETS = torch.tensor([0, 2, 2, 7, 9])
everywhere = partial(sweep, meshes=((4,), (2, 2)), most=3)


@may_gather
@pytest.mark.parametrize(
    "options", [{"padding_idx": 1}, {"scale_grad_by_freq": True, "padding_idx": -1}], ids=["padding", "frequency"]
)
def test_embedding(ranks, options):
    everywhere(ranks, partial(F.embedding, **options), IDS, leaf(5, 3))
    for of_ids in (S(1), R) if len(options) == 1 else ():
        agree(ranks, partial(F.embedding, **options), (IDS, of_ids), (leaf(5, 3), S(0)), order=2)


@may_gather
def test_max_norm_changes_the_table(ranks):
    everywhere(ranks, partial(F.embedding, max_norm=1.0, norm_type=3.0), IDS[0], torch.randn(5, 3).double() * 2)


@pytest.mark.parametrize(
    "use",
    [lambda h: h * h + h, lambda h: h[:, -1], lambda h: h[1:3], lambda h: h.transpose(0, 1)],
    ids=["twice", "last", "slice", "transpose"],
)
def test_the_result_is_an_ordinary_tensor(ranks, use):
    def two_lookups(ids, weight):
        first, second = F.embedding(ids, weight), F.embedding(4 - ids, weight)
        return use(first), use(second)

    agree(ranks, two_lookups, (IDS, R), (leaf(5, 3), S(0)), mesh=(3,))


def test_an_empty_shard_of_a_slice(ranks):
    agree(ranks, lambda ids, weight: F.embedding(ids, weight[1:5]), (IDS % 4, R), (leaf(6, 4), S(0)), mesh=(3,))


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
@as_if_large
def test_what_a_lookup_sends(ranks, lookup):
    observed = agree(ranks, lookup, (IDS, R), (leaf(5, 3), S(0)))
    assert (placements_of(observed), sent(observed)) == ((P,), 0)
    observed = agree(ranks, lookup, (IDS, R), (leaf(5, 3, dtype=torch.bfloat16), S(0)))
    assert (placements_of(observed), collectives(observed), collectives(observed, "backward")) == ((R,), 1, 0)
    assert sent(agree(ranks, lookup, (IDS, R), (leaf(5, 3), S(1)))) == 0
    observed = agree(ranks, lookup, (IDS, [S(0), R]), (leaf(5, 3), [R, S(0)]), mesh=(2, 2))
    assert (placements_of(observed), sent(observed)) == ((S(0), P), 4 * 8)  # whether an id is out of range


def test_ids_on_the_ranks_of_the_vocabulary_fetch_each_row_once(ranks):
    ids, weight = torch.randint(0, 4, (2, 200)) * 100, leaf(400, 64)
    observed = agree(ranks, F.embedding, (ids, S(1)), (weight, S(0)))
    assert placements_of(observed) == (S(1),)
    assert sent(observed) < 1.1 * 2 * 12 * 64 * 8


@pytest.mark.parametrize(("lookup", "error"), [(F.embedding, IndexError), (F.embedding_bag, RuntimeError)])
@pytest.mark.parametrize("bad", [-1, 5])
def test_ids_out_of_range_raise_on_every_rank(ranks, lookup, error, bad):
    for of_ids, of_weight in [(R, S(0)), (S(0), R), (S(0), S(0)), (R, S(1))]:
        fail_alike(ranks, error, lookup, (IDS.masked_fill(IDS == 3, bad), of_ids), (leaf(5, 3), of_weight))


@pytest.mark.parametrize("lookup", [F.embedding, F.embedding_bag])
@pytest.mark.parametrize("placement", [R, S(0)], ids=str)
def test_a_sparse_gradient_comes_out_dense(ranks, lookup, placement):
    def sparse_on_a_mesh(ids, weight):
        return lookup(ids, weight, sparse=type(weight) is not torch.Tensor)

    agree(ranks, sparse_on_a_mesh, (IDS, R), (leaf(5, 3), placement))


@may_gather
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_bags_of_one_length(ranks, mode):
    ties = torch.randn(5, 3).sign().double().requires_grad_()
    everywhere(ranks, partial(F.embedding_bag, mode=mode, padding_idx=1), IDS, ties)


@may_gather
def test_weighted_bags(ranks):
    def bags(ids, weight, offsets, weights):
        return F.embedding_bag(ids, weight, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)

    everywhere(ranks, bags, IDS.flatten()[:9], leaf(5, 3), OFFSETS, leaf(9))


@pytest.mark.parametrize("placements", [(S(0), R), (R, S(0))], ids=str)
def test_bags_scaled_by_frequency(ranks, placements):
    bags = partial(F.embedding_bag, scale_grad_by_freq=True, padding_idx=2)
    agree(ranks, bags, *zip((IDS.flatten(), leaf(5, 3)), placements, strict=True), (OFFSETS, R))


def test_the_other_outputs_of_bags(ranks):
    def bags(weight, ids):
        return torch.embedding_bag(weight, ids, OFFSETS.to(ids.device), mode=1)

    agree(ranks, bags, (leaf(5, 3), [R, S(0)]), (IDS.flatten(), [S(0), R]), mesh=(2, 2))
    fail_alike(ranks, RuntimeError, F.embedding_bag, (IDS[0], S(0)), (leaf(5, 3), R), (OFFSETS, R))

"""einsum and its kin, grouped_mm and cdist."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    INF,
    P,
    R,
    S,
    Strided,
    agree,
    as_if_large,
    collectives,
    exhaustive_except,
    leaf,
    may_gather,
    placements_of,
    sent,
    sweep,
)

everywhere = partial(sweep, meshes=((3,), (2, 2)), most=3)
CALLS = {
    "batch": (partial(torch.einsum, "bij,bjk->bik"), [(2, 1, 4), (1, 4, 2)]),
    "ellipsis": (partial(torch.einsum, "...j, j..."), [(2, 4), (1, 2)]),
    "sublists": (lambda a, b, c: torch.einsum(a, [0, ...], b, [0], c, [1], [1]), [(2, 2), (2,), (4,)]),
    "repeated": (partial(torch.einsum, "ii,i->"), [(4, 4), (4,)]),
    "diagonal": (partial(torch.einsum, "iji->ji"), [(4, 2, 4)]),
    "tensordot": (partial(torch.tensordot, dims=([0], [-1])), [(4, 2), (2, 4)]),
    "kron": (torch.kron, [(2, 4), (2,)]),
    "inner": (torch.inner, [(2, 2), (2,)]),
    "outer": (torch.outer, [(2,), (4,)]),
    "mv": (torch.mv, [(2, 4), (4,)]),
    "from_the_right": (lambda v, m: m.__rmatmul__(v), [(10,), (10, 5)]),
    "bilinear": (F.bilinear, [(2,), (2,), (2, 2, 2), (2,)]),
}


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(CALLS, "batch", "ellipsis", "repeated", "tensordot", "kron", "mv"))
def test_products_on_every_placement(ranks, name):
    call, shapes = CALLS[name]
    has_gradient = name != "diagonal" or torch.__version__ >= "2.13"  # DTensor's own view lacks one before
    everywhere(ranks, call, *(leaf(*shape).requires_grad_(has_gradient) for shape in shapes))


@as_if_large
def test_what_einsum_sends(ranks):
    call, a, b = CALLS["batch"][0], leaf(5, 2, 7), leaf(5, 7, 3)
    for of_a, of_b, of_result in [(S(0), S(0), S(0)), (S(1), R, S(1)), (R, S(2), S(2)), (S(2), S(1), P)]:
        observed = agree(ranks, call, (a, of_a), (b, of_b), order=2)
        assert (placements_of(observed), collectives(observed)) == ((of_result,), 0)
        assert sent(agree(ranks, call, (a, of_a), (b, of_b))) == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128, torch.int64], ids=str)
def test_other_dtypes_are_merged(ranks, dtype):
    a, b = ((torch.randn(5, dtype=torch.promote_types(dtype, torch.float32)) * 3).to(dtype) for _ in range(2))
    observed = agree(ranks, torch.vdot, (a, S(0)), (b, S(0)))
    assert (placements_of(observed), collectives(observed)) == ((R,), 1)


@pytest.mark.parametrize("of_weight", [R, S(0), S(1)], ids=str)
def test_a_pending_batch_and_a_sharded_bias(ranks, of_weight):
    agree(ranks, F.linear, (leaf(2, 3, 6), P), (leaf(6, 6), of_weight), (leaf(6), S(0)), mesh=(3,))


@may_gather
@pytest.mark.parametrize(
    "shapes", [[(7, 4), (2, 4, 4)], [(2, 4, 4), (4, 8)], [(4, 8), (8, 4)], [(2, 4, 4)] * 2], ids=str
)
def test_grouped_mm(ranks, shapes):
    def grouped(a, b):
        ends = torch.tensor([3, max(*shapes[0], *shapes[1])], dtype=torch.int32, device=a.device)
        return F.grouped_mm(a, b, offs=None if a.ndim == b.ndim == 3 else ends)

    everywhere(ranks, grouped, *(leaf(*shape, dtype=torch.float32) for shape in shapes))


@pytest.mark.parametrize("rows", [S(0), Strided(0, 2)], ids=str)
@as_if_large
def test_grouped_rows_stay_on_their_rank(ranks, rows):
    x, w = leaf(61, 8, dtype=torch.float32), leaf(3, 8, 4, dtype=torch.float32)
    ends = torch.tensor([20, 20, 61], dtype=torch.int32)
    observed = agree(ranks, lambda x, w, ends: F.grouped_mm(x, w, offs=ends), (x, rows), (w, R), (ends, R))
    assert (placements_of(observed), sent(observed)) == ((rows,), 0)


@pytest.mark.parametrize(("tokens", "of_choices"), [(512, S(0)), (512, R), (61, S(0))], ids=str)
def test_expert_dispatch_sends_no_token_twice(ranks, tokens, of_choices):
    def dispatch(x, w, perm, ends):
        rows = F.grouped_mm(x[perm // 2], w.expand(4, -1, -1), offs=ends)
        return torch.empty_like(rows).index_copy_(0, perm, rows)

    experts = torch.rand(tokens, 4).topk(2).indices.flatten()
    x, w, ends = leaf(tokens, 512, dtype=torch.float32), torch.randn(512, 256), experts.bincount().cumsum(0).int()
    observed = agree(ranks, dispatch, (x, S(0)), (w, R), (experts.argsort(), of_choices), (ends, R), mesh=(2,))
    assert placements_of(observed) == (S(0),)
    assert sent(observed) < 2 * (0.85 + 0.6) * x.nbytes  # there and back: most tokens, and half of their products


@may_gather
def test_cdist_on_every_placement(ranks):
    everywhere(ranks, torch.cdist, leaf(2, 4, 2), leaf(2, 2))


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, INF])
@as_if_large
def test_cdist_of_sharded_features(ranks, p):
    a, b = (torch.randint(0, 3, (rows, 5)).double() for rows in (6, 4))
    b[0] = a[0]
    observed = agree(ranks, partial(torch.cdist, p=p), (a.requires_grad_(), S(1)), (b.requires_grad_(), S(1)))
    assert (collectives(observed), collectives(observed, "backward")) == (1 + (p == INF), 0)
    assert sent(agree(ranks, partial(torch.cdist, p=p), (a, S(0)), (b, R))) == 0


def test_cdist_chooses_its_kernel_by_the_whole(ranks):
    agree(ranks, torch.cdist, (torch.randn(30, 4).bfloat16(), S(0)), (torch.randn(3, 4).bfloat16(), R))

"""`linear` and `matmul` of unevenly sharded batches."""

import pytest
import torch
import torch.nn.functional as F
from support import P, R, S, agree, as_if_large, collectives, fail_alike, leaf, may_gather, placements_of, sent

CALLS = {
    "linear": (F.linear, [(5, 3, 4), (6, 4), (6,)]),
    "no_bias": (lambda x, w: F.linear(input=x, weight=w), [(5, 7, 2, 4), (3, 4)]),
    "matrix": (lambda x, w: x @ w, [(5, 3, 4), (4, 6)]),
    "vector": (torch.linalg.matmul, [(5, 3, 4), (4,)]),
    "from_the_left": (lambda x, w: w.matmul(x), [(5, 3, 4), (3,)]),
    "broadcast": (torch.matmul, [(5, 1, 3, 4), (5, 2, 4, 3)]),
    "one_sample": (F.linear, [(1, 3, 4), (6, 4)]),
}


@pytest.mark.parametrize("name", CALLS)
@as_if_large
def test_an_uneven_batch_sends_nothing(ranks, name):
    call, (first, *others) = CALLS[name]
    operands = [(leaf(*first), S(0)), *((leaf(*shape), S(0) if len(shape) > 2 else R) for shape in others)]
    observed = agree(ranks, call, *operands, mesh=(3,))
    assert placements_of(observed) == (S(0),)
    assert sent(observed) == 0


@may_gather
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("other", [R, P, S(0), S(-1)], ids=str)
def test_any_sharding_beside_the_batch(ranks, name, other):
    call, shapes = CALLS[name]
    x, *rest = (leaf(*shape) for shape in shapes)

    def placed(each):
        return S(each.ndim - 1) if other == S(-1) else other

    operands = [(x, [S(0), placed(x)]), *((each, [R, placed(each)]) for each in rest)]
    agree(ranks, call, *operands, mesh=(2, 3), order=2)


@pytest.mark.parametrize(("dtype", "placement"), [(torch.float32, P), (torch.bfloat16, R)])
@as_if_large
def test_a_split_inner_dim_counts_the_bias_once(ranks, dtype, placement):
    x, weight, bias = (leaf(*shape, dtype=dtype) for shape in [(5, 3, 400), (6, 400), (6,)])
    observed = agree(ranks, F.linear, (x, [S(0), S(2)]), (weight, [R, S(1)]), (bias, R), mesh=(2, 3))
    assert placements_of(observed) == (S(0), placement)
    assert collectives(observed) == (placement == R)


@pytest.mark.parametrize(("shape", "placements"), [((2, 1, 4), [S(1), R]), ((2, 6, 4), [S(1), S(1)])])
@as_if_large
def test_short_and_nested_rows_send_nothing(ranks, shape, placements):
    observed = agree(ranks, F.linear, (leaf(*shape), placements), (leaf(3, 4), [R, R]), mesh=(2, 3))
    assert sent(observed) == 0


def test_autocast(ranks):
    call = torch.autocast("cpu", torch.bfloat16)(F.linear)
    x, weight = leaf(5, 3, 9, dtype=torch.float32), leaf(6, 9, dtype=torch.float32)
    agree(ranks, call, (x, [S(0), S(2)]), (weight, [R, S(1)]), mesh=(2, 3))


@pytest.mark.parametrize("call", [F.linear, torch.matmul])
def test_sizes_that_do_not_fit_raise_on_every_rank(ranks, call):
    fail_alike(ranks, RuntimeError, call, (torch.ones(5, 3, 4), S(0)), (torch.ones(1, 1), R))

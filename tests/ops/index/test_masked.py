"""Reads and writes by a mask."""

import pytest
import torch
from support import (
    P,
    R,
    S,
    agree,
    as_if_large,
    collectives,
    exhaustive_except,
    fail_alike,
    leaf,
    on,
    placements_of,
    sent,
    sweep,
)

import meshfold
from meshfold.dtensor import calls
from meshfold.tools.shards import distribute


def mask_of(*shape):
    """With every other element set, at random places."""
    count = torch.Size(shape).numel()
    return (torch.randperm(count) % 2 == 0).view(shape)


def assigned(x, subscript, values):
    x = x * 1
    x[subscript] = values
    return x


CASES = {
    "masked_select": (torch.masked_select, lambda: (leaf(3, 5), mask_of(3, 5))),
    "broadcast": (torch.masked_select, lambda: (leaf(3, 1), mask_of(2, 1, 5))),
    "scalars": (torch.masked_select, lambda: (leaf(), mask_of())),
    "nothing": (lambda x, m: x[m], lambda: (leaf(5), torch.zeros(5, dtype=torch.bool))),
    "empty": (lambda x, m: x[m], lambda: (leaf(2, 0), mask_of(2, 0))),
    "rows": (lambda x, m: x[m], lambda: (leaf(3, 5, 2), mask_of(3, 5))),
    "columns": (lambda x, m: x[1:, m], lambda: (leaf(4, 7), mask_of(7))),
    "beside_a_list": (lambda x, m, i: x[m, :, i], lambda: (leaf(6, 2, 3), mask_of(6), torch.tensor([2, -1, 0]))),
    "two_masks": (lambda x, m, n: x[m, n], lambda: (leaf(6, 5), mask_of(6), mask_of(5))),
    "assign": (assigned, lambda: (leaf(3, 5), mask_of(3, 5), leaf(8))),
    "assign_rows": (assigned, lambda: (leaf(7, 3), mask_of(7), leaf(4, 3))),
    "assign_one_row": (assigned, lambda: (leaf(7, 3), mask_of(7), leaf(1, 1, 3))),
    "assign_columns": (
        lambda x, m, v: assigned(x, (slice(None), m), v),
        lambda: (leaf(2, 7), mask_of(7), leaf(2, 4)),
    ),
    "masked_scatter": (torch.masked_scatter, lambda: (leaf(3, 5), mask_of(5), leaf(4, 3))),
    "masked_scatter_": (lambda x, m, v: (x * 1).masked_scatter_(m, v), lambda: (leaf(7), mask_of(7), leaf(9))),
    "nonzero": (
        lambda x: (x.nonzero(), x.nonzero(as_tuple=True), torch.where(x), x.argwhere()),
        lambda: (mask_of(3, 2, 5),),
    ),
    "nonzero_of_a_scalar": (lambda x: (x.nonzero(), x.nonzero(as_tuple=True)), lambda: (leaf(),)),
}


@pytest.mark.parametrize(
    "name", exhaustive_except(CASES, "broadcast", "rows", "beside_a_list", "assign_rows", "masked_scatter", "nonzero")
)
@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
def test_every_placement(ranks, name):
    function, build = CASES[name]
    sweep(ranks, function, *build(), meshes=((4,), (2, 2)), most=6)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_write_through_a_slice(ranks, dim):
    placed = (leaf(3, 7), S(dim)), (mask_of(7), S(0)), (leaf(2, 4), S(1))
    agree(ranks, lambda x, m, v: assigned(x, (slice(1, None), m), v), *placed)


def test_second_derivatives_with_empty_shards(ranks):
    placed = (leaf(3), S(0)), (torch.tensor([False, True, True]), S(0))
    agree(ranks, lambda x, m: assigned(x, m, x[m].square()).square(), *placed, order=2)


def test_only_elements_that_change_hands_are_sent(ranks):
    x, mask = leaf(4000), torch.arange(4000) % 2 == 0
    assert sent(agree(ranks, torch.masked_select, (x, S(0)), (mask, R))) == 0
    assert sent(agree(ranks, torch.masked_select, (x, S(0)), (mask, S(0)))) == 4 * 3 * 4
    mask[0], mask[-1] = False, True
    observed = agree(ranks, lambda x, m: x[m], (x, S(0)), (mask, R))
    assert (sent(observed), placements_of(observed)) == (2 * 3 * 8, (S(0),))
    assert sent(agree(ranks, assigned, (x, S(0)), (mask, R), (leaf(2000), S(0)))) == 2 * 3 * 8
    assert sent(agree(ranks, torch.nonzero, (mask.view(1000, 4), S(0)))) == 4 * 3 * 4 + 3 * 4


@pytest.mark.parametrize("placement", [R, P, S(1)])
@as_if_large
def test_a_mask_over_whole_dims_sends_nothing(ranks, placement):
    observed = agree(ranks, lambda x, m: x[m], (leaf(6, 4), placement), (mask_of(6), R))
    assert (collectives(observed), placements_of(observed)) == (0, (placement,))


def test_new_lengths_push_out_no_plans(ranks):
    def job(mesh):
        x, sizes = distribute(torch.arange(20.0), mesh, [S(0)]), set()
        for limit in range(8):
            x[x < limit] = x[x < limit]
            sizes.add(len(calls._answers) if limit > 1 else None)
        return len(sizes)

    assert on(ranks, (2,), job) == [2, 2]


def test_a_single_pick_broadcasts_against_a_longer_list(ranks):
    placed = (leaf(6, 3), S(0)), (torch.arange(6) == 4, S(0)), (torch.tensor([2, 0, 2]), R)
    agree(ranks, lambda x, m, i: x[m, i], *placed)
    fail_alike(ranks, IndexError, lambda x, m, i: x[~m, i], *placed)


def test_only_large_values_for_a_replicated_tensor_count_as_a_gather(ranks):
    def job(mesh):
        def write(length):
            x, values = (distribute(torch.ones(length), mesh, [each]) for each in (R, S(0)))
            x[values > 0] = values

        write(100)
        with pytest.raises(meshfold.GatherError, match=r"x\[mask\] = values of float32\[300000\] needs dim 0 whole"):
            write(300_000)

    with meshfold.enabled(strict=True):
        on(ranks, (2,), job)


def test_errors_reach_every_rank(ranks):
    x, mask = (torch.randn(8, 2), S(0)), (mask_of(8), S(0))
    fail_alike(ranks, IndexError, lambda x, m, i: x[m, i], x, mask, (torch.tensor([0, 0, 2, 0]), S(0)))
    fail_alike(ranks, IndexError, lambda x, m: x[:, m], x, mask)
    fail_alike(ranks, RuntimeError, assigned, x, mask, (torch.randn(3, 2), S(0)))
    fail_alike(ranks, RuntimeError, torch.masked_select, x, x)
    fail_alike(ranks, RuntimeError, torch.masked_scatter, x, (mask_of(8, 2), S(0)), (torch.randn(7), S(0)))

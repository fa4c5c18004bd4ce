"""unique, searchsorted and isin."""

from functools import partial

import pytest
import torch
from support import NAN, R, S, agree, exhaustive_except, fail_alike, may_gather, placements_of, sent, sweep

aten = torch.ops.aten
everything = partial(torch._unique2, return_inverse=True, return_counts=True)


def few(*shape, below=3):
    return torch.randint(below, shape).double()


def by_sorter(table, values, sorter):
    return torch.searchsorted(table, values, side="right", sorter=sorter)


CASES = {
    "unique": (everything, lambda: (few(3, 5, below=6),)),
    "unique_values": (lambda x: (torch._unique2(x), torch._unique(x, True, True)), lambda: (few(3) > 0,)),
    "unique_of_nothing": (everything, lambda: (few(0, 2),)),
    "unique_dim": (lambda x: aten.unique_dim(x, -1, True, True, True), lambda: (few(2, 9, below=2) - 1,)),
    "consecutive": (lambda x: aten.unique_consecutive(x, True, True), lambda: (few(3, 5).cummax(1).values,)),
    "one_run": (lambda x: aten.unique_consecutive(x, True, True), lambda: (torch.ones(7),)),
    "consecutive_dim": (lambda x: aten.unique_consecutive(x, True, True, 0), lambda: (few(9, 2).sort(0).values,)),
    "searchsorted": (torch.searchsorted, lambda: (few(7).sort().values, few(3, 2, below=5) - 1)),
    "batches": (partial(torch.searchsorted, out_int32=True), lambda: (few(3, 5).sort().values, few(3, 4))),
    "sorter": (by_sorter, lambda: (table := few(2, 5), few(2, 3), table.argsort())),
    "bucketize": (partial(torch.bucketize, right=True), lambda: (few(6, below=5), few(5).sort().values)),
    "scalars": (
        lambda x: (torch.searchsorted(x, 1), torch.bucketize(1, x), torch.isin(1, x), torch.isin(x, 1, invert=True)),
        lambda: (few(5).sort().values,),
    ),
    "isin": (partial(torch.isin, invert=True), lambda: (few(3, 4, below=9), few(2, 3, below=9).long())),
}


@may_gather
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        CASES,
        "unique",
        "unique_values",
        "unique_of_nothing",
        "unique_dim",
        "consecutive",
        "batches",
        "sorter",
        "scalars",
        "isin",
    ),
)
def test_every_placement(ranks, name):
    function, build = CASES[name]
    sweep(ranks, function, *build(), meshes=((4,), (2, 2)), most=6)


def test_each_nan_is_distinct(ranks):
    x = torch.tensor([NAN, 1, -0.0, NAN, 0, 1, NAN])
    agree(ranks, lambda x: torch._unique2(x, return_counts=True)[::2], (x, S(0)))
    agree(ranks, torch.isin, (x, S(0)), (x.flip(0), S(0)))
    agree(ranks, torch.searchsorted, (torch.arange(7.0), S(0)), (x, S(0)))


def test_few_distinct_values_send_little(ranks):
    assert sent(agree(ranks, everything, (few(8, 4000), S(1)))) < 2000


def test_many_distinct_values_stay_spread(ranks):
    x = torch.randn(8000, dtype=torch.float64)
    observed = agree(ranks, torch._unique2, (x, S(0)))
    assert placements_of(observed) == (S(0),)
    assert max(sum(each.received for each in seen.traffic["forward"]) for seen in observed) < 0.4 * x.nbytes


@pytest.mark.parametrize("function", [torch.searchsorted, lambda table, values: torch.isin(values, table)])
def test_lookups_gather_no_table(ranks, function):
    table, values = torch.randn(4000).sort().values, torch.randn(4000)
    assert sent(agree(ranks, function, (table, R), (values, S(0)))) == 0
    assert sent(agree(ranks, function, (table, S(0)), (values[:5], R))) <= 4 * 3 * 5 * 4
    assert sent(agree(ranks, function, (table, S(0)), (values, S(0)))) < 2 * values.nbytes


def test_a_bad_sorter_fails_on_every_rank(ranks):
    sorter = torch.tensor([[0, 1], [0, 2]])
    fail_alike(ranks, RuntimeError, by_sorter, (few(2, 2), S(0)), (few(2, 2), S(0)), (sorter, S(0)))

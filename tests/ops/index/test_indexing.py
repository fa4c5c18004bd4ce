"""Subscripts, scatters, flips, pads and reshapes."""

import random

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
    fail_alike,
    leaf,
    may_gather,
    placements_of,
    sent,
    sweep,
)

import meshfold

at = type("Subscripts", (), {"__getitem__": lambda self, subscript: subscript})()

SUBSCRIPTS = {
    "last": at[:, -1],
    "shift": at[:, 1:],
    "step": at[1:, ::3],
    "one_element": at[2, 5],
    "new_dims": at[None, ..., None, 2:5],
    "nothing": at[:, 4:2],
    "list": at[:, [5, -6, 2]],
    "pairs": at[torch.arange(3), torch.tensor([6, 0, 3])],
    "grid": at[torch.tensor([[2], [0]]), torch.tensor([1, 4, 6])],
    "slice_and_list": at[1:, [1, 4]],
    "number_as_tensor": at[torch.tensor(1)],
    "mask_of_columns": at[:, torch.arange(7) % 3 == 0],
    "mask": at[torch.arange(21).view(3, 7) % 4 == 0],
    "true": at[True, 1:],
}


@may_gather
@pytest.mark.parametrize(
    "name", exhaustive_except(SUBSCRIPTS, "last", "step", "pairs", "slice_and_list", "mask_of_columns")
)
def test_reads_and_writes_on_every_placement(ranks, name):
    subscript = SUBSCRIPTS[name]

    def call(x, value):
        filled, assigned, scaled = x.clone(), x.clone(), x.detach().clone()
        filled[subscript] = 2.5
        assigned[subscript] = value
        scaled[subscript] *= 3
        return x[subscript], filled, assigned, scaled

    x = leaf(3, 7)
    sweep(ranks, call, x, leaf(*x[subscript].shape), meshes=[(4,), (2, 2)], most=2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:, 10:].fill_(7),
        lambda x: x.narrow(1, -3, 2).neg_(),
        lambda x: x.select(1, 9)[1:].zero_(),
        lambda x: x[:, 2:][:, 3:].__setitem__(at[0, [1, 4]], 5),
        lambda x: x[:, 1:].__setitem__(x[:, 1:] > 0, 0),
        lambda x: x.view(2, 2, 7)[:, 1].mul_(2),
        lambda x: x.unbind(1)[12].add_(1),
    ],
)
def test_no_write_is_lost(ranks, write, mode):
    def call(x):
        write(x := x.clone())
        return x

    agree(ranks, mode()(call), (torch.randn(2, 14), S(1)), metered=False)


def banning(x):
    x = x.clone()
    x[:, 1], x[:, [3, 4000]], x[0, 9:3000] = -INF, 0, 1
    x[x > 2] = 2
    return x.scatter_(1, torch.tensor([[7], [3999]]), 0.5).index_fill_(1, torch.tensor([2000]), 4)


CHEAP = {  # bytes that all ranks may send, forward and backward, of 64,016
    "select": (lambda x: x[:, -1], 48),
    "shift": (lambda x: x[:, 1:] - x[:, :-1], 600),
    "pad": (lambda x: F.pad(x, (2, 1)), 200),
    "reflection": (lambda x: F.pad(x, (3, 3), "reflect"), 300),
    "index_select": (lambda x: x.index_select(1, torch.tensor([4000, 0])), 400),
    "bans": (banning, 0),
    "flip_of_another_dim": (lambda x: x.flip(0), 0),
    "flatten": (lambda x: x.flatten(), 0),
    "flip": (lambda x: x.flip(1), 2 * 64_016),
}


@pytest.mark.parametrize("name", CHEAP)
def test_traffic(gloo, name):
    call, most = CHEAP[name]
    assert sent(agree(gloo, call, (leaf(2, 4001), S(1)))) <= most


UPDATES = {
    "gather": lambda x, index, src: x.gather(1, index),
    "scatter": lambda x, index, src: x.scatter(1, index, src.detach()),
    "scatter_of_a_number": lambda x, index, src: x.clone().scatter_(1, index, 3),
    "scatter_add": lambda x, index, src: x.scatter_add(1, index, src),
    "scatter_mean": lambda x, index, src: x.scatter_reduce(1, index, src, "mean", include_self=False),
    "index_select": lambda x, index, src: x.index_select(1, index[0]),
    "index_add": lambda x, index, src: x.clone().index_add_(1, index[0], src, alpha=2),
    "accumulate": lambda x, index, src: x.T.index_put((index[0] - 5,), src.T, accumulate=True),
}


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(UPDATES, "gather", "scatter_mean", "index_add", "accumulate"))
def test_repeated_indices_on_every_placement(ranks, name):
    sweep(ranks, UPDATES[name], leaf(2, 5), torch.randint(5, (2, 9)), leaf(2, 9), most=3)


@pytest.mark.parametrize("name", ["gather", "scatter_add", "index_select", "index_add"])
@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
def test_a_sharded_index_is_routed_and_the_result_stays_sharded(gloo, name, mesh):
    x, index = leaf(2, 1001), torch.stack([torch.randperm(1001) for _ in range(2)])
    observed = agree(gloo, UPDATES[name], (x, S(1)), (index, S(1)), (leaf(2, 1001), S(1)), mesh=mesh)
    assert set(placements_of(observed)) == {S(1)}
    assert sent(observed) < 3 * x.nbytes
    agree(gloo, lambda *args: UPDATES[name](*args).pow(2), (x, S(1)), (index, S(1)), (x, S(1)), mesh=mesh, order=2)


@as_if_large
def test_many_updates_to_a_short_dim_are_added_up_first(ranks):
    placed = (leaf(2, 5), R), (torch.randint(5, (2, 4001)), S(1)), (leaf(2, 4001), S(1))
    assert sent(agree(ranks, UPDATES["scatter_add"], *placed)) < 1200


def test_a_write_on_other_dims_makes_no_copy(ranks):
    def update(cache, new):
        cache[:, 7] = new[:, 0]
        cache.index_copy_(1, torch.tensor([8]), new)

    observed = agree(ranks, update, (torch.randn(4, 1000), S(0)), (torch.randn(4, 1), S(0)))
    assert (sent(observed), observed[0].peak_bytes < 500) == (0, True)


MOVES = {
    "flip": lambda x: x.flip(-1, 1),
    "roll": lambda x: x.roll((2, -8), (1, 2)),
    "pad": lambda x: F.pad(x, (2, 1, -1, 3), value=4),
    **{mode: lambda x, mode=mode: F.pad(x, (2, 3, -1, 2), mode) for mode in ("reflect", "replicate", "circular")},
}


@pytest.mark.parametrize("name", exhaustive_except(MOVES, "flip", "roll", "pad", "reflect"))
def test_moves_on_every_placement(ranks, name):
    sweep(ranks, MOVES[name], leaf(2, 5, 6), most=4)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n >= 6)) for n in range(100)])
def test_random_reshapes(ranks, seed):
    chance = random.Random(seed)
    factors = chance.choices([1, 2, 2, 3, 4, 5], k=4)

    def shape():
        sizes = [1] * chance.randint(1, 3)
        for factor, dim in zip(factors, sorted(chance.choices(range(len(sizes)), k=4)), strict=True):
            sizes[dim] *= factor
        return sizes

    x = leaf(*shape())
    factors = chance.sample(factors, 4) if chance.random() < 0.3 else factors
    new = shape()
    sweep(ranks, lambda x: x.reshape(new), x, meshes=[(2,), (4,), (2, 3)], most=5)


@pytest.mark.parametrize("placement", [S(0), S(1), S(2), Strided(1, 2)], ids=str)
def test_loss_of_flattened_logits(gloo, placement):
    def loss(logits, labels):
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].reshape(-1))

    logits = leaf(5, 8, 101)
    observed = agree(gloo, loss, (logits, placement), (torch.randint(101, (5, 8)), R))
    assert sent(observed) < (0.4 if placement == S(2) else 2) * logits.nbytes


def test_fewer_heads_than_ranks(ranks):
    observed = agree(ranks, lambda k: k.view(3, 2, 8).repeat_interleave(4, 1), (leaf(3, 16), S(1)))
    assert (placements_of(observed), collectives(observed)) == ((S(1),), 2)


@as_if_large
def test_a_pending_sum_passes(ranks):
    observed = agree(ranks, lambda x: F.pad(x[:, [1, 2]].flip(0), (1, 1)), (leaf(3, 4), P))
    assert (placements_of(observed), sent(observed)) == ((P,), 0)


def test_strict_mode_reports_a_result_that_must_be_gathered_into_its_target(ranks):
    placed = (torch.zeros(300_000), R), (torch.randperm(300_000), S(0))
    with meshfold.enabled(strict=True), pytest.raises(AssertionError, match=r"GatherError.*the result of scatter_"):
        agree(ranks, lambda x, index: x.scatter_(0, index, 1), *placed)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (IndexError, lambda x, i: x[:, 7]),
        (IndexError, lambda x, i: x[0, 0, 0]),
        (IndexError, lambda x, i: x[:, i]),
        (IndexError, lambda x, i: x[:, torch.ones(3, dtype=torch.bool)]),
        (IndexError, lambda x, i: x[:, 1.5]),
        (ValueError, lambda x, i: x[:, ::-1]),
        (RuntimeError, lambda x, i: x.narrow(1, 5, 4)),
        (RuntimeError, lambda x, i: x.__setitem__(at[:, 1:], torch.ones(7))),
        (IndexError, lambda x, i: x.__setitem__(at[:, i], 0)),
        (RuntimeError, lambda x, i: x.scatter(1, i.expand(2, 4), 1)),
        (RuntimeError, lambda x, i: x.gather(1, i.expand(2, 4))),
        (IndexError, lambda x, i: x.T.index_select(0, i)),
        (RuntimeError, lambda x, i: x.flip(1, 1)),
        (RuntimeError, lambda x, i: F.pad(x, (7, 0), "reflect")),
        (RuntimeError, lambda x, i: x.view(3, -1)),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, error, call):
    fail_alike(ranks, error, call, (torch.ones(2, 7), S(1)), (torch.tensor([0, 1, 7, 2]), S(0)))


@may_gather
@pytest.mark.parametrize("shape", [(15,), (5, 3)])
def test_a_view_whose_gradient_is_sharded_another_way(ranks, shape):
    sweep(ranks, lambda x, target: F.mse_loss(x, target.view(3, 5)), leaf(3, 5), leaf(*shape), meshes=[(2,), (2, 2)])


@pytest.mark.parametrize("placement", [R, S(1)], ids=str)
def test_a_tensor_may_stand_for_a_size(ranks, placement):
    agree(ranks, lambda x: [x.view(torch.tensor(n), -1) for n in (2, 5)], (leaf(2, 5), placement))


def test_reshapes_in_inference_mode(ranks):
    @torch.inference_mode()
    def call(x):
        return x.clone().flatten().unflatten(0, (6, 4)), x.clone().unflatten(0, (3, 2)), x.clone().T.ravel()

    sweep(ranks, call, torch.randn(6, 4), meshes=[(2,), (3,)])

"""chunk, split, cat, glu and repeat_interleave."""

import pytest
import torch
import torch.nn.functional as F
from support import (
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
    on,
    placements_of,
    sent,
    sweep,
)

from meshfold._torch.dtensor import local_of
from meshfold.tools.shards import distribute

CALLS = {
    "chunk": lambda x: x.chunk(4, 1),
    "chunk_by_keyword": lambda x: torch.chunk(input=x, chunks=2, dim=-1),
    "chunk_of_one": lambda x: x.chunk(1, 1),
    "chunk_with_a_piece_unused": lambda x: x.chunk(2, 1)[1],
    "split": lambda x: torch.split(x, 4, 1),
    "split_with_an_empty_piece": lambda x: x.split([1, 0, 5], dim=1),
    "overlapping_tensor_split": lambda x: x.tensor_split([4, 2], 1),
    "cat_with_itself": lambda x: torch.cat([x, x.new_empty(0), x], 1),
    "glu": F.glu,
    "repeat_interleave": lambda x: x.repeat_interleave(3, -1),
    "repeat_interleave_flat": lambda x: torch.repeat_interleave(x, 2),
    "repeat_interleave_never": lambda x: x.repeat_interleave(0, 1),
    "slice_copy": lambda x: torch.slice_copy(x, 1, 1, None, 2),
    "slice_scatter": lambda x: torch.slice_scatter(x, x.chunk(2, 1)[0], 1, 1, None, 2),
}


@may_gather
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        CALLS,
        "chunk_with_a_piece_unused",
        "split_with_an_empty_piece",
        "cat_with_itself",
        "glu",
        "repeat_interleave",
        "slice_scatter",
    ),
)
def test_every_placement(ranks, name):
    sweep(ranks, CALLS[name], leaf(3, 6), meshes=[(1,), (4,), (2, 3)], most=4)


@may_gather
def test_tensor_split_at_places_in_a_tensor(ranks):
    def split(x, places):
        return x.tensor_split(places, 1)

    x = leaf(3, 6), S(1)
    agree(ranks, split, x, (torch.tensor([1, 2, 5]), S(0)))
    agree(ranks, split, x, (torch.tensor(4), R))
    fail_alike(ranks, RuntimeError, split, x, (torch.tensor([1.0, 2.0]), R))


@pytest.mark.parametrize("mesh", [(2, 2, 2), (2, 3)], ids=["every_rank", "some_ranks"])
def test_nested_shards_go_straight_if_the_mesh_has_every_rank(ranks, mesh):
    observed = agree(ranks, F.glu, (leaf(3, 26), S(1)), mesh=mesh)
    assert collectives(observed) == (1 if mesh == (2, 2, 2) else 2)


@pytest.mark.parametrize("name", ["chunk", "glu", "repeat_interleave", "cat_with_itself"])
def test_second_gradient(ranks, name):
    def nonlinear(x):
        result = CALLS[name](x)
        return [each.pow(2) for each in (result if isinstance(result, tuple) else [result])]

    agree(ranks, nonlinear, (leaf(3, 6), S(1)), order=3)


@may_gather
def test_cat_of_other_dtypes_and_placements(ranks):
    sweep(ranks, lambda *xs: torch.cat(xs, -1), leaf(3, 2), leaf(3, 5, dtype=torch.float32), torch.arange(3)[:, None])


@as_if_large
def test_cat_of_pending_sums_stays_pending(ranks):
    observed = agree(ranks, lambda *xs: torch.cat(xs), (leaf(3), P), (leaf(2), P))
    assert (sent(observed), placements_of(observed)) == (0, (P,))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_cat_does_not_send_what_every_rank_has(ranks, needs_gradient):
    placed = (leaf(6, 4).detach().requires_grad_(needs_gradient), R), (leaf(3, 4), S(0))
    observed = agree(ranks, lambda *xs: torch.cat(xs).square(), *placed, mesh=(3,), order=2)
    assert sum(transfer.sent for each in observed for transfer in each.traffic["forward"]) == 2 * 4 * 8


def owners(length, ranks):
    return torch.arange(length) // -(-length // ranks)


@pytest.mark.parametrize(("length", "mesh"), [(40, (4,)), (37, (3,)), (40, (2, 2))])
def test_only_elements_whose_owner_changes_are_sent(gloo, length, mesh):
    count, x = 4 if len(mesh) == 2 else mesh[0], leaf(5, length)
    after = torch.cat([owners(each.shape[1], count) for each in x.chunk(2, 1)])
    observed = agree(gloo, lambda x: x.chunk(2, 1), (x, S(1)), mesh=mesh)
    assert sent(observed) == 2 * 5 * 8 * int((after != owners(length, count)).sum())
    assert (collectives(observed), collectives(observed, "backward")) == (1, 1)


def test_a_strided_shard_of_fused_halves_is_cut_for_free(ranks):
    observed = agree(ranks, lambda x: (F.glu(x), *x.chunk(2, 1)), (leaf(3, 16), Strided(1, 2)))
    assert (sent(observed), placements_of(observed)) == (0, (S(1),))


@pytest.mark.parametrize("placement", [S(1), P, Strided(1, 2)], ids=str)
def test_pieces_of_another_dim_are_views(ranks, placement):
    def job(mesh):
        x = distribute(torch.ones(4, 8), mesh, [placement])
        pieces = torch.chunk(x, 2, 0)
        return all(each._base is x and local_of(each).data_ptr() in range(*span(x)) for each in pieces)

    def span(x):
        return local_of(x).data_ptr(), local_of(x).data_ptr() + local_of(x).nbytes

    assert on(ranks, (2,), job) == [True, True]
    assert sent(agree(ranks, lambda x: x.chunk(2)[1], (leaf(4, 8), placement))) == 0


def written_through(write):
    def call(x):
        a, b = x.chunk(2)
        write(x, a, b)
        return a, b + 0, x + 0

    return call


WRITES = {
    "method": lambda x, a, b: a.zero_(),
    "both_in_turn": lambda x, a, b: (a.add_(1), b.mul_(a)),
    "view_of_a_piece": lambda x, a, b: b[:, 1].fill_(7),
    "piece_of_a_piece": lambda x, a, b: b.split(1)[1].neg_(),
    "item": lambda x, a, b: a.__setitem__((slice(None), 0), b[:, 1]),
    "out": lambda x, a, b: torch.add(b, 1, out=a),
    "foreach": lambda x, a, b: torch._foreach_mul_([a, b], 2),
    "aten": lambda x, a, b: torch.ops.aten.add_.Tensor(a, b),
    "functional": lambda x, a, b: F.relu(a, inplace=True),
    "init": lambda x, a, b: torch.nn.init.constant_(b, 4),
    "data": lambda x, a, b: a.data.add_(1),
    "one_of_our_ops": lambda x, a, b: a.cumsum_(0),
    "base": lambda x, a, b: x.mul_(2),
    "base_and_then_a_piece": lambda x, a, b: (x.add_(1), a[:, 0].zero_()),
    "base_through_data": lambda x, a, b: x.data.zero_(),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_pieces_of_the_sharded_dim_act_as_views(ranks, name, mode):
    call = written_through(WRITES[name])
    agree(ranks, mode()(lambda x: call(x.clone())[1:]), (torch.randn(6, 2), S(0)), metered=False)


UNSEEN_WRITES = {
    "piece": lambda x: x.chunk(2)[0].to_local().zero_(),
    "view_of_a_piece": lambda x: x[1:][:, 0].to_local().add_(1),
    "view_of_the_local": lambda x: x[2].to_local()[:1].neg_(),
    "piece_of_a_piece": lambda x: x[1:][1:].to_local().zero_(),
}


@pytest.mark.parametrize("name", UNSEEN_WRITES)
@pytest.mark.parametrize("keeps_the_piece", [False, True])
def test_a_write_through_to_local_is_never_lost_in_silence(ranks, name, keeps_the_piece):
    def job(mesh):
        x, other = (distribute(torch.ones(5, 2), mesh, [S(0)]) for _ in range(2))
        kept = [UNSEEN_WRITES[name](x)][:keeps_the_piece]
        with pytest.raises(RuntimeError, match=r"shape \[5, 2\] was written to through to_local"):
            x.full_tensor()
        return other.sum().item(), len(kept)

    assert on(ranks, (4,), job) == [(10, keeps_the_piece)] * 4


def test_reading_or_cloning_the_local_tensor_of_a_piece_is_no_write(ranks):
    def call(x):
        piece = x[1:]
        if hasattr(piece, "to_local"):
            piece.to_local().sum()
            piece.clone().to_local().zero_()
        piece.add_(1)
        x.mul_(2)
        return piece + 0, x + 0

    agree(ranks, call, (torch.randn(6, 2), S(0)), metered=False)


def test_leaving_a_stale_piece_reads_it_again(ranks):
    def job(mesh):
        x = distribute(torch.ones(6), mesh, [S(0)])
        piece = x.chunk(2)[1]
        x.mul_(3)
        return piece.full_tensor().tolist()

    assert on(ranks, (2,), job) == [[3, 3, 3]] * 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_piece_follows_its_base_when_only_a_detached_view_is_left(ranks, mode):
    def call(x):
        x = x.clone()
        orphan = x.chunk(2)[0].detach()[:, 1:]
        orphan.add_(5)
        x.mul_(2)
        return x, orphan + 0

    agree(ranks, mode()(call), (torch.randn(6, 2), S(0)), metered=False)


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda x: x.chunk(0)),
        (IndexError, lambda x: x.chunk(2, 2)),
        (RuntimeError, lambda x: x.split([2, 2], 1)),
        (RuntimeError, lambda x: torch.cat([x, x.T])),
        (RuntimeError, F.glu),
        (RuntimeError, lambda x: x.repeat_interleave(-1, 1)),
        (RuntimeError, lambda x: x.repeat_interleave(2, 1, output_size=9)),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, error, call):
    fail_alike(ranks, error, call, (torch.ones(4, 5), S(1)))


@may_gather
def test_a_replicated_column_beside_sharded_ones_gets_its_gradient(ranks):
    sweep(ranks, lambda column, x: torch.cat([column[:, None], x], 1), leaf(3), leaf(3, 5))


def test_a_plain_tensor_counts_as_replicated(ranks):
    observed = agree(ranks, lambda a, b: torch.cat([a, b]), (leaf(2, 5), None), (leaf(3, 5), S(1)))
    assert placements_of(observed) == (S(1),)
    assert sent(agree(ranks, lambda a, b: torch.cat([a, b]), (leaf(2, 5), R), (leaf(3, 5), S(1)))) == 0

"""Reductions that stay pending, reductions with large results, and data at the ends of its dtype."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, P, R, S, agree, as_if_large, collectives, leaf, on, placements_of, sent, sweep
from torch.linalg import vector_norm

import meshfold
from meshfold.cli import main
from meshfold.tools.shards import distribute

SUMS = {
    "mean": lambda x, y: x.mean(0),
    "nansum": lambda x, y: x.nansum(0),
    "norm_1": lambda x, y: vector_norm(x, 1, 0),
    "powsum": lambda x, y: torch.ops.aten.linalg__powsum(x.detach(), 3, [0]),
    "histc": lambda x, y: torch.histc(x.detach(), 4, -1, 1),
    "mse_loss": F.mse_loss,
    "huber_loss": lambda x, y: F.huber_loss(x, y, reduction="sum"),
    "cosine_loss": lambda x, y: F.cosine_embedding_loss(x, y, torch.ones_like(x[:, 0])),
    "eight_losses": lambda x, y: torch.stack([F.mse_loss(x * n, y) + F.l1_loss(x, y * n) for n in range(4)]).sum(),
}


@as_if_large
@pytest.mark.parametrize("function", [torch.add, torch.sub, lambda x, y: torch.addmm(y, x, y)])
def test_a_pending_sum_of_integers_stays_one_of_integers(ranks, function):
    agree(ranks, function, (torch.arange(9).view(3, 3), P), (torch.arange(9).view(3, 3) + 2**40, R))


@pytest.mark.parametrize("name", SUMS)
@as_if_large
def test_a_sum_stays_pending(ranks, name):
    observed = agree(ranks, SUMS[name], (leaf(5, 3), S(0)), (leaf(5, 3), S(0)))
    assert (sent(observed), placements_of(observed)) == (0, (P,))


@pytest.mark.parametrize("order", [1, 2, 3, INF])
def test_total_norm_takes_one_collective(ranks, order):
    def total(*tensors):
        return torch.nn.utils.get_total_norm(tensors, order, foreach=False)

    tensors = [(torch.randn(n + 1, 2), S(0) if n % 5 else R) for n in range(20)]
    assert collectives(agree(ranks, total, *tensors)) == 1


def later_ops(x, other):
    n, m = vector_norm(x), vector_norm(x, INF)
    both = torch.stack([n, other[0], other[1], vector_norm(x * 2)])
    pointwise = n + n, n - m, -n, n * -2, n / 3, 1 / n, n * n, n + 1, n > 1, n.maximum(m), n.double().float(), other * n
    return n, m, *pointwise, both, both.sum(), both.max(), both[1:], torch.stack([n, m]), n.expand(3), n.item()


@pytest.mark.parametrize("special", [1, 0, NAN, -INF, 1e30])
def test_ops_on_a_pending_norm(ranks, special):
    x, other = torch.randn(5, 2) * bool(special), torch.tensor([-0.3, -1e30])
    x[4, 1] = special
    agree(ranks, later_ops, (x, S(0)), (other, R), slack=0.01)
    agree(ranks, later_ops, (x, [S(0), S(1)]), (other, R), mesh=(2, 3), slack=0.01)


def test_a_pending_norm_can_be_redistributed_and_copied(ranks):
    def job(mesh):
        norm = vector_norm(distribute(torch.ones(9), mesh, [S(0)]))
        assert pickle.loads(pickle.dumps(norm.placements)) == copy.deepcopy(norm.placements) == norm.placements
        return norm.full_tensor().item(), norm.expand(5).redistribute(mesh, [S(0)]).full_tensor().tolist()

    assert on(ranks, (4,), job) == [(pytest.approx(3), pytest.approx([3] * 5))] * 4


def test_norms_on_every_placement(ranks):
    def norms(x):
        return vector_norm(x), vector_norm(x, 1), vector_norm(x, INF), vector_norm(x, -INF)

    sweep(ranks, norms, torch.randn(5, 3), most=4)


@pytest.mark.parametrize("name", ["_foreach_norm", "_foreach_max"])
def test_a_list_of_plain_tensors_and_dtensors_on_two_meshes(ranks, name):
    tensors, function = [torch.randn(5, 3) for _ in range(3)], getattr(torch, name)

    def job(mesh):
        flat = torch.distributed.DeviceMesh.from_group(mesh.get_group(1), mesh.device_type)
        mixed = [tensors[0], distribute(tensors[1], mesh, [S(0), S(1)]), distribute(tensors[2], flat, [S(0)])]
        return [x.item() for x in function(mixed)]

    assert on(ranks, (2, 2), job) == [pytest.approx([x.item() for x in function(tensors)])] * 4


@pytest.mark.parametrize(
    ("call", "stock"),  # the bytes that stock DTensor sends for each output on a rank, once the result is replicated
    [(lambda x: x.any(0), 1.5), (lambda x: x.amax(0), 24), (lambda x: vector_norm(x, dim=0), 18)],
)
def test_large_results_cost_no_more_than_in_stock(ranks, call, stock):
    x = leaf(8, 2**18, dtype=torch.float32)
    assert sent(agree(ranks, call, (x, S(0)))) <= 1.1 * stock * 4 * 2**18


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("n", [3, 9])
def test_a_row_of_the_smallest_number_has_no_spread(ranks, dtype, n):
    def spreads(x):
        return x.var(1), x.std(1), *torch.var_mean(x, 1), vector_norm(x, INF, 1), vector_norm(x, 2, 1), (x / 16).mean(1)

    agree(ranks, spreads, (torch.full((2, n), torch.finfo(dtype).min, dtype=dtype), S(1)))


def test_kernels_find_no_spread_either(ranks, kernels_for_tiny_tensors):
    x = torch.full((2, 301), torch.finfo(torch.bfloat16).min, dtype=torch.bfloat16)
    agree(ranks, lambda x: torch.var_mean(x, 1), (x, S(1)), mesh=(2,))


def test_a_refusal_says_what_the_sharded_dim_must_become(ranks):
    with meshfold.enabled(strict=True), pytest.raises(meshfold.GatherError, match=r"dim (\d) whole.* is Shard\(dim=\1"):
        on(ranks, (3,), lambda mesh: (q := distribute(torch.zeros(2, 4, 601, 8), mesh, [S(2)])) @ q.mT)


@pytest.mark.parametrize(
    ("shape", "mesh"), [("8x1000000000", "tp=100000000"), ("8x" + "9" * 20, "4"), ("8x8", "9" * 20)]
)
def test_explain_refuses_what_is_beyond_its_limits(capsys, shape, mesh):
    with pytest.raises(SystemExit):
        main(["explain", "softmax", "--shape", shape, "--mesh", mesh, "--shard", "1"])
    assert "at most" in capsys.readouterr().err


def test_the_function_explain_has_the_same_limits():
    for size, ranks in (8, 10**8), (2**57, 2):
        with pytest.raises(ValueError, match="at most"):
            meshfold.explain(torch.sum, torch.empty(size, device="meta"), mesh=[ranks], placements=[[S(0)]])


def test_logsumexp_of_complex_numbers_that_are_all_hidden(ranks):
    x = torch.complex(torch.tensor([[-INF, -INF, -INF], [1, -INF, 2]]), torch.zeros(2, 3))
    agree(ranks, lambda x: x.logsumexp(1), (x, S(1)))


def test_a_composite_view_of_a_pending_sum_sends_nothing_from_the_first_call_on(ranks):
    def job(mesh):
        x = distribute(torch.ones(()), mesh, [P])
        with torch.inference_mode():  # There the dispatcher gets the op whole.
            return [torch.atleast_3d(x).placements for _ in range(2)]

    assert on(ranks, (2,), job) == [[(P,), (P,)]] * 2

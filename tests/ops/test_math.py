import pytest
import torch
import torch.nn.functional as F
from core_cases import specials
from math_cases import MATH, linalg
from support import (
    INF,
    NAN,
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
from test_core import along, as_dtype
from torch import nn

import meshfold
from meshfold.ops.order import sort
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

TRANSPOSING = ("group_norm", "batch_norm", "batch_norm_frozen", "instance_norm")  # `mT` is slow to plan on 2-D meshes
ONE_OF_EACH_OP = [
    "prod",
    "any",
    "norm_2",
    "cumsum",
    "cumprod",
    "cummax",
    "nanmedian",
    "mode",
    "histc",
    "layer_norm",
    "group_norm",
    "batch_norm",
    "triu",
    "diagonal",
    "qr",
]
SMOOTH = [name for name in MATH if not name.endswith(("specials", "masked", "inf", "_0.5"))]


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(MATH, *ONE_OF_EACH_OP))
def test_every_placement(ranks, name):
    sweep(
        ranks, MATH[name].call, *MATH[name].build(5), most=4, meshes=[(4,)] if name in TRANSPOSING else [(4,), (2, 3)]
    )


@may_gather
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in MATH if name not in TRANSPOSING])
@pytest.mark.parametrize("n", [3, 13])
def test_every_placement_on_every_mesh(ranks, name, n):
    sweep(ranks, MATH[name].call, *MATH[name].build(n), meshes=[(1,), (3,), (8,), (2, 2), (2, 2, 2)], most=12)


@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        SMOOTH,
        "prod",
        "norm_2",
        "cumprod",
        "logcumsumexp",
        "cummax",
        "median",
        "layer_norm",
        "group_norm",
        "batch_norm",
        "qr",
        "svd",
    ),
)
def test_second_gradient(ranks, name):
    def nonlinear(*args):
        result = MATH[name].call(*args)
        return [x.pow(2) for x in (result if isinstance(result, tuple) else [result])]

    for call in (nonlinear, MATH[name].call):
        agree(ranks, call, *along(MATH[name].build(5)), order=2)


def placed_along(args):
    """As `along`, with the weights of a layer norm sharded like their features."""
    return [(x, S(0) if x.shape == args[0].shape[1:] else placement) for x, placement in along(args)]


@pytest.mark.parametrize("name", MATH)
@as_if_large
def test_traffic_does_not_grow_and_memory_follows_the_shard(ranks, name):
    case = MATH[name]
    short, long = (agree(ranks, case.call, *placed_along(case.build(n))) for n in (101, 401))
    assert sent(long) <= sent(short) + 200  # mode's counts go to whichever rank a value hashes to
    assert (collectives(long), collectives(long, "backward")) == (case.forward, case.backward)
    if long[0].values.get("gradient 0"):
        assert placements_of(long, "gradient 0") == (S(1),)


ON_KERNELS = ["norm_2", "norm_3", "nansum", "any", "median", "layer_norm", "rms_norm", "group_norm", "batch_norm"]


@pytest.mark.parametrize("name", exhaustive_except(ON_KERNELS, "norm_2", "median", "layer_norm"))
def test_generated_kernels_on_real_ranks(gloo, name):
    args = as_dtype(MATH[name].build(20_011), torch.float32)
    observed = agree(gloo, MATH[name].call, *placed_along(args), mesh=(3,))
    assert max(each.peak_bytes for each in observed) < (8 if name == "median" else 3) * sum(x.nbytes for x in args) / 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["norm_2", "cumsum", "median", "mode", "layer_norm", "rms_norm", "batch_norm"])
def test_low_precision(ranks, name, dtype):
    agree(ranks, MATH[name].call, *placed_along(as_dtype(MATH[name].build(9), dtype)))


@pytest.fixture(params=["splitters", "whole rows"])
def either_sort(request, monkeypatch):
    monkeypatch.setattr(sort.Sort, "prepare", lambda self, _: setattr(self, "reshards", request.param != "splitters"))


@may_gather
@pytest.mark.usefixtures("either_sort")
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "x", [torch.zeros(2, 11), torch.tensor([[0, -0.0, NAN, -INF, 1, NAN, INF, -0.0, 0]] * 2)], ids=["equal", "odd"]
)
def test_sort_is_stable(ranks, descending, x):
    sweep(
        ranks, lambda x: x.sort(dim=1, descending=descending, stable=True), x.clone().requires_grad_(), most=8, order=2
    )


@pytest.mark.usefixtures("either_sort")
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.float64])
def test_sort_and_selection_over_the_whole_range(ranks, dtype):
    x = torch.randint(-128, 128, (3, 50 * dtype.itemsize), dtype=torch.int8)
    x = x > 0 if dtype == torch.bool else x.view(dtype)
    calls = [lambda x: x.sort(stable=True), lambda x: x.argsort(stable=True, descending=True)]
    for call in calls if dtype == torch.bool else [*calls, lambda x: x.nanmedian(1), torch.nanmedian]:
        agree(ranks, call, (x, S(1)), mesh=(3,))


@pytest.mark.parametrize("make", [torch.randn, torch.zeros], ids=["random", "equal"])
def test_sort_moves_each_element_at_most_once_and_stays_balanced(gloo, make):
    keys = make(200_003)
    observed = agree(gloo, lambda x: x.sort(stable=True), (keys, S(0)))
    assert placements_of(observed) == (S(0),)
    assert sent(observed) < 200_000 + (2 * keys.nbytes * 0.76 if keys.any() else 0)
    peaks = [each.peak_bytes for each in observed]
    assert max(peaks) < 1.1 * min(peaks) < 24 * keys.nbytes / 4


@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
def test_sort_of_rows_that_travel_as_long_runs(gloo, mesh):
    x = torch.randint(1000, (3, 120_001)).double()
    x[1] = x[1].sort().values  # stays where it is
    observed = agree(gloo, lambda x: x.sort(stable=True), (x.requires_grad_(), S(1)), mesh=mesh, order=2)
    assert placements_of(observed) == (S(1),) * len(mesh)


def test_sort_names_its_elements_with_64_bits_where_needed(ranks, monkeypatch):
    monkeypatch.setattr(sort, "_holding", lambda _: torch.int64)
    agree(ranks, lambda x: x.sort(), (leaf(2, 23), S(1)), mesh=(3,))


@pytest.mark.parametrize(("call", "bytes_each"), [(torch.sort, 10), (torch.argsort, 6)])
def test_short_rows_are_resharded_rather_than_searched_for_splitters(ranks, call, bytes_each):
    x = torch.randint(9, (1200, 30)).float()
    with meshfold.enabled(strict=True):
        observed = agree(ranks, lambda x: call(x, dim=1, stable=True), (x, S(1)), mesh=(3,))
    assert placements_of(observed) == (S(1),)
    assert sent(observed) == bytes_each * x.numel() * 2 // 3


def test_sorting_a_strided_shard_is_no_gather(ranks):
    with meshfold.enabled(strict=True):
        observed = agree(ranks, lambda x: x.sort(), (leaf(2, 23), Strided(1, 3)))
    assert {transfer.name for transfer in observed[0].traffic["backward"]} == {"all_to_all"}


def test_mode_of_distinct_values_sends_each_once(ranks):
    x = torch.randperm(20_000).float().view(1, -1)
    x[0, 77] = x[0, 19_000] = x[0, 5]
    observed = agree(ranks, lambda x: x.mode(1).values, (x, S(1)))
    assert sent(observed) < 3 * x.nbytes
    assert max(each.traffic["forward"][1].received for each in observed) < 3 * x.nbytes / 4


def test_mode_points_to_the_last_occurrence(ranks):
    agree(ranks, torch.mode, (torch.tensor([[2.0, 1, 2, 1, 3, 0], [5, 5, 5, 5, 5, 5]]).requires_grad_(), S(1)))


@pytest.mark.parametrize("name", ["_foreach_norm", "_foreach_powsum", "_foreach_max"])
def test_a_list_takes_one_collective(ranks, name):
    tensors = [(torch.randn(5, 3), S(0)), (torch.randn(2), S(0)), (torch.randn(3), R), (torch.randn(4, 9).half(), S(1))]
    assert collectives(agree(ranks, lambda *xs: getattr(torch, name)(xs), *tensors)) == 1


def test_lists_of_pending_tensors_and_with_gradients(ranks):
    agree(ranks, lambda *xs: torch._foreach_norm(xs, INF), (torch.randn(5), P), (torch.randn(5), S(0)))
    agree(ranks, lambda *xs: torch._foreach_norm(xs, 1), (leaf(5), S(0)), (leaf(3, 2), S(1)))


def test_clip_grad_norm_takes_one_collective(gloo):
    def clip(*gradients):
        parameters = [nn.Parameter(torch.zeros_like(each)) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return nn.utils.clip_grad_norm_(parameters, 0.1).item()

    assert (
        collectives(agree(gloo, clip, (torch.randn(5, 3), S(0)), (torch.randn(3), R), (torch.randn(2, 7), S(1)))) == 1
    )


@pytest.mark.parametrize("of_statistics", [R, S(0), None], ids=str)
@pytest.mark.parametrize("placements", [[S(1), S(1)], [S(0), S(1)], [S(2), S(0)]], ids=str)
@pytest.mark.parametrize("norm", [F.batch_norm, F.instance_norm])
def test_running_statistics_change(ranks, norm, placements, of_statistics):
    running = [(torch.rand(3, dtype=torch.float64), of_statistics) for _ in range(2)]
    agree(
        ranks,
        lambda x, *running: norm(x, *running, None, None, True),
        (leaf(3, 3, 5), placements),
        *running,
        mesh=(2, 2),
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w, m, v: torch.native_batch_norm(x, w, w, m, v, True, 0.1, 1e-5),
        lambda x, w, m, v: torch._native_batch_norm_legit(x, w, None, True, 0.1, 1e-5),
        lambda x, w, m, v: torch._native_batch_norm_legit_no_training(x, w, w, m, v, 0.1, 1e-5),
        lambda x, w, m, v: torch.ops.aten._batch_norm_with_update(x, w, w, m, v, 0.1, 1e-5),
    ],
)
@pytest.mark.parametrize("dim", [0, 1])
def test_batch_norm_variants(ranks, call, dim):
    running = [(torch.rand(3, dtype=torch.float64), R) for _ in range(2)]
    agree(ranks, call, (leaf(5, 3, 2), S(dim)), (leaf(3), R), *running)


def test_groups_that_straddle_shards(ranks):
    agree(
        ranks, lambda x, w: F.group_norm(x, 2, w), (leaf(2, 10, 3), [S(1), S(1)]), (leaf(10), R), mesh=(2, 3), order=2
    )


WRITES = {
    "tril_": lambda x: x.tril_(),
    "cumsum_": lambda x: x.cumsum_(1),
    "diagonal": lambda x: x.diagonal(0, 1, 2).add_(7),
    "offset diagonal": lambda x: linalg.diagonal(x, offset=-1).zero_(),
    "view of a diagonal": lambda x: x.diagonal(1, 1, 2).unsqueeze(0).mul_(3),
    "after the base changed": lambda x: (diagonal := x.diagonal(0, 1, 2), x.mul_(2), diagonal.add_(1))[2],
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("placement", [S(0), S(1), S(2), P], ids=str)
def test_writes_land(ranks, name, placement):
    agree(ranks, WRITES[name], (torch.randn(2, 5, 5), placement))
    agree(ranks, lambda x: (y := x.clone(), WRITES[name](y))[0], (leaf(2, 5, 5), placement))


def test_a_write_to_a_view_of_a_diagonal_lands_in_inference_mode(ranks):
    agree(ranks, torch.inference_mode()(lambda x: x.diagonal().unsqueeze(0).add_(1) + 0), (torch.ones(4, 4), S(0)))


def test_an_offset_diagonal_matrix_is_sharded(ranks):
    with meshfold.enabled(strict=True):
        assert placements_of(agree(ranks, lambda x: x.diag(-2), (leaf(9), S(0)), order=2)) == (S(0),)


def well_conditioned(*shape):
    return (torch.randn(shape, dtype=torch.float64) + 4 * torch.eye(shape[-1])).requires_grad_()


@pytest.mark.parametrize(
    ("a", "of_a", "b", "of_b"),
    [
        ((4, 4, 4), S(0), (4, 4, 4, 2), S(1)),
        ((4, 4), R, (3, 4, 9), S(2)),
        ((8, 2, 2), S(0), (2, 2), R),  # a shard of the matrices has the shape for which `b` would be vectors
        ((5, 3, 3), S(0), (5, 3), S(0)),
    ],
)
def test_solve_broadcasts_and_sends_nothing(ranks, a, of_a, b, of_b):
    observed = agree(ranks, linalg.solve, (well_conditioned(*a), of_a), (leaf(*b), of_b), order=2)
    assert collectives(observed) == 0


@as_if_large
def test_solve_is_linear_in_the_right_hand_side(ranks):
    observed = agree(ranks, linalg.solve, (well_conditioned(3, 3).detach(), R), (leaf(3, 2), P), order=2)
    assert (sent(observed), placements_of(observed)) == (0, (P,))


@pytest.mark.parametrize("call", [linalg.inv, linalg.cholesky, linalg.lu_factor, lambda a: linalg.solve(a, a)])
@pytest.mark.parametrize("mesh", [(4,), (2, 2)])
def test_a_singular_matrix_on_one_rank_raises_on_all(gloo, call, mesh):
    matrices = torch.eye(3).repeat(5, 1, 1)
    matrices[3] = 0
    fail_alike(gloo, RuntimeError, call, (matrices, S(0)), mesh=mesh)


def test_a_derivative_that_fails_on_one_rank_raises_on_all(ranks):
    fail_alike(ranks, RuntimeError, linalg.eig, (leaf(1, 3, 3, dtype=torch.complex128), S(0)))


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (RuntimeError, lambda x: x.kthvalue(8, 1)),
        (RuntimeError, lambda x: torch.histc(x)),
        (RuntimeError, lambda x: F.group_norm(x, 2)),
        (RuntimeError, lambda x: F.layer_norm(x, [6])),
        (torch.linalg.LinAlgError, lambda x: linalg.svd(x.mT, full_matrices=False)),
    ],
)
def test_bad_input_raises_on_every_rank(ranks, error, call):
    fail_alike(ranks, error, call, (specials(7)[0].detach()[:3], S(1)))


def test_matrix_dims_must_be_whole(ranks):
    def job(mesh):
        with (
            Meter() as meter,
            pytest.raises(meshfold.GatherError, match=r"linalg.eigh of float32\[8, 8\] needs dim 1 whole"),
        ):
            linalg.eigh(distribute(torch.eye(8), mesh, [S(1)]))
        return meter.sent

    with meshfold.enabled(strict=True):
        assert on(ranks, (2,), job) == [0, 0]


def test_tall_qr_of_a_rank_deficient_matrix_is_orthonormal(ranks):
    def check(x):
        q, r = linalg.qr(x)
        return q.mT @ q, q @ r

    x = torch.zeros(11, 3, dtype=torch.float64)
    x[5:7] = 1
    agree(ranks, check, (x, S(0)))


@pytest.mark.parametrize(
    "call", [lambda x: x.prod(0), lambda x: x.cumprod(1), lambda x: x.cummax(0).values, linalg.det]
)
def test_a_rank_with_an_empty_shard_records_the_same_graph(ranks, call):
    # Unmetered: under any dispatch mode, PyTorch differentiates det by a formula whose third order is NaN.
    agree(ranks, lambda x: call(x).pow(2), (leaf(3, 2, 2), S(0)), order=3, metered=False)


def test_third_gradient_of_layer_norm(ranks):
    def norm(x):  # PyTorch's own op holds its statistics constant at this order
        if type(x) is not torch.Tensor:
            return F.layer_norm(x, [5], eps=0.1)
        return (x - x.mean(1, keepdim=True)) * (x.var(1, correction=0, keepdim=True) + 0.1).rsqrt()

    agree(ranks, norm, (leaf(2, 5), S(1)), order=3)

import pytest
import torch
import torch.nn.functional as F
from core_cases import CORE
from support import (
    INF,
    NAN,
    P,
    R,
    S,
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
from torch.distributed.tensor import Partial

ONE_OF_EACH_OP = [
    "mean",
    "amax_specials",
    "var_mean",
    "logsumexp",
    "softmax",
    "argmax_flat",
    "max_dim",
    "topk",
    "gather_cropped",
    "nll_loss",
    "cross_entropy_image",
    "cross_entropy_soft",
]
SMOOTH = [name for name in CORE if not name.endswith(("specials", "constant", "safe_softmax"))]


def along(args):
    """Shard dim 1 of the first argument, and of any other of its shape."""
    return [(x, S(1) if x.shape == args[0].shape else R) for x in args]


def as_dtype(args, dtype):
    return [x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(CORE, *ONE_OF_EACH_OP))
def test_every_placement(ranks, name):
    sweep(ranks, CORE[name].call, *CORE[name].build(5), most=6)


@may_gather
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CORE)
@pytest.mark.parametrize("n", [3, 8, 13])
def test_every_placement_on_every_mesh(ranks, name, n):
    meshes = [(1,), (2,), (3,), (8,), (1, 2), (2, 2), (2, 3), (2, 2, 2)]
    sweep(ranks, CORE[name].call, *CORE[name].build(n), meshes=meshes, most=30)


@may_gather
@pytest.mark.parametrize(
    "name",
    exhaustive_except(SMOOTH, "mean", "amax", "std_mean", "logsumexp", "softmax", "max_dim", "cross_entropy_weighted"),
)
def test_second_gradient(ranks, name):
    def nonlinear(*args):  # makes the gradient that reaches the op depend on its input
        result = CORE[name].call(*args)
        return [x.pow(2) for x in (result if isinstance(result, tuple) else [result])]

    sweep(ranks, nonlinear, *CORE[name].build(5), meshes=[(3,)], order=2)
    first, *others = CORE[name].build(5)
    agree(ranks, nonlinear, (first, [S(0), S(1)]), *((x, R) for x in others), mesh=(2, 3), order=2)
    agree(ranks, nonlinear, *along(CORE[name].build(5)), order=3)


@pytest.mark.parametrize("name", CORE)
@as_if_large
def test_traffic_does_not_grow_with_the_sharded_dim(ranks, name):
    case = CORE[name]
    short, long = (agree(ranks, case.call, *along(case.build(n))) for n in (41, 301))
    assert sent(short) == sent(long) < 10_000
    assert (collectives(long), collectives(long, "backward")) == (case.forward, case.backward)
    if "gradient 0" in long[0].values:
        assert placements_of(long, "gradient 0") == (S(1),)


@pytest.mark.parametrize("name", ["sum", "amax", "var", "softmax", "log_softmax", "argmax", "max_dim", "topk"])
def test_another_sharded_dim_costs_nothing(ranks, name):
    observed = agree(ranks, CORE[name].call, (*CORE[name].build(7), S(0)))
    assert sent(observed) == 0
    assert placements_of(observed) == (S(0),)


@pytest.mark.parametrize(
    "name", exhaustive_except(CORE, "amax", "var", "softmax_specials", "argmax", "topk", "cross_entropy_weighted")
)
def test_generated_kernels_on_real_ranks(gloo, name):
    case = CORE[name]
    observed = agree(gloo, case.call, *along(as_dtype(case.build(20_011), torch.float32)), mesh=(2,))
    assert (collectives(observed), collectives(observed, "backward")) == (max(case.forward, 1), case.backward)


DISTINCT = [name for name in CORE if not name.startswith(("topk", "sum_cast"))]  # PyTorch's own topk breaks ties freely


@pytest.mark.parametrize(
    "dtype", exhaustive_except([torch.float16, torch.bfloat16, torch.float32], torch.float16, torch.bfloat16)
)
@pytest.mark.parametrize("name", DISTINCT)
def test_narrower_floats(ranks, name, dtype):
    agree(ranks, CORE[name].call, *along(as_dtype(CORE[name].build(9), dtype)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", DISTINCT)
def test_kernels_in_every_float_type(ranks, kernels_for_tiny_tensors, name, dtype):
    agree(ranks, CORE[name].call, *along(as_dtype(CORE[name].build(77), dtype)), mesh=(3,))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers(ranks, dtype):
    def calls(x):
        index = x.argmax(1, keepdim=True)
        exact = x.sum(1), x.sum(dtype=dtype), x.amax(1), x.min(), *x.min(1), index, x.gather(1, index)
        return *exact, x.logsumexp(1), x.mean(1, dtype=torch.float32), x.topk(4, 1, largest=False).values

    def on_bools(x):
        return x.sum(1), x.sum(dtype=torch.bool), x.amax(1), x.min(), *x.max(1), x.logsumexp(1)

    if dtype == torch.bool:
        agree(ranks, on_bools, (torch.rand(3, 5) > 0.7, S(1)))
    else:
        limits = torch.iinfo(dtype)
        x = torch.randint(0, 100, (4, 5), dtype=dtype)
        x[0], x[1] = limits.min, limits.max
        agree(ranks, calls, (x, S(1)))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex(gloo, dtype):
    def calls(x, index):
        return x.sum(1), x.mean(), *torch.var_mean(x, 1), x.std(1), x.logsumexp(1), x.gather(1, index)

    for placement in (S(1), P):
        agree(gloo, calls, (leaf(3, 5, dtype=dtype), placement), (torch.randint(0, 5, (3, 2)), R), order=2)


SHAPELESS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(),
    "var": lambda x: x.var(-1, correction=0),
    "amax": lambda x: x.amax(-1),
    "argmin": lambda x: x.argmin(-1),
    "max": lambda x: x.max(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "topk": lambda x: x.topk(1),
}


@pytest.mark.parametrize("name", SHAPELESS)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3)], ids=str)
def test_scalars_and_tensors_without_rows(ranks, name, shape):
    sweep(ranks, SHAPELESS[name], leaf(*shape), meshes=[(3,)])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", ["sum", "mean", "var", "logsumexp", "softmax"])
def test_rows_without_elements(ranks, name):
    sweep(ranks, SHAPELESS[name], leaf(3, 0), meshes=[(2,)])


@pytest.mark.parametrize("name", ["var", "softmax", "argmax_flat", "max_dim", "topk", "cross_entropy_soft"])
def test_transposed_operands_on_kernels(ranks, kernels_for_tiny_tensors, name):
    args = [x.detach().transpose(0, -1).contiguous().transpose(0, -1).requires_grad_() for x in CORE[name].build(21)]
    agree(ranks, CORE[name].call, *along(args), mesh=(2,))


def test_strided_view_of_a_dtensor(ranks, kernels_for_tiny_tensors):
    agree(ranks, lambda x: x[::2].logsumexp(1), (leaf(6, 21), S(1)), mesh=(2,))


@may_gather
@pytest.mark.parametrize("target", [torch.tensor(3), torch.arange(5.0).double()], ids=["label", "soft"])
def test_one_unbatched_row(ranks, target):
    sweep(ranks, F.cross_entropy, leaf(5), target, meshes=[(4,)])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss_takes_one_collective_for_each_mesh_dim(ranks, reduction):
    def loss(x, labels, weight):
        return F.cross_entropy(x, labels, weight, reduction=reduction, label_smoothing=0.1)

    x, labels, weight = CORE["cross_entropy_weighted"].build(11)
    observed = agree(ranks, loss, (x, [S(0), S(1)]), (labels, [S(0), R]), (weight, R), mesh=(2, 3))
    assert (collectives(observed), collectives(observed, "backward")) == (2, 0)


@as_if_large
def test_pending_sums_pass_through_linear_ops(ranks):
    observed = agree(ranks, lambda x: (x.sum(1), x.mean()), (leaf(3, 5), P))
    assert sent(observed) == 0


@pytest.mark.parametrize("reduce_op", ["avg", "max", "min"])
def test_other_pending_reductions(ranks, reduce_op):
    agree(ranks, lambda x: (x.sum(1), x.var(1)), (leaf(3, 5), Partial(reduce_op)))


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("n", "k"), [(5, 5), (9, 0), (40, 7), (40_003, 9)])
def test_topk_is_the_start_of_a_stable_sort(ranks, largest, n, k):
    def top(x):
        if type(x) is torch.Tensor:
            return [part[:, :k] for part in x.sort(dim=1, descending=largest, stable=True)]
        return list(x.topk(k, largest=largest))

    x = torch.randint(0, max(3, n // 8), (6, n)).float()
    x[0], x[1], x[2, : n - 2], x[3, ::3], x[4, : n - 3], x[4, -1] = -INF, NAN, NAN, NAN, NAN, INF
    agree(ranks, top, (x.requires_grad_(), S(1)), mesh=(2,) if n > 100 else (4,))


@pytest.mark.parametrize("n", [9, 50_001])
@pytest.mark.parametrize(("offset", "scale"), [(1e6, 1), (0, 1e30), (0, 1e-30)])
def test_std_keeps_every_digit(ranks, n, offset, scale):
    x = torch.randn(2, n) * scale + offset
    agree(ranks, lambda x: x.std(1) / scale, (x, S(1)), slack=0.01)


def test_large_logits_do_not_cancel(ranks):
    x, labels = torch.randn(4, 301) + 1e6, torch.randint(0, 301, (4,))
    agree(ranks, lambda x, y: F.cross_entropy(x, y, label_smoothing=0.5), (x.requires_grad_(), S(1)), (labels, R))


def test_low_precision_is_accumulated_in_float32(ranks):
    x = torch.ones(2, 70_001, dtype=torch.bfloat16)
    observed = agree(ranks, lambda x: x.mean(1), (x, S(1)), mesh=(2,), slack=1e-3)
    assert sent(observed) == 2 * 2 * 4


LEAN = {
    "cross_entropy": (1.1, lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1)),
    "softmax": (2.1, lambda x, y: x.softmax(1)),
    "logsumexp": (1.1, lambda x, y: x.logsumexp(1)),
    "var": (1.1, lambda x, y: x.var(1)),
    "amax": (1.1, lambda x, y: x.amax(1)),
    "max": (1.1, lambda x, y: x.max(1)),
    "topk": (1.1, lambda x, y: x.topk(3)),
    "mean": (0.01, lambda x, y: x.mean()),  # Its gradient is one number, expanded.
    "gather": (1.1, lambda x, y: x.gather(1, y[:, None])),
    "nll_loss": (1.1, F.nll_loss),
}


@pytest.mark.parametrize("name", LEAN)
def test_peak_memory_is_the_shards_of_the_results(ranks, name):
    shards, call = LEAN[name]
    x, labels = leaf(8, 40_000, dtype=torch.float32), torch.randint(0, 40_000, (8,))
    observed = agree(ranks, call, (x, S(1)), (labels, R))
    assert min(int(shards), 1) <= max(each.peak_bytes for each in observed) / (x.nbytes / 4) <= shards

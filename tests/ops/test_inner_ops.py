"""The ops that PyTorch's composites and autograd formulas call, called directly."""

import pytest
import torch
import torch.nn.functional as F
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
    may_gather,
    placements_of,
    sent,
    sweep,
)

aten, prims = torch.ops.aten, torch.ops.prims
ALL = [True] * 3


def data(*shape):
    return torch.randn(shape, dtype=torch.float64)


def softmax(name):
    return lambda n: (lambda g, y: getattr(aten, name)(g, y, 1, y.dtype), data(2, n), data(2, n).softmax(1))


def nll(reduction, *space):
    def case(n):
        x, labels, weight = data(3, n, *space), torch.randint(n, (3, *space)), data(n).abs()
        name = "nll_loss2d" if space else "nll_loss"
        loss, total = getattr(aten, f"{name}_forward")(x, labels, weight, reduction, 1)
        backward = getattr(aten, f"{name}_backward")
        return (
            lambda x, g, *others: backward(g, x, *others[:2], reduction, 1, others[2]),
            x,
            loss,
            labels,
            weight,
            total,
        )

    return case


def layer_norm(mask):
    def case(n):
        x, weight = data(3, n), data(n)
        _, mean, rstd = aten.native_layer_norm(x, [n], weight, weight, 1e-5)
        backward = aten.native_layer_norm_backward
        return lambda g, x, m, r, w: backward(g, x, [n], m, r, w, w, mask), data(3, n), x, mean, rstd, weight

    return case


def batch_norm(training):
    def call(g, x, weight, mean, scale):
        return aten.native_batch_norm_backward(g, x, weight, mean, scale, mean, scale, training, 1e-3, ALL)

    return lambda n: (call, data(2, 3, n), data(2, 3, n), data(3), data(3), data(3).abs())


def group_norm(n):
    def call(g, x, mean, rstd, weight):
        return aten.native_group_norm_backward(g, x, mean, rstd, weight, 2, 6, n, 2, ALL)

    return call, data(2, 6, n), data(2, 6, n), data(2, 2), data(2, 2), data(6)


def upsampling(name, *options, axes=2):
    def case(n):
        small, large = [2] * (axes - 1) + [n], [3] * (axes - 1) + [2 * n + 1]
        return lambda g: getattr(aten, f"{name}_backward")(g, large, [2, 2, *small], *options), data(2, 2, *large)

    return case


def max_pool(n):
    x, window = data(2, 2, 4, n), ([3, 3], [2, 2], [1, 1], [1, 1], False)
    y, indices = aten.max_pool2d_with_indices(x, *window)
    return lambda g, x, i: aten.max_pool2d_with_indices_backward(g, x, *window, i), y, torch.zeros_like(x), indices


def avg_pool(n):
    x = data(2, 2, 4, n)
    return lambda g, x: aten.avg_pool2d_backward(g, x, [3], [2], [1], False, True, None), F.avg_pool2d(x, 3, 2, 1), x


def convolution(n):
    def call(g, x, weight):
        return aten.convolution_backward(g, x, weight, [3], [1], [1], [1], False, [0], 1, output_mask=ALL)

    return call, data(2, 3, n), data(2, 2, n), data(3, 2, 3)


def sampling(n):
    def call(g, x, grid):
        return aten.grid_sampler_2d_backward(g, x, grid, 0, 0, False, [True, True])

    return call, data(2, 2, 3, n), data(2, 2, 4, 4), data(2, 3, n, 2).tanh()


# Each builds a call and its tensors, whose long dim has length `n`. Then come its collectives when that is sharded.
BACKWARDS = {
    "softmax": (softmax("_softmax_backward_data"), 1),
    "log_softmax": (softmax("_log_softmax_backward_data"), 1),
    "nll_mean": (nll(1), 0),
    "nll_none": (nll(0), 0),
    "nll_image": (nll(2, 2, 3), 0),
    "layer_norm": (layer_norm(ALL), 1),
    "layer_norm_bias": (layer_norm([False, False, True]), 0),
    "batch_norm": (batch_norm(True), 1),
    "frozen_batch_norm": (batch_norm(False), 0),
    "group_norm": (group_norm, 1),
    "nearest": (upsampling("upsample_nearest1d", axes=1), 2),
    "bicubic": (upsampling("upsample_bicubic2d", False), 2),
    "max_pool": (max_pool, 2),
    "avg_pool": (avg_pool, 2),
    "adaptive_pool": (lambda n: (aten._adaptive_avg_pool2d_backward, data(2, 2, 2, n - 1), data(2, 2, 3, n)), 2),
    "convolution": (convolution, 2),
    "grid_sampler": (sampling, 0),
}


def long_dims_sharded(tensors):
    return [(x, next((S(dim) for dim, size in enumerate(x.shape) if size > 9), R)) for x in tensors]


@may_gather
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        BACKWARDS, "softmax", "nll_mean", "layer_norm", "batch_norm", "bicubic", "max_pool", "convolution"
    ),
)
def test_backward_on_every_placement(ranks, name):
    sweep(ranks, *BACKWARDS[name][0](5), most=3)


@pytest.mark.parametrize("name", BACKWARDS)
@as_if_large
def test_backward_sends_little_along_a_sharded_dim(ranks, name):
    case, most = BACKWARDS[name]
    call, *tensors = case(401)
    observed = agree(ranks, call, *long_dims_sharded(tensors))
    assert collectives(observed) <= most
    assert sent(observed) < 4000


@pytest.mark.parametrize("name", ["layer_norm", "frozen_batch_norm", "nearest", "max_pool", "convolution"])
@as_if_large
def test_backward_of_a_sharded_batch_sends_nothing(ranks, name):
    call, *tensors = BACKWARDS[name][0](5)
    placed = [(x, S(0) if x.ndim > 1 and len(x) == len(tensors[0]) else R) for x in tensors]
    assert sent(agree(ranks, call, *placed)) == 0


@pytest.mark.parametrize("name", ["softmax", "bicubic", "max_pool", "convolution"])
@as_if_large
def test_a_pending_gradient_stays_pending(ranks, name):
    call, gradient, *others = BACKWARDS[name][0](5)
    observed = agree(ranks, call, (gradient, P), *((x, R) for x in others))
    assert (sent(observed), placements_of(observed)) == (0, (P,))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch._C._AutoDispatchBelowAutograd, torch.no_grad])
def test_backward_works_where_autograd_is_off(ranks, mode):
    call, *tensors = convolution(21)

    def without_autograd(*args):
        with mode():
            return call(*args)

    agree(ranks, without_autograd, *long_dims_sharded(tensors))


@pytest.mark.parametrize("dim", [0, 1])
def test_low_precision_parameter_gradients_are_merged(ranks, dim):
    call, *tensors = layer_norm(ALL)(5)
    g, x, *others = (each.bfloat16() for each in tensors)
    observed = agree(ranks, call, (g, S(dim)), (x, S(dim)), *((each, R) for each in others))
    assert placements_of(observed, "result 1") != (P,)


def symmetric(x):
    return x + x.mT


def reductions(x):
    return prims.var(x, [1], 1), *(getattr(prims, name)(x, [1]) for name in ("sum", "prod", "amax", "amin"))


FORWARDS = {
    "nll_mean": lambda: (lambda *a: aten.nll_loss_forward(*a, 1, 2), leaf(3, 5), torch.tensor([1, 2, 4]), data(5)),
    "nll_none": lambda: (lambda *a: aten.nll_loss_forward(*a, None, 0, 2), leaf(3, 5), torch.tensor([1, 2, 4])),
    "nll_row": lambda: (lambda *a: aten.nll_loss_forward(*a, 0, 2), leaf(5), torch.tensor(1), data(5)),
    "nll_image": lambda: (
        lambda *a: aten.nll_loss2d_forward(*a, None, 2, 2),
        leaf(2, 5, 3, 2),
        torch.randint(5, (2, 3, 2)),
    ),
    "rms_norm": lambda: (lambda x, w: aten._fused_rms_norm(x, [5], w, None), leaf(3, 5), leaf(5)),
    "group_norm": lambda: (lambda x, w: aten.native_group_norm(x, w, None, 2, 6, 5, 2, 0.1), leaf(2, 6, 5), leaf(6)),
    "prims": lambda: (reductions, data(3, 5)),
    "det": lambda: (aten._linalg_det, leaf(5, 3, 3)),
    "det_transposed": lambda: (lambda x: aten._linalg_det(x.mT), leaf(2, 3, 3)),
    "slogdet": lambda: (aten._linalg_slogdet, leaf(5, 3, 3)),
    "solve": lambda: (aten._linalg_solve_ex, leaf(5, 3, 3), leaf(5, 3, 2)),
    "solve_with_info": lambda: (torch.linalg.solve_ex, leaf(2, 3, 3), leaf(2, 3)),
    "solve_transposed": lambda: (lambda a, b: aten._linalg_solve_ex(a.mT, b), leaf(3, 3), leaf(2, 3, 5)),
    "eigh": lambda: (lambda x: [each.abs() for each in aten._linalg_eigh(x)], symmetric(data(5, 3, 3))),
    "eigenvalues": lambda: (lambda x: aten._linalg_eigh(x, "U", False), data(5, 3, 3)),
    "svd": lambda: (lambda x: [each.abs() for each in aten._linalg_svd(x)], data(2, 9, 2)),
    "singular_values": lambda: (lambda x: aten._linalg_svd(x, False, False), data(2, 9, 2)),
}


@may_gather
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        FORWARDS, "nll_mean", "rms_norm", "group_norm", "prims", "det_transposed", "solve_transposed", "eigh", "svd"
    ),
)
def test_forward_on_every_placement(ranks, name):
    sweep(ranks, *FORWARDS[name](), most=2)


def test_all_ranks_raise_for_a_code_that_one_holds(ranks):
    def check(info):
        return aten._linalg_check_errors(info, "linalg.inv", is_matrix=False)

    codes = torch.zeros(5, dtype=torch.int32)
    agree(ranks, check, (codes, S(0)))
    codes[4] = 2
    fail_alike(ranks, torch.linalg.LinAlgError, check, (codes, S(0)))

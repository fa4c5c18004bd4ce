"""meshfold.ops, against their formulas."""

import re
from functools import partial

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
    leaf,
    may_gather,
    on,
    placements_of,
    sent,
    sweep,
)

import meshfold
from meshfold import ops
from meshfold.tools.shards import distribute


def rms_norm(x, gamma):
    rstd = (x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + 1e-6).rsqrt()
    return x * rstd * gamma, rstd.detach()


def rotary_mul(x, cos, sin, mode="half"):
    if mode == "half":
        a, b = x.chunk(2, -1)
        return x * cos + torch.cat([-b, a], -1) * sin
    return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin


def cross_entropy(x, target, weight=None, reduction="mean", label_smoothing=0.0, z_loss=0.0, return_aux=False):
    logsumexp = x.logsumexp(1)
    counted = torch.ones_like(logsumexp) if target.is_floating_point() else (target != -100).to(x.dtype)
    z_term = z_loss * logsumexp.square() * counted
    if reduction != "none":
        by_weight = weight is not None and not target.is_floating_point()
        divisor = (counted * weight[target.clamp(min=0)] if by_weight else counted).sum()
        z_term = z_term.sum() / (divisor if reduction == "mean" else 1)
    loss = F.cross_entropy(x, target, weight, reduction=reduction, label_smoothing=label_smoothing) + z_term
    return (loss, x.log_softmax(1), z_term, logsumexp) if return_aux else loss


def grouped(y, x, w, ends):
    starts = [0, *ends[:-1]]
    return y + torch.stack([x[a:b].T @ w[a:b] for a, b in zip(starts, ends, strict=True)]).view(y.shape)


def labels(*shape, classes):
    target = torch.randint(classes, shape)
    target.view(-1)[1] = -100
    return target


def both(function, formula, build, **options):
    return partial(function, **options), partial(formula, **options), build


CASES = {
    "rms_norm": (ops.rms_norm, rms_norm, lambda n: [leaf(2, 3, n), leaf(n)]),
    "rms_norm_of_heads": (ops.rms_norm, rms_norm, lambda n: [leaf(2, 3, n), leaf(3, n)]),
    "add_rms_norm": (
        ops.add_rms_norm,
        lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
        lambda n: [leaf(3, n), leaf(3, n), leaf(n)],
    ),
    "rotary": (ops.rotary_mul, rotary_mul, lambda n: [leaf(2, 3, 2, n), leaf(3, 1, n), leaf(3, 1, n)]),
    "rotary_interleaved": both(
        ops.rotary_mul, rotary_mul, lambda n: [leaf(3, n), leaf(n), leaf(3, 1)], mode="interleave"
    ),
    "swiglu": (ops.swiglu, lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], lambda n: [leaf(3, n)]),
    "swiglu_of_rows": (
        partial(ops.swiglu, dim=0),
        lambda x: F.silu(x.chunk(2)[0]) * x.chunk(2)[1],
        lambda n: [leaf(2, n)],
    ),
    "cross_entropy": both(ops.cross_entropy, cross_entropy, lambda n: [leaf(5, n), labels(5, classes=n)], z_loss=0.1),
    "cross_entropy_with_all": both(
        ops.cross_entropy,
        cross_entropy,
        lambda n: [leaf(5, n), labels(5, classes=n), torch.rand(n, dtype=torch.float64)],
        label_smoothing=0.2,
        z_loss=0.1,
        return_aux=True,
    ),
    "cross_entropy_of_tokens": both(
        ops.cross_entropy,
        cross_entropy,
        lambda n: [leaf(2, n, 3), labels(2, 3, classes=n)],
        reduction="none",
        z_loss=0.1,
        return_aux=True,
    ),
    "cross_entropy_soft": both(
        ops.cross_entropy, cross_entropy, lambda n: [leaf(3, n), leaf(3, n)], reduction="sum", z_loss=0.1
    ),
    "grouped": (
        lambda y, x, w: ops.grouped_matmul_add_(y.clone(), x, w, [2, 2, 6]),
        partial(grouped, ends=[2, 2, 6]),
        lambda n: [leaf(3, 2, n), leaf(7, 2), leaf(7, n)],
    ),
    "grouped_flat": (
        lambda y, x, w: ops.grouped_matmul_add_(y.clone(), x, w, torch.tensor([1, 5])),
        partial(grouped, ends=[1, 5]),
        lambda n: [leaf(6, n), leaf(5, 3), leaf(5, n)],
    ),
}


def with_gradients(function, args):
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    live = [x for x in results if x.requires_grad]
    seeds = [torch.arange(x.numel()).view(x.shape).cos().bfloat16().to(x.dtype) for x in live]
    return [*results, *torch.autograd.grad(live, [x for x in args if x.requires_grad], seeds)]


def as_dtype(args, dtype):
    return [x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "n", "tolerance"), [(torch.float64, 6, 1e-12), (torch.bfloat16, 10, 2e-2)])
def test_on_plain_tensors(name, dtype, n, tolerance):
    check_on_plain_tensors(name, dtype, n, tolerance)


@pytest.mark.parametrize("name", exhaustive_except(CASES, "add_rms_norm", "rotary", "swiglu", "cross_entropy_with_all"))
def test_generated_kernels_on_plain_tensors(name):
    check_on_plain_tensors(name, torch.float32, 8202, 1e-5)


def check_on_plain_tensors(name, dtype, n, tolerance):
    function, formula, build = CASES[name]
    args = as_dtype(build(n), dtype)
    got = with_gradients(function, args)
    assert got[0].dtype == dtype
    for found, wanted in zip(got, with_gradients(formula, as_dtype(args, torch.float64)), strict=True):
        torch.testing.assert_close(found.double(), wanted, rtol=tolerance, atol=tolerance * wanted.abs().max().item())


@pytest.mark.parametrize("name", CASES)
def test_gradcheck(name):
    function, _, build = CASES[name]

    def differentiable(*args):
        results = function(*args)
        return [x for n, x in enumerate(results) if n != 1] if "rms" in name else results

    assert torch.autograd.gradcheck(differentiable, build(4), fast_mode=True)
    assert torch.autograd.gradgradcheck(differentiable, build(4), fast_mode=True)


OPCHECKS = {
    "rms_norm": lambda: (leaf(3, 4), leaf(4)),
    "add_rms_norm": lambda: (leaf(4, 3).T, leaf(3, 4), leaf(4), 1e-3),
    "rotary_mul": lambda: (leaf(2, 3, 4), leaf(3, 4), leaf(4), "interleave"),
    "swiglu": lambda: (leaf(4, 3), 0),
    "cross_entropy": lambda: (leaf(3, 5), labels(3, classes=5), None, "mean", -100, 0.1, 0.1, True),
    "grouped_matmul_add_": lambda: (torch.randn(2, 3, 4), torch.randn(5, 3), torch.randn(5, 4), torch.tensor([2, 5])),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("name", OPCHECKS)
def test_opcheck(name):
    args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in OPCHECKS[name]()]
    assert set(torch.library.opcheck(getattr(torch.ops.meshfold, name).default, args).values()) == {"SUCCESS"}


@may_gather
@pytest.mark.parametrize(
    "name", exhaustive_except(CASES, "add_rms_norm", "rotary", "swiglu", "cross_entropy_with_all", "grouped")
)
def test_every_placement(ranks, name):
    function, _, build = CASES[name]
    sweep(ranks, function, *build(6), most=5)


def along_features(args, dim):
    return [(x, S(x.shape.index(args[0].shape[dim])) if args[0].shape[dim] in x.shape else R) for x in args]


@pytest.mark.parametrize("name", CASES)
def test_second_gradient_along_features(ranks, name):
    function, _, build = CASES[name]

    def nonlinear(*args):
        results = function(*args)
        return [x.pow(2) for x in (results if isinstance(results, tuple) else [results])]

    agree(ranks, nonlinear, *along_features(build(10), 1 if "tokens" in name else -1), mesh=(3,), order=2)


@pytest.mark.parametrize(
    ("name", "backward"),
    [pytest.param("rms_norm", 1, marks=pytest.mark.exhaustive), ("add_rms_norm", 1), ("cross_entropy", 0)],
)
def test_features_cost_one_collective_on_generated_kernels(gloo, name, backward):
    function, _, build = CASES[name]
    observed = agree(gloo, function, *along_features(as_dtype(build(20_011), torch.float32), -1), mesh=(2,))
    assert (collectives(observed), collectives(observed, "backward")) == (1, backward)
    assert sent(observed) < 1000


@pytest.mark.parametrize("dim", [0, 1, 2])
@as_if_large
def test_batch_sequence_and_heads_cost_nothing(ranks, dim):
    def block(x, gamma, cos, sin):
        return ops.swiglu(ops.rotary_mul(ops.add_rms_norm(x, x, gamma)[0], cos, sin))

    observed = agree(ranks, block, (leaf(3, 5, 2, 4), S(dim)), (leaf(4), R), *[(leaf(5, 1, 4).detach(), None)] * 2)
    assert (sent(observed), placements_of(observed)) == (0, (S(dim),))


def test_they_need_no_enable(_threads):
    observed = agree(_threads, ops.rms_norm, (leaf(3, 9), S(1)), (leaf(9), S(0)))
    assert collectives(observed) == 1


def test_both_summands_get_a_gradient_of_their_own(ranks):
    def accumulate(a, b, gamma):
        ops.add_rms_norm(a.requires_grad_(), b.requires_grad_(), gamma)[0].sum().backward()
        a.sum().backward()
        return a.grad, b.grad

    agree(ranks, accumulate, (torch.randn(4, 3), S(0)), (torch.randn(4, 3), S(0)), (torch.randn(3), R), order=0)


def grouped_in_place(y, x, w):
    return ops.grouped_matmul_add_(y, x, w, [4, 8, 12, 16]) is y


@pytest.mark.parametrize(
    "placements", [(S(2), R, S(1)), (S(1), S(1), R), (S(0), R, R), (S(0), S(0), S(0)), (P, S(0), S(0))], ids=str
)
@as_if_large
def test_grouped_products_that_send_nothing(ranks, placements):
    args = torch.randn(4, 6, 5), torch.randn(16, 6), torch.randn(16, 5)
    assert sent(agree(ranks, grouped_in_place, *zip(args, placements, strict=True))) == 0


def test_grouped_products_of_bfloat16_add_up_in_float32(ranks):
    x, w = torch.randn(16, 6).bfloat16(), torch.randn(16, 5).bfloat16()
    y = torch.zeros(4, 6, 5)
    grouped_in_place(y, x, w)
    torch.testing.assert_close(y, grouped(torch.zeros_like(y), x.float(), w.float(), [4, 8, 12, 16]))
    agree(ranks, grouped_in_place, (y, R), (x, S(0)), (w, S(0)), mesh=(3,))


ones = torch.ones
BAD = [
    (ValueError, "gamma to have the trailing dims of [4, 6], got [5]", lambda x: ops.rms_norm(x, ones(5))),
    (ValueError, "eps to be at least 0, got -1", lambda x: ops.rms_norm(x, ones(6), -1)),
    (TypeError, "x to be floating point, got torch.int64", lambda x: ops.rms_norm(x.long(), ones(6))),
    (TypeError, "gamma to be a tensor, got NoneType", lambda x: ops.rms_norm(x, None)),
    (ValueError, "x2 to have the shape of x1, [4, 6], got [6]", lambda x: ops.add_rms_norm(x, ones(6), ones(6))),
    (ValueError, "sin to broadcast to the shape of x, [4, 6], got [3]", lambda x: ops.rotary_mul(x, x, ones(3))),
    (ValueError, "mode to be 'half' or 'interleave', got 'odd'", lambda x: ops.rotary_mul(x, x, x, "odd")),
    (ValueError, "even size along dim=0, got [3, 6]", lambda x: ops.swiglu(x[:3], 0)),
    (IndexError, "dim to be one of the 2 dims of x, got 2", lambda x: ops.swiglu(x, 2)),
    (ValueError, "to have shape [4], got [5]", lambda x: ops.cross_entropy(x, ones(5).long())),
    (ValueError, "z_loss to be at least 0, got -1", lambda x: ops.cross_entropy(x, x, z_loss=-1)),
    (IndexError, "Target 6 is out of bounds", lambda x: ops.cross_entropy(x, torch.tensor([0, 6, 1, 1]))),
    (
        ValueError,
        "at most the 6 rows, got [3, 2]",
        lambda x: ops.grouped_matmul_add_(x, ones(6, 2), ones(6, 6), [3, 2]),
    ),
    (
        ValueError,
        "at most the 6 rows, got [3, 7]",
        lambda x: ops.grouped_matmul_add_(x, ones(6, 2), ones(6, 6), [3, 7]),
    ),
    (
        ValueError,
        "y to have shape [1, 2, 6] or [2, 6], got [4, 6]",
        lambda x: ops.grouped_matmul_add_(x, ones(6, 2), ones(6, 6), [6]),
    ),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD)
def test_errors_name_the_argument_and_its_value(ranks, error, message, call):
    def job(mesh):
        with pytest.raises(error, match=re.escape(message)):
            call(distribute(ones(4, 6), mesh, [S(1)]) if mesh else ones(4, 6))
        return True

    assert job(None) and all(on(ranks, (4,), job))


def test_only_the_fused_ops_are_public():
    recurrences = ["gated_delta_rule", "mamba2_scan", "selective_scan"]
    assert sorted(meshfold.ops.__all__) == sorted(
        [*OPCHECKS, *recurrences, "attention", "linear_cross_entropy", "sample"]
    )

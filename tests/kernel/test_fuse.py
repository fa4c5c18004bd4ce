import warnings

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, exhaustive_except

import meshfold


def check(launches, function, *args, kernels=1, **tolerances):
    torch.testing.assert_close(meshfold.fuse(function)(*args), function(*args), equal_nan=True, **tolerances)
    assert len(launches) == kernels
    launches.clear()


def layer_norm(x, w):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5) * w


def in_place(x, w):
    y = x * 2
    y += w
    return y.relu_().sum(0)


FUSIONS = {
    "rows": (1, lambda x, w: (x.sum(2), x.amax(2), x.var(2), x.logsumexp(2), x.argmin(2))),
    "columns": (1, lambda x, w: (x.mean(1), *x.max(1), x.std(1), x.logsumexp(1), x.softmax(1))),
    "outer_and_inner": (1, lambda x, w: (x - x.mean((0, 2), keepdim=True)) / x.std((0, 2), keepdim=True)),
    "everything": (1, lambda x, w: ((x * x * w).sum(), x.argmax(), x.min())),
    "layer_norm": (1, layer_norm),
    "built_in_norms": (
        1,
        lambda x, w: (F.layer_norm(x, w.shape, w, w), F.rms_norm(x, w.shape, w), F.normalize(x, dim=2)),
    ),
    "three_passes": (1, lambda x, w: (x.log_softmax(-1) * w).softmax(-1).amax(-1)),
    "pointwise_rides_along": (1, lambda x, w: (x + w, (x + w).square().mean(-1))),
    "two_domains": (2, lambda x, w: (x - x.mean(0)).amax(2)),
    "reduction_of_a_reduction": (2, lambda x, w: x.sum(2).var()),
    "transposed_use": (2, lambda x, w: (square := x[0, :, :19]) - square.sum(1) - square.sum(1, keepdim=True)),
    "outer_product": (1, lambda x, w: (w[:, None] * w[None, :]).amax(0)),
    "views_of_inputs": (1, lambda x, w: F.silu(x[..., :18]) * x.permute(0, 2, 1)[:, 1::2].mT),
    "reshaped_result": (2, lambda x, w: (x * w).transpose(0, 1).reshape(19, -1).sum(1)),
    "counts": (1, lambda x, w: ((x > 0).sum(1), (x > 2).any(1), (x > -2).all(1), x.sign().prod(1))),
    "factories": (1, lambda x, w: torch.where(torch.arange(37) < 9, x, torch.ones_like(x) * torch.tensor(3.0))),
    "size_as_number": (1, lambda x, w: x.sum(-1) / x.shape[-1]),
    "in_place": (1, in_place),
    "nothing_to_reduce": (1, lambda x, w: x[:, :1].softmax(1)),
    "scalars": (1, lambda x, w: (x[0, 0, 0] + w[1]).sum()),
    "mixed_widths": (1, lambda x, w: torch.where(x.double() > w, x.half(), (x * 9).to(torch.int8)).long().sum(2)),
}


@pytest.mark.parametrize("name", FUSIONS)
def test_fusion(launches, name):
    kernels, function = FUSIONS[name]
    check(launches, function, torch.randn(3, 19, 37), torch.randn(37), kernels=kernels, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("shape", "dim"), [((2, 300_007), 1), ((2311, 1031), 0), ((3001, 67), 1), ((40_003, 3), 0)])
def test_long_reductions_on_threads(launches, shape, dim):
    x = torch.randint(0, 1000, shape).double()
    check(launches, lambda x: (x.var(dim), x.argmax(dim), x.softmax(dim)), x)


@pytest.mark.parametrize("dim", [0, 1])
def test_nan_infinity_and_ties(launches, dim):
    x = torch.zeros(8, 4099)
    x[0, 4098] = x[1, 7] = x[1, 3000] = NAN
    x[2], x[3, :3000], x[4, 2050], x[5], x[6, 33], x[6, 4000] = -INF, -INF, INF, INF, INF, -INF
    x = x if dim else x.T.contiguous()
    check(launches, lambda x: (*x.max(dim), x.argmin(dim), x.sum(dim), x.var(dim), x.logsumexp(dim), x.softmax(dim)), x)


EDGES = [0, -0.0, 0.5, -0.5, 1, -1, 2.5, 20, -20, 88.7, -87, -100, 709, -740, 1e-40, 1e-310, 1e30, INF, -INF, NAN]
OWN_MATH = [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.rsqrt, torch.abs]
UNARY = [
    *(torch.sin, torch.erf, torch.log1p, torch.floor, torch.round, torch.frac, torch.neg, torch.isnan, torch.isfinite),
    *(torch.relu, torch.nan_to_num, F.softplus, F.logsigmoid, F.leaky_relu, F.elu, F.hardtanh, torch.logical_not),
    *(lambda x: x.clamp(-1, 2), lambda x: x**2, lambda x: x.abs() ** 1.5, lambda x: 2 - x, lambda x: 2**x),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_own_math_is_within_a_few_ulps(launches, dtype):
    x = torch.cat([torch.tensor(EDGES, dtype=dtype), *(torch.randn(3000, dtype=dtype) * s for s in (1e-4, 1, 30))])
    limits = torch.finfo(dtype)
    check(launches, lambda x: [f(x) for f in OWN_MATH], x, rtol=4 * limits.eps, atol=limits.tiny)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.exhaustive)])
def test_other_math_runs_on_vectors_and_is_right_at_the_edges(launches, dtype):
    def functions(x):
        names = "exp2 log2 log10 sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc"
        return [
            *(getattr(x, name)() for name in names.split()),
            x.abs().lgamma(),
            x.atan2(x + 1),
            x.hypot(x + 1),
            x.abs() ** x,
        ]

    x = torch.cat([torch.tensor(EDGES, dtype=dtype), *(torch.randn(1000, dtype=dtype) * s for s in (1e-4, 1, 30))])
    fused, limits = meshfold.fuse(functions), torch.finfo(dtype)
    for n, (got, expected) in enumerate(zip(fused(x), functions(x), strict=True)):
        exact = functions(x.double())[n].to(dtype)  # PyTorch's own sinh and cosh overflow early.
        expected = expected.where(expected.isfinite(), exact)
        is_known = expected.isfinite() | ~got.isfinite()
        torch.testing.assert_close(
            got[is_known], expected[is_known], rtol=8 * limits.eps, atol=limits.tiny, equal_nan=True
        )
    assert launches and "= lane_by_lane" not in fused.passes(x)["source"]


@pytest.mark.parametrize("length", [5000, pytest.param(140_000, marks=pytest.mark.exhaustive)])
def test_a_costly_value_is_computed_once_for_all_passes_over_a_row_that_fits_the_cache(launches, length):
    def scores(x):
        y = F.softplus(x)
        return (y.softmax(-1) * y).sum(-1), y - y.mean(-1, keepdim=True)

    check(launches, scores, x := torch.randn(3, length))
    assert (meshfold.fuse(scores).passes(x)["nest"].count("log1p") == 1) == (length == 5000)


def test_an_exponential_does_not_depend_on_its_neighbours(launches):
    x, exp = torch.cat([torch.linspace(-110, 90, 40_001), torch.tensor([-INF, -1e30])]), meshfold.fuse(torch.exp)
    alone = exp(x)
    torch.testing.assert_close(alone, x.double().exp().float(), rtol=2**-22, atol=2**-149)
    for neighbour in (0, -INF, -100, NAN):
        assert torch.equal(exp(torch.stack([x, torch.full_like(x, neighbour)], 1))[:, 0], alone)
    assert launches


def test_unary_ops(launches):
    check(launches, lambda x: [f(x) for f in UNARY], torch.tensor(EDGES))
    check(launches, lambda x: [F.gelu(x), F.gelu(x, approximate="tanh"), F.mish(x), F.hardswish(x)], torch.randn(99))


def test_binary_ops(launches):
    def binary(x, y):
        picked = torch.maximum(x, y), torch.minimum(x, y), torch.fmax(x, y), x.masked_fill(x >= y, -INF)
        return *picked, x / y, torch.sub(x, y, alpha=3), x != y, torch.logaddexp(x, y), torch.atan2(x, y)

    check(launches, binary, torch.tensor(EDGES)[:, None], torch.tensor(EDGES))
    check(launches, lambda x, y: (x % y, x // y, x.fmod(y)), torch.randn(99) * 9, torch.randn(99))


@pytest.mark.parametrize("dtype", exhaustive_except([torch.uint8, torch.int8, torch.int64], torch.int8))
def test_integers_wrap_and_divide_as_in_pytorch(launches, dtype):
    def integer(x, y):
        return (x * x + y) > 3, x // y, x % y, ~x & y, x**2, x ** y.abs(), x / y, x.sum(-1), x.amin(-1)

    x = torch.randint(-128, 128, (5, 21)).to(dtype)
    check(launches, integer, x, (torch.randint(1, 5, (21,)) * (torch.arange(21) % 2 * 2 - 1)).to(dtype), kernels=2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        meshfold.fuse(lambda x, y: x // y)(x, x * 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_converts_exactly(launches, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    check(launches, lambda x: x.float(), every, rtol=0, atol=0)
    ordered = every.float().sort().values
    halfway = ordered[1:] / 2 + ordered[:-1] / 2
    beyond = torch.tensor([65519.9, 65520, 1e30, 3.4e38, 1e-8])
    check(launches, lambda x: x.to(dtype), torch.cat([ordered, halfway, halfway * 1.000001, beyond]), rtol=0, atol=0)


def test_low_precision_accumulates_in_float32():
    x = torch.tensor([6e4, 6e4, -6e4, -6e4] * 50 + [1.0] * 5000).half()
    assert meshfold.fuse(lambda x: x.sum())(x) == 5000


def test_a_new_length_does_not_recompile():
    fused = meshfold.fuse(lambda x: layer_norm(x, 1 / x.shape[1]))
    sources = {fused.source(torch.empty(shape)) for shape in [(2, 3), (64, 4096), (3, 100_003)]}
    sources |= {fused.source(torch.empty(9, 80)[::2, :50])}
    assert len(sources) == 1
    assert "Vector<f32>" in sources.pop()


def test_offsets_and_positions_beyond_32_bits(launches):
    far = torch.empty(2**31 + 64, dtype=torch.uint8).as_strided((2, 9), (2**31 + 7, 1))  # only touched pages are used
    check(launches, lambda x: x.amax(1), far.copy_(torch.arange(18).view(2, 9)))
    assert "lane_numbers<i64>() * i64(" in meshfold.fuse(torch.argmax).source(torch.empty(1).expand(2**31 + 1))


def test_arguments_results_and_captured_tensors():
    scale = torch.ones(5)
    fused = meshfold.fuse(lambda pair, *, shift: {"sum": pair[0] * (scale * 2) + pair[1] + shift, "shift": shift})
    for shift in (1, 2.5):
        scale += 1
        result = fused((torch.ones(5), torch.ones(5)), shift=shift)
        assert result["shift"] == shift
        assert torch.equal(result["sum"], scale * 2 + 1 + shift)


def test_what_kernels_cannot_run_falls_back(launches):
    for x in (torch.randn(3, 4, dtype=torch.complex64), torch.empty(3, 0), torch.empty(3, 4, device="meta")):
        check(launches, lambda x: x.sum(1), x, kernels=0)
    x = torch.randn(3, 4, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(meshfold.fuse(lambda x: x.square().sum())(x), x), (2 * x,))
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(torch.vmap(meshfold.fuse(torch.sum))(x.detach()), x.detach().sum(1))


@pytest.mark.parametrize(
    ("function", "error", "complaint"),
    [
        (lambda x: x.sort(), NotImplementedError, "aten.sort"),
        (lambda x: x @ x, RuntimeError, "cannot be multiplied"),
        (lambda x: x.cumsum(0), NotImplementedError, "aten.cumsum"),
        (lambda x: x if x.sum() > 0 else -x, NotImplementedError, "control flow"),
        (lambda x: x.add_(1), NotImplementedError, "out of place"),
        (lambda x: (x * 2)[0].zero_(), NotImplementedError, "out of place"),
        (lambda x: x + x.T, RuntimeError, "do not broadcast"),
        (lambda x: x.sum(2), IndexError, "out of range"),
        (lambda x: x.long().mean(), RuntimeError, "floating point"),
    ],
)
def test_errors(function, error, complaint):
    with pytest.raises(error, match=complaint):
        meshfold.fuse(function)(torch.ones(3, 4))

"""The generated backward, on plain tensors and on meshes."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, R, S, agree, collectives, exhaustive_except, leaf, on, placements_of, sent, sweep

import meshfold
from meshfold.kernel import welford
from meshfold.tools.shards import distribute

may_gather = pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")


def derivatives(function, args, order):
    found = results = torch.utils._pytree.tree_leaves(function(*args))
    for _ in range(order):
        live = [x for x in results if x.requires_grad]
        seeds = [torch.arange(x.numel()).view(x.shape).add(1).cos().to(x.dtype) for x in live]
        results = torch.autograd.grad(live, args, seeds, create_graph=True, materialize_grads=True)
        found = [*found, *results]
    return found


def check(function, *args, order=1, target="cpu", **tolerances):
    fused = meshfold.fuse(function, target=target)
    got = derivatives(fused, args, order)
    assert any(type(x.grad_fn).__name__ == "_RecordedBackward" for x in got), "it fell back to PyTorch"
    torch.testing.assert_close(got, derivatives(function, args, order), **tolerances)


def layer_norm(x, w):
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5) * w


FUSIONS = {
    "layer_norm": layer_norm,
    "softmax_and_argmax": lambda x, w: ((x * w).softmax(1), x.logsumexp((0, 1)), x.argmax(1)),
    "extremes": lambda x, w: ((x * 2).trunc().add(x - x.detach()).amax(1).square(), *(x * w).min(0)),
    "product_and_norm": lambda x, w: ((x * w).prod(1), x.norm(dim=0)),
    "views": lambda x, w: (
        x.T[1:4:2].exp() * w[:2, None],
        x.sin().flatten().square(),
        torch.cat([x, w[None]]).square(),
    ),
    "outer_product": lambda x, w: (w[:, None] * w[None]).tanh() @ x.T,
}


@pytest.mark.parametrize("name", exhaustive_except(FUSIONS, "layer_norm", "views"))
def test_two_orders(name):
    check(FUSIONS[name], leaf(3, 5), leaf(5), order=2)


def test_in_the_emulator():
    check(layer_norm, leaf(3, 5), leaf(5), target="cuda-emulator")


def test_every_pointwise_op():
    unary = "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan asinh"
    binary = "sub div pow atan2 hypot fmod remainder copysign maximum"

    def ops(x, y):
        results = [getattr(torch, name)(x) for name in f"{unary} atanh erf erfc floor sigmoid reciprocal".split()]
        results += [getattr(torch, name)(x, y) for name in binary.split()]
        return sum(
            each * (1 + n / 9) for n, each in enumerate([*results, (x + 1).acosh(), F.gelu(x), x.float().double()])
        )

    check(ops, (torch.rand(9, dtype=torch.float64) * 0.8 + 0.1).requires_grad_(), leaf(9), rtol=1e-6, atol=1e-6)


def test_kinks_and_overflows_have_pytorchs_gradients():
    def ops(x):
        kinks = x.relu(), x.clamp(0, 1), F.hardtanh(x), F.logsigmoid(x), x.abs(), torch.maximum(x, -x), x.clamp_min(-x)
        return *kinks, x.sigmoid(), F.silu(x), F.softplus(x), F.elu(x), (x * 0).norm(), (x * 0).std()

    check(ops, torch.tensor([0, 1, -1, 200, -200.0], requires_grad=True))
    check(lambda x: x.log_softmax(0).exp(), torch.tensor([0, -INF, 1], requires_grad=True))
    check(lambda x: x.prod(1), torch.tensor([[0, 2, 3], [0, 0, 5], [1, 2, 3.0]], requires_grad=True), order=2)


def test_layouts_and_narrow_floats():
    for x in (leaf(5, 3).T, leaf(3, 10)[:, ::2], leaf(1, 5).expand(3, 5)):
        check(lambda x: x[:, 1:].square().sum(1) + x.sum(1), x)
    check(lambda x: x.float().square().mean(1), leaf(3, 5, dtype=torch.bfloat16))


def test_welford_of_parts():
    count = torch.tensor([3, 0, 2, 7])
    check(lambda mean, m2: welford(mean, m2, count, 1)[:2], leaf(3, 4), leaf(3, 4))


def test_captured_parameters_get_gradients():
    norm, x = torch.nn.LayerNorm(5), torch.randn(3, 5)
    got, wanted = (
        torch.autograd.grad(f(x).square().sum(), list(norm.parameters())) for f in (meshfold.fuse(norm.forward), norm)
    )
    torch.testing.assert_close(got, wanted)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize("function", [Reversed.apply, torch.lgamma, lambda x: x.unfold(0, 2, 1) * 2])
def test_what_has_no_generated_backward_is_left_to_autograd(function):
    x = leaf(5)
    torch.testing.assert_close(derivatives(meshfold.fuse(function), [x], 1), derivatives(function, [x], 1))


def on_mesh(function, **options):
    """Fused for DTensors, and as it is for the one process that they are compared with."""
    fused = meshfold.fuse(function, **options)
    return lambda *args: function(*args) if all(type(x) is torch.Tensor for x in args) else fused(*args)


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(FUSIONS, "layer_norm"))
def test_every_placement(ranks, name):
    sweep(
        ranks,
        on_mesh(FUSIONS[name]),
        leaf(3, 5),
        leaf(5),
        meshes=[(2,)] if name == "layer_norm" else [(4,), (2, 3)],
        most=4,
    )


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(["softmax_and_argmax", "extremes", "views"], "softmax_and_argmax"))
def test_uneven_and_empty_shards(ranks, name):
    agree(ranks, on_mesh(FUSIONS[name]), (leaf(3, 6), S(1)), (leaf(6), None))


def test_a_fold_along_a_sharded_dim_is_one_merge(gloo):
    short, long = (agree(gloo, on_mesh(layer_norm), (leaf(3, n), S(1)), (leaf(n), S(0)), mesh=(2,)) for n in (41, 3001))
    assert sent(short) == sent(long) and collectives(long) == 1
    assert placements_of(long) == placements_of(long, "gradient 0") == (S(1),)
    assert long[0].peak_bytes < 3 * 3001 * 8 * 1.5


def test_another_sharded_dim_costs_nothing_forward(_threads):
    assert collectives(agree(_threads, on_mesh(layer_norm), (leaf(4, 5), S(0)), (leaf(5), R), mesh=(2,))) == 0


def test_a_sliced_sharded_dim_is_reported_and_a_zero_divisor_raises_on_all_ranks(ranks):
    def job(mesh):
        x = distribute(torch.arange(8), mesh, [S(0)])
        with pytest.raises(meshfold.GatherError, match=r"a fused function of int64\[8\] needs dim 0 whole"):
            meshfold.fuse(lambda x: x[1:] + 1)(x)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            meshfold.fuse(lambda x: x // x)(x)
        return True

    with meshfold.enabled(strict=True):
        assert all(on(ranks, (2,), job))

"""Rules for Python functions and `autograd.Function`s, which like real kernels refuse DTensors and empty tensors."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, collectives, fail_alike, leaf, may_gather, on, placements_of, sent, sweep

import meshfold
from meshfold.tools.shards import distribute


def raw(*tensors):
    assert all(x.numel() and x.data_ptr() and type(x) is torch.Tensor for x in tensors if x is not None)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, power, weight, bias=None):
        raw(x, weight, bias)
        ctx.save_for_backward(x, weight)
        ctx.power = power
        return x**power @ weight + (0 if bias is None else bias), None, x.argmax(-1)

    @staticmethod
    def backward(ctx, gradient, *_):
        x, weight = ctx.saved_tensors
        rows = gradient.flatten(0, -2)
        of_x = gradient @ weight.T * ctx.power * x ** (ctx.power - 1)
        found = of_x, None, (x**ctx.power).flatten(0, -2).T @ rows, rows.sum(0)
        return found[: len(ctx.needs_input_grad)]


scaled = Scaled.apply  # Libraries bind this before anyone declares a rule.


def smoothed(x, taps, *, causal=False):
    raw(x, taps)
    padding = (len(taps) - 1, 0) if causal else (len(taps) // 2,) * 2
    return F.conv1d(F.pad(x, padding, value=0.5)[:, None], taps[None, None])[:, 0].tanh()


def running(x, gate):
    raw(x, gate)
    found = (x * gate).cumsum(0).sin()
    return found, found[-1]


def totals(x):
    raw(x)
    return {"sum": x.sum(0), "best": x.topk(2).values, "note": "kept"}


def advance(state, x):
    raw(state, x)
    return state.mul_(0.5).add_(x)


def reach(x, taps, causal=False):
    return (len(taps) - 1, 0) if causal else len(taps) // 2


meshfold.rule(Scaled, "x: ... k, weight: k n, bias: n -> ... n, ..., ...", whole="k n")
meshfold.rule(smoothed, "row time, tap -> row time", whole="tap", halo={"time": reach})
meshfold.rule(running, "time head, head -> time head, head", exchange={"time": "head"})
meshfold.rule(totals, "row n -> n, row best", folded="row", whole="n")
meshfold.rule(advance, "state: row n, x: row n -> row n", writes="state")

CASES = {
    "autograd_function": (lambda x, w, b: scaled(x, 3, w, b), lambda: [leaf(2, 3, 5), leaf(5, 2), leaf(2)]),
    "halo": (lambda x, taps: smoothed(taps=taps, x=x), lambda: [leaf(2, 9), leaf(3)]),
    "halo_over_several_ranks": (lambda x, taps: smoothed(x, taps, causal=True), lambda: [leaf(2, 5), leaf(4)]),
    "exchange": (lambda x, gate: running(x, gate), lambda: [leaf(7, 3), leaf(3)]),
    "folded": (lambda x: totals(x), lambda: [leaf(5, 3)]),
    "writes": (lambda state, x: advance(state, x), lambda: [torch.randn(5, 3), torch.randn(5, 3)]),
    "writes_with_gradients": (lambda state, x: advance(state * 1, x), lambda: [leaf(5, 3), leaf(5, 3)]),
}


@may_gather
@pytest.mark.parametrize("meshes", [[(4,)], pytest.param([(2, 3)], marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", CASES)
def test_every_placement(ranks, name, meshes):
    call, build = CASES[name]
    sweep(ranks, call, *build(), meshes=meshes)


def test_a_plain_weights_gradient_is_summed(ranks):
    seen = agree(ranks, lambda x, w: scaled(x, 2, w), (leaf(9, 5), S(0)), (leaf(5, 2), [R]), order=2)
    assert collectives(seen) == 0

    def job(mesh):
        weight = w.clone().requires_grad_()
        scaled(distribute(x, mesh, [S(0)]), 2, weight)[0].sum().backward()
        return weight.grad

    x, w = torch.randn(9, 5), torch.randn(5, 2)
    torch.testing.assert_close(on(ranks, (4,), job), [x.square().sum(0)[:, None].expand(5, 2)] * 4)


def test_a_halo_is_all_that_is_sent(ranks):
    call = CASES["halo_over_several_ranks"][0]
    seen = agree(ranks, call, (leaf(2, 80), S(1)), (leaf(3).detach(), R))
    assert sent(seen) == 2 * 3 * (2 * 2 * 8)


def test_an_exchange_is_no_gather_and_is_undone(ranks):
    with meshfold.enabled(strict=True):
        seen = agree(ranks, CASES["exchange"][0], (leaf(40, 4), S(0)), (leaf(4).detach(), R))
    assert placements_of(seen) == (S(0),)
    assert sent(seen) < 4 * 40 * 4 * 8


def test_a_fold_and_a_function_without_a_name(ranks):
    ends = meshfold.Fold(
        lift=lambda x: x.aminmax(dim=1)[:],
        merge=lambda a, b: (a[0].minimum(b[0]), a[1].maximum(b[1])),
        finish=lambda state: state[1] - state[0],
    )
    spread = meshfold.rule(lambda x: x.amax(1) - x.amin(1), "row n -> row", folded="n", by=ends)
    assert collectives(agree(ranks, spread, (torch.randn(2, 5), S(1)))) == 1


def test_a_function_is_replaced_only_while_meshfold_is_on():
    def applies():
        return [vars(each).get("apply") for each in torch.autograd.Function.__mro__]

    module, stock, before = sys.modules[__name__], smoothed, applies()
    with meshfold.enabled():
        assert module.smoothed.__wrapped__ is stock
        assert applies() != before
    assert module.smoothed is stock
    assert applies() == before


def refusal(ranks, error, call, shape=(8, 3)):
    def job(mesh):
        with pytest.raises(error) as raised:
            call(distribute(torch.ones(shape), mesh, [S(0)]))
        return str(raised.value)

    return on(ranks, (2,), job)[0]


def test_a_call_that_breaks_its_rule_raises_on_every_rank(ranks):
    weight = leaf(3).float()
    for message, function in {
        "promises an output of shape [4, 3] on this rank, but it gives [3, 4]": lambda x: x.T,
        "has 1 outputs, but it gives 2": lambda x: (x, x),
        "has changed its argument": lambda x: x.add_(1),
        "Make it an argument": lambda x: x * weight,
    }.items():
        assert message in refusal(ranks, meshfold.RuleError, meshfold.rule(function, "row n -> row n"))
    unsure = meshfold.rule(lambda x, a=None, b=None, c=None: x, "row n, n, n -> row n")
    assert "can name their arguments" in refusal(ranks, meshfold.RuleError, lambda x: unsure(x, b=weight))


def test_an_error_on_one_rank_reaches_all(ranks):
    def checked(x):
        if (x < 0).any():
            raise ValueError("negative")
        return x

    fail_alike(ranks, ValueError, meshfold.rule(checked, "... -> ..."), (torch.tensor([1.0, 1, -1, 1]), S(0)))


def test_a_write_to_what_a_kernel_saved_raises_in_the_backward(ranks):
    def call(x, w):
        y = scaled(x := x * 1, 2, w)[0]
        x.add_(1)
        return y

    fail_alike(ranks, RuntimeError, call, (leaf(8, 5), S(0)), (leaf(5, 2), R))


class Undeclared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        raw(x)
        return x * weight


class Buffered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.zeros(len(x)).add_(x.sum(1))


def test_an_undeclared_kernel_is_told_the_line_to_add(ranks):
    message = refusal(ranks, RuntimeError, lambda x: Undeclared.apply(x, torch.ones(3)))
    exec(re.search(r"add (meshfold\.rule\(Undeclared, .*\))", message)[1])
    agree(ranks, Undeclared.apply, (torch.randn(7, 3), S(0)), (torch.randn(3), R))


def test_a_kernel_that_fills_a_whole_buffer_is_reported(ranks):
    with meshfold.enabled(strict=True, replicate_plain=True):
        message = refusal(ranks, meshfold.GatherError, Buffered.apply, (1024, 256))
    assert "every rank has all of its results" in message
    assert "meshfold.rule(Buffered" in message


def test_a_plain_buffer_that_is_filled_piece_by_piece_is_reported(ranks):
    def filled(x, stop):
        buffer = torch.zeros(x.shape)
        for start in range(0, stop, 256):
            buffer[start : start + 256] = x[start : start + 256]
        return buffer.sum()

    with meshfold.enabled(strict=True, replicate_plain=True):
        assert on(ranks, (2,), lambda mesh: filled(distribute(torch.ones(2048, 256), mesh, [S(0)]), 256)) == [2**16] * 2
        message = refusal(ranks, meshfold.GatherError, lambda x: filled(x, 2048), (2048, 256))
    assert "fills a plain tensor of 2.1 MB" in message


@pytest.mark.parametrize(
    ("message", "pattern", "options"),
    [
        ("each names another", "x: a, a -> a", {}),
        ("the pattern names 'y'", "y: a -> a", {}),
        ("neither whole nor folded", "a -> a", {"halo": {"a": 1}, "whole": "a"}),
        ("a halo is a number", "a -> a", {"halo": {"a": -1}}),
        ("are dicts", "a -> a", {"halo": 2}),
        ("no argument has a dim called 'b'", "a -> a", {"exchange": {"a": "b"}}),
        ("cannot be whole", "a b -> a b", {"exchange": {"a": "b"}, "whole": "b"}),
        ("terms that name their arguments", "a -> a", {"writes": "x"}),
        ("cannot have a halo", "x: a -> a", {"writes": "x", "halo": {"a": 1}}),
    ],
)
def test_a_malformed_rule_is_refused(message, pattern, options):
    with pytest.raises(meshfold.RuleError, match=re.escape(message)):
        meshfold.rule(lambda x: x, pattern, **options)

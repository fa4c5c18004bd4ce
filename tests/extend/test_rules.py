"""Rules for users' own ops."""

import re

import pytest
import torch
from support import (
    P,
    R,
    S,
    agree,
    as_if_large,
    collectives,
    fail_alike,
    leaf,
    may_gather,
    on,
    placements_of,
    sent,
    sweep,
)
from torch import Tensor

import meshfold
from meshfold.kernel import user_code
from meshfold.tools.shards import distribute


def custom(function):
    """An op that refuses empty tensors, as many do, and that autograd sees through."""
    name, mutates = f"tests::{function.__name__}", [name for name in ("total",) if name in function.__annotations__]
    torch.library.define(name, torch.library.infer_schema(function, mutates_args=mutates))

    @torch.library.impl(name, "CompositeImplicitAutograd")
    def _(*args, **kwargs):
        assert all(x.numel() for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
        return function(*args, **kwargs)

    return getattr(torch.ops.tests, function.__name__)


@custom
def project(x: Tensor, scale: float = 2.0, *, weight: Tensor) -> Tensor:
    return scale * x @ weight


@custom
def ranked(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    values, indices = (x if bias is None else x + bias).topk(2)
    return values, indices


@custom
def accumulate(total: Tensor, parts: list[Tensor]) -> None:
    total.add_(sum(parts).sum(-1))


@custom
def log_and_total(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.abs().log(), x.abs().log().sum(0)


@custom
def spread(x: Tensor) -> Tensor:
    return x.amax(-1) - x.amin(-1)


@custom
def reduced(x: Tensor, by: str) -> Tensor:
    return getattr(torch, {"max": "amax", "min": "amin"}.get(by, by))(x.flatten(1), 1)


@custom
def checked(x: Tensor) -> Tensor:
    if not x.is_meta and (x < 0).any():
        raise ValueError("negative")
    return x.sqrt()


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: Tensor) -> Tensor:
    return 2 * x


@torch.library.custom_op("tests::unruly", mutates_args=["out"])
def unruly(x: Tensor, out: Tensor) -> Tensor:
    return x.clone()


RANGE = meshfold.Fold(
    lift=lambda x: (x.amin(-1), x.amax(-1)),
    merge=lambda a, b: (torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])),
    finish=lambda state: state[1] - state[0],
)

meshfold.rule(project, "... k, k n -> ... n", folded="k", linear="x")
meshfold.rule(ranked, "... n, n -> ... best, ... best", whole="n")
meshfold.rule("tests::accumulate", "row, row column ->", whole="column")
meshfold.rule(log_and_total.default, "row column -> row column, column", folded="row")
meshfold.rule(spread, "... n -> ...", folded="n", by=RANGE)
meshfold.rule(checked, "... -> ...", may_fail=True)

CASES = {
    "keyword_tensor": (lambda x, w: project(x, weight=w), lambda: [leaf(2, 3, 5), leaf(5, 3)]),
    "several_outputs": (ranked, lambda: [leaf(3, 5), leaf(5)]),
    "absent_tensor": (lambda x: ranked(bias=None, x=x), lambda: [leaf(3, 5)]),
    "mutated_and_no_output": (lambda t, *xs: accumulate(t, xs), lambda: [torch.randn(3), *torch.randn(2, 3, 5)]),
    "one_output_folded": (log_and_total, lambda: [leaf(3, 5)]),
    "new_fold": (spread, lambda: [leaf(3, 5)]),
}


@may_gather
@pytest.mark.parametrize("name", CASES)
def test_every_placement(ranks, name):
    call, build = CASES[name]
    sweep(ranks, call, *build(), most=8)


@pytest.mark.parametrize("by", ["sum", "mean", "prod", "max", "min", "logsumexp"])
def test_named_folds(ranks, by):
    meshfold.rule(reduced, "row ... -> row", folded="...", by=by)
    observed = agree(ranks, lambda x: reduced(x, by).square(), (leaf(2, 5, 2), [S(1), S(2)]), mesh=(2, 3), order=2)
    assert collectives(observed) == 2


@as_if_large
def test_traffic(ranks):
    call = CASES["keyword_tensor"][0]
    assert sent(agree(ranks, call, (leaf(7, 5), S(0)), (leaf(5, 3), R))) == 0
    assert placements_of(agree(ranks, call, (leaf(7, 5), P), (leaf(5, 3).detach(), R))) == (P,)
    short, long = (agree(ranks, spread, (leaf(3, n), S(1))) for n in (41, 301))
    assert sent(short) == sent(long) and collectives(long) == 1


def test_a_whole_dim_is_reported(ranks):
    def job(mesh):
        with pytest.raises(meshfold.GatherError, match=r"tests::ranked of float32\[8\] needs dim 0 whole"):
            ranked(distribute(torch.ones(8), mesh, [S(0)]), None)
        return True

    with meshfold.enabled(strict=True):
        assert all(on(ranks, (2,), job))


def test_an_error_on_one_rank_reaches_all(ranks):
    fail_alike(ranks, ValueError, checked, (torch.tensor([1.0, 1, -1, 1]), S(0)))


def test_a_rule_takes_effect_while_enabled_and_needs_no_fake_implementation(ranks):
    meshfold.rule(doubled, "... -> ...")
    assert sent(agree(ranks, doubled, (torch.randn(3, 2), S(0)))) == 0


def test_a_rule_that_the_op_contradicts_raises_on_every_rank(ranks):
    def job(mesh):
        with pytest.raises(meshfold.RuleError, match=re.escape("shapes [[4, 3]], but the op gives [[3]]")):
            reduced(distribute(torch.ones(3, 4), mesh, [S(0)]), "sum")
        return True

    meshfold.rule(reduced, "a b -> b a")
    assert all(on(ranks, (2,), job))


@pytest.mark.parametrize(
    ("message", "op", "pattern", "options"),
    [
        ("one '->'", doubled, "a b", {}),
        ("each of the 1 tensor arguments ['x'], got 2", doubled, "a, a -> a", {}),
        ("each of the 1 outputs, got 2", doubled, "a -> a, a", {}),
        ("each of the 0 outputs, got 1", accumulate, "a, a -> a", {}),
        ("'(a' is not a name", doubled, "(a b) -> a", {}),
        ("'a' stands twice", doubled, "a a -> a", {}),
        ("output 0 lacks 'b'", doubled, "a b -> a", {}),
        ("output 0 lacks '...'", doubled, "... -> ", {}),
        ("output 0 has '...'", doubled, "a -> a ...", {}),
        ("no argument has a dim called 'c'", doubled, "a -> a", {"whole": "c"}),
        ("both whole and folded", doubled, "a ->", {"whole": "a", "folded": "a"}),
        ("no output lacks it", doubled, "a -> a", {"folded": "a"}),
        ("got 'median'", doubled, "a ->", {"folded": "a", "by": "median"}),
        ("no dim is folded", doubled, "a -> a", {"by": "max"}),
        ("linear names 'y'", doubled, "a -> a", {"linear": "y"}),
        ("Partial operand cannot pass", doubled, "a ->", {"folded": "a", "by": "max", "linear": "x"}),
        ("writes to out, which lacks 'b'", unruly, "a b, a -> a b", {}),
        ("its own rule", torch.ops.aten.cumsum.default, "a -> a", {}),
        ("no list or view", torch.ops.aten.t.default, "a b -> b a", {}),
    ],
)
def test_a_malformed_rule_is_refused(message, op, pattern, options):
    with pytest.raises(meshfold.RuleError, match=re.escape(message)):
        meshfold.rule(op, pattern, **options)


def test_what_is_no_op_or_no_fold_is_refused():
    for op in (torch.relu, "tests::missing", torch.ops.aten.add):
        with pytest.raises(TypeError, match="one overload"):
            meshfold.rule(op, "a -> a")
    with pytest.raises(meshfold.RuleError, match="merge to be a function"):
        meshfold.Fold(merge=None)


def test_the_lift_of_a_fold_runs_as_a_kernel(ranks, monkeypatch):
    compiled, kernels = [], user_code.Fused._kernels
    monkeypatch.setattr(user_code, "SMALLEST_TO_TRACE", 1)
    monkeypatch.setattr(user_code.Fused, "_kernels", lambda *args: compiled.append(kernels(*args)) or compiled[-1])
    observed = agree(ranks, spread, (torch.randn(3, 40), S(1)))
    assert len(compiled) == 4
    assert all(compiled)
    assert collectives(observed) == 1


SETTINGS = {}


@custom
def best(x: Tensor) -> Tensor:
    return x.topk(SETTINGS["count"]).values * SETTINGS["scale"]


def test_state_may_change_values_but_not_shapes(ranks):
    def job(mesh):
        with pytest.raises(meshfold.RuleError, match="for the same arguments before"):
            best(distribute(x, mesh, [S(0)]))
        return True

    x = torch.randn(8, 5)
    meshfold.rule(best, "row n -> row best", whole="n")
    for scale in (1, 2):
        SETTINGS.update(count=2, scale=scale)
        assert all(on(ranks, (2,), lambda mesh: torch.equal(best(distribute(x, mesh, [S(0)])).full_tensor(), best(x))))
    SETTINGS["count"] = 3
    assert all(on(ranks, (2,), job))
    meshfold.rule(best, "row n -> row best", whole="n")
    agree(ranks, best, (x, S(0)))

"""The path that an accelerator takes: its values on CPU tensors, its costs on meta tensors, and its host waits."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from core_cases import CORE
from math_cases import MATH
from processes import output_of
from support import (
    INF,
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

import meshfold
from meshfold._torch.comm import groups
from meshfold.folds import library
from meshfold.tools.bench import gpu_model
from meshfold.tools.device_check.paths import never_resharding
from meshfold.tools.shards import assemble
from meshfold.tools.trial import Trial

TESTS = Path(__file__).parents[1]
CASES = CORE | MATH
BFLOAT = torch.bfloat16
ONE_OF_EACH_FOLD = [
    "mean",
    "amax_specials",
    "var_mean",
    "logsumexp_specials",
    "softmax_specials",
    "log_softmax",
    "argmin_specials",
    "max_dim",
    "topk",
    "cross_entropy_weighted",
    "cross_entropy_soft",
    "prod",
    "any",
    "norm_2",
    "norm_inf",
    "cumsum",
    "median",
    "layer_norm",
    "batch_norm",
]


@pytest.fixture
def ranks(as_on_an_accelerator, ranks):
    return ranks


@may_gather
@pytest.mark.parametrize("name", exhaustive_except(CASES, *ONE_OF_EACH_FOLD))
def test_every_placement(ranks, name):
    sweep(ranks, CASES[name].call, *CASES[name].build(5), meshes=[(4,)])


@pytest.mark.parametrize("dtype", exhaustive_except([BFLOAT, torch.float16, torch.float32], BFLOAT), ids=str)
@pytest.mark.parametrize("name", [name for name in CORE if not name.startswith(("topk", "sum_cast"))])
def test_narrower_floats(ranks, name, dtype):
    built = CORE[name].build(9)
    args = [x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in built]
    agree(ranks, CORE[name].call, *((x, S(1) if x.shape == args[0].shape else R) for x in args))


def hard_rows():
    """Flat, peaked, far from zero, masked by a huge number, and masked on whole ranks."""
    x = torch.randn(5, 4001) * torch.tensor([[1], [8], [1], [0], [1]]) + torch.tensor([[0], [0], [300], [-1e9], [0]])
    x[4, :2500] = -INF
    return x


EXACTLY = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "loss of the likeliest": lambda x: F.cross_entropy(x, x.detach().argmax(1), reduction="none"),
    "var": lambda x: x[:4].var(1),
    "layer_norm": lambda x: F.layer_norm(x[:4], x.shape[1:]),
    "norm": lambda x: torch.linalg.vector_norm(x[:3], dim=1),
}


@pytest.mark.parametrize("dtype", [BFLOAT, torch.float16], ids=str)
@pytest.mark.parametrize("name", EXACTLY)
def test_each_16_bit_result_is_within_two_units_in_the_last_place(ranks, name, dtype):
    x, limits = hard_rows().clamp(min=torch.finfo(dtype).min).to(dtype), torch.finfo(dtype)
    x[4, :2500] = -INF
    got = assemble([each.values["result 0"] for each in agree(ranks, EXACTLY[name], (x, S(1)), slack=30)])
    floor = limits.smallest_normal if name == "softmax" else 1e-5
    torch.testing.assert_close(got.double(), EXACTLY[name](x.double()), rtol=2 * limits.eps, atol=floor)


def test_the_gradient_at_a_likely_label_does_not_cancel_away(ranks):
    x = torch.zeros(1, 400, dtype=BFLOAT).index_fill(1, label := torch.tensor([7]), 13).requires_grad_()
    got = assemble([each.values["gradient 0"] for each in agree(ranks, F.cross_entropy, (x, S(1)), (label, R))])
    want = Trial(F.cross_entropy, (x.double(), label)).expected.values["gradient 0"]
    torch.testing.assert_close(got.double(), want, rtol=0.03, atol=0)


@pytest.mark.parametrize("largest", [True, False])
def test_the_first_of_equal_values_wins_in_a_long_topk(ranks, largest):
    x = torch.randint(-40, 40, (3, 9001)).to(BFLOAT)
    x[0, ::7] = torch.nan

    def top(x):
        if type(x) is torch.Tensor:
            return x.sort(dim=1, descending=largest, stable=True).indices[:, :20]
        return x.topk(20, 1, largest).indices

    agree(ranks, top, (x, S(1)))


@may_gather
@as_if_large
def test_16_bit_sums_stay_pending_and_travel_as_they_are(ranks):
    x, weight = leaf(80, 64, dtype=BFLOAT), leaf(64, dtype=BFLOAT)
    product = agree(ranks, torch.mv, (x, S(1)), (weight, S(0)))
    assert placements_of(product) == (Partial(),) and collectives(product) == 0
    settled = agree(ranks, lambda x: x.amax(1), (x.detach(), P))
    assert sent(settled) == 2 * 3 * x.nbytes  # a ring of 4


RESHARDED = {
    "softmax": (lambda x: x.softmax(1), list),
    "layer_norm": (lambda x, w: F.layer_norm(x, w.shape, w), lambda: [leaf(11)]),
    "cross_entropy": (
        F.cross_entropy,
        lambda: [torch.tensor([0, 10, -100, 3, 3, 7, 1, 2, 9]), torch.rand(11).double()],
    ),
}


@pytest.mark.parametrize("mesh", [(3,), (2, 2)], ids=str)
@pytest.mark.parametrize("name", RESHARDED)
def test_a_small_tensor_is_resharded_and_its_results_come_back(_threads, monkeypatch, name, mesh):
    monkeypatch.setattr(library, "HOSTS", frozenset())
    (call, others), placements = RESHARDED[name], [R] * (len(mesh) - 1) + [S(1)]
    args = (leaf(9, 11), placements), *((x, R) for x in others())
    with meshfold.enabled(strict=True):
        resharded = agree(_threads, call, *args, mesh=mesh, order=2)
    with meshfold.enabled(strict=True), never_resharding():
        folded = agree(_threads, call, *args, mesh=mesh, order=2)
    assert [each.traffic["forward"][0].name for each in (resharded[0], folded[0])] == ["all_to_all", "all_gather"]
    assert all(placements_of(resharded, each) == placements_of(folded, each) for each in ("result 0", "gradient 0"))


@pytest.mark.parametrize(
    ("call", "most_launches", "most_passes"),
    [
        (lambda x: x.softmax(1), 30, 15.1),
        (lambda x: x.var(1), 30, 8.1),
        (lambda x: F.layer_norm(x, x.shape[1:]), 45, 22.1),
        (lambda x: F.cross_entropy(x, torch.empty(len(x), dtype=torch.int64, device="meta")), 70, 10.1),
        (lambda x: x.detach().argmax(1), 14, 1.1),
        (lambda x: x.detach().mean(1), 5, 1.1),
        (lambda x: x.detach().topk(50), 40, 2.6),
    ],
)
@pytest.mark.parametrize("size", [2, 8])
def test_launches_and_passes_over_a_large_shard(call, most_launches, most_passes, size):
    with groups.imagined_mesh([size], None) as mesh:
        x = gpu_model.without_data(mesh, S(1), 8192, 16384 * size).requires_grad_()
        found = gpu_model.estimate(call, [x], meshfold.enabled)
        assert found.launches <= most_launches and 1 <= found.memory_bytes / x.to_local().nbytes <= most_passes


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--thorough"], marks=pytest.mark.exhaustive)], ids=["quick", "all"]
)
def test_only_the_ops_that_the_docs_list_make_the_host_wait(flags):
    """On a pretend device, every op gives the right values and keeps its tensors there."""
    found = json.loads(output_of(Path(__file__).with_name("host_waits.py"), *flags, timeout=600))
    waiting = found.pop("wait")
    section = (TESTS.parent / "docs/gpu.md").read_text().partition("## Host waits")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`([\w.]+)`", section))
    assert (
        not found and {name: why for name, why in waiting.items() if name.removeprefix("linalg.") not in listed} == {}
    )
    assert "nonzero" in waiting


def test_experts_wait_for_the_host_twice_a_layer():
    """The script also compares the layer's results and gradients with one process's."""
    found = json.loads(output_of(Path(__file__).with_name("expert_waits.py")))
    assert [len(waits) for waits in found.values()] == [2, 2, 2], found


def test_a_backward_on_the_devices_own_thread():
    script = Path(__file__).with_name("device_threads.py")
    output_of("-c", f"import sys; from meshfold.tools.launch import launch; sys.exit(launch(2, [{str(script)!r}]))")

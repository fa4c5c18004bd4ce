from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, collectives, fail_alike, leaf, may_gather, sent, sweep

from meshfold import ops
from meshfold.tools.bench.race import peak_bytes

IN_THREES = SimpleNamespace(batch_chunk_size=3)
needs_pytorchs = pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="PyTorch has it from 2.13")


def reference(x, w, y, linear_bias=0, z_loss=0.0, options=None, **named):
    return ops.cross_entropy(torch.tensordot(x, w, ([-1], [-1])) + linear_bias, y, z_loss=z_loss, **named)


def labels(*shape):
    return torch.randint(5, shape).masked_fill(torch.rand(shape) < 0.2, -100)


CASES = {
    "labels": lambda: (leaf(7, 3), leaf(5, 3), labels(7), leaf(5), torch.rand(5).double()),
    "probabilities": lambda: (leaf(7, 3), leaf(5, 3), leaf(7, 5), leaf(5), leaf(5)),
    "more dims": lambda: (leaf(7, 3), leaf(5, 2, 3), labels(7, 2), leaf(5, 2), torch.rand(5).double()),
    "one row": lambda: (leaf(3), leaf(5, 3), torch.tensor(2), leaf(5), torch.rand(5).double()),
}


def of(function, reduction):
    options = {"reduction": reduction, "label_smoothing": 0.1, "z_loss": 0.2, "options": IN_THREES}
    return lambda x, w, y, bias, weight: function(x, w, y, linear_bias=bias, weight=weight, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", CASES)
def test_on_plain_tensors(case, reduction):
    args, found = CASES[case](), []
    leaves = [x for x in args if x.requires_grad]
    for function in ops.linear_cross_entropy, reference:
        total = (loss := of(function, reduction)(*args)).sin().sum()
        first = [torch.autograd.grad(total, leaves, retain_graph=True, create_graph=n == 2) for n in range(3)]
        found.append([loss, first, torch.autograd.grad(sum(x.sin().sum() for x in first[2]), leaves)])
    torch.testing.assert_close(*found)


@may_gather
@pytest.mark.parametrize(
    ("case", "reduction", "order"),
    [
        ("labels", "mean", 1),
        ("probabilities", "mean", 2),
        pytest.param("labels", "none", 2, marks=pytest.mark.exhaustive),
        pytest.param("more dims", "sum", 1, marks=pytest.mark.exhaustive),
    ],
)
def test_on_any_layout(ranks, case, reduction, order):
    sweep(ranks, of(ops.linear_cross_entropy, reduction), *CASES[case](), most=6, order=order)


@may_gather
def test_on_an_accelerators_path(ranks, as_on_an_accelerator):
    sweep(ranks, of(ops.linear_cross_entropy, "mean"), *CASES["labels"](), meshes=[(4,)])


@pytest.mark.parametrize(("reduction", "merges"), [("mean", 4), ("none", 1)])
def test_only_numbers_for_each_row_are_sent(ranks, reduction, merges):
    def loss(x, w, y):
        return ops.linear_cross_entropy(x, w, y, reduction=reduction, options=IN_THREES)

    observed = agree(ranks, loss, (leaf(12, 3), R), (leaf(999, 3), S(0)), (labels(12), R))
    assert collectives(observed) == merges
    assert sent(observed) < 12 * 999 * 8 / 10


@needs_pytorchs
@pytest.mark.parametrize("chunked", [False, True])
def test_pytorchs_own_function(ranks, chunked):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4, chunking_method=None) if chunked else None

    def loss(x, w, y):
        return F.linear_cross_entropy(x, w, y, ignore_index=-100, options=options)

    x, w, y = leaf(12, 3), leaf(999, 3), labels(12)
    observed = agree(ranks, loss, (x, [S(0), R]), (w, [R, S(0)]), (y, [S(0), R]), mesh=(2, 2))
    assert collectives(observed) == 2 + chunked
    fail_alike(ranks, RuntimeError, loss, (x, R), (leaf(999, 4), S(0)), (y, R))
    if not chunked:
        fail_alike(ranks, IndexError, loss, (x, S(0)), (w, R), (y.index_fill(0, torch.tensor(11), 999), S(0)))


def test_three_matmuls_in_memory_that_does_not_grow_with_the_tokens():
    def step(tokens):
        x, w = leaf(tokens, 4, dtype=torch.float32), leaf(4096, 4, dtype=torch.float32)
        ops.linear_cross_entropy(x, w, labels(tokens)).backward()

    few, many = (peak_bytes(partial(step, tokens)) for tokens in (1024, 10240))
    assert many < 1.5 * few < 1024 * 4096 * 4 / 2
    with torch.profiler.profile(record_shapes=True) as profile:
        step(1024)
    starts = {"aten::mm": 0, "aten::addmm_": 1}
    factors = [x.input_shapes[starts[x.name] :] for x in profile.events() if x.name in starts]
    assert sum(left[0] * left[1] * right[1] for left, right, *_ in factors) == 3 * 1024 * 4096 * 4


def test_rows_that_are_all_ignored_give_no_gradient():
    x, w = leaf(4, 3), leaf(5, 3)
    (loss := ops.linear_cross_entropy(x, w, torch.full((4,), -100))).backward()
    assert loss.isnan() and not x.grad.any() and not w.grad.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_a_weights_gradient_adds_up_in_float32(dtype):
    x, w, y = torch.rand(3000, 3), leaf(5, 3, dtype=torch.float32), torch.zeros(3000, dtype=torch.int64)
    with torch.autocast("cpu", dtype):
        loss = ops.linear_cross_entropy(x, w, y, options=IN_THREES)
    wanted = F.cross_entropy(x @ w.T, y)
    found = [(each, *torch.autograd.grad(each, w)) for each in (loss, wanted)]
    torch.testing.assert_close(*found, rtol=0.02, atol=1e-3)


def test_under_torch_compile():
    args = CASES["labels"]()
    found = [
        f(*args)
        for f in (torch.compile(of(ops.linear_cross_entropy, "mean"), backend="aot_eager"), of(reference, "mean"))
    ]
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, args[:2])) for each in found))


@pytest.mark.parametrize(
    ("error", "changed"),
    [
        (ValueError, {"input": torch.zeros(2, 7, 3)}),
        (ValueError, {"linear_weight": torch.zeros(5, 4)}),
        (ValueError, {"linear_bias": torch.zeros(4)}),
        (ValueError, {"target": torch.zeros(6, dtype=torch.int64)}),
        (ValueError, {"target": torch.zeros(7, 5), "ignore_index": 1}),
        (ValueError, {"reduction": "most"}),
        (TypeError, {"linear_weight": torch.zeros(5, 3).double()}),
        (TypeError, {"target": None}),
        (IndexError, {"target": torch.full((7,), 5)}),
    ],
)
def test_bad_arguments(error, changed):
    with pytest.raises(error):
        ops.linear_cross_entropy(
            **{"input": torch.zeros(7, 3), "linear_weight": torch.zeros(5, 3), "target": labels(7)} | changed
        )

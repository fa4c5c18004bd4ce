"""Folds over matrix products, and what else losses are made of."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, collectives, exhaustive_except, fail_alike, leaf, sent
from torch.utils.flop_counter import FlopCounterMode

import meshfold
from meshfold.kernel.frontend import products
from meshfold.local import matmul
from meshfold.tools.meter import Meter


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(products, "FEWEST_FOR_BLAS", 1)
    monkeypatch.setattr(matmul, "FEWEST_ELEMENTS", (1, 1))


def policy(x, w, y):
    log_p = (x @ w.T / 0.7).log_softmax(-1)
    return log_p.gather(-1, y[..., None]), -(log_p.exp() * log_p).sum(-1)


def distilled(x, w, y):
    log_p = (3 * torch.tanh(F.linear(x, w, w[:, 0]) / 3)).log_softmax(-1)
    return F.kl_div(log_p, F.linear(x.sin(), w.cos()).log_softmax(-1), reduction="batchmean", log_target=True)


def preference(x, w, y):
    log_p = torch.einsum("bth,vh->btv", x, w).log_softmax(-1).gather(-1, y[..., None]).sum((1, 2))
    return -F.logsigmoid(log_p[0] - log_p[1])


def shifted(x, w, y):
    logits = F.linear(F.rms_norm(x, x.shape[-1:]), w)[:, :-1]
    return F.cross_entropy(logits.flatten(0, 1), y[:, 1:].flatten(), label_smoothing=0.1, ignore_index=2)


def contrastive(x, w, y):
    scores = F.normalize(x[0], dim=-1) @ F.normalize(x[1], dim=-1).T
    return scores.logsumexp(0) + scores.logsumexp(1)


def causal(x, w, y):
    seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
    return (x @ x.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ x


BLOCKED = {
    "policy": policy,
    "distilled": distilled,
    "preference": preference,
    "shifted": shifted,
    "contrastive": contrastive,
    "causal": causal,
    "nearest": lambda x, w, y: tuple((w.square().sum(-1) - 2 * x @ w.T).topk(3, largest=False)),
    "best": lambda x, w, y: tuple((x[0] @ w.T).max(-1)),
    "labelled": lambda x, w, y: F.cross_entropy((x @ w.T).mT, y, w[:, 0].detach().abs(), reduction="none"),
    "sliced first": lambda x, w, y: (x[:, 1:] @ w[:-1].T).var(-1),
    "centred": lambda x, w, y: ((z := x @ w.T) - z.mean()).abs().mean(-1),
    "two layers": lambda x, w, y: F.gelu(x @ w.T) @ w,
    "upper": lambda x, w, y: (x[0] @ w.T).triu(2).sum(0),
}
HELD = {
    "returned": lambda x, w, y: ((z := x @ w.T), z.logsumexp(-1)),
    "flattened": lambda x, w, y: (x @ w.T).flatten()[1::3].sum(),
    "joined": lambda x, w, y: torch.cat([x @ w.T, x], -1).logsumexp(-1),
}


def inputs(tokens=11, words=13, features=3, dtype=torch.float64):
    return leaf(2, tokens, features, dtype=dtype), leaf(words, features, dtype=dtype), torch.randint(words, (2, tokens))


def with_gradients(function, args, order=1):
    found = list(result) if isinstance(result := function(*args), tuple) else [result]
    latest, leaves = found, [x for x in args if x.requires_grad]
    for n in range(order):
        total = sum(x.sin().sum() for x in latest if x.requires_grad)
        latest = torch.autograd.grad(total, leaves, create_graph=n + 1 < order, materialize_grads=True)
        found += latest
    return found


@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        BLOCKED | HELD,
        "policy",
        "contrastive",
        "causal",
        "nearest",
        "labelled",
        "sliced first",
        "centred",
        "two layers",
        "upper",
        *HELD,
    ),
)
def test_a_function_of_a_product(name, small_blocks, launches):
    function, args = (BLOCKED | HELD)[name], inputs()
    fused = meshfold.fuse(function)
    torch.testing.assert_close(with_gradients(fused, args), with_gradients(function, args))
    assert launches
    assert ("held whole" in fused.passes(*args)["blocks"]) == (name in HELD)


@pytest.mark.parametrize("name", exhaustive_except(["policy", "nearest"], "nearest"))
def test_second_derivatives(name, small_blocks):
    args = inputs()
    torch.testing.assert_close(*(with_gradients(f, args, 2) for f in (meshfold.fuse(BLOCKED[name]), BLOCKED[name])))


def test_blocks_as_generated_cuda(small_blocks):
    args, fused = inputs(dtype=torch.float32), meshfold.fuse(policy, target="cuda-emulator")
    torch.testing.assert_close(with_gradients(fused, args), with_gradients(policy, args), atol=1e-4, rtol=1e-4)


LAYOUTS = {
    "words": ((3,), [R], [S(0)]),
    "tokens": ((3,), [S(1)], [R]),
    "both": ((2, 3), [S(1), R], [R, S(0)]),
    "empty shards": ((8,), [R], [S(0)]),
    "one mesh dim for both": ((2,), [S(1)], [S(0)]),
    "features": ((2,), [R], [S(1)]),
}
ON_A_MESH = [  # each layout once, and a fold, a top-k, a second product and a result that is held whole
    "policy, both",
    "shifted, words",
    "nearest, empty shards",
    "causal, tokens",
    "two layers, one mesh dim for both",
    "returned, features",
]


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("case", exhaustive_except([f"{a}, {b}" for a in BLOCKED | HELD for b in LAYOUTS], *ON_A_MESH))
def test_on_a_mesh(ranks, small_blocks, case):
    name, layout = case.split(", ")
    (mesh, of_x, of_w), (x, w, y) = LAYOUTS[layout], inputs()
    agree(ranks, meshfold.fuse((BLOCKED | HELD)[name]), (x, of_x), (w, of_w), (y, of_x), mesh=mesh)


def test_ranks_merge_once_where_no_fold_needs_another(ranks, small_blocks):
    fused, (x, w, y) = meshfold.fuse(lambda *args: policy(*args)[0]), inputs(tokens=40, words=400)
    observed = agree(ranks, fused, (x, R), (w, S(0)), (y, R))
    assert (collectives(observed), collectives(observed, "backward")) == (1, 1)
    assert sent(observed) < 2 * 40 * 400 * 8 / 4


def test_a_bad_label_raises_on_every_rank(ranks, small_blocks):
    x, w, y = inputs()
    y[1, -1] = 13
    fail_alike(ranks, IndexError, meshfold.fuse(shifted), (x, R), (w, S(0)), (y, R))
    fail_alike(ranks, RuntimeError, meshfold.fuse(policy), (x, S(1)), (w, R), (y, S(1)))


def test_memory_does_not_grow_with_the_tokens_and_four_matmuls_do():
    fused, extra = meshfold.fuse(policy), []
    for tokens in (512, 5120):
        args = inputs(tokens, 4096, 4, torch.float32)
        with Meter() as meter:
            with_gradients(fused, args)
        extra.append(meter.peak_bytes)
    assert extra[1] < 1.5 * extra[0] < 2 * 512 * 4096 * 4 / 2
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: _added_flops}) as counter:
        with_gradients(fused, args)
    assert counter.get_total_flops() == 4 * 2 * 2 * 5120 * 4096 * 4


def _added_flops(total, left, right, **_):
    return 2 * left[0] * left[1] * right[1]


def test_the_gradient_of_a_16_bit_weight_adds_up_in_float32(small_blocks):
    x, w, y = inputs(tokens=1500, dtype=torch.bfloat16)
    exact = [each.detach().double().requires_grad_() for each in (x, w)]
    for function, args in (meshfold.fuse(policy), (x.abs(), w)), (policy, (exact[0].abs(), exact[1])):
        function(*args, y * 0)[0].sum().backward()
    torch.testing.assert_close(w.grad.double(), exact[1].grad, rtol=0.02, atol=2e-3 * exact[1].grad.abs().max().item())


LOSSES = {
    "gather": lambda x, p, y: (x.gather(0, y[:3, None].expand(3, 2) % 4), x.softmax(1).gather(1, y.expand(4, 4))),
    "topk": lambda x, p, y: (*x.topk(2, 0), *x.topk(5, largest=False)),
    "triangles": lambda x, p, y: (x.triu(), x.tril(-1)),
    "nll": lambda x, p, y: (F.nll_loss(x, y, p[0].detach(), ignore_index=1), F.nll_loss(x[0], y[0], reduction="sum")),
    "smoothed": lambda x, p, y: F.cross_entropy(x, y, p[0].detach(), ignore_index=1, label_smoothing=0.2),
    "soft": lambda x, p, y: (F.cross_entropy(x, p, label_smoothing=0.1), F.kl_div(x, p, reduction="sum")),
    "distances": lambda x, p, y: (F.mse_loss(x, p), F.l1_loss(x, p), F.huber_loss(x, p, "none", 0.7)),
    "smooth": lambda x, p, y: (F.smooth_l1_loss(x, p, beta=0.6), F.poisson_nll_loss(x, p, full=True)),
    "binary": lambda x, p, y: (
        F.binary_cross_entropy(x.sigmoid(), p, p[0].detach()),
        F.binary_cross_entropy_with_logits(x, p, p[0].detach(), pos_weight=p[1].detach()),
        F.multilabel_soft_margin_loss(x, p),
        F.soft_margin_loss(x, p.detach()),
    ),
    "pairs": lambda x, p, y: (
        F.hinge_embedding_loss(x[:, 0], y % 2 * 2 - 1),
        F.margin_ranking_loss(x[:, 0], p[:, 0], y % 2 * 2 - 1),
        F.cosine_embedding_loss(x, p, y % 2 * 2 - 1),
        F.triplet_margin_loss(x, p, -p, swap=True),
    ),
    "margins": lambda x, p, y: (
        F.multi_margin_loss(x, y, 2, 0.5, p[0].detach()),
        F.multilabel_margin_loss(x, (p.detach() * 6).long() - 1, reduction="none"),
    ),
}


@pytest.mark.parametrize(
    "name",
    exhaustive_except(LOSSES, "gather", "topk", "triangles", "smoothed", "soft", "distances", "smooth", "binary"),
)
def test_what_losses_are_made_of(name, launches):
    args = leaf(4, 5), torch.rand(4, 5, dtype=torch.float64, requires_grad=True), torch.tensor([4, 1, 0, 3])
    torch.testing.assert_close(with_gradients(meshfold.fuse(LOSSES[name]), args), with_gradients(LOSSES[name], args))
    assert launches


def test_a_gather_of_whole_rows_is_left_to_pytorch(launches):
    x, order = torch.randn(8, 5000), torch.randperm(5000).expand(8, -1)
    assert torch.equal(meshfold.fuse(torch.gather)(x, 1, order), x.gather(1, order))
    assert not launches

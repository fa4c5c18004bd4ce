"""`shard_input(..., low_memory=True)`: the values are one process's, and what is wide is never held."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import LATE_OBSERVERS, exhaustive_except, may_gather, on
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.local import matmul
from meshfold.tools.meter import Listener, Meter

WIDTH, WORDS, BATCH, LENGTH = 6, 100, 2, 23
_SEED = torch.Generator().manual_seed(0)
X = torch.randn(BATCH, LENGTH, WIDTH, generator=_SEED, dtype=torch.float64)
LABELS = torch.randint(WORDS, (BATCH, LENGTH), generator=_SEED)
SOME_IGNORED = LABELS.masked_fill(LABELS % 5 == 0, -100)
CLASS_WEIGHTS = torch.rand(WORDS, generator=_SEED, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _tiny_blocks(monkeypatch):
    monkeypatch.setattr(matmul, "FEWEST_ELEMENTS", (32, 32))
    monkeypatch.setattr(matmul, "_ROWS_AT_FULL_SPEED", (3, 3))


class Model(nn.Module):
    """Its forward is `body(self, x)`."""

    def __init__(self, body, inner=24, words=WORDS):
        super().__init__()
        self.body, self.norm, self.head = body, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, words)
        self.gate, self.up, self.down = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.other_head, self.scale = nn.Linear(WIDTH, words, bias=False), nn.Parameter(torch.rand(WIDTH))
        self.adapter = nn.Sequential(nn.Linear(inner, 1, bias=False), nn.Linear(1, WIDTH, bias=False))
        self.double()

    def rms(self, x):
        return self.scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def mlp(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))

    def forward(self, x):
        return self.body(self, x)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


def step(model, finish=lambda y: y, x=X):
    x = x.clone().requires_grad_()
    result = finish(model(x))
    if result.requires_grad:
        result.sin().sum().backward()
    return {"result": whole(result), "x": x.grad, **{name: each.grad for name, each in model.named_parameters()}}


def lean(model, mesh):
    return meshfold.shard_input(copy.deepcopy(model), mesh, {0: 1}, low_memory=True)


class Products(Listener):
    """The multiplications in matrix products, and the most elements that any new tensor has."""

    work = largest = 0

    def run(self, func, args, kwargs):
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.ndim > 1 and not result.is_meta:
            self.largest = max(self.largest, result.untyped_storage().nbytes() // result.element_size())
            if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
                self.work += args[-2].numel() * args[-1].shape[1]
        return result


def agree(ranks, model, finish=lambda y: y, mesh=(3,), x=X, **tolerance):
    def job(mesh):
        own = lean(model, mesh)
        with Products() as seen:
            return step(own, finish, x), seen

    expected = step(copy.deepcopy(model), finish, x)
    found = on(ranks, mesh, job)
    for each, _ in found:
        torch.testing.assert_close(each, expected, **tolerance)
    return found[0][1]


def log_p(logits, labels=LABELS):
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def flat(logits, labels=SOME_IGNORED):
    return logits.view(-1, WORDS), labels.view(-1)


def in_place(logits):
    logits /= 0.7
    return log_p(logits.tanh_())


LOSSES = {
    "cross entropy": lambda y: F.cross_entropy(*flat(y)),
    "a smoothed sum": lambda y: F.cross_entropy(*flat(y), CLASS_WEIGHTS, reduction="sum", label_smoothing=0.1),
    "a loss for each token": lambda y: F.cross_entropy(*flat(y), reduction="none"),
    "a shift": lambda y: F.cross_entropy(y[..., :-1, :].contiguous().view(-1, WORDS), LABELS[:, 1:].flatten()),
    "a shift and a reshape": lambda y: F.cross_entropy(y[:, :-1].reshape(-1, WORDS), LABELS[:, 1:].flatten()),
    "a cap": lambda y: F.cross_entropy(*flat(torch.tanh(y / 3) * 3), CLASS_WEIGHTS),
    "classes in second place": lambda y: F.cross_entropy(y.transpose(1, 2), SOME_IGNORED, reduction="none"),
    "nll": lambda y: F.nll_loss(*flat(y.log_softmax(2))),
    "a padded vocabulary": lambda y: log_p(y[..., :90], LABELS % 90),
    "a policy": lambda y: log_p(z := y[:, :-1] / 0.7, LABELS[:, 1:]).mean() + entropy(z).mean(),
    "by logsumexp": lambda y: y.gather(2, LABELS.unsqueeze(2)).squeeze(2) - torch.stack([x.logsumexp(-1) for x in y]),
    "dpo": lambda y: F.logsigmoid(log_p(y[:1], LABELS[:1]).sum() - log_p(y[1:], LABELS[1:]).sum()),
    "argmax": lambda y: y.argmax(-1),
    "max": lambda y: y.max(-1).values + y.topk(3).values[..., 2] + y.var(-1),
    "masked rows": lambda y: F.cross_entropy(y[LABELS > 30], LABELS[LABELS > 30]) + y[LABELS > 70].mean(),
    "indexed elements": lambda y: y.flatten(0, 1)[torch.arange(BATCH * LENGTH), LABELS.flatten()],
    "two words": lambda y: y[..., 3] - y[..., 7],
    "the last position": lambda y: y[:, -1].softmax(-1),
    "a temperature for each sequence": lambda y: entropy(y / torch.tensor([0.5, 2.0]).view(2, 1, 1)),
    "a detached weight": lambda y: (y.detach().softmax(-1) * y).sum(-1),
    "writes in place": in_place,
}


@pytest.mark.parametrize("name", exhaustive_except(LOSSES, "cross entropy", "a cap", "a policy", "writes in place"))
def test_logits_are_never_held(ranks, name):
    seen = agree(ranks, Model(lambda m, x: m.head(m.rms(x))), LOSSES[name])
    assert seen.largest < BATCH * (LENGTH // 3) * WORDS


def test_reading_a_part_of_the_logits_stores_only_that(ranks):
    def read(y):
        parts = y[:, -1], y[..., 3], y[0, 4:6]
        return sum(x.full_tensor().sum() if isinstance(x, DTensor) else x.sum() for x in parts) * y[1, 2, 7].item()

    assert agree(ranks, Model(lambda m, x: m.head(x)), read).largest < BATCH * (LENGTH // 3) * WORDS


def test_distillation_holds_neither_models_logits(ranks):
    def body(m, x):
        with torch.no_grad():
            teacher = m.other_head(x).softmax(-1)
        return F.kl_div(m.head(x).log_softmax(-1), teacher, reduction="batchmean")

    assert agree(ranks, Model(body)).largest < BATCH * (LENGTH // 3) * WORDS


def halves(m, x):
    gate, up = F.linear(x, torch.cat([m.gate.weight, m.up.weight])).chunk(2, -1)
    return m.down(gate.sigmoid() * up)


def flattened(m, x):
    hidden = torch.addmm(m.up.bias, x.view(-1, WIDTH), m.up.weight.T).view(BATCH, LENGTH, -1)
    return x + torch.addmm(m.down.bias, F.gelu(hidden).view(BATCH * LENGTH, -1), m.down.weight.T).view(x.shape)


def adapted(m, x):
    hidden = F.relu(m.up(x), inplace=True)
    return x + (m.down(hidden) + 2 * m.adapter(hidden))


LAYERS = {
    "norm first": lambda m, x: x + m.mlp(m.rms(x)),
    "norm last": lambda m, x: m.norm(x + m.mlp(x)),
    "two norms": lambda m, x: x + m.rms(m.mlp(m.norm(x))),
    "one product in halves": halves,
    "flattened rows": flattened,
    "an adapter": adapted,
}


@pytest.mark.parametrize("how", ["plain", "checkpoint", pytest.param("reentrant", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", exhaustive_except(LAYERS, "norm first", "norm last"))
def test_feed_forward_is_neither_held_nor_made_a_third_time(ranks, name, how):
    def layer(m, x):
        return LAYERS[name](m, x.cumsum(1).sin())

    def body(m, x):
        for _ in range(2):
            x = layer(m, x) if how == "plain" else checkpoint(layer, m, x, use_reentrant=how == "reentrant")
        return x

    model = Model(body, inner=40)
    on(ranks, (3,), lambda mesh: step(lean(model, mesh)))  # The first calls are also tried on one row.
    seen = agree(ranks, model)
    assert seen.largest < BATCH * (LENGTH // 3) * 40
    with Products() as forward:
        model(X.clone().requires_grad_())
    assert seen.work < 4 * forward.work * 8 / LENGTH


def mixed_rows(m, x):
    query, key, value = m.up(m.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key * 2, value).transpose(1, 2).flatten(2)


def written_through_a_view(m, x):
    hidden = m.up(x)
    earlier, part = hidden * 2, hidden[:, 1:, :5]
    part *= 3
    return hidden + earlier


def input_written_later(m, x):
    h = x * 2
    with torch.no_grad():
        later = m.mlp(m.rms(h))
    return h.add_(1) + later


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def hooked(m, x):
    hidden = m.up(x)
    hidden.register_hook(lambda gradient: 3 * gradient)
    return m.down(hidden.tanh())


def second_derivative(m, x):
    return torch.autograd.grad(m.mlp(m.rms(x)).square().sum(), x, create_graph=True)[0]


OTHERS = {
    "attention": mixed_rows,
    "a mean over positions": lambda m, x: m.down((hidden := m.up(x)) - hidden.mean(1, keepdim=True)),
    "a softmax over the batch": lambda m, x: m.down(m.up(x).softmax(0)),
    "a table of positions": lambda m, x: m.down(m.up(x) * torch.arange(LENGTH)[:, None]),
    "a write through a view": written_through_a_view,
    "sums in place": lambda m, x: m.mlp(x).add_(x).add_(m.mlp(x.cos())).add_(x.sin()) + m.rms(x).add_(x.cos()),
    "an input that is written later": input_written_later,
    "a custom function": lambda m, x: m.down(Halved.apply(m.up(x))),
    "a hook": hooked,
    "a second derivative": second_derivative,
    "a tied head": lambda m, x: entropy(m.head(x + m.head.weight[LABELS])),
    "tensors like it": lambda m, x: m.down(torch.ones_like(hidden := m.up(x)) * hidden + hidden.new_ones(())),
    "a kept memory order": lambda m, x: x.unflatten(2, (2, 3)).transpose(1, 2).pow(2).transpose(1, 2).view(x.shape),
    "a new leaf": lambda m, x: m.down(m.up(x).detach().mul(2).requires_grad_()),
    "a deep stack": lambda m, x: [x := m.mlp(x) + x for _ in range(4)][-1],
}


@may_gather
@pytest.mark.parametrize(
    "name", exhaustive_except(OTHERS, "attention", "a write through a view", "a custom function", "sums in place")
)
def test_any_other_use_is_right(ranks, name):
    agree(ranks, Model(OTHERS[name]))


def test_a_product_in_parts_is_made_once(ranks):
    model = Model(mixed_rows)
    on(ranks, (3,), lambda mesh: step(lean(model, mesh)))
    assert agree(ranks, model).work <= 3 * BATCH * 8 * WIDTH * 24


@pytest.mark.parametrize(("mesh", "length"), [((2, 2), LENGTH), ((4,), 5)])
def test_nested_and_empty_shards(ranks, mesh, length):
    model = Model(lambda m, x: m.head(x + m.mlp(m.rms(x))))
    agree(ranks, model, lambda y: log_p(y[:, 1:], LABELS[:, 1:length]), mesh, X[:, :length])


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_cast", [False, True])
def test_low_precision_keeps_its_dtypes(ranks, is_cast):
    def body(m, x):
        with torch.autocast("cpu", enabled=is_cast):
            logits = m.head(x + m.mlp(m.rms(x.float()).to(x.dtype)))
            return F.cross_entropy(*flat(logits.float())) + entropy(logits).mean()

    dtype = torch.float32 if is_cast else torch.bfloat16
    agree(ranks, Model(body).to(dtype), x=X.to(dtype), atol=3e-3, rtol=5e-2)


def test_logits_keep_their_values_when_the_weights_change(ranks):
    model = Model(lambda m, x: m.head(x))

    def job(mesh):
        logits = (own := lean(model, mesh))(X)
        own.head.weight.data.zero_()
        own.head.bias.untyped_storage().resize_(0)
        return whole(entropy(logits)), whole(logits)

    torch.testing.assert_close(on(ranks, (3,), job)[0], (entropy(model(X)), model(X)))


def test_inference_mode(ranks):
    model = Model(lambda m, x: m.head(x + m.mlp(m.rms(x))))

    def job(mesh):
        own = lean(model, mesh)
        with torch.inference_mode():
            return whole(in_place(own(X))), whole(own(X)[:, -1].argmax(-1))

    torch.testing.assert_close(on(ranks, (3,), job)[0], (in_place(model(X).detach()), model(X)[:, -1].argmax(-1)))


def test_a_weight_written_before_the_backward_raises(ranks):
    model = Model(lambda m, x: m.mlp(x))

    def job(mesh):
        loss = (own := lean(model, mesh))(X).sum()
        with torch.no_grad():
            own.up.weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    on(ranks, (3,), job)


@pytest.mark.parametrize("loss", [lambda y, t: F.cross_entropy(*flat(y, t)), lambda y, t: log_p(y / 2, t)])
def test_a_bad_label_raises_on_every_rank(ranks, loss):
    labels, model = LABELS.clone(), Model(lambda m, x: m.head(x))
    labels[0, 0] = WORDS
    errors = ranks.run((3,), lambda mesh: loss(lean(model, mesh)(X), labels))
    assert all(isinstance(each, IndexError | RuntimeError) and "out of bounds" in str(each) for each in errors), errors


def test_a_hook_that_would_miss_gradients_is_refused(ranks):
    model = Model(lambda m, x: m.head(x))

    def job(mesh):
        logits = lean(model, mesh)(X)
        entropy(logits)
        with pytest.raises(RuntimeError, match="retain_grad must come before other uses"):
            logits.retain_grad()

    on(ranks, (3,), job)


VIEWS_OF_LOGITS = {
    "none": lambda y: y,
    "of features": lambda y: y[..., 1:],
    "of rows": lambda y: y[:, 1:],
    "that is no step": lambda y: y.transpose(0, 2),
}


@pytest.mark.parametrize("observer", LATE_OBSERVERS)
@pytest.mark.parametrize("view", VIEWS_OF_LOGITS)
@pytest.mark.parametrize("is_stored_since", [False, True])
def test_a_late_observer_gets_the_whole_gradient_or_is_refused(ranks, observer, view, is_stored_since):
    model = Model(lambda m, x: m.head(x))

    def gradients(model):
        logits = model(X)
        part = VIEWS_OF_LOGITS[view](logits)
        loss = entropy(part).sum()
        if is_stored_since:
            if isinstance(part, DTensor):
                part.to_local()
            loss = loss + part.sum()
        found = []
        for each in logits, part:
            try:
                found.append(LATE_OBSERVERS[observer](each, loss))
            except RuntimeError as error:
                assert "must come before other uses" in str(error)
                found.append(None)
        return [each.full_tensor() if isinstance(each, DTensor) else each for each in found]

    expected = gradients(copy.deepcopy(model))

    def job(mesh):
        for found, right in zip(gradients(lean(model, mesh)), expected, strict=True):
            torch.testing.assert_close(right if found is None else found, right)

    on(ranks, (3,), job)


@pytest.mark.parametrize("observer", LATE_OBSERVERS)
def test_a_stored_tensor_may_be_observed_unless_an_earlier_formula_goes_round_it(ranks, observer):
    def body(m, x):
        doubled = 2 * (hidden := m.gate(x))
        sums = hidden.cumsum(1)
        return hidden, sums + doubled.cumsum(1), doubled

    model = Model(body)
    hidden, sums, _ = copy.deepcopy(model)(X)
    expected = LATE_OBSERVERS[observer](hidden, sums.sin().sum())

    def job(mesh):
        hidden, sums, doubled = lean(model, mesh)(X)
        torch.testing.assert_close(whole(LATE_OBSERVERS[observer](hidden, sums.sin().sum())), expected)
        with pytest.raises(RuntimeError, match="must come before other uses"):
            LATE_OBSERVERS[observer](hidden, doubled.full_tensor().sum())

    on(ranks, (3,), job)


def test_storing_logits_is_reported(ranks):
    model = Model(lambda m, x: m.head(x).cumsum(1), words=4000)
    with meshfold.enabled(strict=True):
        errors = ranks.run((3,), lambda mesh: lean(model, mesh)(X))
    assert all(isinstance(each, meshfold.GatherError) and "cumsum" in str(each) for each in errors), errors


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_width_times_the_length(ranks):
    def job(mesh, model, length):
        model = lean(model, mesh)
        with Meter() as meter:
            step(model, x=torch.ones(1, length, WIDTH, dtype=torch.float64))
        return meter.peak_bytes

    def growth(inner):
        model = Model(lambda m, x: entropy(m.head(x + m.mlp(m.rms(x)))), inner, inner)
        short, long = (on(ranks, (2,), lambda mesh, n=n: job(mesh, model, n))[0] for n in (200, 400))
        return long - short

    assert growth(400) < 1.5 * growth(100)

"""torch.compile and activation checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, exhaustive_except, leaf, on, sent
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold import ops
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

LABELS = torch.tensor([1, 29, -100, 5])


def core(x, labels, weight):
    picked = x.log_softmax(1).gather(1, labels.clamp(min=0)[:, None])
    losses = F.cross_entropy(x * 2, labels, label_smoothing=0.1), F.nll_loss(x, labels, weight.detach())
    folds = x.softmax(1).var(1), x.amax(1), x.logsumexp(1), x.mean(1), x.sum(1), x.argmin(1)
    return picked, *losses, *folds, *x.max(1), *x.topk(3)


def norms(x, labels, weight):
    image = x.unsqueeze(0)
    by_features = F.layer_norm(x, weight.shape, weight, weight), F.rms_norm(x, weight.shape, weight)
    return *by_features, F.group_norm(image, 2), F.batch_norm(image, None, None, training=True), x.norm(dim=1)


def fused(x, labels, weight):
    normed = ops.rms_norm(x, weight)[0], ops.add_rms_norm(x, x.sin(), weight)[0]
    return *normed, ops.swiglu(x), ops.rotary_mul(x, weight, weight), ops.cross_entropy(x, labels, z_loss=0.1)


def compiled(function, **options):
    """One process runs `function` as it is."""
    return lambda x, *others: (function if type(x) is torch.Tensor else torch.compile(function, **options))(x, *others)


def arguments(length):
    return (leaf(4, length, dtype=torch.float32), S(1)), (LABELS, R), (leaf(length, dtype=torch.float32), S(0))


@pytest.mark.parametrize("function", [core, norms, fused])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_whole_graphs(gloo, function, backend):
    placed = arguments(4006 if function is fused else 4001)
    observed = agree(gloo, compiled(function, backend=backend, fullgraph=True), *placed, mesh=(2,))
    assert 0 < sent(observed) < 1.3 * sent(agree(gloo, function, *placed, mesh=(2,)))  # a graph may repeat an exchange


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("height", [9, 602], ids=["framed", "seams"])
def test_a_convolution_with_a_halo(gloo, backend, height):
    convolve = compiled(lambda x, weight: F.conv2d(x, weight, padding=1).tanh(), backend=backend, fullgraph=True)
    x, weight = leaf(1, 2, height, 4), leaf(2, 2, 3, 3)
    halos, gradient_of_weight = 4 * x[:, :, 0].nbytes, 2 * weight.nbytes
    assert sent(agree(gloo, convolve, (x, S(2)), (weight, R), mesh=(2,))) <= halos + gradient_of_weight


def loss(x, labels, weight):
    return F.cross_entropy(x, labels) + x.softmax(1).var(1).mean()


@pytest.mark.exhaustive
def test_inductor_with_graphs_from_disk(gloo):
    for _ in range(2):  # each job enables anew
        agree(gloo, compiled(loss, fullgraph=True), *arguments(31), mesh=(2,), metered=False)


@pytest.mark.parametrize("fullgraph", exhaustive_except([False, True], False))
def test_changing_shapes(gloo, fullgraph):
    def each_length(labels, *logits):
        return [compiled(loss, backend="aot_eager", fullgraph=fullgraph)(x, labels, None) for x in logits]

    logits = [(leaf(4, n, dtype=torch.float32), S(1)) for n in (100, 99, 60)]
    agree(gloo, each_length, (LABELS, R), *logits, mesh=(2,), metered=False)


def test_no_graph_outlives_enable_or_disable(gloo):
    def job(mesh):
        x, found = distribute(torch.randn(2, 4000), mesh, [S(1)]), []
        function = torch.compile(lambda x: x.softmax(1), backend="aot_eager", fullgraph=True)
        for switch in (meshfold.enable, meshfold.disable, meshfold.enable):
            switch()
            function(x)
            with Meter() as meter:
                function(x)
            found.append(meter.sent > 1000)
        return found

    assert on(gloo, (2,), job) == [[False, True, False]] * 2


def test_ops_that_break_the_graph_stay_exact(gloo):
    def shifted(x):
        x = x.clone()
        x[:, 1] = 5
        x[:, 20:].mul_(2)
        return (x[:, 1:] - x[:, :-1]).sort(1).values.flatten(), x[x > 0], x.detach().round().unique()

    agree(gloo, compiled(shifted, backend="aot_eager"), (leaf(3, 31), S(1)), mesh=(2,), metered=False)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_a_piece_as_the_argument_of_a_compiled_function(gloo, backend):
    def run(x):
        piece, read = x[2:], compiled(lambda y: y * 2, backend=backend, fullgraph=True)
        before = read(piece)
        x.add_(1)
        after, write = read(piece), compiled(lambda y: y.mul_(2).sum(), backend=backend)
        return before, after, write(x[2:].clone()), write(piece), write(piece.detach())

    agree(gloo, run, (torch.randn(6), S(0)), mesh=(2,), metered=False)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_slices_inside_a_graph(gloo, fullgraph):
    def shifted(x):
        y = x.clone()
        y[:, 20:].mul_(2)
        return (y[:, 1:] - x[:, :-1]).flatten().sum(), y[:, -1] * 1

    agree(
        gloo, compiled(shifted, backend="aot_eager", fullgraph=fullgraph), (leaf(3, 31), S(1)), mesh=(2,), metered=False
    )


def test_a_piece_as_the_result_of_a_compiled_function(gloo):
    def run(x):
        piece, other = compiled(lambda y: (y[2:], (y * 2)[1:]), backend="aot_eager")(x)
        piece.mul_(3)
        return piece, other.add_(1)

    agree(gloo, run, (torch.randn(6), S(0)), mesh=(2,), metered=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(gloo, reentrant):
    def step(x, labels, weight):
        def region(x, weight):
            y = F.pad(ops.rms_norm(x, weight)[0][:, 1:], (1, 0)).softmax(1)
            return F.cross_entropy(y, labels)

        checkpoint(region, x.requires_grad_(), weight.requires_grad_(), use_reentrant=reentrant).backward()
        return x.grad, weight.grad

    assert sent(agree(gloo, step, *((x.detach(), placed) for x, placed in arguments(4001)))) < 10_000

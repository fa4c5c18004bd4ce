"""torch.compile of a model from `shard_input` and of its layers, at lengths that keep changing."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import R, S, agree, exhaustive_except, leaf, on
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

INDUCTOR = pytest.param("inductor", marks=pytest.mark.exhaustive)


class Layer(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads, self.norm, self.inner, self.out = heads, nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x, mask):
        query, key, value = self.inner(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return x + self.out(mixed.transpose(1, 2).flatten(2)).tanh()


class Model(nn.Module):
    """With one head, attention goes round a ring. With four, positions are traded for heads."""

    def __init__(self, heads=4, window=None, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.places = Layer(heads).double(), nn.Parameter(torch.randn(600, 8).double())
        self.window, self.checkpoints = window, checkpoints

    def forward(self, x):
        x, mask = x + self.places[: x.shape[1]], None
        if self.window:
            distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
            mask = (distance >= 0) & (distance < self.window)
        x = checkpoint(self.layer, x, mask, use_reentrant=False) if self.checkpoints else self.layer(x, mask)
        return x.square().mean(), x.softmax(1)


def trained(model, length):
    """The second result is not used."""
    model.zero_grad()
    loss, _ = model(torch.arange(16.0 * length, dtype=torch.float64).sin().view(2, length, 8))
    loss.backward()
    return loss.detach(), [weight.grad for weight in model.parameters()]


def counting(backend, graphs):
    def compile_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return compile_graph


def with_compiled(part, model, mesh, **options):
    if part == "layer":
        model.layer.compile(**options)
    meshfold.shard_input(model, mesh, {0: 1})
    return model if part == "layer" else torch.compile(model, **options)


CASES = {
    "a layer": ("layer", {}),
    "a ring in a checkpoint in the model": ("model", {"heads": 1, "checkpoints": True}),
    "the model": ("model", {}),
    "a layer in a checkpoint": ("layer", {"checkpoints": True}),
    "a layer with a mask": ("layer", {"window": 5}),
    "the model with a mask": ("model", {"window": 5}),
}


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("name", exhaustive_except(CASES))
def test_two_compiles_serve_all_lengths(gloo, name, backend):
    part, options = CASES[name]

    def job(mesh):
        graphs, counts, alone = [], [], Model(**options)
        model = with_compiled(part, copy.deepcopy(alone), mesh, backend=counting(backend, graphs))
        for length in 30, 41, 60, 47, 30:
            torch.testing.assert_close(trained(model, length), trained(alone, length))
            counts.append(len(graphs))
        return counts

    for counts in on(gloo, (3,), job):
        assert 0 < counts[1] == counts[-1]


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("name", exhaustive_except([*CASES][:5], "a layer with a mask"))
def test_compiling_costs_no_memory(gloo, name, backend):
    part, options = CASES[name]

    def peak(model):
        trained(model, 300)
        with Meter() as meter:
            trained(model, 300)
        return meter.peak_bytes

    def job(mesh):
        eager = peak(meshfold.shard_input(Model(**options), mesh, {0: 1}))
        return peak(with_compiled(part, Model(**options), mesh, backend=backend)) / eager

    assert max(on(gloo, (2,), job)) <= 1.05


@pytest.mark.exhaustive
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_deferred_mask_as_the_argument_of_a_layer(gloo, fullgraph):
    def job(mesh):
        model = with_compiled("layer", Model(window=5), mesh, backend="aot_eager", fullgraph=fullgraph)
        with warnings.catch_warnings(action="ignore"):
            for _ in range(2):
                torch.testing.assert_close(trained(model, 300), trained(Model(window=5), 300))

    on(gloo, (2,), job)


def test_a_dynamic_graph_serves_even_and_uneven_lengths(gloo):
    def work(x, scale):
        return F.scaled_dot_product_attention(y := x * scale, y, x, is_causal=True)

    def job(mesh):
        graphs = []
        function = torch.compile(work, backend=counting("aot_eager", graphs), fullgraph=True)
        for length in 12, 13, 20, 31:
            whole, scale = torch.arange(4.0 * length).sin().view(1, 1, length, 4), torch.full((4,), 0.5)
            x = distribute(whole, mesh, [S(2)]).requires_grad_()
            found = function(x, distribute(scale, mesh, [R]))
            expected = work(whole.requires_grad_(), scale)
            torch.testing.assert_close(found.full_tensor(), expected)
            gradients = (torch.autograd.grad(y, x, y.detach())[0] for y, x in ((found, x), (expected, whole)))
            torch.testing.assert_close(next(gradients).full_tensor(), next(gradients))
        return len(graphs)

    assert on(gloo, (2,), job) == [2, 2]


@pytest.mark.exhaustive
def test_ranks_may_have_compiled_at_different_lengths(gloo):
    def job(mesh):
        def work(x):
            return x.softmax(1).sum(1)

        function = torch.compile(work, backend="aot_eager", fullgraph=True, dynamic=dist.get_rank() == 0)
        wholes = [torch.arange(2.0 * length).sin().view(2, length) for length in (9, 12)]
        for whole in wholes:
            x = distribute(whole, mesh, [S(1)]).requires_grad_()
            (gradient,) = torch.autograd.grad((function(x) * torch.arange(2)[1]).sum(), x)
            torch.testing.assert_close(gradient.full_tensor(), torch.zeros_like(whole))
        return function(x).full_tensor().tolist()

    assert on(gloo, (2,), job) == [pytest.approx([1, 1])] * 2


FUNCTIONS = {
    "an unused result": lambda x: (x.softmax(1), x.sin(), x.amax(1)),
    "a view of the argument": lambda x: x[1:],
    "views of a result": lambda x: ((y := x.exp())[1], y.t(), y[1:], y.unsqueeze(0)),
    "a flattened batch": lambda x: x.sin().flatten() * 2,
    "fft2": lambda x: torch.fft.fft2(x).abs(),
}


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_that_the_compiler_treats_specially(gloo, name, backend):
    def call(x):
        function = torch.compile(FUNCTIONS[name], backend=backend) if isinstance(x, DTensor) else FUNCTIONS[name]
        results = function(x * 1)
        return results[0] if name == "an unused result" else results

    agree(gloo, call, (leaf(4, 8), S(1)), mesh=(2,), metered=False)


@pytest.mark.exhaustive
def test_saved_tensors_may_be_offloaded(gloo):
    def job(mesh):
        model = with_compiled("layer", Model(heads=1), mesh, backend="aot_eager")
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            torch.testing.assert_close(trained(model, 20), trained(Model(heads=1), 20))

    on(gloo, (2,), job)


class CheckpointingLayer(Layer):
    def forward(self, x, mask):
        return checkpoint(super().forward, x, mask, use_reentrant=False)


@pytest.mark.parametrize("window", [None, 5])
def test_a_checkpoint_is_compiled_while_watched_tensors_are_alive(gloo, window):
    def job(mesh):
        alone = Model(window=window)
        alone.layer = CheckpointingLayer(4).double()
        piece = distribute(torch.ones(6), mesh, [S(0)])[2:]
        model = with_compiled("layer", copy.deepcopy(alone), mesh, backend="aot_eager")
        torch.testing.assert_close(trained(model, 300), trained(alone, 300))
        assert piece.sum().item() == 4

    on(gloo, (2,), job)

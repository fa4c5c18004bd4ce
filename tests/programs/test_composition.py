"""meshfold beside the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, leaf, on
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from meshfold.tools.pieces import distribute


def train(model, tokens, labels):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.05), []
    for _ in range(3):
        loss = F.cross_entropy(model(tokens), labels, label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_tensor_parallel_under_fsdp(gloo):
    model = nn.Sequential(nn.Embedding(11, 8), nn.Tanh(), nn.Linear(8, 12))
    tokens, labels = torch.randint(11, (6,)), torch.randint(12, (6,))

    def job(_):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": RowwiseParallel(input_layouts=R), "2": ColwiseParallel(use_local_output=False)}
        return train(fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"]), tokens, labels)

    expected = train(copy.deepcopy(model), tokens, labels)
    for losses in on(gloo, (4,), job):
        assert losses == pytest.approx(expected, rel=1e-4)


def test_tensor_methods_written_in_python_still_work(gloo):
    def job(mesh):
        x = distribute(torch.arange(24.0).view(4, 6), mesh, [S(0)])
        copies = copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.unflatten(1, (2, 3)).flatten(1), -(0 - x)
        return [each.full_tensor().tolist() for each in copies]

    assert on(gloo, (2,), job) == [[torch.arange(24.0).view(4, 6).tolist()] * 4] * 2


def loss(x, labels):
    return F.cross_entropy(x * 2, labels, label_smoothing=0.1) + x.softmax(1).var(1).mean() + x.amax(1).mean()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_torch_compile(gloo, backend):
    def compiled(x, labels):
        return (loss if type(x) is torch.Tensor else torch.compile(loss, backend=backend))(x, labels)

    for _ in range(2):  # each job enables anew, so the second finds its graphs on disk
        placed = (leaf(4, 1001, dtype=torch.float32), S(1)), (torch.tensor([1, 1000, -100, 5]), R)
        agree(gloo, compiled, *placed, mesh=(2,), metered=False)


def test_torch_compile_with_changing_shapes(gloo):
    def compiled(labels, *logits):
        function = loss if type(labels) is torch.Tensor else torch.compile(loss, backend="aot_eager")
        return [function(x, labels) for x in logits]

    logits = [(leaf(3, n, dtype=torch.float32), S(1)) for n in (100, 99, 60, 59, 31)]
    agree(gloo, compiled, (torch.tensor([1, 30, 5]), R), *logits, mesh=(2,), metered=False)

"""meshfold beside the rest of PyTorch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import R, S, on
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from meshfold.tools.shards import distribute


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

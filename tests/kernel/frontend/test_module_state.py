"""A fused function follows the modules that it uses."""

import functools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshfold
from meshfold.kernel import fused


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.dropout, self.shift = nn.Parameter(torch.rand(99) + 1), nn.Dropout(0.5), 0.0

    def forward(self, x):
        return self.dropout(x * self.weight) + self.shift


class Decorated(Scale):
    forward = meshfold.fuse(Scale.forward)


def without_calling(module, x):
    return F.dropout(x * module.weight, module.dropout.p, module.training) + module.shift


def as_global(module):
    scope = {"model": module, "without_calling": without_calling}
    return meshfold.fuse(eval("lambda x: without_calling(model, x)", scope))


def as_attribute(module):
    holder = types.SimpleNamespace(models=[module])
    return meshfold.fuse(lambda x: without_calling(holder.models[0], x))


def only_called(module):
    hidden = {module}
    return meshfold.fuse(lambda x: next(iter(hidden))(x))


WAYS = {
    "decorated": lambda module: module,
    "module": meshfold.fuse,
    "method": lambda module: meshfold.fuse(module.forward),
    "argument": lambda module: functools.partial(meshfold.fuse(without_calling), module),
    "partial": lambda module: meshfold.fuse(functools.partial(without_calling, module)),
    "closure": lambda module: meshfold.fuse(lambda x: without_calling(module, x)),
    "global": as_global,
    "attribute": as_attribute,
    "only_called": only_called,
}


@pytest.mark.parametrize("way", WAYS)
def test_mode_weights_and_settings_are_followed(launches, way):
    module, x = Decorated() if way == "decorated" else Scale(), torch.ones(99)
    function = WAYS[way](module)
    assert not function(x).all()
    module.eval()
    assert torch.equal(function(x), module.weight)
    module.load_state_dict({"weight": torch.full((99,), 7.0)}, assign=True)
    assert function(x).eq(7).all()
    module.shift = 1.0
    assert function(x).eq(8).all()
    assert torch.equal(torch.autograd.grad(function(x).sum(), module.weight)[0], x)
    module.train()
    assert set(function(x).tolist()) == {1, 15}
    assert len(launches) == 7


def test_children_hooks_and_swapped_parameters_are_followed():
    module, x = Decorated().eval(), torch.ones(99)
    assert torch.equal(module(x), module.weight)
    assert torch.func.functional_call(module, {"weight": x * 3}, x).eq(3).all()
    with module.dropout.register_forward_hook(lambda _, args, y: -y):
        assert torch.equal(module(x), -module.weight)
    assert torch.equal(module(x), module.weight)
    module.dropout = nn.Hardtanh()
    assert torch.equal(module(x), x)


def test_a_step_of_training_is_not_traced_again(monkeypatch):
    module, x = Decorated(), torch.ones(99)
    module(x).sum().backward()
    monkeypatch.setattr(fused, "trace", None)
    torch.optim.SGD(module.parameters(), 1).step()
    module.train()(x)

"""Small models for the tests of `shard_input`."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def whole(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def assert_same(found, expected, **tolerances):
    torch.testing.assert_close(whole(found), expected, **tolerances)


def gradients(model):
    found = {name.removeprefix("module."): x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {name: x.to_dense() if x.is_sparse else x for name, x in found.items()}


class Function(nn.Module):
    """`function` gets the parts, and then the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


class Mixer(nn.Module):
    """Its weights meet sharded data directly, twice, after plain ops, by position, and not at all."""

    def __init__(self, width=4, seed=0):
        super().__init__()
        self.inner, self.norm, self.head = nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 3)
        self.scale, self.places, self.offset = (nn.Parameter(torch.empty(x)) for x in (width, (16, width), 3))
        self.unused = nn.Parameter(torch.empty(2), requires_grad=False)
        self.double()
        for n, weight in enumerate(self.parameters()):
            weight.data.copy_(noise(*weight.shape, seed=100 * seed + n) / 2)

    def forward(self, x):
        x = self.inner(self.norm(self.inner(x + self.places[: x.shape[1]]).tanh()).cumsum(1)) * (1 + self.scale.exp())
        return x, self.head(x.mean(1)) + self.offset.sin()

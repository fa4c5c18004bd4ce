"""Channels-last shards and gradients. A shard may have a dim of size 1 where the whole has none, which kernels mind."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import S, exhaustive_except, may_gather, on

import meshfold
from meshfold.tools.shards import distribute

CHANNELS = 4
EACH = torch.linspace(0.5, 2, CHANNELS, dtype=torch.float64)
FILTERS = torch.arange(9 * CHANNELS**2, dtype=torch.float64).sin().view(CHANNELS, CHANNELS, 3, 3)
LAYERS = {
    "frozen batch norm": lambda x: F.batch_norm(x, EACH, EACH, EACH, EACH),
    "batch norm": lambda x: F.batch_norm(x, None, None, EACH, EACH, training=True),
    "instance norm": lambda x: F.instance_norm(x, weight=EACH),
    "frozen instance norm": lambda x: F.instance_norm(x, EACH, EACH, use_input_stats=False),
    "group norm": lambda x: F.group_norm(x, 2, EACH, EACH),
    "convolution": lambda x: F.conv2d(x, FILTERS, padding=1),
    "transposed convolution": lambda x: F.conv_transpose2d(x, FILTERS, stride=2),
    "max pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "adaptive pool": lambda x: F.adaptive_avg_pool2d(x, 3),
    "interpolation": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@may_gather
@pytest.mark.parametrize("shape", [(1, CHANNELS, 3, 3), (3, CHANNELS, 5, 3)], ids=str)
@pytest.mark.parametrize("name", exhaustive_except(LAYERS, "frozen batch norm", "instance norm"))
def test_any_mix_of_formats(ranks, name, shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    y = LAYERS[name](x)
    gradient = torch.randn_like(y)
    wanted = y, torch.autograd.grad(y, x, gradient)[0]

    def job(mesh):
        found = []
        formats = (channels_last, torch.clone), (torch.clone, channels_last), (channels_last, channels_last)
        for dim, (of_input, of_gradient) in itertools.product(range(4), formats):
            own = distribute(x, mesh, [S(dim)]).detach().requires_grad_()
            result = LAYERS[name](of_input(own))
            (of_own,) = torch.autograd.grad(result, own, of_gradient(distribute(gradient, mesh, [S(dim)])))
            found.append((result.full_tensor(), of_own.full_tensor()))
        return found

    with meshfold.enabled(replicate_plain=True):
        torch.testing.assert_close(on(ranks, (4,), job)[0], [wanted] * 12)

"""Compare a function of sharded activations, inside `shard_input`, with one process."""

from typing import NamedTuple

import torch
from support import on
from torch import nn
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.meter import Meter


class Scaled(nn.Module):
    """The function gets the first input times a weight of the same shape, whose gradient shows each element's."""

    def __init__(self, function, like):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones_like(like))

    def forward(self, x, *others):
        return self.function(x * self.scale, *others)


class Outcome(NamedTuple):
    placements: object  # of the result, or its type if it is plain
    sent: int  # by one rank at most, in the forward


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compared(gloo, function, *inputs, dims, mesh=(3,), strict=True, low_memory=False):
    def step(model):
        with Meter() as meter:
            result = model(*inputs)
        if result.requires_grad:
            (whole(result) + 0.5).sin().real.sum().backward()
        outcome = Outcome(getattr(result, "placements", type(result)), meter.sent)
        return (whole(result).detach(), model.scale.grad), outcome

    def job(mesh):
        with meshfold.enabled(strict=strict):
            return step(meshfold.shard_input(Scaled(function, inputs[0]), mesh, dims, low_memory=low_memory))

    values, outcomes = zip(*on(gloo, mesh, job), strict=True)
    torch.testing.assert_close(list(values), [step(Scaled(function, inputs[0]))[0]] * len(values))
    return Outcome(outcomes[0].placements, max(each.sent for each in outcomes))

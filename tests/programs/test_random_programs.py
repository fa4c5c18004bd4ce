"""Random programs of several steps, with views and writes: the values of one process, and no more bytes than stock."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import P, R, S, may_gather, sent

import meshfold
from meshfold.tools.shards import Mismatch
from meshfold.tools.trial import Trial

# Each is a line of Python in `x`, a dim `d` of it, another dim `e`, and places `i < j` along `d`. `y` has its shape.
VIEWS = [
    "x.narrow(d, i, j - i)",
    "x.select(d, i)",
    "x[(slice(None),) * d + (slice(i, None, 2),)]",
    "x.chunk(2, d)[-1]",
    "x.transpose(d, e)",
    "x.flatten()",
    "x.reshape(-1, x.shape[d])",
    "x.narrow(d, i, 1).squeeze(d)",
    "x.narrow(d, i, 1).expand(x.shape) * 2",
    "x.diagonal(1, d, e)",
    "x.unfold(d, 2, 2)",
    "x.unsqueeze(d)",
    "x.detach()",
]
RESULTS = [
    "x.sum(d)",
    "x.mean(d, keepdim=True)",
    "x.softmax(d)",
    "x.cumsum(d)",
    "x.logsumexp(d)",
    "x.flip(d)",
    "x.roll(i, d)",
    "torch.cat([x, y], d)",
    "torch.stack([x, y], d)",
    "x * y",
    "x - y.sin()",
    "F.logsigmoid(x)",
    "x.movedim(d, -1) @ y.movedim(d, -1).flatten(0, -2)[0]",
]
WRITES = [
    "x.mul_(0.5)",
    "x.add_(y.cos())",
    "x.sin_()",
    "x.narrow(d, i, j - i).zero_()",
    "x.select(d, i).copy_(y.select(d, j - 1).cos())",
    "x.narrow(d, i, j - i).sub_(1)",
    "x.__setitem__((slice(None),) * d + (i,), 2.0)",
    "x.cumsum_(d)",
]
STATES = 4096  # bytes. Along a dim of a few elements, a fold's states can be larger than the data


def run(steps, *inputs):
    variables = [x.clone() for x in inputs]
    for line, x, y, places in steps:
        result = eval(line, {"torch": torch, "F": F, "x": variables[x], "y": variables[y], **places})
        variables += [] if line in WRITES else [result]
    return [x * 1 for x in variables]


def finished(x):
    """A pending sum is a collective that has only been put off, so it counts as sent."""
    is_pending = any(each.is_partial() for each in getattr(x, "placements", ()))
    return x.redistribute(placements=[R if each.is_partial() else each for each in x.placements]) if is_pending else x


def draw(seed, lengths):
    """Steps that one process can run and differentiate, their inputs, a mesh, and placements."""
    chance, mesh = random.Random(seed), [(3,), (2, 2), (4,)][seed % 3]
    shape = [chance.choice(lengths) for _ in range(2)] + [2] * chance.randrange(2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=seed % 4 > 0) for _ in range(2)]
    steps, variables = [], inputs
    while len(steps) < 6:
        x = chance.choice([n for n, each in enumerate(variables) if each.ndim])
        shape = variables[x].shape
        y = chance.choice([n for n, each in enumerate(variables) if each.shape == shape])
        d, e = chance.randrange(len(shape)), chance.randrange(len(shape))
        i = chance.randrange(shape[d])
        places = {"d": d, "e": e, "i": i, "j": chance.randint(i + 1, shape[d])}
        longer = [*steps, (chance.choice(chance.choice([VIEWS, RESULTS, WRITES])), x, y, places)]
        if not isinstance(Trial(lambda *inputs, longer=longer: run(longer, *inputs), inputs).expected, Exception):
            found = run(longer, *inputs)
            if all(0 < each.numel() <= 8 * math.prod(inputs[0].shape) for each in found):
                steps, variables = longer, found
    return steps, inputs, mesh, [[chance.choice([S(0), S(0), S(1), S(1), R, P]) for _ in mesh] for _ in inputs]


def checked(ranks, steps, inputs, mesh, placements, metered=False):
    def program(*inputs):
        return [finished(x) if metered else x for x in run(steps, *inputs)]

    try:
        return Trial(program, inputs).check(ranks, mesh, placements, metered)
    except Mismatch as mismatch:
        mismatch.add_note("\n".join([f"{inputs[0].shape} on {mesh} as {placements}", *map(str, steps)]))
        raise


def seeds(quick, most):
    return [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed >= quick)) for seed in range(most)]


@may_gather
@pytest.mark.parametrize("seed", seeds(24, 2000))
def test_values_and_gradients(ranks, seed):
    checked(ranks, *draw(seed, [1, 2, 3, 4, 5, 7]))


def _first_that_stock_computes(ranks, seeds):
    for seed in seeds:
        program = draw(seed, [96, 128, 101])
        with contextlib.suppress(Mismatch):
            return program, sent(checked(ranks, *program, metered=True))
    pytest.fail(f"Stock DTensor gets all programs of {seeds} wrong.")


@may_gather
@pytest.mark.parametrize("seed", seeds(6, 75))
def test_traffic_beside_stock(ranks, seed):
    meshfold.disable()
    program, stock = _first_that_stock_computes(ranks, range(seed, 6000, 75))
    with meshfold.enabled():
        assert sent(checked(ranks, *program, metered=True)) <= 1.1 * stock + STATES, program[0]

"""Helpers that compare calls on a mesh with one process."""

import random

import pytest
import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from meshfold._torch.dtensor import make_shard
from meshfold.tools.placements import choices
from meshfold.tools.shards import Mismatch
from meshfold.tools.trial import Trial

MESHES = [(1,), (2,), (3,), (4,), (2, 2), (2, 3), (1, 2), (2, 2, 2), (8,)]
R, P, S, Strided = Replicate(), Partial(), Shard, make_shard
NAN, INF = float("nan"), float("inf")
is_thorough = True  # conftest.py clears this if the exhaustive tests are left out

may_gather = pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
as_if_large = pytest.mark.usefixtures("as_if_large")


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def on(ranks, mesh_shape, job):
    """What `job(mesh)` returns on each rank. An error on any rank is raised."""
    outcomes = ranks.run(mesh_shape, job)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes


def agree(ranks, function, *placed, mesh=(4,), order=1, slack=1, metered=True):
    """Check `function` on (tensor, placements) pairs, and return what the ranks observed, traffic included."""
    trial = Trial(function, [tensor for tensor, _ in placed], order=order)
    if isinstance(trial.expected, Exception):
        raise trial.expected
    return trial.check(ranks, mesh, _placements(placed, mesh), metered=metered, slack=slack)


def fail_alike(ranks, error, function, *placed, mesh=(4,)):
    """Check that one process raises `error`, and that every rank does too."""
    trial = Trial(function, [tensor for tensor, _ in placed])
    assert isinstance(trial.expected, error), trial.expected
    trial.check(ranks, mesh, _placements(placed, mesh))


def _placements(placed, mesh):
    return [[each] * len(mesh) if isinstance(each, Placement) else each for _, each in placed]


def _is_mixed(placements):
    return len({each for own in placements for each in own} - {R}) > 1


def _layouts(tensors, mesh, most, chance):
    layouts = list(choices(tensors, len(mesh), max(most, 16), chance))
    if len(mesh) > 1:
        return chance.sample(layouts, min(most, len(layouts)))
    if is_thorough or len(layouts) <= 16:
        return layouts
    mixed = [*filter(_is_mixed, layouts)]
    return [each for each in layouts if not _is_mixed(each)] + chance.sample(mixed, min(most, len(mixed)))


def sweep(ranks, function, *args, meshes=((4,), (2, 3)), most=12, order=1, slack=1):
    """Check `function` with each placement of each argument: alone, with the others placed alike, and mixed.

    `most` caps the layouts of each mesh with several dims, and in `make test` the mixed ones of the other meshes.
    """
    trial, chance = Trial(function, args, order=order), random.Random(0)
    if isinstance(trial.expected, Exception):
        raise trial.expected
    for mesh in meshes:
        for placements in _layouts(trial.tensors, mesh, most, chance):
            try:
                trial.check(ranks, mesh, placements, slack=slack)
            except Mismatch as mismatch:
                mismatch.add_note(f"on mesh {mesh} with placements {placements}")
                raise


def collectives(observed, phase="forward"):
    return len(observed[0].traffic.get(phase, ()))


def sent(observed):
    """Bytes that all ranks sent, forward and backward."""
    return sum(transfer.sent for each in observed for phase in each.traffic.values() for transfer in phase)


def placements_of(observed, name="result 0"):
    return observed[0].values[name].layout.placements


def exhaustive_except(cases, *chosen):
    """Parameters of which `make test` runs only the chosen ones. Choose one for each mechanism and each main use."""
    cases = list(cases)
    assert not (unknown := [each for each in chosen if each not in cases]), f"there are no such cases: {unknown}"
    return [pytest.param(each, marks=[] if each in chosen else [pytest.mark.exhaustive]) for each in cases]


# Of `meshfold.tools.samples.CALLS`, an op for each way in which ranks work together.
ONE_OF_EACH_MECHANISM = {
    "sum": "a result that may stay Partial",
    "softmax": "a fold with a backward of its own",
    "cross_entropy": "a fold with checked labels",
    "layer_norm": "a fold with weights",
    "topk": "a fold of values and indices",
    "cumsum": "a scan",
    "median": "selection",
    "sort": "routing by value",
    "embedding": "rows picked by an index",
    "scatter_add": "writes by an index",
    "masked_select": "a length that depends on values",
    "cat": "an exchange of ranges",
    "narrow": "a copy that stands in for a view",
    "conv2d": "a halo",
    "scaled_dot_product_attention": "the ring",
    "einsum": "a recipe of other ops",
    "linalg.solve": "PyTorch's own op on whole matrices",
    "fft.rfft": "an all-to-all",
    "ops.linear_cross_entropy": "a torch.library op, in blocks",
}


def _by_hook(x, loss):
    seen = []
    handle = x.register_hook(seen.append)
    loss.backward(retain_graph=True)
    handle.remove()
    return seen[0]


def _retained(x, loss):
    x.retain_grad()
    x.grad = None
    loss.backward(retain_graph=True)
    return x.grad.clone()


# The ways to ask for the gradient of a tensor, after its uses.
LATE_OBSERVERS = {
    "hook": _by_hook,
    "retain_grad": _retained,
    "grad": lambda x, loss: torch.autograd.grad(loss, x, retain_graph=True)[0],
}

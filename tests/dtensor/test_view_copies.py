"""Copies that stand in for views behave as views do, to autograd too."""

import contextlib
import copy
import pickle

import pytest
import torch
from support import R, S, agree, fail_alike, leaf, may_gather, on, placements_of, sent, sweep
from torch.distributed.tensor import DTensor, Partial

import meshfold
from meshfold._torch.dtensor import local_of
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute


class Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 0

    @staticmethod
    def backward(ctx, gradient):
        return gradient


READS = {
    "no_grad": torch.no_grad()(lambda x: x + 0),
    "inference": torch.inference_mode()(lambda x: x + 0),
    "function": Reading.apply,
}


@pytest.mark.parametrize("name", READS)
def test_a_stale_copy_keeps_its_gradient_whoever_reads_it_first(ranks, name):
    def logged(w):
        x = w * 1
        v = x[1:4]
        x.mul_(3)
        READS[name](v)
        return v.sum(), v

    agree(ranks, logged, (leaf(6), S(0)), mesh=(3,))


@pytest.mark.parametrize("steps", [60, pytest.param(1020, marks=pytest.mark.exhaustive)])
def test_a_chain_of_slices_holds_few_links(ranks, steps):
    def job(mesh):
        rest = base = distribute(torch.zeros(1200, 64), mesh, [S(0)])
        with Meter() as meter:
            for _ in range(20):
                rest = rest[1:]
        for _ in range(steps - 20):
            rest = rest[1:]
        base.add_(1)
        return meter.peak_bytes / local_of(base).nbytes, rest.sum().item()

    for peak, total in on(ranks, (2,), job):
        assert peak < 6
        assert total == (1200 - steps) * 64


def test_a_far_link_of_a_chain_is_read_again(ranks):
    def run(x):
        links = [x.clone()[1:]]
        turned = links[0].T
        for _ in range(5):
            links.append(links[-1][1:])
        first = turned * 1
        links[1].mul_(2)
        return first, turned, *links

    agree(ranks, run, (leaf(9, 2), S(0)), mesh=(3,))


def test_a_slice_of_a_parameter_lasts_across_steps(ranks):
    def steps(w):
        w = torch.nn.Parameter(w.clone())
        part, optimizer = w[1:5], torch.optim.SGD([w], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            part.square().sum().backward()
            optimizer.step()
        return w.detach(), part.detach()

    agree(ranks, steps, (torch.randn(6), S(0)), mesh=(3,))


def overlapping(x):
    torch._foreach_add_([x[0:4], x[2:6]], 10)


def through_a_reshape(x):
    v = x[:, :3]
    copied = v.reshape(27)
    v.add_(1)
    return copied


def through_data(x):
    v = x[1:]
    x.data.mul_(2)
    return v * 1


def through_a_squeeze(x):
    v = x[:1].squeeze(0)
    v.add_(1)
    x.mul_(2)
    return v, x[:1].expand(2, -1, -1)


WRITES = [
    (lambda x: x[::2].zero_(), (1, 3)),
    (overlapping, (6,)),
    (through_a_reshape, (3, 4, 3)),
    (through_data, (5,)),
    (through_a_squeeze, (2, 3, 2)),
    (lambda x: x.unfold(0, 2, 2).mul_(3), (7,)),
    (lambda x: x.as_strided((2, 2), (3, 1), 1).zero_(), (2, 3)),
]


@may_gather
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(("write", "shape"), WRITES, ids=[each.__name__ for each, _ in WRITES])
def test_writes_land(ranks, mode, write, shape):
    def run(x):
        with mode():
            own = x.clone()
            return write(x), write(own), own

    sweep(ranks, run, torch.randn(shape), meshes=[(3,)])


def test_a_pending_gradient_meets_a_write_through_a_view(ranks):
    def run(a, b):
        a = a.clone()
        a[3:4].tanh_()
        return torch.where(a > 0.1, a, b)

    agree(ranks, run, (leaf(4), R), (leaf(4), S(0)), mesh=(3,))


def test_autograd_refuses_what_it_refuses_of_a_view(ranks):
    fail_alike(ranks, RuntimeError, lambda x: x[1:].mul_(2), (leaf(6), S(0)))


def test_the_gradient_of_one_index_is_sharded_like_the_base(ranks):
    observed = agree(ranks, lambda x: x[:, -1], (leaf(2, 40), S(1)))
    assert placements_of(observed, "gradient 0") == (S(1),)
    assert not observed[0].traffic["backward"]


def test_windows_send_only_a_halo(ranks):
    x = leaf(2, 4001)
    assert sent(agree(ranks, lambda x: x.unfold(1, 3, 2), (x, S(1)))) < x.nbytes / 50
    image = leaf(1, 2, 400, 6)
    assert (
        sent(agree(ranks, lambda x: torch.nn.functional.unfold(x, 3, (1, 2), (1, 2)), (image, S(2))))
        < image.nbytes / 10
    )


def test_a_copy_of_a_stale_copy_is_current_and_its_own(ranks):
    def job(mesh):
        x = distribute(torch.ones(6), mesh, [S(0)])
        piece = x[1:]
        x.add_(1)
        other = copy.deepcopy(piece).add_(1)
        assert b"meshfold" not in pickle.dumps(piece._spec)
        return other.full_tensor().tolist(), x.full_tensor().tolist()

    assert on(ranks, (2,), job) == [([3] * 5, [2] * 6)] * 2


def test_views_keep_their_backward_after_disable(gloo):
    def run(x):
        with meshfold.enabled():
            y = x.clone()
            y[1:4].mul_(2)
            results = y.reshape(3, 5), y[2], y.chunk(2)[1]
        meshfold.disable()
        return results

    agree(gloo, run, (leaf(5, 3), S(0)), mesh=(3,))


def test_unbinding_an_empty_dim_gives_no_views(ranks):
    def job(mesh):
        return DTensor.from_local(torch.zeros(0, 3), mesh, [Partial()]).unbind(0)

    assert on(ranks, (2,), job) == [(), ()]

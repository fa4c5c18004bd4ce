"""Run on two real ranks with the pretend device, whose backward runs on a thread of autograd's own, as a GPU's does."""

import sys
import threading
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from host_waits import on_device
from pretend_device import OnDevice, noting
from torch.distributed.tensor import Replicate, Shard, _random, init_device_mesh
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.tools.meter import Meter

X = torch.arange(6 * 40.0).view(6, 40).sin()


def on_host(x):
    return x.full_tensor().cpu()


def a_cache_from_before_enable_is_not_used(mesh):
    """Stock DTensor gathers the gradient to scan it, and the device's thread remembers that."""

    class Scanned(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            with torch._C.DisableTorchFunctionSubclass():  # as in a derivative that is written in C++
                return gradient.cumsum(1)

    def sent():
        x = on_device(X, mesh, Shard(1)).requires_grad_()
        with Meter() as meter:
            (gradient,) = torch.autograd.grad(Scanned.apply(x), x, x.detach())
        torch.testing.assert_close(on_host(gradient), X.cumsum(1))
        return meter.sent

    stock = sent()
    with meshfold.enabled():
        assert sent() < stock / 4


def views_keep_their_bases_apart_across_threads(mesh):
    """The recomputation numbers its nodes from 0, and so gives other views the numbers of those of the forward."""
    threads = set()

    def region(x):
        threads.add(threading.get_native_id())
        for _ in range(12):
            x = x + x[0]
        return x.sin()

    def program(y, *others):
        return sum(x[:, 3].square().sum() for x in others) + checkpoint(region, y, use_reentrant=False).sum()

    def on_a_fresh_thread(work):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    placements = [Shard(0), *[Shard(1)] * 6]
    losses, leaves = [], [on_device(X / 99, mesh, each).requires_grad_() for each in placements]
    with meshfold.enabled():
        on_a_fresh_thread(lambda: losses.append(program(*leaves)))
        losses[0].backward()
    assert len(threads) == 2 and threading.get_native_id() not in threads
    assert [x.grad.placements[0] for x in leaves] == placements
    program(*(alone := [(X / 99).requires_grad_() for _ in leaves])).backward()
    torch.testing.assert_close([on_host(x.grad) for x in leaves], [x.grad for x in alone], rtol=1e-3, atol=1e-3)


def dropout_leaves_each_rank_its_seed(mesh):
    torch.pretend.default_generators = [torch.default_generator]
    torch.manual_seed(dist.get_rank())
    with meshfold.enabled():
        masks = [torch.native_dropout(on_device(X, mesh, each), 0.5, True)[1] for each in (Replicate(), Shard(1))]
    assert _random._rng_tracker is None and torch.initial_seed() == dist.get_rank()
    dist.all_gather_object(everyones := [None] * 2, [each.to_local().cpu() for each in masks])
    assert torch.equal(everyones[0][0], everyones[1][0]) and not torch.equal(everyones[0][1], everyones[1][1])


def plain_weights_are_checked_without_a_wait(mesh):
    def step(weight):
        with noting() as notes:
            F.layer_norm(on_device(X, mesh, Shard(0)), (40,), weight.requires_grad_()).square().mean().backward()
        return notes

    with meshfold.enabled(replicate_plain=True):
        step(OnDevice(X[0].clone()))
        assert not step(weight := OnDevice(X[0].clone())) and type(weight.grad) is OnDevice
        try:
            step(OnDevice(X[dist.get_rank()].clone()))
        except RuntimeError as error:
            assert "ranks differ in a plain tensor of layer_norm" in str(error), error
        else:
            raise AssertionError("the ranks' weights differ")


CHECKS = {
    "cache": a_cache_from_before_enable_is_not_used,
    "views": views_keep_their_bases_apart_across_threads,
    "dropout": dropout_leaves_each_rank_its_seed,
    "plain": plain_weights_are_checked_without_a_wait,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    cpu_mesh = init_device_mesh("cpu", (2,))
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name](cpu_mesh)
    dist.barrier()

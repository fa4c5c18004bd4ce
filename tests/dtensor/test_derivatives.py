"""Autograd on DTensors and plain weights behaves as in one process."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import R, S, leaf, on
from torch import func
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.tools.shards import distribute

X, W = torch.arange(48.0).double().view(6, 8).square().sin(), torch.arange(8.0).double().cos()


def like_one_process(ranks, script, dim=1):
    """`script(shard)` gives a tree of tensors."""

    def job(mesh):
        with meshfold.enabled(replicate_plain=True):
            found = script(lambda x, dim=dim: distribute(x, mesh, [R if dim is None else S(dim)]))
            return tree_map_only(DTensor, DTensor.full_tensor, found)

    with meshfold.enabled(replicate_plain=True):
        found = on(ranks, (3,), job)
    torch.testing.assert_close(found, [script(lambda x, dim=None: x.clone())] * 3)


USES = {
    "product": lambda x, w: F.linear(x, w[None]),
    "pointwise": lambda x, w: x * w,
    "a view of it": lambda x, w: x * w.view(1, 8),
    "a norm": lambda x, w: F.layer_norm(x, (8,), w),
    "a mask": lambda x, w: torch.where(w.detach().view(torch.bool)[::8], x, 0),
}


@pytest.mark.parametrize("name", USES)
def test_a_write_to_a_plain_operand_before_the_backward_raises(_threads, name):
    def job(mesh):
        w = (W * 0 if name == "a mask" else W.clone()).requires_grad_()
        loss = USES[name](distribute(X, mesh, [S(1)]).requires_grad_(), w).sum()
        with torch.no_grad():
            w.mul_(2)
        loss.backward()

    with meshfold.enabled(replicate_plain=True):
        assert all("modified by an inplace operation" in str(each) for each in _threads.run((2,), job))


def test_a_write_to_one_that_no_backward_reads_does_not(_threads):
    def script(shard):
        w = W.clone().requires_grad_()
        loss = (shard(X) + w).square().sum()
        with torch.no_grad():
            w.mul_(2)
        loss.backward()
        return w.grad

    like_one_process(_threads, script)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, unused):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient * w, (gradient * x).sum(0), None


@pytest.mark.parametrize("width", [8, 10_000])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_custom_function_gives_plain_gradients(_threads, width, dim):
    x, start = leaf(6, width).detach(), leaf(width).detach()

    def script(shard):
        w, unused, behind = (start.clone().requires_grad_() for _ in range(3))
        for _ in range(2):
            y = Scale.apply(shard(x), w, unused) + Scale.apply(shard(x), w * 2, (shard(x) * behind).softmax(1)) * w
            (asked,) = torch.autograd.grad(y.square().sum(), w, retain_graph=True)
            y.square().sum().backward()
        assert type(w.grad) is type(asked) is torch.Tensor and unused.grad is None and behind.grad is None
        return w.grad, asked

    like_one_process(_threads, script, dim)


def network(w, x):
    return (x * w).softmax(1).var(0).sum() + (x @ w).square().mean()


def through_a_jacobian(shard):
    w = W.clone().requires_grad_()
    func.vmap(func.jacrev(lambda row: (row * w).tanh().sum()))(shard(X, 0)).square().sum().backward()
    assert type(w.grad) is torch.Tensor
    return w.grad


def by_plain_weights(shard):
    found = func.grad(network)(W, shard(X)), func.hessian(network)(W, shard(X))
    assert type(found[0]) is torch.Tensor
    return found


def pooled(x):
    return F.avg_pool2d(x[None, None], 3, 1, 1)


TRANSFORMS = {
    "grad by plain weights": by_plain_weights,
    "grad by replicated weights": lambda shard: func.grad(network, (0, 1))(shard(W, None), shard(X)),
    "vjp": lambda shard: func.vjp(lambda x: x.softmax(1) * W, shard(X))[1](shard(X.cos())),
    "per-sample gradients": lambda s: func.vmap(func.grad(lambda w, row: (row @ w).sin()), (None, 0))(W, s(X, 0)),
    "jvp": lambda shard: func.jvp(network, (W, shard(X)), (W.cos(), shard(X.cos()))),
    "jvp of a window": lambda shard: func.jvp(pooled, (shard(X),), (shard(X.cos()),)),
    "jacfwd": lambda shard: func.jacfwd(network)(W, shard(X)),
    "a backward through a Jacobian": through_a_jacobian,
}


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(gloo, name):
    like_one_process(gloo, TRANSFORMS[name])


WITH_TANGENTS = {
    "softmax": lambda x, w: x + x.softmax(1),
    "var": lambda x, w: x.var(1) + x.sum(1),
    "a norm": lambda x, w: F.layer_norm(x, (8,), w),
    "a loss": lambda x, w: F.cross_entropy(x * w, torch.arange(6)),
    "a slice": lambda x, w: x[:, 1:6] * w[:5],
    "a scan": lambda x, w: x.cumsum(1).amax(1),
    "a window": lambda x, w: pooled(x),
    "a write": lambda x, w: (x * 1).mul_(w),
}


@pytest.mark.parametrize("name", WITH_TANGENTS)
def test_forward_mode(gloo, name):
    def script(shard):
        with forward_ad.dual_level():
            x, w = forward_ad.make_dual(shard(X), shard(X.cos())), forward_ad.make_dual(W, W.sin())
            return tuple(forward_ad.unpack_dual(WITH_TANGENTS[name](x, w)))

    def job(mesh):
        with meshfold.enabled(replicate_plain=True, strict=True):
            return [each.full_tensor() for each in script(lambda x: distribute(x, mesh, [S(1)]))]

    torch.testing.assert_close(on(gloo, (3,), job), [[*script(torch.clone)]] * 3)


def test_disable_leaves_no_patch_once_the_last_backward_through_a_view_is_gone(gloo):
    def job(mesh):
        x = distribute(X, mesh, [S(1)]).requires_grad_()
        loss = x[:, 1:6].square().sum()
        meshfold.disable()
        is_kept = bool(patched())
        loss.backward()
        del loss
        gc.collect()
        return is_kept, x.grad.placements, patched()

    def patched():
        return [
            name for name, each in vars(DTensor._op_dispatcher).items() if "meshfold" in getattr(each, "__module__", "")
        ]

    assert on(gloo, (2,), job) == [(True, (S(1),), [])] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_on_first", [False, True])
def test_a_checkpoint_is_recomputed_as_it_first_ran(gloo, reentrant, is_on_first):
    """The region is linear in `x`, so the two sums agree if both passes draw the same noise."""

    def job(mesh):
        torch.manual_seed(0)
        x, w = distribute(X, mesh, [S(1)]).requires_grad_(), W if is_on_first else distribute(W, mesh, [S(0)])
        meshfold.enable(replicate_plain=True) if is_on_first else meshfold.disable()
        y = checkpoint(lambda x: F.dropout(x * w) * w.softmax(0), x, use_reentrant=reentrant)
        meshfold.disable() if is_on_first else meshfold.enable()
        y.sum().backward()
        return (x.grad.full_tensor() * X).sum(), y.full_tensor().sum()

    for found in on(gloo, (2,), job):
        torch.testing.assert_close(*found)

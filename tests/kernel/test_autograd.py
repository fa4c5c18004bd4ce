"""Under autograd and its tools, a fused function behaves as the function itself does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import leaf
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import meshfold


def gated(x, w):
    return (x * w).tanh() + x


def test_a_write_raises_only_if_the_backward_reads_that_input():
    def function(x, w, shift):
        return x * w + shift

    for each in (function, meshfold.fuse(function)):
        x, w, shift = leaf(5), leaf(5) * 1, leaf(5) * 1
        shift += each(x, w, shift)
        assert torch.equal(torch.autograd.grad(shift.sum(), x)[0], w)
        y = each(x, w, shift)
        w.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_saved_tensors_may_come_back_in_another_layout():
    x, w = leaf(5, 3).T, leaf(5).detach().expand(3, 5)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        y = meshfold.fuse(gated)(x, w)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(gated(x, w).sum(), x))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


@pytest.mark.parametrize("custom", [Doubled, Reversed])
def test_an_autograd_function_of_a_computed_value(custom):
    def function(x):
        return custom.apply(x.sin()) * x

    fused, x = meshfold.fuse(function), leaf(5)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(fused(x).sum(), x), torch.autograd.grad(function(x).sum(), x))


def with_no_grad_block(x):
    with torch.no_grad():
        one = torch.ones_like(x)
    return F.dropout(x * one)


def selective(*saved):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op.overloadpacket.__name__ in saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "default": partial(checkpoint, use_reentrant=False),
    "saves_some": selective("mm", "addmm", "mul", "empty", "empty_strided", "randint"),
    "saves_none": selective(),
}
EYE = torch.eye(64, dtype=torch.float64)
DROPOUTS = {
    "generated": F.dropout,
    "product": lambda x: F.dropout(x @ EYE),
    "no_grad_block": with_no_grad_block,
    "custom_function": lambda x: Doubled.apply(F.dropout(x)) / 2,
    "no_derivative": lambda x: F.dropout(x) + 0 * x.lgamma(),
}


@pytest.mark.parametrize("how", CHECKPOINTS)
@pytest.mark.parametrize("name", DROPOUTS)
def test_a_checkpoint_draws_the_same_mask_again(name, how):
    fused = meshfold.fuse(DROPOUTS[name])
    for _ in range(2):
        x = torch.ones(64, 64, dtype=torch.float64, requires_grad=True)
        y = CHECKPOINTS[how](lambda x: fused(x) * x, x)
        y.sum().backward()
        assert y.unique().tolist() == [0, 2] and torch.equal(x.grad, 2 * y)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def of_dual_gradient(function, x):
    y = function(x)
    return tangent(lambda gradient: torch.autograd.grad(y, x, gradient)[0], x.detach())


def vmap_of_backward(function, x):
    y = function(x)
    return torch.vmap(lambda gradient: torch.autograd.grad(y, x, gradient, retain_graph=True))(torch.eye(5).double())


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "grad_of_something_else": lambda f, x: torch.func.grad(lambda y: (f(x) * y).sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(f)(x),
    "forward_mode": tangent,
    "batched_gradients": partial(functional.jacobian, vectorize=True),
    "batched_second_gradients": lambda f, x: functional.hessian(lambda x: f(x).sum(), x, vectorize=True),
    "dual_gradient": of_dual_gradient,
    "vmap_of_backward": vmap_of_backward,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    w, x = leaf(5), leaf(5)
    got, wanted = (TRANSFORMS[name](partial(each, w=w), x) for each in (meshfold.fuse(gated), gated))
    torch.testing.assert_close(got, wanted)

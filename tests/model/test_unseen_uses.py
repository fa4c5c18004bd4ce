"""Autograd takes tensors with no word to any hook. Each kind of deferred tensor must keep its values and history."""

import pytest
import torch
from support import may_gather
from torch import fft, nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint
from whole_models import compared

ROWS, WIDTH = 390, 24


def spectrum(x):
    return fft.fft(x, dim=1)


def few_modes(x):
    return fft.fft(x, dim=1)[:, :3]


def zeros(x):
    return torch.zeros(x.shape, dtype=x.dtype)


def zeros_with_a_box(x):
    kept = torch.zeros(x.shape, dtype=torch.complex128)
    kept[:, :3] = x[:, :3]
    return kept


def picked_rows(x):
    return x[0][(x[0, :, 0] * 1e3).sin().argsort()]


def picked_by_edges(x):
    return x[0][torch.arange(3 * ROWS) * 7 % ROWS]


def scores(x):
    return (x[None] @ x[None].mT).softmax(-1)


def wide_rows(x):
    return nn.functional.linear(x, torch.linspace(-1, 1, 8 * WIDTH**2, dtype=x.dtype).view(-1, WIDTH)).tanh()


def filled_after_the_view(x):
    buffer = zeros(x)
    view = buffer[:, :, 1:]
    buffer += x
    return view


def copied_view(x):
    return (x * 1)[:, 7:]


KINDS = [
    spectrum,
    few_modes,
    zeros,
    zeros_with_a_box,
    picked_rows,
    picked_by_edges,
    scores,
    wide_rows,
    filled_after_the_view,
    copied_view,
]


class Reversed(Function):
    forward = staticmethod(lambda ctx, x, view: view(x))
    backward = staticmethod(lambda ctx, gradient: (-2 * gradient, None))


class Tripled(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(3)

    backward = staticmethod(lambda ctx, gradient: 5 * gradient)


class Squared(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    backward = staticmethod(lambda ctx, gradient: gradient * ctx.saved_tensors[0])


class Tied(Function):
    """The gradient of the first tensor goes to the second."""

    @staticmethod
    def forward(ctx, x, number):
        return x

    backward = staticmethod(lambda ctx, gradient: (gradient, gradient.real.mean()))


class Summed(Function):
    """Its derivative has nothing to do with what it returns."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.save_for_backward(x)
        return layer(x)

    backward = staticmethod(lambda ctx, gradient: (ctx.saved_tensors[0] * gradient.real.sum(), None))


def returned(make, x):
    return Reversed.apply(make(x), lambda y: y)


def returned_as_a_view(make, x):
    return Reversed.apply(make(x), lambda y: y.view_as(y))


def returned_detached(make, x):
    return Reversed.apply(make(x), lambda y: y.detach())


def returned_as_a_copy(make, x):
    return Reversed.apply(make(x), lambda y: y.clone())


def returned_and_used_again(make, x):
    y = make(x)
    return Reversed.apply(y, lambda y: y) * y


def given_a_gradient(make, x):
    return Tied.apply(make(x), x.mean())


def written(make, x):
    return Tripled.apply(make(x) * 1 if make in (scores, wide_rows) else make(x))  # Their backward reads them.


def saved(make, x):
    return Squared.apply(make(x))


def made_in_a_reentrant_checkpoint(make, x):
    return checkpoint(lambda x: (make(x), x * 1), x, use_reentrant=True)[0]


def passed_through_a_reentrant_checkpoint(make, x):
    return checkpoint(lambda y, x: (y[:], x * 1), make(x), x, use_reentrant=True)[0]


def made_by_a_module_inside(make, x):
    layer = nn.Identity()
    layer.forward = make
    return Summed.apply(x, layer)


def through_a_backward_hook(make, x):
    layer = nn.Identity()
    layer.register_full_backward_hook(
        lambda module, inputs, outputs: [each if each is None else 2 * each for each in inputs]
    )
    return layer(make(x))


def differentiated(make, x):
    y = Tied.apply(zeros(x), x.mean()) if make is zeros else make(x)
    return torch.autograd.grad(y, x, y.sin(), create_graph=True)[0]


USES = [
    returned,
    returned_as_a_view,
    returned_detached,
    returned_as_a_copy,
    returned_and_used_again,
    given_a_gradient,
    written,
    saved,
    made_in_a_reentrant_checkpoint,
    passed_through_a_reentrant_checkpoint,
    made_by_a_module_inside,
    through_a_backward_hook,
    differentiated,
]


@may_gather
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("make", KINDS)
def test_values_and_gradients(gloo, make, use):
    def model(x):
        return use(make, x) * 1.5 + x.mean()

    x = torch.randn(1, ROWS, WIDTH, dtype=torch.float64) / 9
    compared(gloo, model, x, dims={0: 1}, strict=False, low_memory=make is wide_rows)

"""Autograd takes tensors with no word to any hook. Each kind of deferred tensor must keep its values and history."""

import copy
import pickle

import pytest
import torch
from support import exhaustive_except, may_gather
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


def mask(x):
    places = torch.arange(ROWS)
    return (places[:, None] >= places).to(x.dtype)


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
    mask,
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


def writable(make, x):
    """The backward of two kinds reads them, and PyTorch takes a view that was filled later for a leaf."""
    return make(x) * 1 if make in (scores, wide_rows, filled_after_the_view) else make(x)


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
    return Tripled.apply(writable(make, x))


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
    y = Tied.apply(make(x), x.mean()) if make in (zeros, mask) else make(x)
    return torch.autograd.grad(y, x, y.sin(), create_graph=True)[0]


def scripted(source, *args):
    return torch.jit.CompilationUnit(f"def function(y, row):\n    return {source}\n").function(*args)


def in_a_script(make, x):
    return scripted("(y * y + row).tanh()", y := make(x), torch.ones(y.shape[-1]))


def written_in_a_script(make, x):
    scripted("y.mul_(3).add_(row)", y := writable(make, x), torch.ones(y.shape[-1]))
    return y


def in_transforms(make, x):
    result, backward = torch.func.vjp(torch.sin, make(x))
    return backward(result)[0] + torch.vmap(torch.cos)(make(x)) + torch.func.jvp(torch.sin, (make(x),), (result,))[1]


def captured_by_transforms(make, x):
    y, z = make(x), make(x)
    return torch.vmap(lambda t: t * y)(torch.ones(2)) + torch.func.jvp(lambda t: t.mean() * z, (x,), (x,))[1]


def as_a_gradient(make, x):
    return torch.autograd.grad((make(x) * x.mean()).sin(), x, make(x), create_graph=True)[0]


def copied_by_cpp(make, x):
    y = make(x)
    return torch.asarray(y.detach(), copy=True) * y


def copied_by_python(make, x):
    y = make(x)
    return copy.deepcopy(y.detach()) * pickle.loads(pickle.dumps(make(x).detach())) + y


def reshaped_in_place(make, x):
    y = writable(make, x)
    y.unsqueeze_(-1)
    y.transpose_(0, 1)
    return y


CUSTOM_FUNCTIONS = [returned, returned_as_a_view, returned_detached, returned_as_a_copy, returned_and_used_again]
CUSTOM_FUNCTIONS += [given_a_gradient, written, saved, made_by_a_module_inside, through_a_backward_hook]
CUSTOM_FUNCTIONS += [made_in_a_reentrant_checkpoint, passed_through_a_reentrant_checkpoint]
OTHER_USES = [in_a_script, written_in_a_script, in_transforms, captured_by_transforms, differentiated, as_a_gradient]
OTHER_USES += [copied_by_cpp, copied_by_python, reshaped_in_place]
CASES = {f"{make.__name__} {use.__name__}": (make, use) for make in KINDS for use in CUSTOM_FUNCTIONS + OTHER_USES}
MAIN_CASES = [f"spectrum {use.__name__}" for use in (returned, through_a_backward_hook, written_in_a_script)]
MAIN_CASES += [f"filled_after_the_view {use.__name__}" for use in (made_in_a_reentrant_checkpoint, *OTHER_USES)]
MAIN_CASES += ["few_modes written", "zeros given_a_gradient", "zeros made_by_a_module_inside"]
MAIN_CASES += [f"{make.__name__} reshaped_in_place" for make in (mask, scores, picked_rows)]


@may_gather
@pytest.mark.parametrize("case", exhaustive_except(CASES, *MAIN_CASES))
def test_values_and_gradients(gloo, case):
    make, use = CASES[case]

    def model(x):
        return use(make, x) * 1.5 + x.mean()

    x = torch.randn(1, ROWS, WIDTH, dtype=torch.float64) / 90
    compared(gloo, model, x, dims={0: 1}, strict=False, low_memory=make is wide_rows)


def test_the_gradient_of_modes_that_were_never_stored_is_refused(gloo):
    def model(x):
        modes = few_modes(x)
        return torch.autograd.grad(modes.abs().sum(), modes, allow_unused=True)[0]

    with pytest.raises(RuntimeError, match="does not pass through it"):
        compared(gloo, model, torch.randn(1, ROWS, WIDTH, dtype=torch.float64), dims={0: 1})

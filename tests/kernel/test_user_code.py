"""`user_kernel` gives what the function itself gives, whatever the function does."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

from meshfold.kernel import backend, fused, user_code
from meshfold.kernel.targets.cuda import emulator
from meshfold.kernel.user_code import user_kernel


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(user_code, "SMALLEST_TO_TRACE", 100)


def extremes(x, scale):
    return (x * scale).amin(-1), (x * scale).amax(-1)


def inputs(dtype=torch.float32, length=37):
    return torch.randn(5, length).to(dtype), torch.randn(length).to(dtype)


def same(got, wanted):
    assert type(got) is type(wanted)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_large_tensors_share_one_compile_and_small_ones_skip_it(launches, monkeypatch):
    lift = user_kernel(extremes)
    for args in (inputs(length=3), inputs(), inputs()):
        same(lift(args[0], scale=args[1]), extremes(*args))
        if launches:
            monkeypatch.setattr(backend.Backend, "compile", None)
    assert len(launches) == 2


def test_the_target_is_that_of_the_local_stages(monkeypatch):
    monkeypatch.setattr(fused, "_local_target", lambda x: "cuda-emulator")
    seen, launch = [], emulator.EmulatedLaunch.__call__
    monkeypatch.setattr(emulator.EmulatedLaunch, "__call__", lambda *args: seen.append(1) or launch(*args))
    same(user_kernel(extremes)(*(args := inputs())), extremes(*args))
    assert seen == [1]
    assert user_kernel(extremes)(*(x.to("meta") for x in args))[0].is_meta


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: x.amax(-1),
        lambda x, scale: [(x[:, 1:] * scale[1:]).T.amax(0), 3, None],
        lambda x, scale: (x * scale).abs_().amax(-1),
        lambda x, scale: tuple((x * torch.arange(37)).max(-1)),
        lambda x, scale: (x * torch.arange(37)).max(-1),
        lambda x, scale: {"peak": x.amax(-1)},
    ],
)
def test_forms_of_result(launches, function):
    got, wanted = user_kernel(function)(*(args := inputs())), function(*args)
    same(got, wanted)
    assert len(launches) == 1


def test_16_bit_floats_are_rounded_after_each_op(launches):
    def lift(x, scale):
        return ((x * scale + 9) - 9).amax(-1)

    same(user_kernel(lift)(*(args := inputs(torch.bfloat16))), lift(*args))
    assert len(launches) == 1


@torch.library.custom_op("user_code_test::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def with_own_fallback(x, scale):
    with contextlib.suppress(RuntimeError):
        return x.cumsum(-1)
    return x * 0


def with_own_autograd(x, scale):
    with torch.enable_grad():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(leaf.sin().sum(), leaf)[0]


AS_IT_IS = {
    "unknown_op": lambda x, scale: x.sort().values,
    "item": lambda x, scale: x * x.max().item(),
    "control_flow": lambda x, scale: x + 1 if x.sum() > 0 else x - 1,
    "custom_op": lambda x, scale: doubled(x).amax(-1),
    "write_to_input": lambda x, scale: x.mul_(scale).amax(-1),
    "write_to_view": lambda x, scale: (y := x * 2, y[0].zero_())[0],
    "random": lambda x, scale: x + torch.rand_like(x),
    "random_factory": lambda x, scale: x + torch.randn(37),
    "dropout": lambda x, scale: F.dropout(x),
    "numpy": lambda x, scale: torch.from_numpy(x.numpy() * 2),
    "pointer": lambda x, scale: x * bool(x.data_ptr()),
    "matrix_product": lambda x, scale: x @ scale,
    "complex": lambda x, scale: (x * 1j).sum(-1),
    "own_autograd": with_own_autograd,
    "caught_error": with_own_fallback,
}


@pytest.mark.parametrize("name", AS_IT_IS)
def test_what_a_kernel_cannot_do_runs_as_it_is(launches, name):
    outcomes = []
    for function in (user_kernel(AS_IT_IS[name]), AS_IT_IS[name]):
        torch.manual_seed(1)
        args = inputs()
        outcomes.append([function(*args), function(*args), args, torch.rand(1)])
    same(*outcomes)
    assert not launches


def test_python_state_is_read_on_each_call(launches):
    state, (x, scale) = {}, inputs()
    lift = user_kernel(lambda x: (x * state["factor"]).amax(-1) if state["peak"] else (x * state["factor"]).amin(-1))
    for factor, peak in ((2.0, True), (3.0, True), (3.0, False), (scale, True), (scale * 2, True)):
        state.update(factor=factor, peak=peak)
        same(lift(x), lift.__wrapped__(x))
    assert len(launches) == 5


def test_what_the_function_keeps_is_real(launches):
    table, calls, last, (x, _) = functools.cache(lambda n: torch.arange(n) * 0.5), torch.zeros(()), {}, inputs()
    same(user_kernel(lambda x: (x * table(37)).amax(-1))(x), (x * table(37)).amax(-1))
    assert len(launches) == 2  # one of them for the table
    user_kernel(lambda x: (calls.add_(1), x.amax(-1))[1])(x)
    user_kernel(lambda x: (last.update(doubled=x * 2), x.amax(-1))[1])(x)
    same([calls, last["doubled"]], [torch.ones(()), x * 2])


def test_a_function_that_cannot_be_traced_runs_once_a_call():
    calls = []
    lift = user_kernel(lambda x, scale: (calls.append(1), x.cumsum(-1))[1])
    for _ in range(3):
        lift(*inputs())
    assert len(calls) == 3


def test_its_own_errors_are_raised():
    with pytest.raises(RuntimeError, match="must match the size"):
        user_kernel(lambda x, scale: x + scale[1:])(*inputs())


@pytest.mark.parametrize("captured", [False, True])
def test_gradients_of_two_orders(captured):
    x, scale = inputs(torch.float64)
    scale.requires_grad_()

    def derivatives(wrap):
        lift = wrap(lambda x, given: (x * (scale if captured else given).sin()).logsumexp(-1))
        (first,) = torch.autograd.grad(lift(x, None if captured else scale).sum(), scale, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), scale)

    same(derivatives(user_kernel), derivatives(lambda function: function))


def test_no_grad_and_inference_mode_use_kernels(launches):
    x, scale = inputs()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            same(user_kernel(extremes)(x + 0, scale.clone().requires_grad_()), extremes(x, scale))
    assert len(launches) == 2

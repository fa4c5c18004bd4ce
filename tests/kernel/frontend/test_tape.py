"""A fused function gives what the function itself would give now, whatever Python state it reads or changes."""

import dataclasses
import functools
import gc
import itertools
import os
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import S, on
from torch import nn

import meshfold
from meshfold.kernel import backend, user_code
from meshfold.kernel.frontend import tape
from meshfold.tools.shards import distribute


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.dropout, self.shift = nn.Parameter(torch.rand(99) + 1), nn.Dropout(0.5), 0.0

    def forward(self, x):
        return self.dropout(x * self.weight) + self.shift


class Decorated(Scale):
    forward = meshfold.fuse(Scale.forward)


def without_calling(module, x):
    return F.dropout(x * module.weight, module.dropout.p, module.training) + module.shift


def as_global(module):
    scope = {"model": module, "without_calling": without_calling}
    return meshfold.fuse(eval("lambda x: without_calling(model, x)", scope))


def as_attribute(module):
    holder = types.SimpleNamespace(models=[module])
    return meshfold.fuse(lambda x: without_calling(holder.models[0], x))


def only_called(module):
    hidden = {module}
    return meshfold.fuse(lambda x: next(iter(hidden))(x))


WAYS = {
    "decorated": lambda module: module,
    "module": meshfold.fuse,
    "method": lambda module: meshfold.fuse(module.forward),
    "argument": lambda module: functools.partial(meshfold.fuse(without_calling), module),
    "partial": lambda module: meshfold.fuse(functools.partial(without_calling, module)),
    "closure": lambda module: meshfold.fuse(lambda x: without_calling(module, x)),
    "global": as_global,
    "attribute": as_attribute,
    "only_called": only_called,
}


@pytest.mark.parametrize("way", WAYS)
def test_mode_weights_and_settings_are_followed(launches, way):
    module, x = Decorated() if way == "decorated" else Scale(), torch.ones(99)
    function = WAYS[way](module)
    assert not function(x).all()
    module.eval()
    assert torch.equal(function(x), module.weight)
    module.load_state_dict({"weight": torch.full((99,), 7.0)}, assign=True)
    assert function(x).eq(7).all()
    module.shift = 1.0
    assert function(x).eq(8).all()
    assert torch.equal(torch.autograd.grad(function(x).sum(), module.weight)[0], x)
    module.train()
    assert set(function(x).tolist()) == {1, 15}
    assert len(launches) == 7


def test_children_hooks_and_swapped_parameters_are_followed():
    module, x = Decorated().eval(), torch.ones(99)
    assert torch.equal(module(x), module.weight)
    assert torch.func.functional_call(module, {"weight": x * 3}, x).eq(3).all()
    with module.dropout.register_forward_hook(lambda _, args, y: -y):
        assert torch.equal(module(x), -module.weight)
    assert torch.equal(module(x), module.weight)
    module.dropout = nn.Hardtanh()
    assert torch.equal(module(x), x)


def test_a_step_of_training_is_not_traced_again(monkeypatch):
    module, x = Decorated(), torch.ones(99)
    module(x).sum().backward()
    monkeypatch.setattr(user_code, "trace", None)
    monkeypatch.setattr(tape, "outcome_of", None)
    torch.optim.SGD(module.parameters(), 1).step()
    module.train()(x)


def same(fused, function, x):
    """In value and in gradient."""
    got, wanted = fused(x), function(x)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, wanted)))


class Options:
    __slots__ = ("scale",)

    @property
    def half(self):
        return self.scale / 2


def with_default(x, scale=1.0):
    return x * scale


def test_every_kind_of_state_is_followed(launches, monkeypatch):
    options, scope, array, weight = Options(), {}, np.ones(2), torch.ones(5)
    scale, nested = 1.0, {"layers": [types.SimpleNamespace(options=options)]}
    kind = type("Kind", (), {"scaled": lambda self, x: x * self.scale})
    readers = [
        eval("lambda x: x * scale", scope),
        lambda x: x * scale,
        with_default,
        lambda x: x * nested["layers"][0].options.half,
        lambda x: kind().scaled(x),
        lambda x: x * float(os.environ["SCALE_OF_TEST"]),
        lambda x: x * array[0],
        lambda x: x * array.astype("float32").sum(),
        lambda x: x * torch.from_numpy(array).float()[:1],
        lambda x: x * torch.tensor(array.tolist())[:1],
        lambda x: x * weight.tolist()[0] * float(scope["number"]),
        lambda x: x * weight,
        lambda x: x * scope["tensor"],
        lambda x: scope["callee"](x),
    ]
    pairs, x = [(meshfold.fuse(each), each) for each in readers], torch.randn(5, requires_grad=True)
    for scale in (2.0, 3.0, -0.5, 2.0):
        options.scale = kind.scale = array[0] = scale
        scope.update(
            scale=scale,
            number=torch.tensor(scale),
            tensor=torch.full((5,), scale),
            callee=functools.partial(torch.mul, other=scale),
        )
        monkeypatch.setattr(with_default, "__defaults__", (scale,))
        monkeypatch.setenv("SCALE_OF_TEST", str(scale))
        weight.fill_(scale)
        for pair in pairs:
            launches.clear()
            same(*pair, x)
            assert len(launches) >= 2


def test_numbers_that_change_the_graph():
    state, x = {}, torch.rand(4, 4, requires_grad=True)

    def function(x):
        return (x[: state["rows"]] ** state["power"]).sum(state["dim"]) if state["rows"] else -x

    fused = meshfold.fuse(function)
    for rows, power, dim in ((4, 2, 0), (4, 2, 1), (3, 1.5, 1), (3, 2.5, 1), (0, 0, 0), (4, 2, 0)):
        state.update(rows=rows, power=power, dim=dim)
        same(fused, function, x)


def test_a_backward_has_the_numbers_of_its_own_forward():
    steps, x = itertools.count(2), torch.ones(5, requires_grad=True)
    fused = meshfold.fuse(lambda x: x * float(next(steps)))
    results = [fused(x) for _ in range(3)]
    assert [(y[0].item(), torch.autograd.grad(y.sum(), x)[0][0].item()) for y in results] == [(2, 2), (3, 3), (4, 4)]


def test_a_number_that_always_changes_compiles_and_keeps_nothing(monkeypatch):
    monkeypatch.setattr(tape, "MOST_VARIANTS", 2)
    monkeypatch.setattr(user_code, "MOST_VARIANTS", 2)
    steps, x = itertools.count(2), torch.ones(5, requires_grad=True)
    fused = meshfold.fuse(lambda x: x * float(next(steps)))

    def objects_after(count):
        for _ in range(count):
            fused(x).sum().backward()
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(5)
    monkeypatch.setattr(backend.Backend, "compile", None)
    assert objects_after(60) < before + 30
    assert x.grad.eq(sum(range(2, 67))).all()


def test_state_on_a_mesh(ranks):
    whole = torch.randn(3, 8)

    def job(mesh):
        state, x = {}, distribute(whole, mesh, [S(1)]).requires_grad_()

        def function(x):
            state["kept"] = x / state["temperature"]
            state["printed"] = mesh.get_rank() or repr(state["kept"])
            return state["kept"].softmax(1)

        fused = meshfold.fuse(function)
        for state["temperature"] in (2.0, 0.5):
            y, kept, plain = fused(x), state["kept"], whole.clone().requires_grad_()
            wanted = function(plain)
            torch.testing.assert_close([y.full_tensor(), kept.full_tensor()], [wanted, state["kept"]])
            (gradient,) = torch.autograd.grad((y.square() + kept).sum(), x)
            torch.testing.assert_close(
                gradient.full_tensor(), torch.autograd.grad((wanted.square() + state["kept"]).sum(), plain)[0]
            )
        with torch.no_grad():
            local, _ = meshfold.fuse(lambda x: (x.to_local() * 2, x * torch.arange(8)))(x)
        return type(local) is torch.Tensor and torch.equal(local, x.to_local() * 2)

    assert all(on(ranks, (2,), job))


@dataclasses.dataclass
class Result:
    doubled: torch.Tensor


def test_what_the_function_keeps_or_wraps_becomes_real(launches):
    table, seen, x = functools.cache(lambda n: torch.arange(n) * 0.5), [], torch.randn(5, requires_grad=True)
    fused = meshfold.fuse(lambda x: (seen.append(x * 3), Result(x * 2), x * table(5))[1:])
    for _ in range(2):
        result, product = fused(x)
        torch.testing.assert_close([result.doubled, product, seen[-1]], [x * 2, x * torch.arange(5) * 0.5, x * 3])
        assert torch.autograd.grad((result.doubled + seen[-1]).sum(), x)[0].eq(5).all()
    assert len(seen) == 2 and launches and type(table(5)) is torch.Tensor


def test_a_table_that_a_failed_call_made_stays_usable():
    table = functools.cache(lambda: torch.arange(5) * 0.5)
    fused = meshfold.fuse(lambda x: x * table())
    with pytest.raises(RuntimeError, match="broadcast"):
        fused(torch.ones(4))
    assert torch.equal(fused(torch.ones(5)), torch.arange(5) * 0.5)


def with_hook(y):
    y.register_hook(torch.neg)
    return y


def without_grad(y):
    with torch.no_grad():
        peak = y.amax()
    return y - peak


def in_inference_mode(y):
    with torch.inference_mode():
        shift = y * 2
    return y + shift


def under_autocast(y):
    with torch.autocast("cpu"):
        return (y[None] @ y[:, None]).exp().float() * 1j


@pytest.mark.parametrize(
    "rest",
    [
        with_hook,
        without_grad,
        in_inference_mode,
        lambda y: under_autocast(y / 9).imag,
        lambda y: y * len(str(y).partition("]")[0]),
        lambda y: y * y.tolist()[0],
        lambda y: y * y.requires_grad,
        lambda y: y * torch.rand(5, generator=torch.Generator().manual_seed(0)),
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_code_that_needs_real_tensors_gets_them_and_runs_once(rest):
    calls, x = [], torch.randn(5, requires_grad=True)

    def function(x):
        calls.append(1)
        return rest(x * 2) + x

    same(meshfold.fuse(function), function, x)
    assert len(calls) == 2


def test_a_view_of_an_input_stays_one():
    x = torch.ones(2, 5)
    row, itself, doubled = meshfold.fuse(lambda x: (x.T[:, 0], x, x * 2))(x)
    row.zero_()
    assert itself is x and x.sum() == 5 and doubled.sum() == 20


def test_nested_and_compiled():
    state, x = {}, torch.randn(5, requires_grad=True)
    inner = meshfold.fuse(lambda x: x * state["scale"])
    outer = meshfold.fuse(lambda x: inner(inner(x)))
    compiled = torch.compile(lambda x: outer(x), backend="eager", fullgraph=True)
    for state["scale"] in (2.0, 3.0):
        for each in (outer, compiled):
            same(each, lambda x: x * state["scale"] ** 2, x)
    assert outer.source(x).count('extern "C"') == 1

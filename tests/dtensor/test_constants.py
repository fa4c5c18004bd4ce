"""Tensors that a model makes take their layout from their use, and are otherwise the plain tensors that they were."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import whole_models
from support import R, S, agree, exhaustive_except, leaf, on, sent
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.dtensor.deferred.placeholders.base import Placeholder

ROWS = 402


def compared(gloo, function, mesh=(3,)):
    return whole_models.compared(gloo, function, torch.randn(2, ROWS, 48), dims={0: 1}, mesh=mesh)


def rollout(x):
    steps = x.new_zeros(3, *x.shape)
    for t in range(3):
        steps[t] = x = x.sin()
    return steps


def through_views(x):
    buffer = torch.ones(2, ROWS, 96).double().to(x) * 3
    earlier = buffer[0].T
    buffer.narrow(2, 0, 48).copy_(x)
    buffer[..., 48:] += x
    return buffer + earlier.T


def through_a_flat_view(x):
    buffer = torch.full((2, ROWS, 6, 8), 2.0)
    buffer[..., 0] = 5
    buffer.view(2, -1).mul_(x.flatten(1))
    return buffer


def repeated(x):
    number = torch.tensor([0.5])
    buffer = number.repeat(2, ROWS, 50)
    number += 1
    buffer[..., 2:] = x
    return buffer


def by_mask(x):
    buffer = torch.zeros(x.shape)
    buffer[x > 0] = 2
    return buffer


def by_list(x):
    buffer = torch.zeros(2, ROWS, 60)
    buffer[:, :, torch.arange(48) + 3] = x
    return buffer


def as_out(x):
    torch.mul(x.detach(), 2, out=(buffer := torch.empty(x.shape)))
    return buffer


FILLED = {
    "rollout": (rollout, 2),
    "views": (through_views, 1),
    "a flat view": (through_a_flat_view, 1),
    "a repeated number": (repeated, 1),
    "a mask": (by_mask, 1),
    "a list": (by_list, 1),
    "out": (as_out, 1),
    "one-hot": (lambda x: torch.zeros(x.shape).scatter_(2, x.argmax(2, keepdim=True), 1) * x, 1),
    "out of place": (lambda x: torch.zeros(2, ROWS, 50).index_add(2, torch.arange(48), x), 1),
    "read": (lambda x: torch.where(x > 0, torch.ones(x.shape), x) + torch.full(x.shape, 2), 1),
    "cat": (lambda x: torch.cat([torch.zeros(x.shape), x], 2), 1),
    "checkpoint": (lambda x: checkpoint(rollout, x, use_reentrant=False), 2),
    "reentrant checkpoint": (lambda x: checkpoint(rollout, x, use_reentrant=True), 2),
}


@pytest.mark.parametrize(
    "name", exhaustive_except(FILLED, "views", "a repeated number", "a mask", "one-hot", "read", "checkpoint")
)
def test_sharded_data_gives_a_constant_its_layout_and_no_data_is_sent(gloo, name):
    function, dim = FILLED[name]
    placements, count = compared(gloo, function)
    assert placements == (S(dim),) and count < 1000


def in_inference_mode(x):
    with torch.inference_mode():
        return rollout(x)


def into_a_compiled_function(x):
    state = torch.ones(x.shape)
    return torch.compile(lambda x, state: x * state, backend="aot_eager")(x, state)


@pytest.mark.parametrize(
    "function", [in_inference_mode, pytest.param(into_a_compiled_function, marks=pytest.mark.exhaustive)]
)
def test_other_modes(gloo, function):
    assert compared(gloo, function)[1] < 1000


def test_two_mesh_dims_a_shifted_box_and_a_cache(gloo):
    def padded(x):
        buffer = torch.zeros(2, ROWS + 4, 48)
        buffer[:, 2:-2] = x
        return buffer

    def cached(x):
        with torch.no_grad():
            cache = torch.zeros(2, 2 * ROWS, 48)
            torch._dynamo.mark_static_address(cache)
            return cache.index_copy_(1, torch.arange(ROWS), x)

    assert compared(gloo, padded, (2, 2))[0] == (S(1), S(1)) and compared(gloo, cached)[0] == (S(1),)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert type(torch.empty(x.shape)) is torch.Tensor  # A kernel may be about to fill this.
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def with_a_small_write(x):
    buffer = torch.zeros(x.shape, dtype=torch.complex64)
    buffer[:, :3] = x[:, :3]
    return Doubled.apply(buffer).real


def from_outside(x):
    state = torch.ones(x.shape)
    return checkpoint(lambda x: x * state, x, use_reentrant=False) + state.add(1).cumsum(1)


def written_as_plain(x):
    buffer = torch.zeros(x.shape)
    row = buffer[1]
    assert isinstance(row, Placeholder) == isinstance(x, DTensor) and row.stride() == (48, 1)
    buffer.numpy()[1] = 3
    F.relu(row.sub_(torch.arange(48)), inplace=True)
    return buffer


@pytest.mark.parametrize("function", [with_a_small_write, from_outside, written_as_plain])
def test_uses_that_settle_a_constant(gloo, function):
    compared(gloo, function)


def test_a_constant_that_meets_no_sharded_data_is_a_plain_tensor(gloo):
    class Keeping(nn.Module):
        def forward(self, x):
            self.register_buffer("state", torch.zeros(ROWS, 48))
            self.table, self.weight = torch.ones(ROWS, 48).cumsum_(0), nn.Parameter(torch.ones(ROWS, 48))
            self.hidden = [torch.full((ROWS, 48), 7) for _ in range(7)]
            return x + self.state, torch.ones(ROWS, 48, dtype=torch.int32)

    def job(mesh):
        model = meshfold.shard_input(Keeping(), mesh, {0: 0})
        _, returned = model(torch.randn(ROWS, 48))
        assert {type(x) for x in (returned, model.state, model.table)} == {torch.Tensor}
        assert isinstance(model.weight, nn.Parameter) and model.table[-1, 0] == ROWS and returned.sum() == ROWS * 48
        assert type(model.hidden[0]).__module__ == "torch"
        expected, file = torch.full((ROWS, 48), 7), io.BytesIO()
        saved, copied, printed, as_array, as_capsule, addressed, in_cpp = model.hidden
        torch.save(saved, file)
        loaded = torch.load(io.BytesIO(file.getvalue()))
        assert type(loaded) is type(copy.deepcopy(copied)) is torch.Tensor and repr(printed) == repr(expected)
        assert all(np.array_equal(x, expected) for x in (loaded, np.asarray(as_array), torch.from_dlpack(as_capsule)))
        assert addressed.data_ptr() and addressed.is_contiguous()
        with torch._C.DisableTorchFunction():
            in_cpp.add_(1)
        assert torch.equal(in_cpp, expected + 1)

    on(gloo, (2,), job)


def test_code_that_names_an_extension_gets_memory_at_once(gloo):
    kernels = np.linalg._umath_linalg

    def forward(x):
        assert type(torch.empty(x.shape)) is torch.Tensor and kernels
        return x

    compared(gloo, forward)


@pytest.mark.parametrize(
    "write", [lambda x, v: x.__setitem__(2, v[0]), lambda x, v: x.index_copy_(0, torch.tensor([2]), v)]
)
def test_a_write_into_a_whole_tensor_sends_only_the_box(ranks, write):
    def function(x, value):
        write(x := x.clone(), value)
        return x

    value = leaf(1, 64)
    assert sent(agree(ranks, function, (leaf(50, 64), R), (value, S(1)))) <= 4 * value.nbytes

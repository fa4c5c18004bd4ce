"""`shard_input` on small models: its arguments, its results, and what it leaves of the model."""

import copy
import dataclasses
import gc
import io
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import on
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from wrapped import Function, Mixer, assert_same, gradients, noise

import meshfold


def layouts(**given):
    return {name: x.placements if isinstance(x, DTensor) else None for name, x in given.items() if x is not None}


class Spy(nn.Module):
    def forward(self, scale=1, x=None, y=None, *rest, **named):
        return layouts(x=x, y=y, rest=rest[0] if rest else None, **named)


@pytest.mark.parametrize(
    ("dims", "args", "kwargs", "expected"),
    [
        (None, (), {"y": (2, 9), "x": (2, 3, 8, 5)}, {"x": 2, "y": None}),
        (None, (), {"y": (50, 9)}, {"y": 1}),
        (None, (), {"z": (9,), "w": (2, 9)}, {"z": 0, "w": None}),
        (None, ((), (2, 9)), {}, {"x": 1}),
        (None, (), {"x": (8, 3)}, {"x": None}),
        ({"y": 0}, (1, (8, 8), (8, 8)), {}, {"x": None, "y": 0}),
        ({1: -1, "z": 0}, (), {"x": (8, 8), "z": (5,)}, {"x": 1, "z": 0}),
        ({3: 1, "z": 0}, (1, None, None, (2, 8)), {}, {"rest": 1}),
        ({}, (), {"x": (8, 8)}, {"x": None}),
    ],
)
def test_which_dims_are_sharded(ranks, dims, args, kwargs, expected):
    def job(mesh):
        def made(each):
            return torch.zeros(each) if isinstance(each, tuple) else each

        return meshfold.shard_input(Spy(), mesh, dims)(*map(made, args), **{k: made(v) for k, v in kwargs.items()})

    assert on(ranks, (4,), job)[0] == {name: None if dim is None else (Shard(dim),) for name, dim in expected.items()}


def test_a_dtensor_is_taken_as_it_is(ranks):
    def job(mesh):
        return meshfold.shard_input(Spy(), mesh)(x=distribute_tensor(torch.zeros(4, 9), mesh, [Shard(0)]))

    assert on(ranks, (2,), job)[0] == {"x": (Shard(0),)}


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ValueError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2), mesh, {"inputs": 0})),
        (ValueError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2), mesh, {1: 0})),
        (TypeError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2), mesh, 1)),
        (TypeError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2), mesh, {0: "rows"})),
        (TypeError, lambda mesh: meshfold.shard_input(F.relu, mesh)),
        (TypeError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2), mesh.get_group())),
        (IndexError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2), mesh, {0: 2})(torch.zeros(8, 2))),
        (ValueError, lambda mesh: meshfold.shard_input(nn.LazyLinear(2), mesh)),
        (ValueError, lambda mesh: meshfold.shard_input(nn.Linear(2, 2 + dist.get_rank()), mesh)),
    ],
)
def test_bad_arguments_raise_on_every_rank(ranks, error, call):
    assert [type(each) for each in ranks.run((2,), call)] == [error] * 2


@pytest.mark.parametrize("mesh_shape", [(1,), (3,), (2, 2)])
@pytest.mark.parametrize("length", [2, 13])
def test_a_step_is_that_of_one_process(ranks, mesh_shape, length):
    single, x, target = Mixer(), noise(2, length, 4), noise(2, length, 4, seed=1)

    def step(model):
        own = x.clone().requires_grad_()
        rows, pooled = model(own)
        (F.mse_loss(rows, target) + pooled.square().sum() + model.scale.sum()).backward()
        return rows, pooled, own.grad, gradients(model)

    def job(mesh):
        found = step(meshfold.shard_input(copy.deepcopy(single), mesh, {"x": 1}))
        assert [isinstance(each, DTensor) for each in found[:3]] == [length >= mesh.size(), False, False]
        assert_same(found, expected)

    expected = step(copy.deepcopy(single))
    on(ranks, mesh_shape, job)


@dataclasses.dataclass(frozen=True)
class Result:
    total: torch.Tensor
    parts: dict


def test_results_are_found_in_any_container_and_may_be_written_to(ranks):
    def job(mesh):
        model = Function(lambda x: Result(x.sum(), {"rows": x, "wide": [x[0].T @ x[0]]}))
        found = meshfold.shard_input(model, mesh, {0: 1})(torch.ones(1, 6, 200, requires_grad=True))
        total, (wide,) = found.total, found.parts["wide"]
        total /= 2
        return type(total), total.item(), type(wide), wide[0, 0].item(), type(found.parts["rows"])

    assert on(ranks, (2,), job) == [(torch.Tensor, 600, torch.Tensor, 6, DTensor)] * 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_write_to_an_argument_reaches_the_caller(ranks, mode, rows):
    def job(mesh):
        with mode():
            found = meshfold.shard_input(Function(lambda x: x[:, 1:].relu_().cumsum(1)), mesh)(x := noise(rows, 9))
            assert_same((found, x), ((single := noise(rows, 9))[:, 1:].relu_().cumsum(1), single))

    on(ranks, (3,), job)


def test_the_model_is_saved_and_copied_as_before(gloo):
    def job(mesh):
        model, x = meshfold.shard_input(Mixer(), mesh), noise(1, 9, 4)
        assert type(model) is Mixer and model.state_dict().keys() == Mixer().state_dict().keys()
        torch.save(model, file := io.BytesIO())
        assert b"meshfold" not in file.getvalue()
        loaded, copied = torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)
        assert type(loaded(x)[0]) is torch.Tensor and type(copied(x)[0]) is DTensor
        for each in loaded, copied:
            with each.no_sync():
                each(x)[1].sum().backward()
            each(x)[1].sum().backward()
        assert_same(gradients(copied), gradients(loaded))
        assert not gradients(model)

    on(gloo, (2,), job)


def test_it_needs_no_enable_and_keeps_the_options_of_one(gloo):
    def job(mesh):
        meshfold.disable()
        model, x = meshfold.shard_input(Function(lambda x: x.cumsum(1)), mesh), noise(1, 1 << 19)
        for switch in lambda: None, meshfold.disable, lambda: meshfold.enable(strict=True):
            switch()
            assert_same(model(x) * x, x.cumsum(1) * x)
        with pytest.raises(meshfold.GatherError):
            torch.linalg.det(model(x).view(512, 1024)[:, :512].repeat(2, 2))
        meshfold.disable()
        assert "__torch_function__" not in vars(DTensor) or "meshfold" not in DTensor.__torch_function__.__module__

    on(gloo, (2,), job)


def test_weights_and_buffers_are_the_first_ranks(gloo):
    def built(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3)).double()
        model[1].running_mean.normal_()
        model.register_buffer("odd", torch.randint(99, (3, 2), dtype=torch.int16).T)
        model.register_buffer("expanded", torch.arange(3).expand(2, 3))
        return model

    def job(mesh):
        model, single = meshfold.shard_input(built(dist.get_rank()), mesh), built(0)
        assert_same(model(noise(2, 2, 17)), single(noise(2, 2, 17)))
        assert_same(model.state_dict(), single.state_dict())

    on(gloo, (2, 2), job)


def test_arguments_and_results_are_freed_without_the_garbage_collector(ranks):
    def job(mesh):
        model = meshfold.shard_input(Function(lambda x: (x * 2, [x + 1])), mesh)
        rows, (more,) = model(x := noise(1, 9))
        references = [*map(weakref.ref, (x, rows, more))]
        del x, rows, more
        return [each() is None for each in references]

    gc.disable()
    try:
        assert on(ranks, (2,), job) == [[True] * 3] * 2
    finally:
        gc.enable()


@pytest.mark.parametrize("is_registered_late", [False, True])
def test_a_buffer_that_the_forward_replaces_stays_plain(ranks, is_registered_late):
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            if not is_registered_late:
                self.register_buffer("centre", torch.zeros(4))

        def forward(self, x):
            if is_registered_late:
                self.register_buffer("centre", torch.zeros(4))
            self.centre = 0.5 * self.centre + x.mean((0, 1))
            return x

    def job(mesh):
        (model := meshfold.shard_input(Centre(), mesh))(torch.ones(1, 9, 4))
        return type(model.centre), model.centre.tolist()

    assert on(ranks, (2,), job) == [(torch.Tensor, [1] * 4)] * 2


def draw(x):
    return x + torch.rand(()) + random.random() + np.random.rand() + F.dropout(x.sum(1, keepdim=True))


def seed_all(seed):
    for each in torch.manual_seed, random.seed, np.random.seed:
        each(seed)


def test_noise_is_the_first_ranks_and_each_rank_keeps_its_seeds(gloo):
    def job(mesh):
        x, rank = noise(3, 8), dist.get_rank()
        seed_all(0)
        expected = draw(x), draw(x)
        seed_all(rank)
        untouched = torch.rand(())
        seed_all(rank)
        meshfold.shard_input(nn.Identity(), mesh)(x)
        assert torch.rand(()) == untouched
        seed_all(rank)
        model = meshfold.shard_input(Function(draw), mesh)
        assert_same((model(x), model(x)), expected)
        return torch.initial_seed(), random.random(), np.random.rand()

    seeds, *numbers = zip(*on(gloo, (3,), job), strict=True)
    assert seeds == (0, 1, 2) and [len(set(each)) for each in numbers] == [3, 3]


@pytest.mark.parametrize("as_on_gpu", [False, True])
@pytest.mark.parametrize("difference", ["values", "length", "short", "unsharded", "number"])
def test_different_batches_raise_on_every_rank(ranks, request, difference, as_on_gpu):
    if as_on_gpu:
        request.getfixturevalue("as_on_an_accelerator")

    def job(mesh):
        x, labels, scale, is_odd = torch.ones(1, 9), torch.ones(3), 1, dist.get_rank() == 1
        x[0, 0] += is_odd and difference == "values"  # This rank does not even keep that element.
        labels[0] += is_odd and difference == "unsharded"
        x = x[:, : {"length": 8, "short": 1}.get(difference) if is_odd else None]
        scale += is_odd and difference == "number"
        meshfold.shard_input(Function(lambda x, labels, scale: x.sum() * scale), mesh)(x, labels, scale)

    for outcome in ranks.run((3,), job):
        assert isinstance(outcome, ValueError | RuntimeError) and "rank" in str(outcome), outcome


def test_a_loss_that_differs_among_the_ranks_raises(ranks):
    single = Mixer()

    def job(mesh):
        _, pooled = meshfold.shard_input(copy.deepcopy(single), mesh)(noise(1, 9, 4))
        (pooled * dist.get_rank()).sum().backward()

    assert [type(each) for each in ranks.run((2,), job)] == [ValueError] * 2


@pytest.mark.parametrize("layout", [Shard(1), Replicate()])
def test_saved_tensor_hooks_see_shards_and_may_change_their_strides(ranks, layout):
    x, sizes = noise(2, 12, 6), set()

    def step(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            loss = (x.transpose(0, 1).sin().cos().permute(1, 0, 2).view(2, 12, 2, 3).exp() ** 2).sum()
        return torch.autograd.grad(loss, x)

    def pack(x):
        sizes.add((type(x), x.numel()))
        return torch.empty(x.shape, dtype=x.dtype).copy_(x)

    def job(mesh):
        assert_same(step(distribute_tensor(x, mesh, [layout]).requires_grad_()), expected)

    expected = step(x.clone().requires_grad_())
    sizes.clear()
    on(ranks, (3,), job)
    assert sizes - {(torch.Tensor, 0)} == {(torch.Tensor, x.numel() // (3 if layout.is_shard() else 1))}

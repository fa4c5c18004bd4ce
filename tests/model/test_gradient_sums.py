"""Each weight's gradient is summed once, by buckets, DDP or FSDP2, and is one process's."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support import on
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from wrapped import Function, Mixer, assert_same, gradients, noise, whole

import meshfold
from meshfold.mesh.comm import buckets
from meshfold.tools.meter import Meter

X = noise(2, 13, 4)


def loss_of(model, x=X):
    rows, pooled = model(x)
    return rows.sin().mean() + pooled.square().mean()


def compare(ranks, step, single=None, mesh_shape=(3,)):
    """`step` gives what must agree besides the gradients. Gives each rank's collectives."""
    single = single or Mixer()
    expected = step(plain := copy.deepcopy(single)), gradients(plain)

    def job(mesh):
        model = meshfold.shard_input(copy.deepcopy(single), mesh)
        with Meter() as meter:
            found = step(model)
        assert_same((found, gradients(model)), expected)
        return meter.transfers

    return on(ranks, mesh_shape, job)


def sums_in(transfers):
    return [each.sent for each in transfers if "reduce" in each.name]


def row_wise(width=4):
    parts = nn.Embedding(7, width), nn.Linear(width, width), nn.RMSNorm(width), nn.LayerNorm(width)
    return Function(lambda embed, mix, a, b, x: mix(b(mix(a(embed(x))) * a.weight.exp())) @ embed.weight.T, *parts)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_backward_makes_one_collective_for_all_weights(ranks, dtype):
    single, ids = row_wise().to(dtype), torch.arange(26).view(2, 13) % 7
    (expected := copy.deepcopy(single).double())(ids).sin().sum().backward()

    def job(mesh):
        loss = (model := meshfold.shard_input(copy.deepcopy(single), mesh))(ids).sin().sum()
        with Meter() as meter:
            loss.backward()
        for name, found in gradients(model).items():
            wanted = gradients(expected)[name]
            assert found.dtype == dtype and (found - wanted).norm() <= 30 * torch.finfo(dtype).eps * wanted.norm()
        return len(meter.transfers)

    assert on(ranks, (3,), job) == [1] * 3


def test_stacked_weights_that_are_picked_by_a_sharded_count_are_summed_once(ranks):
    def forward(stack, x):
        picks = (x > 0).sum(1)[0] % 4
        return sum(x @ stack.weight.view(4, 4, 4)[pick] + stack.weight[pick] for pick in picks)

    single = Function(forward, nn.Linear(4, 16, bias=False).double())
    for transfers in compare(ranks, lambda model: model(X).sin().sum().backward(), single):
        assert sum(each > 100 for each in sums_in(transfers)) == 1


def test_full_buckets_leave_during_the_backward(ranks, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 400)
    single = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(4, 10))).double()
    single[-1].weight.data = single[-1].weight.data.T.contiguous().T

    def job(mesh):
        model, x, early = meshfold.shard_input(copy.deepcopy(single), mesh), X.clone().requires_grad_(), []
        x.register_hook(lambda _: early.extend(sums_in(meter.transfers)))
        loss = model(x).sin().sum()
        with Meter() as meter:
            loss.backward()
        assert_same(gradients(model), gradients(expected))
        assert len(early) >= 4
        assert sum(sums_in(meter.transfers)) == sum(each.nbytes for each in single.parameters())

    (expected := copy.deepcopy(single))(X).sin().sum().backward()
    on(ranks, (2,), job)


@pytest.mark.parametrize("last_length", [13, 2])
def test_no_sync_defers_the_sum_even_of_weights_that_the_last_backward_skips(ranks, last_length):
    def step(model):
        for n in range(3):
            with getattr(model, "no_sync", contextlib.nullcontext)():
                loss_of(model, noise(2, 13, 4, seed=n)).backward()
        model(noise(2, last_length, 4))[0].sum().backward()

    single = Mixer()
    expected = step(plain := copy.deepcopy(single)), gradients(plain)

    def job(mesh):
        model = meshfold.shard_input(copy.deepcopy(single), mesh, {"x": 1})
        with Meter() as meter:
            assert_same((step(model), gradients(model)), expected)
        return sum(each > 100 for each in sums_in(meter.transfers))  # The smaller ones are of activations.

    assert on(ranks, (3,), job) == [1] * 3


def test_a_short_input_beside_a_sharded_one_sends_no_gradient_twice(ranks, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)  # Each gradient is then averaged in its own memory.
    single = Mixer()

    def sums(*lengths):
        def job(mesh):
            model = meshfold.shard_input(copy.deepcopy(single), mesh, {"x": 1})
            with Meter() as meter:
                sum(loss_of(model, X[:, :length]) for length in lengths).backward()
            return sorted(sums_in(meter.transfers))

        return on(ranks, (3,), job)

    assert sums(13, 2) == sums(13)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.1, 0.1))


def with_hook_on_weight(model):
    model.inner.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    loss_of(model).backward()


def with_optimizer_in_backward(model):
    seen = []
    model.scale.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    loss_of(model).backward()
    return seen


def with_a_reducer_that_takes_the_gradient(model):
    node, seen = torch.autograd.graph.get_gradient_edge(model.scale).node, []

    def take(*_):
        seen.append(model.scale.grad)
        model.scale.grad = None

    node.register_hook(take)
    loss_of(model).backward()
    return seen


def with_penalty(model):
    loss = loss_of(model)
    (gradient,) = torch.autograd.grad(loss, model.inner.weight, create_graph=True)
    (loss + gradient.square().sum()).backward()
    return gradient


def twice_through_one_graph(model):
    loss = loss_of(model) + loss_of(model, X[:, :9])
    loss.backward(retain_graph=True)
    loss.backward(inputs=[model.scale])


def after_a_failed_backward(model):
    (x := X.clone().requires_grad_()).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(model, x).backward()
    model.zero_grad()
    loss_of(model).backward()


def with_hooks_outside_the_forward(model):
    early, late = model.scale * 2, model.inner.weight * 2
    early.retain_grad()
    loss = loss_of(lambda x: torch.func.functional_call(model, {"scale": early + 1, "inner.weight": late + 1}, x))
    late.register_hook(lambda gradient: gradient.sin())
    loss.backward()
    return early.grad


def with_weight_decay_last(model):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        loss_of(model).backward()
    model.scale.square().sum().backward()


def by_a_transform(model):
    def loss(weights):
        return loss_of(lambda x: torch.func.functional_call(model, weights, x))

    return torch.func.grad(loss)(dict(model.named_parameters()))


def with_a_part_called_alone(model):
    (loss_of(model) + model.inner(X).sum()).backward()


@pytest.mark.parametrize(
    "step",
    [
        with_hook_on_weight,
        with_optimizer_in_backward,
        with_a_reducer_that_takes_the_gradient,
        with_penalty,
        twice_through_one_graph,
        after_a_failed_backward,
        with_a_part_called_alone,
        with_hooks_outside_the_forward,
        with_weight_decay_last,
        by_a_transform,
        lambda model: torch.func.grad(lambda x: loss_of(model, x))(X),
        lambda model: torch.autograd.grad(loss_of(model), [model.scale, model.places]),
    ],
)
def test_whatever_sees_a_gradient_sees_it_whole(ranks, step):
    compare(ranks, step)


@pytest.mark.parametrize("way", ["function", "hook", "retained"])
def test_what_is_made_of_a_weight_has_its_whole_gradient(ranks, way):
    def forward(linear, x):
        weight = Clipped.apply(linear.weight) if way == "function" else linear.weight * 2
        if way == "hook":
            weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        if way == "retained":
            weight.retain_grad()
        return x @ weight.exp(), weight

    def step(model):
        rows, weight = model(X)
        rows.sin().sum().backward()
        return weight.grad if way == "retained" else None

    compare(ranks, step, Function(forward, nn.Linear(4, 4, bias=False).double()))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_that_share_a_weight(ranks, monkeypatch, is_reentrant):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 100)

    def forward(first, shared, x):
        x = first(x)
        for _ in range(3):
            x = checkpoint(lambda x: shared(x - x.mean(1, keepdim=True)).tanh(), x, use_reentrant=is_reentrant)
        return shared(x)

    single = Function(forward, nn.Linear(4, 4), nn.Linear(4, 4)).double()
    compare(ranks, lambda model: model(X).sin().sum().backward(), single)


def test_sparse_gradients(ranks):
    single = nn.Sequential(nn.Embedding(7, 4, sparse=True), nn.Linear(4, 2)).double()
    compare(ranks, lambda model: model(torch.arange(26).view(2, 13) % 5).sin().sum().backward(), single)


def parts_of(grid):
    """All four ranks, and the grid with its two dims. They have the groups that exist, since new ones are costly."""
    dims = {"data": grid.get_group(0), "sequence": grid.get_group(1)}
    named = DeviceMesh.from_group([*dims.values()], "cpu", grid.mesh, mesh_dim_names=tuple(dims))
    return DeviceMesh.from_group(dist.group.WORLD, "cpu"), named


def with_ddp(model, mesh, **options):
    return DistributedDataParallel(model, process_group=mesh.get_group(), **options)


def with_fsdp(model, mesh, **options):
    fully_shard(model.norm, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def with_own_hook(model, mesh):
    model.register_comm_hook(mesh.get_group(), allreduce_hook)
    return model


def wrap(model, mesh):
    return meshfold.shard_input(model, mesh, {"x": 1})


# How the model is wrapped, and the most that the ranks may send in weights' sizes.
STACKS = {
    "DDP on other ranks": (lambda x, world, grid: wrap(with_ddp(x, grid["data"]), grid["sequence"]), 1.6),
    "DDP on all ranks": (lambda x, world, grid: wrap(with_ddp(x, world), grid["sequence"]), 1.6),
    "DDP with its options": (
        lambda x, world, grid: wrap(
            with_ddp(x, grid["data"], find_unused_parameters=True, gradient_as_bucket_view=True), grid["sequence"]
        ),
        1.6,
    ),
    "DDP afterwards": (lambda x, world, grid: with_ddp(wrap(x, grid["sequence"]), grid["data"]), 9),
    "DDP with a hook": (
        lambda x, world, grid: with_own_hook(wrap(with_ddp(x, grid["data"]), grid["sequence"]), grid["data"]),
        9,
    ),
    "replicate": (lambda x, world, grid: wrap(replicate(x, device_mesh=grid["data"]), grid["sequence"]), 9),
    "wrapped again": (
        lambda x, world, grid: wrap(with_ddp(wrap(x, world), world), grid["sequence"]),
        1.6,
    ),
    "FSDP2 on other ranks": (lambda x, world, grid: wrap(with_fsdp(x, grid["data"]), grid["sequence"]), 1.1),
    "FSDP2 on all ranks": (lambda x, world, grid: wrap(with_fsdp(x, world), grid["sequence"]), 0.8),
    "HSDP": (lambda x, world, grid: wrap(with_fsdp(x, grid), grid["sequence"]), 1.1),
    "FSDP2 afterwards": (lambda x, world, grid: with_fsdp(wrap(x, grid["sequence"]), grid["data"]), 9),
}  # fmt: skip


@pytest.mark.parametrize("stack", STACKS)
def test_data_parallel_replicas_accumulate(gloo, stack):
    wrapped, most = STACKS[stack]

    def job(grid):
        world, meshes = parts_of(grid)
        rows, single = noise(2, 3, 1, 13, 96), Mixer(96)
        model = wrapped(Mixer(96), world, meshes)
        for _ in range(2):  # DDP rearranges its buckets once.
            model.zero_grad()
            with Meter() as meter:
                for n, x in enumerate(rows[meshes["data"].get_local_rank()]):
                    with model.no_sync() if n < 2 else contextlib.nullcontext():
                        loss_of(model, x).backward()
        for x in rows.flatten(0, 1):
            (loss_of(single, x) / 2).backward()
        assert_same(gradients(model), gradients(single))
        return sum(sums_in(meter.transfers)) / sum(each.nbytes for each in single.parameters())

    assert max(on(gloo, (2, 2), job)) <= most


@pytest.mark.parametrize("lengths", [(13, 2), (2, 13), (13, 13, 2, 13)])
def test_fsdp_takes_shares_and_whole_gradients_in_any_order(gloo, lengths):
    def forward(shared, other, x):
        x = checkpoint(lambda x: shared(x).tanh(), other(x), use_reentrant=True)
        return (x @ shared.weight.T).sum() + shared.bias.exp().sum() + other(x.mean(1)).sum()

    def train(model, no_sync):
        for _ in range(2):
            for n, length in enumerate(lengths, 1):
                with no_sync() if n < len(lengths) else contextlib.nullcontext():
                    model(noise(1, length, 4, seed=n)).backward()
        return gradients(model)

    def job(mesh):
        model = meshfold.shard_input(fully_shard(copy.deepcopy(single), mesh=mesh), mesh, {0: 1})
        assert_same(train(model, model.no_sync), train(single, contextlib.nullcontext))

    single = Function(forward, nn.Linear(4, 4), nn.Linear(4, 4)).double()
    on(gloo, (3,), job)


def test_fsdp_on_other_ranks_gets_the_first_ranks_weights_and_sums_in_its_reduce_dtype(gloo):
    def job(grid):
        _, meshes = parts_of(grid)
        policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
        own = Mixer(seed=meshes["sequence"].get_local_rank()).float()
        model, dtypes = wrap(with_fsdp(own, meshes["data"], mp_policy=policy), meshes["sequence"]), set()
        model.set_all_reduce_hook(lambda part: dtypes.add(part.dtype))
        loss_of(model, X.float()).backward()
        loss_of(single := Mixer().float(), X.float()).backward()
        assert_same(model.state_dict(), single.state_dict())
        assert_same(gradients(model), gradients(single), atol=0.3, rtol=0.1)
        return dtypes, [each.tolist() for each in whole(gradients(model)).values()]

    found = on(gloo, (2, 2), job)
    assert found == [found[0]] * 4 and found[0][0] == {torch.float32}


@pytest.mark.parametrize("seeds", ["alike", "by rank"])
def test_replicas_draw_different_noise(gloo, seeds):
    def job(grid):
        _, meshes = parts_of(grid)
        model = Function(lambda linear, x: (linear(x), torch.rand(())), nn.Linear(4, 4).double())
        model = meshfold.shard_input(with_ddp(model, meshes["data"]), meshes["sequence"])
        torch.manual_seed(dist.get_rank() if seeds == "by rank" else 0)
        rows, drawn = model(X)
        rows.sum().backward()
        return drawn.item()

    found, first = on(gloo, (2, 2), job), [torch.rand((), generator=torch.manual_seed(n)).item() for n in (0, 2)]
    assert found[0] == found[1] == first[0] != found[2] == found[3]
    assert seeds == "alike" or found[2] == first[1]

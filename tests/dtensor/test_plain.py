"""`replicate_plain`: plain tensors beside DTensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import P, S, leaf, on
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import meshfold
from meshfold.tools.shards import distribute
from meshfold.tools.trial import Trial


def into_a_copy(write):
    def call(x, plain):
        target = plain * 2
        view = target[1:]
        assert write(target, x) is target and type(target) is torch.Tensor
        return target * 1, view * 1

    return call


def assigned(target, x):
    target[:, 1:4] = x[:, 2:5]
    return target


CALLS = {
    "pointwise": lambda x, plain: (plain - x) * plain[0] / plain.sum(),
    "reflected": lambda x, plain: plain.exp() ** x,
    "product": lambda x, plain: F.linear(x, plain, plain[:, 0]),
    "cat": lambda x, plain: torch.cat([plain[:, :1], x], 1),
    "where": lambda x, plain: torch.where(plain > 0, x, plain),
    "norm": lambda x, plain: F.layer_norm(x, (7,), plain[0], plain[1]),
    "lookup": lambda x, plain: plain.T[x.detach().argmax(1)],
    "cast": lambda x, plain: plain.float().to(x).type_as(x) + x,
    "written into": lambda x, plain: (x * 1).mul_(plain),
    "added to": into_a_copy(torch.Tensor.add_),
    "added to by ATen's name": into_a_copy(torch.ops.aten.add_),
    "added to by an overload": into_a_copy(torch.ops.aten.add_.Tensor),
    "copied to": into_a_copy(torch.Tensor.copy_),
    "assigned to": into_a_copy(assigned),
}


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize("name", CALLS)
def test_results_and_plain_gradients(_threads, name, order):
    trial = Trial(CALLS[name], [leaf(5, 7).requires_grad_(bool(order)) for _ in "xp"], order=order)
    with meshfold.enabled(replicate_plain=True):
        for mesh, placements in ((4,), [S(1)]), ((3,), [P]), ((2, 3), [S(1), S(0)]):
            observed = trial.check(_threads, mesh, [placements, None])
            assert not order or all(each.is_replicate() for each in observed[0].values["gradient 1"].layout.placements)


def test_out_and_running_statistics_land_on_every_rank(_threads):
    x, alone = torch.randn(6, 3, 7), nn.BatchNorm1d(3)
    norms = [copy.deepcopy(alone) for _ in range(4)]

    def job(mesh):
        norm, sharded, out = norms[mesh.get_local_rank()], distribute(x, mesh, [S(2)]), torch.empty(0)
        norm(sharded).square().sum().backward()
        assert torch.neg(sharded, out=out) is out and type(norm.weight.grad) is torch.Tensor
        return out, norm.running_var, norm.weight.grad

    alone(x).square().sum().backward()
    with meshfold.enabled(replicate_plain=True):
        torch.testing.assert_close(on(_threads, (4,), job), [(-x, alone.running_var, alone.weight.grad)] * 4)


def test_without_the_option_mixing_raises_and_names_it(ranks):
    with meshfold.enabled(replicate_plain=True):
        pass
    outcomes = ranks.run((2,), lambda mesh: F.softsign(distribute(leaf(4), mesh, [S(0)])) + torch.ones(4))
    assert all(isinstance(each, RuntimeError) and str(each).count("replicate_plain=True") == 1 for each in outcomes)


class Tagged(torch.Tensor):
    pass


class Tracing(torch.Tensor):
    """Like MONAI's MetaTensor, it adds to what PyTorch's default does."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("kind", [Tagged, Tracing])
def test_a_subclass_with_ordinary_data_counts_as_plain(_threads, kind):
    def call(x, plain):
        other = plain.as_subclass(kind)
        results = other * x, x + other, x / other.sum(), F.mse_loss(x, other), (other * 1).add_(x.sum(0))
        return [each if isinstance(each, DTensor) else each.as_subclass(torch.Tensor) for each in results]

    with meshfold.enabled(replicate_plain=True):
        Trial(call, [leaf(5, 7), leaf(5, 7)]).check(_threads, (3,), [[S(0)], None])


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("replicate_plain", [False, True])
@pytest.mark.parametrize("name", ["sum", "mean", "amax", "softmax", "var", "logsumexp", "norm", "cumsum", "argmax"])
def test_plain_tensors_that_pytorch_makes_in_python(_threads, name, replicate_plain):
    def call(x, mask):
        return getattr(torch.masked, name)(x, dim=1, mask=mask), getattr(torch.masked, name)(x, dim=1)

    with meshfold.enabled(replicate_plain=replicate_plain):
        Trial(call, [leaf(5, 7), torch.arange(35).view(5, 7) % 3 > 0]).check(_threads, (3,), [[S(1)], [S(1)]])


@pytest.mark.parametrize("bag", [False, True])
def test_a_sparse_embedding_gets_a_sparse_gradient(_threads, bag):
    table = nn.EmbeddingBag(50, 4, sparse=True, padding_idx=3) if bag else nn.Embedding(50, 4, 3, sparse=True)
    batches = torch.randint(12, (2, 3, 7))

    def train(place):
        own = copy.deepcopy(table)
        optimizer = torch.optim.SparseAdam(own.parameters(), 0.1)
        for ids in batches:
            optimizer.zero_grad()
            own(place(ids)).relu().square().sum().backward()
            optimizer.step()
        return own.weight.detach(), own.weight.grad.coalesce().indices()

    with meshfold.enabled(replicate_plain=True):
        found = on(_threads, (3,), lambda mesh: train(lambda ids: distribute(ids, mesh, [S(0 if bag else 1)])))
    torch.testing.assert_close(found, [train(lambda ids: ids)] * 3)


def test_ddp_averages_the_gradients_of_two_sharded_batches(gloo):
    model, batches = nn.Sequential(nn.Linear(3, 4), nn.Softmax(0)), torch.randn(2, 7, 3)

    def job(mesh):
        grid = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "cp"))
        wrapped = DistributedDataParallel(model, process_group=grid.get_group("dp"))
        with meshfold.enabled(replicate_plain=True):
            y = wrapped(distribute(batches[grid.get_local_rank("dp")], grid["cp"], [S(0)]))
            assert isinstance(y, DTensor)
            y.square().sum().backward()
        return model[0].weight.grad

    found = on(gloo, (4,), job)
    sum(model(batch).square().sum() / 2 for batch in batches).backward()
    torch.testing.assert_close(found, [model[0].weight.grad] * 4)

import io
import operator
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import P, R, S, agree, collectives, leaf, on, placements_of, sweep
from torch import Tensor

import meshfold
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

VALUES = torch.tensor([3.0, -1, 4, -6, 5, 2, -7, 0.5])


@pytest.mark.parametrize("read", [torch.Tensor.item, float, int, complex, bool, "{:.2f}".format])
def test_reads_see_the_true_value(ranks, read):
    agree(ranks, read, (torch.tensor(3.0), P))
    agree(ranks, lambda x: read(x.sum()), (torch.tensor([1.0, 2, -3, 0, 0, 0, 0, 0]), S(0)))


def test_one_rank_may_print_a_partial_tensor_alone(ranks):
    def job(mesh):
        total = distribute(torch.ones(20000, 8), mesh, [S(1)]).sum(1)
        return repr(total) if mesh.get_rank() == 0 else "", total.full_tensor()

    (text, total), _ = on(ranks, (2,), job)
    assert "4., 4., 4." in text and "Partial" in text and total.eq(8).all()


WRITES = {
    "clamp_": lambda s: s.clamp_(max=0.25),
    "add_": lambda s: s.add_(1),
    "+=": lambda s: operator.iadd(s, 1),
    "**=": lambda s: operator.ipow(s, 2),
    "fill_": lambda s: s.fill_(2),
    "torch.exp_": torch.exp_,
    "inplace=True": lambda s: F.relu(s, inplace=True),
    "by itself": lambda s: s.mul_(s.clone()),
    "floor division": lambda s: s.div_(2, rounding_mode="floor"),
    "copy_": lambda s: s.copy_(torch.ones_like(s)),
    "through a view": lambda s: s.view(2, 1).abs_(),
    "one element": lambda s: s[1].square_(),
    "setitem": lambda s: operator.setitem(s, 0, 7.0),
}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
def test_writes_see_the_true_value_and_reach_aliases(ranks, name, mesh):
    def call(total):
        alias = total.view(1, 2)
        WRITES[name](total)
        return total, alias

    agree(ranks, call, (VALUES[:2], P), mesh=mesh)


@pytest.mark.parametrize("name", ["clamp_", "+=", "**=", "torch.exp_", "inplace=True"])
def test_writes_are_differentiable(ranks, name):
    agree(ranks, lambda x: WRITES[name](x.sum(1)), (leaf(9000, 5), S(1)))


def test_linear_writes_send_nothing(ranks):
    observed = agree(
        ranks, lambda x, y, scale: x.add_(y, alpha=2).mul_(scale).div_(4), (VALUES, P), (VALUES, P), (VALUES, R)
    )
    assert collectives(observed) == 0


def test_asking_for_gradients_is_no_write(ranks):
    assert collectives(agree(ranks, lambda x: x.requires_grad_().detach_().is_leaf, (VALUES, P))) == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_numbers_are_read_in_every_mode(ranks, mode):
    def read(x):
        numbers = x.sum(), x.max(), x.mean(1)[:1], x.argmax()
        return [(each.item(), float(each), int(each), bool(each)) for each in numbers], f"{x.sum():.3f}"

    sweep(ranks, mode()(read), torch.randn(3, 5, dtype=torch.float64))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_casts_to_integers_see_the_true_value(ranks, mode):
    def cast(x):
        return x.sum(1).long(), x.sum(1).to(torch.int16), x.sum(1).type_as(x.argmax()), x.sum(1).bool()

    agree(ranks, mode()(cast), (torch.tensor([[0.75, 0.75, 0.75], [1, -0.5, -0.5]]), S(1)), mesh=(3,))


@pytest.mark.parametrize(
    "cast",
    [Tensor.type_as, Tensor.to, lambda x, like: x.type_as(other=like), lambda x, like: x.to(like, False, copy=True)],
)
@pytest.mark.parametrize("placement", [R, S(0), P], ids=str)
@pytest.mark.parametrize("other", [R, S(0)], ids=str)
def test_a_tensor_that_names_a_dtype_stays_where_it_is(ranks, cast, placement, other):
    x, like = torch.tensor([2.25, -1.5, 4.5, 0.5]), torch.arange(900)
    observed = agree(ranks, torch.inference_mode()(cast), (x, placement), (like, other), mesh=(3,))
    assert collectives(observed) == (placement == P)


SMALL_RESULTS = {
    "sum": lambda x, w: x.sum(1),
    "mean": lambda x, w: x.mean(),
    "norm": lambda x, w: x.detach().norm(),
    "product": lambda x, w: x @ x.T,
    "batched product": lambda x, w: torch.einsum("ak,bk->ab", x, x),
    "loss": lambda x, w: F.mse_loss(x, x.sin()),
    "lookup": lambda x, w: F.embedding(torch.tensor([0, 3]), x.T),
    "gradient": lambda x, w: x * w,
    "fused": meshfold.fuse(lambda x, w: (x * w).sum(1)),
    "slice of a large one": lambda x, w: (x[:1].expand(9000, 7) * w.sum()).sum(1)[5:9],
    "pieces of a large one": lambda x, w: x[:1].expand(9000, 7).sum(1).split([8990, 10])[1],
    "sum of a large one": lambda x, w: x[:1].expand(9000, 7).sum(1).sum(),
}


@pytest.mark.parametrize("name", SMALL_RESULTS)
@pytest.mark.parametrize("mesh", [(3,), (2, 2)])
def test_no_small_result_or_gradient_is_partial(ranks, name, mesh):
    observed = agree(ranks, SMALL_RESULTS[name], (leaf(3, 7), S(1)), (leaf(3, 1), R), mesh=mesh)
    assert not any(each.layout.is_pending for each in observed[0].values.values() if hasattr(each, "layout"))


def test_a_large_sum_stays_partial_and_a_small_view_writes_to_it(ranks):
    def call(x):
        total = x.sum(1)
        total[2:5].clamp_(min=0)
        return total

    assert placements_of(agree(ranks, call, (torch.randn(20_000, 4), S(1)))) == (P,)


@pytest.mark.parametrize("rows", [2, 20_000])
@pytest.mark.parametrize(
    "finish",
    [Tensor.bfloat16, Tensor.half, lambda s: s / 0, lambda s: s * torch.inf, lambda s: s / torch.zeros_like(s.abs())],
)
def test_shares_that_cancel_are_added_up_first(ranks, rows, finish):
    x = torch.tensor([1e5, 3.0, -1e5, 3.0]).repeat(rows, 1)
    agree(ranks, lambda x: finish(x.sum(1)), (x, S(1)))


def test_one_rank_alone_can_use_a_small_result(gloo):
    def job(mesh):
        x = distribute(VALUES.view(2, 4), mesh, [S(1)]).requires_grad_()
        loss, rows = x.mean() + x.square().sum(), x.detach().sum(1)
        if mesh.get_rank():
            return None
        file = io.BytesIO()
        torch.save({"loss": loss.detach()}, file)
        numbers = [loss.item(), float(f"{loss:.4f}"), loss.full_tensor().item(), torch.tensor([loss.detach()]).item()]
        numbers += [
            pickle.loads(pickle.dumps(loss.detach())).item(),
            torch.load(io.BytesIO(file.getvalue()))["loss"].item(),
        ]
        meshfold.disable()
        return [*numbers, loss.item()], rows.to_local().tolist(), "140.3125" in repr(loss)

    assert on(gloo, (3,), job)[0] == ([140.3125] * 7, [0, 0.5], True)


def test_numpy_and_collectives_take_a_small_result(gloo):
    def job(mesh):
        rows = distribute(VALUES.view(2, 4), mesh, [S(1)]).sum(1)
        array, gathered, total = np.asarray(rows).tolist(), [torch.empty(2) for _ in range(4)], rows.clone()
        dist.all_gather(gathered, rows)
        dist.all_gather_into_tensor(joined := torch.empty(8), rows)
        dist.all_reduce(total)
        return array, gathered[3].tolist(), joined[6:].tolist(), (total / 4).tolist()

    assert on(gloo, (4,), job) == [([0, 0.5],) * 4] * 4


@pytest.mark.parametrize(
    "norm",
    [torch._foreach_norm, lambda xs: torch._foreach_powsum(xs, 2), lambda xs: [torch.nn.utils.get_total_norm(xs)]],
)
def test_a_list_of_norms_takes_one_collective(ranks, norm):
    def job(mesh):
        with Meter() as meter:
            found = norm([distribute(VALUES * n, mesh, [S(0)]) for n in range(5)])
        return len(meter.transfers), {each.placements for each in found}

    assert on(ranks, (3,), job) == [(1, {(R,)})] * 3

import operator

import pytest
import torch
import torch.nn.functional as F
from support import P, R, S, agree, collectives, leaf, on, sweep
from torch import Tensor

from meshfold.tools.shards import distribute

VALUES = torch.tensor([3.0, -1, 4, -6, 5, 2, -7, 0.5])


@pytest.mark.parametrize("read", [torch.Tensor.item, float, int, complex, bool, "{:.2f}".format])
def test_reads_see_the_true_value(ranks, read):
    agree(ranks, lambda x: read(x.sum()), (torch.tensor([1.0, 2, -3, 0, 0, 0, 0, 0]), S(0)))


def test_printing_shows_the_true_value(ranks):
    def job(mesh):
        total = distribute(VALUES, mesh, [S(0)]).sum()
        return repr(total), str(total), f"{total}", total.placements

    for *texts, placements in on(ranks, (4,), job):
        assert all("local_tensor=0.5," in text for text in texts)
        assert placements == (P,)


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
    def call(x):
        total = x.sum(1)
        alias = total.view(1, 2)
        WRITES[name](total)
        return total, alias

    agree(ranks, call, (VALUES.view(2, 4), S(1)), mesh=mesh)


@pytest.mark.parametrize("name", ["clamp_", "+=", "**=", "torch.exp_", "inplace=True"])
def test_writes_are_differentiable(ranks, name):
    agree(ranks, lambda x: WRITES[name](x.sum(1)), (leaf(6, 5), S(1)))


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

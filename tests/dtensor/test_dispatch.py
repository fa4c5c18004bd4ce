"""Ops that have no declaration, and those that composites and autograd call."""

import pytest
import torch
import torch.nn.functional as F
from processes import output_of
from support import P, R, S, agree, collectives, fail_alike, leaf, may_gather, on, placements_of, sent, sweep
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

FREE = {
    "logsigmoid": F.logsigmoid,
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "softshrink": F.softshrink,
    "heaviside": lambda x: x.detach().heaviside(x.detach()),
    "squeeze_copy": lambda x: torch.squeeze_copy(x[:, :, None]),
}


@pytest.mark.parametrize("name", FREE)
def test_pointwise_ops_send_nothing(ranks, name):
    for placement in (S(0), S(1), R):
        assert sent(agree(ranks, FREE[name], (leaf(3, 9), placement))) == 0


@pytest.mark.parametrize(
    "function",
    [torch.count_nonzero, torch.trapezoid, lambda x: torch.dist(x, x.flip(0)), lambda x: F.softmin(x, 1)[:, -1]],
    ids=["count_nonzero", "trapezoid", "dist", "softmin"],
)
def test_composites_reach_the_declared_ops(ranks, function):
    x = leaf(2, 4001)
    assert sent(agree(ranks, function, (x, S(1)))) < x.nbytes / 20


SHORT = {
    "squeeze": lambda x: x[-1:].squeeze(0),
    "expand": lambda x: x[:1].expand(5, -1) * 1,
    "in place": lambda x: x[:2].clone().add_(x.sum(0)),
    "aminmax": lambda x: x.detach()[1:5].aminmax(dim=0),
    "einsum": lambda x: torch.einsum("ij,ik->jk", x[1:5], x[1:5]),
    "tensordot": lambda x: torch.tensordot(x[1:5], x[1:5], ([0], [0])),
    "kron": lambda x: torch.kron(x[1:5], x[:2]),
    "squeeze_copy": lambda x: torch.squeeze_copy(x[:3, :1]),
}


@may_gather
@pytest.mark.parametrize("name", SHORT)
def test_short_and_empty_shards_reach_any_op(ranks, name):
    sweep(ranks, SHORT[name], leaf(6, 4), meshes=[(3,)])


def histogram(x):
    return x.histogram(3).hist


def test_the_last_resort_warns(ranks):
    with pytest.warns(meshfold.GatherWarning, match=r"histogram of float64\[7, 7\] needs dim 0 whole"):
        assert collectives(agree(ranks, histogram, (leaf(7, 7).detach(), S(0)))) == 1


def test_the_last_resort_is_refused_in_strict_mode_before_anything_is_sent(ranks):
    def job(mesh):
        x = distribute(torch.ones(5, 5), mesh, [S(0)])
        with Meter() as meter, pytest.raises(meshfold.GatherError, match="histogram"):
            histogram(x)
        with pytest.raises(RuntimeError, match=r"broadcast|must match") as bad_argument:
            x.heaviside(x[:, :3])
        return meter.sent, bad_argument.type

    with meshfold.enabled(strict=True):
        assert on(ranks, (3,), job) == [(0, RuntimeError)] * 3


@pytest.mark.parametrize("function", [histogram, torch.nonzero, torch.unique, lambda x: x[x > 0], torch.Tensor.tolist])
def test_any_op_on_replicated_operands_just_runs(ranks, function):
    assert sent(agree(ranks, function, (leaf(3, 3).detach(), R))) == 0


@may_gather
def test_python_values(ranks):
    def values(x):
        return x.tolist(), x.numpy().tolist(), torch.equal(x, x), x.allclose(x + 1), x.max().item()

    sweep(ranks, values, torch.arange(6).view(2, 3).double() * 8, meshes=[(4,)])


COMPLEX_NUMBERS = {
    "power of a real tensor": (lambda x: x.abs() ** 1j, torch.float64),
    "comparison": (lambda x: x == 1j, torch.complex128),
    "fill": (lambda x: x.masked_fill(x.real > 0, value=2j), torch.complex128),
    "in a derivative": (torch.angle, torch.complex128),
}


@pytest.mark.parametrize("name", COMPLEX_NUMBERS)
def test_a_complex_number_among_the_arguments(ranks, name):
    call, dtype = COMPLEX_NUMBERS[name]
    agree(ranks, call, (leaf(3, 5, dtype=dtype), S(1)), mesh=(2,))


def test_a_shape_that_depends_on_values(ranks):
    assert placements_of(agree(ranks, F.one_hot, (torch.arange(3), S(0)), mesh=(3,))) == (S(0),)


def test_a_plain_tensor_that_the_op_makes_is_no_mixing(ranks):
    sweep(ranks, lambda x: torch.block_diag(x, x), leaf(2, 3), meshes=[(1,)])
    agree(ranks, lambda x: x.chunk(3, 1)[1], (leaf(4, 6), S(0)))

    def job(mesh):
        with pytest.raises(RuntimeError, match=r"got mixed torch\.Tensor and DTensor") as caught:
            distribute(torch.ones(4), mesh, [S(0)]) + torch.ones(4)
        return caught.type

    assert on(ranks, (2,), job) == [RuntimeError] * 2


def test_a_write_of_sharded_data_to_a_replicated_tensor(ranks):
    def fill(x, mask):
        return x.masked_fill_(mask, torch.tensor(7.0, device=x.device)), x.sum()

    assert placements_of(agree(ranks, fill, (torch.randn(6), R), (torch.arange(6) > 3, S(0)), mesh=(3,))) == (R,)


IN_PLACE_VIEWS = [("squeeze_",), ("t_",), ("transpose_", 0, 1), ("unsqueeze_", 0), ("squeeze_", 1)]


@pytest.mark.parametrize("call", IN_PLACE_VIEWS, ids=str)
def test_in_place_views(ranks, call):
    def change(x):
        x = x.clone()
        view = x.detach()[1:]
        getattr(x, call[0])(*call[1:])
        return x.mul_(2), view

    sweep(ranks, change, leaf(6, 1), meshes=[(3,)])


def test_out_is_resized(ranks):
    def into(x):
        return torch.add(x, 1, out=x.new_empty(0)), torch.cumsum(x, 0, out=x.new_empty(0))

    assert sent(agree(ranks, into, (torch.randn(7, 2), S(1)), mesh=(2,))) == 0


def test_a_bad_write_raises_on_all_ranks(ranks):
    fail_alike(ranks, RuntimeError, lambda x, y: x.add_(y), (torch.arange(3), R), (torch.ones(3), S(0)))
    fail_alike(ranks, RuntimeError, lambda x, y: x.add_(y), (torch.ones(1), S(0)), (torch.ones(3), S(0)))


@pytest.mark.parametrize("term", [lambda bias: bias, lambda _: 2.5], ids=["tensor", "number"])
def test_adding_to_a_pending_sum_sends_nothing(ranks, term):
    placed = (torch.randn(6000, 8), S(1)), (torch.randn(8, 3), S(0)), (torch.randn(3), R)
    observed = agree(ranks, lambda x, w, bias: (x @ w).add_(term(bias)), *placed)
    assert (sent(observed), placements_of(observed)) == (0, (P,))


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_plain_and_sharded_gradients_on_two_meshes(gloo, foreach):
    gradients = [torch.randn(5), torch.randn(3, 2), torch.randn(7), torch.randn(4, 4)]

    def clipped(gradients):
        parameters = [torch.nn.Parameter(torch.zeros_like(each)) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        results = torch.nn.utils.clip_grad_norm_(parameters, 1, foreach=foreach), *(x.grad for x in parameters)
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in results]

    def job(mesh):
        rows, columns = (type(mesh).from_group(mesh.get_group(n), "cpu") for n in range(2))
        a, b, c, d = gradients
        return clipped(
            [a, distribute(b, rows, [S(0)]), distribute(c, columns, [S(0)]), distribute(d, mesh, [S(0), S(1)])]
        )

    for found in on(gloo, (2, 2), job):
        torch.testing.assert_close(found, clipped(gradients))


def test_a_gather_of_nested_uneven_shards_on_a_flattened_mesh(gloo):
    x = torch.randn(5, 3)

    def job(_):
        mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        mesh._flatten()
        return distribute(x, mesh, [S(0), S(0)]).cumsum(0).full_tensor()

    torch.testing.assert_close(on(gloo, (2, 2), job), [x.cumsum(0)] * 4)


def test_shards_of_other_sizes_than_the_placement_implies_are_refused(ranks):
    def job(mesh):
        local = torch.randn(4, [512, 489][mesh.get_local_rank()], device=mesh.device_type)
        logits = DTensor.from_local(local, mesh, [S(1)], shape=torch.Size([4, 1001]), stride=(1001, 1))
        with pytest.raises(ValueError, match=r"this rank should hold \[4, 50[01]\]") as caught:
            F.cross_entropy(logits, torch.arange(4, device=mesh.device_type))
        return caught.type

    assert on(ranks, (2,), job) == [ValueError] * 2


def test_ranks_that_pytorch_simulates_in_one_process_stay_with_stock():
    code = """
import torch, meshfold
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
torch.distributed.init_process_group("fake", rank=0, world_size=2)
meshfold.enable()
x = torch.randn(4, 6)
with LocalTensorMode(2):
    sharded = distribute_tensor(x, init_device_mesh("cpu", (2,)), [Shard(1)])
    found = [f(sharded).full_tensor().reconcile() for f in (torch.sum, lambda x: x.softmax(1), lambda x: x[:, 1:])]
torch.testing.assert_close(found, [x.sum(), x.softmax(1), x[:, 1:]])
"""
    output_of("-c", code)


def test_a_flattened_shard_can_be_gathered_after_an_op_of_dtensors_own(ranks):
    x = torch.randn(2, 6, 5)
    found = on(ranks, (2,), lambda mesh: (distribute(x, mesh, [S(1)]).flatten(0, 1).detach() * 2).full_tensor())
    torch.testing.assert_close(found, [x.flatten(0, 1) * 2] * 2)

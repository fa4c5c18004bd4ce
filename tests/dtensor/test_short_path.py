"""Ops that need no other rank stay out of DTensor's dispatcher, and keep PyTorch's meaning."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import R, S, Strided, agree, fail_alike, leaf, on
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import meshfold
from meshfold.dtensor import torch_function
from meshfold.dtensor.boundary import communicator, layout_on
from meshfold.dtensor.dispatch import table
from meshfold.dtensor.plain import equality
from meshfold.mesh.comm import reshard
from meshfold.tools.shards import distribute


@pytest.fixture
def plain(_threads):
    with meshfold.enabled(replicate_plain=True):
        yield _threads


def counting(monkeypatch, owner, name):
    calls, stock = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or stock(*args))
    return calls


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.randn(4)), nn.Linear(4, 8)

    def forward(self, x):
        x = self.scale * (x * x.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt())
        h = self.inner(x).view(2, -1, 2, 4).transpose(1, 2)
        h = h * torch.arange(x.shape[1]).cos()[:, None] + torch.cat([-h[..., 2:], h[..., :2]], -1)
        return (F.silu(h).transpose(1, 2).flatten(2) * self.inner(x)).relu_()


@pytest.mark.parametrize("length", [12, 13])
def test_a_repeated_step_asks_no_dispatcher_even_while_a_piece_is_alive(gloo, length):
    def job(mesh):
        model, x = meshfold.shard_input(Layer(), mesh, {0: 1}), torch.ones(2, length, 4)
        piece = distribute(x, mesh, [S(1)])[:, 1:]
        gradient = torch.ones_like(model(x))
        model(x).backward(gradient)
        with pytest.MonkeyPatch.context() as patch:
            asked, careful = counting(patch, table, "_answer"), counting(patch, torch_function, "_with_care")
            model(x).backward(gradient)
        del piece
        return [str(each[1]) for each in asked], {each[0].__name__ for each in careful}

    assert on(gloo, (2,), job) == [([], {"backward", "relu_"})] * 2


def test_numbers_that_keep_changing_need_no_new_steps(ranks, monkeypatch):
    def job(mesh):
        x = distribute(torch.ones(4, 3), mesh, [S(0)])
        return [(x * (n + 0.5)).add_(x, alpha=n).full_tensor()[0, 0].item() for n in range(20)]

    asked = counting(monkeypatch, table, "_answer")
    assert on(ranks, (2,), job) == [[2 * n + 0.5 for n in range(20)]] * 2
    assert len(asked) < 10


def test_calls_that_differ_only_in_a_type_or_a_missing_tensor_do_not_share_a_step(ranks):
    def call(x, bound):
        clamped = x.clamp(bound, None), x.clamp(None, bound), x.clamp(x.roll(1, 0)[:], bound)
        return x * 2, x * 2.0, x * True, x.sum(1, True), x.sum(1, False), x.view(-1, 2, 3), x.view(-1, 3, 2), *clamped

    agree(ranks, call, (torch.arange(48).view(8, 6) % 7, S(0)), (torch.full((8, 6), 3), R), mesh=(3,))


def test_views_of_an_ordinary_tensor_in_inference_mode(ranks):
    def call(x):
        with torch.inference_mode():
            views = [[x.t(), x[:, 1:], x.view(-1, 2, 2), *x.split(2, 1), x.diagonal(), x[1:]] for _ in range(2)]
            views[1][1].add_(1)
        return [each.is_inference() for each in views[0] + views[1]], *(each.clone() for each in views[0])

    agree(ranks, call, (torch.randn(6, 4), S(0)), mesh=(2,))


LAYOUTS = {
    "even": ((2,), (2, 6, 4), [S(1)]),
    "an empty shard": ((4,), (5, 4), [S(0)]),
    "strided": ((2,), (12, 4), [Strided(0, 2)]),
    "two mesh dims": ((2, 2), (3, 5, 4), [S(0), S(1)]),
    "partly replicated": ((2, 2), (2, 6, 4), [R, S(1)]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_linear_with_plain_weights_to_the_second_order(plain, name):
    mesh, shape, placements = LAYOUTS[name]

    def call(x, weight, bias):
        return (
            F.linear(x, weight, bias).tanh(),
            F.linear(x.detach(), weight),
            F.linear(x, weight.detach(), bias).relu_(),
        )

    agree(plain, call, (leaf(*shape), placements), (leaf(3, 4), None), (leaf(3), None), mesh=mesh, order=2)


@pytest.mark.parametrize("name", LAYOUTS)
def test_joins_along_a_whole_dim_of_any_number_and_width_of_parts(ranks, name):
    mesh, shape, placements = LAYOUTS[name]

    def call(x, y):
        alike = torch.cat([x, y], -1), torch.cat((y, x, y[..., :2]), x.ndim - 1), torch.cat([x], -1).mul_(2)
        return *alike, torch.cat([x, y], 0), torch.cat([x, y.float()], -1), torch.cat([x, y[..., :1]], dim=-1)

    agree(ranks, call, (leaf(*shape), placements), (leaf(*shape), placements), mesh=mesh, order=2)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 3, 5), (1, 3, 3, 1), (2, 3, 1, 2)])
def test_a_join_has_the_memory_format_of_one_process(ranks, shape):
    def call(x):
        last = x.clone(memory_format=torch.channels_last)
        joined = [torch.cat(parts, 1) for parts in ([last, last], [last, x], [x, x], [x.mT.contiguous().mT, last])]
        formats = [each.is_contiguous(memory_format=torch.channels_last) for each in joined]
        return formats, [each.is_contiguous() for each in joined], *(each.flatten(0, 1) for each in joined)

    agree(ranks, call, (torch.randn(shape), S(2)), mesh=(2,))


@pytest.mark.parametrize("shape", [(3,), (2, 3, 4), (2, 3, 1), (2, 3, 4, 5), (1, 3, 3, 1), (2, 2, 1, 2)])
def test_a_stack_along_any_dim_has_the_memory_format_of_one_process(ranks, shape):
    def call(x):
        last, dims = x.movedim(0, -1).contiguous().movedim(-1, 0), range(-1, x.ndim + 1)
        stacks = [torch.stack(parts, dim) for parts in ([x, x], [last, last], [last, x], [x]) for dim in dims]
        return [each.is_contiguous() for each in stacks], *stacks

    agree(ranks, call, (leaf(*shape), S(min(len(shape) - 1, 1))), mesh=(2,))


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_a_join_refuses_parts_that_do_not_fit(ranks, join):
    parts = (torch.randn(5, 4), S(0)), (torch.randn(6, 4), S(0))
    fail_alike(ranks, RuntimeError, lambda *parts: join(parts, 1), *parts, mesh=(2,))


def test_linear_under_autocast_and_with_bad_operands(plain):
    def call(x, weight, bias):
        with torch.autocast("cpu"):
            return F.linear(x, weight, bias), F.linear(x.double(), weight.double())

    x, weight, bias = (leaf(*shape, dtype=torch.float32) for shape in ((2, 6, 4), (3, 4), (3,)))
    agree(plain, call, (x, S(1)), (weight, None), (bias, None), mesh=(2,))
    for bad in leaf(3, 5, dtype=torch.float32), leaf(3, 4):
        fail_alike(plain, RuntimeError, F.linear, (x, S(1)), (bad, None), mesh=(2,))


@pytest.mark.parametrize("written", range(3))
@pytest.mark.parametrize("is_frozen", [False, True])
def test_linear_objects_to_the_same_writes_as_one_process(plain, written, is_frozen):
    def call(x, weight):
        tensors = [x * 1, weight.detach() * 1 if is_frozen else weight * 1]
        tensors.append(F.linear(*tensors))
        tensors[written].mul_(2)
        try:
            return torch.autograd.grad(tensors[2].sum(), x)[0]
        except RuntimeError as error:
            return "inplace operation" in str(error)

    agree(plain, call, (leaf(2, 6, 4), S(1)), (leaf(3, 4), None), mesh=(2,))


@pytest.mark.parametrize("how", ["checkpoint", "inputs only"])
def test_linear_does_no_more_work_than_one_process(plain, how):
    def flops(x, first, second):
        def region(x):
            return F.linear(F.linear(x, first).tanh(), second)

        with FlopCounterMode(display=False) as counter:
            if how == "checkpoint":
                checkpoint(region, x, use_reentrant=False).sum().backward()
            else:
                region(x).sum().backward(inputs=[x])
        return counter.get_total_flops()

    x, weights = leaf(2, 6, 4), (leaf(5, 4), leaf(3, 5))
    found = on(plain, (2,), lambda mesh: flops(distribute(x.detach(), mesh, [S(1)]).requires_grad_(), *weights))
    assert sum(found) == flops(x, *weights)


def test_a_weight_is_compared_once_in_each_forward_unless_it_is_written_to(gloo):
    class Loop(nn.Linear):
        def forward(self, x, spoils):
            for n in range(5):
                if n == 3 and spoils:
                    with torch.no_grad():
                        self.weight.add_(dist.get_rank())
                x = super().forward(x)
            return x.sum()

    def job(mesh):
        model, x = meshfold.shard_input(Loop(4, 4, bias=False), mesh, {0: 1}), torch.ones(1, 6, 4)
        with pytest.MonkeyPatch.context() as patch:
            sketches = counting(patch, equality, "sketch_of")
            model(x, False), model(x, False)
        with pytest.raises(ValueError, match="linear got a plain tensor"):
            model(x, True)
        return sum(each[0] is model.weight for each in sketches)

    assert on(gloo, (2,), job) == [2, 2]


def test_a_prepared_all_to_all_moves_what_the_general_one_does(_threads):
    def job(mesh):
        comm, swaps = communicator(mesh), 0
        for shape in (3, 6, 3), (7, 6, 3), (6, 4, 3), (2, 3, 6), (3, 0, 2), (4, 5, 3):
            whole = torch.arange(torch.Size(shape).numel(), dtype=torch.int16).view(shape)
            for old, new in itertools.permutations(range(3), 2):
                source, target = (layout_on(mesh, shape, whole.dtype, [S(dim)]) for dim in (old, new))
                move = reshard.mover(source, target, comm, any_strides=True)
                before, after = (distribute(whole, mesh, [S(dim)]).to_local() for dim in (old, new))
                assert torch.equal(move(before), after), (shape, old, new)
                swaps += isinstance(move, reshard._Swap)
        return swaps

    assert min(on(_threads, (3,), job)) > 20


def test_stock_dtensor_has_its_own_dispatcher_back_after_disable(_threads):
    before = dict(DTensor._op_dispatcher._custom_op_handlers)
    with meshfold.enabled():
        on(_threads, (2,), lambda mesh: distribute(torch.ones(4, 2), mesh, [S(0)]).neg().t())
        assert torch.ops.aten.neg.default in DTensor._op_dispatcher._custom_op_handlers
    assert DTensor._op_dispatcher._custom_op_handlers.keys() <= before.keys() | set(table.propagation._own_handlers)

"""Spellings, modes and bad input."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from core_cases import CORE
from support import P, R, S, agree, collectives, fail_alike, leaf, on, sent
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from meshfold.tools.shards import distribute

aten = torch.ops.aten

SPELLINGS = [
    lambda x, y: torch.sum(input=x, axis=1, keepdims=True),
    lambda x, y: x.sum([]),
    lambda x, y: x.mean(dim=None, dtype=torch.float32),
    lambda x, y: x.mean(np.int64(1)),
    lambda x, y: x.mean(torch.Size([0, 1])),
    lambda x, y: x.amax(dim=[1, -2]),
    lambda x, y: x.max(dim=1, keepdim=True).indices,
    lambda x, y: torch.min(x, axis=-1).values,
    lambda x, y: torch.max(x, x * 2).mean(1),
    lambda x, y: torch.var(x, 1, False, True),
    lambda x, y: torch.std(x, unbiased=False),
    lambda x, y: x.var(dim=1, correction=7),
    lambda x, y: torch.special.logsumexp(x, 1),
    lambda x, y: torch.special.softmax(x, 1),
    lambda x, y: torch.special.log_softmax(x, dim=1),
    lambda x, y: torch.softmax(x, 1, torch.float32),
    lambda x, y: F.softmin(x, dim=1),
    lambda x, y: F.log_softmax(x, 1, dtype=torch.float32),
    lambda x, y: nn.Softmax(-1)(x),
    lambda x, y: nn.LogSoftmax(dim=1)(x),
    lambda x, y: torch.topk(x, k=2, dim=-1, sorted=True).values,
    lambda x, y: x.topk(torch.tensor(2)),
    lambda x, y: torch.gather(x, dim=1, index=y[:, None]),
    lambda x, y: x.gather(-1, y[:, None].int()),
    lambda x, y: nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=0)(x, y),
    lambda x, y: nn.NLLLoss(reduction="sum")(x, y),
    lambda x, y: F.cross_entropy(input=x, target=y, reduce=False),
    lambda x, y: aten.sum.dim_IntList(x, [1]),
    lambda x, y: aten.var.correction(self=x, dim=[1], correction=0),
    lambda x, y: aten.max.dim(x, 1),
    lambda x, y: aten.logsumexp(x, [1]),
    lambda x, y: aten._log_softmax.default(x, 1, False),
    lambda x, y: aten.cross_entropy_loss(x, y),
]


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("call", SPELLINGS)
def test_spelling(ranks, call):
    observed = agree(ranks, call, (leaf(3, 1001), S(1)), (torch.tensor([0, 1000, 7]), R))
    assert sent(observed) < 2000


WITH_OUT = {
    "sum": (lambda x, out: torch.sum(x, 1, out=out), torch.float32),
    "wider_sum": (lambda x, out: torch.sum(x, 1, out=out), torch.float64),
    "var": (lambda x, out: torch.var(x, 1, out=out), torch.float32),
    "argmax": (lambda x, out: torch.argmax(x, 1, out=out), torch.int64),
    "aten": (lambda x, out: aten.amax.out(x, [1], out=out), torch.float32),
    "none": (lambda x, out: torch.mean(x, 1, out=None), torch.float32),
}


@pytest.mark.parametrize("name", WITH_OUT)
@pytest.mark.parametrize("placement", [R, S(0), P], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_out(ranks, name, placement, dim):
    call, dtype = WITH_OUT[name]
    agree(ranks, call, (torch.randn(5, 7), S(dim)), (torch.ones(5, dtype=dtype), placement), slack=1e3)


def test_out_pair(ranks):
    def call(x, values, indices):
        result = torch.max(x, 1, out=(values, indices))
        assert result.values is values
        return result

    agree(ranks, call, (torch.randn(5, 7), S(1)), (torch.ones(5), S(0)), (torch.ones(5).long(), R))


def test_a_plain_out_is_refused(ranks):
    def job(mesh):
        with pytest.raises(RuntimeError, match="out= to be a DTensor"):
            torch.sum(distribute(torch.ones(5, 7), mesh, [S(1)]), 1, out=torch.ones(5))

    on(ranks, (2,), job)


MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["sum", "var", "softmax", "max_dim", "gather", "nll_loss", "cross_entropy_weighted"])
def test_modes(ranks, mode, name):
    def call(*args):
        with MODES[mode]():
            return CORE[name].call(*args)

    x, *others = (
        x.detach().bfloat16().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for x in CORE[name].build(9)
    )
    assert collectives(agree(ranks, call, (x, S(1)), *((other, R) for other in others))) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_ops(ranks, reentrant):
    def step(x):
        x = x.requires_grad_()
        checkpoint(lambda x: x.softmax(1).var(1), x, use_reentrant=reentrant).mean().backward()
        return x.grad

    assert sent(agree(ranks, step, (torch.randn(3, 2003 + reentrant).double(), S(1)))) < 5000


@pytest.mark.parametrize("dim", [0, 1])
def test_saved_tensors_can_be_offloaded(ranks, dim):
    def call(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.detach().clone(), lambda saved: saved):
            return x.softmax(1)

    assert collectives(agree(ranks, call, (leaf(3, 2005), S(dim)))) == dim


def test_gradients_accumulate(ranks):
    def step(x):
        x = x.requires_grad_()
        for loss in (x.sum(), x.mean(), x.amax()):
            loss.backward()
        return x.grad

    agree(ranks, step, (torch.randn(3, 5), S(1)))


@pytest.mark.parametrize("dim", [0, 1])
def test_writing_to_what_backward_needs_raises(ranks, dim):
    def written_output(x):
        y = x.softmax(1)
        return y.mul_(2)

    def written_and_dropped(x):
        y = x.softmax(1)
        total = y.mean(0)
        y.detach().T.mul_(2)
        return total

    def written_input(x):
        hidden = x * 1
        y = hidden.var(1)
        hidden.add_(1)
        return y

    def harmless(x):
        hidden = x * 1
        y = hidden.mean(1)
        hidden.add_(1)
        return y.mul_(2)

    fail_alike(ranks, RuntimeError, written_output, (leaf(4, 5), S(dim)))
    fail_alike(ranks, RuntimeError, written_and_dropped, (leaf(4, 5), S(dim)))
    fail_alike(ranks, RuntimeError, written_input, (leaf(4, 5), S(dim)))
    agree(ranks, harmless, (leaf(4, 5), S(dim)))


BAD = [
    (IndexError, lambda x, y: x.sum(2)),
    (RuntimeError, lambda x, y: x.sum((1, -1))),
    (TypeError, lambda x, y: (x.sum(1), x.sum(1.0))),
    (RuntimeError, lambda x, y: x.long().mean(1)),
    (RuntimeError, lambda x, y: x.long().var(1)),
    (NotImplementedError, lambda x, y: x.long().softmax(1)),
    (RuntimeError, lambda x, y: x.topk(8)),
    (RuntimeError, lambda x, y: x.topk(-1)),
    (RuntimeError, lambda x, y: (x > 0).argmax()),
    (RuntimeError, lambda x, y: x.gather(1, y)),
    (RuntimeError, lambda x, y: x.gather(1, y[:, None].float())),
    (RuntimeError, lambda x, y: x.gather(1, (y + 1)[:, None])),
    (RuntimeError, lambda x, y: x.gather(1, (y - 1)[:, None])),
    (IndexError, lambda x, y: F.cross_entropy(x, y + 1)),
    (IndexError, lambda x, y: F.cross_entropy(x, y - 1, reduction="none")),
    (IndexError, lambda x, y: F.nll_loss(x, y + 1, reduction="sum")),
    (ValueError, lambda x, y: F.cross_entropy(x.T, y)),
    (ValueError, lambda x, y: F.cross_entropy(x, y, reduction="median")),
    (RuntimeError, lambda x, y: F.cross_entropy(x, y.int())),
    (RuntimeError, lambda x, y: F.cross_entropy(x, y, label_smoothing=1.5)),
    (RuntimeError, lambda x, y: F.cross_entropy(x, y, torch.ones(3, dtype=x.dtype))),
    (RuntimeError, lambda x, y: F.cross_entropy(x, x, ignore_index=0)),
    (RuntimeError, lambda x, y: torch.sum(x, 1, out=x.sum(1).detach())),
]


@pytest.mark.parametrize(("error", "call"), BAD)
@pytest.mark.parametrize(("of_x", "of_y"), [(S(1), R), (S(0), S(0)), (S(0), R)], ids=str)
def test_bad_input_raises_on_every_rank(ranks, error, call, of_x, of_y):
    fail_alike(ranks, error, call, (leaf(5, 7), of_x), (torch.tensor([0, 1, 2, 3, 6]), of_y))


def test_an_extreme_of_nothing_raises(ranks):
    fail_alike(ranks, IndexError, lambda x: x.amax(1), (torch.ones(3, 0), S(1)))
    fail_alike(ranks, RuntimeError, torch.max, (torch.ones(3, 0), S(0)))


def test_errors_name_the_real_sizes(ranks):
    def job(mesh):
        with pytest.raises(ValueError, match=r"\(40\).*\(33\)"):
            F.cross_entropy(distribute(torch.ones(40, 70), mesh, [S(1)]), torch.zeros(33).long())

    on(ranks, (2,), job)


def test_operands_sharded_on_two_meshes_are_refused(ranks):
    def job(mesh):
        row, column = (type(mesh).from_group(mesh.get_group(dim), "cpu") for dim in (0, 1))
        x, labels = distribute(torch.ones(4, 6), row, [S(1)]), torch.zeros(4).long()
        torch.testing.assert_close(
            F.cross_entropy(x, distribute(labels, column, [R])).item(), math.log(6), atol=1e-6, rtol=0
        )
        with pytest.raises(ValueError, match="one mesh"):
            F.cross_entropy(x, distribute(labels, column, [S(0)]))

    on(ranks, (2, 2), job)


def test_meta_tensors(ranks):
    def job(mesh):
        x = DTensor.from_local(torch.empty(4, 3, device="meta"), mesh, [S(1)])
        return x.softmax(1).shape, x.argmax(1).dtype

    assert on(ranks, (2,), job) == [((4, 6), torch.int64)] * 2


def test_results_are_bitwise_equal_across_ranks_runs_and_thread_counts(gloo):
    x = torch.randn(2, 400_003)

    def job(mesh):
        sharded, results = distribute(x, mesh, [S(1)]), []
        for threads in (2, 3, 1):
            torch.set_num_threads(threads)
            results.append(torch.cat([op(sharded, 1).full_tensor() for op in (torch.var, torch.logsumexp, torch.mean)]))
        return results

    first, *others = (result for results in on(gloo, (3,), job) for result in results)
    assert all(torch.equal(first, other) for other in others)

"""Ranks that disagree get an error on all of them, and what one rank does on the side is no disagreement."""

import re
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import R, S, on
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import meshfold
from meshfold.mesh.comm.agreement import ledger, watchdog
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

A_LINE_HERE = re.compile(r" at \S*(test_agreement\.py|<dynamic-code>):\d+")  # cloudpickle renames some of them


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sharded(mesh, x=None):
    return distribute(noise(4, 12) if x is None else x, mesh, [S(1)] * mesh.ndim)


def errors(ranks, shape, script, **options):
    """What `script(mesh, is_odd_one)` raises on each rank. Afterwards the ranks must still be able to work."""

    def job(mesh):
        with meshfold.enabled(**{"replicate_plain": True} | options):
            with pytest.raises((RuntimeError, ValueError, IndexError)) as raised:
                script(mesh, mesh.get_rank() == mesh.size() - 1)
            assert sharded(mesh).amax().item() == noise(4, 12).amax().item()
        return type(raised.value), str(raised.value)

    return on(ranks, shape, job)


def changed(x, is_changed):
    x = x.clone()
    x.view(-1)[x.numel() // 3] += is_changed
    return x


def weight(odd):
    return changed(noise(12), odd).requires_grad_()


def written_behind_autograd(mesh, odd):
    w = noise(100_000, 1).requires_grad_()
    (sharded(mesh, torch.ones(1, 4)) * w).sum().backward()
    w.data[7] += odd
    (sharded(mesh, torch.ones(1, 4)) * w).sum()


def beside_a_row(mesh, odd):
    return sharded(mesh).amax(0) * weight(odd)


def compiled_loss(mesh, odd):
    return torch.compile(lambda x, w: (x * w.exp()).sum(), backend="aot_eager")(sharded(mesh), weight(odd))


def compiled_checkpoint(mesh, odd):
    def loss(x, w):
        return checkpoint(lambda x, w: x * w.exp(), x, w.sin(), use_reentrant=False).sum()

    return torch.compile(loss, backend="aot_eager")(sharded(mesh), weight(odd))


PLAIN = {
    "a sum": ("mul", lambda mesh, odd: (sharded(mesh) * weight(odd)).sum()),
    "a gather": ("mul", lambda mesh, odd: (sharded(mesh) * weight(odd)).full_tensor()),
    "a shard": ("mul", lambda mesh, odd: (sharded(mesh) * weight(odd)).to_local()),
    "a print": ("mul", lambda mesh, odd: repr(sharded(mesh) * weight(odd))),
    "a backward alone": (
        "mul",
        lambda mesh, odd: (sharded(mesh).requires_grad_() * weight(odd).detach()).backward(sharded(mesh)),
    ),
    "a number": ("div", lambda mesh, odd: (sharded(mesh) / torch.tensor(2.0 + odd)).sum()),
    "one of many": ("mul", lambda mesh, odd: (sharded(mesh)[..., None] * changed(noise(200_000), odd / 100)).sum()),
    "labels": ("cross_entropy", lambda mesh, odd: F.cross_entropy(sharded(mesh), changed(torch.arange(4), odd))),
    "a mask": ("masked_fill", lambda mesh, odd: sharded(mesh).masked_fill(torch.arange(12) < 3 + odd, 0).amax()),
    "a target": ("add_", lambda mesh, odd: changed(noise(4, 12), odd).add_(sharded(mesh))),
    "a write that no version counts": ("mul", written_behind_autograd),
    "a read of a replicated result": ("mul", lambda mesh, odd: beside_a_row(mesh, odd).relu().sum().item()),
    "a replicated result as a whole": ("mul", lambda mesh, odd: beside_a_row(mesh, odd).full_tensor()),
    "a backward of a replicated result": ("mul", lambda mesh, odd: beside_a_row(mesh, odd).sum().backward()),
    "a replicated result beside shards": ("mul", lambda mesh, odd: (beside_a_row(mesh, odd) + sharded(mesh)).sum()),
    "a fused function": ("", lambda mesh, odd: meshfold.fuse(lambda x, w: (x * w).sum())(sharded(mesh), weight(odd))),
    "a compiled function": ("mul", lambda mesh, odd: compiled_loss(mesh, odd).item()),
    "a compiled backward": ("mul", lambda mesh, odd: compiled_loss(mesh, odd).backward()),
    "a compiled checkpoint": ("mul", lambda mesh, odd: compiled_checkpoint(mesh, odd).item()),
    "a transform": ("mul", lambda mesh, odd: torch.func.grad(lambda w, x: (x * w).sum())(weight(odd), sharded(mesh))),
}
ON_TWO_MESH_DIMS = ["a sum", "a print", "one of many", "a target", "a replicated result as a whole", "a fused function"]


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize(
    ("name", "shape"), [*((name, (3,)) for name in PLAIN), *((name, (2, 2)) for name in ON_TWO_MESH_DIMS)]
)
def test_a_plain_operand_that_differs_raises_on_every_rank(gloo, name, shape):
    op, script = PLAIN[name]
    for kind, message in errors(gloo, shape, script):
        assert kind is ValueError and op in message and "got a plain tensor" in message and A_LINE_HERE.search(message)


@pytest.mark.parametrize("name", ["a number", "labels"])
def test_that_needs_no_option(gloo, name):
    assert {kind for kind, _ in errors(gloo, (2,), PLAIN[name][1], replicate_plain=False)} == {ValueError}


@pytest.mark.parametrize("script", [lambda mesh, odd: sharded(mesh) * weight(odd), beside_a_row])
def test_check_plain_raises_at_the_call(gloo, script):
    for kind, message in errors(gloo, (2, 2), script, check_plain=True):
        assert kind is ValueError and "mul got a plain tensor, float32[12]" in message


def test_switching_off_compares_what_is_open(gloo):
    def job(mesh):
        with meshfold.enabled(replicate_plain=True), pytest.raises(ValueError, match="mul got a plain tensor"):
            sharded(mesh) * weight(mesh.get_rank())
            meshfold.disable()

    on(gloo, (2,), job)


def test_a_long_chain_of_replicated_calls_forgets_no_operand(gloo):
    def script(mesh, odd):
        x = beside_a_row(mesh, odd)
        for _ in range(150):
            x = x + torch.ones(12) / 100
        x.sum().item()

    assert {kind for kind, _ in errors(gloo, (2,), script)} == {ValueError}


def test_rounding_and_memory_that_is_only_written_are_no_error(gloo):
    def job(mesh):
        x, rank = sharded(mesh), mesh.get_rank()
        with meshfold.enabled(replicate_plain=True):
            rounded = noise(12) * (1 + rank * 2e-7)
            buffers = [noise(4, 12, seed=rank) for _ in range(4)]
            buffers[0].copy_(x)
            buffers[1][:] = x
            torch.neg(x, out=buffers[2])
            scattered = buffers[3].index_copy(0, torch.arange(4), x)
            return (x * rounded).sum().item(), (x.sum(0) * rounded).sum().item(), scattered.full_tensor(), buffers[:3]

    x = noise(4, 12)
    total = (x * noise(12)).sum().item()
    torch.testing.assert_close(on(gloo, (3,), job), [(total, total, x, [x, x, -x])] * 3, rtol=1e-5, atol=1e-5)


def test_what_one_rank_does_on_the_side_is_no_disagreement(gloo):
    def job(mesh):
        w, logged = noise(12).requires_grad_(), torch.zeros(())
        with meshfold.enabled(replicate_plain=True), mock.patch.object(ledger, "SECONDS_TO_MEET", 0.05):
            for step in range(3):
                y = sharded(mesh) * w
                loss = y.square().mean()
                if mesh.get_rank() == 0:
                    logged += loss.detach()
                    (loss * torch.tensor(float(step))).item(), y.abs().to_local(), y.float(), repr(y), y.grad_fn
                    nn.Linear(1, 1)(loss.detach()[None]).sum().backward()
                    y = y.detach()
                loss.backward()
                whole = y.full_tensor()
        return w.grad, whole.detach(), logged

    w = noise(12).requires_grad_()
    (loss := 3 * (y := noise(4, 12) * w).square().mean()).backward()
    torch.testing.assert_close(on(gloo, (2,), job), [(w.grad, y, loss), (w.grad, y, 0 * loss)])


def skipping_layers(mesh, odd):
    x, weights = sharded(mesh), [distribute(noise(4, 1), mesh, [R]).requires_grad_() for _ in range(2)]
    losses = [(x * weights[0]).sum(), (x.sin() * weights[1]).sum()]
    losses[odd].backward()


CALLS = {
    "another op": (["amax(", "amin("], lambda mesh, odd: sharded(mesh).amin(1) if odd else sharded(mesh).amax(1)),
    "another kind of collective": (
        ["cumsum(", "roll("],
        lambda m, odd: (torch.roll if odd else torch.cumsum)(sharded(m), 1, **{"dims": 1} if odd else {}),
    ),
    "another argument": (["2)", "3)"], lambda mesh, odd: sharded(mesh).topk(2 + odd)),
    "another size": (["[4, 12]", "[9000, 12]"], lambda mesh, odd: sharded(mesh, noise(9000 if odd else 4, 12)).sum(1)),
    "another dtype": (["float32", "int32"], lambda m, odd: sharded(m, noise(4, 12).int() if odd else None).amax(1)),
    "a gather": (
        ["full_tensor", "sum("],
        lambda mesh, odd: sharded(mesh).full_tensor() if odd else sharded(mesh).sum(),
    ),
    "DTensor's own move": (["repeat(", "[2, 2]"], lambda mesh, odd: sharded(mesh).repeat([2, 2 + odd])),
    "earlier local calls": (
        ["by different calls"],
        lambda m, odd: (sharded(m).sin() if odd else sharded(m).cos()).sum(),
    ),
    "another number": (["by different calls"], lambda mesh, odd: (sharded(mesh) / (1.0 + odd)).sum()),
    "another backward": (["different calls"], skipping_layers),
    "pieces without a shape": (
        ["[2, 9]", "[2, 6]"],
        lambda mesh, odd: DTensor.from_local(torch.ones(2, 3 - odd), mesh, [S(1)]).mean(),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_different_calls_are_named_on_every_rank(gloo, name):
    words, script = CALLS[name]
    for kind, message in errors(gloo, (3,), script):
        assert kind is RuntimeError and all(each in message for each in (*words, "rank 2:", "ranks 0, 1:"))
        assert len(A_LINE_HERE.findall(message)) == 2


def test_a_shard_of_the_wrong_size_raises_on_every_rank(gloo):
    def script(mesh, odd):
        DTensor.from_local(torch.ones(2, 4 + odd), mesh, [S(1)], shape=(2, 12), stride=(12, 1)).mean()

    assert all(kind is ValueError and "torch.chunk" in text for kind, text in errors(gloo, (3,), script))


def ending_in(mesh, value, rest=1):
    x = torch.full((2, 12), rest, dtype=torch.tensor(value).dtype)
    x[1, -1] = value
    return sharded(mesh, x)


def by_rows(mesh, x):
    return distribute(x, mesh, [S(0)] * mesh.ndim)


def last_is(mesh, value, *shape):
    index = torch.zeros(shape, dtype=torch.int64)
    index.view(-1)[-1] = value
    return by_rows(mesh, index)


BAD_VALUES = {
    "a large class": lambda mesh: F.one_hot(ending_in(mesh, 99), 4),
    "a negative class": lambda mesh: F.one_hot(ending_in(mesh, -1)),
    "a divisor": lambda mesh: 5 // ending_in(mesh, 0),
    "a remainder": lambda mesh: ending_in(mesh, 3) % ending_in(mesh, 0),
    "in place": lambda mesh: ending_in(mesh, 3).div_(ending_in(mesh, 0), rounding_mode="trunc"),
    "a plain divisor": lambda mesh: ending_in(mesh, 3).fmod(torch.arange(12).flip(0)),
    "a probability": lambda mesh: torch.bernoulli(ending_in(mesh, 2.0)),
    "a rate": lambda mesh: torch.poisson(ending_in(mesh, -1.0)),
    "a deviation": lambda mesh: torch.normal(0.0, ending_in(mesh, -1.0)),
    "a prediction": lambda mesh: F.binary_cross_entropy(ending_in(mesh, 2.0), ending_in(mesh, 1.0), reduction="none"),
    "a target": lambda mesh: F.binary_cross_entropy(ending_in(mesh, 1.0), ending_in(mesh, 2.0)),
    "a variance": lambda mesh: F.gaussian_nll_loss(*(ending_in(mesh, -1.0) for _ in range(3))),
    "a label": lambda mesh: F.nll_loss(by_rows(mesh, noise(6, 4)), last_is(mesh, 9, 6), reduction="none"),
    "a margin label": lambda mesh: F.multi_margin_loss(by_rows(mesh, noise(6, 4)), last_is(mesh, 9, 6)),
    "margin labels": lambda mesh: F.multilabel_margin_loss(by_rows(mesh, noise(6, 4)), last_is(mesh, 9, 6, 4).flip(1)),
    "a gather": lambda mesh: by_rows(mesh, noise(6, 4)).gather(1, last_is(mesh, 9, 6, 2)),
    "a scatter": lambda mesh: by_rows(mesh, noise(6, 4)).scatter(1, last_is(mesh, 9, 6, 2), 1.0),
    "a scatter in place": lambda m: by_rows(m, noise(6, 4)).scatter_add_(
        1, last_is(m, 9, 6, 4), by_rows(m, noise(6, 4))
    ),
    "an id": lambda mesh: F.embedding(last_is(mesh, 9, 6), noise(5, 3)),
    "a subscript": lambda mesh: noise(5, 3)[last_is(mesh, 9, 6)],
    "a selection": lambda mesh: noise(5, 3).index_select(0, last_is(mesh, 9, 6)),
    "a take": lambda mesh: noise(5).take(last_is(mesh, 9, 6)),
    "a sorter": lambda m: torch.searchsorted(*[by_rows(m, torch.ones(6, 4))] * 2, sorter=last_is(m, 9, 6, 4)),
    "an assertion": lambda mesh: torch.distributions.Bernoulli(ending_in(mesh, 2.0)),
}


@pytest.mark.filterwarnings("ignore::meshfold.GatherWarning")
@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_on_one_rank_raises_on_all(_threads, name):
    with meshfold.enabled(replicate_plain=True):
        outcomes = _threads.run((3,), BAD_VALUES[name])
    assert len({type(each) for each in outcomes}) == 1 and type(outcomes[0]) in (RuntimeError, IndexError, ValueError)


@pytest.mark.parametrize("loss", [lambda x: x.sqrt().sum(), lambda x: x.softmax(0).square().sum() + x.var()])
@pytest.mark.parametrize("shape", [(3,), (2, 2)])
def test_anomaly_detection_raises_on_all(gloo, loss, shape):
    def script(mesh, odd):
        with torch.autograd.set_detect_anomaly(True):
            loss(ending_in(mesh, torch.nan).requires_grad_()).backward()

    assert all("nan values" in message for _, message in errors(gloo, shape, script))


def test_a_rank_that_waits_alone_says_where_and_why(gloo):
    def job(mesh):
        said, x = [], sharded(mesh)
        with (
            mock.patch.multiple(watchdog, PATIENCE=0.1, _process=None),
            mock.patch.object(watchdog, "print", lambda text, **_: said.append(text), create=True),
        ):
            if mesh.get_rank() == 1:
                time.sleep(1)
            x.logsumexp(1)
        return said

    (message,), others = on(gloo, (2,), job)
    assert all(each in message for each in ("rank 0 waits", "logsumexp(float32[4, 12]", "if rank == 0"))
    assert A_LINE_HERE.search(message) and not others


def test_a_second_thread_is_refused(gloo):
    def job(mesh):
        x, found = sharded(mesh), []

        def call():
            try:
                found.append(x.amax(1))
            except RuntimeError as error:
                found.append(str(error))

        if mesh.get_rank() == 0:
            threads = [threading.Thread(target=call) for _ in range(2)]
            for each in threads:
                each.start()
            while not found:
                time.sleep(0.01)
            dist.send(torch.ones(1), 1)
            for each in threads:
                each.join()
            return found
        dist.recv(torch.ones(1), 0)
        return call()

    assert ["Two threads" in each for each in on(gloo, (2,), job)[0]] == [True, True]


def training_step(mesh, odd=False):
    layers = [changed(noise(12, seed=n), 4 * odd * (n == 1)).requires_grad_() for n in range(3)]
    x = sharded(mesh)
    for w in layers:
        x = (x * w).tanh()
    return x.square().mean()


def test_the_check_adds_no_collective_to_a_step(ranks):
    def job(mesh):
        with Meter() as meter:
            training_step(mesh).backward()
        return len(meter.transfers)

    with meshfold.enabled(replicate_plain=True):
        assert on(ranks, (2,), job) == [1 + 3] * 2  # The loss, and the gradient of each weight.


@pytest.mark.parametrize(
    ("end", "kind"), [(torch.Tensor.item, ValueError), (torch.Tensor.backward, RuntimeError)], ids=["read", "backward"]
)
def test_on_an_accelerator_the_check_rides_on_a_collective(ranks, as_on_an_accelerator, end, kind):
    def job(mesh):
        with Meter() as meter:
            training_step(mesh).backward()
        assert len(meter.transfers) <= 1 + 3 + 1
        loss = training_step(mesh, odd=mesh.get_rank() == 1)  # Nothing has waited for the answer yet.
        end(loss)

    with meshfold.enabled(replicate_plain=True):
        assert all(type(each) is kind and "plain tensor" in str(each) for each in ranks.run((3,), job))


@pytest.mark.parametrize("rows", [4, 5000])
def test_on_an_accelerator_different_calls_are_told_before_a_read(ranks, as_on_an_accelerator, rows):
    def job(mesh):
        x = sharded(mesh, noise(rows, 12))
        (x.amin(1) if mesh.get_rank() else x.amax(1)).tolist()

    assert all("amin(" in str(each) and "amax(" in str(each) for each in ranks.run((2,), job))

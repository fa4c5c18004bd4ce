import gc
import subprocess
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
from support import P, R, S, on
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.dtensor import torch_function
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute


def test_importing_changes_nothing_in_pytorch_and_leaves_transformers_alone():
    script = """
import sys, torch, torch.nn.functional as F
from torch.distributed.tensor import DTensor
def state():
    handlers = DTensor._op_dispatcher._custom_op_handlers
    namespaces = [dict(vars(each)) for each in (DTensor, torch.Tensor, F)]
    own = ("meshfold::", "meshfold_graph::")
    ops = {name for name in torch._C._dispatch_get_all_op_names() if not name.startswith(own)}
    return namespaces, dict(handlers), ops
before = state()
import meshfold
assert state() == before
meshfold.hf.shard_logits
assert 'transformers' not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_enable_is_idempotent_and_reversible():
    gc.collect()
    meshfold.disable()  # an earlier `across` leaves the net in place
    before, dispatcher = dict(vars(DTensor)), dict(vars(DTensor._op_dispatcher))
    meshfold.enable()
    meshfold.enable()
    assert dict(vars(DTensor)) != before
    meshfold.disable()
    assert dict(vars(DTensor)) == before
    meshfold.disable()
    assert (dict(vars(DTensor)), dict(vars(DTensor._op_dispatcher))) == (before, dispatcher)


def test_enabled_restores_the_state_after_an_error():
    before = dict(vars(DTensor))
    with pytest.raises(KeyError), meshfold.enabled():
        raise KeyError
    assert dict(vars(DTensor)) == before


def test_other_internals_are_named(monkeypatch):
    before = dict(vars(DTensor))
    monkeypatch.delattr(torch._C, "_clear_DTensor_sharding_propagator_cache")
    with pytest.raises(RuntimeError, match=r"lacks torch\._C\._clear_DTensor_sharding_propagator_cache") as raised:
        meshfold.enable()
    assert torch.__version__ in str(raised.value)
    assert dict(vars(DTensor)) == before


def test_backward_stays_ours_after_disable(gloo):
    whole = torch.randn(4, 1001)

    def job(mesh):
        x = distribute(whole, mesh, [S(1)]).requires_grad_()
        loss = x.var(1).mean()
        meshfold.disable()
        with Meter() as ours:
            loss.backward()
        with Meter() as stock:
            x.var(1)
        return ours.sent, stock.sent, x.grad.full_tensor()

    alone = whole.clone().requires_grad_()
    (expected,) = torch.autograd.grad(alone.var(1).mean(), alone)
    for ours, stock, gradient in on(gloo, (2,), job):
        assert (ours, stock > 4000) == (0, True)
        torch.testing.assert_close(gradient, expected)


def invert(mesh, rows):
    """Needs the whole of its operand."""
    return torch.linalg.inv(distribute(torch.eye(rows), mesh, [S(0)]))


def test_a_gather_warns_once_at_the_users_line(gloo):
    def job(mesh):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [invert(mesh, 10).full_tensor() for _ in range(2)]
        return [(each.category, each.filename, str(each.message)) for each in caught], results[1]

    for ((category, filename, message),), result in on(gloo, (2,), job):
        assert (category, filename) == (meshfold.GatherWarning, __file__)
        assert all(fact in message for fact in ("linalg.inv", "float32[10, 10]", "Shard(dim=0)", "400 bytes"))
        assert torch.equal(result, torch.eye(10))


def test_strict_raises_before_sending_and_allows_explicit_moves(gloo):
    def job(mesh):
        with meshfold.enabled(strict=True):
            with Meter() as meter, pytest.raises(meshfold.GatherError, match=r"float32\[5, 5\].*strict=True"):
                invert(mesh, 5)
            x = distribute(torch.ones(2, 200_000), mesh, [S(1)])
            with pytest.raises(meshfold.GatherError, match="topk"):
                x.topk(200_000)
            explicit = x.redistribute(placements=[R]).to_local().shape, x.full_tensor().shape
            small_pending = x.sum(1).amax().item()
        with pytest.warns(meshfold.GatherWarning):
            invert(mesh, 5)
        return meter.sent, explicit, small_pending

    assert on(gloo, (2,), job) == [(0, ((2, 200_000),) * 2, 200_000)] * 2


def test_other_subclasses_keep_their_say(ranks):
    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return func.__name__, types

    def job(mesh):
        return torch.add(distribute(torch.ones(4), mesh, [S(0)]), torch.ones(4).as_subclass(Counted))

    assert on(ranks, (2,), job) == [("add", (Counted,))] * 2


def test_strict_catches_the_gathers_of_other_ops_above_the_limit(ranks):
    def job(mesh):
        small, large = (distribute(torch.ones(rows, 2), mesh, [S(0)]) for rows in (125, 126))
        with Meter() as meter, pytest.raises(meshfold.GatherError, match=r"repeat, which is DTensor's.*\[126, 2\]"):
            large.repeat(2, 2)
        distribute(torch.ones(999), mesh, [P]).sin()  # finishing a sum is no gather
        return meter.sent, small.repeat(2, 2).shape

    with meshfold.enabled(strict=True, gather_limit=1000):
        assert on(ranks, (2,), job) == [(0, (250, 4))] * 2
    with pytest.raises(ValueError, match="gather_limit"):
        meshfold.enable(gather_limit=-1)


def test_an_idle_thread_does_not_keep_calls_off_the_short_path(gloo):
    def job(mesh):
        meshfold.disable()
        gc.collect()
        threading.Thread(target=(done := threading.Event()).wait, daemon=True).start()
        with meshfold.enabled():
            x = distribute(torch.ones(4, 4), mesh, [S(0)])
            with mock.patch.object(torch_function, "_with_care", wraps=torch_function._with_care) as with_care:
                x + x
        done.set()
        return with_care.call_count

    assert on(gloo, (2,), job) == [0, 0]

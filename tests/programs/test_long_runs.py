"""Calls with ever-changing shapes leave caches and memory bounded."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from support import S, on
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold.dtensor.views import copies
from meshfold.tools.shards import distribute


def caches():
    gc.unfreeze()
    found = [each for each in gc.get_objects() if type(each) is BoundedCache]
    modules = [module for name, module in sys.modules.items() if name.startswith("meshfold")]
    functions = [each for module in modules for each in vars(module).values() if hasattr(each, "cache_parameters")]
    return [(len(each), each.capacity) for each in found], {repr(x): x.cache_info() for x in functions}


def work(mesh, lengths):
    for length in lengths:
        x = distribute(torch.ones(2, length), mesh, [S(1)]).requires_grad_()
        F.cross_entropy(x[:, 1:], torch.tensor([0, 1])).backward()
        x.detach().var(1), x.detach().flatten()
    gc.collect()
    return sys.getallocatedblocks()


def test_a_full_cache_drops_its_oldest_entry():
    cache = BoundedCache(3)
    for n in range(10):
        cache.store(n, n)
    assert list(cache) == [7, 8, 9]


def test_copies_leave_nothing_behind(gloo):
    def job(mesh):
        gc.collect()
        before = set(copies.alive), len(copies._storages)
        x = distribute(torch.ones(8), mesh, [S(0)])
        x[1:][1:].to_local().sum()
        x[2:].to_local().zero_()
        del x
        for _ in range(2):  # the base goes only after its copy
            torch.distributed.barrier(mesh.get_group())
            gc.collect()
        return len(copies.alive - before[0]), max(len(copies._storages) - before[1], 0)

    assert on(gloo, (2,), job) == [(0, 0)] * 2


@pytest.mark.parametrize("step", [lambda x: x[2:], lambda x: x.split([2, len(x) - 2])[1]], ids=["slice", "split"])
def test_a_chain_of_slices_keeps_few_links_and_still_writes_through(ranks, step):
    def job(mesh):
        rest = x = distribute(torch.zeros(240), mesh, [S(0)])
        for _ in range(100):
            rest = step(rest)
        rest.add_(1)
        return x.full_tensor(), rest

    def live():
        gc.collect()
        return sum(type(each) is DTensor for each in gc.get_objects())

    before, found = live(), on(ranks, (2,), job)
    assert live() - before < 2 * 3 * 34  # Each rank keeps three for each link.
    torch.testing.assert_close(found[0][0], (torch.arange(240) >= 200).float())


@pytest.mark.exhaustive
def test_ten_thousand_calls(gloo):
    def job(mesh):
        lengths = range(16_000, 19_000)  # four calls each, large enough for kernels
        start, filled = (work(mesh, part) for part in (lengths[:10], lengths[10:2200]))
        early, later = caches()[1], work(mesh, lengths[2200:])
        return (filled - start) / 2190, (later - filled) / 800, len(copies.alive), early, caches()

    for while_filling, afterwards, live_copies, early, (bounded, functions) in on(gloo, (2,), job):
        assert afterwards < while_filling / 4, (while_filling, afterwards)
        assert live_copies == 0
        assert all(size <= capacity for size, capacity in bounded)
        # A cache without a limit may have an entry for each op, but none for a length.
        growth = {name: each.currsize - early[name].currsize for name, each in functions.items() if not each.maxsize}
        assert not any(growth.values()), growth

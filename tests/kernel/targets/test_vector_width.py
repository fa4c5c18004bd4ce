"""Labels and totals in 64 bits must not halve the lanes of a kernel on float32 elements."""

import pytest
import torch
import torch.nn.functional as F
from support import R, S, agree, exhaustive_except, leaf

import meshfold
from meshfold.kernel.targets.cpu import launch
from meshfold.kernel.targets.cpu.scheduler import vector_bytes

WORDS = 70_000


def policy(x, y):
    log_p = x.log_softmax(-1)
    return log_p.gather(-1, y[:, None]), (log_p.exp() * log_p).sum(-1)


WORK = {  # variance and layer norm are not here: they widen each element on purpose
    "cross entropy": F.cross_entropy,
    "smoothed": lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
    "softmax": lambda x, y: x.softmax(-1),
    "logsumexp": lambda x, y: x.logsumexp(-1),
    "max": lambda x, y: x.max(-1),
    "fused": meshfold.fuse(policy),
}


@pytest.mark.parametrize("name", exhaustive_except(WORK, "cross entropy", "smoothed", "softmax", "logsumexp", "max"))
def test_kernels_on_a_shard_fill_their_vectors(ranks, monkeypatch, name):
    lanes, load = [], launch.CpuLaunch.__init__

    def recorded(self, kernel, binding):
        if WORDS // 2 in binding.extents:
            lanes.append(kernel.program.lanes)
        load(self, kernel, binding)

    monkeypatch.setattr(launch.CpuLaunch, "__init__", recorded)
    agree(ranks, WORK[name], (leaf(3, WORDS, dtype=torch.float32), S(1)), (torch.tensor([5, 0, 40_000]), R), mesh=(2,))
    assert set(lanes) == {vector_bytes() // 4}

"""Plans for meshes far larger than this machine, on PyTorch's fake process group."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import S
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import meshfold
from meshfold.tools.meter import Meter

ROWS, COLUMNS = 8192, 1 << 20

FOLDS = {
    "var": lambda x: x.var(1),
    "softmax": lambda x: x.softmax(1),
    "argmax": lambda x: x.argmax(1),
    "norm": lambda x: x.norm(dim=1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.zeros(ROWS, dtype=torch.int64, device="meta")),
}


def received(ranks, call):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        x = DTensor.from_local(
            torch.empty(ROWS, COLUMNS // ranks, device="meta"), init_device_mesh("cpu", (ranks,)), [S(1)]
        )
        with meshfold.enabled(strict=True), Meter() as meter:
            call(x)
        return sum(transfer.received for transfer in meter.transfers)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("name", FOLDS)
def test_bytes_received_stay_flat_from_16_to_1024_ranks(name):
    few, *more = (received(ranks, FOLDS[name]) for ranks in (16, 128, 1024))
    assert 0 < few < 50 * ROWS
    assert all(few <= each < 1.1 * few for each in more)

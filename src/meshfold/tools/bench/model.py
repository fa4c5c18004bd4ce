"""Bytes for meshes that need not exist. This is a model, from `explain`: nothing is run or timed."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

from meshfold.tools.bench.race import Row, Settings
from meshfold.tools.explain import sent, steps


def modelled(settings: Settings) -> Iterator[Row]:
    """What the first rank sends, forward and backward, with float32[8192, 262144] sharded on dim 1."""
    x = torch.empty(8192, 262144, device="meta", requires_grad=True)
    labels = torch.empty(8192, dtype=torch.int64, device="meta")
    for ranks in (8, 64, 256, 1024):
        found = steps(
            lambda x, labels: (F.cross_entropy(x, labels), x.softmax(1), x.topk(50)),
            (x, labels),
            [ranks],
            [[Shard(1)], [Replicate()]],
        )
        row: Row = {"ranks (modelled)": ranks}
        for step in found:
            row[f"{step.op}: stock bytes"] = sent(step.stock_forward) + sent(step.stock_backward)
            row[f"{step.op}: meshfold bytes"] = sent(step.forward) + sent(step.backward)
        yield row


SUITES = {"model": modelled}

"""Attention with its sequence sharded, forward and backward: against a perfect split, and modelled at scale."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Shard

from meshfold import ops
from meshfold._switch import enabled
from meshfold._torch import dtensor
from meshfold._torch.comm import groups
from meshfold.tools.bench.gpu_model import without_data
from meshfold.tools.bench.race import Contender, Row, Settings, race, require_agreement
from meshfold.tools.bench.sharded import Arena
from meshfold.tools.meter import Meter
from meshfold.tools.shards import distribute

_causal = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def _step(attend: Callable[..., Tensor], tensors: list[Any]) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in tensors]
    output = attend(*leaves)
    return [output, *torch.autograd.grad(output, leaves, output.detach())]


def _metered(call: Callable[[], Any]) -> Meter:
    with enabled(), (meter := Meter()):
        call()
    return meter


def measured(arena: Arena) -> Iterator[Row]:
    """The limit is one process's time for causal attention, over the ranks, times the share of pairs in a window."""
    jobs = (8, 8, 8192, None), (8, 1, 8192, None), (1, 1, 16385, None), (4, 4, 16384, 512)
    for heads, shared, length, window in jobs:
        length = max(length // arena.settings.shrink, 2)
        whole = [torch.randn(1, count, length, 64, device=arena.settings.device) for count in (heads, shared, shared)]
        attend = partial(ops.attention, causal=True, window=window) if window else _causal
        ours = partial(_step, attend, [distribute(x, arena.mesh, [Shard(2)]) for x in whole])
        with enabled():
            expected = [dtensor.local_of(distribute(x, arena.mesh, [Shard(2)])) for x in _step(attend, whole)]
            require_agreement("attention", [dtensor.local_of(x) for x in ours()], expected)  # type: ignore[arg-type]
        contenders = {"alone": Contender(partial(_step, _causal, whole)), "ours": Contender(ours, enabled)}
        seconds, share = race(contenders, arena.settings.rounds, arena.wait), min(2 * (window or length) / length, 1)
        yield {
            "work": f"{heads} heads on {shared}, {length} tokens" + (f", window {window}" if window else ""),
            "one process, causal seconds": seconds["alone"],
            "meshfold seconds": seconds["ours"],
            "of a perfect split ratio": seconds["alone"] * share / arena.mesh.size() / seconds["ours"],
            "sent bytes": _metered(ours).sent,
        }


def modelled(settings: Settings) -> Iterator[Row]:
    """For the first of 64 ranks, with 2^20 tokens in bfloat16 and 128 features a head. Nothing is run or timed."""
    rows: list[Row] = []
    with groups.imagined_mesh([64], None) as mesh:
        for heads, shared, window in (64, 64, None), (32, 8, None), (32, 8, 4096):
            tensors = [without_data(mesh, Shard(2), 1, count, 1 << 20, 128) for count in (heads, shared, shared)]
            meter = _metered(partial(_step, partial(ops.attention, causal=True, window=window), tensors))
            row: Row = {"work (modelled)": f"{heads} heads on {shared}" + (f", window {window}" if window else "")}
            row["shards of q, k and v bytes"] = sum(dtensor.local_of(x).nbytes for x in tensors)
            rows.append(row | {"sent bytes": meter.sent, "collectives": len(meter.transfers)})
            rows[-1]["more memory at most bytes"] = meter.peak_bytes
    yield from rows

"""The host's time for a training step at a length that it has not seen, against the same step again."""

import statistics
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

from meshfold._switch import enabled
from meshfold.tools.bench.race import Row
from meshfold.tools.bench.sharded import Arena
from meshfold.tools.shards import distribute
from meshfold.tools.small_decoder import SmallDecoder

_WORDS = 64
_WARMING = 3  # lengths that are not timed


def _cpu_seconds(arena: Arena, model: SmallDecoder, length: int) -> float:
    """Waiting for other ranks does not count."""
    ids = distribute(torch.zeros(1, length, dtype=torch.long, device=arena.settings.device), arena.mesh, [Shard(1)])
    arena.wait()
    started = time.process_time()
    F.cross_entropy(model.layers(model.words(ids)).flatten(0, 1), ids.flatten()).backward()
    model.zero_grad()
    return time.process_time() - started


def measured(arena: Arena) -> Iterator[Row]:
    ranks, model = arena.mesh.size(), SmallDecoder(_WORDS, 0).to(arena.settings.device)
    for shards, surplus in ("even", 0), ("uneven", 1):
        lengths = [(ranks + 40 + n) * ranks + surplus for n in range(_WARMING + arena.settings.rounds)]
        with enabled(replicate_plain=True):
            pairs = [[_cpu_seconds(arena, model, length) for _ in range(2)] for length in lengths]
        new, again = map(statistics.median, zip(*pairs[_WARMING:], strict=True))
        yield {"shards": shards, "new length seconds": new, "repeated seconds": again, "ratio": new / again}

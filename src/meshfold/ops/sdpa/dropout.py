"""Which weights attention's dropout keeps.

In plain ops, that is a hash of the call's seed and of the weight's global batch, head, query and key. So the mask is
the same for any plan, tiles and number of ranks. A fused kernel draws for itself, from a seed for each tile.
"""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.dtensor.dispatch import noise
from meshfold.folds import is_accelerator
from meshfold.local.noise import scrambled
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.plan.context import RankContext
from meshfold.ops.sdpa.masks.base import Tile

_ODD_FACTOR = 0x2C1B3C6D


def kept(chance: float, seed: int, heads: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Whether dropout keeps the weights at these global positions. `heads` counts through the whole batch.

    Each row and each key gets random bits. Only their mixing touches the whole tile, and takes 32 bits.
    """
    rows, columns = scrambled(scrambled(heads + seed) + queries), scrambled(~keys - seed)
    bits = (rows.int() ^ (columns >> 32).int()).mul_((rows >> 32).int() | 1)
    bits = bits.bitwise_xor_(bits >> 15).mul_(_ODD_FACTOR)
    return bits >= min(math.floor(chance * 2**32), 2**32 - 1) - 2**31


@dataclass(frozen=True)
class Dropout:
    chance: float
    seed: int
    heads: int  # in a row of the batch, on all ranks together
    device: torch.device

    @staticmethod
    def drawn(chance: float, seed: int | None, context: RankContext, device: torch.device) -> "Dropout":
        if seed is None:
            # A fused kernel's mask depends on the plan anyway, so on an accelerator only replicas need to agree.
            everyone = Group(context.comm, tuple(range(len(context.comm.shape))))
            group = noise.replicas(context) if is_accelerator(device.type) else everyone
            seed = 0 if device.type == "meta" else noise.shared_seed(dispatch.default_generator(device), group)
        return Dropout(chance, seed, math.prod(context.output_layout().shape[-3:-2]), device)

    def kept(self, tile: Tile) -> Tensor:
        batch, heads, queries, keys = tile.positions(self.device)
        return kept(self.chance, self.seed, batch * self.heads + heads, queries, keys)

    def seeded(self, tile: Tile) -> AbstractContextManager[None]:
        """For a fused kernel. Ranks that compute the same tile draw alike, and no others do."""
        return noise.seeded(dispatch.default_generator(self.device), hash((self.seed, *(x[0] for x in tile))))

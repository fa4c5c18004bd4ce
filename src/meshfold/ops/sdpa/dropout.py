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
from meshfold.mesh.constants import constant
from meshfold.mesh.plan.context import RankContext
from meshfold.ops.sdpa.pattern import Tile

_ODD_FACTOR = 0x2C1B3C6D


def _global_heads(context: RankContext) -> list[int]:
    """The places of this rank's heads among all heads of the whole batch, in row-major order."""
    places = [0]
    for dim, size in enumerate(context.output_layout().shape[:-2]):
        held = [index for run in context.held_of_output(dim).runs for index in run]
        places = [place * size + index for place in places for index in held]
    return places


@dataclass(frozen=True)
class Dropout:
    chance: float
    seed: int
    first_head: int  # the global place of this rank's first head
    heads: Tensor  # those of all its heads, as [batch, heads, 1, 1]

    @staticmethod
    def drawn(chance: float, context: RankContext, query: Tensor) -> "Dropout":
        # A fused kernel's mask depends on the plan anyway, so on an accelerator only replicas need to agree.
        everyone = Group(context.comm, tuple(range(len(context.comm.shape))))
        group = noise.replicas(context) if is_accelerator(query.device.type) else everyone
        seed = 0 if query.is_meta else noise.shared_seed(dispatch.default_generator(query.device), group)
        places = _global_heads(context)
        heads = constant(places, query.device).view(*query.shape[:2], 1, 1)
        return Dropout(chance, seed, min(places, default=0), heads)

    def kept(self, tile: Tile) -> Tensor:
        """Each row and each key gets random bits. Only their mixing touches the whole tile, and takes 32 bits."""
        heads = self.heads if tile.row is None else self.heads[tile.row : tile.row + 1]
        queries, keys = (torch.arange(x.start, x.stop, device=heads.device) for x in (tile.queries, tile.keys))
        rows, columns = scrambled(scrambled(heads + self.seed) + queries[:, None]), scrambled(~keys - self.seed)
        bits = (rows.int() ^ (columns >> 32).int()).mul_((rows >> 32).int() | 1)
        bits = bits.bitwise_xor_(bits >> 15).mul_(_ODD_FACTOR)
        return bits >= min(math.floor(self.chance * 2**32), 2**32 - 1) - 2**31

    def seeded(self, tile: Tile) -> AbstractContextManager[None]:
        """For a fused kernel. Ranks that compute the same tile draw alike, and no others do."""
        seed = hash((self.seed, self.first_head, tile.row or 0, tile.queries.start, tile.keys.start))
        return noise.seeded(dispatch.default_generator(self.heads.device), seed)

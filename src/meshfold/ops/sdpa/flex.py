"""`flex_attention` on DTensors: its `block_mask` is a `Mask`, and its `score_mod` a `Score`."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold._torch.attention import flex, without_overrides
from meshfold.folds import compute_dtype
from meshfold.ops.sdpa.attend import attend_with_statistics, plain
from meshfold.ops.sdpa.masks.base import Kind, Mask, Score, Tile
from meshfold.ops.sdpa.mods import Mod


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Which blocks a `BlockMask` lists, as booleans of shape `[batch, heads, rows, columns]`."""
    counts, indices = plain(counts), plain(indices).long()
    is_listed = (torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]) & (indices < columns)
    found = indices.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    return found.scatter_(-1, indices.where(is_listed, columns), True)[(None,) * (3 - counts.ndim)][..., :columns]


class _Blocks(Mask):
    """As in the compiled kernels, a block that is not listed is empty, and `mask_mod` is not asked about a full one."""

    def __init__(self, block_mask: Any, mod: Mod, captured: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self.mod, self.captured = mod, [plain(x).detach().clone() for x in captured]
        self._originals = [(x, flex.version_of(x)) for x in captured]
        self._sides, self.sizes = block_mask.BLOCK_SIZE, sizes
        columns = math.ceil(sizes[3] / self._sides[1])
        self._partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns)
        self._full = torch.zeros_like(self._partial)
        if block_mask.full_kv_num_blocks is not None:
            self._full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns)
        layers = [sizes[dim] if mod.uses[dim] or self._partial.shape[dim] > 1 else 1 for dim in (0, 1)]
        super().__init__((*layers, *sizes[2:]), torch.bool, self._partial.device)

    def is_for(self, mod: Mod, captured: Sequence[Tensor], sizes: Sequence[int]) -> bool:
        """Whether nothing has changed since it was made. A tensor from inference mode has no version to show that."""
        if (mod, sizes, len(captured)) != (self.mod, self.sizes, len(self.captured)):
            return False
        return all(
            x is original and (flex.version_of(x) == version if version is not None else torch.equal(plain(x), copy))
            for x, (original, version), copy in zip(captured, self._originals, self.captured, strict=True)
        )

    def read(self, tile: Tile) -> Tensor:
        _, _, queries, keys = (x.flatten() for x in tile.positions(self.device))
        rows, columns = queries // self._sides[0], keys // self._sides[1]

        def spread(blocks: Tensor) -> Tensor:
            everything = tile._replace(queries=range(blocks.shape[2]), keys=range(blocks.shape[3]))
            first, last = tile.queries[0] // self._sides[0], tile.queries[-1] // self._sides[0]
            return everything.cut(blocks)[:, :, first : last + 1].index_select(3, columns).index_select(2, rows - first)

        return spread(self._full) | (spread(self._partial) & self.mod.on_tile(tile, self.device, None, self.captured))

    def classify(self, size: int) -> Tensor:
        def in_any_block(x: Tensor) -> Tensor:
            """Whether any of the blocks that each square touches is marked."""
            for dim, length, side in zip((1, 2), self.shape[2:], self._sides, strict=True):
                starts = torch.arange(0, length, size, device=self.device)
                stops = ((starts + size).clamp(max=length) + side - 1) // side
                counts = F.pad(x.cumsum(dim, dtype=torch.int32), (1, 0) if dim == 2 else (0, 0, 1, 0))
                x = counts.index_select(dim, stops) > counts.index_select(dim, starts // side)
            return x

        is_seen, is_full = in_any_block((self._partial | self._full).any(1)), ~in_any_block(~self._full.all(1))
        return torch.where(is_full, Kind.FULL, Kind.MIXED) * is_seen


_masks = WeakKeyDictionary[Any, _Blocks]()  # All layers share a block mask, and so its table.


def _mask_of(block_mask: Any, query: Tensor, key: Tensor) -> Mask:
    mod, captured = Mod.recorded(block_mask.mask_mod, None, query.device)
    with without_overrides():
        sizes, found = (*query.shape[:3], key.shape[2]), _masks.get(block_mask)
        if not (found and found.is_for(mod, captured, sizes)):
            found = _masks[block_mask] = _Blocks(block_mask, mod, captured, sizes)
    return found


def _flex_attention(request: flex.Request) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, device = *request[:3], request.query.device
    one_score = torch.zeros((1, 1, 1, 1), dtype=compute_dtype(query.dtype), device=device)
    mod, captured = Mod.recorded(request.score_mod, one_score, device)

    def steps(scores: Tensor, tile: Tile, *tables: Tensor) -> Tensor:
        return mod.on_tile(tile, scores.device, scores, tables)

    # The fused kernels do not tell the greatest score.
    score = None if mod.is_identity and not request.wants_greatest else Score(steps, tables=captured)
    mask = None if request.block_mask is None else _mask_of(request.block_mask, query, key)
    output, *statistics = attend_with_statistics(
        query, key, value, mask, scale=request.scale, score=score, statistics=request.wants_statistics
    )
    log_total, greatest = [x.squeeze(-1) / math.log(2) for x in statistics] or [torch.empty(0)] * 2
    return output, log_total, greatest


flex.handlers.append(_flex_attention)

"""Run a kernel on each tile of some queries and keys that one rank has at hand."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch.attention import Block, Kernel, fused_kernel
from meshfold.folds import is_accelerator
from meshfold.local.sort import may_filter
from meshfold.mesh.algorithms.ring import Side, Task
from meshfold.ops.sdpa.dropout import Dropout
from meshfold.ops.sdpa.pattern import Limits, Pattern, Sight, Tile
from meshfold.ops.sdpa.states import state_of
from meshfold.ops.sdpa.unfused import Unfused

# For the host and for an accelerator: the queries of a masked tile, and the elements of its mask or scores.
_QUERIES, _ELEMENTS = (128, 2048), (1 << 21, 1 << 26)


class Kernels(NamedTuple):
    """The fused kernels for tiles with a bias and for the rest. None stands for plain ops."""

    for_masked: Kernel | None = None
    for_plain: Kernel | None = None

    @staticmethod
    def chosen(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> "Kernels":
        like = Block(query, key, value, None, False, 1.0, dropout)
        for_masked = fused_kernel(like, mask.dtype if mask is not None and mask.is_floating_point() else query.dtype)
        return Kernels(for_masked, fused_kernel(like, None) if mask is None else for_masked)


@dataclass
class Tiling:
    """All that one call's tiles have in common. Its tensors are [batch, heads, length, features]."""

    pattern: Pattern
    scale: float
    kernels: Kernels  # chosen once, since `sdpa_kernel` may say something else by the time of the backward
    dropout: Dropout | None
    batch_shape: tuple[int, ...]  # what the batch was flattened from
    corner: tuple[int, int]  # the first query and key of the mask
    document_ids: Tensor | None
    random_states: dict[Tile, Sequence[Tensor]] = field(default_factory=dict)  # a fused dropout's, for the backward


class Tiles:
    """One pass, forward or backward. The dims of `mask` stand for `batch_shape`, heads, queries and keys."""

    def __init__(
        self, tiling: Tiling, query: Tensor, mask: Tensor | None, of_mask: Tensor | None, may_fuse: bool
    ) -> None:
        self.tiling, self.mask, self.of_mask = tiling, mask, of_mask
        self._dtype, self._device = query.dtype, query.device
        self._band_masks: dict[tuple[int, ...], Tensor] = {}
        self._has_numbers = mask is not None and mask.is_floating_point()
        if of_mask is not None and (kernel := tiling.kernels.for_masked):
            may_fuse &= kernel.differentiates_bias
        self._for_masked, self._for_plain = tiling.kernels if may_fuse else Kernels()
        # A fused dropout draws for each tile, so the tiles may not depend on whether the mask needs a gradient.
        of_bias = of_mask is not None or (tiling.dropout is not None and self._has_numbers)
        queries, elements = (each[is_accelerator(query.device.type)] for each in (_QUERIES, _ELEMENTS))
        holds_scores = of_bias or not (self._for_masked and self._for_plain)
        layers = math.prod(query.shape[:2]) if holds_scores else math.prod(mask.shape[:-2]) if mask is not None else 1
        pairs = max(elements // max(layers, 1), queries)
        is_bounded = of_bias or not self._for_plain or (mask is not None and mask.shape[-2] > 1)
        self._limits = Limits(queries, pairs, pairs if is_bounded else None, not is_bounded and mask is None)

    def _part(self, x: Tensor, tile: Tile) -> Tensor:
        """Of the mask, or of its gradient."""
        for dim, span, first in zip((-2, -1), (tile.queries, tile.keys), self.tiling.corner, strict=True):
            x = x.narrow(dim, span.start - first, len(span)) if x.shape[dim] > 1 else x
        return x

    def _additive(self, seen: Tensor) -> Tensor:
        return torch.zeros_like(seen, dtype=self._dtype).masked_fill_(~seen, -math.inf)

    def _bias(self, tile: Tile) -> Tensor | None:
        bias, (_, queries, keys, sight), band = None, tile, self.tiling.pattern.band
        if sight is Sight.DOCUMENTS and (ids := self.tiling.document_ids) is not None:
            own, seen = (ids[tile.row or 0, each.start : each.stop] for each in (queries, keys))
            bias = self._additive(band.mask(queries, keys, self._device) & (own[:, None] == seen))[None, None]
        elif sight is Sight.BAND:
            if (form := (len(queries), len(keys), queries.start - keys.start)) not in self._band_masks:
                self._band_masks = dict(list(self._band_masks.items())[-3:])  # most tiles are alike
                self._band_masks[form] = self._additive(band.mask(queries, keys, self._device))[None, None]
            bias = self._band_masks[form]
        if self.mask is None:
            return bias
        given = self._part(self.mask, tile)
        given = self._additive(given) if given.dtype == torch.bool else given
        if math.prod(given.shape[:-3]) > 1:
            given = given.expand(*self.tiling.batch_shape, -1, -1, -1)
        given = given.reshape(-1, *given.shape[-3:]).expand(-1, -1, -1, len(keys))
        return given.contiguous() if bias is None else given + bias

    def _blocks(self, task: Task, queries: Side, keys: Side) -> Iterator[tuple[Tile, Kernel, Block, Sequence[Tensor]]]:
        """With each, what else the work reads of its queries."""
        if not math.prod(queries.inputs[0].shape[:2] if queries.inputs else [0]):
            return
        dropout = self.tiling.dropout
        for tile in self.tiling.pattern.tiles(task.queries, task.keys, self._limits):
            bias, rows = self._bias(tile), slice(None) if tile.row is None else slice(tile.row, tile.row + 1)
            if self.mask is not None and bias is not None and may_filter(bias) and bias.amax() == -math.inf:
                continue
            query, *others = (x[rows] for x in queries.read(tile.queries))
            key, value = (x[rows] for x in keys.read(tile.keys))
            top = bias.detach().amax(-1, keepdim=True) if bias is not None and self._has_numbers else None
            chance = dropout.chance if dropout else 0.0
            block = Block(query, key, value, bias, tile.sight is Sight.CAUSAL, self.tiling.scale, chance, top)
            fused = self._for_plain if bias is None else self._for_masked
            yield tile, fused or Unfused(dropout.kept(tile) if dropout else None), block, others

    def _seeded(self, tile: Tile, kernel: Kernel) -> AbstractContextManager[Any]:
        dropout = self.tiling.dropout
        return dropout.seeded(tile) if dropout and not isinstance(kernel, Unfused) else nullcontext()

    def forward(self, task: Task, queries: Side, keys: Side) -> None:
        for tile, kernel, block, _ in self._blocks(task, queries, keys):
            with self._seeded(tile, kernel):
                output, log_total, *self.tiling.random_states[tile] = kernel.forward(block)
            queries.add(tile.queries, state_of(kernel, block, output, log_total), tile.row)

    def backward(self, task: Task, queries: Side, keys: Side) -> None:
        """The queries come with the gradient, the output, its log-sum-exp, and perhaps the gradient of that."""
        for tile, kernel, block, (gradient, output, *columns) in self._blocks(task, queries, keys):
            results = output, *(x.squeeze(-1) for x in columns), *self.tiling.random_states.get(tile, ())
            found = kernel.backward(block, gradient, results, self.of_mask is not None)
            queries.add(tile.queries, found[:1], tile.row)
            keys.add(tile.keys, found[1:3], tile.row)
            if self.of_mask is not None:
                part = self._part(self.of_mask, tile)
                part.add_(found[3].reshape(*self.tiling.batch_shape, *found[3].shape[1:]).sum_to_size(part.shape))
            del found

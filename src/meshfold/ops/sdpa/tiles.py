"""Run a kernel on each tile of some queries and keys that one rank has at hand."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from meshfold._torch.attention import Block, Kernel, Lengths, fused_kernel
from meshfold.folds import is_accelerator
from meshfold.local.sort import may_filter
from meshfold.mesh.algorithms.ring import Side
from meshfold.mesh.algorithms.schedule import Task
from meshfold.ops.sdpa.dropout import Dropout
from meshfold.ops.sdpa.masks.base import Mask, Tile
from meshfold.ops.sdpa.masks.cutting import Limits, Piece, pieces, window_of
from meshfold.ops.sdpa.masks.table import Table
from meshfold.ops.sdpa.states import state_of
from meshfold.ops.sdpa.unfused import Steps, Unfused

# For the host and for an accelerator: the queries of a masked tile, and the elements of its mask or scores.
_QUERIES, _ELEMENTS = (128, 2048), (1 << 18, 1 << 26)
_FEWEST_KEYS = 128  # However many heads and rows there are, thinner tiles would only be slow.


class Kernels(NamedTuple):
    """The fused kernels for tiles with a bias and for the rest. None stands for plain ops."""

    for_masked: Kernel | None = None
    for_plain: Kernel | None = None

    @staticmethod
    def chosen(like: Block, mask_dtype: torch.dtype | None, is_regular: bool) -> "Kernels":
        """`is_regular` says that all tiles are full or causal, and have the same shapes in each call."""
        bias_dtype = mask_dtype if mask_dtype and mask_dtype.is_floating_point else like.query.dtype
        return Kernels(fused_kernel(like, bias_dtype, False), fused_kernel(like, None, is_regular))


class Leaves(NamedTuple):
    """What the scores depend on besides queries and keys, or the gradients of that. A rank holds its part of each."""

    mask: Tensor | None  # if it is stored. Its dims stand for `Tiling.batch_shape`, heads, queries and keys.
    biases: Sequence[Tensor | None]
    tables: Sequence[Tensor | None]

    def for_heads(self, heads: range) -> "Leaves":
        def part(x: Tensor | None) -> Tensor | None:
            return x.narrow(-3, heads.start, len(heads)) if x is not None and x.shape[-3] > 1 else x

        return Leaves(part(self.mask), [*map(part, self.biases)], self.tables)


@dataclass
class Tiling:
    """All that one call's tiles have in common. Its tensors are [batch, heads, length, features]."""

    table: Table  # for this rank's rows of the batch
    mask: Mask | None  # what mixed tiles read, unless it is stored
    score: Callable[..., Tensor] | None
    scale: float
    kernels: Kernels  # chosen once, since `sdpa_kernel` may say something else by the time of the backward
    dropout: Dropout | None
    batch: Sequence[int]  # the global places of this rank's rows, and below of its heads
    heads: Sequence[int]
    batch_shape: tuple[int, ...]  # what the batch was flattened from
    corners: Sequence[tuple[int, int]]  # the first query and key that this rank holds of a stored mask and each bias
    random_states: dict[tuple[int, ...], Sequence[Tensor]] = field(default_factory=dict)  # of a fused dropout

    def for_heads(self, heads: range) -> "Tiling":
        return replace(self, heads=self.heads[heads.start : heads.stop])


class _Work(NamedTuple):
    piece: Piece
    tile: Tile
    kernel: Kernel | Unfused
    block: Block
    others: Sequence[Tensor]  # what else the pass reads of its queries


class Tiles:
    """One pass, forward or backward. `gradients` has zeros for the leaves that need one, and adds to those."""

    def __init__(self, tiling: Tiling, query: Tensor, leaves: Leaves, gradients: Leaves | None, may_fuse: bool) -> None:
        self.tiling, self.leaves = tiling, leaves
        self.gradients = gradients or Leaves(None, [None] * len(leaves.biases), [None] * len(leaves.tables))
        self._dtype, self._device = query.dtype, query.device
        self._band_masks: dict[tuple[int, ...], Tensor] = {}
        mask = tiling.mask if leaves.mask is None else leaves.mask
        self._has_numbers = mask is not None and mask.dtype.is_floating_point
        self._wants_of_mask = self.gradients.mask is not None
        if self._wants_of_mask and (kernel := tiling.kernels.for_masked):
            may_fuse &= kernel.differentiates_bias
        self._for_masked, self._for_plain = tiling.kernels if may_fuse else Kernels()
        self._limits = self._limits_for(query, (1, 1) if mask is None else mask.shape[:-2])

    def _limits_for(self, query: Tensor, layers_of_mask: Sequence[int]) -> Limits:
        # A fused dropout draws for each tile, so the tiles may not depend on whether the mask needs a gradient.
        of_bias = self._wants_of_mask or (self.tiling.dropout is not None and self._has_numbers)
        queries, elements = (each[is_accelerator(query.device.type)] for each in (_QUERIES, _ELEMENTS))
        rows = len(query) if len(self.tiling.table.rows) == 1 else 1
        layers = rows * query.shape[1]
        if self._for_masked and not of_bias:
            layers = min(math.prod(layers_of_mask[:-1]), rows) * min(layers_of_mask[-1], query.shape[1])
        fewest = queries * min(queries, _FEWEST_KEYS)
        masked, plain = (max(elements // max(each, 1), fewest) for each in (layers, rows * query.shape[1]))
        if not self._for_plain:
            return Limits(queries, masked, plain)
        # A mask that all queries share is one row, however many of them a tile has.
        if self._for_masked and not of_bias and self.leaves.mask is not None and self.leaves.mask.shape[-2] == 1:
            return Limits(queries, masked, None, masks_keys_alone=True)
        takes_windows = self._for_plain.takes_windows
        return Limits(queries, masked, None, takes_windows, takes_windows and rows == 1)

    def _part(self, x: Tensor, number: int, piece: Piece) -> Tensor:
        """A tile's part of the stored mask, which has the number 0, of a bias, or of the gradient of either."""
        for dim, span, first in zip((-2, -1), piece.region[:2], self.tiling.corners[number], strict=True):
            assert isinstance(span, range)
            x = x.narrow(dim, span.start - first, len(span)) if x.shape[dim] > 1 else x
        return x if piece.row is None or len(x) == 1 else x[piece.row : piece.row + 1]

    def _additive(self, mask: Tensor) -> Tensor:
        if mask.dtype == torch.bool:
            return torch.full_like(mask, -math.inf, dtype=self._dtype).masked_fill_(mask, 0)
        return mask if mask.dtype == torch.float32 and self._dtype.itemsize == 2 else mask.to(self._dtype)

    def _band(self, piece: Piece) -> Tensor | None:
        if (region := piece.region).is_rectangle:
            return None
        if (form := (len(region.queries), len(region.keys), *region.diagonals)) not in self._band_masks:
            self._band_masks = dict(list(self._band_masks.items())[-3:])  # Most tiles are alike.
            self._band_masks[form] = self._additive(region.as_mask(self._device))[None, None]
        return self._band_masks[form]

    def _read(self, piece: Piece, tile: Tile) -> Tensor | None:
        if self.leaves.mask is None:
            return self._additive(self.tiling.mask.read(tile)) if self.tiling.mask else None
        given = self._additive(self._part(self.leaves.mask, 0, piece))
        if given.ndim > 4 and math.prod(given.shape[:-3]) > 1:
            given = given.expand(*self.tiling.batch_shape, -1, -1, -1)
        return given.reshape(-1, *given.shape[-3:])

    def _steps(self, piece: Piece, tile: Tile) -> Steps | None:
        if not (score := self.tiling.score):
            return None
        leaves = [self._part(x, n, piece) for n, x in enumerate(self.leaves.biases, 1) if x is not None]
        leaves += [x for x in self.leaves.tables if x is not None]
        wanted = [x is not None for x in (*self.gradients.biases, *self.gradients.tables)]
        return Steps(lambda scores, *leaves: score(scores, tile, *leaves), leaves, wanted)

    def _block(self, piece: Piece, tensors: Sequence[Tensor], bias: Tensor | None) -> Block:
        top = (
            bias.detach().amax(-1, keepdim=True)
            if bias is not None and piece.region.is_mixed and self._has_numbers
            else None
        )
        query, key, value = tensors
        block = Block(query, key, value, bias, False, self.tiling.scale, self._chance, top)
        if piece.documents:
            lengths = Lengths([len(x.queries) for x in piece.documents], [len(x.keys) for x in piece.documents])
            return block._replace(window=window_of(piece.documents[0]), lengths=lengths)
        if piece.needs_mask or piece.region.is_rectangle:
            return block
        is_causal = piece.region.is_causal_square
        return block._replace(causal=True) if is_causal else block._replace(window=window_of(piece.region))

    @property
    def _chance(self) -> float:
        return self.tiling.dropout.chance if self.tiling.dropout else 0.0

    def _work(self, task: Task, queries: Side, keys: Side) -> Iterator[_Work]:
        tiling = self.tiling
        for piece in (
            pieces(tiling.table, task.queries, task.keys, self._limits) if tiling.batch and tiling.heads else ()
        ):
            rows, region = slice(None) if piece.row is None else slice(piece.row, piece.row + 1), piece.region
            tile = Tile(tiling.batch[rows], tiling.heads, region.queries, region.keys)
            bias = self._band(piece) if piece.needs_mask else None
            if region.is_mixed and (given := self._read(piece, tile)) is not None:
                given = given.expand(-1, -1, -1, len(region.keys))
                bias = given.contiguous() if bias is None else given + bias
                if may_filter(bias) and not bias.is_meta and bias.amax() == -math.inf:
                    continue
            query, *others = (x[rows] for x in queries.read(region.queries))
            block = self._block(piece, [query, *(x[rows] for x in keys.read(region.keys))], bias)
            fused = self._for_plain if bias is None else self._for_masked
            kernel = fused or Unfused(tiling.dropout.kept(tile) if tiling.dropout else None, self._steps(piece, tile))
            yield _Work(piece, tile, kernel, block, others)

    def forward(self, task: Task, queries: Side, keys: Side) -> None:
        dropout = self.tiling.dropout
        for piece, tile, kernel, block, _ in self._work(task, queries, keys):
            if isinstance(kernel, Unfused):
                queries.add(tile.queries, kernel.state(block), piece.row)
                continue
            with dropout.seeded(tile) if dropout else nullcontext():
                output, log_total, *random_state = kernel.forward(block)
            if random_state:
                self.tiling.random_states[_corner(tile)] = random_state
            queries.add(tile.queries, state_of(kernel, block, output, log_total), piece.row)

    def backward(self, task: Task, queries: Side, keys: Side) -> None:
        """The queries come with the gradient, the output, its log-sum-exp, and perhaps the gradient of that."""
        for piece, tile, kernel, block, (gradient, output, *columns) in self._work(task, queries, keys):
            results = output, *(x.squeeze(-1) for x in columns), *self.tiling.random_states.get(_corner(tile), ())
            found = [*kernel.backward(block, gradient, results, self._wants_of_mask)]
            queries.add(tile.queries, [found.pop(0)], piece.row)
            keys.add(tile.keys, [found.pop(0), found.pop(0)], piece.row)
            if self.gradients.mask is not None:
                part, term = self._part(self.gradients.mask, 0, piece), found.pop(0)
                part.add_(term.reshape(*self.tiling.batch_shape, *term.shape[1:]).sum_to_size(part.shape))
            totals = [self._part(x, n, piece) for n, x in enumerate(self.gradients.biases, 1) if x is not None]
            for total in (*totals, *(x for x in self.gradients.tables if x is not None)):
                total.add_(found.pop(0))


def _corner(tile: Tile) -> tuple[int, ...]:
    return tuple(places[0] for places in tile)

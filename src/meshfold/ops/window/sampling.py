"""`F.grid_sample`. Its halo depends on values: each rank fetches the rows that its part of the grid reaches.

PyTorch's op then runs on that frame, with the grid moved into the frame's coordinates. A frame ends at a real edge
wherever a point comes near one, so the op's own padding is right.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from meshfold._options import NOTABLE_BYTES
from meshfold.engine.empty_shards import NativeOnNonempty, on_nonempty
from meshfold.engine.op import Op, Operand, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names
from meshfold.ops.window.halo import empty_batch

_NEAREST, _BICUBIC = 1, 2  # ATen's numbers for `mode`
_ZEROS, _REFLECTION = 0, 2  # and for `padding_mode`


class OnWholeSpace(NativeOnNonempty):
    saves = Saves(inputs=(0, 1))

    def __init__(self, input: Operand, grid: Operand) -> None:
        self.operands, self.input, self.space = (input, grid), input, range(2, input.ndim)

    def _rule(self, dtype: torch.dtype, followers: Mapping[int, int]) -> Rule:
        """`followers` has a dim of the grid for each dim of the input's space that may stay split."""
        points = [f"point{dim - 1}" for dim in self.space]
        rule = Rule(
            [["batch", "channel", *map(dim_name, self.space)], ["batch", *points, "axis"]],
            [["batch", "channel", *points]],
            whole=dim_names(set(self.space) - set(followers)) | {"axis"},
            ordered=dim_names(followers),
            follows={f"point{own}": dim_name(dim) for dim, own in followers.items()},
        )
        return linear_in_first(rule, self.operands, dtype)

    def rule(self, dtype: torch.dtype) -> Rule:
        return self._rule(dtype, {})


class OnReachedRows(OnWholeSpace):
    traceable = False

    def __init__(self, input: Operand, grid: Operand, mode: int, padding: int, align_corners: bool) -> None:
        super().__init__(input, grid)
        self.mode, self.padding, self.align_corners = mode, padding, align_corners
        self.followers: dict[int, int] = {}
        for dim in sorted(input.sharded.intersection(self.space)):
            # A warp's grid lies like its input. A list of points has one long dim, which may be any.
            free = [own for own in range(1, grid.ndim - 1) if own not in self.followers.values()]
            is_alike = dim - 1 in free and 8 * grid.shape[dim - 1] > input.shape[dim]
            self.followers[dim] = dim - 1 if is_alike else max(free, key=grid.shape.__getitem__)

    def rule(self, dtype: torch.dtype) -> Rule:
        return self._rule(dtype, self.followers)

    def _pixels(self, coordinates: Tensor, length: int) -> Tensor:
        """This rounds as PyTorch's kernels do."""
        return (coordinates + 1) * ((length - 1) / 2) if self.align_corners else (coordinates + 1) * (length / 2) - 0.5

    def _coordinates(self, pixels: Tensor, length: int) -> Tensor:
        return pixels / ((length - 1) / 2) - 1 if self.align_corners else (pixels + 0.5) / (length / 2) - 1

    def _extremes(self, grid: Tensor, dim: int) -> Tensor:
        """The lowest and the highest pixel along `dim` that a point lies at. Without any, the first is the larger."""
        length = self.input.shape[dim]
        pixels = self._pixels(grid.detach()[..., self.input.ndim - 1 - dim].flatten(), length)
        counts = (pixels > -3) & (pixels < length + 2) if self.padding == _ZEROS else ~pixels.isnan()
        if self.padding != _ZEROS:  # Kernels differ in the edge to which they send NaN.
            pixels = torch.cat([pixels.nan_to_num(-1.0), pixels.nan_to_num(length)]).clamp(-3 * length, 3 * length)
            counts = torch.ones_like(pixels, dtype=torch.bool)
        none = pixels.new_full((1,), math.inf)
        low, high = (torch.cat([torch.where(counts, each, none), none]).amin() for each in (pixels, -pixels))
        return torch.stack([low, -high])

    def _reached(self, low: float, high: float, length: int) -> range:
        if low > high:
            return range(0)
        if self.padding == _REFLECTION:
            low, high = min(low, 2 * length - 3 - high), max(high, -low)
        margin = 2 if self.mode == _BICUBIC else 1
        start = min(max(math.floor(low) - margin, 0), length - 2)
        return range(start, max(min(math.floor(high) + margin + 2, length), start + 2))

    def _frames(self, context: RankContext, grid: Tensor, dims: Sequence[int]) -> list[dict[Coordinate, range]]:
        """For each dim, the rows that each rank needs. Ranks that later exchange along another dim need the same."""
        along = [context.group_splitting(dim_name(dim)).mesh_dims for dim in dims]
        everyone = Group(context.comm, tuple(sorted(m for each in along for m in each)))
        extremes = everyone.gather(torch.stack([self._extremes(grid, dim) for dim in dims]))
        if grid.is_meta:  # Without data, each point is taken to stay near its own place.
            return [{c: context.plan.inputs[0].held(dim, c).run for c in everyone.coordinates()} for dim in dims]
        by_rank, frames = dict(zip(everyone.coordinates(), extremes.tolist(), strict=True)), []
        for n, dim in enumerate(dims):
            later = Group(context.comm, tuple(m for each in along[n + 1 :] for m in each))
            found = {c: [by_rank[peer][n] for peer in later.coordinates(c)] for c in by_rank}
            ends = {c: (min(low for low, _ in own), max(high for _, high in own)) for c, own in found.items()}
            frames.append({c: self._reached(*own, self.input.shape[dim]) for c, own in ends.items()})
        return frames

    def _moved(self, coordinates: Tensor, frame: range, length: int) -> Tensor:
        """Rounding must not carry a point into the next cell, where the gradient or the nearest pixel is another."""
        given = coordinates.detach()
        pixels = self._pixels(given, length)
        pixels = (pixels.round() if self.mode == _NEAREST and self.padding != _REFLECTION else pixels) - frame.start
        moved, slack = self._coordinates(pixels, len(frame)), 2 * len(frame) * torch.finfo(given.dtype).eps
        cell = (pixels + 0.5).floor() - 0.5 if self.mode == _NEAREST else pixels.floor()
        if self.mode == _NEAREST and self.padding == _REFLECTION:
            cell = self._pixels(given, length).round() - frame.start - 0.5
        inside = self._coordinates(pixels.clamp(cell + slack, cell + 1 - slack), len(frame))
        again = self._pixels(moved, len(frame))
        is_right = (again == pixels) if self.mode != _NEAREST else (again - cell - 0.5).abs() < 0.5 - slack
        moved = torch.where(given.isfinite(), torch.where(is_right, moved, inside), given)
        slope = (length - self.align_corners) / (len(frame) - self.align_corners)
        return moved + torch.where(given.isfinite(), coordinates - given, 0) * slope

    def _report(self, context: RankContext, frames: Mapping[int, Mapping[Coordinate, range]]) -> None:
        source = context.plan.sources[0]
        ranks = next(iter(frames.values()))
        needs_all = any(all(len(frames[dim][c]) == source.shape[dim] for dim in frames) for c in ranks)
        if needs_all and source.nbytes >= NOTABLE_BYTES:
            gathers = context.plan.gathers_for(f"dim {min(frames)} whole, since its grid reaches all of that")
            reports.report(reports.describe("grid_sample", gathers, context.plan.sources, context.comm.dim_names))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        dims = [dim for dim in self.followers if dim_name(dim) in context.plan.splits.values()]
        if not dims:
            return super().forward(context, *inputs)
        x, layout, dtype = inputs[0], context.plan.inputs[0], compute_dtype(context.dtypes[0])
        axes = list(inputs[1].to(dtype).unbind(-1))
        frames = dict(zip(dims, self._frames(context, inputs[1].to(dtype), dims), strict=True))
        self._report(context, frames)
        for dim, needed in frames.items():
            # A rank that needs nothing samples two rows of zeros.
            wanted = {c: rows if len(rows) > 1 else range(2) for c, rows in needed.items()}
            exchange = Exchange(
                context.group_splitting(dim_name(dim)),
                dim,
                held=lambda c: [layout.held(dim, c)],  # noqa: B023
                wanted=lambda c: [IndexSet.of([wanted[c]])],  # noqa: B023
                needed=lambda c: [IndexSet.of([needed[c]])],  # noqa: B023
            )
            (x,) = exchange(context.group(), x)
            axis = x.ndim - 1 - dim
            axes[axis] = self._moved(axes[axis], wanted[context.coordinate], layout.shape[dim])
        options = self.mode, self.padding, self.align_corners
        return on_nonempty(
            context, [x.to(dtype), torch.stack(axes, -1)], lambda each: [torch.grid_sampler(each[0], each[1], *options)]
        )


@op(
    "grid_sampler",
    also=["grid_sampler_2d", "grid_sampler_3d"],
    sends="the rows that each rank's part of the grid reaches. Batch and channels cost nothing",
    sample="F.OP(picture, grid, align_corners=False)",
    dry_run=empty_batch(None, batched=2),
)
def _grid_sampler(input: Operand, grid: Operand, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Op:
    split = input.sharded - {0, 1}
    # The CPU's kernel rounds positions to 16 bits, which a frame's coordinates cannot follow.
    is_coarse = grid.dtype.itemsize < 4 and not (input.on_accelerator or torch.is_autocast_enabled("cpu"))
    if split and not is_coarse and all(input.shape[dim] > 1 for dim in split) and 0 not in grid.shape:
        return OnReachedRows(input, grid, interpolation_mode, padding_mode, align_corners)
    return OnWholeSpace(input, grid)

"""Shards of rows as one run on each rank, which is what ops that route an index need. Nothing is sent for that."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, layout_of, leave
from meshfold.mesh.layout import Layout, shard_lengths


def is_cut_by_rows(x: Tensor, dim: int = 0) -> bool:
    layout = layout_of(x)
    return [d for d, cuts in enumerate(layout.cuts) if cuts] == [dim] and not layout.is_pending


class Packing:
    """For a `layout` that shards only rows. Strided shards are laid end to end, each padded to the longest."""

    def __init__(self, mesh: DeviceMesh, layout: Layout) -> None:
        self._mesh, self._layout, self._longest = mesh, layout, max(shard_lengths(layout.shape[0], layout.cuts[0]))
        ranks = (range(n if m in layout.sharding_mesh_dims else 1) for m, n in enumerate(layout.mesh_shape))
        self._shards = [layout.held(0, coordinate) for coordinate in itertools.product(*ranks)]
        self.placements = tuple(Replicate() if each.is_replicate() else Shard(0) for each in layout.placements)
        self._is_needed = any(cut.split_factor > 1 for cut in layout.cuts[0])

    def _positions(self, device: torch.device) -> Tensor:
        found = torch.empty(self._layout.shape[0], dtype=torch.int64, device=device)
        for number, held in enumerate(self._shards):
            found[held.indices(device)] = torch.arange(held.size, device=device) + number * self._longest
        return found

    def holders(self, device: torch.device) -> Tensor:
        """For each row, the number of the shard that it is in."""
        return self._positions(device) // self._longest

    def places_in_shards(self, device: torch.device) -> Tensor:
        return self._positions(device) % self._longest

    @property
    def shard_count(self) -> int:
        return len(self._shards)

    def renumbered(self, index: Tensor) -> Tensor:
        return self._positions(index.device)[index] if self._is_needed else index

    def _layouts(self, x: Tensor) -> tuple[Layout, Layout]:
        like = self._layout.beside(self._layout.placements, x.shape, x.dtype)
        packed = like.resized(0, len(self._shards) * self._longest).placed(self.placements)
        return like.resized(0, self._layout.shape[0]), packed

    def _changed(self, x: DTensor, old: Layout, new: Layout, change: Callable[[Tensor], Tensor]) -> DTensor:
        local = enter(x, Entry(old, Exit(self._mesh, old, old)))
        return leave([change(local)], [Exit(self._mesh, new, new)])[0]

    def packed(self, x: DTensor) -> DTensor:
        def padded(local: Tensor) -> Tensor:
            return F.pad(local, [0, 0] * (local.ndim - 1) + [0, self._longest - len(local)])

        return self._changed(x, *self._layouts(x), padded) if self._is_needed else x

    def unpacked(self, x: DTensor) -> DTensor:
        own = self._layout.held(0, communicator(self._mesh).coordinate).size
        layout, packed = self._layouts(x)
        return self._changed(x, packed, layout, lambda local: local[:own]) if self._is_needed else x

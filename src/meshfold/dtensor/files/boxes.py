"""A shard as boxes of the whole tensor, which is how files are read and written. A plain shard is one box."""

import math
from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

from torch.distributed.tensor import DTensor, Shard

from meshfold._torch import dtensor, hook, watched
from meshfold.dtensor.boundary import layout_of, relayout
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.layout import Layout

_MOST_BOXES = 64  # For more, one exchange among the ranks is quicker than a write for each.

Slices = tuple[slice, ...]


class Box(NamedTuple):
    in_whole: Slices
    in_shard: Slices

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(each.start for each in self.in_whole)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.in_whole)


def boxes_of(layout: Layout, coordinate: Coordinate) -> Iterator[Box]:
    def along(dim: int) -> list[tuple[slice, slice]]:
        runs = layout.held(dim, coordinate).runs
        starts = accumulate(map(len, runs), initial=0)
        return [(slice(run.start, run.stop), slice(at, at + len(run))) for run, at in zip(runs, starts, strict=False)]

    for sides in product(*map(along, range(len(layout.shape)))):
        yield Box(tuple(whole for whole, _ in sides), tuple(own for _, own in sides))


def layout_for_writing(layout: Layout) -> Layout:
    """Nothing is pending in it, and no shard has very many boxes."""
    layout = layout.settled()
    if math.prod(cut.split_factor for cuts in layout.cuts for cut in cuts) <= _MOST_BOXES:
        return layout
    return layout.placed([Shard(own[0]) if (own := dtensor.sharding(each)) else each for each in layout.placements])


def ready_for_writing(x: DTensor) -> DTensor:
    """All ranks of the mesh must call this."""
    with hook.unhooked():
        layout = layout_of(x)
        own = dtensor.wrap(dtensor.local_of(x).detach(), watched.plain_spec(x))
        return own if (wanted := layout_for_writing(layout)) == layout else relayout(own, wanted)

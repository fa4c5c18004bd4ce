"""Rows that were picked from a small replicated table, such as each token's bias from those of the experts.

Every rank has the table, so beside a `Permuted` tensor they are picked again in its order, and only the index is sent.
Their shards are right all along: computing such a tensor only forgets where it came from.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold.dtensor.boundary import Entry, Exit, enter, layout_of, leave, whole
from meshfold.dtensor.deferred.permuted import Reorderable, Shuffle, shuffle_of


def narrowed(index: DTensor, length: int) -> DTensor:
    """A copy that takes less to send. An entry that is out of bounds for `length` rows stays so."""
    dtype = next(each for each in (torch.int16, torch.int32, torch.int64) if length < torch.iinfo(each).max)
    layout = replace(layout_of(index), dtype=dtype)
    local = dtensor.local_of(index).long().clamp(-length - 1, length).to(dtype)
    return Exit(index.device_mesh, layout, layout).wrap(local)


class _Source:
    def __init__(self, table: DTensor, index: DTensor) -> None:
        self.layout, self._index = layout_of(table), narrowed(index, len(table))
        self._whole_index: Tensor | None = None

    def own_index(self, shuffle: Shuffle) -> Tensor:
        if self._whole_index is None:
            self._whole_index = whole(self._index, self._index.device_mesh).long() % self.layout.shape[0]
        return self._whole_index[shuffle.own_places()]


class Lookup(Reorderable):
    def __init__(self, rows: DTensor, table: DTensor, source: _Source) -> None:
        super().__init__(layout_of(rows))
        self._table, self._source = dtensor.local_of(table).detach().clone(), source  # The table may be written to.

    def in_order(self, x: DTensor, shuffle: Shuffle) -> DTensor:
        layout = self.layout.placed(shuffle.placements)
        return Exit(shuffle.mesh, layout, layout).wrap(self._table[self._source.own_index(shuffle)])

    def cost(self) -> None:
        """It costs nothing."""

    def compute(self) -> None:
        del self._table


class _LookedUp(dispatch.AutogradFunction):
    """A gradient that comes unsent goes straight to the table. Any other takes the way by which the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: DTensor, table: DTensor, index: DTensor) -> DTensor:
        ctx.source = _Source(table, index)
        return watched.watch(dtensor.detached_alias(rows), Lookup(rows, table, ctx.source))

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[Tensor | None, Tensor | None, None]:
        if not (shuffle := shuffle_of(gradient)):
            return gradient, None, None
        mesh, table, data = shuffle.mesh, ctx.source.layout, shuffle.sharded(shuffle.stored(gradient))
        with hook.unhooked():
            layout = layout_of(data)
            local = enter(data, Entry(layout, Exit(mesh, layout, layout)))
            own = local.new_zeros(table.shape).index_add(0, ctx.source.own_index(shuffle), local)
            summed = table.placed([each if each.is_replicate() else Partial() for each in layout.placements])
            return None, leave([own], [Exit(mesh, summed, table)])[0], None


def looked_up(rows: DTensor, table: DTensor, index: DTensor) -> Tensor:
    """`rows`, which are `table[index]`, as a tensor that knows this."""
    marked: Tensor = _LookedUp.apply(rows, table, index)
    return marked

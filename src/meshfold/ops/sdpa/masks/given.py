"""The masks that callers of attention give directly: a stored tensor, and the ids of documents."""

import itertools

import torch
from torch import Tensor

from meshfold.ops.sdpa.masks.base import Kind, Mask, Tile, hiding_bound
from meshfold.ops.sdpa.masks.table import Region, Row, Table, hull


def _extremes(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of each `size` elements along the last dim."""
    x = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -x.shape[-1] % size)], -1).unflatten(-1, (-1, size))
    return x.amin(-1), x.amax(-1)


class Stored(Mask):
    """A plain tensor with a row for each query and a column for each key."""

    def __init__(self, values: Tensor) -> None:
        self.values = values[(None,) * (4 - values.ndim)]
        super().__init__(self.values.shape, values.dtype, values.device)

    def read(self, tile: Tile) -> Tensor:
        return tile.cut(self.values)

    def classify(self, size: int) -> Tensor:
        is_float = self.dtype != torch.bool
        strips = (self.values if is_float else self.values.view(torch.uint8)).split(size, 2)
        least = _extremes(torch.stack([x.amin((1, 2)) for x in strips], 1), size)[0]
        greatest = _extremes(torch.stack([x.amax((1, 2)) for x in strips], 1), size)[1]
        if not is_float:
            return torch.where(least == greatest, least, Kind.MIXED)
        kinds = torch.where(least > hiding_bound(self.dtype) / 2, Kind.BIASED, Kind.MIXED)
        kinds.masked_fill_((least == 0) & (greatest == 0), Kind.FULL)
        return kinds.masked_fill_(greatest < hiding_bound(self.dtype), Kind.EMPTY)


def _documents_in(ids: Tensor, band: Region) -> Row:
    """A region for each run of one id. It is mixed if that id also stands elsewhere."""
    names, lengths = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    spans = [*itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)]))]
    last, first = dict(zip(names, spans, strict=True)), dict(zip(names[::-1], spans[::-1], strict=True))
    return tuple(
        Region(span, hull([first[name], last[name]]), band.behind, band.ahead, first[name] != last[name])
        for name, span in zip(names, spans, strict=True)
    )


class Documents(Mask):
    """A query sees the keys in a band that have its own id. The ids are a plain tensor, `[batch, length]`."""

    def __init__(self, ids: Tensor, band: Region) -> None:
        batch, length = ids.shape
        super().__init__((batch, 1, length, length), torch.bool, ids.device)
        self.ids, self.band = ids.clone(), band
        rows = [_documents_in(row, band) for row in ids.cpu()]
        self.table = Table(length, length, rows if len(set(rows)) > 1 else rows[:1] or [()])

    def read(self, tile: Tile) -> Tensor:
        in_band = self.band._replace(queries=tile.queries, keys=tile.keys).as_mask(self.device)
        return in_band & (tile.cut(self.ids[:, None, :, None]) == tile.cut(self.ids[:, None, None]))

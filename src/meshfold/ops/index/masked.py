"""Read and write by a mask: masked_select, masked_scatter, nonzero, and masks among indices."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import hook
from meshfold.dtensor import calls, partials
from meshfold.dtensor.boundary import layout_of
from meshfold.engine.dry_run import with_shapes
from meshfold.engine.op import Operand, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import integer_holding
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.index import masks
from meshfold.ops.index.picking import PICKED, ByMask, Picks

Indices = Sequence[Tensor | None]  # as ATen takes them: a mask stands for all of its dims

_READ, _WRITE, _SCATTER = "x[mask]", "x[mask] = values", "masked_scatter of a vector"
_ALONG = "counts of a sharded mask's picks, and the elements that even out the shards of the result"


def _check_one_mesh(name: str, tensors: Sequence[Tensor | None]) -> None:
    mesh, *others = (x.device_mesh for x in tensors if isinstance(x, DTensor))
    if other := next((each for each in others if each != mesh), None):
        raise ValueError(f"{name} needs all tensors on one mesh, got {mesh} and {other}")


@op("masked_select", sends=_ALONG, sample="torch.OP(x, x > 0)")
class MaskedSelect(ByMask):
    is_linear = True

    def __init__(self, input: Operand, mask: Operand) -> None:
        super().__init__([input, mask])

    def rule(self, dtype: torch.dtype) -> Rule:
        return self.rule_for([PICKED])

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        picks = Picks(self, context, inputs)
        return [picks.dealt(torch.atleast_1d(picks.x)[picks.positions])]


@op("nonzero", "argwhere", sends="as masked_select, with one number for each position", sample="torch.OP(x > 0)")
class Nonzero(ByMask):
    def __init__(self, input: Operand, as_tuple: bool = False) -> None:
        super().__init__([input])
        self.shape, self.as_tuple = input.shape, as_tuple

    def rule(self, dtype: torch.dtype) -> Rule:
        if self.as_tuple:
            return self.rule_for(*[[PICKED]] * max(len(self.shape), 1))
        return self.rule_for([PICKED, "coordinate"], coordinate=len(self.shape))

    def _dealt(self, picks: Picks, context: RankContext) -> Tensors:
        """The coordinates of a position travel as one narrow number."""
        flat, *rest = (context.held(dim).to_global(own) for dim, own in enumerate(picks.positions))
        for size, index in zip(self.shape[1:], rest, strict=True):
            flat = flat * size + index
        flat, found = picks.dealt(flat.to(integer_holding(math.prod(self.shape)))).long(), list[Tensor]()
        for size in reversed(self.shape[1:]):
            flat, found = flat // max(size, 1), [flat % max(size, 1), *found]
        return [flat, *found]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        picks = Picks(self, context, inputs)
        found = self._dealt(picks, context) if picks.group.mesh_dims else picks.positions
        return found if self.as_tuple else [torch.stack(list(found), 1)[:, : len(self.shape)]]


@op("nonzero_numpy")
def _nonzero_numpy(input: Operand) -> Nonzero:
    return Nonzero(input, as_tuple=True)


def _positions(x: Tensor) -> tuple[Tensor, ...]:
    function = torch.ops.aten.nonzero_numpy
    return tuple(calls.by_name("nonzero_numpy", function, x) if isinstance(x, DTensor) else function(x))


@op("where", when=lambda *args, **kwargs: len(args) + len(kwargs) == 1)
@Recipe
def _where(condition: Tensor) -> Sequence[Tensor]:
    return _positions(condition)


def _scatter(input: Tensor, mask: Tensor, source: Tensor, in_place: bool) -> Tensor:
    return input.clone().masked_scatter_(mask, source) if in_place else input.masked_scatter(mask, source)


@op(_SCATTER)
class MaskedScatter(ByMask):
    def __init__(self, input: Operand, mask: Operand, source: Operand, in_place: bool) -> None:
        super().__init__([input, mask])
        self.keeps_first, self.source = in_place, self.add_entries(source, [PICKED], broadcasts=False)

    def rule(self, dtype: torch.dtype) -> Rule:
        return self.rule_for(self.names)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        picks = Picks(self, context, inputs)
        if picks.count > (length := picks.length_of(self.source)):
            raise RuntimeError(f"masked_scatter needs {picks.count} elements, but the source has {length}")
        return [torch.atleast_1d(picks.x).index_put(picks.positions, picks.own(self.source))]


def _scattered(input: Tensor, mask: Tensor, source: Tensor, in_place: bool) -> Tensor:
    _check_one_mesh("masked_scatter", [input, mask, source])
    flat = source if source.ndim == 1 else source.reshape(-1)
    return cast(Tensor, calls.by_name(_SCATTER, _scatter, input, mask, flat, in_place))


@op("masked_scatter", sends="as masked_select, from a sharded source", sample="torch.OP(x, x > 0, image)")
@Recipe
def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    return _scattered(input, mask, source, in_place=False)


@op("masked_scatter_")
@Recipe
def _masked_scatter_in_place(input: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not isinstance(input, DTensor):
        return NotImplemented
    partials.assign("masked_scatter_", input, _scattered(input, mask, source, in_place=True))
    return input


class _Subscript(NamedTuple):
    """One mask, and perhaps lists of indices into dims that are not sharded."""

    mask: Tensor
    first_dim: int  # of those that the mask lies over
    lists: list[Tensor | None]  # for each dim

    @staticmethod
    def of(name: str, x: Tensor, indices: Indices) -> "_Subscript | None":
        """None for any other kind of indices."""
        spans, dim = list[tuple[range, Tensor]](), 0
        for index in indices:
            if index is None:
                dim += 1
                continue
            is_mask = index.dtype in masks.DTYPES
            span = range(dim, dim := dim + (index.ndim if is_mask else 1))
            if is_mask:
                masks.check_fit(index, x, span.start)
            if not span or dim > x.ndim or not (is_mask or (index.ndim < 2 and not index.is_floating_point())):
                return None
            spans.append((span, index))
        _check_one_mesh(name, [x, *indices])
        cuts = layout_of(x).cuts
        spans.sort(key=lambda each: (not any(cuts[dim] for dim in each[0]), each[1].dtype not in masks.DTYPES))
        (masked, mask), *others = spans
        if mask.dtype not in masks.DTYPES or any(cuts[dim] for span, _ in others for dim in span):
            return None
        lists: list[Tensor | None] = [None] * x.ndim
        for span, index in others:
            lists[span.start : span.stop] = _positions(index) if index.dtype in masks.DTYPES else [index]
        return _Subscript(mask, masked.start, lists)


class _ListsDiffer(IndexError):
    """A list of indices has another length than the mask has picks. That is right only if the mask picks one."""


class _BySubscript(ByMask):
    def __init__(self, x: Operand, mask: Operand, first_dim: int, lists: Sequence[Operand | None]) -> None:
        given = {dim: each for dim, each in enumerate(lists) if each}
        super().__init__([x, mask], range(first_dim, first_dim + mask.ndim), given)
        self.lists = {dim: self.add_entries(each, [PICKED]) for dim, each in given.items()}

    def picks(self, context: RankContext, inputs: Tensors) -> Picks:
        picks = Picks(self, context, inputs)
        if any(picks.length_of(each) != picks.count for each in self.lists.values()):
            raise _ListsDiffer
        return picks

    def apply(self, function: Any, picks: Picks, context: RankContext, *args: Any) -> Tensor:
        """Call `aten.index` or `aten.index_put` on this rank's picks. An index in a list may be out of range."""
        own = {dim: picks.own(each) for dim, each in self.lists.items()}
        own.update(zip(self.masked, picks.positions, strict=True))
        work = partial(function, picks.x, [*map(own.get, range(max(own) + 1))], *args)
        return cast(Tensor, context.fail_together(work) if self.lists else work())


# A mask of zeros picks nothing, and only lists and values of length 1 fit that.
_OF_ONE_ELEMENT = with_shapes(lambda shapes: [[1] * len(shape) for shape in shapes])


def _indices(mask: Tensor, first_dim: int, lists: Indices) -> Indices:
    return [*lists[:first_dim], mask, *lists[first_dim + mask.ndim :]]


def _read(x: Tensor, *subscript: Any) -> Tensor:
    return cast(Tensor, torch.ops.aten.index(x, _indices(*subscript)))


@op(_READ, dry_run=_OF_ONE_ELEMENT)
class MaskedRead(_BySubscript):
    is_linear = True

    def rule(self, dtype: torch.dtype) -> Rule:
        return self.rule_for(self.list_term)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        picks = self.picks(context, inputs)
        return [picks.dealt(self.apply(torch.ops.aten.index, picks, context))]


def _write(x: Tensor, mask: Tensor, first_dim: int, lists: Indices, values: Tensor, accumulate: bool) -> Tensor:
    return cast(Tensor, torch.ops.aten.index_put(x, _indices(mask, first_dim, lists), values.squeeze(), accumulate))


@op(_WRITE, dry_run=_OF_ONE_ELEMENT)
class MaskedWrite(_BySubscript):
    keeps_first = True

    def __init__(
        self,
        x: Operand,
        mask: Operand,
        first_dim: int,
        lists: Sequence[Operand | None],
        values: Operand,
        accumulate: bool,
    ) -> None:
        super().__init__(x, mask, first_dim, lists)
        self.accumulate, self.values_shape = accumulate, values.shape
        self.sizes = dict(zip(self.names, x.shape, strict=True))
        self._check_values(None)
        self.values = self.add_entries(values, self.list_term)

    def _check_values(self, count: int | None) -> None:
        """`count` is None as long as it is not known."""
        shape = [self.sizes.get(name, count) for name in self.list_term]
        matched = [*[1] * len(self.values_shape), *shape][len(shape) :]
        if any(
            length not in (size, None) for size, length in zip(self.values_shape, matched, strict=True) if size != 1
        ):
            shown = ", ".join("picks" if size is None else str(size) for size in shape)
            raise RuntimeError(f"a value of shape {list(self.values_shape)} does not fit [{shown}]")

    def rule(self, dtype: torch.dtype) -> Rule:
        return self.rule_for(self.names)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        picks = self.picks(context, inputs)
        self._check_values(picks.count)
        own = picks.own(self.values)
        own = own.reshape(own.shape[max(own.ndim - len(self.list_term), 0) :])
        return [self.apply(torch.ops.aten.index_put, picks, context, own, self.accumulate)]


def read(x: Tensor, indices: Indices) -> Tensor:
    """`aten.index`, with a mask among the indices."""
    with hook.unhooked(), suppress(_ListsDiffer):
        if subscript := _Subscript.of(_READ, x, indices):
            return cast(Tensor, calls.by_name(_READ, _read, x, *subscript))
    return cast(Tensor, torch.ops.aten.index(x, masks.as_positions(x, indices)))


def written(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """`aten.index_put`, with a mask among the indices."""
    with hook.unhooked(), suppress(_ListsDiffer):
        if subscript := _Subscript.of(_WRITE, x, indices):
            _check_one_mesh(_WRITE, [x, *indices, values])
            return cast(Tensor, calls.by_name(_WRITE, _write, x, *subscript, values, accumulate))
    return cast(Tensor, torch.ops.aten.index_put(x, masks.as_positions(x, indices), values, accumulate))

"""flip, roll and pad: each output element is one of the input, or a constant. One exchange for each sharded dim."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold.engine.dry_run import at_real_size
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import op
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.comm.reshard import resized
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names, term
from meshfold.ops.shape.slice_scatter import result_like
from meshfold.ops.shape.split_cat import ALONG


class _Stretch(NamedTuple):
    """Neighbours in the output. They are `source`, rising or falling; its one element again and again; or constants."""

    source: range
    length: int

    def part(self, start: int, stop: int) -> "_Stretch":
        places = range(self.length)[max(start, 0) : max(stop, 0)]
        source = self.source[places.start : places.stop] if len(self.source) == self.length else self.source
        return _Stretch(source if places else range(0), len(places))

    @property
    def held(self) -> IndexSet:
        return IndexSet.of([self.source[:: self.source.step]])


def _copied(*sources: range) -> list[_Stretch]:
    return [_Stretch(source, len(source)) for source in sources]


def _cut(stretches: Sequence[_Stretch], run: range) -> list[_Stretch]:
    starts = accumulate((each.length for each in stretches), initial=0)
    return [each.part(run.start - start, run.stop - start) for each, start in zip(stretches, starts, strict=False)]


class Remapping(Op):
    runs = Runs.ON_EMPTY_SHARD
    keeps_channels_last = True

    def __init__(self, input: Operand, dims: Mapping[int, Sequence[_Stretch]], constant: Any = 0) -> None:
        self.operands, self.input, self.dims, self.constant = (input,), input, dims, constant

    def rule(self, dtype: torch.dtype) -> Rule:
        names = {dim: f"out{dim}" for dim in self.dims}
        return Rule(
            [term(self.input.ndim)],
            [term(self.input.ndim, names)],
            sizes={names[dim]: sum(each.length for each in stretches) for dim, stretches in self.dims.items()},
            follows={name: dim_name(dim) for dim, name in names.items()},
            additive=self.constant == 0,
        )

    def _owed(self, context: RankContext, dim: int, coordinate: Coordinate) -> list[_Stretch]:
        return _cut(self.dims[dim], context.output_layout().held(dim, coordinate).run)

    def _exchange(self, context: RankContext, dim: int) -> Exchange:
        return Exchange(
            context.group_splitting(dim_name(dim)),
            dim,
            held=lambda c: [context.plan.inputs[0].held(dim, c)],
            wanted=lambda c: [each.held for each in self._owed(context, dim, c)],
        )

    def prepare(self, context: RankContext) -> None:
        self.steps = [
            (dim, self._exchange(context, dim), self._owed(context, dim, context.coordinate)) for dim in self.dims
        ]

    def _laid_out(self, fetched: Tensor, stretch: _Stretch, dim: int) -> Tensor:
        shape = resized(fetched, dim, stretch.length)
        if stretch.length and not stretch.source:
            return fetched.new_full(shape, self.constant)
        return fetched.flip(dim) if stretch.source.step < 0 else fetched.expand(shape)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x,) = inputs
        for dim, exchange, stretches in self.steps:
            fetched = exchange(context.group(), x)
            x = torch.cat([self._laid_out(*each, dim) for each in zip(fetched, stretches, strict=True)], dim)
        return [x if self.steps else x.clone()]


def _listed(dims: Sequence[Any]) -> Sequence[int]:
    return dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims


@op("flip", sends=ALONG, sample="torch.OP(x, [0, 1])")
def _flip(input: Operand, *listed: int, dims: int | Sequence[int] | None = None) -> Op:
    flipped = {input.dim(dim) for dim in _listed(listed if dims is None else [dims])} if input.ndim else ()
    return Remapping(input, {dim: _copied(range(input.shape[dim])[::-1]) for dim in sorted(flipped)})


op("flipud")(partial(_flip, dims=0))
op("fliplr")(partial(_flip, dims=1))


class FlatRoll(Op):
    def __init__(self, input: Operand) -> None:
        self.operands, self.ndim = (input,), input.ndim

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule([term(self.ndim)], [term(self.ndim)], whole=dim_names(range(self.ndim)))


@op("roll", sends=f"with dims: {ALONG}", sample="torch.OP(x, 1, 1)")
def _roll(input: Operand, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Op:
    along = _listed([dims]) or [0] * (input.ndim == 1)
    if not along or 0 in input.shape:
        return FlatRoll(input)
    firsts = dict.fromkeys(map(input.dim, along), 0)
    for shift, dim in zip(_listed([shifts]), map(input.dim, along), strict=True):
        firsts[dim] = (firsts[dim] - shift) % input.shape[dim]
    return Remapping(
        input, {dim: _copied(range(first, input.shape[dim]), range(first)) for dim, first in firsts.items()}
    )


def _padded(length: int, before: int, after: int, mode: str) -> list[_Stretch]:
    """A negative amount crops."""
    front, back, whole = max(before, 0), max(after, 0), range(length)
    if mode == "reflect":
        stretches = _copied(range(front, 0, -1), whole, range(length - 2, length - 2 - back, -1))
    elif mode == "circular":
        kept = whole[front - before : length + after - back]
        return _copied(kept[len(kept) - front :], kept, kept[:back])
    else:
        first, last = (whole[:1], whole[-1:]) if mode == "replicate" else (range(0), range(0))
        stretches = [_Stretch(first, front), *_copied(whole), _Stretch(last, back)]
    return _cut(stretches, range(front - before, front + length + after))


def _rehearse_pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    torch.nn.functional.pad(torch.empty_like(input, device="meta"), pad, mode, value)
    torch.nn.functional.pad(input[(slice(1),) * input.ndim], [0] * len(pad), mode, value)
    input.new_full((), value or 0)  # it may overflow
    return result_like(input)


@op("pad", sends=ALONG, sample="F.OP(x, (2, 1, 0, -1), value=3)", dry_run=at_real_size(_rehearse_pad))
def _pad(input: Operand, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Op:
    pairs = zip(range(input.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False)
    dims = {dim: _padded(input.shape[dim], before, after, mode) for dim, before, after in pairs if before or after}
    return Remapping(input, dims, value or 0)


def _rehearse_constant_pad(input: Tensor, pad: Sequence[int], value: Any = 0, out: Any = None) -> Tensor:
    input.new_full((), value)
    return _rehearse_pad(input, pad)


@op("constant_pad_nd", dry_run=at_real_size(_rehearse_constant_pad))
def _constant_pad(input: Operand, pad: Sequence[int], value: float = 0) -> Op:
    return _pad(input, pad, "constant", value)

"""Write a value into a box of a tensor: slice_scatter, select_scatter and what `x[...] = value` comes to."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold.dtensor import calls, partials
from meshfold.engine.dry_run import DryRun, at_real_size
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import REGISTRY, op
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names, term
from meshfold.ops.shape.split_cat import ALONG

ASSIGNMENT = "x[...] = value"

Box = Sequence[range]  # the indices that are written, along each dim


def _within(picked: range, run: range) -> range:
    """The positions in `picked` of the indices that lie in `run`."""
    first, stop = (len(range(picked.start, min(edge, picked.stop), picked.step)) for edge in (run.start, run.stop))
    return range(first, stop)


class Assignment(Op):
    """`along` gives the dim of the input that each dim of the value lies along; None for one of size 1."""

    runs = Runs.ALWAYS

    def __init__(self, input: Operand, value: Operand, box: Box, along: Sequence[int | None], in_place: bool) -> None:
        self.operands, self.input, self.value, self.box, self.in_place = (input, value), input, value, box, in_place
        self.partial = {dim for dim, picked in enumerate(box) if picked != range(input.shape[dim])}
        varies = [dim is not None and size == len(box[dim]) for dim, size in zip(along, value.shape, strict=True)]
        self.value_dims = {dim: own for own, dim in enumerate(along) if dim is not None and varies[own]}
        self.shifted = {dim for dim, own in self.value_dims.items() if dim in self.partial and own in value.sharded}

    def rule(self, dtype: torch.dtype) -> Rule:
        names = {own: f"v{dim}" if dim in self.partial else dim_name(dim) for dim, own in self.value_dims.items()}
        full, value = term(self.input.ndim), [names.get(own, "1") for own in range(self.value.ndim)]
        whole = frozenset(f"v{dim}" for dim in (self.partial - self.shifted) & self.value_dims.keys())
        return Rule(
            [full, value],
            [full],
            indexed=dim_names(self.partial),
            whole=whole,
            ordered=dim_names(self.partial),
            follows={f"v{dim}": dim_name(dim) for dim in self.shifted},
            additive=self.value.dtype == dtype,
        )

    def _owed(self, context: RankContext, dim: int, coordinate: Coordinate) -> range:
        return _within(self.box[dim], context.plan.inputs[0].held(dim, coordinate).run)

    def _exchange(self, context: RankContext, dim: int) -> Exchange:
        own = self.value_dims[dim]
        return Exchange(
            context.group_splitting(dim_name(dim)),
            own,
            held=lambda c: [context.plan.inputs[1].held(own, c)],
            wanted=lambda c: [IndexSet.of([self._owed(context, dim, c)])],
        )

    def prepare(self, context: RankContext) -> None:
        self.exchanges = {dim: self._exchange(context, dim) for dim in sorted(self.shifted)}
        self.owed = {dim: self._owed(context, dim, context.coordinate) for dim in self.partial}
        self.slices = [slice(None)] * self.input.ndim
        for dim, owed in self.owed.items():
            own, offset = self.box[dim][owed.start : owed.stop], context.held(dim).run.start
            self.slices[dim] = slice(own[0] - offset, own[-1] + 1 - offset, own.step) if own else slice(0)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, value = inputs
        for dim, own in self.value_dims.items():
            if dim in self.exchanges:
                (value,) = self.exchanges[dim](context.group(), value)
            elif dim in self.owed:
                value = value.narrow(own, self.owed[dim].start, len(self.owed[dim]))
        shape = [value.shape[self.value_dims[dim]] if dim in self.value_dims else 1 for dim in range(x.ndim)]
        if not self.in_place:
            x = x.clone()
        elif value.untyped_storage() is x.untyped_storage():
            value = value.clone()  # an overlap would be an error on some ranks only
        x[tuple(self.slices)].copy_(value.reshape(shape))
        return [x]


def result_like(input: Tensor, *others: Any, **options: Any) -> Tensor:
    """A rehearsal's result: no data, the dtype of `input`, and a gradient if any tensor has one."""
    recorded = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (input, *others))
    inexact = input.is_floating_point() or input.is_complex()
    return torch.empty(0, dtype=input.dtype, requires_grad=recorded and inexact)


def _as_scatter(view: str) -> DryRun:
    def rehearsal(input: Tensor, src: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Tensor:
        if (shape := getattr(torch.ops.aten, view)(input, *args, **kwargs).shape) != src.shape:
            raise RuntimeError(f"{view}_scatter needs src of shape {list(shape)}, got {list(src.shape)}")
        return result_like(input, src)

    return at_real_size(rehearsal)


def _box(input: Operand, dim: int, picked: range) -> Box:
    return [picked if d == dim else range(size) for d, size in enumerate(input.shape)]


@op("slice_scatter", sends=ALONG, sample="torch.OP(pairs, x, 1, 1)", dry_run=_as_scatter("slice"))
def _slice_scatter(
    input: Operand, src: Operand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Op:
    box = _box(input, input.dim(dim), range(input.shape[dim])[start:end:step])
    return Assignment(input, src, box, range(input.ndim), in_place=False)


@op("select_scatter", sends=ALONG, sample="torch.OP(x, row, 0, 1)", dry_run=_as_scatter("select"))
def _select_scatter(input: Operand, src: Operand, dim: int, index: int) -> Op:
    dim, index = input.dim(dim), index % input.shape[dim]
    others = [d for d in range(input.ndim) if d != dim]
    return Assignment(input, src, _box(input, dim, range(index, index + 1)), others, in_place=False)


@op(ASSIGNMENT, dry_run=at_real_size(result_like))
def _assigned(input: Operand, value: Operand, box: Box, along: Sequence[int | None], in_place: bool) -> Assignment:
    return Assignment(input, value, box, along, in_place)


def assign(x: DTensor, places: Sequence[int | range | None], value: Tensor) -> None:
    dims = iter(range(x.ndim))
    numbered = [(None if place is None else next(dims), place) for place in places]
    shown = [(dim, 1 if place is None else len(place)) for dim, place in numbered if not isinstance(place, int)]
    matched = [*[(None, 1)] * value.ndim, *shown][len(shown) :]
    if any(size not in (1, length) for size, (_, length) in zip(value.shape, matched, strict=True)):
        raise RuntimeError(f"a value of shape {list(value.shape)} does not fit {[length for _, length in shown]}")
    box = [range(each, each + 1) if isinstance(each, int) else each for each in places if each is not None]
    in_place = not partials.is_recorded(x, value)
    arguments = x, partials.fitted_to(x, value), box, [dim for dim, _ in matched], in_place
    partials.assign(ASSIGNMENT, x, calls.call(REGISTRY[ASSIGNMENT], result_like, arguments, {}))

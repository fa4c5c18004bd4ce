"""Ops that cut or join along a dim. Each is one exchange, of the elements whose owner changes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Replicate

from meshfold._torch import compiling, dispatch, dtensor
from meshfold.engine.dry_run import DryRun, at_real_size, on_miniatures, with_shapes
from meshfold.engine.op import Native, Op, Operand, Saves, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names, term

ALONG = "the elements that change hands, in one exchange"


class Rearrangement(Op):
    """An op whose operands and outputs differ in the length of one dim."""

    def __init__(self, operands: Sequence[Operand], dim: int, lengths: Sequence[int]) -> None:
        self.operands, self.input, self.dim, self.lengths = tuple(operands), operands[0], dim, lengths
        self.name = dim_name(dim)

    def rule(self, dtype: torch.dtype) -> Rule:
        inputs = [self.name, *(f"in{n}" for n in range(1, len(self.operands)))]
        outputs = {f"out{n}": length for n, length in enumerate(self.lengths)}
        left, right = ([term(self.input.ndim, {self.dim: name}) for name in side] for side in (inputs, outputs))
        rule = Rule(left, right, sizes=outputs, follows=dict.fromkeys([*inputs[1:], *outputs], self.name))
        return replace(rule, additive=all(each.dtype == dtype for each in self.operands))

    def held(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        return [context.plan.inputs[0].held(self.dim, coordinate)]

    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        """What the rank at `coordinate` needs, in the indices of `held`."""
        raise NotImplementedError

    def owed(self, context: RankContext, coordinate: Coordinate, output: int = 0) -> IndexSet:
        return context.output_layout(output).held(self.dim, coordinate)

    def prepare(self, context: RankContext) -> None:
        self.exchange = Exchange(
            context.group_splitting(self.name),
            self.dim,
            lambda c: self.held(context, c),
            lambda c: self.wanted(context, c),
        )

    def fetched(self, context: RankContext, inputs: Tensors) -> Tensors:
        """What is wanted, for an op that goes on to make a new tensor from it."""
        return inputs if self.exchange.changes_nothing else self.exchange(context.group(), *inputs)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return self.exchange(context.group(), *inputs)


class SplitOp(Rearrangement):
    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        starts = accumulate(self.lengths[:-1], initial=0)
        return [self.owed(context, coordinate, n).shifted(start) for n, start in enumerate(starts)]


def as_view(name: str) -> DryRun:
    """Rehearse a copying op as its view, which costs no memory at the real size."""

    def rehearsal(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        views = getattr(torch.ops.aten, name)(input, *args, **kwargs)
        return tuple(views) if isinstance(views, list) else views

    return at_real_size(rehearsal)


@op("split_with_sizes_copy", dry_run=as_view("split_with_sizes"))
def _split_with_sizes(input: Operand, split_sizes: Sequence[int], dim: int = 0) -> Op:
    return SplitOp([input], input.dim(dim), split_sizes)


@op("split_copy", dry_run=as_view("split"))
def _split(input: Operand, split_size: int, dim: int = 0) -> Op:
    indices = range(input.shape[dim])
    lengths = [len(indices[start : start + split_size]) for start in indices[:: split_size or 1]]
    return SplitOp([input], input.dim(dim), lengths or [0])


def _picked(input: Operand, dim: int, start: int | None, end: int | None, step: int) -> range:
    return range(input.shape[dim])[start:end:step]


@op("slice_copy", dry_run=as_view("slice"))
class Slice(Rearrangement):
    def __init__(
        self, input: Operand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> None:
        self.picked = _picked(input, dim, start, end, step)
        super().__init__([input], input.dim(dim), [len(self.picked)])

    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        run = self.owed(context, coordinate).run
        own = self.picked[run.start : run.stop]
        return [IndexSet.of([range(own[0], own[-1] + 1)] if own else [])]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return [torch.ops.aten.slice(super().forward(context, *inputs)[0], self.dim, None, None, self.picked.step)]


class Cat(Rearrangement):
    """`ignored` are tensors of shape `[0]`, which PyTorch takes beside any others."""

    reads_given = True

    def __init__(self, tensors: Sequence[Operand], ignored: Sequence[Operand], dim: int) -> None:
        dim = tensors[0].dim(dim)
        super().__init__(tensors, dim, [sum(x.shape[dim] for x in tensors)])
        self.ignored = tuple(ignored)
        self.starts = [*accumulate((x.shape[dim] for x in tensors[:-1]), initial=0)]
        self.operands += self.ignored

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = super().rule(dtype)
        inputs = [*rule.inputs[: len(self.starts)], *[["none"]] * len(self.ignored)]
        return replace(rule, inputs=inputs, whole=frozenset(["none"] * len(self.ignored)))

    def held(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        layouts = zip(context.plan.inputs, self.starts, strict=False)
        return [layout.held(self.dim, coordinate).shifted(start) for layout, start in layouts]

    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        return [self.owed(context, coordinate)]

    def prepare(self, context: RankContext) -> None:
        super().prepare(context)
        plan, cutting = context.plan, context.group_splitting(self.name)
        self.whole = [
            n
            for n, (old, new) in enumerate(zip(plan.sources, plan.inputs[: len(self.starts)], strict=False))
            if list(old.placements)
            == [Replicate() if m in cutting.mesh_dims else p for m, p in enumerate(new.placements)]
        ]
        if self.whole:
            self.of_others = Exchange(
                cutting,
                self.dim,
                lambda c: [IndexSet(()) if n in self.whole else x for n, x in enumerate(self.held(context, c))],
                lambda c: self.wanted(context, c),
            )

    def _without_sending_whole(self, given: Tensors, tensors: Tensors, back: bool) -> Tensors:
        """An operand that every rank has is cut only so that its gradient is sharded."""
        wholes = [(self.starts[n], given[n].detach().to(tensors[n].dtype)) for n in self.whole]
        at_hand = [(range(start, start + x.shape[self.dim]), x) for start, x in wholes]
        others = [x.narrow(self.dim, 0, 0) if n in self.whole else x for n, x in enumerate(tensors)]
        return self.of_others.carry(others, back, at_hand)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        given = context.given if self.whole and not dispatch.is_transforming() else None
        shortcut = partial(self._without_sending_whole, given) if given else None
        tensors = [x.to(context.dtypes[0]) for x in inputs[: len(self.starts)]]
        return context.group().carry(self.exchange.carry, tensors, shortcut=shortcut)


def _may_cross_ranks(tensors: object = None, dim: object = 0, **options: object) -> bool:
    """Otherwise the ATen op takes the short path, which costs less than a crossing to the shards and back."""
    if options or type(dim) is not int or compiling.is_active():
        return True
    return not dtensor.join_on_each_shard(tensors, dim)


@op("cat", also=["concat", "concatenate"], when=_may_cross_ranks, sends=ALONG, sample="torch.OP([x, pairs], 1)")
def _cat(tensors: Sequence[Operand], dim: int = 0) -> Op:
    ignored = [x for x in tensors if x.shape == (0,) and any(other.ndim > 1 for other in tensors)]
    return Cat([x for x in tensors if x not in ignored], ignored, dim)


class Differences(Cat):
    """Each rank fetches its part of the joined operands, and the `n` elements after it."""

    def __init__(self, parts: Sequence[Operand], n: int, dim: int) -> None:
        super().__init__(parts, (), dim)
        self.n, self.lengths = n, [max(self.lengths[0] - n, 0)]

    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        own = self.owed(context, coordinate).run
        return [IndexSet.of([range(own.start, own.stop + self.n)] if own else [])]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return [super().forward(context, *inputs)[0].diff(self.n, self.dim)]


class NoDifferences(Op):
    """With `n=0`, PyTorch copies the input and ignores what should go before and after it."""

    def __init__(self, input: Operand) -> None:
        self.operands = (input,)

    def rule(self, dtype: torch.dtype) -> Rule:
        dims = term(self.operands[0].ndim)
        return Rule([dims], [dims], additive=True)

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return [inputs[0].clone()]


@op("diff", sends="the elements that change hands, and their neighbours, in one exchange", sample="torch.OP(x)")
def _diff(
    input: Operand, n: int = 1, dim: int = -1, prepend: Operand | None = None, append: Operand | None = None
) -> Op:
    return Differences([x for x in (prepend, input, append) if x], n, dim) if n else NoDifferences(input)


class Halves(Rearrangement):
    """An op on the two halves of a dim. Each rank fetches its part of both, and runs the op on them."""

    saves = Saves(inputs=(0,))

    def __init__(self, input: Operand, dim: int = -1) -> None:
        super().__init__([input], input.dim(dim), [input.shape[dim] // 2])

    def rule(self, dtype: torch.dtype) -> Rule:
        return replace(super().rule(dtype), additive=False)

    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        own = self.owed(context, coordinate)
        return [IndexSet.union([own, own.shifted(self.lengths[0])])]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return self.native(context.call, self.fetched(context, inputs))


def _same_parity(shapes: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    return [[size if size < 2 else 2 + size % 2 for size in shape] for shape in shapes]


op("glu", sends=ALONG, sample="F.OP(pairs)", dry_run=with_shapes(_same_parity))(Halves)


class Repetition(Rearrangement):
    def __init__(self, input: Operand, repeats: int, dim: int) -> None:
        super().__init__([input], dim, [input.shape[dim] * repeats])
        self.repeats = repeats

    def wanted(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        run = self.owed(context, coordinate).run
        return [IndexSet.of([range(run.start // self.repeats, -(-run.stop // self.repeats))] if run else [])]

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return [inputs[0].repeat_interleave(self.repeats, self.dim)]

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        run = self.owed(context, context.coordinate).run
        (repeated,) = self.native(context.call, self.fetched(context, inputs))
        return [repeated.narrow(self.dim, run.start % self.repeats if run else 0, len(run))]


class FlatRepetition(Repetition):
    """Without a dim, the input is flattened first. Its shards are then runs of the flat indices."""

    def __init__(self, input: Operand, repeats: int) -> None:
        Rearrangement.__init__(self, [input], 0, [math.prod(input.shape) * repeats])
        self.repeats = repeats

    def rule(self, dtype: torch.dtype) -> Rule:
        names = dim_names(range(self.input.ndim))
        follows = dict.fromkeys(["flat"], self.name) if names else {}
        rule = Rule([term(self.input.ndim)], [["flat"]], sizes={"flat": self.lengths[0]}, follows=follows)
        return linear_in_first(
            replace(rule, becomes=dict.fromkeys(names - {self.name}, self.name)), self.operands, dtype
        )

    def held(self, context: RankContext, coordinate: Coordinate) -> Sequence[IndexSet]:
        rows, width = context.plan.inputs[0].held(0, coordinate), math.prod(self.input.shape[1:])
        return [IndexSet.of(range(run.start * width, run.stop * width) for run in rows.runs)]

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return super().native(call, [inputs[0].flatten()])

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return super().forward(context, inputs[0].flatten())


def _rehearse_repeat(input: Tensor, repeats: Any = None, *args: Any, output_size: Any = None, **kwargs: Any) -> Tensor:
    if not isinstance(repeats, int):
        return input
    return input.repeat_interleave(min(repeats, 1), *args, **kwargs)


@op(
    "repeat_interleave",
    sends=f"with a number of repeats: {ALONG}",
    sample="torch.OP(x, 2, 1)",
    dry_run=on_miniatures(_rehearse_repeat),
)
def _repeat_interleave(
    input: Operand | None = None,
    repeats: int | Operand | None = None,
    dim: int | None = None,
    output_size: int | None = None,
) -> Op | None:
    if input is None or not isinstance(repeats, int):
        return None
    op = FlatRepetition(input, repeats) if dim is None or not input.ndim else Repetition(input, repeats, input.dim(dim))
    if output_size not in (None, op.lengths[0]):
        raise RuntimeError(f"repeat_interleave needs output_size to be {op.lengths[0]}, got {output_size}")
    return op

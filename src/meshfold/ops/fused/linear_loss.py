"""The cross entropy of a linear layer's output, which is made one block of rows at a time.

A reduced loss makes its gradients in the forward, while it has each block: three matmuls in all, and with sharded
classes one collective a block. Any other call merges once, and its backward makes the blocks again.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.autograd import OwnBackward
from meshfold.engine.library import FusedOp, Result
from meshfold.engine.op import Gradients, Operand, Runs, Saved, Saves, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.folds import compute_dtype, state_dtype
from meshfold.local.matmul import add_product, block_length
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Plan
from meshfold.mesh.plan.rule import Rule, term
from meshfold.ops.fused.checks import require, require_tensors
from meshfold.ops.fused.loss import with_z_loss

_NAME = "linear_cross_entropy"
_ROW_OUTPUTS = range(2, 6)  # as those of a cross entropy
_GRADIENTS = range(6, 11)  # made ahead, for each of the five tensors


class _Tensors(NamedTuple):
    input: Any
    linear_weight: Any
    target: Any
    linear_bias: Any
    weight: Any


class _Totals:
    """The gradients, as blocks add to them."""

    def __init__(self, given: _Tensors, wanted: Sequence[bool]) -> None:
        self._given, self._wide = given, compute_dtype(given.input.dtype)
        self._wanted, self.found = _Tensors(*wanted), _Tensors(*[None] * len(given))._asdict()
        for name in ("input", "target"):
            if getattr(self._wanted, name):
                self.found[name] = torch.empty_like(getattr(given, name), memory_format=torch.contiguous_format)

    def _sum(self, name: str, part: Tensor) -> None:
        self.found[name] = part if self.found[name] is None else self.found[name] + part

    def add(self, rows: slice, of_logits: Any, of_target: Any = None, of_weight: Any = None) -> None:
        x, matrix, flat = self._given.input[rows], self._given.linear_weight.flatten(0, -2), of_logits.flatten(1)
        if self._wanted.input:
            self.found["input"][rows] = add_product(None, flat, matrix, x.dtype)
        if self._wanted.linear_weight:
            self.found["linear_weight"] = add_product(self.found["linear_weight"], flat.T, x, self._wide)
        if self._wanted.target:
            self.found["target"][rows] = of_target
        if self._wanted.linear_bias:
            self._sum("linear_bias", of_logits.sum(0, dtype=self._wide))
        if self._wanted.weight:
            self._sum("weight", of_weight)

    def all(self) -> list[Tensor | None]:
        return [x if x is None else x.view(own.shape) for x, own in zip(self.found.values(), self._given, strict=True)]


@op(
    f"meshfold::{_NAME}",
    schema="(Tensor input, Tensor linear_weight, Tensor target, Tensor? linear_bias, Tensor? weight, str reduction, "
    "int ignore_index, float label_smoothing, float z_loss, int rows, ScalarType dtype, int ahead) "
    f"-> ({', '.join(['Tensor'] * _GRADIENTS.stop)})",
    sends="as cross_entropy, but once for each block if a reduced loss needs gradients; and the input's gradient",
    sample="meshfold.OP(pairs, image[0].T, labels, linear_bias=row, z_loss=0.1)",
)
class LinearCrossEntropy(FusedOp):
    """`ahead` has a bit for each tensor whose gradient the forward makes. `rows` are those of a block, or 0."""

    runs, compiles_whole = Runs.ALWAYS, False

    def __init__(
        self,
        input: Operand,
        linear_weight: Operand,
        target: Operand,
        linear_bias: Operand | None,
        weight: Operand | None,
        reduction: str,
        ignore_index: int,
        label_smoothing: float,
        z_loss: float,
        rows: int,
        dtype: torch.dtype,
        ahead: int,
    ) -> None:
        self._given = _Tensors(input, linear_weight, target, linear_bias, weight)
        self.operands = tuple(x for x in self._given if x)
        self._logits = Operand(0, (input.shape[0], *linear_weight.shape[:-1]), input.dtype, True)
        options = ignore_index, label_smoothing, z_loss
        self._whole, self._by_row = (
            with_z_loss(_NAME, self._logits, target, weight, each, *options) for each in (reduction, "none")
        )
        self._reduction, self._rows, self._dtype = reduction, rows, dtype
        self._ahead = [bool(ahead >> n & 1) for n in range(len(self._given))]
        self.saves = Saves(range(len(self.operands)), [1, *(_GRADIENTS if ahead else _ROW_OUTPUTS)])

    def results(self) -> Sequence[Result]:
        loss, *kept = self._whole.results()[: _ROW_OUTPUTS.stop]
        dtypes = (x and (x.dtype if n in (0, 2) else compute_dtype(x.dtype)) for n, x in enumerate(self._given))
        made = zip(self._given, dtypes, self._ahead, strict=True)
        return [
            (loss[0], self._dtype),
            *kept,
            *((x.shape, dtype) if is_made else ((0,), self._dtype) for x, dtype, is_made in made),
        ]

    def rule(self, dtype: torch.dtype) -> Rule:
        rule, (rows, *classes) = self._whole.rule(dtype), term(self._logits.ndim)
        terms = _Tensors([rows, "features"], [*classes, "features"], rule.inputs[1], classes, classes[:1])
        made = (each if is_made else ["none"] for each, is_made in zip(terms, self._ahead, strict=True))
        features = frozenset({"features"})
        return replace(
            rule,
            inputs=[each for each, x in zip(terms, self._given, strict=True) if x],
            outputs=[*rule.outputs[: _ROW_OUTPUTS.stop], *made],
            folded=rule.folded | features,
            whole=features,
            fetched=features,
            holds_gradients=True,
        )

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        self._whole.validate(context, inputs[1:])

    def _named(self, inputs: Sequence[Any]) -> _Tensors:
        remaining = iter(inputs)
        return _Tensors(*(x and next(remaining) for x in self._given))

    def _of_logits(self, context: RankContext) -> RankContext:
        """The same ranks, as the loss sees them."""
        plan, sources = context.plan, self._named(context.plan.sources)
        logits = plan.sources[0].beside(plan.sources[0].replicated().placements, self._logits.shape, self._logits.dtype)
        layouts = tuple(each for each in (logits, sources.target, sources.weight) if each)
        rule = self._by_row.rule(self._dtype).bind([each.shape for each in layouts])
        return RankContext(Plan(rule, layouts, plan.roles, plan.prices), context.comm, [])

    def _blocks(self, context: RankContext, given: _Tensors) -> Iterator[slice]:
        """Ranks that share rows must cut them alike, whatever their own number of classes."""
        matrix = context.plan.inputs[1]
        length = self._rows or block_length(
            matrix.largest_shard // max(matrix.shape[-1], 1), matrix.largest_shard, given.input.device.type
        )
        return (slice(start, start + length) for start in range(0, max(len(given.input), 1), length))

    def _operands(self, given: _Tensors, rows: slice) -> list[Tensor]:
        """Those of the loss, for a block."""
        x, classes = given.input[rows], given.linear_weight.shape[:-1]
        logits = add_product(None, x, given.linear_weight.flatten(0, -2).T, x.dtype).view(len(x), *classes)
        logits = logits if given.linear_bias is None else logits.add_(given.linear_bias)
        return [logits, given.target[rows], *([] if given.weight is None else [given.weight])]

    def _gradients(
        self, context: RankContext, operands: Tensors, outputs: Sequence[Any], gradient: Tensor, wanted: _Tensors
    ) -> Gradients:
        """Of the operands of the loss, from the `gradient` of each row's."""
        saved = Saved(dict(enumerate(operands)), dict(enumerate(outputs)), [True, wanted.target, wanted.weight])
        return self._by_row.backward(context, saved, gradient, *[None] * 8)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        given, loss, inner = self._named(inputs), self._by_row, self._of_logits(context)
        totals, one = _Totals(given, self._ahead), given.input.new_ones(())

        def with_gradients(rows: slice) -> Tensors:
            outputs = loss.forward(inner, *(operands := self._operands(given, rows)))
            totals.add(rows, *self._gradients(inner, operands, outputs, one, _Tensors(*self._ahead)))
            return [outputs[0], *outputs[2:6]]

        def states(rows: slice) -> Any:
            logits, target, *weight = self._operands(given, rows)
            return loss.states(inner, logits, target, loss.along_classes(weight))

        if any(self._ahead):
            losses, *kept = map(torch.cat, zip(*map(with_gradients, self._blocks(context, given)), strict=True))
        else:
            folds = (zip(*each, strict=True) for each in zip(*map(states, self._blocks(context, given)), strict=True))
            joined = [(fold[0], tuple(map(torch.cat, zip(*parts, strict=True)))) for fold, parts in folds]
            losses, _, *kept = loss.finished(inner, one, given.target, loss.merge_classes(context, joined))[:6]
        total, divisor = self._whole.reduce_rows(context, kept[2], losses)
        made = (one.new_empty(0) if each is None else each for each in totals.all())
        return [total, divisor.to(state_dtype(one.dtype)), *kept, *made]

    def backward(self, context: RankContext, saved: Saved, *gradients: Any) -> Gradients:
        given, inner = self._named([*saved.inputs.values()]), self._of_logits(context)
        wanted = _Tensors(*map(bool, self._named(saved.needs_gradient)))
        gradient = self._whole.row_gradient(saved, gradients[0])
        if self._reduction == "none" and gradient.ndim < self._logits.ndim:
            gradient = gradient.unsqueeze(1)
        if torch.is_grad_enabled():
            found = self._followed(inner, given, gradient, wanted)
        elif any(self._ahead):
            gradient = gradient.nan_to_num(math.nan, 0, 0).where(saved.outputs[1] == 0, gradient)  # no row counts
            made = zip(map(saved.outputs.get, _GRADIENTS), given, wanted, strict=True)
            found = [_scaled(x, gradient, own.dtype) if is_wanted else None for x, own, is_wanted in made]
        else:
            totals = _Totals(given, wanted)
            for rows in self._blocks(context, given):
                outputs = [None, saved.outputs[1], *(saved.outputs[n][rows] for n in _ROW_OUTPUTS)]
                own = gradient[rows] if gradient.ndim else gradient
                totals.add(rows, *self._gradients(inner, self._operands(given, rows), outputs, own, wanted))
            found = totals.all()
        return [each for each, x in zip(found, self._given, strict=True) if x]

    def _followed(self, context: RankContext, given: _Tensors, gradient: Tensor, wanted: _Tensors) -> Gradients:
        """For a second derivative, for which autograd holds all the logits."""
        x, matrix = given.input, given.linear_weight.flatten(0, -2)
        logits = (x @ matrix.T).view(len(x), *given.linear_weight.shape[:-1])
        logits = logits if given.linear_bias is None else logits + given.linear_bias
        operands = [logits, given.target, *([] if given.weight is None else [given.weight])]
        outputs = OwnBackward.apply(self._by_row, context, *operands)
        shared = [context.group_lacking(n).share(each)[0] for n, each in enumerate(outputs[: _ROW_OUTPUTS.stop])]
        of_logits, of_target, of_weight, *_ = *self._gradients(context, operands, shared, gradient, wanted), None, None
        assert of_logits is not None
        flat = of_logits.flatten(1)
        return flat @ matrix, (flat.T @ x).view(given.linear_weight.shape), of_target, of_logits.sum(0), of_weight


def _scaled(x: Any, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(x, factor, out=torch.empty_like(x, dtype=dtype))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, ...)`, without holding the logits.

    Of `options`, a `torch.nn.LinearCrossEntropyOptions`, only `batch_chunk_size` has an effect.
    """
    rows = options.batch_chunk_size if options else None
    settings = reduction, ignore_index, label_smoothing, z_loss, rows
    return linear_loss(input, linear_weight, target, linear_bias, weight, *settings)


def linear_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float = 0.0,
    rows: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`rows` are those of a block. With a `dtype`, it is as if the logits had been widened to that."""
    given = _Tensors(input, linear_weight, target, linear_bias, weight)
    require_tensors(
        _NAME, **{name: x for name, x in given._asdict().items() if x is not None or name in given._fields[:3]}
    )
    _check_shapes(given, ignore_index)
    if input.ndim == 1:
        given = given._replace(input=input[None], target=target.reshape(1, *target.shape[: target.is_floating_point()]))
    dtype, device_type = dtype or input.dtype, input.device.type
    if is_cast := device_type != "meta" and torch.is_autocast_enabled(device_type) and input.dtype != torch.float64:
        dtype, narrow = torch.float32, torch.get_autocast_dtype(device_type)
        names = (name for name in ("input", "linear_weight", "linear_bias") if getattr(given, name) is not None)
        given = given._replace(**{name: getattr(given, name).to(narrow) for name in names})
    for name, x in ("linear_weight", given.linear_weight), ("linear_bias", given.linear_bias):
        require(
            x is None or x.dtype == given.input.dtype,
            _NAME,
            f"{name} to be {given.input.dtype}",
            x is not None and x.dtype,
            TypeError,
        )
    dtype = torch.promote_types(dtype, target.dtype) if target.is_floating_point() else dtype
    needed = (x is not None and x.requires_grad and torch.is_grad_enabled() and reduction != "none" for x in given)
    ahead = sum(1 << n for n, each in enumerate(needed) if each)
    settings = reduction, -100 if ignore_index is None else ignore_index, label_smoothing, z_loss, rows or 0
    with torch.autocast(device_type, enabled=False) if is_cast else nullcontext():
        loss: Tensor = calls.anywhere(torch.ops.meshfold.linear_cross_entropy.default, *given, *settings, dtype, ahead)[
            0
        ]
    return loss.squeeze(0) if input.ndim == 1 and loss.ndim else loss


def _check_shapes(given: _Tensors, ignore_index: int | None) -> None:
    x, matrix, target, bias, weight = given
    require(x.ndim in (1, 2), _NAME, "input to have 1 or 2 dims", list(x.shape))
    fits = matrix.ndim >= 2 and (matrix.ndim == 2 or x.ndim == 2) and matrix.shape[-1] == x.shape[-1]
    require(fits, _NAME, f"linear_weight to have shape [classes, {x.shape[-1]}]", list(matrix.shape))
    if bias is not None:
        require(
            bias.shape == matrix.shape[:-1], _NAME, f"linear_bias to have shape {[*matrix.shape[:-1]]}", [*bias.shape]
        )
    is_soft = target.is_floating_point()
    require(not is_soft or ignore_index is None, _NAME, "no ignore_index for probabilities", ignore_index)
    is_constant = is_soft or weight is None or not (weight.requires_grad and torch.is_grad_enabled())
    require(is_constant, _NAME, "the weight of labels to need no gradient", "one that does", RuntimeError)


@op(_NAME)
def _pytorchs(input: Operand, linear_weight: Operand, target: Operand, **options: Operand | Any) -> Recipe:
    """Not a `Recipe` itself, so that a dry run raises PyTorch's own errors."""
    return Recipe(linear_cross_entropy)

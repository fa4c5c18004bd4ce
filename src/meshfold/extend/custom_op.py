"""Run a user's op on a mesh, by the rule that the user stated."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import compiling, dispatch
from meshfold.engine.arguments import tensors_in
from meshfold.engine.dry_run import small_sizes
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Native, Op, Operand, Runs, Saves, Tensors
from meshfold.folds import Fold, RuleError
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.errors import fail_together
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, ellipsis
from meshfold.ops.reduce.base import widened

_OF_STACKED: dict[str, Callable[[Tensor, int], Tensor]] = {
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
}
NAMED_FOLDS = ("sum", "mean", *_OF_STACKED)


@dataclass(frozen=True)
class Statement:
    op: dispatch.Overload
    inputs: Mapping[str, Sequence[str]]  # the term of each tensor argument
    outputs: Sequence[Sequence[str]]
    mutated: Sequence[str]
    whole: frozenset[str]
    folded: frozenset[str]
    by: str | Fold
    linear: frozenset[str]
    may_fail: bool
    lift: Callable[..., Any] | None  # that of a `Fold`


def _on_meta(op: dispatch.Overload, kind: type, args: Any, kwargs: Any) -> Any:
    """The op's result on tensors without data, or NotImplemented if it has no fake implementation that runs."""

    def meta(x: Any) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=getattr(x, "requires_grad", False))

    args, kwargs = dispatch.tree_map_only(kind, meta, (args, kwargs))
    try:
        with dispatch.without_dispatch_modes():
            return op(*args, **kwargs)
    except RuntimeError:
        return NotImplemented


def rehearse_custom(op: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    if (result := _on_meta(op, Tensor, args, kwargs)) is not NotImplemented:
        return result
    small = small_sizes(x.shape for x in tensors_in(*args, *kwargs.values()))

    def miniature(x: Tensor) -> Tensor:
        return x.new_zeros([small[size] for size in x.shape]).requires_grad_(x.requires_grad)

    args, kwargs = dispatch.tree_map_only(Tensor, miniature, (args, kwargs))
    return op(*args, **kwargs)


class CustomOp(Op):
    runs = Runs.ON_EMPTY_SHARD

    def __init__(self, statement: Statement, /, *args: Operand | Any, **kwargs: Operand | Any) -> None:
        self.statement, self.arguments = statement, (args, kwargs)
        given = dict(zip((each.name for each in dispatch.parameters(statement.op)), args, strict=False)) | kwargs
        leaves = {name: dispatch.tree_flatten(given.get(name))[0] for name in statement.inputs}
        self.named = [(name, x) for name, each in leaves.items() for x in each if isinstance(x, Operand)]
        self.operands = tuple(x for _, x in self.named)
        self.writes = tuple(n for n, (name, _) in enumerate(self.named) if name in statement.mutated)
        self.saves = Saves(inputs=[n for n in range(len(self.named)) if n not in self.writes])
        # To learn of another rank's error the host must wait, which on an accelerator is the user's choice.
        self._shares_errors = statement.may_fail or not any(x.on_accelerator for x in self.operands)
        self.runs, self.traceable = Runs.WHEN_SPLIT if self._shares_errors else self.runs, not statement.may_fail
        self.shapes = [each.shape for each in tensors_in(_on_meta(statement.op, Operand, args, kwargs))]
        self._first_results: list[tuple[torch.dtype, list[int]]] | None = None

    def rule(self, dtype: torch.dtype) -> Rule:
        statement, name = self.statement, dispatch.op_name(self.statement.op)
        inputs = [statement.inputs[argument] for argument, _ in self.named]
        pairs = zip(inputs, self.operands, strict=True)
        extra = max((x.ndim - len(words) + 1 for words, x in pairs if "..." in words), default=0)
        present = {word for words in inputs for word in words}

        def spelled(words: Sequence[str] | frozenset[str]) -> list[str]:
            return [each for word in words for each in (ellipsis(extra) if word == "..." else [word])]

        sizes = {
            word: size
            for words, shape in zip(statement.outputs, self.shapes, strict=False)
            for word, size in zip(spelled(words), shape, strict=False)
            if word.isidentifier() and word not in present
        }
        rule = Rule(
            inputs,
            statement.outputs,
            folded=frozenset(spelled(statement.folded & present)),
            whole=frozenset(spelled(statement.whole & present)),
            linear=frozenset(
                n for n, (each, x) in enumerate(self.named) if each in statement.linear and x.dtype == dtype
            ),
            sizes=sizes,
            state_bytes=dtype.itemsize * math.prod(sizes.values()),
        )
        try:
            bound = rule.bind([x.shape for x in self.operands])
        except RuleError as error:
            hint = "" if self.shapes or "no size" not in str(error) else "; register_fake would tell it"
            raise RuleError(f"the rule for {name} does not fit this call: {error}{hint}") from None
        if self.shapes and list(bound.output_shapes) != self.shapes:
            promised, real = ([*map(list, each)] for each in (bound.output_shapes, self.shapes))
            raise RuleError(f"the rule for {name} promises outputs of shapes {promised}, but the op gives {real}")
        for n in self.writes:
            if lacking := {label for labels in bound.inputs for label in labels} - {
                None,
                *rule.whole,
                *bound.inputs[n],
            }:
                raise RuleError(
                    f"{name} writes to {self.named[n][0]}, which therefore cannot broadcast along {lacking}"
                )
        return rule

    def _share(self, context: RankContext, group: Group, coordinate: Coordinate) -> float:
        """The fraction of the dims that `group` splits which the rank at `coordinate` holds."""
        plan, share = context.plan, 1.0
        for label in {plan.splits[mesh_dim] for mesh_dim in group.mesh_dims}:
            n, labels = next((n, labels) for n, labels in enumerate(plan.rule.inputs) if label in labels)
            held, size = plan.inputs[n].held(labels.index(label), coordinate).size, plan.rule.sizes[label]
            share *= held / size if size else coordinate == group.coordinates()[0]
        return share

    def _stacked(self, context: RankContext, group: Group, parts: Tensors) -> Tensors:
        """The parts of all ranks that have data."""
        ranks = [rank for rank, each in enumerate(group.coordinates()) if self._share(context, group, each)]
        return [x if len(ranks) == len(x) else x[ranks] for x in group.gather_all(*parts)]

    def _by_name(self, context: RankContext, name: str, outputs: Tensors) -> Tensors:
        merged = dict(enumerate(outputs))
        for group in dict.fromkeys(map(context.group_lacking, merged)):
            members = [n for n in merged if context.group_lacking(n) == group and group.mesh_dims]
            parts, share = [widened(merged[n]) for n in members], self._share(context, group, context.coordinate)
            if not members:
                continue
            if name in _OF_STACKED:
                results: Tensors = [_OF_STACKED[name](x, 0) for x in self._stacked(context, group, parts)]
            else:
                parts = [x * share if name == "mean" else x for x in parts]
                results = group.sum(
                    *(x if share else x.masked_fill(x.new_ones((), dtype=torch.bool), 0) for x in parts)
                )
            merged.update(zip(members, results, strict=True))
        return list(merged.values())

    def _by_fold(self, context: RankContext, fold: Fold, state: Any) -> Tensors:
        parts, tree = dispatch.tree_flatten(state)
        stacked = self._stacked(context, context.group(), parts)
        states = [dispatch.tree_unflatten(each, tree) for each in zip(*(x.unbind() for x in stacked), strict=True)]
        while len(states) > 1:
            states = [*map(fold.merge, states[::2], states[1::2]), *states[len(states) & ~1 :]]
        return tensors_in(states[0] if fold.finish is None else fold.finish(states[0]))

    def _run(self, context: RankContext, padded: Tensors) -> Tensors:
        by, by_position = self.statement.by, {x.position: local for x, local in zip(self.operands, padded, strict=True)}
        args, kwargs = dispatch.tree_map_only(Operand, lambda x: by_position[x.position], self.arguments)
        folds = isinstance(by, Fold) and context.plan.merged
        work = partial((folds and self.statement.lift) or self.statement.op, *args, **kwargs)
        result = fail_together(work, context.comm, context.plan.splits) if self._shares_errors else work()
        if isinstance(by, Fold):
            return self._by_fold(context, by, result) if folds else tensors_in(result)
        return self._by_name(context, by, tensors_in(result))

    def _checked(self, results: Tensors) -> Tensors:
        """The plan is kept, and would describe the results wrongly if the op's own state changed their form."""
        if not compiling.is_active():
            forms = [(x.dtype, list(x.shape)) for x in results]
            if forms != (first := self._first_results or forms):
                raise RuleError(
                    f"{dispatch.op_name(self.statement.op)} gave {forms} on this rank, but {first} for the same "
                    "arguments before. Make what has changed an argument, or call meshfold.rule again."
                )
            self._first_results = forms
        return results

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return self._checked(super().native(call, inputs))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        return on_nonempty(context, inputs, lambda padded: self._checked(self._run(context, padded)), fill=1)

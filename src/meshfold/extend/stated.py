"""What a user states about a kernel's dims, and the op that runs any such kernel on a mesh."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from meshfold._options import NOTABLE_BYTES
from meshfold._torch import dispatch
from meshfold.engine.op import Choice, Op, Operand, Runs, Saves, Tensors
from meshfold.folds import Fold, RuleError
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Split
from meshfold.mesh.plan.rule import BoundRule, Rule, Term, ellipsis
from meshfold.ops.reduce.base import widened

_OF_STACKED: dict[str, Callable[[Tensor, int], Tensor]] = {
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
}
NAMED_FOLDS = ("sum", "mean", *_OF_STACKED)

Width = int | Sequence[int]  # of a halo: on both sides, or before and after
Halo = Width | Callable[..., Width]


@dataclass(frozen=True)
class Statement:
    name: str
    inputs: Mapping[str, Term]  # the term of each tensor argument
    outputs: Sequence[Term]
    mutated: Sequence[str] = ()
    whole: frozenset[str] = frozenset()
    folded: frozenset[str] = frozenset()
    by: str | Fold = "sum"
    linear: frozenset[str] = frozenset()
    may_fail: bool = False
    halo: Mapping[str, Halo] = field(default_factory=dict)
    exchange: Mapping[str, str] = field(default_factory=dict)  # for a dim that must be whole, the one to split instead
    lift: Callable[..., Any] | None = None  # that of a `Fold`

    def halo_for(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
        return {dim: widths(each(*args, **kwargs) if callable(each) else each) for dim, each in self.halo.items()}


def widths(given: object) -> tuple[int, int]:
    pair = tuple(given) if isinstance(given, Sequence) else (given, given)
    if len(pair) != 2 or not all(isinstance(each, int) and each >= 0 for each in pair):
        raise RuleError(f"a halo is a number of elements, or a pair of those before and after; got {given!r}")
    return pair[0], pair[1]


class StatedOp(Op):
    """`named` has the operands, each with the name of its argument. `shapes` are those of the outputs, if known."""

    runs = Runs.ON_EMPTY_SHARD

    def __init__(
        self,
        statement: Statement,
        named: Sequence[tuple[str, Operand]],
        halo: Mapping[str, tuple[int, int]],
        shapes: Sequence[Sequence[int]] = (),
    ) -> None:
        self.statement, self.named, self.halo, self.shapes = statement, named, halo, shapes
        self.operands = tuple(x for _, x in named)
        self.writes = tuple(n for n, (name, _) in enumerate(named) if name in statement.mutated)
        self.saves = Saves(inputs=[n for n in range(len(named)) if n not in self.writes])
        # To learn of another rank's error the host must wait, which on an accelerator is the user's choice.
        self.shares_errors = statement.may_fail or not any(x.on_accelerator for x in self.operands)
        self.runs, self.traceable = Runs.WHEN_SPLIT if self.shares_errors else self.runs, not statement.may_fail

    def sizes_of_outputs(self, terms: Sequence[Term]) -> Iterator[tuple[str, int]]:
        for words, shape in zip(terms, self.shapes, strict=False):
            yield from zip(words, shape, strict=False)

    def rule(self, dtype: torch.dtype) -> Rule:
        statement = self.statement
        inputs = [statement.inputs[argument] for argument, _ in self.named]
        pairs = zip(inputs, self.operands, strict=True)
        extra = max((x.ndim - len(words) + 1 for words, x in pairs if "..." in words), default=0)
        present = {word for words in inputs for word in words}

        def spelled(words: Sequence[str] | frozenset[str]) -> list[str]:
            return [each for word in words for each in (ellipsis(extra) if word == "..." else [word])]

        found = self.sizes_of_outputs([*map(spelled, statement.outputs)])
        sizes = {word: size for word, size in found if word.isidentifier() and word not in present}
        with_halo = frozenset(present.intersection(self.halo))
        rule = Rule(
            inputs,
            statement.outputs,
            folded=frozenset(spelled(statement.folded & present)),
            whole=frozenset(spelled(statement.whole & present)),
            indexed=with_halo,
            ordered=with_halo,
            linear=frozenset(
                n for n, (each, x) in enumerate(self.named) if each in statement.linear and x.dtype == dtype
            ),
            sizes=sizes,
            state_bytes=dtype.itemsize * math.prod(sizes.values()),
        )
        try:
            self._check(rule.bind([x.shape for x in self.operands]))
        except RuleError as error:
            hint = "" if self.shapes or "no size" not in str(error) else "; register_fake would tell it"
            raise RuleError(f"the rule for {statement.name} does not fit this call: {error}{hint}") from None
        return rule

    def _check(self, bound: BoundRule) -> None:
        if self.shapes and list(bound.output_shapes) != self.shapes:
            promised, real = ([*map(list, each)] for each in (bound.output_shapes, self.shapes))
            raise RuleError(f"it promises outputs of shapes {promised}, but the op gives {real}")
        splittable = {label for labels in bound.inputs for label in labels if label} - bound.rule.whole
        for n in self.writes:
            if lacking := splittable - set(bound.inputs[n]):
                raise RuleError(f"the op writes to {self.named[n][0]}, which cannot broadcast along {lacking}")

    def plan(
        self, rule: BoundRule, sources: Sequence[Layout], comm: Communicator, dtypes: Sequence[torch.dtype]
    ) -> Choice:
        """A dim that is exchanged for another is no gather, and the results are exchanged back."""
        choice, exchange = super().plan(rule, sources, comm, dtypes), self.statement.exchange
        there, back = list(choice.plan.roles), list(choice.plan.roles)
        for labels, source in zip(rule.inputs, sources, strict=True):
            for label, cuts in zip(labels, source.cuts, strict=True):
                if label and label in exchange and rule.sizes.get(exchange[label], 0) > 1:
                    others = tuple(each for each in exchange if exchange[each] == exchange[label])
                    for cut in cuts:
                        there[cut.mesh_dim] = Split(exchange[label], 1)
                        back[cut.mesh_dim] = Split(label, cut.split_factor, also=others)
        if there == back:
            return choice
        plan, as_before = (replace(choice.plan, roles=tuple(roles)) for roles in (there, back))
        gathers = (
            each
            for each in plan.gathers()
            if plan.splits.get(each.mesh_dim) not in rule.inputs[each.operand]
            and sources[each.operand].nbytes >= NOTABLE_BYTES
        )
        return Choice(plan, [as_before.output(n, dtype) for n, dtype in enumerate(dtypes)], tuple(gathers))

    def _frame(self, held: IndexSet, label: str, size: int) -> IndexSet:
        """It stops at the ends of the dim, so the kernel treats those as it would on the whole."""
        before, after = self.halo[label]
        return IndexSet.of(range(max(run.start - before, 0), min(run.stop + after, size)) for run in held.runs)

    def prepare(self, context: RankContext) -> None:
        plan = context.plan
        self._exchanges: list[tuple[int, Exchange]] = []
        self._kept: dict[str | None, range] = {}  # of a frame, the shard's own part
        for n, (labels, layout) in enumerate(zip(plan.rule.inputs, plan.inputs, strict=True)):
            for dim, label in enumerate(labels):
                if label and label in self.halo and label in plan.splits.values():
                    group, size = context.group_splitting(label), layout.shape[dim]
                    held = {each: [layout.held(dim, each)] for each in group.coordinates()}
                    frames = {each: [self._frame(own, label, size)] for each, (own,) in held.items()}
                    self._exchanges.append((n, Exchange(group, dim, held.__getitem__, frames.__getitem__)))
                    own = held[context.coordinate][0].run
                    start = min(own.start, self.halo[label][0]) if own else 0
                    self._kept[label] = range(start, start + len(own))

    def framed(self, context: RankContext, inputs: Tensors) -> Tensors:
        """The shards with their halos."""
        found = list(inputs)
        for n, exchange in self._exchanges:
            (found[n],) = [found[n]] if exchange.changes_nothing else exchange(context.group(), found[n])
        return found

    def cropped(self, context: RankContext, outputs: Tensors) -> Tensors:
        found = list(outputs)
        for n, labels in enumerate(context.plan.rule.outputs[: len(found)] if self._kept else ()):
            for dim, kept in enumerate(map(self._kept.get, labels)):
                if kept is not None and found[n].shape[dim] > len(kept):
                    found[n] = found[n].narrow(dim, kept.start, len(kept))
        return found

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

    def merged_by_name(self, context: RankContext, name: str, outputs: Tensors) -> Tensors:
        merged = dict(enumerate(outputs))
        for group in dict.fromkeys(map(context.group_lacking, merged)):
            if not group.mesh_dims:
                continue
            members = [n for n in merged if context.group_lacking(n) == group]
            parts, share = [widened(merged[n]) for n in members], self._share(context, group, context.coordinate)
            if name in _OF_STACKED:
                results: Tensors = [_OF_STACKED[name](x, 0) for x in self._stacked(context, group, parts)]
            else:
                parts = [x * share if name == "mean" else x for x in parts]
                results = group.sum(
                    *(x if share else x.masked_fill(x.new_ones((), dtype=torch.bool), 0) for x in parts)
                )
            for n, x in zip(members, results, strict=True):
                merged[n] = (x if outputs[n].requires_grad else x.detach()).to(outputs[n].dtype)
        return list(merged.values())

    def merged_by_fold(self, context: RankContext, fold: Fold, state: Any) -> Any:
        parts, tree = dispatch.tree_flatten(state)
        stacked = self._stacked(context, context.group(), parts)
        states = [dispatch.tree_unflatten(each, tree) for each in zip(*(x.unbind() for x in stacked), strict=True)]
        while len(states) > 1:
            states = [*map(fold.merge, states[::2], states[1::2]), *states[len(states) & ~1 :]]
        return states[0] if fold.finish is None else fold.finish(states[0])

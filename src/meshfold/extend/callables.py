"""Run a Python function or an `autograd.Function` on each rank's tensors, by the rule that was stated for it.

Unlike an op, such a kernel has no dry run: it may read raw pointers, and accept only some sizes. So the plan is made
from the rule alone, and the dtypes of the results, and their dims that no argument has, are taken from the real run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import autograd, dispatch, dtensor, functions, hook, stack
from meshfold._torch.saved import saving, selective
from meshfold.dtensor import calls, keys
from meshfold.dtensor.boundary import Entry, Exit, communicator, enter, is_here, layout_of, leave, memory_order, whole
from meshfold.dtensor.plain import equality
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Tensors
from meshfold.engine.run import PlannedOp
from meshfold.extend.interception import Stock
from meshfold.extend.stated import StatedOp, Statement
from meshfold.folds import Fold, RuleError
from meshfold.mesh.comm.errors import fail_together
from meshfold.mesh.comm.lockstep import Tether
from meshfold.mesh.plan import reports
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.planner import Pending
from meshfold.mesh.plan.rule import Term


class _Kernel(StatedOp):
    def sizes_of_outputs(self, terms: Sequence[Term]) -> Iterator[tuple[str, int]]:
        """Dims that only outputs have are never split, so their sizes do not matter to the plan."""
        return ((word, 1) for words in terms for word in words)


class _Planned:
    """All of a call that its layouts decide."""

    def __init__(self, op: _Kernel, operands: Tensors, mesh: DeviceMesh) -> None:
        sources, dtypes = [layout_of(x, mesh) for x in operands], [operands[0].dtype] * len(op.statement.outputs)
        self.op, self.mesh = op, mesh
        self.planned = planned = PlannedOp(op.statement.name, op, sources, dtypes, communicator(mesh))
        self.plan = plan = planned.plan
        op.prepare(planned.context())
        self.orders = [memory_order(x) for x in operands]
        has_empty = any(each.has_empty_shard for each in plan.inputs)
        self.needs_tether = has_empty or not plan.is_local
        self.entries = [
            Entry(layout, Exit(mesh, *plan.gradient(n), order), has_empty)
            for n, (layout, order) in enumerate(zip(plan.inputs, self.orders, strict=True))
        ]
        self._exits: BoundedCache[Exit] = BoundedCache(16)

    def exit(self, n: int, local: Tensor) -> Exit:
        """An output lies in memory like an argument with the same term, on which all ranks agree."""
        if found := self._exits.get(key := (n, local.shape, local.dtype)):
            return found
        rule, planned = self.plan.rule, self.planned
        pairs = zip(planned.outputs[n].shape, local.shape, planned.outputs[n].cuts, strict=True)
        shape = tuple(size if cuts else own for size, own, cuts in pairs)
        computed, returned = (
            replace(x[n], shape=shape, dtype=local.dtype) for x in (planned.outputs, planned.returned)
        )
        order = self.orders[rule.inputs.index(rule.outputs[n])] if rule.outputs[n] in rule.inputs else None
        passed = frozenset(m for m, role in enumerate(self.plan.roles) if isinstance(role, Pending))
        returned = computed if returned == computed else returned
        return self._exits.store(key, Exit(self.mesh, computed, returned, order, passed))


class _Run:
    """One call on this rank."""

    def __init__(self, planned: _Planned, call: Any, context: RankContext) -> None:
        self.op, self.name, self.call, self.context = planned.op, planned.op.statement.name, call, context
        self.leaves: list[Any] = []  # of the result
        self.tree: Any = None
        self.places: list[int] = []  # among `leaves`, of each output that has a term
        self.aliases: dict[int, int] = {}  # outputs that are an argument which was written to
        self.saved: set[int] = set()  # the memory that the kernel's backward will read

    def _outputs(self, result: Any, inputs: Tensors) -> list[Tensor]:
        """An empty tensor stands in for an output that is None. Other values need no term."""
        self.leaves, self.tree = dispatch.tree_flatten(result)
        terms = self.context.plan.rule.outputs
        self.places = [n for n, x in enumerate(self.leaves) if x is None or isinstance(x, Tensor)]
        if any(self.leaves[n] is not None for n in self.places[len(terms) :]):
            raise RuleError(f"the rule for {self.name} has {len(terms)} outputs, but it gives {len(self.places)}")
        del self.places[len(terms) :]
        pairs = zip((self.leaves[n] for n in self.places), terms, strict=False)
        return [inputs[0].new_empty([0] * len(labels)) if x is None else x for x, labels in pairs]

    def _check_shapes(self, inputs: Tensors) -> None:
        rule = self.context.plan.rule
        sizes = {
            label: n
            for labels, x in zip(rule.inputs, inputs, strict=True)
            for label, n in zip(labels, x.shape, strict=True)
        }
        for place, labels in zip(self.places, rule.outputs, strict=False):
            if (x := self.leaves[place]) is not None:
                promised = [sizes.get(label, label) if label else 1 for label in labels]
                if x.ndim != len(labels) or any(
                    a != b for a, b in zip(promised, x.shape, strict=True) if type(a) is int
                ):
                    raise RuleError(
                        f"the rule for {self.name} promises an output of shape {promised} on this rank, "
                        f"but it gives {list(x.shape)}"
                    )

    def _inspect_graph(self, inputs: Tensors, outputs: Tensors) -> None:
        outside = {x.grad_fn for x in inputs}
        nodes = autograd.users_below((x.grad_fn for x in outputs), lambda node: node not in outside).keys()
        if self.context.plan.splits and any(autograd.leaf_of(node) is not None for node in nodes):
            raise RuleError(
                f"{self.name} uses a tensor that requires grad and is none of its arguments, so the ranks' gradients "
                "of that would not be summed. Make it an argument, with a term in the rule."
            )
        self.saved = saving.memory_saved_by(nodes)

    def _kernel(self, inputs: Tensors, folds: bool) -> Any:
        versions = [*map(dtensor.version, inputs)]
        result = self.call(inputs, self.op.statement.lift if folds else None)
        for n, (x, before) in enumerate(zip(inputs, versions, strict=True)):
            if dtensor.version(x) != before and n not in self.op.writes:
                name = self.op.named[n][0]
                raise RuleError(f"{self.name} has changed its argument {name}. List that under writes in its rule.")
        self._inspect_graph(inputs, tensors_in(dispatch.tree_flatten(result)[0]))
        if not folds:
            result = self._outputs(result, inputs)
            self._check_shapes(inputs)
            self.aliases = {k: n for k, x in enumerate(result) for n in self.op.writes if x is inputs[n]}
        return result

    def on_shards(self, inputs: Tensors) -> Tensors:
        context, by = self.context, self.op.statement.by
        folds = isinstance(by, Fold) and bool(context.plan.merged)
        work = partial(self._kernel, inputs, folds)
        result = fail_together(work, context.comm, context.plan.splits) if self.op.shares_errors else work()
        if isinstance(by, Fold):
            return self._outputs(self.op.merged_by_fold(context, by, result), inputs) if folds else result
        return self.op.merged_by_name(context, by, result)


_plans: BoundedCache[_Planned] = keys.plan_cache(512)


class Ruled:
    """Makes the calls of kernels that one rule describes. It is a handler for `interception`."""

    def __init__(self, statement: Statement, never_fails: bool = False) -> None:
        self.statement, self.never_fails = statement, never_fails

    def _terms(self, given: Sequence[tuple[str, Any]]) -> list[str]:
        """For each tensor of the call, the key of its term."""
        known, name = self.statement.inputs, self.statement.name
        counts = [(argument, len(tensors_in(x))) for argument, x in given if x is None or tensors_in(x)]
        if "0" in known:
            # An argument that is None may or may not be one of the tensors. That must make no difference.
            present = [n for n, (_, count) in enumerate(counts) if count]
            if len(present) == len(known):
                counts = [counts[n] for n in present]
            elif len(present) > len(known) or not (len(counts) == len(known) or present[-1] == len(present) - 1):
                raise RuleError(
                    f"the rule for {name} has {len(known)} terms, but this call has the tensors "
                    f"{[counts[n][0] for n in present]}. Terms can name their arguments, as in 'x: row -> row'."
                )
            counts = [(str(n), count) for n, (_, count) in enumerate(counts)]
        if unknown := [argument for argument, count in counts if count and argument not in known]:
            raise RuleError(f"the rule for {name} has no term for its tensor argument {unknown[0]}")
        return [argument for argument, count in counts for _ in range(count)]

    def _planned(self, terms: Sequence[str], operands: Tensors, halo: dict[str, tuple[int, int]]) -> _Planned:
        head = self, torch.is_grad_enabled(), *terms, *halo.values()
        key, _ = keys.described(head, tuple(operands), {})
        if found := _plans.get(key):
            return found
        spread = [x for x in operands if isinstance(x, DTensor)]
        if not all(is_here(x) and x.device_mesh == spread[0].device_mesh for x in spread):
            raise RuntimeError(f"{self.statement.name} needs its DTensors on one mesh, of which this rank is a part")
        named = [(term, calls.operand(n, x)) for n, (term, x) in enumerate(zip(terms, operands, strict=True))]
        op = _Kernel(self.statement, named, halo)
        op.shares_errors &= not self.never_fails
        return _plans.store(key, _Planned(op, operands, spread[0].device_mesh))

    def __call__(self, stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        given = list(_named(stock, args, kwargs))
        kwargs = {name: x for name, x in given[len(args) :] if name in kwargs}
        tensors = tensors_in(*args, *kwargs.values())
        if not any(isinstance(x, DTensor) for x in tensors):
            return stock(*args, **kwargs)
        with selective.shielded(), functions.without_own_modes():
            func: Any = _Named(self.statement.name)
            work = partial(self._run, func, stock, args, kwargs, self._terms(given), tensors)
            return equality.around(func, args, kwargs, tensors, work)

    def run(self, function: Any, /, **kwargs: Any) -> Any:
        """For a function that takes all of its arguments by the names that the terms have."""
        return self(Stock(function, None), **kwargs)

    @stack.entrance
    def _run(self, func: Any, stock: Stock, args: Args, kwargs: Kwargs, terms: Sequence[str], operands: Tensors) -> Any:
        def call(inputs: Tensors, lift: Any) -> Any:
            local_args, local_kwargs = arguments.replaced(args, kwargs, inputs)
            return (lift or stock)(*local_args, **local_kwargs)

        halo = self.statement.halo_for(args, kwargs)
        with hook.unhooked():
            planned = self._planned(terms, operands, halo)
            op, context = planned.op, planned.planned.context()
            if planned.planned.gather:
                reports.report(planned.planned.gather)
            entered = [enter(x, entry) for x, entry in zip(operands, planned.entries, strict=True)]
        context.tether = tether = Tether()
        inputs = tether.start_at(entered) if planned.needs_tether else entered
        inputs = [x.clone() if n in op.writes else x for n, x in enumerate(inputs)]
        run = _Run(planned, call, context)
        outputs = op.cropped(context, on_nonempty(context, op.framed(context, inputs), run.on_shards, fill=1))
        kept = [n for n, place in enumerate(run.places) if run.leaves[place] is not None]
        locals_ = tether.lead_to([*(outputs[n] for n in kept), *(inputs[n] for n in op.writes)])
        context.end_forward()
        with hook.unhooked():
            exits = [planned.exit(n, outputs[n]) for n in kept]
            exits += [Exit(planned.mesh, planned.plan.inputs[n], planned.plan.inputs[n]) for n in op.writes]
            # A write to a DTensor does not show in its local tensor's version, so it needs a guard of its own.
            watched: list[Tensor | int] = [n for n, x in enumerate(locals_) if saving.memory_of(x) in run.saved]
            watched += [x for x, own in zip(operands, entered, strict=True) if saving.memory_of(own) in run.saved]
            results = leave(locals_, exits, watched) if exits else ()
        found = dict(zip(kept, results, strict=False))
        for n, new in zip(op.writes, results[len(kept) :], strict=True):
            operands[n].copy_(new if isinstance(operands[n], DTensor) else whole(new, planned.mesh))
        for n, x in found.items():
            run.leaves[run.places[n]] = operands[run.aliases[n]] if n in run.aliases else x
        return dispatch.tree_unflatten(run.leaves, run.tree)


class _Named:
    """Stands for the kernel in messages, and in what the ranks compare."""

    def __init__(self, name: str) -> None:
        self.__name__ = name


def _named(stock: Stock, args: Args, kwargs: Kwargs) -> Iterator[tuple[str, Any]]:
    """The arguments with their names: those by position, and then the others in the order of the signature."""
    parameters = [*stock.signature.parameters.values()] if stock.signature else []
    by_position = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    rest = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
    yield from ((by_position[n] if n < len(by_position) else rest, x) for n, x in enumerate(args))
    later = [each for each in parameters if each.name not in by_position[: len(args)]]
    yield from ((each.name, kwargs.get(each.name)) for each in later if each.name in kwargs or each.default is None)
    yield from ((name, x) for name, x in kwargs.items() if all(each.name != name for each in later))

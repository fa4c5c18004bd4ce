"""The moment when DTensor's dispatcher asks for a sharding that it has not cached.

It sees the ops that C++ composites and autograd call. If the answer is DTensor's own proposal, that is cached in C++,
and such calls cost nothing more. Any other answer is taken as the op's result.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema, OutputSharding

from meshfold._cache import cached_property
from meshfold._torch import dispatch, hook
from meshfold._torch.dtensor import Spec, make_spec
from meshfold._torch.patches import Patch, replacing
from meshfold._torch.propagation import doubt_own_caches, stock_handlers
from meshfold._torch.short import ops

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_JOINS = torch.ops.aten.cat.default, torch.ops.aten.stack.default
_METHOD = "_propagate_op_sharding_dispatch_slow_path"
_MOST_TO_SEARCH = 128  # placements; more take seconds


def _specs(tree: Any) -> list[Spec]:
    if type(tree) is DTensorSpec:
        return [tree]
    if isinstance(tree, list | tuple | dict):
        return [spec for each in (tree.values() if isinstance(tree, dict) else tree) for spec in _specs(each)]
    return [tree] if hasattr(tree, "placements") else []


class Placed(NamedTuple):
    """A DTensor without its mesh and its data."""

    placements: tuple[Placement, ...]
    shape: Sequence[int]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Outcome(NamedTuple):
    """What DTensor's own way does besides running the op on the shards. Each number is an argument's position."""

    results: DTensorSpec | tuple[DTensorSpec | None, ...] | None  # None if it gives back the tensor that it writes to
    moves: list[tuple[int, Spec, Spec]]  # from the first spec to the second
    changes: list[tuple[int, Any]]  # the argument that this rank gives instead


Sharding: TypeAlias = OutputSharding | Outcome  # An `Outcome` takes DTensor's form only if DTensor has to carry it out.


def _has_rule(op: dispatch.Overload) -> bool:
    rules = DTensor._op_dispatcher.sharding_propagator
    return op in rules.op_strategy_funcs or op in rules.op_single_dim_strategy_funcs


@cache
def _may_be_answered(op: dispatch.Overload) -> bool:
    """Only an op's own rule tells the C++ cache which of its other arguments belong in the key."""
    info = ops.schema_infos().get(op)
    return _has_rule(op) and (op in _JOINS or not (info and info.needs_pytree))


@dataclass
class Proposal:
    """How DTensor would run a call."""

    op: dispatch.Overload
    args: Args
    kwargs: Kwargs
    _described: Any  # the call in DTensor's terms, if it has been put into those
    _try_cache: bool
    takes_step: bool = False  # whether a `Step` will do for an answer
    found: Sharding | None = None  # the proposal, once it has been made or adopted

    @staticmethod
    def of(op: dispatch.Overload, args: Args, kwargs: Kwargs, takes_step: bool) -> "Proposal":
        """For a call that a handler has kept from DTensor's dispatcher."""
        call = Proposal(op, args, kwargs, None, not dispatch.is_recording(), takes_step)
        if {*map(type, call.tensors)} != {DTensor}:
            call._described = call._call  # DTensor may refuse a plain tensor, and must do so first.
        return call

    @property
    def _call(self) -> Any:
        if self._described is None:
            with hook.unhooked():
                self._described = DTensor._op_dispatcher.unwrap_to_op_info(self.op, self.args, self.kwargs)
        return self._described

    @cached_property
    def tensors(self) -> list[Tensor]:
        found: list[Any] = []
        for each in (*self.args, *self.kwargs.values()):
            found += each if isinstance(each, (list, tuple)) else (each,)
        return [x for x in found if isinstance(x, Tensor)]

    @cached_property
    def _operand_specs(self) -> list[Spec]:
        """A watched tensor has a spec of another type, and must not be answered for."""
        if self._described:
            given = self._described.schema.args_schema
        else:
            given = [x._spec if type(x) is DTensor else x for x in self.args]
        if type(given[0]) is list and self.op in _JOINS:
            given = [getattr(x, "_spec", x) for x in given[0]]
        return [each for each in given if type(each) is DTensorSpec]

    def operands(self) -> tuple[DeviceMesh | None, list[Placed]]:
        """The call's mesh and tensors, if `sharding` can answer for it, and otherwise nothing."""
        specs = self._operand_specs
        if not (len(specs) == len(self.tensors) and _may_be_answered(self.op)) or self.op in stock_handlers:
            return None, []
        mesh, found = specs[0].mesh, []
        for spec in specs:
            if (
                spec.use_strided_shard_as_shard_order
                or not spec.tensor_meta
                or not (spec.mesh is mesh or spec.mesh == mesh)
            ):
                return None, []
            found.append(Placed(spec.placements, *spec.tensor_meta))
        return mesh, found

    def sharding(
        self,
        outputs: Sequence[Placed],
        inputs: Sequence[tuple[Placement, ...]] = (),
        sizes: Sequence[int] | None = None,
    ) -> Outcome:
        """An answer that is made without asking DTensor.

        The operands are first brought into the placements `inputs`, and `sizes` replaces the second argument.
        """
        given = self._operand_specs

        def spec_of(x: Placed) -> Spec:
            for spec in given:  # A spec that serves again is hashed only once.
                if spec.tensor_meta == x[1:] and spec.placements == x.placements:
                    return spec
            return make_spec(given[0].mesh, *x, False)

        places = [n for n, x in enumerate(self.args) if isinstance(x, Tensor)] if inputs else ()
        moves = [
            (n, old, spec_of(Placed(new, *cast(Any, old.tensor_meta))))
            for n, old, new in zip(places, given, inputs, strict=False)
            if old.placements != new
        ]
        specs = tuple(map(spec_of, outputs))
        is_one = len(specs) == 1 and not dispatch.returns_list(self.op)
        return Outcome(specs[0] if is_one else specs, moves, [] if sizes is None else [(1, sizes)])

    def _in_stock_form(self, found: Sharding) -> OutputSharding:
        if not isinstance(found, Outcome):
            return found
        schema, changes = self._call.schema, {n: new for n, *_, new in (*found.moves, *found.changes)}
        args = tuple(changes.get(n, each) for n, each in enumerate(schema.args_schema))
        changed = OpSchema(self.op, args, schema.kwargs_schema) if changes else None
        return OutputSharding(found.results, changed, bool(changes), bool(found.changes))

    def adopt(self, sharding: Sharding | None) -> bool:
        """Make this the proposal, so that DTensor is not asked for its own. False if there is none."""
        if sharding:
            self.found = sharding
        return sharding is not None

    @property
    def moves_operands(self) -> bool:
        if isinstance(self.found, Outcome):
            return bool(self.found.moves)
        return self._sharding.needs_redistribute and not self.rewrites_arguments

    def accept(self) -> Any:
        """The answer that leaves the call to DTensor."""
        if handler := stock_handlers.get(self.op):
            return handler(self.op, self.args, self.kwargs)
        if self.found:
            return self._in_stock_form(self.found)
        stock = getattr(type(DTensor._op_dispatcher), _METHOD)
        return stock(DTensor._op_dispatcher, self.op, self.args, self.kwargs, self._call, self._try_cache)

    def accept_unchecked(self) -> Any:
        doubt_own_caches()
        return self.accept()

    def run(self) -> Any:
        """Run the call in DTensor's own way, and give its result. Unlike `accept`, this caches nothing in C++."""
        return self.carry_out(self.accept())

    def carry_out(self, sharding: Any) -> Any:
        """Do with an answer what DTensor's dispatcher would."""
        if not isinstance(sharding, OutputSharding):
            return sharding
        dispatcher, self._call.output_sharding = DTensor._op_dispatcher, sharding
        local = dispatcher._dispatch_get_local_results_slow_path(self.op, self.args, self._call)
        is_in_place, has_out = self._call.schema.is_inplace_op(), self._call.schema.is_out_variant_op()
        if not (is_in_place or has_out):
            result = dispatcher.wrap(local, sharding.output_spec)
            return ops.as_view(self.args[0], result) if self.op.is_view else result
        rest = self._call.compute_mesh, sharding, local, True, is_in_place, has_out
        return dispatcher._dispatch_fast_path_python_tail(self.op, self.args, self.kwargs, *rest)

    def outcome(self) -> Outcome | None:
        """None if the op does more than return DTensors, or write to its first argument and return that."""
        found = self.found if isinstance(self.found, Outcome) else self._outcome_of_stock()
        if not (found and dispatch.mutates(self.op)):
            return found
        target, results = self.args[0], found.results
        is_in_place = dispatch.op_name(self.op).endswith("_") and type(target) is DTensor
        stays = is_in_place and type(results) is DTensorSpec and target.placements == results.placements
        return found._replace(results=None) if stays else None

    def _outcome_of_stock(self) -> Outcome | None:
        sharding, schema = self._sharding, self._call.schema
        results = tuple(found) if isinstance(found := sharding.output_spec, list | tuple) else found
        if results is None or self.op in stock_handlers:
            return None
        if not sharding.needs_redistribute:
            return Outcome(results, [], [])
        changed = sharding.redistribute_schema
        if changed.op is not self.op or not len(changed.args_schema) == len(schema.args_schema) == len(self.args):
            return None
        moves, changes = [], []
        for n, (old, new) in enumerate(zip(schema.args_schema, changed.args_schema, strict=True)):
            if type(old) is DTensorSpec:
                moves += [(n, old, new)] if old.placements != new.placements else []
            elif _specs(old):
                if [each.placements for each in _specs(old)] != [each.placements for each in _specs(new)]:
                    return None
            elif sharding.use_val_from_redistribute_schema:
                changes.append((n, new))
        return Outcome(results, moves, changes)

    @cached_property
    def _asked(self) -> Any:
        with suppress(Exception):  # it fails in many ways, but before it communicates, and alike on all ranks
            if self.op not in stock_handlers and not dispatch.is_composite(self.op):
                self.found = self.accept()
        return self.found

    @property
    def _sharding(self) -> Any:
        return self._in_stock_form(self.found) if self.found else self._asked

    @property
    def needs_long_search(self) -> bool:
        """Without a rule, DTensor runs the op's decomposition for each placement of each operand."""
        if _has_rule(self.op):
            return False
        return math.prod(each.ndim + 2 for each in _specs(self._call.schema.args_schema)) > _MOST_TO_SEARCH

    @property
    def exists(self) -> bool:
        return bool(self.found or self._asked)

    @property
    def inputs(self) -> list[Spec]:
        """How it wants each tensor of the call."""
        given, changed = self._call.schema, self._sharding.needs_redistribute and self._sharding.redistribute_schema
        return _specs([(changed or given).args_schema, given.kwargs_schema])

    @property
    def outputs(self) -> list[Spec]:
        return _specs(self.found.results if isinstance(self.found, Outcome) else self._sharding.output_spec)

    @property
    def rewrites_arguments(self) -> bool:
        """Whether it gives the op other sizes or dims on each rank."""
        return bool(self._sharding.use_val_from_redistribute_schema)


def listening(answer: Callable[[Proposal], Any]) -> Patch:
    return replacing(DTensor._op_dispatcher, _METHOD, lambda *call: answer(Proposal(*call)))

"""From a Python call on DTensors to its declaration's cached answer, and from the results to what PyTorch returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold._cache import BoundedCache
from meshfold._torch import compiling, dispatch, hook, spellings
from meshfold._torch.graphs import symbols
from meshfold._torch.saved import saving, selective
from meshfold.dtensor import keys
from meshfold.dtensor.boundary import is_here, layout_of
from meshfold.dtensor.compiled import tracing
from meshfold.dtensor.crossing import Crossing
from meshfold.dtensor.partials import assign
from meshfold.dtensor.plain import equality
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.engine.dry_run import DryRun, rehearse, scaled_down
from meshfold.engine.nesting import Nesting, nesting_of
from meshfold.engine.op import Op, Operand
from meshfold.engine.registry import REGISTRY, Declaration, Recipe
from meshfold.folds import is_accelerator
from meshfold.mesh.layout import Layout


@dataclass(frozen=True)
class _Call:
    crossing: Crossing
    out_keywords: Sequence[str]
    packed: Callable[[Sequence[Tensor]], Any] | None  # makes PyTorch's tuple type; None for a single result
    is_one_shard: bool  # the call as it is, on the shard of its first argument, gives the one result


class _Rehearsal(NamedTuple):
    result: Any  # in miniature
    saved: saving.SavedPlaces | None


_DECLINED = Recipe(lambda *args, **kwargs: NotImplemented)
_answers: BoundedCache[_Call | Recipe] = keys.plan_cache(2048)
_answers_for_lists: BoundedCache[_Call | Recipe] = keys.plan_cache(64)  # Their lengths seldom recur.
_rehearsals: BoundedCache[_Rehearsal] = keys.plan_cache(512)


def _without(kwargs: Kwargs, names: Sequence[str]) -> Kwargs:
    return {name: value for name, value in kwargs.items() if name not in names}


def operand(position: int, x: Tensor) -> Operand:
    layout, recorded = layout_of(x), x.requires_grad and torch.is_grad_enabled()
    sharded = frozenset(dim for dim, own in enumerate(layout.cuts) if own)
    device_type = x.device_mesh.device_type if isinstance(x, DTensor) else x.device.type
    strides = enumerate(x.stride() if isinstance(x, DTensor) else ())
    repeated = frozenset(dim for dim, stride in strides if not stride and layout.shape[dim] > 1)
    return Operand(position, layout.shape, x.dtype, recorded, sharded, layout, is_accelerator(device_type), repeated)


def _modes(declaration: Declaration, function: hook.Function) -> tuple[Any, ...]:
    """All that decides a call's answer, apart from its arguments."""
    low_memory = (scope := _scope.running.get()) is not None and scope.low_memory
    dtypes = torch.get_default_dtype(), dispatch.autocast_dtypes()
    return declaration, function, torch.is_grad_enabled(), dtypes, low_memory, compiling.is_active()


def _nestings(how: DryRun, tensors: Sequence[Tensor]) -> list[Nesting | None]:
    """An op that reshapes an operand saves either that or a copy, as its strides allow."""
    if how.shapes or how.well_posed or not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return []
    return [
        nesting_of(x.shape, x.stride()) if isinstance(x, DTensor) and not x.is_contiguous() else None for x in tensors
    ]


def _rehearsed(
    declaration: Declaration,
    function: hook.Function,
    args: Args,
    kwargs: Kwargs,
    tensors: Sequence[Tensor],
    outs: Sequence[Tensor],
) -> _Rehearsal:
    """Calls at many lengths have the same miniatures, and so share one dry run."""
    how, real, key = declaration.dry_run, [x.shape for x in tensors], None
    small_args, small_kwargs, shapes = scaled_down(how, declaration.parameters, args, kwargs, real)
    nestings = _nestings(how, tensors)
    if shapes is not real:
        kinds = [(x.dtype, x.device, x.requires_grad) for x in (*tensors, *outs)]
        head = _modes(declaration, function), *map(tuple, shapes), *kinds, *nestings
        key = keys.without_tensors(head, small_args, small_kwargs)
        if found := _rehearsals.get(key):
            return found
    miniatures: list[Tensor] = []

    def tried(*args: Any, **kwargs: Any) -> Any:
        miniatures[:] = tensors_in(args, *kwargs.values())
        return how.stand_in(*args, **declaration.keywords(kwargs)) if how.stand_in else function(*args, **kwargs)

    result = rehearse(how, declaration.parameters, tried, args, kwargs, tensors, outs, nestings)
    # A shard may have a view where the whole tensor has none.
    is_exact = not (how.stand_in or how.shapes or any(nestings))
    saved = saving.saved_places(miniatures, tensors_in(result), is_exact)
    if how.stand_in and not (saved and saved.arguments):  # it has not run the op on these tensors
        saved = None
    return _rehearsals.store(key, _Rehearsal(result, saved)) if key else _Rehearsal(result, saved)


def _answer(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> _Call | Recipe:
    assert not isinstance(declaration.decide, Recipe)
    out_keywords = [name for name in spellings.out_keywords(function) if name in kwargs]
    plain_kwargs = _without(kwargs, out_keywords)
    out_kwargs = {name: kwargs[name] for name in out_keywords}
    tensors, outs = tensors_in(args, *plain_kwargs.values()), tensors_in(*out_kwargs.values())

    if not all(is_here(x) for x in tensors if isinstance(x, DTensor)):
        return _DECLINED

    result, saved = _rehearsed(declaration, function, args, plain_kwargs | out_kwargs, tensors, outs)
    described, named = arguments.replaced(args, plain_kwargs, [operand(n, x) for n, x in enumerate(tensors)])
    op = declaration.decide(*described, **declaration.keywords(named))
    if not isinstance(op, Op):
        return op if isinstance(op, Recipe) else _DECLINED
    operands = [tensors[each.position] for each in op.operands]
    mesh = next((x.device_mesh for x in operands if isinstance(x, DTensor)), None)
    if mesh is None:
        return _DECLINED
    for x in (*operands, *outs):
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            return _DECLINED
    crossing = Crossing(declaration.public_name, op, operands, tensors_in(result), mesh, saved)
    packed = None if isinstance(result, Tensor) else type(result) if result is not None else lambda _: None
    is_one_shard = (
        crossing.is_plain and len(tensors) == 1 and not (outs or packed) and any(x is tensors[0] for x in args[:1])
    )
    return _Call(crossing, out_keywords, packed, is_one_shard)


def _stored(key: tuple[Any, ...], answer: _Call | Recipe) -> _Call | Recipe:
    """Plans for operands with an entry for each pick of a mask must not push the others out."""
    takes_list = isinstance(answer, _Call) and answer.crossing.planned.plan.rule.takes_list
    return (_answers_for_lists if takes_list else _answers).store(key, answer)


def _write_out(name: str, results: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    for result, out in zip(results, outs, strict=True):
        if not isinstance(out, DTensor):
            raise RuntimeError(f"{name} needs out= to be a DTensor, got a {type(out).__name__}")
        assign(name, out, result)


def follow(declaration: Declaration, recipe: Recipe, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if not ((args and is_here(args[0])) or any(map(is_here, tensors_in(*args, *kwargs.values())))):
        return NotImplemented
    if not kwargs:
        return recipe.steps(*args)
    result, out = recipe.steps(*args, **declaration.keywords(_without(kwargs, ["out"]))), kwargs.get("out")
    if out is None or result is NotImplemented:
        return result
    _write_out(declaration.name, tensors_in(result), tensors_in(out))
    return out


def in_graph(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """Trace a call so that the graph serves any length. NotImplemented if it cannot be."""
    if spellings.may_write(function) or arguments.with_numbers(declaration.parameters, args, kwargs):
        return NotImplemented
    values, tree = dispatch.tree_flatten((args, kwargs))
    tensors = tensors_in(*args, *kwargs.values())
    hinted = dispatch.tree_unflatten([*map(symbols.at_hints, values)], tree)
    key, hinted_tensors = keys.described(_modes(declaration, function), *hinted)
    answer = _answers.get(key) or _stored(key, _answer(declaration, function, *hinted))
    if not isinstance(answer, _Call) or answer.out_keywords:
        return NotImplemented
    has_open_sizes = any(map(symbols.is_open, [*values, *(size for x in tensors for size in x.shape)]))
    traced = tracing.Call(function, args, kwargs, tensors, hinted_tensors, answer.crossing)
    if (results := tracing.traced(declaration.name, traced, has_open_sizes)) is None:
        return NotImplemented
    return answer.packed(results) if answer.packed else results[0]


def call(
    declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs, is_from_hook: bool = True
) -> Any:
    with hook.unhooked():
        key, tensors = keys.described(_modes(declaration, function), args, kwargs)
        again: Any = None  # the call with plain numbers for what stands for one
        if is_compiling := compiling.is_active():
            compiling.admit(declaration.name, eager=False)
            if is_from_hook and (result := in_graph(declaration, function, args, kwargs)) is not NotImplemented:
                return result
            again = compiling.with_static_sizes(declaration.name, key, (args, kwargs))
        answer = None if again else _answers.get(key) or _answers_for_lists.get(key)
        if answer is None and not (again := again or arguments.with_numbers(declaration.parameters, args, kwargs)):
            answer = _stored(key, _answer(declaration, function, args, kwargs))
        if isinstance(answer, _Call):
            if is_compiling and (answer.crossing.op.may_fail or not answer.crossing.op.traceable):
                compiling.admit(declaration.name, eager=True)
            if answer.is_one_shard:
                return answer.crossing.run_on_shard(function, args, kwargs)
            return _run(declaration.name, answer, function, args, kwargs, tensors)
    if answer:
        return follow(declaration, answer, function, args, kwargs)
    return call(declaration, function, again[0], again[1], is_from_hook)


def local_outputs(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> list[Layout] | None:
    """The layouts of the results, if the call comes to PyTorch's own op on the shards as they are."""
    if arguments.with_numbers(declaration.parameters, args, kwargs):
        return None
    key, _ = keys.described(_modes(declaration, function), args, kwargs)
    answer = _answers.get(key) or _stored(key, _answer(declaration, function, args, kwargs))
    return answer.crossing.planned.outputs if isinstance(answer, _Call) and answer.crossing.is_plain else None


def _run(name: str, found: _Call, function: hook.Function, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
    outs: Sequence[Tensor] = ()
    if found.out_keywords:
        outs = tensors_in(*(kwargs[name] for name in found.out_keywords))
        kwargs = _without(kwargs, found.out_keywords) | {name: kwargs[name] for name in found.out_keywords}
        tensors = tensors_in(args, *kwargs.values())
        tensors[len(tensors) - len(outs) :] = [torch.empty(0, dtype=out.dtype, device=out.device) for out in outs]
    operands = found.crossing.op.operands

    def native(inputs: Sequence[Tensor]) -> Any:
        for operand, local in zip(operands, inputs, strict=True):
            tensors[operand.position] = local
        local_args, local_kwargs = arguments.replaced(args, kwargs, tensors)
        return function(*local_args, **local_kwargs)

    results = found.crossing.run([tensors[operand.position] for operand in operands], native)
    if outs:
        _write_out(name, results, outs)
    return found.packed(outs or results) if found.packed else (outs or results)[0]


def by_name(name: str, function: hook.Function, *args: Any) -> Any:
    """Straight to a declared op, so that this also works while meshfold is off."""
    with selective.shielded():
        result = equality.around(
            function, args, {}, tensors_in(*args), partial(call, REGISTRY[name], function, args, {}, False)
        )
    if result is NotImplemented:
        raise RuntimeError(f"{name} was called on a rank that is not in the mesh of its arguments")
    return result


def anywhere(function: Any, *args: Any) -> Any:
    """Call an op of the `meshfold` library, on plain tensors or DTensors."""
    if hook.is_installed() or not any(isinstance(x, DTensor) for x in args):
        return function(*args)
    return by_name(dispatch.op_name(function), function, *args)

"""From a Python call on DTensors to a cached executor, and from its results to what PyTorch returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import compiling, dispatch, hook, spellings
from meshfold.dtensor.crossing import Executor
from meshfold.dtensor.pending import assign
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.engine.dry_run import rehearse
from meshfold.engine.op import Declaration, Operand
from meshfold.mesh.layout import Layout


@dataclass(frozen=True)
class _Call:
    executor: Executor
    positions: Sequence[int]  # of the op's operands among the call's tensors
    out_keywords: Sequence[str]
    packed: Callable[[Sequence[Tensor]], Any] | None  # makes PyTorch's tuple type; None for a single result
    is_one_shard: bool  # the call as it is, on the shard of its first argument, gives the one result


_plan_caches: list[BoundedCache[Any]] = []


def plan_cache(capacity: int) -> BoundedCache[Any]:
    """A cache that `disable()` clears, because plans and their keys keep meshes alive."""
    _plan_caches.append(BoundedCache(capacity))
    return _plan_caches[-1]


def clear_caches() -> None:
    for cache in _plan_caches:
        cache.clear()


_calls: BoundedCache[_Call] = plan_cache(2048)


def _without(kwargs: Kwargs, names: Sequence[str]) -> Kwargs:
    return {name: value for name, value in kwargs.items() if name not in names}


def _as_declared(declaration: Declaration, kwargs: Kwargs) -> Kwargs:
    if not declaration.aliases:
        return kwargs
    kwargs = arguments.canonical(kwargs)
    return {"input" if name == "A" and "input" in declaration.parameters else name: v for name, v in kwargs.items()}


def _operand(position: int, x: Tensor) -> Operand:
    cuts = Layout.of(x, x.device_mesh.shape).cuts if isinstance(x, DTensor) else ()
    sharded = frozenset(dim for dim, own in enumerate(cuts) if own)
    return Operand(position, tuple(x.shape), x.dtype, x.requires_grad and torch.is_grad_enabled(), sharded)


def _prepare(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> _Call | None:
    out_keywords = [name for name in spellings.out_keywords(function) if name in kwargs]
    plain_kwargs = _without(kwargs, out_keywords)
    out_kwargs = {name: kwargs[name] for name in out_keywords}
    tensors, outs = tensors_in(args, *plain_kwargs.values()), tensors_in(*out_kwargs.values())

    result = rehearse(declaration, function, args, plain_kwargs | out_kwargs, tensors, outs)
    described = [_operand(n, x) for n, x in enumerate(tensors)]
    parse_args, parse_kwargs = arguments.replaced(args, plain_kwargs, described)
    op = declaration.parse(*parse_args, **_as_declared(declaration, parse_kwargs))
    if op is None:
        return None
    operands = [tensors[operand.position] for operand in op.operands]
    mesh = next((x.device_mesh for x in operands if isinstance(x, DTensor)), None)
    if mesh is None or mesh.get_coordinate() is None:
        return None
    for x in (*operands, *outs):
        if isinstance(x, DTensor) and x.device_mesh != mesh:
            raise ValueError(f"{declaration.name} needs all tensors on one mesh, got {mesh} and {x.device_mesh}")
    executor = Executor(spellings.public_name(declaration.name), op, operands, tensors_in(result), mesh)
    packed = None if isinstance(result, Tensor) else type(result) if result is not None else lambda _: None
    is_one_shard = (
        executor.is_plain and len(tensors) == 1 and not (outs or packed) and any(x is tensors[0] for x in args[:1])
    )
    return _Call(executor, [operand.position for operand in op.operands], out_keywords, packed, is_one_shard)


def write_out(name: str, results: Sequence[DTensor], outs: Sequence[Tensor]) -> None:
    for result, out in zip(results, outs, strict=True):
        if not isinstance(out, DTensor) or out.shape != result.shape:
            raise RuntimeError(
                f"{name} needs out= to be a DTensor of shape {list(result.shape)}, since it cannot be resized; "
                f"got a {type(out).__name__} of shape {list(out.shape)}"
            )
        assign(name, out, result)


def call(declaration: Declaration, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    with hook.unhooked():
        modes = function, torch.is_grad_enabled(), torch.get_default_dtype(), dispatch.autocast_dtypes()
        key, tensors = arguments.described(modes, args, kwargs)
        if torch.compiler.is_compiling():
            compiling.admit(declaration.name, declaration.eager)
            if static := compiling.with_static_sizes(declaration.name, key, (args, kwargs)):
                return call(declaration, function, *static)
        prepared = _calls.get(key)
        if prepared is None:
            if as_numbers := arguments.with_numbers(declaration.parameters, args, kwargs):
                return call(declaration, function, *as_numbers)
            prepared = _prepare(declaration, function, args, kwargs)
            if prepared is None:
                return NotImplemented
            _calls.store(key, prepared)

        if prepared.is_one_shard:
            return prepared.executor.run_on_shard(function, args, kwargs)
        if prepared.executor.op.looks_at_values and torch.compiler.is_compiling():
            compiling.admit(declaration.name, eager=True)
        outs: Sequence[Tensor] = ()
        if prepared.out_keywords:
            outs = tensors_in(*(kwargs[name] for name in prepared.out_keywords))
            kwargs = _without(kwargs, prepared.out_keywords) | {name: kwargs[name] for name in prepared.out_keywords}
            tensors = tensors_in(args, *kwargs.values())
            tensors[len(tensors) - len(outs) :] = [torch.empty(0, dtype=out.dtype, device=out.device) for out in outs]

        def native(inputs: Sequence[Tensor]) -> Any:
            for position, local in zip(prepared.positions, inputs, strict=True):
                tensors[position] = local
            local_args, local_kwargs = arguments.replaced(args, kwargs, tensors)
            return function(*local_args, **local_kwargs)

        results = prepared.executor.run([tensors[n] for n in prepared.positions], native)
    if outs:
        write_out(declaration.name, results, outs)
    returned = outs or results
    return prepared.packed(returned) if prepared.packed else returned[0]

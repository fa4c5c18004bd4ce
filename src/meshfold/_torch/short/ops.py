"""Run an ATen op on the shards at once, if it is known to need no other rank.

DTensor's dispatcher hashes and compares each operand's spec in Python, and goes back to Python for a view's sizes, for
the part of a whole operand, and to wrap the result. A handler of one's own for an op comes before all that. This one
looks the call up by the *identity* of its specs, and finds a `Step`. Of `x` as `[1, 64, 16]` and `Shard(1)`, on the
last of 8 ranks:

    x * cos             takes `cos.narrow(1, 56, 8)`, and gives its result the spec of `x`
    x.view(1, 64, 4, 4) gives the shard the sizes `[1, 8, 4, 4]`

A step's results have the same spec object each time, so the next op finds its step too. A spec that is new, but equal
to a known one, costs one lookup by value. Any other call goes to `ask`. All of this happens below autograd, which
records, saves and checks what it always does.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook
from meshfold._torch.dtensor import Spec
from meshfold._torch.watched import WatchedSpec

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Handler = Callable[[dispatch.Overload, Args, Kwargs], Any]
Ask = Callable[[dispatch.Overload, Args, Kwargs, bool], Any]  # If told so, it may give a `Step` in place of the result.

_HOLD_DATA = frozenset({Tensor, torch.nn.Parameter, AsyncCollectiveTensor})  # A tracer's tensors are none of these.
_NUMBERS = frozenset({int, float, bool, complex})
_CONSTANTS = frozenset({type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_LIKE_METHODS = frozenset(
    {f"{name}.default" for name in ("clone", "detach", "expand", "mm", "neg", "rsqrt", "t", "unsqueeze", "view")}
    | {"transpose.int", "mean.dim", "sum.dim_IntList", "pow.Tensor_Scalar", "mul.Tensor", "add.Tensor"}
)
_LIKE_FUNCTIONS = frozenset(f"{name}.default" for name in ("_softmax", "_log_softmax", "_softmax_backward_data", "bmm"))

_new, _share_storage, _is_inferring = DTensor.__new__, torch._functionalize_unsafe_set, torch.is_inference_mode_enabled


@dataclass(slots=True)
class Step:
    """What this rank does for one kind of call."""

    results: Any  # a spec, or one for each result; None if the op gives back the tensor that it writes to
    cuts: Sequence[tuple[int, int, int, int]] = ()  # an argument's position, and how to `narrow` it
    changes: Sequence[tuple[int, Any]] = ()  # a position, and the argument that this rank gives there
    only_if: Callable[[], bool] | None = None  # for a step that does not depend on the call alone


steps: BoundedCache[Step] = BoundedCache(4096)  # by the values of the specs
known: BoundedCache[tuple[Step, list[Spec]]] = BoundedCache(4096)  # by their ids, which are taken while they live
_handlers: dict[dispatch.Overload, Handler] = {}


def _unwrapped(values: Iterable[Any], name: Callable[[Spec], Hashable], counts: bool, key: list[Any]) -> Any:
    """The arguments with shards for DTensors, or None if no step can take them. Adds to `key` what decides the step.

    name: gives what stands for a spec in the key.
    counts: whether the value of a number does, or only its type.
    """
    found = []
    for each in values:
        kind = type(each)
        if kind is DTensor:
            key.append(name(each._spec))
            each = each._local_tensor
            if type(each) not in _HOLD_DATA:
                return None
        elif kind in _NUMBERS:
            key.append((kind, each) if counts else kind)
        elif kind is list:
            key.append((list, len(each)))
            if (each := _unwrapped(each, name, counts, key)) is None:
                return None
        elif kind in _CONSTANTS:
            key.append(each)
        elif kind is Tensor and not each.ndim:
            key.append((Tensor, each.dtype))
        else:
            return None
        found.append(each)
    return found


def _value_of(spec: Spec) -> Hashable:
    """Meshes compare equal across process groups, hence the id. A watched tensor has no step."""
    if type(spec) is WatchedSpec:
        return WatchedSpec
    return id(spec.mesh), spec.placements, spec.tensor_meta, spec.shard_order, spec.use_strided_shard_as_shard_order


@cache
def ignores_numbers(op: dispatch.Overload) -> bool:
    """Whether the numbers among its arguments are only operands, so that a new learning rate needs no new step."""
    return torch.Tag.pointwise in op.tags or dispatch.op_name(op) in ("fill", "fill_", "full_like", "masked_fill_")


def _key_by_value(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Hashable | None:
    key: list[Any] = [id(op), *kwargs]
    is_usable = _unwrapped((*args, *kwargs.values()), _value_of, not ignores_numbers(op), key) is not None
    return tuple(key) if is_usable else None


def _specs_in(values: Iterable[Any]) -> list[Spec]:
    flat = (x for each in values for x in (each if type(each) is list else (each,)))
    return [x._spec for x in flat if type(x) is DTensor]


def as_view(base: DTensor, result: Any) -> Any:
    """What a view op has made of `base`, with the storage of `base`, and an inference tensor only if that is one."""
    if not isinstance(result, DTensor):
        return type(result)([as_view(base, each) for each in result]) if isinstance(result, list | tuple) else result
    with hook.unhooked():
        return dtensor.wrap_as_view(base, result._local_tensor, result._spec)


def _quickest_spelling(op: dispatch.Overload) -> Callable[..., Any]:
    """Bindings parse their arguments faster than `torch.ops`, but may take those of other overloads differently."""
    owner = torch._C.TensorBase if op.__name__ in _LIKE_METHODS else torch if op.__name__ in _LIKE_FUNCTIONS else None
    found: Callable[..., Any] = getattr(owner, dispatch.op_name(op)) if owner and op.namespace == "aten" else op._op
    return found


def _handler(op: dispatch.Overload, ask: Ask) -> Handler:
    function, head, is_view, counts = _quickest_spelling(op), id(op), op.is_view, not ignores_numbers(op)
    general, recall, wrap_all = op._op, known.get, DTensor._op_dispatcher.wrap

    def handle(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
        key: list[Any] = [head]
        shards = _unwrapped(args, id, counts, key)
        if kwargs and shards is not None:
            key += kwargs
            named = _unwrapped(kwargs.values(), id, counts, key)
            shards = None if named is None else shards
        if shards is None:
            return ask(op, args, kwargs, False)
        if not (found := recall(tuple(key))):
            by_value = _key_by_value(op, args, kwargs)
            if type(answer := steps.get(by_value) or ask(op, args, kwargs, True)) is not Step:
                return answer
            if by_value not in steps:
                steps.store(by_value, answer)
            found = known.store(tuple(key), (answer, _specs_in((*args, *kwargs.values()))))
        step = found[0]
        if step.only_if and not step.only_if():
            return ask(op, args, kwargs, False)
        for position, dim, start, length in step.cuts:
            shards[position] = shards[position].narrow(dim, start, length)
        for position, value in step.changes:
            shards[position] = value
        if kwargs or type(shards[0]) is not Tensor:
            local = general(*shards, **dict(zip(kwargs, named, strict=True))) if kwargs else general(*shards)
        else:
            local = function(*shards)
        if (specs := step.results) is None:
            return args[0]
        if type(specs) is tuple:
            return as_view(args[0], wrap_all(local, specs)) if is_view else wrap_all(local, specs)
        result = _new(DTensor, local, specs, requires_grad=False)
        if is_view:
            if _is_inferring():
                return as_view(args[0], result)
            _share_storage(result, args[0])
        return result

    return handle


def take_over(op: dispatch.Overload, ask: Ask) -> Handler | None:
    """From now on, all calls of `op` come here first. Gives its handler, or None if that is someone else's."""
    handler = _handlers.get(op) or _handlers.setdefault(op, _handler(op, ask))
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    return handler if handlers.setdefault(op, handler) is handler else None


def schema_infos() -> dict[dispatch.Overload, Any]:
    """What DTensor's rules say about the arguments of their ops."""
    rules = DTensor._op_dispatcher.sharding_propagator
    return {**getattr(rules, "op_to_schema_info_for_single_dim_strategy", {}), **rules.op_to_schema_info}


@cache
def with_hashed_numbers() -> list[dispatch.Overload]:
    """The ops that may get a complex number which DTensor's dispatcher would try to hash, and cannot."""
    return [
        op
        for op, info in schema_infos().items()
        if any(
            str(each.type) == "number" and not each.kwarg_only for each in op._schema.arguments[info.static_argnum :]
        )
    ]


def learn(op: dispatch.Overload, args: Args, kwargs: Kwargs, step: Step) -> bool:
    """False if no step can take such arguments."""
    if (key := _key_by_value(op, args, kwargs)) is not None:
        steps.store(key, step)
    return key is not None


def give_back(op: dispatch.Overload) -> None:
    """Leave `op` to DTensor's own dispatcher and cache."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    if op in _handlers and handlers.get(op) is _handlers[op]:
        handlers.pop(op, None)


def forget_steps() -> None:
    steps.clear()
    known.clear()


def forget() -> None:
    """Leave all ops to DTensor. The steps keep meshes alive."""
    for op in tuple(_handlers):
        give_back(op)
    forget_steps()

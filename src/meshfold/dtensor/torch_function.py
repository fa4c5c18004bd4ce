"""The hook: `DTensor.__torch_function__`, through which each call that has a DTensor among its arguments passes.

Most calls only read ordinary DTensors, numbers and perhaps weights. The hook looks at their arguments once, and sends
them to their handler or to PyTorch. The others take `_with_care`, which deals in turn with other subclasses, plain
operands, and watched tensors. Both ways do the same to a call that could take either, so ranks need not take the same.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from threading import get_ident
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _options
from meshfold._cache import BoundedCache
from meshfold._scope import running
from meshfold._torch import compiling, dtensor, hook, propagation, spellings, stack
from meshfold._torch.dispatch import is_transforming
from meshfold._torch.hook import Function, pass_on
from meshfold._torch.propagation import set_takes_plain, takes_plain, unchecked
from meshfold._torch.saved import selective
from meshfold._torch.saved.selective import count_modes
from meshfold._torch.short.calls import sort_out
from meshfold._torch.stack import HISTORY
from meshfold.dtensor import history
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.dispatch.table import expect_complex_numbers
from meshfold.dtensor.dispatch.writes import each_by_itself
from meshfold.dtensor.handlers import HANDLERS, READERS, TAKE_PLAIN, TESTS
from meshfold.dtensor.history import doubted
from meshfold.dtensor.plain import equality, operands, sparse
from meshfold.dtensor.views import bases, chains
from meshfold.dtensor.views.bases import unattached
from meshfold.dtensor.views.copies import alive, lending
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs, tensors_in

_POINTWISE = frozenset({F.relu, F.silu, F.leaky_relu, F.elu, F.dropout})  # Out of place, they call none of our ops.
_TYPES = (DTensor,)
_USUAL = frozenset({DTensor, int, float, bool, str, type(None), torch.dtype, torch.Size, slice})
_GET_ITEM = Tensor.__getitem__  # Its own test finds any tensor in a subscript.
# The answers of these depend on no values, and are no tensors.
_QUESTIONS = frozenset(
    {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad", "layout")}
    | {getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse")}
    | {Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex}
)


class _Traits(NamedTuple):
    """What the hook knows of a function, whatever its arguments."""

    is_question: bool
    is_simple: bool  # Without a handler, it needs nothing around it.
    needs_care: bool
    writes_first: bool  # to its first argument, which it also returns
    reads_all: bool  # of its plain tensors
    code: int | None
    name: str


_traits: BoundedCache[_Traits] = BoundedCache(8192)  # Any callable may reach the hook.
_find, _recall = HANDLERS.get, _traits.get


def _learn(func: Function) -> _Traits:
    writes_first = func in spellings.in_place_functions() and func is not Tensor.__setitem__
    needs_care = (spellings.may_write(func) and not writes_first) or func in history.OTHER_TENSORS
    reads_all = equality.reads_all(func) and not writes_first
    name = stack.function_name(func)
    return _traits.store(
        func,
        _Traits(
            func in _QUESTIONS,
            spellings.is_simple(func),
            needs_care,
            writes_first,
            reads_all,
            history.code_of(func),
            name,
        ),
    )


@stack.entrance
def torch_function(cls: type, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    is_question, is_simple, needs_care, writes_first, reads_all, code, name = _recall(func) or _learn(func)
    if is_question:
        return pass_on(func, types, args)
    keeps_history = _options.current.replicate_plain
    if is_simple and not (keeps_history or kwargs or alive or doubted or count_modes() or is_transforming()):
        # With nothing to keep track of, a small op must cost no more than in stock DTensor.
        for each in args:
            if type(each) not in _USUAL and not (func is _GET_ITEM and type(each) is tuple):
                break
        else:
            is_declined = func not in HANDLERS or ((test := TESTS.get(func)) and not test(*args))
            if is_declined and not (unchecked and get_ident() in unchecked):
                result = pass_on(func, types, args)
                return _attached(func, args, {}, result) if unattached else result
    kwargs = kwargs or {}
    handler = scope.handlers.get(func) if (scope := running.get()) else None
    if handler and (result := handler(func, args, kwargs)) is not NotImplemented:
        return result
    spread: list[DTensor] = []
    plain: list[Tensor] = []
    integers: list[int] = []
    floats: list[float] = []
    if (
        needs_care
        or not sort_out((*args, *kwargs.values()) if kwargs else args, spread, plain, integers, floats)
        or not spread
        or "out" in kwargs
        or count_modes()
        or (unchecked and get_ident() in unchecked)  # A thread that makes no call stays in there for ever.
        or (alive and (writes_first or lending))
        or (doubted and history.doubts_of(spread))
        or (type(func) is FunctionType and func not in HANDLERS and _enters(func, kwargs))
    ):
        return _with_care(func, types, args, kwargs)
    if not plain:
        result = _run(func, args, kwargs)
    elif reads_all and keeps_history and operands.are_beside_shards(spread) and not sparse.is_among(plain):
        equality.note(name, plain, mesh := spread[0].device_mesh)
        if (result := _as_they_are(func, args, kwargs)) is NotImplemented:
            result = _run(func, *arguments.exchanged(args, kwargs, operands.wrapped(plain, mesh)))
    else:
        return _with_care(func, types, args, kwargs)
    if keeps_history and not compiling.is_active():
        if type(result) is not DTensor:
            history.record(func, args, kwargs, spread, result, ())
        elif writes_first or (result is not spread[0] and (len(spread) == 1 or all(result is not x for x in spread))):
            setattr(result, HISTORY, history.of_call(code, spread[0], integers, floats))
    return result


def _run(func: Function, args: Args, kwargs: Kwargs, allows_plain: bool = True) -> Any:
    """`allows_plain` lets DTensor take the plain tensors that PyTorch makes inside the call."""
    if is_set_here := allows_plain and not takes_plain():
        set_takes_plain(True)
    try:
        result: Any = NotImplemented
        # Inside a transform PyTorch's own derivatives and batching rules apply, and their ops reach the dispatcher.
        if (handler := _find(func)) and (not is_transforming() or func in READERS):
            result = handler(func, args, kwargs)
        if result is not NotImplemented:
            pass
        elif type(func) is FunctionType and _enters(func, kwargs):
            result = hook.step_into(func, _TYPES, args, kwargs)
        elif not allows_plain:
            result = _with_advice(func, args, kwargs)
        else:
            result = pass_on(func, _TYPES, args, kwargs) if kwargs else pass_on(func, _TYPES, args)
    finally:
        if is_set_here:
            set_takes_plain(False)
    return _attached(func, args, kwargs, result) if unattached else result


def _attached(func: Function, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """Tell the views that the call has made how their bases are laid out."""
    with hook.unhooked():
        bases.attach([*tensors_in(result), *map(dtensor.base_of, tensors_in(*spellings.written(func, args, kwargs)))])
    return result


def _as_they_are(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Make a call whose plain tensors count as replicated, if its op needs no DTensors around them."""
    handler = TAKE_PLAIN.get(func)
    return handler(func, args, kwargs) if handler else NotImplemented


def _with_advice(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a call that leaves the user's plain tensors to DTensor, which refuses them in nearly any op."""
    try:
        return pass_on(func, _TYPES, args, kwargs)
    except RuntimeError as error:
        error.args = (f"{str(error).removesuffix(operands.ADVICE).rstrip()} {operands.ADVICE}",)
        raise


def _enters(func: Function, kwargs: Kwargs) -> bool:
    return hook.is_made_of_calls(func) and (func not in _POINTWISE or not kwargs or kwargs.get("inplace", True))


def _for_subclasses(func: Function, others: Sequence[Any], args: Args, kwargs: Kwargs) -> Any:
    """Another subclass has its say first, as if DTensor had no hook. One that only adds behaviour counts as plain."""
    given = tensors_in(*args, *kwargs.values())
    is_plain = all(map(hook.holds_ordinary_data, others))
    with hook.unhooked():
        plain = [x.as_subclass(Tensor) if is_plain and type(x) in others else x for x in given]
        has_dims = any(x.ndim for x in given if type(x) in others)
    if not is_plain:
        return others[0].__torch_function__(func, others, args, kwargs)
    if has_dims and hook.overrides_calls(others[0]):
        with suppress(operands.MixedOperands), operands.RefusingMixed():  # type: ignore[no-untyped-call]
            return others[0].__torch_function__(func, others, args, kwargs)
    result = _with_care(func, _TYPES, *arguments.replaced(args, kwargs, plain))
    return next((old for old, new in zip(given, plain, strict=True) if new is result), result)


def _with_plain(func: Function, args: Args, kwargs: Kwargs, given: Sequence[Tensor]) -> Any:
    spread = [x for x in given if isinstance(x, DTensor)]
    is_allowed = _options.current.replicate_plain or takes_plain()
    if len(given) < 2 or (len(spread) == len(given) and not is_allowed):
        return _run(func, args, kwargs)
    if len(spread) < len(given) and func not in HANDLERS and operands.mixes_lists(func, args):
        results = each_by_itself(func, args, kwargs)
        return results and tuple(results)
    if is_allowed:
        is_on_one_mesh = all(x.device_mesh is spread[0].device_mesh for x in spread)
        is_mixed = 0 < len(spread) < len(given) and not sparse.is_among(given)
        if is_mixed and is_on_one_mesh and operands.are_beside_shards(spread):
            result = _as_they_are(func, args, kwargs)
            if result is not NotImplemented:
                return result
        # A DTensor around a transformed tensor would lose its tangent, or its level.
        return _run(func, args, kwargs) if is_transforming() else operands.on_one_mesh(func, args, kwargs, given, _run)
    if stack.is_called_by_formula():
        return operands.on_one_mesh(func, args, kwargs, given, _run)
    with hook.unhooked():
        are_numbers = not any(x.ndim for x in given if not isinstance(x, DTensor))
        beside_numbers = not (are_numbers or func in HANDLERS or any(x.ndim for x in spread))
    if beside_numbers and getattr(func, "__name__", "") not in equality.IGNORE_VALUES:
        return operands.as_numbers(func, args, kwargs, given)
    return _run(func, args, kwargs, allows_plain=are_numbers)


def _with_care(func: Function, types: Any, args: Args, kwargs: Kwargs) -> Any:
    if count_modes() and selective.is_watching():
        with selective.shielded():
            return _with_care(func, types, args, kwargs)
    if unchecked:
        propagation.check_again()
    if complex in map(type, (*args, *kwargs.values())):
        expect_complex_numbers()
    if len(types) > 1 and (others := hook.foreign_types(types)):
        return _for_subclasses(func, others, args, kwargs)
    if type(func) is FunctionType and func not in HANDLERS and _enters(func, kwargs):
        # The calls inside it come back here. Only they know which of the plain tensors meet a DTensor.
        return _run(
            func, args, kwargs, allows_plain=all(isinstance(x, DTensor) for x in tensors_in(*args, *kwargs.values()))
        )
    return (
        chains.cut(func, args, kwargs, _watched)
        if alive and chains.may_cut(func, args)
        else _watched(func, args, kwargs)
    )


def _watched(func: Function, args: Args, kwargs: Kwargs) -> Any:
    given = tensors_in(*args, *kwargs.values())
    work = partial(_with_plain, func, args, kwargs, given)
    return equality.around(
        func, args, kwargs, given, partial(deferred.watch, func, args, kwargs, work) if alive else work
    )

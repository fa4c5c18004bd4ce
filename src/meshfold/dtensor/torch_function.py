"""The hook: `DTensor.__torch_function__`, through which each call that has a DTensor among its arguments passes.

Most calls have only DTensors and numbers, and go straight to their handler or to PyTorch. The others take
`_with_care`, which deals in turn with other subclasses, plain operands, and copies that stand in for views.
"""

from collections.abc import Sequence
from functools import partial
from threading import get_ident
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _options
from meshfold._torch import dtensor, hook, propagation, spellings, stack
from meshfold._torch.dispatch import is_transforming
from meshfold._torch.hook import Function, pass_on
from meshfold._torch.propagation import set_takes_plain, takes_plain, unchecked
from meshfold._torch.saved import selective
from meshfold._torch.saved.selective import count_modes
from meshfold.dtensor import handlers
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.dispatch.writes import each_by_itself
from meshfold.dtensor.handlers import HANDLERS, READERS
from meshfold.dtensor.history import doubted
from meshfold.dtensor.plain import equality, operands
from meshfold.dtensor.views import bases, chains
from meshfold.dtensor.views.bases import unattached
from meshfold.dtensor.views.copies import alive
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs, tensors_in

_USUAL = frozenset({DTensor, int, float, bool, str, type(None), torch.dtype, torch.Size, slice})
_POINTWISE = frozenset({F.relu, F.silu, F.leaky_relu, F.elu, F.dropout})  # Out of place, they call none of our ops.
_TYPES = (DTensor,)
_UNKNOWN: Any = object()
_find, _shortcut = HANDLERS.get, handlers.SHORTCUTS.get


@stack.entrance
def torch_function(cls: type, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    is_unchecked = unchecked and get_ident() in unchecked  # A thread that makes no call stays in there for ever.
    if is_unchecked or alive or doubted or _options.current.replicate_plain or count_modes():
        return _with_care(func, types, args, kwargs or {})
    for each in (*args, *kwargs.values()) if kwargs else args:
        if type(each) not in _USUAL:
            return _with_care(func, types, args, kwargs or {})
    # A small op should cost little more than in stock DTensor.
    test = None if kwargs or is_transforming() else _shortcut(func, _UNKNOWN)
    if test is _UNKNOWN:
        test = handlers.learn_shortcut(func)
    if test is True or (test and not test(*args)):
        return pass_on(func, types, args)
    return _run(func, args, kwargs or {})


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
        else:
            result = pass_on(func, _TYPES, args, kwargs) if kwargs else pass_on(func, _TYPES, args)
    except RuntimeError as error:
        if propagation.is_view_in_inference_mode(error):
            with torch.inference_mode(False), torch.no_grad():
                return _run(func, args, kwargs, allows_plain)
        if not allows_plain and propagation.is_mixing(error):
            error.args = (f"{str(error).removesuffix(operands.ADVICE).rstrip()} {operands.ADVICE}",)
        raise
    finally:
        if is_set_here:
            set_takes_plain(False)
    if unattached:
        with hook.unhooked():
            bases.attach(
                [*tensors_in(result), *map(dtensor.base_of, tensors_in(*spellings.written(func, args, kwargs)))]
            )
    return result


def _enters(func: Function, kwargs: Kwargs) -> bool:
    return hook.is_made_of_calls(func) and (func not in _POINTWISE or not kwargs or kwargs.get("inplace", True))


def _for_subclasses(func: Function, others: Sequence[Any], args: Args, kwargs: Kwargs) -> Any:
    """Another subclass has its say first, as if DTensor had no hook. One that only adds behaviour counts as plain."""
    given = tensors_in(*args, *kwargs.values())
    is_plain = all(map(hook.holds_ordinary_data, others))
    with hook.unhooked():
        plain = [x.as_subclass(Tensor) if is_plain and type(x) in others else x for x in given]
        has_dims = any(x.ndim for x in given if type(x) in others)
    if not is_plain or (has_dims and hook.overrides_calls(others[0])):
        try:
            return others[0].__torch_function__(func, others, args, kwargs)
        except RuntimeError as error:
            if not (is_plain and propagation.is_mixing(error)):
                raise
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

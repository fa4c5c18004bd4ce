"""Find and replace the tensors among a call's arguments."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_ALIASES = {
    "self": "input",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
    "axis": "dim",
    "keepdims": "keepdim",
}


def tensors_in(*values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def _replace(values: Iterable[Any], tensors: Iterator[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            value = next(tensors)
        elif isinstance(value, (list, tuple)):
            value = _replace(value, tensors) if isinstance(value, list) else tuple(_replace(value, tensors))
        found.append(value)
    return found


def replaced(args: Args, kwargs: Kwargs, tensors: Iterable[Any]) -> tuple[Args, Kwargs]:
    """The arguments with `tensors` in place of theirs, in the order of `tensors_in`."""
    remaining = iter(tensors)
    args = tuple(_replace(args, remaining))
    return args, dict(zip(kwargs, _replace(kwargs.values(), remaining), strict=True)) if kwargs else {}


def _exchange(values: Iterable[Any], new: Mapping[int, Tensor]) -> list[Any]:
    return [type(x)(_exchange(x, new)) if type(x) in (list, tuple) else new.get(id(x), x) for x in values]


def exchanged(args: Args, kwargs: Kwargs, new: Mapping[int, Tensor]) -> tuple[Args, Kwargs]:
    """The arguments with other tensors for those whose id is in `new`."""
    return tuple(_exchange(args, new)), kwargs and dict(zip(kwargs, _exchange(kwargs.values(), new), strict=True))


def canonical(kwargs: Kwargs) -> Kwargs:
    """Keywords under their usual names: PyTorch also takes NumPy's and ATen's."""
    return {_ALIASES.get(name, name): value for name, value in kwargs.items()}


def converted(
    names: Collection[str], args: Args, kwargs: Kwargs, convert: Callable[[str, Any], Any]
) -> tuple[Args, Kwargs]:
    """The arguments after `convert(name, value)`, where `names` are the parameters in order."""
    args = (*map(convert, names, args), *args[len(names) :])
    return args, {name: convert(_ALIASES.get(name, name), value) for name, value in kwargs.items()}


def with_numbers(parameters: Mapping[str, inspect.Parameter], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The arguments with numbers for the tensors that stand for one, such as a dim or `k`; None if none does."""
    found = False

    def convert(name: str, value: Any) -> Any:
        nonlocal found
        if (
            not isinstance(value, (Tensor, list, tuple))
            or name not in parameters
            or "Operand" in str(parameters[name].annotation)
        ):
            return value
        if isinstance(value, list | tuple):
            return [convert(name, each) for each in value]
        found |= isinstance(value, Tensor)
        return value.item() if isinstance(value, Tensor) else value

    result = converted(parameters, args, kwargs, convert)
    return result if found else None


def replaying(function: Callable[..., Any], others: Args, kwargs: Kwargs, number: int) -> Callable[[Tensor], Tensor]:
    """Gives result `number` of a call that is made again, on another first argument."""
    return lambda x: tensors_in(function(x, *others, **kwargs))[number]

"""A step is one call into PyTorch, written down as hashable data so that it can be compared and made again."""

import numbers
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch.stand_ins import Switches, switched
from meshfold.folds import TypedFold

Number = int | str  # a float is kept as its hex text, which tells -0.0 from 0.0 and equals itself if it is NaN

_CONSTANTS = frozenset(
    {bool, str, complex, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class OpaqueArgumentError(TypeError):
    """An argument might change without its pattern showing it, as an array or a generator does."""


def pattern_of(values: Any, tensors: list[Tensor], found: list[Number]) -> tuple[Hashable, ...]:
    """The structure of `values`. Their tensors are appended to `tensors`, and their numbers to `found`."""
    pattern: list[Hashable] = []
    for each in values:
        kind = type(each)
        if kind in _CONSTANTS:
            pattern.append((None, each))
        elif kind is float:
            found.append(each.hex())
            pattern.append(float)
        elif kind is int:
            found.append(each)
            pattern.append(int)
        elif isinstance(each, Tensor):
            tensors.append(each)
            pattern.append(Tensor)
        elif isinstance(each, numbers.Real):  # as NumPy's are
            pattern += pattern_of([int(each) if isinstance(each, numbers.Integral) else float(each)], tensors, found)
        elif isinstance(each, tuple | list):
            pattern.append((list if kind is list else tuple, pattern_of(each, tensors, found)))
        elif isinstance(each, TypedFold):
            pattern.append((None, each))
        elif kind is slice:
            pattern.append((slice, pattern_of((each.start, each.stop, each.step), tensors, found)))
        else:
            raise OpaqueArgumentError(f"fuse cannot follow an argument of type {kind.__name__}")
    return tuple(pattern)


def _filled(pattern: Any, tensors: Iterator[Tensor], found: Iterator[Any]) -> Any:
    if pattern is Tensor:
        return next(tensors)
    if pattern in (int, float):
        return next(found) if pattern is int else float.fromhex(next(found))
    kind, inside = pattern
    if kind is None:
        return inside
    values = [_filled(each, tensors, found) for each in inside]
    return slice(*values) if kind is slice else kind(values)


class Call(NamedTuple):
    """A call without its tensors and numbers."""

    function: Callable[..., Any]
    pattern: tuple[Hashable, ...]  # of all arguments, those with keywords last
    keywords: tuple[str, ...]
    switches: tuple[Any, ...]

    def make(self, tensors: Sequence[Tensor], found: Sequence[Number], is_traced: bool) -> Any:
        """A tracer has chosen its own grad mode, which is left as it is."""
        values = _filled((list, self.pattern), iter(tensors), iter(found))
        count, wanted = len(values) - len(self.keywords), Switches(*self.switches)
        with switched(wanted._replace(grad=torch.is_grad_enabled(), inference=False) if is_traced else wanted):
            return self.function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))


class Step(NamedTuple):
    """A slot is a tensor's number: inputs count down from -1, and results up from 0."""

    call: Call
    operands: tuple[int, ...]
    results: tuple[int, ...]


def _results(step: Step, result: Any) -> Iterator[tuple[int, Tensor]]:
    return zip(step.results, [result] if isinstance(result, Tensor) else result or (), strict=True)


def replay(
    steps: Sequence[Step],
    found: Sequence[Sequence[Number]],
    inputs: Sequence[Tensor | None],
    kept: Collection[int],
    is_traced: bool = False,
) -> dict[int, Tensor]:
    """The tensors of the slots in `kept`. Steps that depend on an input that is None are left out."""
    values = {~n: x for n, x in enumerate(inputs) if x is not None}
    last_use = {slot: n for n, step in enumerate(steps) for slot in (*step.operands, *step.results)}
    for n, (step, own) in enumerate(zip(steps, found, strict=True)):
        if all(slot in values for slot in step.operands):
            values.update(_results(step, step.call.make([values[slot] for slot in step.operands], own, is_traced)))
        for slot in (*step.operands, *step.results):
            if last_use[slot] == n and slot not in kept:
                values.pop(slot, None)  # so that no more memory is held than the function itself would hold
    return {slot: values[slot] for slot in kept if slot in values}

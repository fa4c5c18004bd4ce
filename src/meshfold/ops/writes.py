"""In-place calls on DTensors, and `diagonal`, whose result PyTorch promises to write through.

A shard's diagonal is not a slice of a sharded diagonal, so `diagonal` returns a copy that remembers where
it came from. A write to it, or to a view of it, is carried back.
"""

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dtensor, hook, spellings
from meshfold.ops import pending
from meshfold.ops.arguments import Args, Kwargs, canonical

ALONG_DIAGONAL = "as diagonal_copy. In-place writes reach the base; later writes to the base do not show"


class _Origin(NamedTuple):
    base: DTensor
    place: tuple[int, int, int]  # offset, dim1 and dim2
    diagonal: "weakref.ref[DTensor]"


_origins: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]" = weakref.WeakKeyDictionary()


def _diagonal(defaults: tuple[int, int], function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "offset", "dim1", "dim2"), args, strict=False)) | canonical(kwargs)
    base = given.get("input", given.get("A"))
    if not isinstance(base, DTensor) or all(placement.is_replicate() for placement in base.placements):
        return NotImplemented
    place = given.get("offset", 0), given.get("dim1", defaults[0]), given.get("dim2", defaults[1])
    if torch.compiler.is_compiling():
        compiling.admit("diagonal", (), eager=True)  # a graph would not carry writes back
    diagonal = cast(DTensor, torch.diagonal_copy(base, *place))
    _origins[dtensor.local_of(diagonal).untyped_storage()] = _Origin(base, place, weakref.ref(diagonal))
    return diagonal


def writing(target: object, write: Callable[[], Any]) -> Any:
    """Run `write`, which changes `target`, so that the base of a diagonal changes with it."""
    if not (_origins and isinstance(target, DTensor)):
        return write()
    if (origin := _origins.get(dtensor.local_of(target).untyped_storage())) is None:
        return write()
    if (diagonal := origin.diagonal()) is None:
        raise RuntimeError("this write would be lost: write to the result of diagonal() itself, not to a detached one")
    _overwrite(diagonal, torch.diagonal_copy(origin.base, *origin.place))  # the base may have changed since
    result = write()
    assign(origin.base, torch.diagonal_scatter(origin.base, diagonal, *origin.place))
    return result


def _overwrite(target: DTensor, value: Tensor) -> None:
    with hook.unhooked():
        pending.overwrite(target, cast(DTensor, value))


def assign(target: DTensor, value: Tensor) -> None:
    writing(target, partial(_overwrite, target, value))


def _in_place(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if not _origins:
        return pending.write(function, args, kwargs)

    def write() -> Any:
        if (result := pending.write(function, args, kwargs)) is NotImplemented:
            with hook.unhooked():
                return function(*args, **kwargs)
        return result

    return writing(args[0], write) if args else NotImplemented


def _through_copy(name: str, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """The in-place form of one of our ops."""
    if not (args and isinstance(target := args[0], DTensor)):
        return NotImplemented
    if kwargs.get("dtype") not in (None, target.dtype):
        raise RuntimeError(f"{name}_ needs dtype to be that of the tensor, {target.dtype}; got {kwargs['dtype']}")
    source = target.clone() if target.requires_grad else target  # the backward may need the old values
    assign(target, getattr(torch, name)(source, *args[1:], **kwargs))
    return target


def handlers(owned: list[str]) -> Iterator[tuple[hook.Function, hook.Handler]]:
    yield from ((function, _in_place) for function in spellings.in_place_functions())
    for name in owned:
        yield from ((function, partial(_through_copy, name)) for function in spellings.spellings(f"{name}_"))
    for name, defaults in (("diagonal", (0, 1)), ("linalg_diagonal", (-2, -1))):
        yield from ((function, partial(_diagonal, defaults)) for function in spellings.spellings(name))

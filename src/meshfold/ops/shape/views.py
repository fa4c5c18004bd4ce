"""Calls for which PyTorch promises views: slices, chunks and diagonals. Along a sharded dim they give `copies`."""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook, spellings
from meshfold._torch.dtensor import shards
from meshfold.dtensor import calls, view_copies
from meshfold.dtensor.boundary import Exit
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.op import REGISTRY
from meshfold.mesh.layout import Layout

_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "vsplit", "dsplit")
_UNSAFE_SPLITS = ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes")

ALONG = {
    **dict.fromkeys(_SPLITS, "the elements that change hands, in one exchange. On other dims the pieces are views"),
    "narrow": "the elements that change hands, in one exchange. So does a slice in `x[...]`",
    **dict.fromkeys(["select", "unbind"], "the rank that has the elements sends them. So does a number in `x[...]`"),
    "diagonal": "as diagonal_copy",
}


class _Pieces(NamedTuple):
    kind: type  # of the list
    dim: int | None  # None if each piece is the whole
    runs: list[range]
    view_lengths: list[int] | None  # if DTensor's own split serves


_pieces: BoundedCache[_Pieces] = calls.plan_cache(512)


def _ours(name: str, *args: Any) -> Any:
    """Straight to the op, so that this also works after `disable()`."""
    return calls.call(REGISTRY[name], getattr(torch, name), args, {})


def is_ours(x: object) -> bool:
    return isinstance(x, DTensor) and x.device_mesh.get_coordinate() is not None


class _Views(dispatch.AutogradFunction):
    """DTensor's own views. Its backward would fill in for an unused piece with a plain tensor, and then fail."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, lengths: list[int], dim: int) -> tuple[Tensor, ...]:
        ctx.lengths, ctx.dim = lengths, dim
        ctx.set_materialize_grads(False)
        return x.split_with_sizes(lengths, dim)

    @staticmethod
    def backward(ctx: Any, *gradients: DTensor | None) -> tuple[Tensor | None, None, None]:
        like = next((each for each in gradients if each is not None), None)
        if like is None:
            return None, None, None
        pairs = zip(gradients, ctx.lengths, strict=True)
        with hook.unhooked():
            filled = [_zeros(like, ctx.dim, length) if each is None else each for each, length in pairs]
        return _ours("cat", filled, ctx.dim), None, None


def _zeros(like: DTensor, dim: int, length: int) -> DTensor:
    mesh = like.device_mesh
    layout = Layout.of(like, mesh.shape).resized(dim, length)
    local = dtensor.local_of(like).new_zeros(layout.local_shape(tuple(mesh.get_coordinate() or ())))
    return Exit(mesh, layout, layout).wrap(local)


def _is_partition(x: DTensor, dim: int, runs: Sequence[range]) -> bool:
    return [*(run.start for run in runs), dtensor.shape(x)[dim]] == [*accumulate(map(len, runs), initial=0)]


def _split_views(x: DTensor, lengths: list[int], dim: int) -> Sequence[Tensor]:
    recorded = x.requires_grad and torch.is_grad_enabled()
    return _Views.apply_directly(x, lengths, dim) if recorded else x.split_with_sizes(lengths, dim)


def slices(x: DTensor, dim: int, runs: Sequence[range]) -> Sequence[Tensor]:
    """The elements at each of `runs`, as views or as copies that act like views."""
    if not shards(x, dim):
        with hook.unhooked():
            return [torch.ops.aten.slice(x, dim, run.start, run.stop, run.step) for run in runs]
    if not _is_partition(x, dim, runs):
        return [piece(x, dim, run) for run in runs]
    view_copies.admit("split")
    pieces: Sequence[Tensor] = _ours("split_with_sizes_copy", x, [*map(len, runs)], dim)
    for each, run in zip(pieces, runs, strict=True):
        view_copies.remember(each, x, partial(_read, dim, run), partial(_scatter, dim, run))
    return pieces


def piece(x: DTensor, dim: int, place: int | range) -> Tensor:
    """One index or a run of a sharded dim, as a copy that acts like a view."""
    view_copies.admit("a slice")
    copy = _read(dim, place, x)
    view_copies.remember(copy, x, partial(_read, dim, place), partial(_scatter, dim, place))
    return copy


def _read(dim: int, place: int | range, base: Tensor) -> Tensor:
    if isinstance(place, int):
        return torch.select_copy(base, dim, place)
    return torch.slice_copy(base, dim, place.start, place.stop, place.step)


def _scatter(dim: int, place: int | range, base: Tensor, new: Tensor) -> Tensor:
    if isinstance(place, int):
        return torch.select_scatter(base, new, dim, place)
    return torch.slice_scatter(base, new, dim, place.start, place.stop, place.step)


def _plain(numbers: Tensor) -> Tensor:
    return numbers.full_tensor().cpu() if isinstance(numbers, DTensor) else numbers


def _is_another_dim(x: object, dim: object, index: object) -> bool:
    """Then DTensor's own view serves, unless the dim is negative: its backward mistakes those."""
    plain = isinstance(x, DTensor) and type(dim) is int and type(index) is int
    return plain and 0 <= dim < dtensor.ndim(x) and not shards(x, dim)  # type: ignore[arg-type, operator]


def _unbound(x: DTensor, dim: int, length: int) -> Sequence[Tensor]:
    if shards(x, dim):
        return [piece(x, dim, index) for index in range(length)]
    with hook.unhooked():
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x.unbind(dim)
    return [each.squeeze(dim) for each in x.split(1, dim)[:length]]


def _cut(name: str, function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """narrow, slice, select and unbind, all of which take the dim second."""
    if len(args) > 2 and _is_another_dim(*args[:3]):
        return NotImplemented
    given = dict(zip(("input", "dim"), args, strict=False)) | arguments.canonical(kwargs)
    x, dim = given["input"], given.get("dim", 0)
    if not is_ours(x):
        return NotImplemented
    others = [each for each in arguments.tensors_in(*args, *kwargs.values()) if each is not x]
    ndim, dim = dtensor.ndim(x), operator.index(dim) % max(dtensor.ndim(x), 1)
    with hook.unhooked():
        # With these strides, the offset of a view is the first index that it has of `dim`.
        whole = torch.empty_strided(x.shape, [int(d == dim) for d in range(ndim)], device="meta")
        args, kwargs = arguments.replaced(args, kwargs, [whole, *map(_plain, others)])
    found = function(*args, **kwargs)
    if name == "unbind":
        return type(found)(_unbound(x, dim, len(found)))
    start = found.storage_offset()
    if name == "select":
        return (piece if shards(x, dim) else torch.select)(x, dim, start)
    run = range(start, start + found.shape[dim] * found.stride(dim), found.stride(dim))
    return torch.ops.aten.alias(x) if run == range(whole.shape[dim]) else slices(x, dim, [run])[0]


def _runs(function: hook.Function, x: DTensor, args: Args, kwargs: Kwargs) -> _Pieces:
    """PyTorch's own function, run on a tensor without data, says where the pieces lie, or raises."""
    whole = torch.empty(x.shape, dtype=x.dtype, device="meta")
    others = arguments.tensors_in(*args, *kwargs.values())[1:]
    args, kwargs = arguments.replaced(args, kwargs, [whole, *map(_plain, others)])
    found = function(*args, **kwargs)
    dim = next((d for each in found for d in range(x.ndim) if each.shape[d] != x.shape[d]), None)
    starts = [0 if dim is None else each.storage_offset() // whole.stride(dim) for each in found]
    runs = [range(start, start + each.shape[dim or 0]) for start, each in zip(starts, found, strict=True)]
    are_views = dim is not None and not shards(x, dim) and _is_partition(x, dim, runs) and dtensor.splits_in_place(x)
    return _Pieces(type(found), dim, runs, [*map(len, runs)] if are_views else None)


def _split(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    with hook.unhooked():
        key, tensors = arguments.described(function, args, kwargs)
        if not is_ours(x := cast(DTensor, tensors[0])):
            return NotImplemented
        if len(tensors) > 1 or torch.compiler.is_compiling():
            kind, dim, runs, view_lengths = _runs(function, x, args, kwargs)
        else:
            kind, dim, runs, view_lengths = _pieces.get(key) or _pieces.store(key, _runs(function, x, args, kwargs))
        if dim is None:
            return kind(torch.ops.aten.alias(x) for _ in runs)
        if view_lengths:
            return kind(_split_views(x, view_lengths, dim))
    return kind(slices(x, dim, runs))


def _diagonal(defaults: tuple[int, int], function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "offset", "dim1", "dim2"), args, strict=False)) | arguments.canonical(kwargs)
    base = given.get("input", given.get("A"))
    if not isinstance(base, DTensor) or not is_ours(base) or all(each.is_replicate() for each in base.placements):
        return NotImplemented
    place = given.get("offset", 0), given.get("dim1", defaults[0]), given.get("dim2", defaults[1])
    view_copies.admit("diagonal")
    diagonal = torch.diagonal_copy(base, *place)
    view_copies.remember(
        diagonal, base, lambda x: torch.diagonal_copy(x, *place), lambda x, new: torch.diagonal_scatter(x, new, *place)
    )
    return diagonal


def handlers() -> Iterator[tuple[hook.Function, hook.Handler]]:
    for name in (*_SPLITS, *_UNSAFE_SPLITS):
        yield from ((function, _split) for function in spellings.spellings(name))
    for name in ("narrow", "slice", "select", "unbind"):
        yield from ((function, partial(_cut, name)) for function in spellings.spellings(name))
    yield Tensor.split, _split  # written in Python, unlike the others
    for name, defaults in (("diagonal", (0, 1)), ("linalg_diagonal", (-2, -1))):
        yield from ((function, partial(_diagonal, defaults)) for function in spellings.spellings(name))

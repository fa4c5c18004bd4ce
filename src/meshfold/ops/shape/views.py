"""Calls for which PyTorch promises views: slices, chunks and diagonals. Along a sharded dim they give `copies`."""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook, spellings
from meshfold._torch.dtensor import shards
from meshfold.dtensor import calls, keys, view_copies
from meshfold.dtensor.boundary import Exit, is_here, layout_of
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.op import Operand
from meshfold.engine.registry import Recipe, View, op


class _Pieces(NamedTuple):
    kind: type  # of the list
    dim: int | None  # None if each piece is the whole
    runs: list[range]
    view_lengths: list[int] | None  # if DTensor's own split serves


_pieces: BoundedCache[_Pieces] = keys.plan_cache(512)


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
        return calls.by_name("cat", torch.cat, filled, ctx.dim), None, None


def _zeros(like: DTensor, dim: int, length: int) -> DTensor:
    mesh = like.device_mesh
    layout = layout_of(like).resized(dim, length)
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
    pieces: Sequence[Tensor] = calls.by_name(
        "split_with_sizes_copy", torch.split_with_sizes_copy, x, [*map(len, runs)], dim
    )
    return [view_copies.remember(each, x, _view(dim, run)) for each, run in zip(pieces, runs, strict=True)]


def piece(x: Any, dim: int, place: int | range) -> Tensor:
    """One index or a run of a sharded dim, as a copy that acts like a view."""
    return view_copies.make("a slice", x, _view(dim, place))


def _view(dim: int, at: int | range) -> View:
    if isinstance(at, int):
        return View(lambda x: torch.select_copy(x, dim, at), lambda x, new: x.select_scatter(new, dim, at))
    place = dim, at.start, at.stop, at.step
    return View(lambda x: torch.slice_copy(x, *place), lambda x, new: x.slice_scatter(new, *place))


def _plain(numbers: Tensor) -> Tensor:
    return numbers.full_tensor().cpu() if isinstance(numbers, DTensor) else numbers


def _may_cut_shards(x: Any = None, dim: Any = None, index: Any = None, *args: Any, **kwargs: Any) -> bool:
    """Otherwise DTensor's own view serves, unless the dim is negative: its backward mistakes those."""
    plain = isinstance(x, DTensor) and type(dim) is int and type(index) is int
    return not (plain and 0 <= dim < dtensor.ndim(x)) or shards(x, dim)


def _unbound(x: DTensor, dim: int, length: int) -> Sequence[Tensor]:
    if shards(x, dim):
        return [piece(x, dim, index) for index in range(length)]
    with hook.unhooked():
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x.unbind(dim)
    return [each.squeeze(dim) for each in x.split(1, dim)[:length]]


def _cut(name: str, input: DTensor, dim: Any = 0, *rest: Any, **kwargs: Any) -> Any:
    """narrow, slice, select and unbind, all of which take the dim second."""
    if not is_here(x := input):
        return NotImplemented
    function, args = spellings.method(name), (x, dim, *rest)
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


def _split(function: hook.Function, input: DTensor, *rest: Any, **kwargs: Any) -> Any:
    x, args = input, (input, *rest)
    with hook.unhooked():
        key, tensors = keys.described(function, args, kwargs)
        if not is_here(x):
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


@op("diagonal", sends="as diagonal_copy", sample="torch.OP(x, 1)")
def _diagonal(input: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View | None:
    place = offset, dim1, dim2
    view = View(lambda x: torch.diagonal_copy(x, *place), lambda x, new: x.diagonal_scatter(new, *place))
    return view if input.sharded or input.is_pending else None


op("linalg_diagonal")(partial(_diagonal, dim1=-2, dim2=-1))

_EXCHANGE = "the elements that change hands, in one exchange"
for _name, _sample in {
    **dict.fromkeys(["chunk", "split", "tensor_split"], "torch.OP(x, 2, 1)"),
    "split_with_sizes": "torch.OP(x, [1, 4], 1)",
    **dict.fromkeys(["hsplit", "vsplit", "dsplit"], "torch.OP(image, [1])"),
    **dict.fromkeys(["unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"]),
}.items():
    _sends = _sample and f"{_EXCHANGE}. On other dims the pieces are views"
    op(_name, sends=_sends, sample=_sample)(Recipe(partial(_split, spellings.method(_name))))

_OWNER = "the rank that has the elements sends them. So does a number in `x[...]`"
for _name, _sends, _sample in (
    ("narrow", f"{_EXCHANGE}. So does a slice in `x[...]`", "torch.OP(x, 1, 1, 2)"),
    ("slice", None, None),
    ("select", _OWNER, "torch.OP(x, 1, 1)"),
    ("unbind", _OWNER, "torch.OP(x, 1)"),
):
    op(_name, sends=_sends, sample=_sample, when=_may_cut_shards)(Recipe(partial(_cut, _name)))

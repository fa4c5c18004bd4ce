"""Calls for which PyTorch promises views: chunk, split and diagonal. Along a sharded dim they give `copies`."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, hook, spellings
from meshfold.mesh.boundary import Exit
from meshfold.mesh.layout import Layout
from meshfold.ops import arguments, calls, copies
from meshfold.ops.arguments import Args, Kwargs
from meshfold.ops.op import REGISTRY

_SPLITS = ("chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "vsplit", "dsplit")
_UNSAFE_SPLITS = ("unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes")

ALONG = {
    **dict.fromkeys(_SPLITS, "the elements that change hands, in one exchange. On other dims the pieces are views"),
    "diagonal": "as diagonal_copy",
}


def _ours(name: str, *args: Any) -> Any:
    """Straight to the op, so that this also works after `disable()`."""
    return calls.call(REGISTRY[name], getattr(torch, name), args, {})


def _shards(x: DTensor, dim: int) -> bool:
    return any(sharding and sharding[0] == dim for sharding in map(dtensor.sharding, x.placements))


def _is_ours(x: object) -> bool:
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


def slices(x: DTensor, dim: int, runs: Sequence[range]) -> Sequence[Tensor]:
    """The elements at each of `runs`, as views or as copies that act like views."""
    lengths = [len(run) for run in runs]
    partition = [range(a, b) for a, b in zip(accumulate(lengths, initial=0), accumulate(lengths), strict=False)]
    is_partition = list(runs) == partition and sum(lengths) == x.shape[dim]
    if not _shards(x, dim):
        with hook.unhooked():
            if not is_partition:
                return [x.narrow(dim, run.start, len(run)) for run in runs]
            recorded = x.requires_grad and torch.is_grad_enabled()
            return _Views.apply(x, lengths, dim) if recorded else x.split_with_sizes(lengths, dim)
    copies.admit("split")
    places = [(dim, run.start, run.stop, run.step) for run in runs]
    pieces = _ours("split_with_sizes_copy", x, lengths, dim) if is_partition else [_read(each, x) for each in places]
    for piece, place in zip(pieces, places, strict=True):
        copies.remember(piece, x, partial(_read, place), partial(_scatter, place))
    return cast(Sequence[Tensor], pieces)


def _read(place: tuple[int, ...], base: Tensor) -> Tensor:
    return torch.slice_copy(base, *place)


def _scatter(place: tuple[int, ...], base: Tensor, piece: Tensor) -> Tensor:
    return torch.slice_scatter(base, piece, *place)


def _split(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch's own function, run on a tensor without data, says where the pieces lie, or raises."""
    x, *others = arguments.tensors_in(*args, *kwargs.values())
    if not _is_ours(x):
        return NotImplemented
    with hook.unhooked():
        whole = torch.empty(x.shape, dtype=x.dtype, device="meta")
        plain = [each.full_tensor().cpu() if isinstance(each, DTensor) else each for each in others]
        args, kwargs = arguments.replaced(args, kwargs, [whole, *plain])
        found = function(*args, **kwargs)
        dim = next((d for each in found for d in range(x.ndim) if each.shape[d] != x.shape[d]), None)
        if dim is None:
            return type(found)(torch.ops.aten.alias(x) for _ in found)
    starts = [each.storage_offset() // whole.stride(dim) for each in found]
    runs = [range(start, start + each.shape[dim]) for start, each in zip(starts, found, strict=True)]
    return type(found)(slices(cast(DTensor, x), dim, runs))


def _diagonal(defaults: tuple[int, int], function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "offset", "dim1", "dim2"), args, strict=False)) | arguments.canonical(kwargs)
    base = given.get("input", given.get("A"))
    if not isinstance(base, DTensor) or not _is_ours(base) or all(each.is_replicate() for each in base.placements):
        return NotImplemented
    place = given.get("offset", 0), given.get("dim1", defaults[0]), given.get("dim2", defaults[1])
    copies.admit("diagonal")
    diagonal = torch.diagonal_copy(base, *place)
    copies.remember(
        diagonal, base, lambda x: torch.diagonal_copy(x, *place), lambda x, new: torch.diagonal_scatter(x, new, *place)
    )
    return diagonal


def handlers() -> Iterator[tuple[hook.Function, hook.Handler]]:
    for name in (*_SPLITS, *_UNSAFE_SPLITS):
        yield from ((function, _split) for function in spellings.spellings(name))
    yield Tensor.split, _split  # written in Python, unlike the others
    for name, defaults in (("diagonal", (0, 1)), ("linalg_diagonal", (-2, -1))):
        yield from ((function, partial(_diagonal, defaults)) for function in spellings.spellings(name))

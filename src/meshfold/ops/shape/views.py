"""Slices, chunks and diagonals of sharded dims, which are copies that act like views, and their gradients."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from meshfold._torch import dispatch, dtensor
from meshfold.dtensor import calls, partials
from meshfold.dtensor.boundary import Exit, communicator, empty, layout_of, layout_on, memory_order
from meshfold.dtensor.views import bases, copies
from meshfold.engine.op import Operand
from meshfold.engine.registry import Recipe, View, Views, op
from meshfold.mesh.layout import Layout
from meshfold.ops.shape import slice_scatter

_EXCHANGE = "the elements that change hands, in one exchange"
_OWNER = "the rank that has the elements sends them. So does a number in `x[...]`"
_PIECES = f"{_EXCHANGE}. On other dims the pieces are views"


def _copying(name: str, *args: Any) -> Callable[[Tensor], Any]:
    return lambda x: calls.by_name(name, getattr(torch, name), x, *args)


def _piece(dim: int, at: int | range) -> View:
    def write(base: Any, new: Tensor) -> None:
        slice_scatter.assign(base, [at if d == dim else range(size) for d, size in enumerate(base.shape)], new)

    if isinstance(at, int):
        return View(_copying("select_copy", dim, at), write)
    return View(_copying("slice_copy", dim, at.start, at.stop, at.step), write)


@op("slice")
def _slice(
    input: Operand, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> View | None:
    picked, dim = range(input.shape[dim])[start:end:step], input.dim(dim)
    if picked == range(input.shape[dim]):
        return View(dtensor.alias, None)  # type: ignore[arg-type]
    return _piece(dim, picked) if dim in input.sharded else None


@op("select", sends=_OWNER, sample="torch.OP(x, 1, 1)")
def _select(input: Operand, dim: int, index: int) -> View | None:
    return _piece(input.dim(dim), index % input.shape[dim]) if input.dim(dim) in input.sharded else None


@op("unbind", sends=_OWNER, sample="torch.OP(x, 1)")
def _unbind(input: Operand, dim: int = 0) -> Views | None:
    pieces = [_piece(input.dim(dim), index) for index in range(input.shape[dim])]
    return Views(pieces, lambda x: [each.read(x) for each in pieces]) if input.dim(dim) in input.sharded else None


@op("split_with_sizes", sends=_PIECES, sample="torch.OP(x, [1, 4], 1)")
def _split_with_sizes(input: Operand, split_sizes: Sequence[int], dim: int = 0) -> Views | None:
    if (dim := input.dim(dim)) not in input.sharded or len(split_sizes) == 1:
        return None
    runs = (
        range(start, start + size) for start, size in zip(accumulate(split_sizes, initial=0), split_sizes, strict=False)
    )
    return Views([_piece(dim, run) for run in runs], _copying("split_with_sizes_copy", split_sizes, dim))


@op("split", "chunk", sends=_PIECES, sample="torch.OP(x, 2, 1)")  # PyTorch makes `chunk` of `split`
def _split(input: Operand, split_size: int, dim: int = 0) -> Views | None:
    length = input.shape[dim]
    return _split_with_sizes(input, [min(split_size, length - start) for start in range(0, length, split_size)], dim)


@op("diagonal", sends="as diagonal_copy", sample="torch.OP(x, 1)")
def _diagonal(input: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View | None:
    def write(base: Any, new: Tensor) -> None:
        partials.overwrite(
            base, calls.by_name("diagonal_scatter", torch.diagonal_scatter, base, new, offset, dim1, dim2)
        )

    is_cut = input.sharded & {input.dim(dim1), input.dim(dim2)}
    return View(_copying("diagonal_copy", offset, dim1, dim2), write) if is_cut else None


# PyTorch makes these of `slice`.
op("narrow", sends=f"{_EXCHANGE}. So does a slice in `x[...]`", sample="torch.OP(x, 1, 1, 2)")(_slice)
op("hsplit", "vsplit", "dsplit", sends="as narrow, for each piece", sample="torch.OP(image, [1])")(_slice)
op("unsafe_split")(
    Recipe(lambda input, *args, **kwargs: tuple(x.clone() for x in torch.ops.aten.split(input, *args, **kwargs)))
)
op("unsafe_split_with_sizes")(
    Recipe(lambda *args, **kwargs: tuple(x.clone() for x in torch.split_with_sizes(*args, **kwargs)))
)


def _has_places_on_mesh(input: object = None, *args: object, **kwargs: object) -> bool:
    return any(isinstance(each, DTensor) for each in (*args, *kwargs.values()))


@op("tensor_split", sends="as narrow, for each piece", sample="torch.OP(x, 2, 1)", when=_has_places_on_mesh)
@Recipe
def _tensor_split(input: Tensor, tensor_indices_or_sections: DTensor, dim: int = 0) -> Any:
    """PyTorch reads the places straight from memory."""
    places = tensor_indices_or_sections.full_tensor().cpu()
    torch.empty(input.shape, device="meta").tensor_split(places, dim)  # for PyTorch's own errors
    return input.tensor_split(places.tolist(), dim)  # A plain tensor would be put on the mesh again.


def _layout_of_base(gradient: DTensor, shape: Sequence[int], dims: Sequence[int | None]) -> Layout:
    """`dims` has the dim of the base for each of the gradient. What the view cut is sharded as it was in the base."""
    mesh, placements = gradient.device_mesh, list(gradient.placements)
    uncut = {dim for dim, size in zip(dims, gradient.shape, strict=True) if dim is not None and shape[dim] == size}
    for m, (own, before) in enumerate(zip(placements, bases.recall(mesh) or [Replicate()] * mesh.ndim, strict=True)):
        sharding, old = dtensor.sharding(own), dtensor.sharding(before)
        if sharding and (dim := dims[sharding[0]]) is not None:
            placements[m] = dtensor.make_shard(dim, sharding[1] if dim in uncut else 1)
        elif not own.is_partial():
            placements[m] = before if old and old[0] in set(range(len(shape))) - uncut else Replicate()
    return layout_on(mesh, shape, gradient.dtype, placements)


def _zeros_like_base(gradient: DTensor, shape: Sequence[int], dims: Sequence[int | None]) -> DTensor:
    zeros = empty(gradient.device_mesh, _layout_of_base(gradient, shape, dims), gradient.device)
    dtensor.local_of(zeros).zero_()
    return zeros


def _is_recorded(gradient: Tensor) -> bool:
    """Then the call goes on to autograd, and comes back below it."""
    return torch.is_grad_enabled() and gradient.requires_grad


@op("slice_backward")
@Recipe
def _slice_backward(grad_output: DTensor, input_sizes: Sequence[int], dim: int, start: int, end: int, step: int) -> Any:
    if _is_recorded(grad_output):
        return NotImplemented
    mesh, dims = grad_output.device_mesh, range(grad_output.ndim)
    dim, layout = dims[dim], _layout_of_base(grad_output, input_sizes, dims)
    if layout.placements == grad_output.placements and not dtensor.shards(grad_output, dim):  # It needs no plan.
        shape = layout.local_shape(communicator(mesh).coordinate)
        local = torch.ops.aten.slice_backward.default(dtensor.local_of(grad_output), shape, dim, start, end, step)
        return Exit(mesh, layout, layout).wrap(local)
    zeros = _zeros_like_base(grad_output, input_sizes, dims)
    _piece(dim, range(input_sizes[dim])[start:end:step]).write(zeros, grad_output)  # type: ignore[misc]
    return zeros


@op("select_backward")
@Recipe
def _select_backward(grad_output: DTensor, input_sizes: Sequence[int], dim: int, index: int) -> Any:
    if _is_recorded(grad_output):
        return NotImplemented
    dim %= len(input_sizes)
    mesh, dims = grad_output.device_mesh, [d for d in range(len(input_sizes)) if d != dim]
    layout = _layout_of_base(grad_output, input_sizes, dims)
    keeps_shards = tuple(layout.cuts[d] for d in dims) == layout_of(grad_output).cuts
    if keeps_shards and not layout.cuts[dim]:  # It needs no plan.
        shape = layout.local_shape(communicator(mesh).coordinate)
        local = torch.ops.aten.select_backward.default(dtensor.local_of(grad_output), shape, dim, index)
        return Exit(mesh, layout, layout).wrap(local)
    zeros = _zeros_like_base(grad_output, input_sizes, dims)
    _piece(dim, index % input_sizes[dim]).write(zeros, grad_output)  # type: ignore[misc]
    return zeros


@op("diagonal_backward")
@Recipe
def _diagonal_backward(grad_output: DTensor, input_sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Any:
    others = [d for d in range(len(input_sizes)) if d not in (dim1 % len(input_sizes), dim2 % len(input_sizes))]
    zeros = _zeros_like_base(grad_output, input_sizes, [*others, None])
    return torch.diagonal_scatter(zeros, grad_output, offset, dim1, dim2)


@op("new_empty_strided")
@Recipe
def _new_empty_strided(input: DTensor, size: Sequence[int], stride: Sequence[int], **options: Any) -> Any:
    """Autograd copies gradients into these. DTensor's own keeps only even shards."""
    like = torch.empty_strided(size, stride, device="meta")
    if like.shape != input.shape or options.get("dtype") not in (None, input.dtype) or not dispatch.is_dense(like):
        return NotImplemented
    return copies.restrided(
        empty(input.device_mesh, layout_of(input), options.get("device") or input.device, memory_order(like)),
        tuple(stride),
    )

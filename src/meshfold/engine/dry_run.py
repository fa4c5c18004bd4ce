"""Try a call on miniature tensors, to learn its dtypes and raise its errors as one process would."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.engine.arguments import Args, Kwargs, converted, replaced
from meshfold.engine.nesting import Nesting, nested

Shrink = Callable[[Any, Mapping[int, int]], Any]
Shapes = Callable[[Sequence[Sequence[int]]], Sequence[Sequence[int]]]


@dataclass(frozen=True)
class DryRun:
    """By default, the call itself on small tensors of zeros. The functions below make the other kinds."""

    shrink: Mapping[str, Shrink] = field(default_factory=dict)
    shapes: Shapes | None = None
    well_posed: bool = False
    stand_in: Callable[..., Any] | None = None


MINIATURES, IDENTITY_MATRICES = DryRun(), DryRun(well_posed=True)


def shrinking(**arguments: Shrink) -> DryRun:
    """For arguments that must shrink too: each a function of its value, and of the map from real sizes to small."""
    return DryRun(shrink=arguments)


def with_shapes(shapes: Shapes) -> DryRun:
    """Where miniatures would not fit the arguments: from the shapes of the call's tensors to those to try."""
    return DryRun(shapes=shapes)


def on_miniatures(stand_in: Callable[..., Any]) -> DryRun:
    """Try another function, which checks as much and gives the same dtypes."""
    return DryRun(stand_in=stand_in)


def at_real_size(stand_in: Callable[..., Any]) -> DryRun:
    """The same, for a function that touches no elements: its tensors have one each, however large they look."""
    return DryRun(shapes=lambda real: real, stand_in=stand_in)


def _miniature(x: Tensor, shape: Sequence[int], well_posed: bool) -> Tensor:
    small = torch.zeros(shape, dtype=x.dtype, device="cpu" if x.is_meta else x.device)
    if well_posed and x.dtype == torch.int32:
        small += 1  # pivots count from 1
    elif well_posed and small.ndim >= 2:
        small.diagonal(0, -2, -1).fill_(1)
    return small.requires_grad_(x.requires_grad)


def small_sizes(shapes: Iterable[Sequence[int]]) -> dict[int, int]:
    """Sizes keep their order, and 0 to 3 stay, so shapes fit together exactly when the real ones do."""
    return dict(zip(sorted({0, 1, 2, 3}.union(*shapes)), count()))


def scaled_down(
    how: DryRun, parameters: Collection[str], args: Args, kwargs: Kwargs, real: Sequence[Sequence[int]]
) -> tuple[Args, Kwargs, Sequence[Sequence[int]]]:
    """The arguments and the shapes that a dry run tries. The shapes are `real` itself if it tries those."""
    small = small_sizes(real)
    if how.shrink:
        args, kwargs = converted(
            parameters, args, kwargs, lambda name, x: how.shrink[name](x, small) if name in how.shrink else x
        )
    return args, kwargs, how.shapes(real) if how.shapes else [[small[size] for size in shape] for shape in real]


def rehearse(
    how: DryRun,
    parameters: Collection[str],
    function: Callable[..., Any],
    args: Args,
    kwargs: Kwargs,
    inputs: Sequence[Tensor],
    outs: Sequence[Tensor],
    nestings: Sequence[Nesting | None] = (),
) -> Any:
    """`inputs` and `outs` are the call's tensors in order. Meta tensors would not do: they check less.

    nestings: for each input, if its miniature should not be row-major.
    """
    nesting_by_id = dict(zip(map(id, inputs), nestings, strict=False))
    real = [x.shape for x in inputs]
    small_args, small_kwargs, tried = scaled_down(how, parameters, args, kwargs, real)

    def attempt(
        args: Args, kwargs: Kwargs, stand_in: Callable[[Tensor, Sequence[int]], Tensor], shapes: Sequence[Sequence[int]]
    ) -> Any:
        args, kwargs = replaced(args, kwargs, [*map(stand_in, inputs, shapes), *(stand_in(x, [0]) for x in outs)])
        return function(*args, **kwargs)

    def miniature(x: Tensor, shape: Sequence[int]) -> Tensor:
        if how.shapes and 0 not in shape:
            return _miniature(x, [], False).detach().expand(shape).requires_grad_(x.requires_grad)
        small = _miniature(x, shape, how.well_posed)
        if (nesting := nesting_by_id.get(id(x))) is None or not small.numel():
            return small
        return nested(small.new_zeros, shape, nesting).detach().requires_grad_(x.requires_grad)

    def meta(x: Tensor, shape: Sequence[int]) -> Tensor:
        return torch.empty(shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)

    # Saved-tensor hooks must not see this: a checkpoint would count tensors that its recomputation never saves.
    with dispatch.unobserved(), dispatch.without_saved_tensor_hooks():
        try:
            return attempt(small_args, small_kwargs, miniature, tried)
        except Exception as error:
            if tried is not real and any(character.isdigit() for character in str(error)):
                try:
                    attempt(args, kwargs, meta, real)
                except Exception as with_real_sizes:
                    if type(with_real_sizes) is type(error):
                        raise with_real_sizes from None
                error.add_note(f"Sizes above may be scaled down; the shapes were {[list(x.shape) for x in inputs]}.")
            raise

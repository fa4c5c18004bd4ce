"""Functions that are spellings of other ops.

A recipe gives NotImplemented for input that PyTorch refuses, which then raises its own error.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor
from meshfold.dtensor.dispatch.derived import Pointwise
from meshfold.engine.registry import Recipe, op

# As whole calls, since their ATen forms have scratch space, or a derivative that DTensor cannot take.
op("log_sigmoid", "polar")(partial(Pointwise, 1))
op("msort", sends="as sort", sample="torch.OP(x)")(Recipe(lambda input: input.sort(0).values))


@op("narrow_copy", sends="as narrow", sample="torch.OP(x, 1, 1, 2)")
@Recipe
def _narrow_copy(input: Tensor, dim: int, start: int, length: int) -> Any:
    if dim >= input.ndim:  # The CPU's kernel raises another type of error than `narrow` does.
        torch.zeros([1] * input.ndim, device=input.device).narrow_copy(dim, start, length)
    return input.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@op("multilabel_margin_loss", when=lambda input, *others, **named: input.ndim == 1)
@Recipe
def _multilabel_margin_loss_of_one(input: Tensor, target: Tensor, reduction: int = 1) -> Any:
    """PyTorch's decomposition gives one sample's unreduced loss a dim, and its kernel does not."""
    return torch.ops.aten.multilabel_margin_loss(input[None], target[None], reduction).squeeze()


@op("one_hot")
@Recipe
def _one_hot(input: DTensor, num_classes: int = -1) -> Any:
    """For a tensor subclass PyTorch takes a way that checks no class."""
    if input.dtype == torch.int64 and input.numel() and not (input.is_meta or dispatch.is_recording()):
        is_within = ((input >= 0) & (input < num_classes) if num_classes != -1 else input >= 0).all()
        message = "one_hot needs class values that are not negative, and smaller than num_classes"
        if not input.is_cpu:
            dispatch.assert_on_device(dtensor.local_of(is_within), message)  # type: ignore[arg-type]
        elif not is_within:
            raise RuntimeError(message)
    return NotImplemented


@op("trace", sends="as diagonal_copy", sample="torch.OP(x)")
@Recipe
def _trace(input: DTensor) -> Any:
    if input.ndim != 2 or input.dtype == torch.bool:
        return NotImplemented
    with torch.autocast(input.device_mesh.device_type, enabled=False):  # which would widen the sum, but not a trace
        return torch.diagonal_copy(input).sum()


def _stacked(dim: int, new_dims: dict[int, Sequence[int]], tensors: Sequence[Tensor]) -> Any:
    """`new_dims` tells where a tensor with few dims gets more."""

    def raised(x: Tensor) -> Tensor:
        for place in new_dims.get(x.ndim, ()):
            x = x.unsqueeze(place)
        return x

    tensors = [*map(raised, tensors)]
    return torch.cat(tensors, min(dim, tensors[0].ndim - 1))


_stack = partial(op, sends="as cat", sample="torch.OP([x, ties])")
_stack("hstack")(Recipe(partial(_stacked, 1, {0: (0,)})))
_stack("vstack", also=["row_stack"])(Recipe(partial(_stacked, 0, {0: (0, 0), 1: (0,)})))
_stack("dstack")(Recipe(partial(_stacked, 2, {0: (0, 0, 0), 1: (0, 2), 2: (2,)})))
_stack("column_stack")(Recipe(partial(_stacked, 1, {0: (0, 0), 1: (1,)})))

"""How a step gets the state of a fold: from a kernel, from BLAS, or by selection."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meshfold.folds import Dims, State, TopK, compute_dtype
from meshfold.folds.ranking import NOWHERE
from meshfold.kernel.frontend.products import factors
from meshfold.kernel.frontend.traced import parts_of
from meshfold.kernel.ir.nodes import Node
from meshfold.local.matmul import add_product
from meshfold.local.top import local_top


class Lift:
    """Kernels compute what it `needs`, which by default is the state. A state has its dims in `order`."""

    def __init__(self, fold: Node, needs: Sequence[tuple[Node, torch.dtype]]) -> None:
        self.fold, self.needs = fold, needs
        self.order: Dims = tuple(range(len(fold.shape)))
        self.dtypes = [part.dtype for part in parts_of(fold)]

    def _state(self, operands: Sequence[Tensor]) -> State:
        return tuple(operands)

    def __call__(self, operands: Sequence[Tensor], so_far: State | None = None) -> State:
        state = self._state(operands)
        return state if so_far is None else self.fold.over.fold.merge(so_far, state)


class BySelection(Lift):
    def __init__(self, fold: Node, local: Node) -> None:
        super().__init__(fold, [(each, each.dtype) for each in local.args])

    def _state(self, operands: Sequence[Tensor]) -> State:
        (x, position), fold = operands, self.fold.over.fold
        assert isinstance(fold, TopK)
        values, own = local_top(x, fold)
        if not x.numel():
            return values, own
        found = position.gather(-1, own.clamp(max=x.shape[-1] - 1)).long()
        return values, found.masked_fill(own >= x.shape[-1], NOWHERE)


class ByBlas(Lift):
    """A state that `is_added_to` is at least float32."""

    def __init__(self, fold: Node, local: Node, is_added_to: bool) -> None:
        dtype = fold.over.fold.dtype
        super().__init__(fold, [(each, dtype) for each in factors(local)])
        self.dtypes = [compute_dtype(dtype) if is_added_to else dtype]
        left, right = ({dim for dim, length in enumerate(x.shape) if length != 1} for x in factors(fold))
        inner = set(fold.over.dims)
        groups = (
            (left & right) - inner,
            left - right - inner,
            right - left - inner,
            inner | ({*self.order} - left - right),
        )
        self._batch, self._rows, self._columns, self._inner = map(sorted, groups)
        self.order = (*self._batch, *self._rows, *self._columns, *self._inner)
        self._shape = [local.shape[dim] for dim in self.order]

    def _matrices(self, x: Tensor, rows: list[int], columns: list[int], absent: list[int]) -> Tensor:
        groups = [*[self._batch] * bool(self._batch), rows, columns]
        shape = [math.prod(x.shape[dim] for dim in group) for group in groups]
        return x.permute(*self._batch, *rows, *columns, *absent).reshape(shape)

    def __call__(self, operands: Sequence[Tensor], so_far: State | None = None) -> State:
        left = self._matrices(operands[0], self._rows, self._inner, self._columns)
        right = self._matrices(operands[1], self._inner, self._columns, self._rows)
        total = so_far[0].view(*left.shape[:-1], right.shape[-1]) if so_far else None
        return (add_product(total, left, right, self.dtypes[0]).view(self._shape),)

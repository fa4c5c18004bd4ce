"""gather and take_along_dim."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import hook
from meshfold.engine.arguments import tensors_in
from meshfold.engine.op import Gradients, Op, Operand, Saved, Saves, Tensors, linear_in_first
from meshfold.engine.registry import Recipe, op
from meshfold.folds import Owned
from meshfold.mesh.algorithms.owned import add_owned, read_owned
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, term
from meshfold.ops.index.index_select import (
    ALONG,
    Indexed,
    as_list,
    first_of_each_row,
    is_list,
    is_worth_routing,
    rows_first,
    unexpanded,
)


class GatherOp(Op):
    """Sends one number for each index. The gradient stays sharded, and sends nothing."""

    saves = Saves(inputs=(1,))

    def __init__(self, input: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> None:
        if sparse_grad and input.needs_gradient:
            raise NotImplementedError("gather of a DTensor needs sparse_grad=False: DTensors cannot be sparse")
        self.operands, self.input, self.index, self.dim = (input, index), input, index, input.dim(dim)
        # PyTorch checks little of an empty index, and takes a 0-d tensor for one of length 1.
        self.aligned = input.ndim == index.ndim > 0 and 0 not in index.shape
        # An index may be shorter than the input on other dims too. It then reads the start of them.
        self.cropped = [
            d for d in range(input.ndim) if self.aligned and d != self.dim and input.shape[d] != index.shape[d]
        ]

    def rule(self, dtype: torch.dtype) -> Rule:
        if not self.aligned:
            full, index = term(self.input.ndim), [f"i{d}" for d in range(self.index.ndim)]
            return Rule([full, index], [index], whole=frozenset(full))
        own = {d: f"i{d}" for d in (self.dim, *self.cropped)}
        index = term(self.index.ndim, own)
        return Rule(
            [term(self.input.ndim), index],
            [index],
            folded=frozenset(map(dim_name, own)),
            indexed=frozenset(own[d] for d in self.cropped),
            linear=frozenset({0}),
            state_bytes=dtype.itemsize,
        )

    def validate(self, context: RankContext, inputs: Sequence[tuple[Tensor, Layout]]) -> None:
        (index, layout), size = inputs[1], self.input.shape[self.dim] if self.input.ndim else 1
        index, message = unexpanded(index), f"is out of bounds for dimension {self.dim} with size {size}"
        context.note_faults(
            index, (index < 0) | (index >= size), layout, lambda bad: RuntimeError(f"index {bad} {message}")
        )

    def _crop_index(self, context: RankContext, dim: int, shape: Sequence[int], device: torch.device) -> Tensor:
        wanted = context.held(dim, operand=1).indices(device)
        return wanted.view([-1 if d == dim else 1 for d in range(len(shape))]).expand(shape)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, index = inputs
        for dim in self.cropped:
            shape = (*x.shape[:dim], index.shape[dim], *x.shape[dim + 1 :])
            x = read_owned(x, dim, context.held(dim), self._crop_index(context, dim, shape, x.device))
        return context.merge(Owned(x.dtype), (read_owned(x, self.dim, context.held(self.dim), index),))

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor) -> Gradients:
        gradient = gradients[0]
        for dim in (self.dim, *self.cropped):
            index = (
                saved.inputs[1] if dim == self.dim else self._crop_index(context, dim, gradient.shape, gradient.device)
            )
            shape = (*gradient.shape[:dim], context.held(dim).size, *gradient.shape[dim + 1 :])
            gradient = add_owned(gradient, dim, context.held(dim), index, shape)
        return [gradient]


class RoutedGather(Indexed):
    traceable = False
    error, wraps = RuntimeError, False

    def rule(self, dtype: torch.dtype) -> Rule:
        name, index = dim_name(self.dims[0]), term(self.input.ndim, {self.dims[0]: "i"})
        rule = Rule([term(self.input.ndim), index], [index], ordered=frozenset({name}), follows={"i": name})
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        order, varying = rows_first(self.indices[0], self.dims[0])
        x, index = (each.permute(order) for each in inputs)
        rows = self.delivery(context, first_of_each_row(index, varying), by_element=True).read(x)
        return [rows.view(index.shape).movedim(list(range(x.ndim)), order)]


def _as_rows(dim: int, /, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return input.index_select(dim, as_list(tensors_in(*args, *kwargs.values())[0], dim))
    except IndexError as error:
        raise RuntimeError(*error.args) from None  # That is what `gather` raises.


@op("gather", sends=ALONG, sample="torch.OP(x, 1, index)")
def _gather(input: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Op | Recipe:
    op = GatherOp(input, dim, index, sparse_grad)
    if op.aligned and not op.cropped and index.repeated and is_list(index, op.dim):
        return Recipe(partial(_as_rows, op.dim))
    routed = op.aligned and not op.cropped and is_worth_routing(input, op.dim, index, op.dim)
    return RoutedGather(input, [*[None] * op.dim, index]) if routed else op


def _expanded(x: Tensor, shape: Sequence[int]) -> Tensor:
    for dim, size in enumerate(shape):
        x = x if x.shape[dim] == size else x.select(dim, 0).unsqueeze(dim)  # DTensor cannot expand a sharded dim
    return x.expand(shape)


@op("take_along_dim", sends="as gather", sample="torch.OP(x, index, 1)")
@Recipe
def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    x, index = input, indices
    with hook.unhooked():
        metas = [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in (x, index)]
        shape = list(torch.take_along_dim(metas[0], metas[1], dim).shape)
    if dim is None:
        return torch.gather(x.flatten(), 0, index.flatten())
    index, shape[dim] = _expanded(index, shape), x.shape[dim]
    return torch.gather(_expanded(x, shape), dim, index % max(shape[dim], 1))

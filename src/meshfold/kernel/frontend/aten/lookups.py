"""Ops that pick elements or check their values. Arguments follow the ATen schemas, after the tracer."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from meshfold.folds import Sum, TopK
from meshfold.kernel.frontend.aten.losses import NONE, SUM, reduced
from meshfold.kernel.frontend.aten.primitives import Recorder
from meshfold.kernel.frontend.folding import fold_state, positions
from meshfold.kernel.frontend.traced import Traced, UnsupportedDtypeError, expanded, like, parts_of, traced, widened
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import FoldOver, Node, node

# A gather reads its whole row for each index. It may do this many times the work of the function's largest op.
_MOST_PASSES = 64


def _node(x: Tensor) -> Node:
    return cast(Traced, x).node


def _picked(value: Node, dim: int, index: Tensor) -> Node:
    """`dim` is negative. Picking before a normalization, rather than after, spares the wait for its total."""
    varying = {arg for arg in value.args if len(arg.shape) >= -dim and arg.shape[dim] != 1}
    if isinstance(value.op, Primitive) and value.op is not Primitive.CAST and len(varying) == 1:
        return like(value, *(_picked(arg, dim, index) if arg in varying else arg for arg in value.args))
    x: Tensor = traced(value)
    is_list = index.shape[dim] > 1
    x, index = (x.unsqueeze(dim - 1), index.unsqueeze(dim)) if is_list else (x, index)
    place = positions(x, (x.ndim + dim,))
    terms = torch.where(place == index.to(place.dtype), x, 0)
    (total,) = fold_state(Sum(terms.dtype), (terms.ndim + dim,), terms)
    return widened(_node(total.squeeze(dim) if is_list else total), value.dtype)


def _at(tracer: Recorder, x: Tensor, dim: int, index: Tensor) -> Tensor:
    if x.numel() * index.shape[dim] > _MOST_PASSES * max(tracer.largest, x.numel(), 1 << 16):
        raise UnsupportedDtypeError("a gather of so many elements from each row is faster in PyTorch")
    return traced(expanded(_picked(_node(x), dim - x.ndim, index), tuple(index.shape)), x.dtype)


def _gather(tracer: Recorder, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    shape, x, index = index.shape, torch.atleast_1d(x), torch.atleast_1d(index)
    dim %= x.ndim
    tracer.refuse(_node((index < 0) | (index >= x.shape[dim])), f"an index is out of bounds for dimension {dim}")
    x = x[tuple(slice(None if each == dim else length) for each, length in enumerate(index.shape))]
    return _at(tracer, x, dim, index).view(shape)


def _topk(tracer: Recorder, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.ndim:
        return x, torch.zeros((), dtype=torch.int64)
    x, last = x.movedim(dim, -1), (x.ndim - 1,)
    args = _node(x), expanded(_node(positions(x, last)), tuple(x.shape))
    over = FoldOver(TopK(x.dtype, largest, k), last)
    fold = node(Kind.FOLD, args[0].dtype, *args, attr=over, shape=(*x.shape[:-1], k))
    return tuple(traced(part).movedim(-1, dim) for part in parts_of(fold))


def _nll_loss(
    tracer: Recorder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    dim = min(1, x.ndim - 1)
    labels = target.long().view(1) if x.ndim == 1 else target.long().unsqueeze(dim)
    counted = labels != ignore_index
    tracer.refuse(_node(counted & ((labels < 0) | (labels >= x.shape[dim]))), "Target is out of bounds.", IndexError)
    weights = counted.to(x.dtype)
    if weight is not None:
        along = weight.view([-1 if each == dim else 1 for each in range(x.ndim)])
        weights = torch.where(counted, traced(_picked(_node(along), dim - x.ndim, labels)), 0)
    losses = torch.where(counted, -_at(tracer, x, dim, labels) * weights, 0).squeeze(dim)
    total = weights.sum()
    return losses if reduction == NONE else losses.sum() if reduction == SUM else losses.sum() / total, total


def _binary_cross_entropy(
    tracer: Recorder, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1
) -> Tensor:
    for name, each in ("input", x), ("target", target):
        tracer.refuse(_node(~((each >= 0) & (each <= 1))), f"all elements of {name} should be between 0 and 1")
    losses = (target - 1) * (-x).log1p().clamp_min(-100) - target * x.log().clamp_min(-100)
    return reduced(losses if weight is None else losses * weight, reduction)


def _multi_margin_loss(
    tracer: Recorder,
    x: Tensor,
    target: Tensor,
    p: float = 1,
    margin: float = 1,
    weight: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    rows, labels = torch.atleast_2d(x), target.view(-1, 1)
    tracer.refuse(_node((labels < 0) | (labels >= rows.shape[1])), "target out of range")
    gaps = (margin - _at(tracer, rows, 1, labels) + rows).relu() ** p
    losses = torch.where(positions(rows, (1,)) == labels, 0, gaps).mean(1, keepdim=True)
    losses = losses if weight is None else losses * traced(_picked(_node(weight[None]), -1, labels))
    return reduced(losses.view(target.shape), reduction)


def _multilabel_margin_loss(tracer: Recorder, x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, None]:
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    classes, place = rows.shape[1], positions(rows, (1,))
    tracer.refuse(_node((labels < -1) | (labels >= classes)), "argument #2 'target' is out of range")
    counted = place < torch.where(labels < 0, place, classes).amin(1, keepdim=True)
    is_label = (counted[:, :, None] & (labels[:, :, None] == place[:, None])).any(1, keepdim=True)
    gaps = (1 - _at(tracer, rows, 1, labels)[:, :, None] + rows[:, None]).relu()
    losses = torch.where(counted[:, :, None] & ~is_label, gaps, 0).sum((1, 2)) / classes
    return reduced(losses.view(x.shape[:-1]), reduction), None


LOOKUPS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "topk": _topk,
    "nll_loss_forward": _nll_loss,
    "nll_loss2d_forward": _nll_loss,
    "binary_cross_entropy": _binary_cross_entropy,
    "multi_margin_loss": _multi_margin_loss,
    "multilabel_margin_loss_forward": _multilabel_margin_loss,
}

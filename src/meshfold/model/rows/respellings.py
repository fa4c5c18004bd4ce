"""Calls that do not treat each row by itself, spelled as a part that does, and a small rest.

Each gets the function that was called, and then its arguments, of which the first is a deferred tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from meshfold._torch import dtensor, hook
from meshfold.dtensor import boundary
from meshfold.folds import compute_dtype
from meshfold.model.rows.calls import RESPELLINGS, followed, record
from meshfold.model.rows.cuts import State, Survey
from meshfold.model.rows.graph import Node, Role, in_order
from meshfold.model.rows.steps import OnBlocks, autocast_on
from meshfold.model.rows.tensors import bypassing, stored, tensor_of
from meshfold.model.rows.views import with_rows_picked
from meshfold.ops.fused.linear_loss import linear_loss

_NONE, _MEAN, _SUM = range(3)  # ATen's numbers for a loss's reduction


def _node(x: Tensor) -> Node | None:
    with hook.unhooked():
        return found.node() if (found := followed(x)) else None


def _wide_node(x: Tensor) -> Node | None:
    return node if (node := _node(x)) and Survey(node).states[node] is State.OPEN else None


def _reduced(function: hook.Function, x: Tensor, dim: Any = None, *others: Any, is_mean: bool, **named: Any) -> Any:
    """A sum or mean of all elements."""
    if dim is not None or others or named or not ((node := _wide_node(x)) and node.features):
        return NotImplemented
    dims = tuple(range(-len(node.features), 0))
    if not x.is_floating_point():
        return NotImplemented if is_mean else x.sum(dims).sum()
    total = x.sum(dims, dtype=compute_dtype(x.dtype)).sum()
    is_widened = not is_mean and x.is_cuda and autocast_on(x.device)
    return (total / x.numel() if is_mean else total).to(total.dtype if is_widened else x.dtype)


def _elementwise_loss(place: int, function: hook.Function, *args: Any, **kwargs: Any) -> Any:
    """`place` is that of the reduction among the arguments."""
    if len(args) <= place or args[place] == _NONE or not _wide_node(args[0]):
        return NotImplemented
    losses = function(*args[:place], _NONE, *args[place + 1 :], **kwargs)
    return losses.mean() if args[place] == _MEAN else losses.sum()


def _is_call_of(node: Node, *functions: hook.Function) -> bool:
    run = node.step and node.step.run
    return isinstance(run, OnBlocks) and run.call.function in functions


def _bare_product(node: Node, device: torch.device) -> Node | None:
    """The linear layer that `node` is the output of, apart from copies and casts that lose nothing."""
    while node.step and node.step.is_recorded >= torch.is_grad_enabled():
        if _is_call_of(node, F.linear) and node.has_role(Role.PRODUCT):
            call = cast(OnBlocks, node.step.run).call
            return node if call.autocast == autocast_on(device) and not call.kwargs else None
        source = node.args[0]
        is_copy = _is_call_of(node, Tensor.to, Tensor.float, Tensor.contiguous, Tensor.clone)
        if not (is_copy and node.dtype in (source.dtype, compute_dtype(source.dtype))):
            return None
        node = source
    return None


def _fused_loss(logits: Node, product: Node, target: Tensor, **settings: Any) -> Tensor:
    """It makes its gradients while it has each block, and so needs three matmuls where a formula needs four."""
    with hook.unhooked():
        x, matrix, *bias = map(stored, product.args)
    loss = linear_loss(x, matrix, target, next(iter(bias), None), dtype=logits.dtype, **settings)
    return bypassing(in_order([logits]), loss)


def _by_row(losses: Callable[[int], Tensor], target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    with hook.unhooked():
        if (each := losses(_NONE)) is NotImplemented or reduction == _NONE:
            return each
    total = each.sum(dtype=compute_dtype(each.dtype))
    if reduction == _SUM or target.is_floating_point():
        return (total if reduction == _SUM else total / each.numel()).to(each.dtype)
    counts = target != ignored
    return (total / (counts if weight is None else weight[target * counts] * counts).sum()).to(each.dtype)


def _loss_of_classes(
    function: hook.Function,
    x: Tensor,
    target: Tensor,
    weight: Any = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    *rest: Any,
    **named: Any,
) -> Any:
    """`cross_entropy` and `nll_loss`. With more than two dims, the classes are in second place."""
    if named:
        return NotImplemented
    is_soft = target.is_floating_point()
    if (
        x.ndim > 2
        and not is_soft
        and target.shape == (x.shape[0], *x.shape[2:])
        and _wide_node(last := x.movedim(1, -1))
    ):
        loss = function(last.reshape(-1, x.shape[1]), target.reshape(-1), weight, reduction, ignored, *rest)
        return loss.view(target.shape) if reduction == _NONE else loss
    if x.ndim != 2 or not (node := _wide_node(x)) or len(node.features) != 1:
        return NotImplemented
    is_fusable = function.__name__ == "cross_entropy_loss" and reduction != _NONE and target.dtype == torch.int64
    if is_fusable and target.shape == x.shape[:1] and (product := _bare_product(node, x.device)):
        how = "mean" if reduction == _MEAN else "sum"
        if weight is None or (weight.dtype == x.dtype == product.dtype and not weight.requires_grad):
            settings = {"reduction": how, "ignore_index": ignored, "label_smoothing": rest[0] if rest else 0.0}
            return _fused_loss(node, product, target, weight=weight, **settings)
    return _by_row(
        lambda how: record(function, (x, target, weight, how, ignored, *rest), {}), target, weight, reduction, ignored
    )


def scaled_by_mask(x: Tensor, keeps: Tensor, probability: float) -> Tensor:
    return x * keeps.to(x.dtype).div_(probability)


def _contiguous(function: hook.Function, x: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    """A block is contiguous anyway, so the call would not show that it makes a copy."""
    is_copied = memory_format == torch.contiguous_format and not x.is_contiguous()
    return x.clone(memory_format=memory_format) if is_copied else NotImplemented


def _dropout(function: hook.Function, x: Tensor, p: float = 0.5, train: bool = True, **named: Any) -> Any:
    """The mask is drawn at once, as it would be without a formula, and takes a byte for each element."""
    if not named.get("training", train) or p == 0:
        return x if 0 <= p <= 1 else NotImplemented
    if named.get("inplace") or not (
        0 < p < 1 and x.is_floating_point() and (node := _node(x)) and node.rows and not node.leaf
    ):
        return NotImplemented
    keeps = boundary.empty(node.rows.mesh, node.rows.layout(node.features), x.device).bernoulli_(1 - p)
    with hook.unhooked():
        made = record(scaled_by_mask, (x, keeps := node.rows.restored(keeps), 1 - p), {})
    return scaled_by_mask(x, keeps, 1 - p) if made is NotImplemented else made


def _is_everything(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _subscript(function: hook.Function, x: Tensor, index: Any) -> Any:
    """Rows that are picked by a mask or by indices are picked from the leaves."""
    index = [*index] if isinstance(index, tuple) else [index]
    if not any(isinstance(each, Tensor | list) for each in index) or not ((node := _wide_node(x)) and node.rows):
        return NotImplemented
    if node.rows.order or not all(isinstance(x, Tensor | list | slice | int) and not followed(x) for x in index):
        return NotImplemented
    while _is_everything(index[-1]):
        index.pop()
    tensors = [torch.as_tensor(each) if isinstance(each, list) else each for each in index]
    dims = sum(each.ndim if isinstance(each, Tensor) and each.dtype == torch.bool else 1 for each in tensors)
    if dims > len(node.rows.shape):
        return (
            _elements(x, index, node.rows.mesh)
            if dims == len(index) == x.ndim and len(node.features) == 1
            else NotImplemented
        )
    is_recorded = torch.is_grad_enabled() and x.requires_grad
    picked = with_rows_picked(node, lambda leaf: cast(DTensor, leaf)[tuple(index)], is_recorded)
    with hook.unhooked():
        return tensor_of(picked, is_recorded)


def _spread(index: Tensor, mesh: DeviceMesh) -> Tensor:
    """With a whole index, every rank would get all the rows that it picks, and compute their logits."""
    given, dim = boundary.on_mesh(index, mesh), index.shape.index(max(index.shape))
    if not dtensor.is_replicated(given) or index.shape[dim] < mesh.size():
        return index
    return boundary.relayout(given, boundary.layout_of(given).placed([Shard(dim)] * mesh.ndim))


def _elements(x: Tensor, index: list[Any], mesh: DeviceMesh) -> Any:
    """`x[rows, labels]`."""
    if not all(isinstance(each, Tensor) and each.ndim and each.dtype == torch.int64 for each in index):
        return NotImplemented
    *rows, columns = (_spread(each, mesh) for each in torch.broadcast_tensors(*index))
    return x[tuple(rows)].gather(-1, columns.where(columns >= 0, columns + x.shape[-1])[..., None])[..., 0]


RESPELLINGS.update(
    sum=partial(_reduced, is_mean=False),
    mean=partial(_reduced, is_mean=True),
    cross_entropy_loss=_loss_of_classes,
    nll_loss_nd=_loss_of_classes,
    kl_div=partial(_elementwise_loss, 2),
    mse_loss=partial(_elementwise_loss, 2),
    l1_loss=partial(_elementwise_loss, 2),
    binary_cross_entropy_with_logits=partial(_elementwise_loss, 4),
    contiguous=_contiguous,
    dropout=_dropout,
    __getitem__=_subscript,
)

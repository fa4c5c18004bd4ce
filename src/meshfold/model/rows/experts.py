"""`grouped_mm` as a step of a formula, for rows that were picked and not sent.

Each rank has such rows in ascending order, and so has each block. Their places then tell where its groups end.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import hook
from meshfold.dtensor.boundary import layout_of
from meshfold.dtensor.deferred.permuted import shuffle_of
from meshfold.engine.arguments import Args, Kwargs
from meshfold.local.matmul import fewest_elements
from meshfold.model.rows.calls import RESPELLINGS, followed, is_whole, may_be_leaf, start
from meshfold.model.rows.cuts import Survey
from meshfold.model.rows.graph import Node, Role, Rows, Step
from meshfold.model.rows.tensors import stored, tensor_of
from meshfold.model.scope import CALLS
from meshfold.ops.linalg.grouped_mm import by_places, fits_rows


def _rows_if_worth_starting(x: Tensor, matrices: Tensor) -> Rows | None:
    """A formula keeps a copy of the matrices, and adds up their gradient. The product must be larger than they are."""
    if not (order := shuffle_of(x)) or (before := layout_of(x)).placements != order.placements:
        return None
    size = before.resized(1, matrices.shape[2]).largest_shard
    is_wide = size > max(before.largest_shard, matrices.numel(), fewest_elements(order.mesh.device_type))
    return Rows(order.mesh, (len(x),), order.placements, order) if is_wide else None


def _grouped(function: hook.Function, input: Tensor, mat2: Tensor, offs: Any = None, *others: Any, **named: Any) -> Any:
    x, matrices = input, mat2
    with hook.unhooked():
        if any(each is not None for each in (*others, *named.values())) or not fits_rows(x, matrices, offs):
            return NotImplemented
        node = found.node() if (found := followed(x)) else None
        rows = node.rows if node else _rows_if_worth_starting(x, matrices)
        if not (rows and rows.order and all(is_whole(y) and may_be_leaf(y, rows, x.device) for y in (matrices, offs))):
            return NotImplemented
        is_recorded = torch.is_grad_enabled() and (x.requires_grad or matrices.requires_grad)
        leaf = partial(Node.of_operand, rows=rows, is_recorded=is_recorded)
        places = rows.restored(rows.order.sharded(rows.order.places))
        inputs = [node or leaf(x, has_rows=True), leaf(matrices, has_rows=False), leaf(offs, has_rows=False)]
        step = Step(by_places, Role.PRODUCT, is_recorded)
        result = Node(rows, (matrices.shape[2],), x.dtype, step, [*inputs, leaf(places, has_rows=True)])
        for each in Survey(result).operands_to_store():
            stored(each)
        return tensor_of(result, is_recorded)


def _first(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    return _grouped(function, *args, **kwargs)


RESPELLINGS["_grouped_mm"] = _grouped
CALLS.setdefault(torch._grouped_mm, []).append(partial(start, _first))

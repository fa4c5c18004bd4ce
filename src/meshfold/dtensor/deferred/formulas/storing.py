"""Compute a rank's shard of an expression."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import Exit, communicator, layout_of, relayout
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf, Product, Table
from meshfold.dtensor.views import copies
from meshfold.mesh.layout import Layout

BLOCK = 1 << 20  # the elements that are computed at once, which bounds what the steps in between take


def _local_factor(x: DTensor, layout: Layout, has_rows: bool) -> Tensor:
    """What this rank needs of one side of a product. Only the left side has the result's rows."""
    dims = [d for d in range(x.ndim - (1 if has_rows else 2)) if x.shape[d] == layout.shape[d] > 1]
    placements = [each if getattr(each, "dim", None) in dims else Replicate() for each in layout.placements]
    return dtensor.local_of(relayout(x, layout_of(x).placed(placements)))


def shard_reader(expression: Expression, mesh: DeviceMesh, layout: Layout) -> Callable[[slice], Tensor]:
    """Gives a function from some of this rank's rows to values that broadcast to them.

    All ranks call this if there is a product, since its sides are sent. The function itself sends nothing.
    """
    coordinate, ndim = communicator(mesh).coordinate, len(layout.shape)
    local: dict[Leaf, Tensor] = {}
    whole = {leaf for leaf in expression.leaves() if isinstance(leaf, Table)}
    for node in expression.nodes():
        if isinstance(node, Product):
            left, right = cast(tuple[Factor, Factor], node.parts)
            local[left] = _local_factor(cast(DTensor, left.values), layout, has_rows=True)
            local[right] = _local_factor(cast(DTensor, right.values), layout, has_rows=False)
            whole.add(right)  # type: ignore[arg-type]
        elif isinstance(node, Leaf) and not isinstance(node, Factor):
            local[node] = x = node.values
            for dim in range(ndim) if x.ndim and node not in whole else ():
                if layout.cuts[dim] and x.shape[dim] > 1:
                    local[node] = layout.held(dim, coordinate).take(local[node], dim)

    def read(leaf: Leaf, rows: slice) -> Tensor:
        x = local[leaf]
        return x if leaf in whole or x.ndim < 2 or leaf.values.shape[-2] == 1 else x[..., rows, :]

    return lambda rows: expression.evaluate(lambda leaf: read(leaf, rows))


def row_blocks(shape: tuple[int, ...], row_length: int) -> list[slice]:
    count = max(BLOCK // max(math.prod(shape[:-2]) * row_length, 1), 1)
    return [slice(start, start + count) for start in range(0, shape[-2], count)]


def row_length(expression: Expression, layout: Layout) -> int:
    """The longest row among its steps. A maximum of each row has short rows itself."""
    return max([layout.shape[-1], *(x.values.shape[-1] for x in expression.leaves() if isinstance(x, Factor))])


def stored(expression: Expression, mesh: DeviceMesh, layout: Layout, device: torch.device) -> DTensor:
    """In new memory, and outside autograd."""
    with copies.below_autograd(), hook.unheard():
        if isinstance(expression, Factor):
            return relayout(cast(DTensor, expression.follow(expression.snapshot).expand(layout.shape)), layout)
        shape = layout.local_shape(communicator(mesh).coordinate)
        local, read = torch.empty(shape, dtype=layout.dtype, device=device), shard_reader(expression, mesh, layout)
        if len(shape) < 2:
            local.view(shape or 1).copy_(read(slice(None)))
        elif not local.is_meta:
            for rows in row_blocks(shape, row_length(expression, layout)):
                local[..., rows, :] = read(rows)
        return Exit(mesh, layout, layout).wrap(local)

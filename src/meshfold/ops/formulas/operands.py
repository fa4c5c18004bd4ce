"""Turn the operands of a call into expressions, and an expression into the call's result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from meshfold import _scope
from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import layout_of, layout_on
from meshfold.dtensor.deferred.formulas import views
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf, places, step
from meshfold.dtensor.deferred.formulas.formula import Formula, moved
from meshfold.dtensor.deferred.formulas.views import Inexpressible, is_large, widened

_MOST_NODES = 4096  # Each tile runs all steps, so a longer formula is better stored.


class Described(NamedTuple):
    expression: Expression
    shape: Sequence[int]


def expression_of(x: Tensor) -> Expression:
    """That of a formula, with the gradients that autograd would now pass through it."""
    found = Formula.of(x)
    assert found
    if not (x.requires_grad and torch.is_grad_enabled()):
        return found.expression.detached()
    if found.expression.needs_gradient:
        return found.expression
    # The gradient must go to the tensor itself, which is a leaf or comes from a custom function. Scores that meet it
    # are still not stored, so a reentrant checkpoint draws the same dropout in both passes.
    if found.expression.has_product or isinstance(found.expression, Factor):
        raise Inexpressible
    return replace(Leaf.of(found.stored()), source=x, version=dtensor.version(x))


def has_scores(x: Tensor) -> bool:
    found = Formula.of(x)
    return found is not None and found.expression.has_product


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(n in (1, size) for n, size in zip(shape[::-1], target[::-1], strict=False))


def is_sharded(x: Tensor) -> bool:
    return isinstance(x, DTensor) and not dtensor.is_replicated(x)


def is_in_blocks(x: Tensor) -> bool:
    """Whether `x` is data whose long dim is whole on each rank, as in a chunked recurrence. It should stay sharded."""
    if not (is_sharded(x) and x.is_floating_point()) or Formula.of(x):
        return False
    is_cut = [bool(cuts) for size, cuts in zip(x.shape, layout_of(x).cuts, strict=True) if size >= views.LONG]
    return bool(is_cut) and not any(is_cut)


def aligned(x: Tensor, ndim: int) -> Expression:
    """Any operand of a pointwise call whose result has `ndim` dims."""
    found = Formula.of(x)
    if found and not x.ndim:
        return refuse() if x.requires_grad else Leaf.of(found.stored())
    if (found and isinstance(found.expression, Factor)) or (not found and is_sharded(x) and is_large(x)):
        raise Inexpressible
    return (expression_of(x) if found else Leaf.of(x)).viewed(widened(x.shape, ndim))


def refuse() -> Any:
    raise Inexpressible


def mesh_of(operands: Sequence[Tensor]) -> DeviceMesh:
    meshes = [x.device_mesh for x in operands if isinstance(x, DTensor)]
    if any(each != meshes[0] for each in meshes[1:]):
        raise Inexpressible
    scope = _scope.running.get()
    return meshes[0] if meshes else scope.mesh if scope else refuse()


def _placements(operands: Sequence[Tensor], ndim: int, mesh: DeviceMesh) -> Sequence[Placement]:
    """Those of the scores, or else of the first sharded operand."""
    for x in (*filter(has_scores, operands), *filter(is_sharded, operands)):
        assert isinstance(x, DTensor)
        if x.ndim > ndim:  # The heads were added up, so the later dims have moved.
            return [Shard(min(cut[0], ndim - 2)) if (cut := dtensor.sharding(each)) else each for each in x.placements]
        return moved(x.placements, widened(x.shape, ndim))
    return [Replicate()] * mesh.ndim


def whole_along(x: DTensor, dim: int) -> DTensor:
    """For the backward of scores that were stored. That has been reported, and needs all keys as the forward did."""
    is_cut = [(cut := dtensor.sharding(each)) and cut[0] == dim % x.ndim for each in x.placements]
    return x.redistribute(
        placements=[Replicate() if cut else own for cut, own in zip(is_cut, x.placements, strict=True)]
    )


def diagonal(shape: Sequence[int], mesh: DeviceMesh, device: torch.device) -> DTensor:
    """A formula for the boolean identity matrix."""
    with hook.unheard():
        is_own = step(torch.ops.aten.eq.Tensor, torch.bool, places(0, shape, device), places(1, shape, device))
        return Formula.tensor(is_own, mesh, layout_on(mesh, shape, torch.bool), device)


def checked(expression: Expression) -> Expression:
    return expression if len(expression.nodes()) <= _MOST_NODES else refuse()


def result(expression: Expression, shape: Sequence[int], operands: Sequence[Tensor]) -> DTensor:
    mesh, device = mesh_of(operands), max(operands, key=lambda x: x.ndim).device
    layout = layout_on(mesh, shape, expression.dtype, _placements(operands, len(shape), mesh))
    return Formula.tensor(checked(expression), mesh, layout, device)

"""What happens to an ATen op that has a formula among its operands, below autograd.

A view gives a formula on the same memory. Inside a forward, a step that can be written down gives a new formula, or a
new expression to the one that it writes to. Any other op gets the values, and the formula stays as it is.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from meshfold import _scope
from meshfold._torch import dispatch, dtensor, hook, spellings
from meshfold.dtensor.boundary import as_meta, layout_on, replicated
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.deferred.formulas import storing
from meshfold.dtensor.deferred.formulas.expressions import Expression, Factor, Leaf, WithoutSink, WithSink, cast
from meshfold.dtensor.deferred.formulas.formula import Formula, Link
from meshfold.dtensor.deferred.formulas.views import (
    Inexpressible,
    Rearrangement,
    Reshape,
    Take,
    has_two_long_dims,
    rearrangements,
)
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.ops.formulas import operands, reductions, steps


def _replay(op: dispatch.Overload, rest: Args, kwargs: Kwargs, place: int, x: Tensor) -> Tensor:
    return tensors_in(op(x, *rest, **kwargs))[place]


def _viewed(views: Sequence[Rearrangement], shape: Sequence[int], is_detached: bool, x: Expression) -> Expression:
    x = x.detached() if is_detached else x
    drops_last_column = [*views] == [Take(len(shape) - 1, range(shape[-1] - 1), len(shape))] if shape else False
    if drops_last_column and any(isinstance(node, WithSink) for node in x.nodes()):
        return WithoutSink((x,), x.dtype)
    return x.viewed(views)


def _stored_view(found: Formula, replay: Callable[[Tensor], Tensor], x: Expression) -> Expression:
    """For a view that the leaves cannot follow. Its result is a formula of one large leaf."""
    mesh, layout = found.memory.mesh, found.layout
    local = dtensor.local_of(storing.stored(x, mesh, layout, found.memory.device))
    with hook.unheard():
        return Leaf.of(torch.atleast_1d(replay(local)))


def _view(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    x, found = args[0], Formula.of(args[0])
    if not found:
        return NotImplemented
    with dispatch.unobserved():
        likes = op(as_meta(x), *args[1:], **kwargs)
    is_detached = op is torch.ops.aten.detach.default or not torch.is_grad_enabled()
    made = []
    try:
        for place, views in enumerate(rearrangements(op, args, tensors_in(likes))):
            change = partial(_viewed, views, x.shape, is_detached)
            may_fail = found.memory.expression.has_product or any(isinstance(each, Reshape) for each in views)
            like, replay = tensors_in(likes)[place], partial(_replay, op, args[1:], kwargs, place)
            link = Link(replay, change, views, is_writable=like.numel() <= x.numel())
            found.memory.has_merged_view |= any(isinstance(each, Reshape) and each.merges_a_matrix for each in views)
            made.append(found.view(x, like, link, change(found.expression) if may_fail else None))
    except Inexpressible:
        is_simple = isinstance(likes, Tensor) and x.is_contiguous() and "as_strided" not in dispatch.op_name(op)
        if not is_simple or operands.is_sharded(x) or found.memory.expression.needs_gradient:
            return NotImplemented
        found.report()
        replay = partial(_replay, op, args[1:], kwargs, 0)
        made = [found.view(x, likes, Link(replay, partial(_stored_view, found, replay), (), False), None)]
    return made[0] if isinstance(likes, Tensor) else made


def _written_back(new: Expression, found: Formula) -> Expression:
    """The expression of a base, once the view that `found` watches holds `new`."""
    views = [view for link in found.path for view in link.views]
    shapes = [*accumulate(views, lambda shape, view: view.shape_after(shape), initial=found.memory.layout.shape)]
    inside: list[Expression] = []  # Where all of these hold, the base has the view's elements.
    for view, shape in reversed([*zip(views, shapes, strict=False)]):
        if isinstance(view, Take) and view.places.step == 1:
            back, within = steps.box_along(view.dim, view.places, shape, found.memory.device)
            new, inside = new.viewed([back]), [*(each.viewed([back]) for each in inside), within]
        else:
            new, *inside = (each.viewed([view.inverse()]) for each in (new, *inside))
    return steps.chosen(inside, new, found.memory.expression)


def _written_aside(pure: dispatch.Overload, args: Args, kwargs: Kwargs) -> Expression:
    """Any write to a small view, such as one row, is computed, and becomes a leaf."""
    given = tensors_in(*args, *kwargs.values())
    if has_two_long_dims(args[0].shape) or not args[0].ndim or any(x.requires_grad for x in given):
        raise Inexpressible
    return Leaf.of(_with_values(pure, args, kwargs))


def _write(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """The target may be a box within its base, as in `mask[:, :, 5:9, 5:9] = 0`."""
    target, found, pure = args[0], Formula.of(args[0]), spellings.functional(op)
    if not found or pure is None or dispatch.out_names(op) or torch.Tag.inplace_view in op.tags:
        raise Inexpressible
    old = found.memory.expression
    if isinstance(old, Factor) or not all(link.is_writable for link in found.path):
        raise Inexpressible
    if old.needs_gradient and not (target.requires_grad and torch.is_grad_enabled()):
        raise Inexpressible
    if dispatch.is_pointwise(pure):
        steps.dtype_of(op, args, kwargs)  # which raises if the result does not fit the target's dtype
    try:
        ((new, shape),) = steps.described(pure, args, kwargs)
    except Inexpressible:
        new, shape = _written_aside(pure, args, kwargs), target.shape
    # Views that exist must be able to follow the new expression.
    may_break_views = new.has_product != old.has_product or found.memory.has_merged_view
    if tuple(shape) != tuple(target.shape) or may_break_views:
        raise Inexpressible
    found.memory.expression = operands.checked(_written_back(cast(new, target.dtype), found))
    return target


def record(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """The result of an op as a formula. NotImplemented if it cannot be one, or is too small to be worth it."""
    with suppress(Inexpressible):
        if dispatch.mutates(op):
            return _write(op, args, kwargs)
        given = tensors_in(*args, *kwargs.values())
        if not any(map(operands.has_scores, given)):  # These tests come before any operand is gathered.
            if any(map(operands.is_in_blocks, given)):
                return NotImplemented
            if dispatch.is_pointwise(op) and not has_two_long_dims(torch.broadcast_shapes(*(x.shape for x in given))):
                return NotImplemented
        results = steps.described(op, args, kwargs)
        if all(x.has_product or isinstance(x, Factor) or has_two_long_dims(shape) for x, shape in results):
            made = tuple(operands.result(x, shape, given) for x, shape in results)
            return made if len(made) > 1 else made[0]
    return NotImplemented


def _values(x: Tensor, found: Formula, beside: DTensor | None) -> Tensor:
    """Beside a sharded operand that is as large, only the same shard of a mask is made, which is not worth a report."""
    expression = found.expression
    if beside is None or expression.has_product or isinstance(expression, Factor) or x.ndim > beside.ndim:
        return found.stored()
    mesh, extra = beside.device_mesh, beside.ndim - x.ndim
    shape = [size if expression.varies_along(dim) else 1 for dim, size in enumerate(x.shape)]
    placements = [
        dtensor.make_shard(cut[0] - extra, cut[1])
        if cut and cut[0] >= extra and shape[cut[0] - extra] > 1
        else Replicate()
        for cut in map(dtensor.sharding, beside.placements)
    ]
    made = storing.stored(expression, mesh, layout_on(mesh, shape, x.dtype, placements), found.memory.device)
    return made if made.shape == x.shape else made.expand(x.shape)


def _with_values(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    deferred.compute(tensors_in(*spellings.written(op, args, kwargs)))
    given, beside = tensors_in(*args, *kwargs.values()), None
    if dispatch.is_pointwise(spellings.functional(op) or op) or "masked_fill" in dispatch.op_name(op):
        shape = torch.broadcast_shapes(*(x.shape for x in given))
        beside = next((x for x in given if operands.is_sharded(x) and x.shape == shape and not Formula.of(x)), None)
    values = [_values(x, found, beside) if (found := Formula.of(x)) else x for x in given]  # type: ignore[arg-type]
    args, kwargs = replaced(args, kwargs, values)
    with copies.below_autograd():
        return op(*args, **kwargs)


def _like(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    """`new_zeros` and its kin take only a dtype and a device from the formula."""
    x = args[0]
    return op(replicated(torch.empty(0, dtype=x.dtype, device=x.device), x.device_mesh), *args[1:], **kwargs)


def dispatched(op: Any, args: Args, kwargs: Kwargs) -> Any:
    with hook.unheard():
        if dispatch.is_composite(op):
            return NotImplemented
        if dispatch.is_view(op):
            return _view(op, args, kwargs)
        if dispatch.op_name(op).startswith("new_"):
            return _like(op, args, kwargs)
        result = record(op, args, kwargs) if _scope.running.get() else NotImplemented
        result = reductions.reduced(op, args, kwargs) if result is NotImplemented else result
        return _with_values(op, args, kwargs) if result is NotImplemented else result

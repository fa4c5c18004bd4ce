"""Views of a formula's tensors.

They are made below autograd, so their gradients, versions and errors are PyTorch's own. A view of the features is one
more step. A view of the rows, such as the shift in `logits[:, :-1]`, is the same formula over that view of its leaves.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, dtensor, hook, watched
from meshfold.dtensor.boundary import as_meta, in_order, layout_of, memory_order
from meshfold.dtensor.deferred.observers import Mark, mark_of, note_detour
from meshfold.dtensor.views import bases, copies
from meshfold.engine.arguments import Args, Kwargs, replaying, tensors_in
from meshfold.kernel.ir.strides import row_major
from meshfold.model.rows import graph
from meshfold.model.rows.blocks import placeholder
from meshfold.model.rows.cuts import State, Survey
from meshfold.model.rows.graph import Node, Role, Rows, Shape, Step
from meshfold.model.rows.tensors import InBlocks, OfRows, seal, stored

Pick = Callable[[Tensor], Tensor]  # It acts on the leading dims alone.

_RUNS = frozenset({"slice", "select", "split", "split_with_sizes", "unbind"})
_BY_MEMORY = frozenset({"as_strided", "_neg_view", "_conj"})


def _strided(shape: Shape, strides: Sequence[int], offset: int, block: Tensor) -> Tensor:
    width = math.prod(block.shape[1:])
    if math.prod(shape) == width and torch.empty_strided(shape, strides, device="meta").is_contiguous():
        return block.reshape(len(block), *shape)
    block = block.contiguous()
    return block.as_strided((len(block), *shape), (width, *strides), block.storage_offset() + offset)


def with_rows_picked(root: Node, pick: Pick, is_recorded: bool) -> Node:
    """The same steps over `pick` of each leaf."""
    for residual in Survey(root).residuals[-1:]:  # Both formulas would compute it.
        seal(residual)
    made: dict[object, Node] = {}
    rows: Rows | None = None
    for node in graph.in_order([root]):
        if not node.rows:
            made[node] = node
        elif node.leaf:
            if node.leaf.key not in made:
                with torch.set_grad_enabled(is_recorded):
                    picked = cast(DTensor, pick(node.leaf.tensor))
                    rows = rows or Rows.of(picked, picked.ndim - len(node.features))
                    made[node.leaf.key] = Node.of_operand(picked, rows, has_rows=True, is_recorded=is_recorded)
            made[node] = made[node.leaf.key]
        else:
            assert node.step
            step = node.step if is_recorded else replace(node.step, is_recorded=False)
            args = [made[x] for x in node.args]
            made[node] = Node(rows, node.features, node.dtype, step, args, marks=node.marks[:], hooks=node.hooks[:])
    return made[root]


def _reshaped(before: int, shape: Shape, leaf: Tensor) -> Tensor:
    return leaf.reshape((*shape, *leaf.shape[before:]))


def _of_features(source: Node, probe: Tensor, is_recorded: bool) -> Node | None:
    """`probe` is the view of a row-major meta tensor, whose strides tell which elements it has."""
    assert source.rows
    shape, count, offset = source.rows.shape, len(source.rows.shape), int(probe.storage_offset())
    pairs = zip(probe.stride(), row_major((*shape, *source.features)), shape, strict=False)
    if probe.shape[:count] != shape or any(new != old and size != 1 for new, old, size in pairs):
        return None
    features, strides = tuple(probe.shape[count:]), probe.stride()[count:]
    if offset + sum((size - 1) * stride for size, stride in zip(features, strides, strict=True)) >= source.width:
        return None
    step = Step(partial(_strided, features, strides, offset), Role.VIEW, is_recorded)
    return Node(source.rows, features, source.dtype, step, [source])


def _pick_of_rows(source: Node, probe: Tensor, is_run: bool) -> Pick | None:
    """`is_run` says that one op has made the view, by shortening one dim or taking it away."""
    assert source.rows
    shape, count = (*source.rows.shape, *source.features), len(source.rows.shape)
    leading = probe.ndim - len(source.features)
    if leading < 0 or probe.shape[leading:] != source.features or source.rows.order:
        return None
    if probe.is_contiguous() and probe.numel() == math.prod(shape):
        return partial(_reshaped, count, tuple(probe.shape[:leading]))
    if not is_run or Survey(source).states[source] is not State.OPEN:
        return None
    strides, seen = row_major(shape), [*zip(probe.shape, probe.stride(), strict=True), None]
    dim = next(d for d, each in enumerate(zip(shape, strides, strict=True)) if each != seen[d])
    start, step = int(probe.storage_offset()) // strides[dim], probe.stride(dim) // strides[dim]
    own = start if leading < count else slice(start, start + probe.shape[dim] * step, step)
    return (lambda leaf: leaf[(*[slice(None)] * dim, own)]) if dim < count else None


class View(OfRows):
    def __init__(self, x: DTensor, source: OfRows, again: Callable[[Tensor], Tensor], like: Tensor, name: str) -> None:
        """`again` makes the view of an ordinary tensor. `like` has the shape and strides of `source`."""
        super().__init__(layout_of(x))
        self._source, self._again, self._like, self._name = source, again, like, name
        self._base: InBlocks = source._base if isinstance(source, View) else cast(InBlocks, source)
        self._base.has_views = True
        self._node: Node | None = None
        self._has_own_leaves = False
        self._marks: list[Mark] = []
        watched.watch(x, self)

    @property
    def is_usable(self) -> bool:
        return not self._base.is_computed

    @property
    def may_be_returned(self) -> bool:
        return self._base.may_be_returned

    def note_origin(self, x: Tensor) -> None:
        """A call may have made several views, one of another."""
        super().note_origin(x)
        self._marks.append(mark_of(x))
        source = self._source
        while isinstance(source, View) and source._origin is None:
            source._origin, source = self._origin, source._source

    def node(self) -> Node | None:
        """Views that are no steps themselves, such as two transposes, may together be one."""
        if self._node:
            return self._node
        chain = [self]
        while not (source := chain[-1]._source.node()):
            chain.append(cast(View, chain[-1]._source))
        like = chain[-1]._like
        try:
            with dispatch.without_dispatch_modes():
                probe = torch.empty(like.shape, dtype=like.dtype, device="meta")
                for each in reversed(chain):
                    probe = each._again(probe)
        except RuntimeError:
            return None
        if probe.dtype != like.dtype or not probe.numel() or any(each._name in _BY_MEMORY for each in chain):
            return None
        self._node = _of_features(source, probe, self.is_recorded)
        if not self._node and (pick := _pick_of_rows(source, probe, is_run=len(chain) == 1 and self._name in _RUNS)):
            self._node, self._has_own_leaves = with_rows_picked(source, pick, self.is_recorded), True
        if self._node:
            self._node.marks += [mark for each in chain for mark in each._marks]
        return self._node

    def ordinary(self) -> DTensor:
        """A view of a wide product stays a view, since the product's other parts are probably wanted too."""
        node = self.node()
        if node and (self._has_own_leaves or (Survey(node).states[node] is State.CLOSED and self.may_be_returned)):
            return stored(node)
        source = self._source.ordinary()
        with torch.set_grad_enabled(self.is_recorded):
            note_detour(made := self._again(source), self._marks)
            return cast(DTensor, made if self.is_recorded else made.detach())

    def for_reading(self, x: DTensor) -> DTensor:
        """To compute a view itself would be to compute its whole base."""
        with hook.unhooked():
            return self.ordinary() if self.is_as_made(x) else x

    def cost(self) -> None:
        """The base reports."""

    def compute(self) -> None:
        self._node = self._origin = None

    def computed(self) -> DTensor:
        return cast(DTensor, self._again(self._source.computed()))

    def release(self, x: Any) -> None:
        with dispatch.inference_like(x), copies.below_autograd():
            watched.take_over(x, self.computed())


def view(op: Any, args: Args, kwargs: Kwargs) -> Any:
    """The same op on a DTensor without data tells how the view is laid out."""
    if dispatch.is_composite(op) or not (dispatch.is_view(op) and (source := OfRows.of(x := args[0]))):
        return NotImplemented
    if len(tensors_in(*args, *kwargs.values())) > 1:
        return NotImplemented
    with bases.remembering(x, False) if dispatch.is_differentiable_view(op) else nullcontext(), copies.below_autograd():
        local, like = watched.stale_local(x), as_meta(x)
        with dispatch.without_dispatch_modes():
            blank = in_order(torch.empty(local.shape, dtype=local.dtype, device="meta"), memory_order(x))
            twins = op(dtensor.wrap(blank, watched.plain_spec(x)), *args[1:], **kwargs)
        views = []
        for n, twin in enumerate(cast(list[DTensor], tensors_in(twins))):
            with dispatch.inference_like(x):
                own = placeholder(watched.stale_local(twin).shape, twin.dtype, local.device)
            views.append(made := dtensor.wrap_as_view(x, own, watched.plain_spec(twin)))
            View(made, source, replaying(op, args[1:], kwargs, n), like, dispatch.op_name(op))
    return views[0] if isinstance(twins, Tensor) else views


OfRows.dispatched_uses.append(view)

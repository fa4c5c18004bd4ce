"""The deferred tensors that stand for a formula's values, and for views of those.

Each `InBlocks` has an autograd node of its own, which leads straight to the leaves. So any of them may be used in any
way, and one that is only passed on to the next step costs nothing in the backward.
"""

import weakref
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, watched
from meshfold.dtensor.boundary import layout_of
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.deferred.observers import mark_of, note_detour
from meshfold.model.rows.blocks import Program, recorded
from meshfold.model.rows.cuts import State, Survey
from meshfold.model.rows.graph import VERY_WIDE, Leaf, Node, in_order


class OfRows(Deferred):
    """A tensor of a formula, or a view of one."""

    _origin: tuple[object, bool] | None = None

    def note_origin(self, x: Tensor) -> None:
        self._origin = x.grad_fn, x.requires_grad

    def is_as_made(self, x: Tensor) -> bool:
        """False once autograd has given `x` another history, as a custom `Function` does with its results."""
        return self._origin is not None and self._origin[0] is x.grad_fn and self._origin[1] == x.requires_grad

    @property
    def is_recorded(self) -> bool:
        return self._origin is not None and self._origin[0] is not None

    def settle(self, x: Tensor) -> None:
        """Compute `x`. If its rows were picked, they stay unsent."""
        super().before_read(x)

    def before_read(self, x: Tensor) -> None:
        self.settle(x)
        dtensor.local_of(cast(DTensor, x))

    def node(self) -> Node | None:
        """None for a view that is no step of a formula, such as one that moves a feature dim to the front."""
        raise NotImplementedError

    def ordinary(self) -> DTensor:
        """A tensor with the same values and derivative, for a call that only reads it."""
        raise NotImplementedError

    def computed(self) -> DTensor:
        """The tensor's own memory, outside autograd."""
        raise NotImplementedError


class InBlocks(OfRows):
    def __init__(self, x: DTensor, node: Node) -> None:
        super().__init__(layout_of(x))
        self.has_views = False
        self.become(watched.watch(x, self), node)

    def become(self, x: DTensor, node: Node) -> None:
        self._node: Node | None = node
        self.node_count = len(in_order([node]))
        node.own_tensor = weakref.ref(x)
        node.marks.append(mark_of(x))
        self.note_origin(x)

    def node(self) -> Node:
        assert self._node
        return self._node

    @property
    def may_be_returned(self) -> bool:
        """Only what is wider than its inputs is worth holding those for."""
        survey, rows = Survey(self.node()), self.node().rows
        return survey.states[survey.root] is State.OPEN and not (rows and rows.order)

    def ordinary(self) -> DTensor:
        return stored(self.node())

    def cost(self) -> str | None:
        """A moderately wide value takes no more memory than it would without `low_memory`, and is often needed."""
        survey = Survey(self.node())
        is_notable = self.may_be_returned and any(each.widening > VERY_WIDE for each in survey.nodes)
        return super().cost() if is_notable else None

    def compute(self) -> None:
        node = self.node()
        program = Program(node)
        try:
            self._value = program.rows.restored(dtensor.wrap(program.values(Program.leaves(node)), program.exit.spec))
        except BaseException:
            self.is_computed = False
            raise
        self._node = self._origin = None

    def computed(self) -> DTensor:
        if not self.is_computed:
            self._report()
            self.is_computed = True
            self.compute()
        return self._value

    def release(self, x: Tensor) -> None:
        watched.take_over(cast(DTensor, x), self._value)


def settle(x: Tensor) -> None:
    if isinstance(found := watched.watcher(x), OfRows):
        found.settle(x)


def bypassing(nodes: Sequence[Node], x: Tensor) -> Tensor:
    """Take note that the gradient of `x` goes past the tensors of these nodes."""
    if x.requires_grad:
        note_detour(x, [mark for each in nodes for mark in each.marks])
        for function in dict.fromkeys(function for each in nodes for function in each.hooks):
            x.register_hook(function)
    return x


def tensor_of(node: Node, is_recorded: bool, target: DTensor | None = None) -> DTensor:
    """A deferred tensor for `node`. With a `target`, that tensor becomes it, as by a write in place."""
    x = recorded(node, is_recorded, target)
    bypassing(in_order([node]), x)
    if target is None:
        InBlocks(x, node)
    else:
        cast(InBlocks, watched.watcher(x)).become(x, node)
    return x


def _own_tensor(node: Node) -> DTensor | None:
    """The tensor that was made for `node`, unless it has changed, or part of its formula has since been sealed."""
    x = node.own_tensor()
    if (found := InBlocks.of(x)) and x is not None and found.node() is node and found.is_as_made(x):
        return cast(DTensor, x) if found.node_count == len(in_order([node])) else None
    return None


def seal(node: Node) -> None:
    """Compute `node`, so that it is a leaf of all later formulas."""
    if node.leaf:
        return
    assert node.rows and node.step
    with torch.set_grad_enabled(node.step.is_recorded):
        if (x := _own_tensor(node)) is None:
            x = tensor_of(node, node.step.is_recorded)
        settle(x)
        mark_of(x).is_bypassed = False  # Only a backward can tell whether an earlier formula is still in use.
        node.leaf = Leaf(x, node.rows, has_rows=True, is_recorded=node.step.is_recorded)
    node.step, node.args, node.hooks, node.marks = None, (), [], []


def stored(node: Node) -> DTensor:
    """The values of `node`, in an ordinary tensor."""
    for each in (*Survey(node).to_store_first(), node):
        seal(each)
    assert node.leaf
    return node.rows.restored(node.leaf.tensor) if node.rows else node.leaf.tensor

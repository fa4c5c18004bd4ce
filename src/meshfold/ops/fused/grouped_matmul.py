"""grouped_matmul_add_: the weight gradients of a mixture of experts."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, hook
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import layout_of, on_mesh, relayout
from meshfold.dtensor.partials import assign, settled
from meshfold.dtensor.views import copies
from meshfold.engine.dry_run import at_real_size
from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.folds import compute_dtype
from meshfold.mesh.comm.communicator import Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.fused.checks import require, require_tensors

_NAME = "grouped_matmul_add_"


def _check(y: Tensor, x: Tensor, w: Tensor, group_ends: Tensor) -> None:
    require(x.ndim == 2, _NAME, "x to have shape [rows, K]", list(x.shape))
    require(w.ndim == 2 and w.shape[0] == x.shape[0], _NAME, f"w to have shape [{x.shape[0]}, N]", list(w.shape))
    require(group_ends.ndim == 1, _NAME, "group_ends to have one dim", list(group_ends.shape))
    require(
        group_ends.dtype in (torch.int32, torch.int64), _NAME, "group_ends to be integers", group_ends.dtype, TypeError
    )
    groups, k, n = group_ends.shape[0], x.shape[1], w.shape[1]
    fits = y.shape == ((groups, k, n) if y.ndim == 3 else (groups * k, n))
    require(fits, _NAME, f"y to have shape {[groups, k, n]} or {[groups * k, n]}", list(y.shape))
    require(w.dtype == x.dtype, _NAME, f"w to have the dtype of x, {x.dtype}", w.dtype, TypeError)
    wide = y.is_floating_point() and torch.promote_types(x.dtype, y.dtype) == y.dtype
    require(wide, _NAME, f"y to be floating point, and as wide as x, {x.dtype}", y.dtype, TypeError)


def _rows_of_groups(group_ends: Tensor, rows: int) -> list[range]:
    ends = [0, *group_ends.tolist()]
    in_order = all(a <= b for a, b in itertools.pairwise([*ends, rows]))
    require(in_order, _NAME, f"group_ends to ascend from 0 to at most the {rows} rows", ends[1:])
    return [range(*each) for each in itertools.pairwise(ends)]


@torch.library.custom_op(f"meshfold::{_NAME}", mutates_args=["y"])
def _add_products(y: Tensor, x: Tensor, w: Tensor, group_ends: Tensor) -> None:
    _check(y, x, w, group_ends)
    blocks = y if y.ndim == 3 else y.unflatten(0, (len(group_ends), x.shape[1]))
    for block, rows in zip(blocks, _rows_of_groups(group_ends, len(x)), strict=True):
        if rows:
            block.addmm_(x[rows.start : rows.stop].to(y.dtype).T, w[rows.start : rows.stop].to(y.dtype))


_add_products.register_fake(_check)


def _products(x: Tensor, w: Tensor, lengths: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Differentiable. `lengths` counts the rows before the groups, and then those of each group."""
    parts = [*lengths, len(x) - sum(lengths)]
    with torch.autocast(x.device.type, enabled=False):
        xs, ws = x.to(dtype).split(parts), w.to(dtype).split(parts)
        if len(parts) == 2:  # no groups; still a function of both, as on the other ranks
            return torch.mm(xs[0][:0].T, ws[0][:0]).expand(0, -1, -1)
        return torch.stack([a.T @ b for a, b in zip(xs[1:-1], ws[1:-1], strict=True)])


def _rehearsal(x: Tensor, w: Tensor, group_ends: Tensor, y: Tensor, steers: bool) -> Tensor:
    return y.new_empty(0).requires_grad_(torch.is_grad_enabled() and (x.requires_grad or w.requires_grad))


@op(
    f"ops.{_NAME}",
    sends="each row to the ranks of its group, or a Partial sum",
    sample="meshfold.OP(experts.clone(), x, pairs, [1, len(x)])",
    dry_run=at_real_size(_rehearsal),
)
class _Products(Op):
    """All groups' products, laid out like `y`, which is there only to tell the planner where they are needed."""

    runs, traceable = Runs.ALWAYS, False
    saves = Saves(inputs=(0, 1))

    def __init__(self, x: Operand, w: Operand, group_ends: Operand, y: Operand, steers: bool) -> None:
        self.operands, self.y = (x, w, group_ends, y)[: 3 + steers], y
        self.rows, self.k = x.shape
        # With groups and rows both sharded, rows go to their groups. Otherwise each rank multiplies the rows it has.
        self.moves_rows = steers and 0 in y.sharded and (0 in x.sharded or 0 in w.sharded)

    def rule(self, dtype: torch.dtype) -> Rule:
        y, flat = ["group", "k", "n"] if self.y.ndim == 3 else ["group", "n"], self.y.ndim == 2
        rule = Rule(
            [["row", "k"], ["row", "n"], ["end"], y][: len(self.operands)],
            [y],
            indexed=frozenset({"group"}),
            whole=frozenset({"end", "k"} if flat else {"end"}),
            ordered=frozenset({"group"}),
            sizes={"group": self.y.shape[0]},
        )
        if self.moves_rows:
            return replace(rule, follows={"row": "group"})
        pending = dtype in (torch.float32, torch.float64)
        return replace(rule, folded=frozenset({"row"}), defers_sum=pending, state_bytes=4)

    def _groups(self, context: RankContext, coordinate: Coordinate) -> range:
        owed, each = context.output_layout().held(0, coordinate).run, 1 if self.y.ndim == 3 else self.k
        return range(owed.start // each, -(-owed.stop // each)) if owed else range(0)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, w, held = inputs[0], inputs[1], context.held(0)
        rows = _rows_of_groups(inputs[2], self.rows)

        def rows_at(coordinate: Coordinate) -> list[IndexSet]:
            return [IndexSet.of(rows[group] for group in self._groups(context, coordinate))]

        if self.moves_rows:
            group = context.group_splitting("group")
            exchange = Exchange(group, 0, lambda c: [context.plan.inputs[0].held(0, c)], rows_at)
            (x,), (w,), (held,) = exchange(group, x), exchange(group, w), exchange.wanted
        groups = self._groups(context, context.coordinate)
        runs = [range(rows[groups.start].start if groups else 0), *(rows[group] for group in groups)]
        products = _products(x, w, [(held & IndexSet.of([run])).size for run in runs], compute_dtype(context.dtypes[0]))
        if self.y.ndim == 2:
            owed = context.held_of_output(0).run
            products = products.flatten(0, 1).narrow(0, owed.start - groups.start * self.k if owed else 0, len(owed))
        return context.group().sum(products)


def _add_on_mesh(y: DTensor, x: Tensor, w: Tensor, group_ends: Tensor) -> None:
    mesh = y.device_mesh
    layout = layout_of(y)
    x = on_mesh(x, mesh)
    products = calls.by_name(f"ops.{_NAME}", _rehearsal, x, w, group_ends, y.detach(), not layout.is_pending)
    with hook.unhooked():
        if products.placements == y.placements:  # a pending y takes pending products, and nothing is sent
            y.add_(products)
        elif not layout.is_pending:
            y.add_(relayout(products, layout))
        else:
            assign("grouped_matmul_add_", y, settled(y) + relayout(products, layout.settled()))


def grouped_matmul_add_(y: Tensor, x: Tensor, w: Tensor, group_ends: Tensor | Sequence[int]) -> Tensor:
    """`y[g] += x[rows].T @ w[rows]` for each group `g`, whose rows end at `group_ends[g]`. Returns `y`.

    `x` is `[rows, K]`, `w` is `[rows, N]`, and `y` is `[G, K, N]` or `[G * K, N]`, in their dtype or a wider one.
    """
    if not isinstance(group_ends, Tensor):
        group_ends = torch.tensor(group_ends, dtype=None if len(group_ends) else torch.int64)
    require_tensors(_NAME, y=y, x=x, w=w)
    _check(y, x, w, group_ends)
    if any(isinstance(each, DTensor) for each in (y, x, w, group_ends)):
        require(isinstance(y, DTensor), _NAME, "y to be a DTensor, like the others", "a plain tensor", TypeError)
        add = partial(_add_on_mesh, cast(DTensor, y), x, w, group_ends)
        compiling.as_one_call(copies.watch)(Tensor.add_, (y,), {}, add)
    elif torch.is_grad_enabled() and any(each.requires_grad for each in (y, x, w)):
        lengths = [0, *map(len, _rows_of_groups(group_ends, len(x)))]
        y.add_(_products(x, w, lengths, y.dtype).reshape(y.shape))
    else:
        _add_products(y, x, w, group_ends)
    return y

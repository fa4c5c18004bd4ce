"""Run a formula on one rank, a block of rows at a time. The backward makes each block again."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import autograd, dispatch, dtensor, hook
from meshfold._torch.saved import checkpoints
from meshfold._torch.saved.once import saving_as
from meshfold.dtensor.boundary import communicator, enter
from meshfold.folds import compute_dtype
from meshfold.local.matmul import block_length
from meshfold.mesh.comm.errors import fail_together
from meshfold.model.rows.graph import Leaf, Node, Role, Rows, in_order

# A block's widest value may have this share of the elements of a whole input. Larger blocks need fewer calls.
_SHARE_OF_INPUT = 1 / 8
# The place of the first factor among the arguments.
_PRODUCTS = {torch.ops.aten.mm.default: 0, torch.ops.aten.addmm.default: 1, torch.ops.aten._grouped_mm.default: 0}


class _NotMultiplying(dispatch.EagerMode):
    """Autograd records a product as usual, but its value, which no derivative will read, is not computed."""

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            rows, matrix = args[_PRODUCTS[func]], args[_PRODUCTS[func] + 1]
            return matrix.new_zeros(len(rows), matrix.shape[-1])
        return func(*args, **kwargs or {})


@contextmanager
def on_local_tensors() -> Iterator[None]:
    """Inside, neither a model's scope nor a selective checkpoint sees the calls."""
    with hook.unheard(), checkpoints.unseen():
        yield


class Program:
    """The steps that lead to a node. It holds no tensor, so that an autograd node may keep it."""

    def __init__(self, root: Node) -> None:
        assert root.rows
        nodes, places = in_order([root]), dict[object, int]()
        stored = [*{x.leaf.key: x for x in nodes if x.leaf}.values()]
        due = [x for x in nodes if not x.leaf]
        for node in (*stored, *due):
            places[node.leaf.key if node.leaf else node] = len(places)
        slots = {node: places[node.leaf.key if node.leaf else node] for node in nodes}
        self.steps = [(x.step, [slots[each] for each in x.args]) for x in due if x.step]
        self.rows: Rows = root.rows
        self.exit = root.rows.exit(root.features, root.dtype)
        self._features, self._inputs = root.features, [x.features if x.rows else None for x in stored]
        self._last_uses = {slot: n for n, (_, args) in enumerate(self.steps) for slot in args}
        self._shape = root.rows.local_shape
        self._widest = max(x.width for x in nodes if x.rows)
        self._input_width = max(x.width for x in stored if x.rows)
        self._largest_matrix = max((x.width for x in stored if not x.rows), default=0)
        self._largest_stack = max((x.width for x in stored if not x.rows and len(x.features) > 2), default=0)
        self._has_indices = any(x.rows and not x.is_dense and x.dtype != torch.bool for x in stored)

        read = set[Node]()  # the values that a derivative needs, and those that lead to them
        for node in reversed(due):
            read.update(node.args if node in read or not (node.has_role(Role.SUM) or node.has_role(Role.VIEW)) else ())
        self._is_unread_product = [x.has_role(Role.PRODUCT) and x not in read for x in due]

    @staticmethod
    def leaves(root: Node) -> list[Leaf]:
        return [*{x.leaf.key: x.leaf for x in in_order([root]) if x.leaf}.values()]

    def _blocks(self, device_type: str, at_once: bool = False) -> list[slice]:
        count = math.prod(self._shape)
        # A block meets only a few of the experts' matrices, but gives a gradient for all.
        by_share = max(int(_SHARE_OF_INPUT * count * self._input_width), self._largest_stack) // max(self._widest, 1)
        length = max(block_length(self._widest, self._largest_matrix, device_type), by_share, count * at_once)
        # Blocks are equal, and rather a little longer, since each reads all weights and adds to their gradients.
        blocks = max(round(count / length), 1) if count else 0
        return [slice(count * n // blocks, count * (n + 1) // blocks) for n in range(blocks)]

    def _by_row(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        count, pairs = math.prod(self._shape), zip(inputs, self._inputs, strict=True)
        return [x if features is None else x.reshape(count, *features) for x, features in pairs]

    def _cut(self, inputs: Sequence[Tensor], rows: slice) -> list[Tensor]:
        return [x if features is None else x[rows] for x, features in zip(inputs, self._inputs, strict=True)]

    def _run(self, block: Sequence[Tensor], is_for_gradients: bool = False) -> Tensor:
        values = dict(enumerate(block))
        for n, (step, args) in enumerate(self.steps):
            skips = is_for_gradients and self._is_unread_product[n]
            with torch.set_grad_enabled(is_for_gradients and step.is_recorded):
                with _NotMultiplying() if skips else nullcontext():  # type: ignore[no-untyped-call]
                    made = step.run(*map(values.__getitem__, args))
                values[len(block) + n] = made if step.is_recorded else made.detach()
            for slot in {slot for slot in args if self._last_uses[slot] == n}:
                del values[slot]
        return values[len(block) + len(self.steps) - 1]

    def _values(self, inputs: Sequence[Tensor]) -> Tensor:
        layout, inputs = self.exit.computed, self._by_row(inputs)
        result = inputs[0].new_empty((math.prod(self._shape), *self._features), dtype=layout.dtype)
        for rows in self._blocks(result.device.type):
            result[rows] = self._run(self._cut(inputs, rows))
        return result.view((*self._shape, *self._features))

    def values(self, leaves: Sequence[Leaf]) -> Tensor:
        """This rank's shard. An index that is out of range on one rank raises on all."""
        inputs = [dtensor.local_of(each.tensor) for each in leaves]
        with on_local_tensors():
            if not (self._has_indices and inputs[0].is_cpu):
                return self._values(inputs)
            mesh_dims = sorted(self.exit.computed.sharding_mesh_dims)
            return fail_together(partial(self._values, inputs), communicator(self.rows.mesh), mesh_dims)

    def gradients(self, inputs: Sequence[Tensor], wanted: Sequence[bool], gradient: Tensor) -> list[Tensor | None]:
        """A weight's gradient adds up in at least float32. For a second derivative, autograd holds all rows."""
        is_recorded, device_type = torch.is_grad_enabled(), gradient.device.type
        by_row, gradient = self._by_row(inputs), gradient.reshape(math.prod(self._shape), *self._features)
        found: dict[int, Tensor] = {}
        chosen = [n for n, each in enumerate(wanted) if each]
        for rows in self._blocks(device_type, at_once=is_recorded):
            with autograd.autograd_of_its_own("cpu" if device_type == "meta" else device_type):
                block = self._cut(by_row, rows) if is_recorded else self._cut([x.detach() for x in by_row], rows)
                for n in () if is_recorded else chosen:
                    block[n] = block[n].detach().requires_grad_()
                if not (result := self._run(block, is_for_gradients=True)).requires_grad:
                    break
                parts = torch.autograd.grad(
                    result, [block[n] for n in chosen], gradient[rows], create_graph=is_recorded, allow_unused=True
                )
            for n, part in zip(chosen, parts, strict=True):
                if part is None:
                    continue
                if self._inputs[n] is None:
                    found[n] = found[n].add_(part) if n in found else part.to(compute_dtype(part.dtype), copy=True)
                else:
                    found[n] = found[n] if n in found else part.new_empty(by_row[n].shape)
                    found[n][rows] = part
        # A rank without rows must still take part in the collectives that follow.
        found |= {} if len(gradient) else {n: torch.zeros_like(inputs[n]) for n in chosen}
        return [found.pop(n).to(x.dtype).reshape(x.shape) if n in found else None for n, x in enumerate(inputs)]


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The shard of a deferred tensor, which takes no memory."""
    return torch.empty((), dtype=dtype, device=device).expand(tuple(shape))


class _InBlocks(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, target: DTensor | None, program: Program, *inputs: Tensor) -> DTensor:
        ctx.program, ctx.mesh, layout = program, program.rows.mesh, program.exit.computed
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        if target is not None:
            ctx.mark_dirty(target)
            return target
        shape = *program.rows.local_shape, *layout.shape[len(program.rows.shape) :]
        return dtensor.wrap(placeholder(shape, layout.dtype, inputs[0].device), program.exit.spec)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        inputs, gradient = ctx.saved_tensors, ctx.program.rows.stored(gradient)
        with hook.unhooked():
            local = enter(gradient, ctx.program.exit.reverse)
        with on_local_tensors():
            return None, None, *ctx.program.gradients(inputs, ctx.needs_input_grad[2:], local)


def recorded(root: Node, is_recorded: bool, target: DTensor | None = None) -> DTensor:
    """A tensor without values, whose gradient goes straight to the leaves. For a write in place, that is `target`."""
    program, leaves = Program(root), Program.leaves(root)
    with torch.set_grad_enabled(is_recorded):
        inputs = [each.entered(program.rows) for each in leaves]
        needs_gradient = is_recorded and root.is_dense and any(x.requires_grad for x in inputs)
        with saving_as([each.kept for each in leaves]) if needs_gradient else torch.no_grad():
            made: DTensor = _InBlocks.apply_directly(target, program, *inputs)
    return made

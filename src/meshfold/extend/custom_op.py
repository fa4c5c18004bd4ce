"""Run a `torch.library` op on a mesh, by the rule that the user stated."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import compiling, dispatch
from meshfold.engine.arguments import tensors_in
from meshfold.engine.dry_run import small_sizes
from meshfold.engine.empty_shards import on_nonempty
from meshfold.engine.op import Native, Operand, Tensors
from meshfold.extend.stated import StatedOp, Statement
from meshfold.folds import Fold, RuleError
from meshfold.mesh.comm.errors import fail_together
from meshfold.mesh.plan.context import RankContext


def _on_meta(op: dispatch.Overload, kind: type, args: Any, kwargs: Any) -> Any:
    """The op's result on tensors without data, or NotImplemented if it has no fake implementation that runs."""

    def meta(x: Any) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=getattr(x, "requires_grad", False))

    args, kwargs = dispatch.tree_map_only(kind, meta, (args, kwargs))
    try:
        with dispatch.without_dispatch_modes():
            return op(*args, **kwargs)
    except RuntimeError:
        return NotImplemented


def rehearse_custom(op: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    if (result := _on_meta(op, Tensor, args, kwargs)) is not NotImplemented:
        return result
    small = small_sizes(x.shape for x in tensors_in(*args, *kwargs.values()))

    def miniature(x: Tensor) -> Tensor:
        return x.new_zeros([small[size] for size in x.shape]).requires_grad_(x.requires_grad)

    args, kwargs = dispatch.tree_map_only(Tensor, miniature, (args, kwargs))
    return op(*args, **kwargs)


class CustomOp(StatedOp):
    def __init__(
        self, op: dispatch.Overload, statement: Statement, /, *args: Operand | Any, **kwargs: Operand | Any
    ) -> None:
        self.op, self.arguments = op, (args, kwargs)
        given = dict(zip((each.name for each in dispatch.parameters(op)), args, strict=False)) | kwargs
        leaves = {name: dispatch.tree_flatten(given.get(name))[0] for name in statement.inputs}
        named = [(name, x) for name, each in leaves.items() for x in each if isinstance(x, Operand)]
        shapes = [each.shape for each in tensors_in(_on_meta(op, Operand, args, kwargs))]
        super().__init__(statement, named, statement.halo_for(args, kwargs), shapes)
        self._first_results: list[tuple[torch.dtype, list[int]]] | None = None

    def _run(self, context: RankContext, padded: Tensors) -> Tensors:
        by, by_position = self.statement.by, {x.position: local for x, local in zip(self.operands, padded, strict=True)}
        args, kwargs = dispatch.tree_map_only(Operand, lambda x: by_position[x.position], self.arguments)
        folds = isinstance(by, Fold) and context.plan.merged
        work = partial((folds and self.statement.lift) or self.op, *args, **kwargs)
        result = fail_together(work, context.comm, context.plan.splits) if self.shares_errors else work()
        if isinstance(by, Fold):
            return tensors_in(self.merged_by_fold(context, by, result) if folds else result)
        return self.merged_by_name(context, by, tensors_in(result))

    def _checked(self, results: Tensors) -> Tensors:
        """The plan is kept, and would describe the results wrongly if the op's own state changed their form."""
        if not compiling.is_active():
            forms = [(x.dtype, list(x.shape)) for x in results]
            if forms != (first := self._first_results or forms):
                raise RuleError(
                    f"{self.statement.name} gave {forms} on this rank, but {first} for the same "
                    "arguments before. Make what has changed an argument, or call meshfold.rule again."
                )
            self._first_results = forms
        return results

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return self._checked(super().native(call, inputs))

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        framed = self.framed(context, inputs)
        outputs = on_nonempty(context, framed, lambda padded: self._checked(self._run(context, padded)), fill=1)
        return self.cropped(context, outputs)

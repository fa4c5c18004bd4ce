"""The reductions of `torch.ops.prims`, in which PyTorch's decompositions end."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from meshfold.engine.dry_run import shrinking
from meshfold.engine.op import Op, Operand
from meshfold.engine.registry import op
from meshfold.ops.reduce.base import Reduction
from meshfold.ops.reduce.extremes import ExtremeOp
from meshfold.ops.reduce.sums import ProductOp, SumOp
from meshfold.ops.reduce.variance import Spread


def _reduction(
    kind: Callable[..., Reduction], inp: Operand, dims: Sequence[int] | None, output_dtype: torch.dtype | None = None
) -> Op:
    reduction = kind(inp, dims)
    if kind is ProductOp and not dims:  # it multiplies along one dim after the other
        reduction.dims = ()
    return reduction


op("prims::sum")(partial(_reduction, SumOp))
op("prims::prod")(partial(_reduction, ProductOp))
op("prims::amax")(partial(_reduction, partial(ExtremeOp, True, False)))
op("prims::amin")(partial(_reduction, partial(ExtremeOp, False, False)))


@op("prims::var", dry_run=shrinking(correction=lambda correction, _: correction and min(correction, 1)))
def _var(
    inp: Operand, dims: Sequence[int] | None, correction: float | None = 1, output_dtype: torch.dtype | None = None
) -> Op:
    return Spread(False, inp, dims, correction=correction)

"""grouped_mm: a product for each group of rows, of columns or of the inner dim."""

from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold.dtensor import calls
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Runs, Saves, Tensors
from meshfold.engine.registry import op
from meshfold.mesh.algorithms.gradients import with_gradient
from meshfold.mesh.algorithms.owned import with_spare
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, parse
from meshfold.ops.linalg.matmul import Contraction

_ALIGNMENT_BYTES = 16
_BY_PLACES = "grouped_mm of stored rows"
# By the factors' numbers of dims: the pattern, and the operand and dim that the offsets cut into groups.
_FORMS = {
    (2, 3): ("row inner, group inner column, end -> row column", 0, 0),
    (3, 2): ("group row inner, inner column, end -> row column", 1, 1),
    (2, 2): ("row inner, inner column, end -> end row column", 0, 1),
    (3, 3): ("group row inner, group inner column -> group row column", 0, 0),
}


def _aligned(x: Tensor) -> Tensor:
    """The kernels need aligned rows or columns, which a shard may lack even if the whole has them."""
    step, (rows, columns), (down, across) = _ALIGNMENT_BYTES // x.element_size(), x.shape[-2:], x.stride()[-2:]
    lead = across if down == 1 and across >= max(rows, 1) else down if across == 1 and down >= max(columns, 1) else 1
    if not any(each % step for each in (lead, x.storage_offset(), *x.stride()[:-2])):
        return x
    return F.pad(x, (0, step - columns % step)).contiguous()[..., :columns]


def aligned_product(
    input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    factors = [_aligned(x) if x.ndim > 1 else x for x in (input, mat2)]
    return with_gradient(F.grouped_mm(*factors, offs=offs, bias=bias, out_dtype=out_dtype), _aligned)


def _of_own_groups(x: Tensor, matrices: Tensor, ends: Tensor, groups: range) -> Tensor:
    """Zeros for the rows of other groups. The own rows are rotated to the front, so no shape depends on data."""
    bounds = F.pad(ends, (1, 0))[groups.start : groups.stop + 1]
    rows, own_ends = torch.arange(len(x), device=x.device), bounds[1:] - bounds[0]
    if not groups:
        matrices, own_ends = with_spare(matrices, 0), ends.new_zeros(1)
    foreign = (rows >= own_ends[-1])[:, None]  # the kernel leaves these unwritten, in the gradient too
    rotated = x.index_select(0, (rows + bounds[0]) % max(len(x), 1)).masked_fill(foreign, 0)
    products = aligned_product(rotated, matrices, own_ends).masked_fill(foreign, 0)
    return products.index_select(0, (rows - bounds[0]) % max(len(x), 1))


@op(
    "_grouped_mm",
    sends="rows and columns cost nothing; groups or the inner dim give a Partial sum, as a product does",
    sample="torch.OP(x[:, :4].float().contiguous(), x.new_ones(1, 4, 4).float(), x.new_full((1,), 3).int())",
    dry_run=on_miniatures(aligned_product),
)
class GroupedContraction(Contraction):
    runs = Runs.ALWAYS

    def __init__(
        self,
        input: Operand,
        mat2: Operand,
        offs: Operand | None = None,
        bias: Operand | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        pattern, self.cut_operand, self.cut_dim = _FORMS[input.ndim, mat2.ndim]
        super().__init__(parse(pattern), input, mat2)
        self.operands += (offs,) if offs else ()
        self.summed -= {"end"}

    def rule(self, dtype: torch.dtype) -> Rule:
        ends = frozenset({"end"} if self.operands[2:] else ())
        return replace(super().rule(dtype), whole=ends, fetched=ends, ordered=self.summed & {"group"})

    def multiply(self, context: RankContext, inputs: Tensors) -> Tensors:
        left, right, *offsets = inputs
        if not offsets:
            return [aligned_product(left, right) if len(left) else left @ right]
        ends, held = offsets[0], context.held(self.cut_dim, self.cut_operand)
        if held.size < self.factors[self.cut_operand].shape[self.cut_dim]:
            ends = torch.searchsorted(held.indices(ends.device), ends.contiguous(), out_int32=True)
        if "group" not in context.plan.splits.values():
            return [aligned_product(left, right, ends)]
        if right.ndim == 3:
            return [_of_own_groups(left, right, ends, context.held(0, 1).run)]
        return [_of_own_groups(right.mT, left.mT, ends, context.held(0).run).mT]


def fits_rows(rows: Tensor, matrices: Tensor, ends: object) -> bool:
    """Whether these are valid operands of the form that cuts rows into groups."""
    if not (isinstance(ends, Tensor) and (rows.ndim, matrices.ndim, ends.ndim) == (2, 3, 1)):
        return False
    return (len(ends), rows.shape[1], rows.dtype, ends.dtype) == (*matrices.shape[:2], matrices.dtype, torch.int32)


def by_places(rows: Tensor, matrices: Tensor, ends: Tensor, places: Tensor) -> Tensor:
    return aligned_product(rows, matrices, torch.searchsorted(places, ends.contiguous(), out_int32=True))


@op(_BY_PLACES)
class GroupedByPlaces(Op):
    """Each rank has some of the rows, in ascending order. `places` tells which, and so to which groups they belong."""

    traceable = False
    guards = Saves(inputs=(1,))

    def __init__(self, rows: Operand, matrices: Operand, ends: Operand, places: Operand) -> None:
        self.operands = rows, matrices, ends, places

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(*parse("row inner, group inner column, group, row -> row column"), keeps_first=True)


def of_stored_rows(rows: DTensor, matrices: Tensor, ends: Tensor, places: DTensor) -> DTensor:
    """`grouped_mm` of rows that are sharded in another order than that of their groups."""
    return cast(DTensor, calls.by_name(_BY_PLACES, by_places, rows, matrices, ends, places))

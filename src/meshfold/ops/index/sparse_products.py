"""A plain sparse matrix times a DTensor. A rank takes the entries in its rows, and fetches what they name once."""

import warnings
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import is_here, on_mesh
from meshfold.dtensor.plain.sparse import PRODUCTS
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Runs, Tensors
from meshfold.engine.registry import REGISTRY, op
from meshfold.mesh.algorithms.by_index import Delivery
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.index import merged
from meshfold.ops.index.index_select import without_repeats
from meshfold.ops.shape.slice_scatter import result_like

_NAME = "sparse.mm"


@op(_NAME, dry_run=on_miniatures(result_like))
class SparseProduct(Op):
    """The matrix comes as lists of its entries, in the order of their rows and then their columns."""

    runs = Runs.ALWAYS
    traceable = False

    def __init__(
        self, input: Operand, values: Operand, rows: Operand, columns: Operand, height: int, reduce: str | None
    ) -> None:
        self.operands, self.height, self.reduce = (input, values, rows, columns), height, reduce

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule(
            [["column", "feature"], ["entry"], ["entry"], ["entry"]],
            [["row", "feature"]],
            whole=frozenset({"entry"}),
            ordered=frozenset({"column"}),
            follows={"row": "column"},
            sizes={"row": self.height},
        )

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, values, rows, columns = inputs
        own, group = context.held_of_output(0).run, context.group_splitting("column")
        starts = torch.searchsorted(rows, torch.arange(own.start, own.start + len(own) + 1, device=rows.device))
        first, stop = starts[[0, -1]].tolist()
        values, rows, columns = values[first:stop], rows[first:stop] - own.start, columns[first:stop]
        if group.mesh_dims:
            distinct, columns = without_repeats(columns)
            shards = [context.plan.inputs[0].held(0, each) for each in group.coordinates()]
            x = Delivery(group, shards, distinct, by_element=False).read(x)
        size = len(own), len(x)
        if not (len(values) and x.numel()):  # The backward of this rank must still take part.
            return [(x[:0].sum() + values[:0].sum()).expand(len(own), x.shape[1])]
        if self.reduce is None and values.requires_grad:  # PyTorch's own backward would make a dense matrix.
            return [merged.sums(values[:, None] * x.index_select(0, columns), rows, len(own))]
        if self.reduce is None:
            places = torch.stack([rows, columns])
            return [
                torch.sparse.mm(
                    torch.sparse_coo_tensor(places, values, size, is_coalesced=True, check_invariants=False), x
                )
            ]
        with warnings.catch_warnings(action="ignore"):  # The user has been told that CSR is in beta.
            matrix = torch.sparse_csr_tensor(starts - first, columns, values, size, check_invariants=False)
        return [torch.sparse.mm(matrix, x, self.reduce)]


def _product(matrix: Tensor, x: Tensor, reduce: str | None = None, keeps_pattern: bool = False) -> Any:
    """`keeps_pattern` says that the matrix's gradient is sparse too. A dense one would have to be whole."""
    is_sparse = matrix.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
    if not (is_sparse and is_here(x) and matrix.ndim == 2 and not matrix.dense_dim() and x.ndim in (1, 2)):
        return NotImplemented
    if matrix.shape[1] != len(x) or matrix.dtype != x.dtype or (reduce and matrix.layout != torch.sparse_csr):
        # This raises PyTorch's own error, unless autocast has a say.
        stand_in = torch.empty((), dtype=x.dtype, device=x.device).expand(len(x), 1)
        dtype = torch.sparse.mm(matrix.detach(), stand_in, *[reduce] * bool(reduce)).dtype
        matrix, x = matrix.to(dtype), x.to(dtype)
    if matrix.requires_grad and torch.is_grad_enabled() and not keeps_pattern:
        return matrix.to_dense() @ x
    if matrix.layout == torch.sparse_csr:
        values, columns = matrix.values(), matrix.col_indices().long()
        rows = torch.repeat_interleave(matrix.crow_indices().diff().long(), output_size=len(values))
    else:
        entries = (matrix if matrix.is_sparse else matrix.to_sparse_coo()).coalesce()
        values, (rows, columns) = entries.values(), entries.indices()
    with hook.unhooked():
        lists = [on_mesh(each, x.device_mesh) for each in (values, rows, columns)]  # type: ignore[attr-defined]
    arguments = x if x.ndim == 2 else x[:, None], *lists, len(matrix), reduce
    result = calls.call(REGISTRY[_NAME], result_like, arguments, {})
    return result if x.ndim == 2 else result[:, 0]


def _of_rows(x: Tensor, weight: Tensor) -> Any:
    """`x @ weight.t()`, for a sparse weight."""
    if not (is_here(x) and x.ndim > 1 and weight.ndim == 2 and x.shape[-1] == weight.shape[1]):
        return NotImplemented
    product = _product(weight, x.flatten(0, -2).t())
    return product if product is NotImplemented else product.t().unflatten(0, x.shape[:-1]).contiguous()


def _of_two(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or kwargs:
        return NotImplemented
    left, right = args
    return _of_rows(left, right.t()) if left.ndim == right.ndim == 2 and is_here(left) else _product(left, right)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    product = _of_rows(input, weight)
    return product if product is NotImplemented or bias is None else product + bias.to(product.dtype)


def _sparse_mm(sparse: Tensor, dense: Tensor, reduce: str | None = None) -> Any:
    return _product(sparse, dense, reduce, keeps_pattern=True)


def _added(keeps_pattern: bool, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if (product := _product(mat1, mat2, None, keeps_pattern)) is NotImplemented:
        return NotImplemented
    return alpha * product + beta * input if beta else alpha * product


PRODUCTS.update(
    {
        each: _of_two
        for name in ("mm", "spmm", "dsmm", "mv", "matmul", "__matmul__")
        for each in spellings.spellings(name)
    }
)
PRODUCTS.update(dict.fromkeys(spellings.spellings("linear"), _linear))
PRODUCTS.update(dict.fromkeys(spellings.spellings("addmm"), lambda *args, **kwargs: _added(False, *args, **kwargs)))
PRODUCTS.update(
    {torch.sparse.mm: _sparse_mm, torch.sparse.addmm: lambda *args, **kwargs: _added(True, *args, **kwargs)}
)

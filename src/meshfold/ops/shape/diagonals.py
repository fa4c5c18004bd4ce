"""tril, triu, diagonal, diagonal_copy, diag and diag_embed: each rank works by its global offsets."""

from functools import partial

import torch
from torch import Tensor

from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Tensors, linear_in_first
from meshfold.engine.registry import op
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule, dim_name, dim_names, parse, term

_FREE = "nothing"
_READ = "nothing for the main diagonal of a square matrix; otherwise the diagonal"
_EMBED = "nothing for the main diagonal; otherwise the vector. The result is sharded by rows"


class Triangle(Op):
    def __init__(self, upper: bool, input: Operand, diagonal: int = 0) -> None:
        self.operands, self.upper, self.diagonal = (input,), upper, diagonal

    def rule(self, dtype: torch.dtype) -> Rule:
        rule = Rule(*parse("... row column -> ... row column"), indexed=frozenset({"row", "column"}))
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x,) = inputs
        rows, columns = context.held(x.ndim - 2), context.held(x.ndim - 1)
        if len(rows.runs) == len(columns.runs) == 1:
            return [
                (torch.triu if self.upper else torch.tril)(
                    x, self.diagonal + rows.runs[0].start - columns.runs[0].start
                )
            ]
        edge, column = rows.indices(x.device)[:, None] + self.diagonal, columns.indices(x.device)
        return [x.masked_fill(column < edge if self.upper else column > edge, 0)]


op("tril", sends=_FREE, sample="torch.OP(x, 1)")(partial(Triangle, False))
op("triu", sends=_FREE, sample="torch.OP(x, 1)")(partial(Triangle, True))


@op("diagonal_copy", sends=_READ, sample="torch.OP(x, 1)")
class Diagonal(Op):
    def __init__(self, input: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> None:
        self.operands, self.input = (input,), input
        self.offset, self.dims = offset, (input.dim(dim1), input.dim(dim2))
        self.starts = max(-offset, 0), max(offset, 0)
        self.length = max(0, min(input.shape[dim] - start for dim, start in zip(self.dims, self.starts, strict=True)))
        # Where the diagonal runs the whole length of a sharded dim, it can be sharded the same way.
        whole_length = (dim for dim in self.dims if dim in input.sharded and input.shape[dim] == self.length > 0)
        self.followed = next(whole_length, None)

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim, name = self.input.ndim, "i" if self.followed is None else dim_name(self.followed)
        names, output = dim_names(self.dims), [*term(ndim, dict.fromkeys(self.dims, "")), name]
        rule = Rule(
            [term(ndim)],
            [output],
            names - {name},
            indexed=names & {name},
            sizes={"i": self.length},
            state_bytes=dtype.itemsize,
        )
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x = inputs[0].movedim(self.dims, (-2, -1))
        index = context.held_of_output(x.ndim - 2).indices(x.device)
        if x.shape[-2] * x.shape[-1] == 0:
            return [
                context.group().owned(x.sum((-2, -1), dtype=x.dtype).unsqueeze(-1).expand(*x.shape[:-2], len(index)))
            ]
        places = (context.held(dim).to_local(index + start) for dim, start in zip(self.dims, self.starts, strict=True))
        (row, has_row), (column, has_column) = places
        return [context.group().owned(x[..., row, column].masked_fill(~(has_row & has_column), 0))]


def _rehearse_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1, **_: Tensor) -> Tensor:
    """A miniature's diagonal has another length, so the op checks the shape of `src` itself."""
    return torch.diagonal_scatter(
        input, input.diagonal(offset, dim1, dim2) + src.sum().to(input.dtype), offset, dim1, dim2
    )


@op("diagonal_scatter", sends=_FREE, sample="torch.OP(x, diagonal)", dry_run=on_miniatures(_rehearse_scatter))
class DiagonalScatter(Diagonal):
    def __init__(self, input: Operand, src: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> None:
        super().__init__(input, offset, dim1, dim2)
        self.operands = input, src
        batch = tuple(size for dim, size in enumerate(input.shape) if dim not in self.dims)
        if src.shape != (*batch, self.length):
            raise RuntimeError(f"diagonal_scatter needs src of shape {[*batch, self.length]}, got {list(src.shape)}")

    def rule(self, dtype: torch.dtype) -> Rule:
        read, whole = super().rule(dtype), frozenset("i" if self.followed is None else "")
        return Rule([*read.inputs, *read.outputs], read.inputs, indexed=dim_names(self.dims), whole=whole)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        x, src = inputs[0].movedim(self.dims, (-2, -1)), inputs[1].to(inputs[0].dtype)
        rows, columns = (context.held(dim).indices(x.device) for dim in self.dims)
        if self.followed is None:
            src = torch.constant_pad_nd(src, (0, 1))[..., (rows - self.starts[0]).clamp(0, self.length)]
        src = src.unsqueeze(-2 if self.followed == self.dims[1] else -1)
        return [torch.where(columns == rows[:, None] + self.offset, src, x).movedim((-2, -1), self.dims)]


@op("diag_embed", sends=_EMBED, sample="torch.OP(x, 1)")
class DiagonalEmbedding(Op):
    def __init__(self, input: Operand, offset: int = 0, dim1: int = -2, dim2: int = -1) -> None:
        self.operands, self.input, self.offset = (input,), input, offset
        self.dims = dim1 % (input.ndim + 1), dim2 % (input.ndim + 1)

    def rule(self, dtype: torch.dtype) -> Rule:
        ndim, size = self.input.ndim, self.input.shape[-1] + abs(self.offset)
        vector = dim_name(ndim - 1)
        row = "row" if self.offset else vector
        batch, matrix = iter(term(ndim - 1)), dict(zip(self.dims, (row, "column"), strict=True))
        output = [matrix.get(dim) or next(batch) for dim in range(ndim + 1)]
        rule = Rule(
            [term(ndim)], [output], indexed=frozenset({row}), sizes={"row": size, "column": size}, becomes={vector: row}
        )
        return linear_in_first(rule, self.operands, dtype)

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        (x,) = inputs
        rows = context.held_of_output(self.dims[0]).indices(x.device)
        size = self.input.shape[-1] + abs(self.offset)
        if self.offset:  # the whole vector is here; pad it so that each row has an element
            x = torch.constant_pad_nd(x, (max(-self.offset, 0), max(self.offset, 0))).index_select(-1, rows)
        columns = (rows + self.offset).clamp(0, max(size - 1, 0))
        matrix = x.new_zeros((*x.shape, size)).scatter(-1, columns[:, None].expand(*x.shape, 1), x.unsqueeze(-1))
        return [matrix.movedim((-2, -1), self.dims)]


@op("diag", sends="as diag_embed for a vector, and as diagonal for a matrix", sample="torch.OP(x, 1)")
def _diag(input: Operand, diagonal: int = 0) -> Op:
    return (DiagonalEmbedding if input.ndim == 1 else Diagonal)(input, diagonal)

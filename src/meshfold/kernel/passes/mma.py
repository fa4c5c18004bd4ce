"""Recognise a stage that tensor cores can run: one sum of products of 16-bit floats."""

from typing import NamedTuple

import torch

from meshfold.folds import Sum
from meshfold.kernel.ir.kinds import ACCESSES, Kind, Primitive
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.kernel.passes.stage import Stage


class Factors(NamedTuple):
    values: tuple[Node, ...]
    axes: tuple[frozenset[int], ...]  # along which each factor changes
    dtype: torch.dtype

    def fits(self, rows: int, columns: int) -> bool:
        return any(columns not in left and rows not in right for left, right in (self.axes, self.axes[::-1]))

    def oriented(self, rows: int) -> tuple[Node, ...]:
        """First the factor that changes along `rows`."""
        return self.values[::-1] if rows in self.axes[1] else self.values


def factors(stage: Stage) -> Factors | None:
    folds = [each for each in walk(value for _, value in stage.writes) if each.op is Kind.DOMAIN_FOLD]
    if len(folds) != 1 or not isinstance(folds[0].fold, Sum) or folds[0].args[0].op is not Primitive.MUL:
        return None
    values = folds[0].args[0].args

    def narrow_dtype(value: Node) -> torch.dtype | None:
        if value.op is Kind.LOAD:
            return stage.accesses[value.index].dtype
        return value.narrow_dtype if value.op is Primitive.ROUND else None

    def axes(value: Node) -> frozenset[int]:
        reads = (stage.accesses[each.index] for each in walk([value]) if each.op in ACCESSES)
        return frozenset(axis for access in reads for axis, stride in enumerate(access.strides) if stride != 0)

    dtype, other = map(narrow_dtype, values)
    if (
        dtype is None
        or dtype != other
        or dtype not in (torch.float16, torch.bfloat16)
        or folds[0].fold.dtype.itemsize > 2
    ):
        return None
    return Factors(values, tuple(map(axes, values)), dtype)

"""A fold's `lift` and `merge` as scalar expressions, found by tracing their one definition."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from meshfold.folds import State, TypedFold
from meshfold.kernel.frontend.trace import Tracer, tracing
from meshfold.kernel.frontend.traced import Traced, traced
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, node, rewrite


def _node(x: Tensor) -> Node:
    assert isinstance(x, Traced)
    return x.node


class _Tile:
    """The `Block` of a kernel: its reductions become nodes."""

    def _reduce(self, combiner: Primitive, x: Tensor) -> Tensor:
        return traced(node(Kind.REDUCE, x.dtype, _node(x), attr=combiner))

    def sum(self, x: Tensor) -> Tensor:
        return self._reduce(Primitive.ADD, x)

    def prod(self, x: Tensor) -> Tensor:
        return self._reduce(Primitive.MUL, x)

    def max(self, x: Tensor) -> Tensor:
        return self._reduce(Primitive.MAX, x)

    def min(self, x: Tensor) -> Tensor:
        return self._reduce(Primitive.MIN, x)

    def first(self, x: Tensor) -> Tensor:
        return traced(node(Kind.FIRST, x.dtype, _node(x)))

    def count(self, x: Tensor) -> Tensor:
        return traced(node(Kind.COUNT, torch.int64))


def _trace(function: Callable[..., State], dtypes: Sequence[torch.dtype]) -> tuple[Node, ...]:
    with tracing(Tracer(None)):
        state = function(*(traced(node(Kind.ARGUMENT, dtype, attr=index)) for index, dtype in enumerate(dtypes)))
    return tuple(map(_node, state))


@lru_cache(maxsize=256)
def _lift_code(fold: TypedFold, dtypes: tuple[torch.dtype, ...]) -> tuple[Node, ...]:
    return _trace(lambda *inputs: fold.lift(_Tile(), *inputs), dtypes)


@lru_cache(maxsize=256)
def _merge_code(fold: TypedFold) -> tuple[Node, ...]:
    dtypes = [dtype for _, dtype in fold.identity()]
    return _trace(lambda *both: fold.merge(both[: len(dtypes)], both[len(dtypes) :]), dtypes * 2)


def _applied(code: Sequence[Node], arguments: Sequence[Node]) -> tuple[Node, ...]:
    return rewrite(code, lambda each: arguments[each.index] if each.op is Kind.ARGUMENT else None)


def identities(folds: Sequence[TypedFold]) -> tuple[Node, ...]:
    return tuple(node(Kind.CONST, dtype, attr=value) for fold in folds for value, dtype in fold.identity())


def lift(fold: TypedFold, inputs: Sequence[Node]) -> tuple[Node, ...]:
    return _applied(_lift_code(fold, tuple(each.dtype for each in inputs)), inputs)


def merge_all(folds: Sequence[TypedFold], left: Sequence[Node], right: Sequence[Node]) -> tuple[Node, ...]:
    """`left` and `right` list the parts of all folds, one fold after the other."""
    merged: list[Node] = []
    for fold in folds:
        parts = slice(len(merged), len(merged) + len(fold.identity()))
        merged += _applied(_merge_code(fold), (*left[parts], *right[parts]))
    return tuple(merged)

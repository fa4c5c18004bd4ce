"""einsum, tensordot, inner and kron."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold.engine.op import Op, Operand
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.plan.rule import Term, ellipsis
from meshfold.ops.linalg.matmul import PRODUCT, Contraction


def _terms(equation: str, ndims: Sequence[int]) -> tuple[list[Term], Term]:
    """A name for each dim of the operands, and of the output."""

    def spelled(subscripts: str, covered: int) -> Term:
        words = re.findall(r"\.\.\.|\w", subscripts)
        return [name for word in words for name in (ellipsis(covered) if word == "..." else [word])]

    left, arrow, right = equation.replace(" ", "").partition("->")
    covered = [ndim - len(each.replace("...", "")) for each, ndim in zip(left.split(","), ndims, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return [*map(spelled, left.split(","), covered)], spelled(right, max(covered))


def _on_diagonals(terms: Sequence[Term], output: Term, equation: str, tensors: Sequence[Tensor], **options: Any) -> Any:
    """A mesh dim cannot split two dims of one tensor, so a repeated name must become one dim first."""
    numbers = {name: n for n, name in enumerate(dict.fromkeys(name for term in terms for name in term))}
    sublists: list[Any] = []
    for x, term in zip(tensors, map(list, terms), strict=True):
        while name := next((name for name in term if term.count(name) > 1), None):
            first, second, *_ = (dim for dim, each in enumerate(term) if each == name)
            x = x.diagonal(0, first, second) if len(tensors) == 1 else torch.diagonal_copy(x, 0, first, second)
            term = [*term[:first], *term[first + 1 : second], *term[second + 1 :], name]
        sublists += x, [numbers[name] for name in term]
    if len(tensors) == 1 and len(output) == x.ndim:
        return x.permute([*map(term.index, output)])  # a view, as in PyTorch
    return torch.einsum(*sublists, [numbers[name] for name in output])


@op("einsum", sends=PRODUCT, sample="torch.OP('ij,ik->jk', x, pairs)")
def _einsum(equation: str, tensors: Sequence[Operand], path: Sequence[int] | None = None) -> Op | Recipe:
    terms, output = _terms(equation, [x.ndim for x in tensors])
    if any(len(set(term)) < len(term) for term in terms) or (len(terms) == 1 and len(output) == len(terms[0])):
        return Recipe(partial(_on_diagonals, terms, output))
    return Contraction((terms, [output]), *tensors)


@op("tensordot", sends=PRODUCT, sample="torch.OP(x, experts, ([1], [1]))")
def _tensordot(input: Operand, other: Operand, dims_self: Sequence[int], dims_other: Sequence[int]) -> Op:
    left, right = [f"left{dim}" for dim in range(input.ndim)], [f"right{dim}" for dim in range(other.ndim)]
    for own, others in zip(dims_self, dims_other, strict=True):
        right[others] = left[own]
    return Contraction(
        ([left, right], [[name for name in left + right if (name in left) != (name in right)]]), input, other
    )


@op("inner", sends=PRODUCT, sample="torch.OP(x, ties)")
def _inner(input: Operand, other: Operand) -> Op:
    last = [-1] if input.ndim and other.ndim else []
    return _tensordot(input, other, last, last)


def _interleaved_product(input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    left, right = range(2 * (ndim - input.ndim), 2 * ndim, 2), range(2 * (ndim - other.ndim) + 1, 2 * ndim, 2)
    shape = [1] * ndim
    for place, size in zip((*left, *right), (*input.shape, *other.shape), strict=True):
        shape[place // 2] *= size
    with torch.autocast(input.device.type, enabled=False):
        return torch.einsum(input, [*left], other, [*right], sorted((*left, *right))).reshape(shape)


op("kron", sends="as einsum, and then as reshape", sample="torch.OP(x, updates)")(Recipe(_interleaved_product))

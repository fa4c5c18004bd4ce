"""A product of queries and keys starts a formula, and one of its weights with values ends it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from meshfold import _scope
from meshfold._torch import compiling, dispatch, dtensor, hook
from meshfold.dtensor.boundary import is_here, layout_of, layout_on, on_mesh
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.deferred.formulas import views
from meshfold.dtensor.deferred.formulas.expressions import Factor, Product
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.formulas.views import Inexpressible
from meshfold.dtensor.plain import equality
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.ops.formulas import attention, operands
from meshfold.ops.formulas.calls import spelled
from meshfold.ops.formulas.operands import broadcasts_to, has_scores

_MATMUL, _BMM = spelled("matmul", "__matmul__", "linalg_matmul"), spelled("bmm")
_BADDBMM, _EINSUM = spelled("baddbmm"), spelled("einsum") | {torch.einsum}
FUNCTIONS = _MATMUL | _BMM | _BADDBMM | _EINSUM


class _Product(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, left: DTensor, right: DTensor, product: Product, placements: Sequence[Placement]) -> DTensor:
        ctx.save_for_backward(left, right)
        ctx.set_materialize_grads(False)
        shape = (*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        layout = layout_on(left.device_mesh, shape, left.dtype, placements)
        return Formula.tensor(product, left.device_mesh, layout, left.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        """There is a gradient only if the scores were stored after all."""
        if gradient is None:
            return None, None, None, None
        (left, right), needs = ctx.saved_tensors, ctx.needs_input_grad
        of_left = gradient @ operands.whole_along(right, -1).mT if needs[0] else None
        return of_left, left.mT @ gradient if needs[1] else None, None, None


def _is_weight(x: Tensor) -> bool:
    return isinstance(dtensor.base_of(x), torch.nn.Parameter)


def _are_queries_and_keys(left: Tensor, right: Tensor) -> bool:
    """The result must outgrow both. It is square, or else its columns are sharded positions."""
    (rows, features), columns = left.shape[-2:], right.shape[-1]
    if min(rows, columns) < views.LONG or not 1 < features < min(rows, columns) or features != right.shape[-2]:
        return False
    if not (left.is_floating_point() and left.numel() and right.numel()) or _is_weight(left) or _is_weight(right):
        return False
    of_left, of_right = ([bool(cuts) for cuts in layout_of(x).cuts] for x in (left, right))
    if min(left.ndim, right.ndim) < 3:
        return rows == columns and of_right[-1]
    # Attention within blocks of the sequence is linear already. Its blocks have a dim of their own.
    is_in_blocks = not of_left[-2] and (left.ndim > 4 or any(of_left[1:]))
    return of_right[-1] or (rows == columns and not is_in_blocks)


def _placements(left: DTensor, right: DTensor) -> list[Placement]:
    """Each rank has whole rows, as a softmax needs."""
    found: list[Placement] = []
    for pair in zip(left.placements, right.placements, strict=True):
        dims = [cut[0] for cut in map(dtensor.sharding, pair) if cut]
        found.append(Shard(min(dims[0], left.ndim - 2)) if dims else Replicate())
    return found


def _factor(x: Tensor) -> Factor:
    if not Formula.of(x):
        return Factor.of(x)
    keys = operands.expression_of(x)
    return keys if isinstance(keys, Factor) else operands.refuse()


def _on(mesh: DeviceMesh, x: Tensor, dtype: torch.dtype, ndim: int) -> DTensor:
    if not isinstance(x, DTensor):
        equality.note("matmul", [x], mesh)
    x = on_mesh(x, mesh).to(dtype)
    return x if x.ndim == ndim else x[(None,) * (ndim - x.ndim)]  # type: ignore[return-value]


def _scores(left: Tensor, right: Tensor) -> Tensor:
    dtype, ndim = attention.dtype_of_product(left), max(left.ndim, right.ndim)
    if not _are_queries_and_keys(left, right) or dtype != attention.dtype_of_product(right):
        raise Inexpressible
    mesh = operands.mesh_of([left, right])
    for x in (left, right):
        is_known = is_here(x) and not layout_of(x).is_pending if isinstance(x, DTensor) else type(x) is Tensor
        if not is_known or x.device.type not in (mesh.device_type, "meta") or (Deferred.of(x) and not Formula.of(x)):
            raise Inexpressible
    torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (_on(mesh, x, dtype, ndim) for x in (left, right))
    made: Tensor = _Product.apply(
        left, right, Product((_factor(left), _factor(right)), dtype), _placements(left, right)
    )
    return made


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if min(left.ndim, right.ndim) < 2:
        raise Inexpressible
    return attention.weighted(left, right) if has_scores(left) else _scores(left, right)


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    return _matmul(left, right) if left.ndim == right.ndim == 3 and len(left) == len(right) else operands.refuse()


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    shape = (*batch1.shape[:-1], *batch2.shape[-1:])
    fits = broadcasts_to(input.shape, shape)
    if has_scores(batch1) or not fits or attention.dtype_of_product(input) != attention.dtype_of_product(batch1):
        raise Inexpressible
    product = _bmm(batch1, batch2)
    product, input = product if alpha == 1 else product * alpha, input.to(product.dtype)
    return product + (input if beta == 1 else input * beta) if beta else product


def _terms(equation: str, ndim: int) -> list[str]:
    """Those of two operands and of the result, with letters for an ellipsis. The first operand has `ndim` dims."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(chr(0x100 + n) for n in range(ndim - len(terms[0].replace("...", ""))))
    terms = [term.replace("...", spare) for term in terms]
    return terms if len(terms) == 3 and all(len({*term}) == len(term) for term in terms) else operands.refuse()


def _einsum(equation: Any, *given: Any) -> Tensor:
    """One that sums over one letter is a `matmul` between permutations."""
    tensors = tensors_in(*given)
    if not isinstance(equation, str) or len(tensors) != 2 or "->" not in equation:
        raise Inexpressible
    *terms, output = _terms(equation, tensors[0].ndim)
    own = [[x for x in one if x not in other] for one, other in (terms, terms[::-1])]
    summed = [x for x in terms[0] if x in terms[1] and x not in output]
    fits = [*map(len, terms)] == [x.ndim for x in tensors] and {*output} == {*"".join(terms)} - {*summed}
    if not fits or [*map(len, (*own, summed))] != [1, 1, 1]:
        raise Inexpressible
    # The weights go on the left, and otherwise the operand that gives the result its rows.
    left, right = sorted((0, 1), key=lambda n: (not has_scores(tensors[n]), output.index(own[n][0])))
    batch = [x for x in (terms[left] if has_scores(tensors[left]) else output) if x not in (*own[0], *own[1], *summed)]
    orders = {left: batch + own[left] + summed, right: batch + summed + own[right]}
    if not has_scores(tensors[left]) and min(tensors[n].shape[terms[n].index(own[n][0])] for n in orders) < views.LONG:
        raise Inexpressible
    result = _matmul(*(tensors[n].permute([*map(terms[n].index, order)]) for n, order in orders.items()))
    return result.permute([*map((batch + own[left] + own[right]).index, output)])


def multiply(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if function not in FUNCTIONS or "out" in kwargs or compiling.is_active() or dispatch.is_transforming():
        return NotImplemented
    given = tensors_in(*args, *kwargs.values())
    with hook.unhooked():
        if len(given) < 2 or min(given[-2].numel(), given[-1].numel()) < views.LONG:
            return NotImplemented
    if not (_scope.running.get() or any(map(has_scores, given))):
        return NotImplemented
    with suppress(Inexpressible):
        if function in _EINSUM:
            return _einsum(*args)
        if function in _BADDBMM:
            return _baddbmm(*args, **kwargs) if len(given) == 3 and "out_dtype" not in kwargs else NotImplemented
        if len(args) == len(given) == 2 and not kwargs:
            return (_bmm if function in _BMM else _matmul)(*args)
    return NotImplemented

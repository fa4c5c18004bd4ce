"""Batched linear algebra: PyTorch's own op runs on each rank's matrices, which must be whole."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from meshfold._torch import hook, spellings
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import layout_of, relayout
from meshfold.engine.dry_run import IDENTITY_MATRICES
from meshfold.engine.op import Native, Op, Operand, Saves, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.plan.rule import Rule, parse, term

ALONG = "batch dims cost nothing; matrix dims must be whole"
_SOLVE = "batch dims and the columns of the right-hand side cost nothing; other matrix dims must be whole"


class Batched(Op):
    """In `pattern`, `...` and `free` are free and all other names whole. `k` is the smaller of `m` and `n`."""

    def __init__(self, pattern: str, operands: Sequence[Operand], may_fail: bool, linear_in: int | None = None) -> None:
        self.terms, self.operands, self.may_fail, self.linear_in = parse(pattern), tuple(operands), may_fail, linear_in
        self.saves = Saves(*(range(len(side)) for side in self.terms))

    def rule(self, dtype: torch.dtype) -> Rule:
        words = {word for each in self.terms[0] for word in each}
        linear = set() if self.linear_in is None else {self.linear_in}
        whole = frozenset(word for word in words if word.isidentifier() and word != "free")
        sizes = {"k": min(self.operands[0].shape[-2:], default=0), "none": 0}
        return Rule(*self.terms, whole=whole, linear=frozenset(linear), sizes=sizes)


Arguments = Mapping[str, Any]


def _batched(
    names: str,
    parameters: str,
    pattern: str | Callable[[Arguments], str],
    may_fail: bool = False,
    linear_in: int | None = None,
    sample: str | None = "square",
    kind: type[Batched] = Batched,
) -> None:
    """`parameters` are those that may be positional, in order. The tensors among them are the pattern's operands."""

    def decide(*args: Operand | Any, **kwargs: Operand | Any) -> Op:
        given = dict(zip(parameters.split(), args, strict=False))
        own = parameters.split()[0]  # some call their first parameter `input`, and some `A`
        given |= {
            own if name in ("input", "A") and name not in parameters.split() else name: v for name, v in kwargs.items()
        }
        operands = [given[name] for name in parameters.split() if isinstance(given.get(name), Operand)]
        checks = may_fail or bool(given.get("check_errors"))
        return kind(pattern if isinstance(pattern, str) else pattern(given), operands, checks, linear_in)

    first, *others = names.split()
    sample = None if first.endswith("_ex") or first.startswith("_") else f"torch.OP({sample})"
    op(
        first,
        also=others,
        sends=sample and (_SOLVE if "rhs" in sample else ALONG),
        sample=sample,
        dry_run=IDENTITY_MATRICES,
    )(decide)


_SQUARE = "... n n -> ... n n"
_batched("linalg_cholesky cholesky", "input upper", _SQUARE, may_fail=True, sample="positive")
_batched("linalg_cholesky_ex", "input", f"{_SQUARE}, ...")
_batched("cholesky_inverse", "input upper", _SQUARE, may_fail=True)
_batched("linalg_inv inverse", "input", _SQUARE, may_fail=True)
_batched("linalg_inv_ex", "input", f"{_SQUARE}, ...")
_batched("linalg_matrix_exp matrix_exp", "input", _SQUARE)
_batched("linalg_det det logdet", "input", "... n n -> ...")
_batched("linalg_slogdet slogdet", "input", "... n n -> ..., ...")
_batched("linalg_eigh", "input UPLO", "... n n -> ... n, ... n n", may_fail=True, sample="positive")
_batched("linalg_eigvalsh", "input UPLO", "... n n -> ... n", may_fail=True, sample="positive")
_batched(
    "_linalg_eigh",
    "input UPLO compute_v",
    lambda given: f"... n n -> ... n, {'... n n' if given.get('compute_v', True) else 'none'}",
    may_fail=True,
)
_batched("linalg_eig", "input", "... n n -> ... n, ... n n", may_fail=True, sample="square.detach()")
_batched("linalg_eigvals", "input", "... n n -> ... n", may_fail=True)
_batched("linalg_ldl_factor", "input", f"{_SQUARE}, ... n", may_fail=True)
_batched("linalg_ldl_factor_ex", "input", f"{_SQUARE}, ... n, ...")
_batched("linalg_lu_factor", "input", "... m n -> ... m n, ... k", may_fail=True)
_batched("linalg_lu_factor_ex", "input", "... m n -> ... m n, ... k, ...")
_batched("geqrf", "input", "... m n -> ... m n, ... k")
_batched("linalg_householder_product orgqr", "input tau input2", "... m n, ... r -> ... m n", sample="square, tau")
_PLU = "... m n -> {}, ... m k, ... k n"
_batched("linalg_lu", "input", lambda given: _PLU.format("... m m" if given.get("pivot", True) else "none"))


def _unpacked(given: Arguments) -> str:
    pivots, data = given.get("unpack_pivots", True), given.get("unpack_data", True)
    return f"... m n, ... r -> {'... m m' if pivots else 'none'}, {'... m k, ... k n' if data else 'none, none'}"


_batched("lu_unpack", "LU_data LU_pivots unpack_data unpack_pivots", _unpacked, sample="square, pivots")


def _pseudoinverse(given: Arguments) -> str:
    tolerances = sum(isinstance(given.get(name), Operand) for name in ("rcond", "atol", "rtol"))
    return f"... m n{', ...' * tolerances} -> ... n m"


_batched("linalg_pinv pinverse", "input rcond hermitian atol rtol", _pseudoinverse, may_fail=True)


def _right_hand_side(given: Arguments) -> str:
    return "... n free" if given.get("left", True) else "... free n"


def _solve(given: Arguments) -> str:
    a, b = given["A"], given["B"]
    side = "... n" if b.ndim == 1 or b.shape == a.shape[:-1] else _right_hand_side(given)
    return f"... n n, {side} -> {side}"


class _Solve(Batched):
    def native(self, call: Native, inputs: Tensors) -> Tensors:
        """PyTorch tells vectors from matrices by their sizes, which on a shard may match by chance."""
        a, b = inputs
        return super().native(call, [a, b.unsqueeze(0) if "free" in self.terms[0][1] and b.ndim == a.ndim - 1 else b])


def _solve_with_info(given: Arguments, factors: bool = False) -> str:
    """`info` and the factors have only the batch dims of the matrices."""
    batch = given["A"].shape[:-2]
    extent = torch.broadcast_shapes(batch, given["B"].shape[:-2]) if "free" in _solve(given) else batch
    info = (f"...{distance}" if batch[-distance] == extent[-distance] else "1" for distance in range(len(batch), 0, -1))
    own = " ".join(info)
    return f"{_solve(given)}, {own} n n, {own} n, {own}" if factors else f"{_solve(given)}, {own}"


def _with_factors(name: str, parameters: str, factors: str, sample: str, may_fail: bool = False) -> None:
    def pattern(given: Arguments) -> str:
        return f"{factors}, {_right_hand_side(given)} -> {_right_hand_side(given)}"

    _batched(name, parameters, pattern, may_fail, factors.count(",") + 1, sample)


_batched("linalg_solve", "A B", _solve, may_fail=True, linear_in=1, kind=_Solve, sample="square, rhs")
_batched("linalg_solve_ex", "A B", _solve_with_info, kind=_Solve)
_batched("_linalg_solve_ex", "A B", partial(_solve_with_info, factors=True), kind=_Solve)
_with_factors("linalg_solve_triangular", "input B", "... n n", "square, rhs, upper=True")
_with_factors("linalg_lu_solve", "LU pivots B", "... n n, ... n", "square, pivots, rhs", may_fail=True)
_with_factors("linalg_ldl_solve", "LD pivots B", "... n n, ... n", "square, pivots, rhs", may_fail=True)
_with_factors("ormqr", "input input2 input3 left", "... n m, ... r", "square, tau, rhs")
_SIDE = "... n free"
_batched("cholesky_solve", "input input2", f"{_SIDE}, ... n n -> {_SIDE}", linear_in=0, sample="rhs, square")
_batched("triangular_solve", "input A", f"{_SIDE}, ... n n -> {_SIDE}, ... n n", sample="rhs, square")
_LU = f"{_SIDE}, ... n n, ... n -> {_SIDE}"
_batched("lu_solve", "input LU_data LU_pivots", _LU, may_fail=True, sample="rhs, square, pivots")


def _with_lu(name: str, results: str) -> None:
    """PyTorch factors the transpose of a contiguous matrix, and its backward counts on that: shards must lie alike."""

    def laid_out(x: torch.Tensor, is_contiguous: bool) -> Any:
        return spellings.method(name)(x.contiguous() if is_contiguous else x.mT.contiguous().mT)

    def steps(input: torch.Tensor) -> Any:
        return calls.by_name(f"{name}_of_known_strides", laid_out, input, input.is_contiguous())

    _batched(f"{name}_of_known_strides", "input", f"... n n -> {results}, ... n n, ... n")
    op(name)(Recipe(steps))


_with_lu("_linalg_det", "...")
_with_lu("_linalg_slogdet", "..., ...")


@op("_linalg_check_errors")
@Recipe
def _check_errors(info: DTensor, api_name: str, *, is_matrix: bool) -> None:
    """Every rank looks at all codes, so all raise, and name the same matrix."""
    with hook.unhooked():
        codes = relayout(info, layout_of(info).replicated()).to_local()
    spellings.method("_linalg_check_errors")(codes, api_name, is_matrix=is_matrix)


@op("linalg_cross", sends="other dims cost nothing; the vectors must be whole", sample="torch.OP(x, ties, dim=0)")
class Cross(Batched):
    def __init__(self, input: Operand, other: Operand, dim: int = -1) -> None:
        same = " ".join(term(input.ndim, {input.dim(dim): "n"}))
        super().__init__(f"{same}, {same} -> {same}", [input, other], may_fail=False)
        self.dim = dim

    def native(self, call: Native, inputs: Tensors) -> Tensors:
        return [torch.cross(inputs[0], inputs[1], self.dim)]  # on a shard, another dim may have size 3


@op("cross")
def _cross(input: Operand, other: Operand, dim: int | None = None) -> Op:
    return Cross(input, other, input.shape.index(3) if dim is None else dim)

"""qr, svd and svdvals. Tall matrices sharded by rows send only a small triangle each (TSQR)."""

from dataclasses import replace

import torch
from torch import Tensor

from meshfold.dtensor import calls
from meshfold.engine.dry_run import IDENTITY_MATRICES
from meshfold.engine.op import Gradients, Op, Operand, Saved, Tensors
from meshfold.engine.registry import Recipe, op
from meshfold.mesh.constants import constant
from meshfold.mesh.plan.context import RankContext
from meshfold.mesh.plan.rule import Rule
from meshfold.ops.linalg.batched import Batched

_ALONG = "batch dims cost nothing; the rows of a tall matrix send a small triangle; anything else must be whole"


def _tall_qr(context: RankContext, x: Tensor, needs_q: bool) -> tuple[Tensor | None, Tensor]:
    """The first n rows travel as they are, and all others as their R, which keeps the signs of one process."""
    n, group, shards = x.shape[-1], context.group(), context.held_by_group(x.ndim - 2)
    firsts = [[row for run in held.runs for row in range(run.start, min(run.stop, n))] for held in shards]
    heights = [len(first) + min(n, held.size - len(first)) for first, held in zip(firsts, shards, strict=True)]
    top = len(firsts[group.rank])
    local_q, local_r = torch.linalg.qr(x[..., top:, :], "reduced" if needs_q else "r")
    padding = x.new_zeros((*x.shape[:-2], max(heights) - heights[group.rank], n))
    everyone = group.gather(torch.cat([x[..., :top, :], local_r, padding], -2))
    stacked = torch.cat([piece[..., :height, :] for piece, height in zip(everyone, heights, strict=True)], -2)

    ranking = [
        row for first, height in zip(firsts, heights, strict=True) for row in (*first, *[n] * (height - len(first)))
    ]
    order = constant(ranking, x.device).argsort(stable=True)
    q, r = torch.linalg.qr(stacked[..., order, :], "reduced" if needs_q else "r")
    if not needs_q:
        return None, r
    own = q[..., order.argsort().narrow(0, sum(heights[: group.rank]), heights[group.rank]), :]
    return torch.cat([own[..., :top, :], local_q @ own[..., top:, :]], -2), r


class _Tall(Batched):
    def __init__(self, input: Operand, outputs: str, may_fail: bool) -> None:
        super().__init__(f"... m n -> {outputs}", [input], may_fail)
        self.input, self.saves = input, self.saves._replace(inputs=())

    def rule(self, dtype: torch.dtype) -> Rule:
        state_bytes = self.input.shape[-1] * self.input.dtype.itemsize
        return replace(super().rule(dtype), folded=frozenset("m"), whole=frozenset("n"), state_bytes=state_bytes)


class TallQr(_Tall):
    def __init__(self, input: Operand, needs_q: bool) -> None:
        super().__init__(input, f"{'... m k' if needs_q else 'none'}, ... k n", may_fail=False)
        self.needs_q = needs_q

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        q, r = _tall_qr(context, inputs[0], self.needs_q)
        return r.new_empty(0) if q is None else q, r

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        if not self.needs_q:
            raise RuntimeError("linalg.qr with mode='r' has no derivative, since that needs Q; use mode='reduced'")
        q, r, (of_q, of_r) = saved.outputs[0], saved.outputs[1], gradients
        small = torch.zeros_like(r) if of_r is None else of_r @ r.mH
        small = small if of_q is None else small - context.total(q.mH @ of_q)
        hermitian = small.triu(1) + small.triu(1).mH + torch.diag_embed(small.diagonal(0, -2, -1).real)
        combined = q @ hermitian if of_q is None else q @ hermitian + of_q
        return [torch.linalg.solve_triangular(r.mH, combined, upper=False, left=False)]


class TallSvd(_Tall):
    """The outputs U, S and Vh, in the given `order`. With `transposed`, V stands for Vh."""

    def __init__(self, input: Operand, order: tuple[int, int, int] = (0, 1, 2), transposed: bool = False) -> None:
        terms = "... m k", "... k", "... n k" if transposed else "... k n"
        super().__init__(input, ", ".join(terms[n] for n in order), may_fail=True)
        self.order, self.transposed = order, transposed

    def forward(self, context: RankContext, *inputs: Tensor) -> Tensors:
        q, r = _tall_qr(context, inputs[0], needs_q=len(context.dtypes) > 1 or self.input.needs_gradient)
        if q is None:
            return [torch.linalg.svdvals(r)]
        u, s, vh = torch.linalg.svd(r)
        return [(q @ u, s, vh.mH.resolve_conj() if self.transposed else vh)[n] for n in self.order]

    def backward(self, context: RankContext, saved: Saved, *gradients: Tensor | None) -> Gradients:
        u, s, vh = (saved.outputs[self.order.index(n)] for n in range(3))
        of_u, of_s, of_vh = (gradients[self.order.index(n)] for n in range(3))
        if self.transposed:
            vh, of_vh = vh.mH, None if of_vh is None else of_vh.mH
        row, column = s.unsqueeze(-2), s.unsqueeze(-1)
        gaps = (row.square() - column.square()) + torch.eye(s.shape[-1], dtype=s.dtype, device=s.device)
        small = torch.diag_embed(torch.zeros_like(s) if of_s is None else of_s).to(u.dtype)
        inside = torch.zeros_like(small) if of_u is None else context.total(u.mH @ of_u)
        turn = torch.zeros_like(small) if of_vh is None else vh @ of_vh.mH
        drift = inside.diagonal(0, -2, -1), -turn.diagonal(0, -2, -1)
        if u.is_complex() and not torch.allclose(2 * drift[0].imag, 2 * drift[1].imag, rtol=1e-2, atol=1e-2):
            raise RuntimeError("svd has no derivative here: the loss depends on the phase of the singular vectors")
        if of_vh is not None:
            small = small + column * (turn - turn.mH) / gaps
        if of_u is None:
            return [u @ (small @ vh)]
        turn = inside - inside.mH
        phases = torch.diag_embed(turn.diagonal(0, -2, -1) / (2 * s))
        return [(u @ (small + turn * row / gaps + phases - inside / row) + of_u / row) @ vh]


def _is_tall(input: Operand) -> bool:
    return input.shape[-2] > input.shape[-1] > 0


@op("linalg_qr", sends=_ALONG, sample="torch.OP(tall)", dry_run=IDENTITY_MATRICES)
def _qr(input: Operand, mode: str = "reduced") -> Op:
    if mode != "complete" and _is_tall(input):
        return TallQr(input, needs_q=mode == "reduced")
    outputs = {"reduced": "... m k, ... k n", "complete": "... m m, ... m n", "r": "none, ... k n"}
    return Batched(f"... m n -> {outputs[mode]}", [input], may_fail=False)


@op("linalg_svd", sends=_ALONG, sample="torch.OP(tall, full_matrices=False)", dry_run=IDENTITY_MATRICES)
def _svd(input: Operand, full_matrices: bool = True, driver: str | None = None) -> Op:
    if not full_matrices and _is_tall(input):
        return TallSvd(input)
    return Batched(
        "... m n -> " + ("... m m, ... k, ... n n" if full_matrices else "... m k, ... k, ... k n"), [input], True
    )


@op("linalg_svdvals", sends=_ALONG, sample="torch.OP(tall)", dry_run=IDENTITY_MATRICES)
def _svdvals(input: Operand, driver: str | None = None) -> Op:
    return TallSvd(input, order=(1, 0, 2)) if _is_tall(input) else Batched("... m n -> ... k", [input], may_fail=True)


def _values_alone(input: Tensor, *args: object, driver: str | None = None, **named: object) -> Tensors:
    values = calls.by_name("linalg_svdvals", torch.linalg.svdvals, input)
    return input.new_empty(0), values, input.new_empty(0)


@op("_linalg_svd", dry_run=IDENTITY_MATRICES)
def _inner_svd(
    input: Operand, full_matrices: bool = False, compute_uv: bool = True, driver: str | None = None
) -> Op | Recipe:
    return _svd(input, full_matrices) if compute_uv else Recipe(_values_alone)


@op("svd", dry_run=IDENTITY_MATRICES)
def _legacy_svd(input: Operand, some: bool = True, compute_uv: bool = True) -> Op:
    if not (some and compute_uv):
        return Batched("... m n -> ... m m, ... k, ... n n", [input], may_fail=True)
    return (
        TallSvd(input, transposed=True)
        if _is_tall(input)
        else Batched("... m n -> ... m k, ... k, ... n k", [input], True)
    )


@op("qr", dry_run=IDENTITY_MATRICES)
def _legacy_qr(input: Operand, some: bool = True) -> Op:
    return _qr(input, "reduced" if some else "complete")

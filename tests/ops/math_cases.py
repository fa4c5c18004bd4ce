"""The math ops as a table, in the form of `core_cases`."""

import torch
import torch.nn.functional as F
from core_cases import Case, cube, specials, ties
from support import INF, NAN, leaf

linalg = torch.linalg


def with_zeros(n):
    x = 1 + torch.randn(3, n, dtype=torch.float64) / n
    x[0, 1] = x[1, 0] = x[1, -1] = 0
    return [x.requires_grad_()]


def holes(n):
    x = torch.randint(0, 4, (3, n)).double()
    x[0, n // 2] = x[1, 0] = x[1, -1] = NAN
    return [x.requires_grad_()]


def masked(n):
    x = torch.randn(2, n, dtype=torch.float64)
    x[0, 1:-1] = -INF
    return [x.requires_grad_()]


def values_of(build):
    return lambda n: [x.detach() for x in build(n)]


def scaled(n):
    return [leaf(3, n, 2), leaf(n, 2), leaf(n, 2)]


def channels(n):
    return [leaf(2, n, 6), leaf(6), leaf(6)]


def tracked(n):
    return [*channels(n), torch.randn(6, dtype=torch.float64), torch.rand(6, dtype=torch.float64)]


def tall(n):
    return [leaf(2, n, 2)]


MATH = {
    "prod": Case(lambda x: x.prod(1), with_zeros),
    "prod_all": Case(torch.prod, values_of(cube)),
    "nansum": Case(lambda x: x.nansum(1), holes, forward=0),
    "any": Case(lambda x: x.any(1), values_of(ties)),
    "all": Case(lambda x: x.all((0, 1), keepdim=True), values_of(with_zeros)),
    **{f"norm_{p}": Case(lambda x, p=p: linalg.vector_norm(x, p, 1), with_zeros, forward=0) for p in (0, 1)},
    **{f"norm_{p}": Case(lambda x, p=p: linalg.vector_norm(x, p, 1), with_zeros) for p in (2, 3, 0.5)},
    "norm_negative": Case(lambda x: linalg.vector_norm(x, -1.5), cube),
    "norm_inf": Case(lambda x: x.norm(INF, 1), ties, backward=1),
    "norm_minus_inf": Case(lambda x: linalg.norm(x, -INF, 1), holes, backward=1),
    "frobenius": Case(lambda x: linalg.matrix_norm(x), cube),
    "powsum": Case(lambda x: linalg._powsum(x, 3, 1), values_of(cube), forward=0),
    "cumsum": Case(lambda x: x.cumsum(1), cube, backward=1),
    "cumprod": Case(lambda x: x.cumprod(1), with_zeros, backward=1),
    "logcumsumexp": Case(lambda x: x.logcumsumexp(1), cube, backward=1),
    "logcumsumexp_masked": Case(lambda x: x.logcumsumexp(1), masked, backward=1),
    "cummax": Case(lambda x: x.cummax(1), ties, forward=2, backward=1),
    "cummin_specials": Case(lambda x: x.cummin(1), specials, forward=2, backward=1),
    "median": Case(lambda x: x.median(1), holes, forward=11),
    "nanmedian": Case(lambda x: x.nanmedian(1, keepdim=True), holes, forward=11),
    "median_all": Case(torch.median, ties, forward=10, backward=1),
    "nanmedian_all": Case(torch.nanmedian, holes, forward=10, backward=1),
    "kthvalue": Case(lambda x: x.kthvalue(2, 1), cube, forward=10),
    "kthvalue_specials": Case(lambda x: x.kthvalue(x.shape[1], 1).values, values_of(specials), forward=10),
    "mode": Case(lambda x: x.mode(1).values, values_of(ties), forward=4),
    "histc": Case(lambda x: torch.histc(x, 5), values_of(cube), forward=2),
    "histc_range": Case(lambda x: torch.histc(x, 3, -1, 1), values_of(specials), forward=0),
    "layer_norm": Case(lambda x, w, b: F.layer_norm(x, w.shape, w, b), scaled, backward=1),
    "layer_norm_plain": Case(lambda x: F.layer_norm(x, x.shape[1:]), cube, backward=1),
    "rms_norm": Case(lambda x, w: F.rms_norm(x, w.shape, w), lambda n: scaled(n)[:2], backward=1),
    "group_norm": Case(lambda x, w, b: F.group_norm(x.mT, 2, w, b), channels, backward=1),
    "batch_norm": Case(lambda x, w, b, *running: F.batch_norm(x.mT, *running, w, b, True), tracked, backward=1),
    "batch_norm_frozen": Case(lambda x, w, b, *running: F.batch_norm(x.mT, *running, w, b), tracked, forward=0),
    "instance_norm": Case(lambda x, w, b, *running: F.instance_norm(x.mT, *running, w, b), tracked, backward=1),
    "tril": Case(lambda x: x.tril(-1), cube, forward=0),
    "triu": Case(lambda x: x.triu(2), lambda n: [leaf(4, n)], forward=0),
    "diagonal": Case(lambda x: x.diagonal(1), cube),
    "diagonal_square": Case(torch.diag, lambda n: [leaf(n, n)], forward=0),
    "diag_embed": Case(torch.diag_embed, lambda n: [leaf(2, n)], forward=0),
    "qr": Case(linalg.qr, tall, backward=1),
    "svd": Case(lambda x: linalg.svd(x, full_matrices=False), tall, backward=1),
    "svdvals": Case(linalg.svdvals, tall),
}

"""The core ops as a table. A case builds its arguments for a length `n` of dim 1, the dim that it works along."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import INF, NAN, leaf


class Case(NamedTuple):
    call: Callable
    build: Callable
    forward: int = 1  # collectives, when dim 1 is sharded
    backward: int = 0


def cube(n):
    return [leaf(3, n, 2)]


def ties(n):
    return [torch.randint(0, 2, (3, n, 2)).double().requires_grad_()]


def specials(n):
    x = torch.randn(7, n, dtype=torch.float64)
    x[0, n // 2] = x[1, 0] = x[1, -1] = NAN
    x[2], x[3, : n // 2 + 1], x[4, -1], x[5] = -INF, -INF, INF, INF
    return [x.requires_grad_()]


def labelled(n):
    labels = torch.randint(0, n, (5,))
    labels[1] = -100
    return [leaf(5, n), labels]


def weighted(n):
    return [*labelled(n), torch.rand(n, dtype=torch.float64) + 0.5]


def image_labelled(n):
    return [leaf(2, n, 3, 2), torch.randint(-1, n, (2, 3, 2)), torch.rand(n, dtype=torch.float64)]


def soft(n):
    return [leaf(3, n, 2), torch.rand(3, n, 2, dtype=torch.float64).requires_grad_(), leaf(n)]


def indexed(n):
    return [leaf(3, n, 2), torch.randint(0, n, (3, 4, 2))]


def cross_entropy(**options):
    return lambda *tensors: F.cross_entropy(*tensors, **options)


CORE = {
    "sum": Case(lambda x: x.sum(1), cube, forward=0),
    "sum_all": Case(torch.sum, cube, forward=0),
    "sum_cast": Case(lambda x: x.sum((0, 1), keepdim=True, dtype=torch.float32), cube, forward=0),
    "mean": Case(lambda x: x.mean((-2, -1)), cube, forward=0),
    "mean_all": Case(torch.mean, cube, forward=0),
    "amax": Case(lambda x: x.amax(1), ties, backward=1),
    "amin_dims": Case(lambda x: x.amin((0, 1), True), ties, backward=1),
    "amax_specials": Case(lambda x: x.amax(1), specials, backward=1),
    "max_all": Case(torch.max, ties, backward=1),
    "min_all_specials": Case(torch.min, specials, backward=1),
    "var": Case(lambda x: x.var(1), cube),
    "var_biased_all": Case(lambda x: x.var(False), cube),
    "std": Case(lambda x: x.std((1, 2), correction=0.5, keepdim=True), cube),
    "std_constant": Case(lambda x: x.std(1), lambda n: [torch.full((2, n), 0.1, dtype=torch.float64).requires_grad_()]),
    "var_mean": Case(lambda x: torch.var_mean(x, 1, correction=0), cube),
    "std_mean": Case(lambda x: torch.std_mean(x, 1, True, True), cube),
    "mean_of_var_mean": Case(lambda x: torch.var_mean(x, 1)[1], cube),
    "logsumexp": Case(lambda x: x.logsumexp((0, 1)), cube),
    "logsumexp_specials": Case(lambda x: x.logsumexp(1, keepdim=True), specials),
    "softmax": Case(lambda x: x.softmax(1), cube, backward=1),
    "softmax_specials": Case(lambda x: x.softmax(-1), specials, backward=1),
    "log_softmax": Case(lambda x: x.log_softmax(1), cube, backward=1),
    "log_softmax_specials": Case(lambda x: x.log_softmax(1), specials, backward=1),
    "safe_softmax": Case(lambda x: torch._safe_softmax(x, 1), specials, backward=1),
    "argmax": Case(lambda x: x.argmax(1), ties),
    "argmax_flat": Case(lambda x: x.argmax(keepdim=True), ties),
    "argmin_specials": Case(lambda x: x.argmin(1), specials),
    "max_dim": Case(lambda x: x.max(1), ties),
    "min_dim_specials": Case(lambda x: x.min(1, keepdim=True), specials),
    "topk": Case(lambda x: x.topk(3, 1), cube),
    "topk_smallest": Case(lambda x: x.topk(2, 1, largest=False), cube),
    "gather": Case(lambda x, index: x.gather(1, index), indexed),
    "gather_cropped": Case(lambda x, index: x.gather(1, index), lambda n: [leaf(5, n), torch.randint(0, n, (3, 2))]),
    "nll_loss": Case(F.nll_loss, weighted),
    "nll_loss_image": Case(lambda *a: F.nll_loss(*a, ignore_index=-1, reduction="none"), image_labelled),
    "cross_entropy": Case(F.cross_entropy, labelled),
    "cross_entropy_sum": Case(cross_entropy(reduction="sum", label_smoothing=0.2), labelled),
    "cross_entropy_weighted": Case(cross_entropy(label_smoothing=0.1), weighted),
    "cross_entropy_image": Case(cross_entropy(ignore_index=-1, reduction="none", label_smoothing=0.3), image_labelled),
    "cross_entropy_all_ignored": Case(F.cross_entropy, lambda n: [leaf(3, n), torch.full((3,), -100)]),
    "cross_entropy_soft": Case(cross_entropy(label_smoothing=0.1), soft),
    "cross_entropy_soft_rows": Case(cross_entropy(reduction="none"), lambda n: soft(n)[:2]),
}

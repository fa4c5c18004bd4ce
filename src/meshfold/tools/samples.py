"""A sample call of each op, for `meshfold verify`. Calls are kept as code, so that a failure can print them."""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold.tools.trial import Trial


def _tensors() -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    square = normal(3, 2, 2) + 2 * torch.eye(2)
    positive = square @ square.mT
    return {
        "x": normal(3, 5),
        "ties": normal(3, 5).sign(),
        "row": normal(5),
        "labels": torch.tensor([4, -100, 0]),
        "index": torch.tensor([[4, 0], [1, 1], [2, 3]]),
        "diagonal": normal(3),
        "image": normal(2, 6, 5),
        "scale": normal(6),
        "running": normal(6).exp(),
        "tall": normal(9, 2),
        "square": square,
        "positive": positive,
        "rhs": normal(3, 2, 5),
        "tau": normal(3, 2),
        "pivots": torch.tensor([[1, 2]] * 3, dtype=torch.int32),
    }


def _each(names: str, arguments: str, namespace: str = "torch") -> dict[str, str]:
    return {name: f"{namespace}.{name}({arguments})" for name in names.split()}


CALLS = {
    **_each("sum nansum mean prod var std var_mean std_mean logsumexp softmax log_softmax _safe_softmax", "x, 1"),
    **_each("cumsum cumprod logcumsumexp tril triu diag diagonal diagonal_copy diag_embed", "x, 1"),
    **_each("amax amin max min argmax argmin cummax cummin median nanmedian", "ties, 1"),
    **_each("any all", "ties > 0, 1"),
    **_each("topk kthvalue", "x, 2"),
    **_each("sort argsort", "ties, stable=True"),
    **_each("norm linalg.norm linalg.vector_norm linalg._powsum", "x, 3, 1"),
    **_each("_foreach_norm _foreach_powsum _foreach_max", "[x, row]"),
    **_each("cross_entropy nll_loss", "x, labels", "F"),
    **_each("layer_norm rms_norm", "x, row.shape, row", "F"),
    **_each("linalg.matrix_norm linalg.qr linalg.svdvals", "tall"),
    **_each("linalg.cholesky linalg.eigh linalg.eigvalsh", "positive"),
    **_each("linalg.inv linalg.det linalg.slogdet linalg.matrix_exp linalg.pinv cholesky_inverse", "square"),
    **_each("linalg.eigvals linalg.lu linalg.lu_factor linalg.ldl_factor geqrf", "square"),
    **_each("linalg.lu_solve linalg.ldl_solve", "square, pivots, rhs"),
    **_each("cholesky_solve triangular_solve", "rhs, square"),
    "lu_solve": "torch.lu_solve(rhs, square, pivots)",
    "lu_unpack": "torch.lu_unpack(square, pivots)",
    "linalg.eig": "torch.linalg.eig(square.detach())",
    "linalg.svd": "torch.linalg.svd(tall, full_matrices=False)",
    "linalg.solve": "torch.linalg.solve(square, rhs)",
    "linalg.solve_triangular": "torch.linalg.solve_triangular(square, rhs, upper=True)",
    "linalg.householder_product": "torch.linalg.householder_product(square, tau)",
    "linalg.cross": "torch.linalg.cross(x, ties, dim=0)",
    "ormqr": "torch.ormqr(square, tau, rhs)",
    "mode": "torch.mode(ties.detach()).values",
    "histc": "torch.histc(x, 4)",
    "gather": "torch.gather(x, 1, index)",
    "diagonal_scatter": "torch.diagonal_scatter(x, diagonal)",
    "group_norm": "F.group_norm(image, 2, scale)",
    "batch_norm": "F.batch_norm(image, scale, running, training=True)",
    "instance_norm": "F.instance_norm(image, scale, running)",
}


def sample(name: str) -> tuple[Trial, str]:
    """A trial of the op, and the code of its function."""
    tensors = _tensors()
    used = list(dict.fromkeys(word for word in re.findall(r"(?<![.\w])\w+", CALLS[name]) if word in tensors))
    code = f"lambda {', '.join(used)}: {CALLS[name]}"
    function: Callable[..., Any] = eval(code, {"torch": torch, "F": F})
    return Trial(function, [tensors[word] for word in used]), code

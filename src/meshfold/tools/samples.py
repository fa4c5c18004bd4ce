"""A sample call of each op, for `meshfold verify`. Calls are kept as code, so that a failure can print them."""

import re
import sys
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
        "pairs": normal(3, 6),
        "picture": normal(2, 2, 5, 3),
        "volume": normal(1, 2, 5, 2, 2),
        "filter1": normal(4, 3, 2),
        "spreader": normal(6, 2, 3),
        "draws2": normal(2, 2, 2).sigmoid(),
        "draws3": normal(1, 2, 3).sigmoid(),
        "filter2": normal(2, 2, 2, 2),
        "filter3": normal(2, 1, 2, 1, 1),
        "grid": normal(2, 3, 2, 2),
        "experts": normal(2, 5, 6),
        "tall": normal(9, 2),
        "square": square,
        "positive": positive,
        "rhs": normal(3, 2, 5),
        "tau": normal(3, 2),
        "updates": normal(3, 2),
        "columns": torch.tensor([4, 1]),
        "counted": torch.tensor([4, 1, 1, 0, 4]),
        "chances": normal(3, 5).sigmoid(),
        "certain": torch.eye(3, 5),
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
    **_each("chunk split tensor_split repeat_interleave", "x, 2, 1"),
    **_each("hsplit vsplit dsplit", "image, [1]"),
    "split_with_sizes": "torch.split_with_sizes(x, [1, 4], 1)",
    "slice_scatter": "torch.slice_scatter(pairs, x, 1, 1)",
    "cat": "torch.cat([x, pairs], 1)",
    "glu": "F.glu(pairs)",
    "kl_div": "F.kl_div(x, row.exp(), reduction='batchmean')",
    **_each("narrow narrow_copy", "x, 1, 1, 2"),
    **_each("select roll", "x, 1, 1"),
    **_each("unbind", "x, 1"),
    **_each("flip", "x, [0, 1]"),
    **_each("quantile nanquantile", "x, 0.3, 1"),
    **_each("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits", "x, ties", "F"),
    **_each("soft_margin_loss poisson_nll_loss hinge_embedding_loss", "x, ties.detach()", "F"),
    "margin_ranking_loss": "F.margin_ranking_loss(x, chances, (x.detach() > 0).to(x.dtype) * 2 - 1)",
    **_each("trace msort diff", "x"),
    **_each("hstack vstack dstack column_stack", "[x, ties]"),
    "nanmean": "torch.nanmean(x, 1)",
    "cosine_similarity": "F.cosine_similarity(x, chances)",
    "cosine_embedding_loss": "F.cosine_embedding_loss(x, chances, diagonal.detach().sign(), margin=-0.5)",
    **_each("scatter scatter_add", "x, 1, index, updates"),
    **_each("index_add index_copy", "x, 1, columns, updates"),
    "scatter_reduce": "torch.scatter_reduce(x, 1, index, updates, 'amax')",
    "index_select": "torch.index_select(x, 1, columns)",
    "index_fill": "torch.index_fill(x, 1, columns, 7)",
    "index_put": "torch.index_put(row, (index,), updates, accumulate=True)",
    "take_along_dim": "torch.take_along_dim(x, index, 1)",
    "select_scatter": "torch.select_scatter(x, row, 0, 1)",
    "binary_cross_entropy": "F.binary_cross_entropy(chances, chances.detach() / 2)",
    "bincount": "torch.bincount(counted, row.detach())",
    "multinomial": "torch.multinomial(certain, 2, replacement=True)",
    "pad": "F.pad(x, (2, 1, 0, -1), value=3)",
    "view": "x.view(-1)",
    "reshape": "x.reshape(x.shape[::-1])",
    "flatten": "image.flatten(0, 1)",
    "unflatten": "pairs.unflatten(1, (2, -1))",
    "conv1d": "F.conv1d(image, filter1, groups=2, padding=1)",
    "conv_transpose1d": "F.conv_transpose1d(image, spreader, stride=2)",
    **_each("conv2d conv_transpose2d", "picture, filter2, stride=2, padding=1"),
    **_each("conv3d conv_transpose3d", "volume, filter3, groups=2"),
    "convolution": "torch.convolution(picture, filter2, None, [1], [1], [2], False, [0], 1)",
    **{
        name: call
        for axes, input in enumerate(["image", "picture", "volume"], 1)
        for name, call in (
            _each(f"avg_pool{axes}d max_pool{axes}d", f"{input}, 2, 1, 1", "F")
            | _each(f"adaptive_avg_pool{axes}d adaptive_max_pool{axes}d", f"{input}, 2", "F")
        ).items()
    },
    "fractional_max_pool2d": "F.fractional_max_pool2d(picture, 2, (3, 2), _random_samples=draws2.detach())",
    "fractional_max_pool3d": "F.fractional_max_pool3d(volume, 1, (3, 1, 1), _random_samples=draws3.detach())",
    "max_unpool2d": "F.max_unpool2d(*F.max_pool2d(picture, 2, return_indices=True), 2, output_size=picture.shape)",
    "max_unpool3d": "F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2, output_size=volume.shape)",
    "interpolate": "F.interpolate(picture, scale_factor=1.5, mode='bicubic')",
    "grid_sample": "F.grid_sample(picture, grid, align_corners=False)",
    "ops.rms_norm": "meshfold.ops.rms_norm(x, row)",
    "ops.add_rms_norm": "meshfold.ops.add_rms_norm(x, ties, row)",
    "ops.rotary_mul": "meshfold.ops.rotary_mul(pairs, scale, running)",
    "ops.swiglu": "meshfold.ops.swiglu(pairs)",
    "ops.cross_entropy": "meshfold.ops.cross_entropy(x, labels, z_loss=0.1, return_aux=True)",
    "ops.grouped_matmul_add_": "meshfold.ops.grouped_matmul_add_(experts.clone(), x, pairs, [1, len(x)])",
}


def sample(name: str) -> tuple[Trial, str]:
    """A trial of the op, and the code of its function."""
    tensors = _tensors()
    used = list(dict.fromkeys(word for word in re.findall(r"(?<![.\w])\w+", CALLS[name]) if word in tensors))
    code = f"lambda {', '.join(used)}: {CALLS[name]}"
    function: Callable[..., Any] = eval(code, {"torch": torch, "F": F, "meshfold": sys.modules["meshfold"]})
    return Trial(function, [tensors[word] for word in used]), code

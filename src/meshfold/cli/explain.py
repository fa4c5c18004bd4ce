"""Show what an op would send on a mesh that you need not have, beside stock DTensor."""

import argparse
import difflib
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from meshfold import ops
from meshfold.cli.options import positive
from meshfold.tools.explain import check_shape, explain


def _each(names: str, call: str) -> dict[str, str]:
    return {name: call.replace("OP", name) for name in names.split()}


# `dim` is the dim to work along. `labels`, `weight` and `filters` are made to fit `x`.
_CALLS = {
    **_each("sum nansum mean prod var std var_mean std_mean logsumexp softmax log_softmax", "torch.OP(x, dim)"),
    **_each("amax amin max min argmax argmin median nanmedian sort argsort", "torch.OP(x, dim)"),
    **_each("cumsum cumprod logcumsumexp cummax cummin", "torch.OP(x, dim)"),
    **_each("topk kthvalue", "torch.OP(x, min(50, x.shape[dim]), dim)"),
    **_each("quantile nanquantile", "torch.OP(x, 0.9, dim)"),
    **_each("chunk repeat_interleave", "torch.OP(x, 2, dim)"),
    **_each("cross_entropy nll_loss", "F.OP(x, labels)"),
    **_each("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits", "F.OP(x, x.detach())"),
    **_each("layer_norm rms_norm", "F.OP(x, weight.shape, weight)"),
    **_each("max_pool2d avg_pool2d", "F.OP(x, 3, 2, 1)"),
    "norm": "torch.linalg.vector_norm(x, 2, dim)",
    "glu": "F.glu(x, dim)",
    "flip": "torch.flip(x, [dim])",
    "batch_norm": "F.batch_norm(x, None, None, training=True)",
    "conv2d": "F.conv2d(x, filters, padding=1)",
    "interpolate": "F.interpolate(x, scale_factor=2)",
}


def _shape(text: str) -> list[int]:
    return [positive(each) for each in text.split("x")]


def _mesh(text: str) -> dict[str, int]:
    pairs = [each.rpartition("=") for each in text.split(",")]
    mesh = {name or f"dim{n}": positive(size) for n, (name, _, size) in enumerate(pairs)}
    if len(mesh) < len(pairs):
        raise argparse.ArgumentTypeError(f"needs a different name for each mesh dim, got {text!r}")
    return mesh


def _placement(text: str) -> Placement:
    if not re.fullmatch(r"-?\d+|[rp]", text):
        raise argparse.ArgumentTypeError(f"needs a dim, r or p for each mesh dim, got {text!r}")
    return Replicate() if text == "r" else Partial() if text == "p" else Shard(int(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help="such as softmax or cross_entropy, or Python code in x: 'x[:, 1:]'")
    parser.add_argument("--shape", type=_shape, required=True, help="of the tensor x, such as 8192x262144")
    parser.add_argument("--mesh", type=_mesh, required=True, help="such as dp=128,tp=8")
    parser.add_argument(
        "--shard",
        type=lambda text: [_placement(each) for each in text.split(",")],
        required=True,
        help="for each mesh dim, the dim of x that it shards; r is Replicate and p is Partial",
    )
    parser.add_argument("--dim", type=int, help="the dim to work along (default: the last sharded one)")
    parser.add_argument("--dtype", choices=["float64", "float32", "float16", "bfloat16"], default="float32")


def example(
    op: str, shape: list[int], placements: list[Placement], dim: int, dtype: torch.dtype = torch.float32
) -> tuple[Callable[..., Any], list[Tensor], list[list[Placement]]]:
    """A function, its arguments and their placements. Labels and weights are sharded like the same dims of `x`."""

    def along(dims: list[int]) -> list[Placement]:
        sharded = (each.dim % len(shape) if isinstance(each, Shard) else None for each in placements)
        return [Shard(dims.index(each)) if each in dims else Replicate() for each in sharded]

    rows, classes = [d for d in range(len(shape)) if d != min(1, len(shape) - 1)], shape[min(1, len(shape) - 1)]
    known = {
        "x": (shape, dtype, placements),
        "labels": ([shape[d] for d in rows], torch.int64, along(rows)),
        "weight": (shape[-1:], dtype, along([len(shape) - 1])),
        "filters": ([classes, classes, 3, 3], dtype, along([])),
    }
    code = _CALLS.get(op, op)
    used = {name: each for name, each in known.items() if re.search(rf"(?<![.\w]){name}\b(?!=[^=])", code)}
    function = eval(f"lambda {', '.join(used)}: {code}", {"torch": torch, "F": F, "ops": ops, "dim": dim})
    for size, _, _ in used.values():
        check_shape(size)
    tensors = [
        torch.empty(size, dtype=kind, device="meta", requires_grad=kind.is_floating_point)
        for size, kind, _ in used.values()
    ]
    return function, tensors, [placed for _, _, placed in used.values()]


def main(options: argparse.Namespace) -> int:
    if options.op.isidentifier() and options.op not in _CALLS:
        close = difflib.get_close_matches(options.op, _CALLS) or sorted(_CALLS)
        options.parser.error(f"no sample call of {options.op!r}; write one in x, or try one of: {', '.join(close)}")
    if len(options.shard) != len(options.mesh):
        options.parser.error(f"--shard needs {len(options.mesh)} entries, one for each mesh dim")
    sharded = [each.dim % len(options.shape) for each in options.shard if isinstance(each, Shard)]
    dim = max(sharded, default=-1) if options.dim is None else options.dim
    try:
        function, tensors, placements = example(
            options.op, options.shape, options.shard, dim, getattr(torch, options.dtype)
        )
        explain(function, *tensors, mesh=options.mesh, placements=placements)
    except Exception as error:  # the call is the user's
        options.parser.error("\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]))
    return 0

"""The ops that are tried on large tensors, all along the rows of a matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Placement, Replicate, Shard

from meshfold import ops
from meshfold.tools.bench import formulas

Function = Callable[..., Tensor]


class HotOp(NamedTuple):
    formula: Function  # in plain PyTorch
    operands: tuple[str, ...] = ("matrix",)
    fused_op: Function | None = None  # of `meshfold.ops`, for the same formula

    @property
    def function(self) -> Function:
        return self.fused_op or self.formula

    def arguments(self, rows: int, columns: int, dtype: torch.dtype, device: str) -> list[Tensor]:
        generator = torch.Generator(device).manual_seed(0)

        def drawn(kind: str) -> Tensor:
            if kind == "labels":
                return torch.randint(columns, (rows,), generator=generator, device=device)
            shape = (rows, columns) if kind == "matrix" else (columns,)
            return torch.randn(shape, generator=generator, device=device).to(dtype).requires_grad_(kind != "angles")

        return [drawn(kind) for kind in self.operands]

    def placements(self) -> list[list[Placement]]:
        """Each row is split among the ranks."""
        by_kind = {"matrix": Shard(1), "labels": Replicate()}
        return [[by_kind.get(kind, Shard(0))] for kind in self.operands]


# Each of these has generated kernels, and is timed.
TIMED = {
    "softmax": HotOp(lambda x: x.softmax(1)),
    "var": HotOp(lambda x: x.var(1)),
    "cross_entropy": HotOp(F.cross_entropy, ("matrix", "labels")),
    "logsumexp": HotOp(lambda x: x.logsumexp(1)),
    "argmax": HotOp(lambda x: x.argmax(1)),
    "layer_norm": HotOp(lambda x, w, b: F.layer_norm(x, w.shape, w, b), ("matrix", "weight", "weight")),
    "rms_norm": HotOp(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), ("matrix", "weight")),
    "ops.cross_entropy": HotOp(formulas.loss, ("matrix", "labels"), partial(ops.cross_entropy, z_loss=formulas.Z_LOSS)),
    "ops.rms_norm": HotOp(formulas.rms_norm, ("matrix", "weight"), lambda x, w: ops.rms_norm(x, w)[0]),
    "ops.swiglu": HotOp(formulas.swiglu, ("matrix",), ops.swiglu),
    "ops.add_rms_norm": HotOp(
        lambda x, y, w: formulas.rms_norm(x + y, w),
        ("matrix", "matrix", "weight"),
        lambda x, y, w: ops.add_rms_norm(x, y, w)[0],
    ),
    "ops.rotary_mul": HotOp(formulas.rotary, ("matrix", "angles", "angles"), ops.rotary_mul),
}

# Long rows take other algorithms in these. Where ties leave the indices open, they leave the gradient open too.
LARGE = TIMED | {
    "cumsum": HotOp(lambda x: x.cumsum(1)),
    "topk": HotOp(lambda x: x.detach().topk(min(50, x.shape[1])).values),
    "median": HotOp(lambda x: x.detach().median(1).values),
    "sort": HotOp(lambda x: x.sort(dim=1, stable=True).values),
}

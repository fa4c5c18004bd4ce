"""bitsandbytes' products with 4-bit and 8-bit weights."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from meshfold.extend.interception import Handler, Stock
from meshfold.extend.rules import ruled
from meshfold.model import replicas

# A packed weight has no dims of its own, and so is no operand.
_4_BITS = ruled("matmul_4bit", "A: ... inner, bias: column -> ... column", whole="inner column")
_8_BITS = ruled(
    "bitsandbytes.matmul",
    "A: ... inner, B: column inner, bias: column, largest: inner -> ... column",
    whole="inner column",
)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    return result if out is None else out.copy_(result)


def _matmul_4bit(stock: Stock, A: Tensor, B: Tensor, quant_state: Any, out: Any = None, bias: Any = None) -> Tensor:
    return _into(out, _4_BITS.run(lambda A, bias: stock(A, B, quant_state=quant_state, bias=bias), A=A, bias=bias))


def _matmul_8bit(
    stock: Stock, A: Tensor, B: Tensor, out: Any = None, state: Any = None, threshold: float = 0.0, bias: Any = None
) -> Tensor:
    """A column that has an outlier in any row is not quantized. One more row tells each rank of all ranks' outliers."""

    def product(A: Tensor, B: Tensor, bias: Tensor | None, largest: Tensor | None) -> Any:
        rows = A.reshape(-1, A.shape[-1])
        given = rows if largest is None else torch.cat([rows, largest[None]])
        return stock(given, B, state=state, threshold=threshold, bias=bias)[: len(rows)].view(*A.shape[:-1], -1)

    has_outliers = (threshold > 0 or getattr(state, "threshold", 0) > 0) and A.ndim > 1 and A.numel()
    largest = A.detach().abs().amax([*range(A.ndim - 1)]) if has_outliers else None
    return _into(out, _8_BITS.run(product, A=A, B=B, bias=bias, largest=largest))


def take_scales_from_first_rank(model: nn.Module, mesh: DeviceMesh, low_memory: bool) -> None:
    """The weights are the first rank's. Their scales are neither parameters nor buffers, and must follow them."""
    scales: list[tuple[str, Tensor]] = []
    for place, layer in model.named_modules():
        if type(layer).__module__.startswith("bitsandbytes."):
            state = getattr(weight := getattr(layer, "weight", None), "quant_state", None)
            owners = weight, getattr(layer, "state", None), state, getattr(state, "state2", None)
            found = ((name, getattr(owner, name, None)) for owner in owners for name in ("SCB", "absmax", "offset"))
            scales += [(f"{name} of {place}", x) for name, x in found if isinstance(x, Tensor)]
    if scales:
        replicas.take_from_first_rank(scales, mesh)


FUNCTIONS: dict[str, dict[str, Handler]] = {"bitsandbytes": {"matmul_4bit": _matmul_4bit, "matmul": _matmul_8bit}}

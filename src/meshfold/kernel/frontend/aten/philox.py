"""Random numbers. Philox turns an element's row-major index into its value, so no schedule or target changes it."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from meshfold.kernel.frontend.traced import pointwise, traced, window
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, UnsupportedOpError, node, register_dtype
from meshfold.kernel.ir.strides import row_major


class Recorder(Protocol):
    draws: int  # each has a stream of its own

    def seed(self) -> Node: ...


def _uniform(recorder: Recorder, shape: Any, dtype: torch.dtype, generator: object = None) -> Tensor:
    """In [0, 1), with as many bits as `dtype` holds."""
    if generator is not None or not dtype.is_floating_point:
        raise UnsupportedOpError("fuse draws only floating-point numbers, and only from the default generator")
    index = window(node(Kind.ARANGE, torch.int64), shape, row_major(tuple(shape)))
    stream, recorder.draws = node(Kind.CONST, torch.int64, attr=recorder.draws), recorder.draws + 1
    bits = traced(pointwise(Primitive.PHILOX, torch.int64, index, stream, recorder.seed()))
    step = torch.finfo(dtype).eps / 2
    return (bits & round(1 / step) - 1).to(register_dtype(dtype)) * step


def _normal(recorder: Recorder, shape: Any, dtype: torch.dtype, generator: object = None) -> Tensor:
    radius, angle = (_uniform(recorder, shape, register_dtype(dtype), generator) for _ in range(2))
    return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * angle).cos()


def _fresh(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def make(
        recorder: Recorder, like: Any, dtype: torch.dtype | None = None, generator: object = None, **_: Any
    ) -> Tensor:
        shape, default = (like.shape, like.dtype) if isinstance(like, Tensor) else (like, torch.get_default_dtype())
        return draw(recorder, shape, dtype or default, generator).to(dtype or default)

    return make


def _between(recorder: Recorder, x: Tensor, low: float = 0, high: float = 1, generator: object = None) -> Tensor:
    return (_uniform(recorder, x.shape, x.dtype, generator) * (high - low) + low).to(x.dtype)


def _around(recorder: Recorder, x: Tensor, mean: float = 0, std: float = 1, generator: object = None) -> Tensor:
    if not isinstance(x, Tensor) or isinstance(mean, Tensor) or isinstance(std, Tensor):
        raise UnsupportedOpError("fuse cannot trace torch.normal; scale randn_like instead")
    return (_normal(recorder, x.shape, x.dtype, generator) * std + mean).to(x.dtype)


def _bernoulli(recorder: Recorder, x: Tensor, p: Tensor | float | None = None, generator: object = None) -> Tensor:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    return (_uniform(recorder, x.shape, dtype, generator) < (x if p is None else p)).to(x.dtype)


def _dropout(recorder: Recorder, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0 if train is False else p
    kept = _bernoulli(recorder, x, 1 - p).bool()
    return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept


SAMPLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rand", "rand_like"), _fresh(_uniform)),
    **dict.fromkeys(("randn", "randn_like"), _fresh(_normal)),
    "uniform_": _between,
    "normal_": _around,
    "bernoulli": _bernoulli,
    "bernoulli_": lambda recorder, x, p=0.5, generator=None: _bernoulli(recorder, x, p, generator),
    "native_dropout": _dropout,
}

"""PyTorch ops that the tracer sees as simpler ones. Arguments follow the ATen schemas."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from meshfold.folds import Best, Dims, Extreme, LogSumExp, Product, Sum, TypedFold, Welford
from meshfold.kernel.frontend.aten.losses import LOSSES
from meshfold.kernel.frontend.folding import fold_state, positions
from meshfold.kernel.frontend.products import factor, product
from meshfold.kernel.frontend.traced import Traced, traced
from meshfold.kernel.ir.nodes import register_dtype

Dim = int | Sequence[int] | None
Results = tuple[Tensor, ...]


def _dims(x: Tensor, dim: Dim) -> Dims:
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(d % x.ndim for d in listed)) if x.ndim else ()


def _dropped(result: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return result if keepdim else result.view([size for d, size in enumerate(result.shape) if d not in dims])


def _wide(x: Tensor) -> Tensor:
    return x.to(register_dtype(x.dtype) if x.is_floating_point() else torch.get_default_dtype())


def _reduce(fold: TypedFold, x: Tensor, dim: Dim, keepdim: bool) -> Tensor:
    dims = _dims(x, dim)
    return _dropped(fold.finish(fold_state(fold, dims, x)), dims, keepdim)


def _total(
    kind: type[Sum | Product], x: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    return _reduce(kind(x.dtype), x, dim, keepdim)


def _mean(x: Tensor, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _total(Sum, x, dim, keepdim, dtype) / math.prod(x.shape[d] for d in _dims(x, dim))


def _extreme(largest: bool, x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    return _reduce(Extreme(x.dtype, largest), x, dim, keepdim)


def _truth(any_: bool, x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    return x != 0 if dim == [] else _extreme(any_, x != 0, dim, keepdim)


def _best(largest: bool, x: Tensor, dim: Dim = None, keepdim: bool = False) -> Results:
    dims = _dims(x, dim)
    return tuple(_dropped(p, dims, keepdim) for p in fold_state(Best(x.dtype, largest), dims, x, positions(x, dims)))


def _max_or_min(largest: bool, x: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor | Results:
    return _extreme(largest, x) if dim is None else _best(largest, x, dim, keepdim)


def _var_mean(x: Tensor, dim: Dim = None, correction: float | None = None, keepdim: bool = False) -> Results:
    dims = _dims(x, dim)
    state = fold_state(Welford(x.dtype), dims, x)
    variance = Welford(x.dtype, 1 if correction is None else correction).finish(state)
    return _dropped(variance, dims, keepdim), _dropped(state[1], dims, keepdim)


def _std_mean(*args: Any, **kwargs: Any) -> Results:
    variance, mean = _var_mean(*args, **kwargs)
    return variance.sqrt(), mean


def _softmax(log: bool, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    fold = LogSumExp(x.dtype)
    peak, total = fold.softmax_terms(fold_state(fold, _dims(x, dim), x))
    return _wide(x) - peak - total.log() if log else torch.exp(_wide(x) - peak) * total.reciprocal()


def _vector_norm(
    x: Tensor, order: float = 2, dim: Dim = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    size = _wide(x.to(dtype or x.dtype)).abs()
    if math.isinf(order):
        return _extreme(order > 0, size, dim, keepdim)
    if order == 0:
        return _total(Sum, size != 0, dim, keepdim)
    return _total(Sum, size**order, dim, keepdim) ** (1 / order)


def _layer_norm(x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    x = _wide(x)
    variance, mean = (part.to(x.dtype) for part in _var_mean(x, range(-len(shape), 0), 0, True))
    rstd = (variance + eps).rsqrt()
    y = (x - mean) * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, rstd


def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    left, right = (factor(cast(Traced, x).node) for x in (a.unsqueeze(-1), b.unsqueeze(-3)))
    found = traced(product(left, right, (a.ndim - 1,), a.dtype), a.dtype).squeeze(-2)
    return found.expand(*a.shape[:-1], b.shape[-1])


def _triangle(upper: bool, x: Tensor, diagonal: int = 0) -> Tensor:
    above = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    return torch.where(above >= diagonal if upper else above <= diagonal, x, x.new_zeros(()))


def _clamp(x: Tensor, low: Tensor | float | None = None, high: Tensor | float | None = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, torch.expm1(x * input_scale) * (alpha * scale))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, torch.exp(x * beta).log1p() / beta)


def _nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not x.is_floating_point():
        return x
    limit = torch.finfo(x.dtype).max
    y = torch.where(x == math.inf, limit if posinf is None else posinf, x)
    y = torch.where(x == -math.inf, -limit if neginf is None else neginf, y)
    return torch.where(x != x, nan or 0, y)


def _remainder(x: Tensor | float, y: Tensor | float) -> Tensor:
    if not isinstance(x, Tensor):
        x = torch.full((), x, dtype=torch.result_type(x, y))
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


def _floor_divide(x: Tensor, y: Tensor | float) -> Tensor:
    rest = torch.fmod(x, y)
    toward_zero = ((x - rest) / y).round() if rest.is_floating_point() else torch.div(x, y, rounding_mode="trunc")
    quotient = torch.where((rest != 0) & ((rest < 0) != (y < 0)), toward_zero - 1, toward_zero)
    return torch.where(torch.zeros_like(rest) == y, x / y, quotient) if rest.is_floating_point() else quotient


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **LOSSES,
    "triu": partial(_triangle, True),
    "tril": partial(_triangle, False),
    "sum": partial(_total, Sum),
    "nansum": lambda x, *args, **kwargs: _total(Sum, torch.where(x != x, 0, x), *args, **kwargs),
    "prod": partial(_total, Product),
    "mean": _mean,
    "amax": partial(_extreme, True),
    "amin": partial(_extreme, False),
    "aminmax": lambda x, **kwargs: (_extreme(False, x, **kwargs), _extreme(True, x, **kwargs)),
    "any": partial(_truth, True),
    "all": partial(_truth, False),
    "count_nonzero": lambda x, dim=None: _total(Sum, x != 0, dim),
    "max": partial(_max_or_min, True),
    "min": partial(_max_or_min, False),
    "argmax": lambda *args, **kwargs: _best(True, *args, **kwargs)[1],
    "argmin": lambda *args, **kwargs: _best(False, *args, **kwargs)[1],
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "logsumexp": lambda x, dim, keepdim=False: _reduce(LogSumExp(_wide(x).dtype), _wide(x), dim, keepdim),
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "linalg_vector_norm": _vector_norm,
    "norm": lambda x, order=2, *args, **kwargs: _vector_norm(x, 2 if order is None else order, *args, **kwargs),
    "native_layer_norm": _layer_norm,
    "stack": lambda parts, dim=0: torch.cat([x.unsqueeze(dim) for x in parts], dim),
    "mm": _matrix_product,
    "bmm": _matrix_product,
    "addmm": lambda x, a, b, beta=1, alpha=1: _matrix_product(a, b) * alpha + (x * beta if beta else 0),
    "mv": lambda a, b: _matrix_product(a, b[:, None])[:, 0],
    "dot": lambda a, b: _matrix_product(a[None], b[:, None])[0, 0],
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: torch.where(x <= low, low, torch.where(x >= high, high, x)),
    "relu": lambda x: torch.where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "threshold": lambda x, threshold, value: torch.where(x <= threshold, value, x),
    "sigmoid": lambda x: (1 + torch.exp(-_wide(x))).reciprocal(),
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "mish": lambda x: x * _softplus(x).tanh(),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "log_sigmoid_forward": lambda x: (torch.minimum(x, torch.zeros_like(x)) - torch.exp(-x.abs()).log1p(), None),
    "gelu": _gelu,
    "elu": _elu,
    "softplus": _softplus,
    "reciprocal": lambda x: torch.div(torch.ones_like(_wide(x)), x),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "rsub": lambda x, y, alpha=1: torch.add(-x.to(torch.result_type(x, y)) * alpha, y),
    "addcmul": lambda x, a, b, value=1: x + (a if value == 1 else value * a) * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "xlogy": lambda x, y: torch.where((x == 0) & (y == y), 0, x * torch.log(torch.as_tensor(y))),
    "logaddexp": lambda x, y: torch.maximum(x, y) + torch.where(x == y, 0, -(x - y).abs()).exp().log1p(),
    "fmax": lambda x, y: torch.where((x > y) | (y != y), x, y),
    "fmin": lambda x, y: torch.where((x < y) | (y != y), x, y),
    "sign": lambda x: (x > 0).int() - (x < 0).int(),
    "sgn": lambda x: x.sign(),
    "frac": lambda x: x - x.trunc(),
    "isnan": lambda x: x != x,
    "isinf": lambda x: _wide(x).abs() == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "nan_to_num": _nan_to_num,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "logical_xor": lambda x, y: x.bool() ^ y.bool(),
}

"""Start a formula where a plain pointwise call would make a large tensor from small ones.

    places[:, None] >= places[None, :]  # a formula, if `places` is long
    padding[:, None, :].expand(-1, length, -1).float()  # one too, since an expanded tensor is small

The scope asks `may_start` for each such call of a forward, so a call that starts nothing must be quick.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold._torch import compiling, dispatch, dtensor, hook, stack, watched
from meshfold.dtensor.boundary import on_mesh
from meshfold.dtensor.deferred.formulas import views
from meshfold.dtensor.deferred.formulas.views import has_two_long_dims, is_large
from meshfold.dtensor.plain import equality
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.ops.formulas import operands, recording
from meshfold.ops.formulas.calls import spelled

_OPERATORS = ("add", "sub", "mul", "and", "or", "xor")
FUNCTIONS = spelled(
    *("add", "sub", "rsub", "subtract", "mul", "multiply", "div", "floor_divide", "remainder", "neg", "abs", "outer"),
    *("eq", "ne", "lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal", "not_equal"),
    *(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor", "not")),
    *(f"__{name}__" for name in (*_OPERATORS, "eq", "ne", "lt", "le", "gt", "ge", "invert", "truediv", "floordiv")),
    *(f"__r{name}__" for name in _OPERATORS),
    *("where", "masked_fill", "minimum", "maximum", "min", "max", "clamp", "tril", "triu", "clone", "contiguous"),
    *("to", "type", "type_as", "bool", "byte", "int", "long", "half", "bfloat16", "float", "double", "repeat", "tile"),
)
_PLAIN = Tensor, torch.nn.Parameter
_GROW_BY_THEMSELVES = spelled("repeat", "tile", "outer")


def _result_shape(op: dispatch.Overload, args: Args, given: Sequence[Tensor]) -> list[int]:
    """From the last dim on. Sizes that do not fit are left to the op itself."""
    if op is torch.ops.aten.repeat.default:
        return [size * count for size, count in zip_longest(given[0].shape[::-1], args[1][::-1], fillvalue=1)]
    return [*map(max, zip_longest(*(x.shape[::-1] for x in given), fillvalue=1))]


def _makes_a_large_tensor(op: dispatch.Overload, args: Args, given: Sequence[Tensor], mesh: DeviceMesh) -> bool:
    if not given or dispatch.mutates(op) or dispatch.is_view(op) or any(map(watched.is_marked, given)):
        return False
    for x in given:
        is_dense = type(x) in (DTensor, *_PLAIN) and x.layout == torch.strided and not x.is_nested
        if not is_dense or is_large(x) or (x.ndim and x.device.type not in (mesh.device_type, "meta")):
            return False
        if x.requires_grad and torch.is_grad_enabled() and not isinstance(x, DTensor):
            return False
    if not has_two_long_dims(shape := sorted(_result_shape(op, args, given))):
        return False
    # Positions times frequencies, or a weight for each token times features, grow only with the length.
    is_product = sum(x.ndim > 0 for x in given) > 1 and any(x.ndim and x.is_floating_point() for x in given)
    return shape[-1] == shape[-2] or not (is_product or any(x.requires_grad for x in given))


class _Starting(dispatch.EagerMode):
    """It is on for one call. Under `vmap` it sees the tensors with all their dims."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mesh = mesh

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with hook.unheard():
            given = tensors_in(*args, *kwargs.values())
            if _makes_a_large_tensor(func, args, given, self._mesh):
                if dispatch.is_composite(func):  # In inference mode these arrive whole.
                    with self:
                        return dispatch.decomposed(func, args, kwargs)
                if (result := recording.record(func, args, kwargs)) is not NotImplemented:
                    plain = [x for x in given if not isinstance(x, DTensor)]
                    equality.note(stack.function_name(func), [*map(views.compact, plain)], result.device_mesh)
                    return result
            return func(*args, **kwargs)


@lru_cache(maxsize=1024)
def _long_dims(shape: torch.Size, long: int) -> int:
    """A bit for each, from the last dim on."""
    return sum(1 << n for n, size in enumerate(reversed(shape)) if size >= long)


def may_start(function: hook.Function, args: Args) -> bool:
    """Whether the operands have two long dims between them, and none is large by itself."""
    found = 0
    for x in args:
        if type(x) is DTensor:
            own = _long_dims(dtensor.shape(x), views.LONG)
        elif type(x) in _PLAIN and not x.is_nested:
            own = _long_dims(x.shape, views.LONG)
        else:
            continue
        if own & (own - 1):
            with hook.unhooked():
                if x.layout != torch.strided or 0 not in x.stride() or is_large(x):
                    return False
        found |= own
    return bool(found & (found - 1)) or function in _GROW_BY_THEMSELVES or dispatch.is_transforming()


def _is_square(given: Sequence[Tensor]) -> bool:
    with hook.unhooked():
        shape = sorted(map(max, zip_longest(*(x.shape[::-1] for x in given), fillvalue=1)))
    return has_two_long_dims(shape) and shape[-1] == shape[-2]


def start(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    scope, given = _scope.running.get(), tensors_in(*args, *kwargs.values())
    if not scope or any(map(watched.is_marked, given)):
        return NotImplemented
    # A learned slope must be on the mesh to take a gradient from there.
    if torch.is_grad_enabled() and not dispatch.is_transforming() and _is_square(given):
        args, kwargs = replaced(args, kwargs, [on_mesh(x, scope.mesh) if x.requires_grad else x for x in given])
    with _Starting(scope.mesh):
        return function(*args, **kwargs)


def identity(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`torch.eye` of booleans lets each query see itself. With numbers it is more likely a matrix, so it is made."""
    if compiling.is_active() or kwargs.get("dtype") is not torch.bool or not kwargs.keys() <= {"dtype", "device"}:
        return NotImplemented
    scope, shape = _scope.running.get(), args * 2 if len(args) == 1 else args
    if not (scope and [*map(type, shape)] == [int, int] and has_two_long_dims(shape)) or dispatch.is_transforming():
        return NotImplemented
    device = torch.empty(0, **kwargs).device
    return operands.diagonal(shape, scope.mesh, device) if device.type == scope.mesh.device_type else NotImplemented

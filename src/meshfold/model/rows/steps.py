"""Turn a call into steps of a formula, if the ops' rules prove that it treats each row by itself."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, dtensor, hook
from meshfold.dtensor import keys
from meshfold.dtensor.boundary import as_meta
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.model.rows.blocks import on_local_tensors
from meshfold.model.rows.graph import Role, Shape, Step
from meshfold.ops.index.rowwise import keeps_rows

_PRODUCTS = frozenset({"linear", "matmul", "__matmul__", "mm", "addmm"})
_SUMS = frozenset(
    {"add", "__add__", "__radd__", "__iadd__", "add_", "sub", "__sub__", "neg", "clone", "contiguous", "to", "float"}
    | {"type_as", "scaled_by_mask"}
)
_SCALINGS = frozenset({"mul", "__mul__", "__rmul__", "div", "__truediv__"})
_MINIATURE = 3  # the length of the leading dim that a proof is about


class _Slot:
    """The place of a tensor among a call's arguments."""


def _filled(values: Any, tensors: Any) -> Any:
    if isinstance(values, (list, tuple)) and not isinstance(values, torch.Size):
        filled = [_filled(each, tensors) for each in values]
        return filled if isinstance(values, list) else tuple(filled)
    return next(tensors) if values is _Slot or isinstance(values, Tensor) else values


@dataclass(frozen=True)
class Call:
    """A call without its tensors. It runs under the autocast that it was made under."""

    function: hook.Function
    args: Args
    kwargs: Kwargs
    autocast: torch.dtype | None
    writes: bool  # to its first tensor. It is then made on a copy.

    @staticmethod
    def of(function: hook.Function, args: Args, kwargs: Kwargs, device: torch.device, writes: bool = False) -> "Call":
        slots = iter([_Slot] * len(tensors_in(*args, *kwargs.values())))
        args, values = _filled((args, [*kwargs.values()]), slots)
        return Call(function, args, dict(zip(kwargs, values, strict=True)), autocast_on(device), writes)

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
        args, values = _filled((self.args, [*self.kwargs.values()]), iter(tensors))
        return args, dict(zip(self.kwargs, values, strict=True))

    def __call__(self, first: Tensor, *others: Tensor) -> Any:
        args, kwargs = self.arguments([first.clone() if self.writes else first, *others])
        device_type, is_cast = (
            (others[-1] if others and not first.ndim else first).device.type,
            self.autocast is not None,
        )
        is_as_now = not is_cast and autocast_on(torch.device(device_type)) is None
        with nullcontext() if is_as_now else torch.autocast(device_type, self.autocast, is_cast, cache_enabled=False):
            return self.function(*args, **kwargs)


def autocast_on(device: torch.device) -> torch.dtype | None:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@dataclass(frozen=True)
class OnBlocks:
    """One result of a call, for blocks. The call sees as many leading dims as it did when it was made."""

    call: Call
    leading_dims: int
    has_rows: Sequence[bool]
    result: int

    def all_results(self, *blocks: Tensor) -> tuple[Any, list[Tensor]]:
        """Also gives the tensors that the call was made on."""
        count = next(len(x) for x, has_rows in zip(blocks, self.has_rows, strict=True) if has_rows)
        leading = (*[1] * (self.leading_dims - 1), count)[: self.leading_dims]
        given = [x.view((*leading, *x.shape[1:])) if own else x for x, own in zip(blocks, self.has_rows, strict=True)]
        return self.call(*given), given

    def __call__(self, *blocks: Tensor) -> Tensor:
        made = tensors_in(self.all_results(*blocks)[0])[self.result]
        return made.flatten(0, self.leading_dims - 1) if self.leading_dims else made[None]


class Operand(NamedTuple):
    """All that decides how a call treats one of its tensors."""

    spans: tuple[bool, ...] | None  # whether it has each leading dim or is broadcast along it; None if it has no rows
    features: Shape
    dtype: torch.dtype


class Found(NamedTuple):
    results: list[tuple[Shape, torch.dtype]]  # their features and dtypes
    container: type | None  # None for a single tensor


def _is_proven(call: Call, operands: Sequence[Operand], leading_dims: int, device: torch.device) -> bool:
    def miniature(operand: Operand, dim: int) -> Tensor:
        leading = [_MINIATURE if spans and n == dim else 1 for n, spans in enumerate(operand.spans or ())]
        # Autocast, which would let dtypes differ, does not act on meta tensors.
        dtype = torch.float32 if call.autocast and operand.dtype.is_floating_point else operand.dtype
        return torch.empty((*leading, *operand.features), dtype=dtype, device="meta")

    def keeps(dim: int) -> bool:
        with_rows = [n for n, each in enumerate(operands) if each.spans and each.spans[dim]]
        args, kwargs = call.arguments([miniature(each, dim) for each in operands])
        return keeps_rows(call.function, args, kwargs, with_rows, dim, device)

    return all(map(keeps, range(leading_dims)))


def _tried(call: Call, operands: Sequence[Operand], leading_dims: int, device: torch.device) -> Found | None:
    """One row of zeros gives the results' features and dtypes, autocast included."""
    has_rows = [each.spans is not None for each in operands]
    with dispatch.without_dispatch_modes():
        if not _is_proven(call, operands, leading_dims, device):
            return None
        shapes = [(1, *x.features) if own else x.features for x, own in zip(operands, has_rows, strict=True)]
        blocks = [torch.zeros(shape, dtype=x.dtype, device=device) for shape, x in zip(shapes, operands, strict=True)]
        try:
            result, given = OnBlocks(call, leading_dims, has_rows, 0).all_results(*blocks)
        except (RuntimeError, ValueError, IndexError, TypeError):  # If the call is wrong, the usual way raises that.
            return None
    made = tensors_in(result)
    is_whole_result = isinstance(result, Tensor) or len(made) == len(result)
    if not is_whole_result or any(x.device != blocks[0].device or x.is_complex() or x is given[0] for x in made):
        return None
    if dtensor.version(blocks[0]) or (call.writes and not dtensor.version(made[0])):  # Its spelling has misled us.
        return None
    return Found([(tuple(x.shape[leading_dims:]), x.dtype) for x in made], None if made[0] is result else type(result))


_found: BoundedCache[tuple[Found | None]] = keys.plan_cache(1024)


def row_by_row(call: Call, operands: Sequence[Operand], leading_dims: int, device: torch.device) -> Found | None:
    """None if the call may mix rows, draws random numbers, or returns its first operand."""
    head = call.function, call.autocast, call.writes, leading_dims, device, *operands
    key = keys.described(head, call.args, call.kwargs)[0]
    try:
        known = _found.get(key)
    except TypeError:  # An argument cannot be hashed.
        return None
    if not known:
        with on_local_tensors(), torch.inference_mode(False), torch.no_grad():
            known = _found.store(key, (_tried(call, operands, leading_dims, device),))
    return known[0]


def step_of(call: Call, operands: Sequence[Operand], leading_dims: int, result: int, is_recorded: bool) -> Step:
    name, has_rows = getattr(call.function, "__name__", ""), [each.spans is not None for each in operands]
    if name in _PRODUCTS and sum(has_rows) == 1 and any(x.spans is None and len(x.features) == 2 for x in operands):
        role = Role.PRODUCT
    else:
        role = Role.SUM if name in _SUMS or (name in _SCALINGS and len(operands) == 1) else Role.OTHER
    return Step(OnBlocks(call, leading_dims, has_rows, result), role, is_recorded)


class Returns(Enum):
    VIEWS = auto()  # of its first tensor, or that tensor itself
    NEW_TENSORS = auto()
    UNKNOWN = auto()


def _returned(function: hook.Function, args: Args, kwargs: Kwargs) -> Returns:
    try:
        given = [*map(as_meta, tensors_in(*args, *kwargs.values()))]
        made = tensors_in(Call.of(function, args, kwargs, torch.device("meta"))(*given))
    except Exception:  # It needs values, or is wrong.
        return Returns.UNKNOWN
    shares = partial(dispatch.shares_memory, given[0])
    if made and all(map(shares, made)):
        return Returns.VIEWS
    is_new = made and not any(dispatch.shares_memory(x, y) for x in made for y in given)
    return Returns.NEW_TENSORS if is_new else Returns.UNKNOWN


_returns: BoundedCache[Returns] = keys.plan_cache(1024)


def what_it_returns(function: hook.Function, args: Args, kwargs: Kwargs) -> Returns:
    """For a call that writes to nothing. It is tried on meta tensors."""
    key, given = keys.described(function, args, kwargs)
    try:
        known = _returns.get(key := (key, *(x.stride() for x in given if x.layout == torch.strided)))
    except TypeError:  # An argument cannot be hashed, as a slice cannot before Python 3.12.
        key, known = (), None
    if known:
        return known
    with on_local_tensors(), dispatch.without_dispatch_modes():
        found = _returned(function, args, kwargs)
    return _returns.store(key, found) if key else found

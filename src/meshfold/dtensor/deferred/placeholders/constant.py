"""`zeros`, `ones`, `full` and `empty` that a model makes, before it is known whether they should be sharded.

Sharded data that is written or scattered into one gives it a layout, and only this rank's part is ever allocated.
A call that reads it beside sharded data gets a stand-in. Any other use makes it the plain tensor it would have been.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, hook, spellings
from meshfold._torch.lazy import identity
from meshfold.dtensor.boundary import Exit, communicator
from meshfold.dtensor.deferred.placeholders import base, calls, layouts
from meshfold.dtensor.deferred.placeholders.base import Placeholder, Source, place_of, root_of, source_of
from meshfold.dtensor.deferred.placeholders.layouts import Placing
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in

MOST_WRITES = 16
_LOSSES = frozenset(
    {"mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
)


class Write(NamedTuple):
    """`x[subscript] = value`, put off."""

    subscript: Any
    value: Tensor


class Constant(Source):
    """One value everywhere, apart from a few small `writes`. Then dims may have been rolled, by `shifts`."""

    def __init__(
        self, shape: Sequence[int], value: Tensor, writes: Sequence[Write] = (), shifts: Sequence[int] | None = None
    ) -> None:
        super().__init__(shape, value.dtype, value.device)
        self.value, self.writes, self.shifts = value.reshape(()), tuple(writes), tuple(shifts or [0] * len(shape))
        self.is_zero = False  # if that is known without asking the device

    @property
    def inputs(self) -> Sequence[Tensor]:
        return [each.value for each in self.writes]

    @property
    def is_uniform(self) -> bool:
        return not self.writes

    def changed(self, writes: Sequence[Write], shifts: Sequence[int]) -> "Constant":
        made = Constant(self.shape, self.value, writes, shifts)
        made.is_zero = self.is_zero
        return made

    def filled(self, shape: Sequence[int], placing: Placing | None) -> Tensor:
        if placing is None:
            return self.value.expand(shape).clone(memory_format=torch.contiguous_format)
        mesh, layout = placing
        return Exit(mesh, layout, layout).wrap(self.filled(layout.local_shape(communicator(mesh).coordinate), None))

    def compute(self, placing: Placing | None = None) -> Tensor:
        like = torch.empty(self.shape, dtype=self.dtype, device="meta")
        placing = placing or next(
            filter(None, (layouts.for_subscript(like, like, *each) for each in self.writes)), None
        )
        x = self.filled(self.shape, placing)
        for subscript, value in self.writes:
            x[subscript] = value
        return x.roll(self.shifts, list(range(x.ndim))) if any(self.shifts) else x

    def stand_in(self, x: Placeholder, func: hook.Function, args: Args, kwargs: Kwargs) -> Tensor | None:
        given, name = tensors_in(*args, *kwargs.values()), calls.name_of(func).removesuffix("_")
        sharded = layouts.sharded_among(given)
        if not (sharded and calls.is_pytorchs(func)) or leaf(x) is None:
            return None
        if self.device.type != sharded[0].device.type:
            return None
        if calls.is_pointwise(func, args, kwargs) and (name != "masked_fill" or x is not args[0]):
            # The sharded operand gives the result its size, wherever that has it.
            sizes = [*[None] * x.ndim, *sharded[0].shape][-x.ndim or len(sharded[0].shape) :]
            return self.value.expand([1 if size == other else size for size, other in zip(x.shape, sizes, strict=True)])
        if name in calls.SCATTERS and args and x is args[0]:
            like = torch.empty(x.shape, dtype=x.dtype, device="meta")
            placing = layouts.for_write(like, like, name, args, kwargs)
        elif name in calls.SCATTERS | calls.JOINS | _LOSSES | {"copy", "masked_fill"} or (
            name == "setitem" and x is args[2]
        ):
            placing = layouts.beside(x, sharded)
        else:
            return None
        return placing and self.filled(x.shape, placing)


def constant(shape: Sequence[int], value: Tensor, is_zero: bool = False) -> Tensor:
    source = Constant(shape, value)
    source.is_zero = is_zero
    return base.placeholder(source)


def leaf(x: object) -> Tensor | None:
    """If `x` is a constant with one value everywhere, a plain tensor of its values that stores only that one."""
    source = source_of(x)
    if not (isinstance(source, Constant) and source.is_uniform and isinstance(x, Tensor)):
        return None
    return source.value.expand(x.shape) if x.dtype == source.dtype and not place_of(x).like.is_conj() else None


def become(x: Tensor, value: Tensor) -> bool:
    """Turn `x` into `value`, which is used up, as a write would. False unless `x` is a constant, and no view."""
    if is_possible := isinstance(source_of(x), Constant) and not base.is_view(x):
        base.become(x, value)
    return is_possible


def _folded(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A cast, or a pointwise call with only constants and numbers, gives a constant again."""
    if not args or leaf(x := args[0]) is None:
        return NotImplemented
    name, given = calls.name_of(func), tensors_in(*args, *kwargs.values())
    is_cast = name in calls.CASTS and calls.is_pytorchs(func)
    if not (is_cast or calls.is_pointwise(func, args, kwargs)) or "memory_format" in kwargs:
        return NotImplemented
    small = []
    for each in given:
        if is_cast and each is not x:
            small.append(torch.empty((), dtype=each.dtype, device=each.device))
        elif (values := leaf(each)) is not None and each.is_contiguous() and each.numel():
            small.append(values[(slice(1),) * each.ndim].clone())
        elif type(each) is Tensor and not (each.ndim or each.requires_grad):
            small.append(each)
        else:
            return NotImplemented
    shape = x.shape if is_cast else torch.broadcast_shapes(*(each.shape for each in given))
    is_in_place = bool(tensors_in(*spellings.written(func, args, kwargs)))
    if is_in_place and (base.is_view(x) or shape != x.shape):
        return NotImplemented
    small_args, small_kwargs = replaced(args, kwargs, small)
    result = func(*small_args, **small_kwargs)
    if not isinstance(result, Tensor) or result.is_meta:
        return result if isinstance(result, str) else NotImplemented
    if result is small[0] and not is_in_place:
        return x
    is_zero = name == "zero_" or ((is_cast or name == "clone") and getattr(source_of(x), "is_zero", False))
    if not is_in_place:
        return constant(shape, result, is_zero)
    with base.as_when_made(x):
        base.become(x, constant(shape, result, is_zero))
    return x


def _written_later(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A number in a box says nothing of the layout. Nor do a few modes, which `ifft` can take as they are."""
    if calls.name_of(func) != "setitem" or base.is_view(x := args[0]) or not calls.is_basic(subscript := args[1]):
        return NotImplemented
    source, value = source_of(x), args[2]
    assert isinstance(source, Constant)
    if any(source.shifts) or len(source.writes) == MOST_WRITES:
        return NotImplemented
    if isinstance(value, int | float | complex):
        value, number = torch.empty((), dtype=x.dtype, device=x.device), value
        value[...] = number
    elif (
        not (isinstance(value, Tensor) and x.is_complex() and value.device == x.device)
        or identity.is_in_custom_function()
    ):
        return NotImplemented
    with dispatch.unobserved():
        box = place_of(x).like.detach()[subscript]
    fits = value.ndim <= box.ndim and all(n in (1, m) for n, m in zip(value.shape[::-1], box.shape[::-1], strict=False))
    is_cut_off = not torch.is_grad_enabled() and x.requires_grad  # Autograd would not see what this overwrites.
    if not fits or is_cut_off or 2 * sum(each.numel() for each in (value, *source.inputs)) > math.prod(source.shape):
        return NotImplemented
    changed = source.changed([*source.writes, Write(subscript, value.clone())], source.shifts)
    with base.as_when_made(x):
        base.become(x, base.placeholder(changed))
    return None


def _sharded_by_write(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """This only chooses the layout. The call is then made as on any DTensor."""
    name = calls.name_of(func).removesuffix("_")
    for x in tensors_in(*spellings.written(func, args, kwargs)):
        if isinstance(source := source_of(x), Constant) and calls.is_pytorchs(func):
            root = root_of(x)
            with dispatch.unobserved():
                likes = place_of(root).like.detach(), place_of(x).like.detach()
                placing = layouts.for_write(*likes, name, args, kwargs) if x.dtype == source.dtype else None
            if placing and placing.mesh.device_type == source.device.type:
                with base.as_when_made(root):
                    value = source.compute(placing)
                assert isinstance(value, DTensor)
                base.become(root, value)
    return NotImplemented


Constant.uses += [_written_later, _folded, _sharded_by_write]

"""Defer the large `zeros`, `ones`, `full` and `empty` of a model, so that each takes its layout from its use."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, hook, stack
from meshfold._torch.lazy import identity
from meshfold.dtensor.deferred.permuted import Permuted
from meshfold.dtensor.deferred.placeholders import base, layouts
from meshfold.dtensor.deferred.placeholders.constant import Constant, constant
from meshfold.engine.arguments import Args, Kwargs
from meshfold.mesh.layout import SMALL_BYTES
from meshfold.model.scope import CALLS

_OPTIONS = frozenset({"size", "fill_value", "dtype", "device", "requires_grad"})


def _shape_and_rest(fill: str, args: Args, kwargs: Kwargs) -> tuple[Any, Args]:
    if "size" in kwargs or not args:
        return kwargs.get("size"), args
    return (args[0], args[1:]) if fill == "full" or isinstance(args[0], Sequence) else (args, ())


def _is_made_by_model() -> bool:
    """PyTorch's own buffers, and those that a kernel is about to fill, must have their memory."""
    if compiling.is_active() or dispatch.is_transforming() or dispatch.is_recording():
        return False
    if identity.is_in_wrapper_of_kernel():
        return False
    frame = identity.calling_frame()
    return bool(
        frame and not (frame.f_code.co_filename.startswith(stack.LIBRARIES) or identity.may_call_extension(frame))
    )


def _deferred(fill: str, like: Tensor | None, shape: Any, rest: Args, kwargs: Kwargs) -> Any:
    if not (isinstance(shape, Sequence) and all(type(size) is int and size > 0 for size in shape)):
        return NotImplemented
    # Even a number for each node of a graph should stay with that node, or all ranks would have to add theirs up.
    rows = Permuted.of(like)
    is_of_nodes = rows and rows.shuffle.is_of_edges and rows.shuffle.home.shape[0] in shape
    count, least = torch.Size(shape).numel(), 0 if is_of_nodes else SMALL_BYTES
    if 16 * count <= least or not kwargs.keys() <= _OPTIONS or kwargs.get("requires_grad"):
        return NotImplemented
    if any(isinstance(each, Tensor) for each in (*rest, *kwargs.values())):
        return NotImplemented
    options = {"dtype": like.dtype, "device": like.device} if like is not None else {}
    options |= {name: value for name, value in kwargs.items() if name != "size" and value is not None}
    value = getattr(torch, "zeros" if fill == "empty" else fill)((), *rest, **options)
    if count * value.element_size() <= least or value.is_meta or not _is_made_by_model():
        return NotImplemented
    return constant(shape, value, is_zero=fill in ("zeros", "empty"))


def _from_nothing(fill: str, func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    return (
        NotImplemented
        if torch.compiler.is_compiling()
        else _deferred(fill, None, *_shape_and_rest(fill, args, kwargs), kwargs)
    )


def _from_tensor(fill: str, func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`x.new_zeros(shape)`. Another subclass would make one of its own kind."""
    if torch.compiler.is_compiling():
        return NotImplemented
    like, (shape, rest) = args[0], _shape_and_rest(fill, args[1:], kwargs)
    is_known = type(like) in (Tensor, nn.Parameter, DTensor) or isinstance(like, identity.Changeable)
    if not is_known or like.layout != torch.strided or like.is_nested or like.is_quantized:
        return NotImplemented
    if isinstance(shape, Sequence) and tuple(shape) == like.shape and layouts.sharded_among([like]):
        return NotImplemented  # This is sharded like `x` from the start.
    return _deferred(fill, like, shape, rest, kwargs)


def _like_placeholder(fill: str, func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if torch.compiler.is_compiling() or not args or not base.source_of(args[0]) or not args[0].is_contiguous():
        return NotImplemented
    return _deferred(fill, args[0], args[0].shape, args[1:], kwargs)


def _repeated(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """`torch.tensor(0.0).repeat(shape)`."""
    x, (shape, rest) = args[0], _shape_and_rest("repeat", args[1:], {})
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.numel() != 1 or x.requires_grad or kwargs or rest:
        return NotImplemented
    is_usual = x.layout == torch.strided and isinstance(shape, Sequence) and len(shape) >= x.ndim
    made = _deferred("empty", x, shape, (), {}) if is_usual else NotImplemented
    return made if made is NotImplemented else made.fill_(x.reshape(()))


CALLS.setdefault(Tensor.repeat, []).insert(0, _repeated)
for _fill in ("zeros", "ones", "full", "empty"):
    CALLS.setdefault(getattr(torch, _fill), []).append(partial(_from_nothing, _fill))
    CALLS.setdefault(getattr(Tensor, f"new_{_fill}"), []).append(partial(_from_tensor, _fill))
    CALLS.setdefault(getattr(torch, f"{_fill}_like"), []).append(partial(_like_placeholder, _fill))


def for_keeping(x: Tensor) -> Tensor:
    """`x` with its values, and as a `torch.Tensor` if it has stayed plain."""
    is_replaceable = isinstance(base.settle(x), identity.Ordinary) and not (x.requires_grad and x.is_leaf)
    return identity.as_exactly_tensor(x) if is_replaceable else x  # type: ignore[arg-type]


def after_forward(model: nn.Module) -> None:
    """What the model keeps may reach code that sees no hook, as DDP's broadcast of buffers is."""
    may_keep_one = any(isinstance(x, identity.Changeable) for x in list(base.made.values()))
    base.made.clear()
    if not may_keep_one:
        return
    replacements: dict[int, tuple[Tensor, Tensor]] = {}  # It holds the old tensor too, so that the id stays its own.
    for module in model.modules():
        kept = {**vars(module), **dict(module.named_buffers(recurse=False, remove_duplicate=False))}
        for name, x in kept.items():
            source = base.source_of(x)
            # Ranks may differ in whether they get here, so nothing that communicates is settled.
            is_local = isinstance(source, Constant) and not any(isinstance(each, DTensor) for each in source.inputs)
            if is_local or isinstance(x, identity.Ordinary):
                if id(x) not in replacements:
                    replacements[id(x)] = x, for_keeping(x)
                setattr(module, name, replacements[id(x)][1])

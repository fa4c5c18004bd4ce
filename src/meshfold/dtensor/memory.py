"""Calls that reach a tensor's memory. A DTensor has none of its own, so in stock they get a null pointer.

A replicated tensor answers with its local tensor. No pointer could stand for a sharded one, so that raises.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import compiling, dispatch, dtensor, hook, stack, watched
from meshfold._torch.saved.hooks import Pack, Unpack
from meshfold.dtensor import partials
from meshfold.dtensor.boundary import communicator, in_order, is_here, layout_of, memory_order, replicated, whole
from meshfold.dtensor.compiled.running import is_ticket
from meshfold.dtensor.deferred.base import Deferred
from meshfold.dtensor.deferred.placeholders.base import settle
from meshfold.dtensor.plain import equality
from meshfold.dtensor.views import copies
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.folds import Dims
from meshfold.mesh.plan import reports


def advise_rule(kernel: str, given: Mapping[str, Any]) -> str:
    """The line that would declare a kernel with these arguments, if it treats the sharded dims place by place."""
    with hook.unhooked():
        layouts = {name: layout_of(x) for name, x in given.items() if isinstance(x, Tensor)}
    first = next((name for name, each in layouts.items() if any(each.cuts)), None)
    if first is None:
        return ""
    lead = layouts[first]
    free = [size for dim, size in enumerate(lead.shape) if any(lead.cuts[dim:])]
    terms, whole = {}, dict[str, None]()
    for name, layout in layouts.items():
        count = len(free) if [*layout.shape[: len(free)]] == free else 0
        others = [f"{name}{dim}" for dim in range(count, len(layout.shape))]
        terms[name], whole = " ".join([*map("dim{}".format, range(count)), *others]), whole | dict.fromkeys(others)
    pattern = ", ".join(f"{name}: {term}" for name, term in terms.items())
    line = f'meshfold.rule({kernel}, "{pattern} -> {terms[first]}", whole="{" ".join(whole)}")'
    return (
        f"If {kernel} treats each place along the sharded dims by itself, and gives one result like {first}, add {line}"
    )


def _advise_caller() -> str:
    """For the `autograd.Function` that is running, or else the innermost function that was given a sharded tensor."""
    frames = [f for f in stack.outward(sys._getframe()) if not f.f_code.co_filename.startswith(stack.LIBRARIES)]
    for frame in sorted(frames, key=lambda frame: "ctx" not in frame.f_code.co_varnames[:1]):
        code = frame.f_code
        given = {
            name: frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        }
        name = code.co_qualname.rpartition("<locals>.")[2].removesuffix(".forward")
        is_launcher = "self" in given or frame.f_globals.get("__name__", "").startswith("triton")
        if name.isidentifier() and not is_launcher and (advice := advise_rule(name, given)):
            return f" {advice}."
    return ""


def whole_memory(what: str, x: Tensor) -> Tensor:
    """A plain tensor with the memory of `x`, which may be one already."""
    if not isinstance(x, DTensor):
        return x
    with hook.unhooked():
        if not (is_here(x) and dtensor.is_replicated(x)):
            raise RuntimeError(
                f"{what} needs all of a tensor in this rank's memory, but this {layout_of(x)} is {x.placements}. "
                "Use .to_local() for this rank's part, or .full_tensor() on all ranks for the whole." + _advise_caller()
            )
        equality.before_read(x, is_on_host=dtensor.is_on_cpu(x))
        return copies.lend(x, dtensor.local_of(x).detach())


def _on_memory(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """PyTorch's own code knows DTensors, and tells them by their null pointer."""
    if compiling.is_active() or (func in _ASKED_BY_PYTORCH and stack.is_called_by_pytorch()):
        return NotImplemented
    with hook.unhooked():
        if func is Tensor.untyped_storage and not dtensor.is_replicated(args[0]):
            return NotImplemented  # That storage refuses to be read.
        name = "__cuda_array_interface__" if func.__name__ == "__get__" else func.__name__
        given = arguments.tensors_in(*args, *kwargs.values())
        locals_ = [
            whole_memory(name, x).requires_grad_(x.requires_grad) if isinstance(x, DTensor) else x for x in given
        ]
    args, kwargs = arguments.replaced(args, kwargs, locals_)
    result = func(*args, **kwargs)
    return given[0] if result is locals_[0] else result


def _on_shards(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """For calls that treat each element by itself."""
    with hook.unhooked():
        x = args[0]
        if len(arguments.tensors_in(*args)) > 1 or layout_of(x).is_pending:
            return _on_memory(func, args, kwargs)
        result = func(local := copies.lend(x, dtensor.local_of(x).detach()), *args[1:], **kwargs)
    return x if result is local else result


def _in_collective(func: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    """A collective of `torch.distributed` takes this rank's part, unless ranks of its group hold different parts."""
    members = set(dist.get_process_group_ranks(kwargs.get("group") or dist.group.WORLD))
    with hook.unhooked(), torch.no_grad():
        given, gathered = arguments.tensors_in(*args, *kwargs.values()), list[tuple[DTensor, Tensor]]()

        def operand(x: Tensor) -> Tensor:
            if not isinstance(x, DTensor):
                return x
            mesh, layout = x.device_mesh, layout_of(x)
            lines = (mesh.get_group(m) for m, each in enumerate(x.placements) if not each.is_replicate())
            if all(len(members.intersection(dist.get_process_group_ranks(line))) < 2 for line in lines):
                equality.before_read(x, is_on_host=dtensor.is_on_cpu(x))
                return copies.lend(x, dtensor.local_of(x).detach())
            reports.report_move(f"dist.{func.__name__}", layout, layout.replicated(), communicator(mesh))
            gathered.append((x, whole(x, mesh).clone(memory_format=torch.contiguous_format)))
            return gathered[-1][1]

        args, kwargs = arguments.replaced(args, kwargs, map(operand, given))
        work = func(*args, **kwargs)
        if gathered and isinstance(work, dist.Work):
            work.wait()
        for x, values in gathered:
            partials.overwrite(x, replicated(values, x.device_mesh))
    return work


def set_data(x: Tensor, value: Any) -> None:
    """`x.data = value`. The hook hears of it only if `x` is a DTensor, so this replaces the setter of all tensors."""
    x, value = settle(x), settle(value)
    if not isinstance(value, Tensor) or not (isinstance(x, DTensor) or isinstance(value, DTensor)):
        dtensor.set_data(x, value)
    elif not isinstance(x, DTensor):
        dtensor.set_data(x, whole_memory("assigning to .data of a plain tensor", value))
    elif isinstance(value, DTensor):
        dtensor.become(x, value)
    else:
        whole_memory("assigning a plain tensor to .data", x)
        with hook.unhooked():
            dtensor.become(x, replicated(value.detach(), x.device_mesh))


def to_dlpack(stock: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return stock(whole_memory("to_dlpack", x), *args, **kwargs)


_ASKED_BY_PYTORCH: list[hook.Function] = [Tensor.data_ptr, Tensor.untyped_storage]
_ON_MEMORY: list[hook.Function] = [Tensor.__dlpack__, Tensor.storage, Tensor.__cuda_array_interface__.__get__]
_ON_SHARDS: list[hook.Function] = [Tensor.share_memory_, Tensor.is_shared, Tensor.apply_, Tensor.map_, Tensor.map2_]
_COLLECTIVES = [f for f in vars(dist).values() if type(f) is FunctionType and f.__module__ == dist.barrier.__module__]
HANDLERS: dict[hook.Function, hook.Handler] = {
    **dict.fromkeys(_ASKED_BY_PYTORCH + _ON_MEMORY, _on_memory),
    **dict.fromkeys(_ON_SHARDS, _on_shards),
    **dict.fromkeys(_COLLECTIVES, _in_collective),
}


class _Saved(NamedTuple):
    packed: Any
    spec: "dtensor.Spec | None" = None  # if the hook has seen only the shard
    strides: Sequence[int] = ()
    order: Dims | None = None


def on_shards(pack: Pack, unpack: Unpack) -> tuple[Pack, Unpack]:
    """Saved-tensor hooks that give these ones this rank's shard, so that offloading sends nothing."""

    def pack_shard(x: Tensor) -> _Saved | Tensor:
        with hook.unhooked():
            if Deferred.of(x):  # It has no values to offload.
                return x.detach() if x.grad_fn else x  # Its own node must not keep it alive.
            if is_ticket(x):
                return x
            if not (isinstance(x, DTensor) and is_here(x)) or dispatch.is_recording():
                shard = _Saved(x)
            else:
                local = dtensor.local_of(x).detach()
                shard = _Saved(local, watched.plain_spec(x), local.stride(), memory_order(x))
        return shard._replace(packed=pack(shard.packed))

    def unpack_shard(saved: _Saved | Tensor) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        local = unpack(saved.packed)
        if saved.spec is None:
            return local
        return dtensor.wrap(local if local.stride() == saved.strides else in_order(local, saved.order), saved.spec)

    return pack_shard, unpack_shard

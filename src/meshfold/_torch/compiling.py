"""Living with torch.compile, which traces through the hook without knowing that it is there."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from meshfold._torch import dispatch
from meshfold._version import __version__


def _set_cache_tag(ours: str) -> None:
    config = torch.compiler.config
    config.cache_key_tag = re.sub(r"<meshfold .*?>", "", config.cache_key_tag) + ours


def forget_graphs() -> None:
    """Call when the hook comes or goes: no guard would notice."""
    _set_cache_tag("")
    torch._dynamo.reset_code_caches()


def hide(function: Callable[..., Any]) -> None:
    """After a graph break, let `function` and all that it calls run as they are."""
    types = torch._dynamo.types
    skip = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    torch._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)


def _guard_global_shapes() -> None:
    """Dynamo guards only a DTensor's local shape, which on some ranks is the same for 99 elements and for 100."""
    dynamo = torch._dynamo
    if translator := getattr(dynamo.symbolic_convert.tls, "current_tx", None):
        for source, variable in translator.output.input_source_to_var.items():
            if issubclass(getattr(variable, "class_type", object), DTensor):
                shape = dynamo.source.AttrSource(source, "shape")
                dynamo.guards.install_guard(shape.make_guard(dynamo.guards.GuardBuilder.EQUALS_MATCH))


def _static(x: Any) -> Any:
    if isinstance(x, torch.SymInt | torch.SymFloat):
        return int(x) if isinstance(x, torch.SymInt) else float(x)
    if not isinstance(x, torch.Tensor):
        return x
    shape = torch.Size(map(int, x.shape))
    if not isinstance(x, DTensor):
        return x.expand(shape)
    settled = [Replicate() if each.is_partial() else each for each in x.placements]
    local, strides = _static(x.to_local(grad_placements=settled)), tuple(map(int, x.stride()))
    return DTensor.from_local(local, x.device_mesh, x.placements, shape=shape, stride=strides)


def with_static_sizes(op: str, key: Sequence[Hashable], call: Any) -> Any | None:
    """A plan needs numbers. None if `key` has only those. Otherwise the graph breaks, or else is fixed to them."""
    try:
        hash(tuple(key))
    except TypeError:
        if not getattr(getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None), "one_graph", False):
            raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside a graph of dynamic sizes") from None
        return dispatch.tree_map_only(object, _static, call)
    return None


def leave_frame(op: str) -> None:
    """Run the whole function that calls `op` uncompiled. After a graph break, writes to its result would be lost."""
    raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} along a sharded dim outside the graph", skip_frame=True)


def admit(op: str, eager: bool) -> None:
    """Call before an op is traced into a graph."""
    if eager:
        raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside the graph")
    _guard_global_shapes()
    # A graph holds its rank's offsets, and all ranks share the cache on disk.
    _set_cache_tag(f"<meshfold {__version__} rank {dist.get_rank()}>")

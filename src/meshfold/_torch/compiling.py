"""Living with torch.compile, which traces through the hook without knowing that it is there."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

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


def admit(op: str, key: Sequence[Hashable], eager: bool) -> None:
    """Call before an op is traced into a graph, with all that decides its plan."""
    if eager:
        raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside the graph")
    try:
        hash(tuple(key))
    except TypeError:
        # A plan needs numbers. Breaking the graph lets the rest of it stay dynamic.
        raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside the graph when sizes are dynamic") from None
    _guard_global_shapes()
    # A graph holds its rank's offsets, and all ranks share the cache on disk.
    _set_cache_tag(f"<meshfold {__version__} rank {dist.get_rank()}>")

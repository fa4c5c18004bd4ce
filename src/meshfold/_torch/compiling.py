"""Living with torch.compile, which traces through the hook without knowing that it is there."""

import re
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from meshfold._torch import dispatch
from meshfold._torch.comm import graph_collectives
from meshfold._torch.patches import Patch, replacing
from meshfold._version import __version__


def _is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


# Before 2.13, PyTorch's own test is false in the code that Dynamo runs on fake tensors.
is_active: Callable[[], bool] = _is_tracing if torch.__version__ < (2, 13) else torch.compiler.is_compiling  # type: ignore[operator]


def _set_cache_tag(ours: str) -> None:
    config = torch.compiler.config
    config.cache_key_tag = re.sub(r"<meshfold .*?>", "", config.cache_key_tag) + ours


def forget_graphs() -> None:
    """Call when the hook comes or goes: no guard would notice."""
    _set_cache_tag("")
    graph_collectives.set_pinning(False)
    torch._dynamo.reset_code_caches()


def hide(function: Callable[..., Any]) -> None:
    """After a graph break, let `function` and all that it calls run as they are."""
    types = torch._dynamo.types
    skip = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    torch._dynamo.eval_frame.set_code_exec_strategy(function.__code__, skip)


def constructing_quickly() -> Patch:
    """`DTensor.__init__` only serves `torch.export`, but takes a sixth of a small op's time. This pays for the hook."""
    stock, is_exporting = DTensor.__init__, torch.compiler.is_exporting

    def __init__(*args: Any, **kwargs: Any) -> None:
        if is_exporting():
            stock(*args, **kwargs)

    hide(__init__)
    return replacing(DTensor, "__init__", __init__)


def as_one_call(function: Callable[..., Any], is_traceable: bool = False) -> Callable[..., Any]:
    """For an op that does not pass through the hook, and whose code Dynamo must not read.

    The graph breaks at the call, or if `is_traceable` records it. The arguments must then be tensors and numbers.
    """
    if not torch.compiler.is_dynamo_compiling():
        return function
    wrap: Callable[[Any], Callable[..., Any]] = (
        torch._dynamo.nonstrict_trace if is_traceable else torch.compiler.disable
    )
    return wrap(function)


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
        if may_leave_frame():
            raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside a graph of dynamic sizes") from None
        return dispatch.tree_map_only(object, _static, call)
    return None


def is_in_frame() -> bool:
    """Whether Dynamo is tracing a function, which it could also leave uncompiled."""
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None) is not None


def may_leave_frame() -> bool:
    return is_in_frame() and not torch._dynamo.symbolic_convert.tls.current_tx.one_graph


def is_tracing_a_line() -> bool:
    """Of the user's function, rather than the making of an argument that is a view."""
    return may_leave_frame() and torch._dynamo.utils.get_current_node() is not None


def is_remaking_a_result() -> bool:
    """A graph's result that is a view is made again from its base, at an offset that DTensor has forgotten."""
    return any(frame.f_code.co_name == "gen_alias_from_base" for frame, _ in traceback.walk_stack(None))


def leave_frame(why: str) -> None:
    """Run the whole function uncompiled."""
    raise torch._dynamo.exc.Unsupported(f"meshfold runs this function outside a graph: {why}", skip_frame=True)


def real_inputs(x: torch.Tensor) -> list[Any]:
    """The arguments of the function being traced whose stand-ins share their memory with `x`."""
    inputs = torch._dynamo.symbolic_convert.tls.current_tx.output.graphargs if is_in_frame() else []
    own = x.untyped_storage()
    return [
        each.example
        for each in inputs
        if isinstance(each.fake_tensor, DTensor) and each.fake_tensor.untyped_storage() is own
    ]


def real_plain_operands() -> list[torch.Tensor]:
    """The real plain inputs of the function being traced, from which the current call's plain operands come."""
    node = torch._dynamo.utils.get_current_node() if is_in_frame() else None
    waiting, found = list(node.all_input_nodes) if node else [], {}
    for each in waiting:  # The list grows meanwhile.
        if each not in found and not isinstance(each.meta.get("example_value"), DTensor):
            found[each] = getattr(each.meta.get("grapharg"), "example", None)
            waiting += each.all_input_nodes
    return [x for x in found.values() if isinstance(x, torch.Tensor)]


def admit(op: str, eager: bool) -> None:
    """Call before an op is traced into a graph."""
    if eager:
        raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside the graph")
    _guard_global_shapes()
    graph_collectives.set_pinning(True)
    # A graph holds its rank's offsets, and all ranks share the cache on disk.
    _set_cache_tag(f"<meshfold {__version__} rank {dist.get_rank()}>")

"""Living with torch.compile, which traces through the hook without knowing that it is there."""

import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.overrides import TorchFunctionMode

from meshfold._torch import dispatch
from meshfold._torch.comm import graph_collectives
from meshfold._torch.graphs import opaque, symbols, tangents, views
from meshfold._torch.patches import Patch, Stack, replacing
from meshfold._version import __version__


def _is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


# Before 2.13, PyTorch's own test is false in the code that Dynamo runs on fake tensors.
is_active: Callable[[], bool] = _is_tracing if torch.__version__ < (2, 13) else torch.compiler.is_compiling  # type: ignore[operator]


def _patches_for_any_graph() -> Iterator[Patch]:
    yield tangents.for_unused_results()
    yield symbols.chunking_without_guards()
    yield symbols.opening_shards()
    yield views.taken_afterwards()
    yield views.rebuilding_strided_shards()


_for_any_graph = Stack(_patches_for_any_graph)
_for_inductor = Stack(lambda: [opaque.keeping_order(), opaque.keeping_calls()])


def _set_cache_tag(ours: str) -> None:
    config = torch.compiler.config
    config.cache_key_tag = re.sub(r"<meshfold .*?>", "", config.cache_key_tag) + ours


def forget_graphs() -> None:
    """Call when the hook comes or goes: no guard would notice."""
    _set_cache_tag("")
    graph_collectives.set_pinning(False)
    _for_inductor.remove()
    _for_any_graph.remove()
    torch._dynamo.reset_code_caches()


def _skip(function: Callable[..., Any], with_its_calls: bool) -> None:
    frames = torch._C._dynamo.eval_frame  # Dynamo itself takes a second to import.
    further = frames._FrameAction.SKIP if with_its_calls else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, further))


def hide(function: Callable[..., Any]) -> None:
    """After a graph break, let `function` and all that it calls run as they are."""
    _skip(function, with_its_calls=True)


class EagerFunctionMode(TorchFunctionMode):
    """A mode that Dynamo leaves out of its graphs. Tracing through one is slow, and breaks at some calls."""

    def __init_subclass__(cls) -> None:
        hide(cls.__torch_function__)


def ignoring_eager_modes() -> Patch:
    def has_mode(state: Any) -> bool:
        return any(not isinstance(getattr(each, "value", None), EagerFunctionMode) for each in state.mode_stack)

    return replacing(
        torch._dynamo.variables.torch_function.SymbolicTorchFunctionState, "in_torch_function_mode", has_mode
    )


def outside_graphs(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a method, but not out of the functions that it passes to its second argument."""
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    def compiled_by(compiler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = set_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(before)

    def uncompiled(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            return method(self, partial(compiled_by, compiler), *args, **kwargs)
        finally:
            set_compiler(compiler)

    uncompiled._torchdynamo_disable = True
    uncompiled._torchdynamo_disable_msg = "shard_input cuts the input outside the graph. Compile the model's layers."
    _skip(uncompiled, with_its_calls=False)
    return uncompiled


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
                for dim, size in enumerate(variable.as_proxy().node.meta["example_value"].shape):
                    if not isinstance(size, torch.SymInt):  # An open size has guards of its own.
                        known = dynamo.source.GetItemSource(shape, dim)
                        dynamo.guards.install_guard(known.make_guard(dynamo.guards.GuardBuilder.EQUALS_MATCH))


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
        if is_tracing_a_line():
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
    if not is_in_frame():
        return []
    # A checkpoint's body has a graph of its own, whose inputs know nothing of the real ones.
    graph = torch._dynamo.symbolic_convert.tls.current_tx.output.root_tracer.graph
    inputs = [node.meta["grapharg"] for node in graph.find_nodes(op="placeholder")]
    own = x.untyped_storage()
    return [
        each.example
        for each in inputs
        if isinstance(each.fake_tensor, DTensor) and each.fake_tensor.untyped_storage() is own
    ]


def keep_out_of_graph(tensors: Sequence[torch.Tensor], is_kept_out: Callable[[Any], bool], why: str) -> None:
    """Break the graph before a call that reads certain watched inputs. The graph then needs none of their data."""
    if is_tracing_a_line() and any(is_kept_out(each) for x in tensors for each in real_inputs(x)):
        raise torch._dynamo.exc.Unsupported(f"meshfold makes this call outside the graph: {why}")


def real_plain_operands() -> list[torch.Tensor]:
    """The real plain inputs of the function being traced, from which the current call's plain operands come."""
    if not (is_in_frame() and (node := torch._dynamo.utils.get_current_node())):
        return []
    tracers = torch._dynamo.symbolic_convert.tls.current_tx.output.tracers  # A checkpoint's body has one of its own.
    outside = {inner.node: [outer.node] for each in tracers for outer, inner in each.lifted_freevars.items()}
    waiting, found = list(node.all_input_nodes), {}
    for each in waiting:  # The list grows meanwhile.
        if each not in found and not isinstance(each.meta.get("example_value"), DTensor):
            found[each] = getattr(each.meta.get("grapharg"), "example", None)
            waiting += outside.get(each, each.all_input_nodes)
    return [x for x in found.values() if isinstance(x, torch.Tensor)]


def admit(op: str, eager: bool) -> None:
    """Call before an op is traced into a graph."""
    if eager:
        raise torch._dynamo.exc.Unsupported(f"meshfold runs {op} outside the graph")
    _guard_global_shapes()
    graph_collectives.set_pinning(True)
    _for_any_graph.install()
    if "torch._inductor.compile_fx" in sys.modules:
        _for_inductor.install()
    # A graph holds its rank's offsets, and all ranks share the cache on disk.
    _set_cache_tag(f"<meshfold {__version__} rank {dist.get_rank()}>")

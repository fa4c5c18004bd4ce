"""Make the views that a graph returns outside that graph.

AOTAutograd remakes such a view from its strides and offset, which say nothing of shards, and it refuses results that
share memory if any is a DTensor. So the compiler gets a graph that returns the bases, and the views are taken eagerly.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor

from meshfold._torch import dtensor, hook
from meshfold._torch.patches import Patch, replacing, wrapping

_CHANGE_SHAPE = frozenset(
    {"as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "transpose_", "unsqueeze_"}
)


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _way_from_base(node: fx.Node) -> list[fx.Node]:
    """The calls that make a view, from the last. Nothing if it is no view, or if they cannot be made again."""
    view, found = _value(node), []
    if not (isinstance(view, Tensor) and view._is_view()):
        return []
    base = dtensor.base_of(view)
    while node.op != "placeholder" and (x := _value(node)) is not base:
        is_piece = node.target is operator.getitem and isinstance(_value(node.args[0]), list | tuple)
        if not node.args or not isinstance(parent := node.args[0], fx.Node):
            return []
        before = _value(parent)
        if not (is_piece or (isinstance(before, Tensor) and dtensor.base_of(before) is base)):
            return []
        if isinstance(x, Tensor) and x.requires_grad != base.requires_grad:
            return []
        found.append(node)
        node = parent
    return found


def _split(module: fx.GraphModule) -> fx.GraphModule | None:
    """Change `module`, and give one that makes its former results from its arguments and its new results."""
    graph = module.graph
    end = graph.output_node()
    results = [*end.args[0]]  # type: ignore[misc]
    if not any(isinstance(_value(each), DTensor) for each in results):
        return None
    with hook.unhooked():
        moved = {node for each in results if isinstance(each, fx.Node) for node in _way_from_base(each)}
    if not moved or any(node.target in _CHANGE_SHAPE for node in graph.nodes if isinstance(node.target, str)):
        return None
    rest = fx.Graph()
    known: dict[fx.Node, Any] = {node: rest.placeholder(node.name) for node in graph.find_nodes(op="placeholder")}
    computed, needed = rest.placeholder("meshfold_results"), list[fx.Node]()

    def find(node: fx.Node) -> Any:
        if node in known:
            pass
        elif node not in moved:
            known[node] = rest.call_function(operator.getitem, (computed, len(needed)))
            needed.append(node)
        elif _value(node) is _value(node.args[0]):  # It has written to its argument, or had nothing to do.
            known[node] = find(node.args[0])  # type: ignore[arg-type]
        else:
            known[node] = rest.node_copy(node, find)
        return known[node]

    rest.output(fx.map_arg(tuple(results), find))
    end.args = (tuple(needed),)
    module.recompile()
    return fx.GraphModule(module, rest)


def taken_afterwards() -> Patch:
    def compile_graph(stock: Callable[..., Any], output: Any, module: fx.GraphModule, *args: Any) -> Any:
        rest, compiled = _split(module), stock(output, module, *args)
        if rest is None:
            return compiled
        finish = rest.forward
        return lambda *inputs: finish(*inputs, compiled(*inputs))

    return wrapping(torch._dynamo.output_graph.OutputGraph, "call_user_compiler", compile_graph)


def rebuilding_strided_shards() -> Patch:
    """A flattened batch has a strided shard. DTensor's own way to rebuild a graph's result refuses one."""
    stock: Callable[..., Any] = DTensor.__tensor_unflatten__

    def unflatten(inner: dict[str, Any], described: Any, shape: Any, strides: Any) -> Any:
        if not ("device_mesh" in inner and any(hasattr(each, "split_factor") for each in described[0])):
            return stock(inner, described, shape, strides)
        placements, meta, order, requires_grad = described
        spec = dtensor.make_spec(inner["device_mesh"], placements, shape, strides, meta.dtype, False)
        if spec.shard_order != order:
            spec = dtensor.make_spec(inner["device_mesh"], placements, shape, strides, meta.dtype, True)
        return DTensor.__new__(DTensor, inner["_local_tensor"], spec, requires_grad=requires_grad)

    return replacing(DTensor, "__tensor_unflatten__", staticmethod(unflatten))

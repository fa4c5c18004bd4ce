"""Keep the collectives of a compiled graph where the eager program has them.

Each rank compiles its own graph, and the graphs differ: a rank may send nothing, receive nothing or hold an empty
shard. PyTorch splits a graph into a forward and a backward by how its data flows. So on some ranks only, it would

- move a collective of the backward into the forward, because what that rank sends does not depend on a gradient;
- merge two collectives, because that rank sends the same in both;
- repeat a checkpointed collective in the backward, because that rank needs its result there.

The ranks would then wait for each other in different collectives. A pass over the joint graph rules out all three.
"""

import importlib
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx
from torch._library.fake_class_registry import FakeScriptObject
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import CheckpointPolicy

from meshfold._torch.graphs import opaque

_KEPT = "meshfold keeps this"
_BEFORE_ANY_START = -(1 << 60)
_aten = torch.ops.aten


def _is_collective(node: fx.Node) -> bool:
    """Waits count too."""
    return getattr(node.target, "namespace", None) in ("_c10d_functional", "_dtensor")


def _is_wait(node: fx.Node) -> bool:
    return node.target is torch.ops._c10d_functional.wait_tensor.default


def _is_in_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def _is_even(node: fx.Node) -> bool:
    """Whether it is a gather or scatter of DTensor's or FSDP's, whose memory a checkpoint is meant to spare."""
    started: Any = node.args[0] if _is_wait(node) else node
    is_bytes = getattr(started.meta.get("val"), "dtype", None) == torch.uint8  # as meshfold sends its own
    return any(name in str(started.target) for name in ("all_gather", "reduce_scatter")) and not is_bytes


def _make_distinct(node: fx.Node, number: int) -> None:
    """Its data passes through a slice that takes everything, in a spelling that no other collective has."""
    data = node.args[0]
    if isinstance(data, fx.Node) and isinstance(value := data.meta.get("val"), Tensor) and value.ndim:
        with node.graph.inserting_before(node):
            whole = node.graph.call_function(_aten.slice.Tensor, (data, 0, _BEFORE_ANY_START - number))
        whole.meta["val"] = value
        whole.meta.update({key: node.meta[key] for key in ("recompute", "ac_graph_id") if key in node.meta})
        node.update_arg(0, whole)


def _mark_start_of_backward(graph: fx.Graph, first: fx.Node) -> None:
    """PyTorch delays or drops all that comes before the first use of a gradient. This use does nothing."""
    for tangent in graph.find_nodes(op="placeholder"):
        if "tangents" in tangent.target and isinstance(value := tangent.meta.get("val"), Tensor):
            with graph.inserting_before(first):
                use = graph.call_function(_aten._assert_tensor_metadata.default, (tangent, None, None, value.dtype))
            use.meta.update(val=None, partitioner_tag="is_backward")
            return


def _pin(graph: fx.Graph) -> None:
    for number, node in enumerate(graph.find_nodes(op="call_function", target=opaque.OP)):
        node.update_arg(opaque.PLACE, number)
        if _is_in_backward(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
    collectives = [node for node in graph.nodes if _is_collective(node)]
    for number, node in enumerate(collectives):
        if not (_is_wait(node) or _is_even(node)):
            _make_distinct(node, number)
    if first := next(filter(_is_in_backward, collectives), None):
        _mark_start_of_backward(graph, first)
    for node in collectives:
        if _is_in_backward(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
        elif not _is_even(node):
            node.meta.update(partitioner_tag="must_be_in_forward", recompute=CheckpointPolicy.MUST_SAVE)


def _exempt_from_checkpoints(graph: fx.Graph) -> None:
    """Random ops too, attention among them: if a mesh is an input, PyTorch 2.13 raises rather than repeat one."""
    has_mesh = any(
        isinstance(x.meta.get("val"), FakeScriptObject | DeviceMesh) for x in graph.find_nodes(op="placeholder")
    )
    for node in graph.nodes:
        maker: Any = node.args[0] if node.target is operator.getitem else node
        is_random = torch.Tag.nondeterministic_seeded in getattr(maker.target, "tags", ())
        if _KEPT in node.meta.get("custom", ()) or (is_random and has_mesh):
            node.meta.pop("recompute", None)


def not_recomputed() -> AbstractContextManager[Any]:
    """A compiled checkpoint saves what is computed inside, rather than all that collectives have brought for it."""
    marking: AbstractContextManager[Any] = fx.traceback.annotate({_KEPT: True})
    return marking


class _Pass:
    def __init__(self, users_own: Callable[[fx.GraphModule, Any], fx.GraphModule] | None) -> None:
        self.users_own = users_own

    def __call__(self, module: fx.GraphModule, inputs: Any) -> fx.GraphModule:
        module = self.users_own(module, inputs) if self.users_own else module
        _exempt_from_checkpoints(module.graph)
        _pin(module.graph)
        module.recompile()
        return module


def set_pinning(is_on: bool) -> None:
    """For all graphs that are compiled from now on. A pass that the user has set runs first."""
    config: Any = importlib.import_module("torch._functorch.config")
    current = config.joint_custom_pass
    if is_on != isinstance(current, _Pass):
        config.joint_custom_pass = _Pass(current) if is_on else current.users_own

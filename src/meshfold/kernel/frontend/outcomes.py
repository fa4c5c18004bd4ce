"""Find out what a call into PyTorch would give, by tracing that call alone."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold._torch.stand_ins import Switches
from meshfold.kernel.frontend.graph import Input
from meshfold.kernel.frontend.steps import Call, Number
from meshfold.kernel.frontend.trace import Tracer, tracing
from meshfold.kernel.frontend.traced import Traced, UnsupportedDtypeError, pointwise, traced
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import walk

_IN_A_VIEW = (Kind.INPUT, Kind.WINDOW, Kind.REARRANGE, Primitive.DETACH)


class Outcome(NamedTuple):
    """What a call gives, if a kernel can do its work."""

    results: tuple[Input | int, ...]  # the layout of a new tensor, or the position of an operand that comes back
    container: Callable[[list[Tensor]], Any] | None  # None for one tensor, or none
    is_view: bool
    draws: bool


class Instead(Enum):
    """What to do with any other call."""

    CALL_IT = auto()  # it involves no tensor, as `torch.device("cpu")`
    GO_EAGER = auto()


def _is_pytorchs(function: Callable[..., Any]) -> bool:
    """Other functions may read their author's state. The methods of tensors name no module."""
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return module == "torch._ops.aten"
    return module.partition(".")[0] in ("torch", "meshfold")


def _operand(tracer: Tracer, layout: Input, is_input: bool) -> Traced:
    x = tracer.input_like(layout)
    if is_input or not x.is_contiguous():
        return x
    return traced(pointwise(Primitive.DETACH, x.node.dtype, x.node), x.dtype)  # a value, which has no memory yet


def outcome_of(
    call: Call, numbers: Sequence[Number], layouts: Sequence[Input], slots: Sequence[int], tracer: Tracer
) -> Outcome | Instead:
    """Raises the call's own error, and `UnsupportedOpError` if it has an op that no kernel has."""
    if any(Switches(*call.switches).autocast[1:]):  # traced tensors claim to be on the CPU, and would miss it
        return Instead.GO_EAGER
    try:
        with dispatch.without_dispatch_modes(), torch.inference_mode(False):
            operands = [_operand(tracer, layout, slot < 0) for layout, slot in zip(layouts, slots, strict=True)]
        with tracing(tracer):
            result = call.make(operands, numbers, is_traced=True)
    except UnsupportedDtypeError:
        return Instead.GO_EAGER
    except Exception:
        if tracer.ops:
            raise
        return Instead.GO_EAGER  # it may need real tensors, as `tolist` does. If not, PyTorch raises this again.
    is_sequence = isinstance(result, tuple | list)
    tensors = result if is_sequence else [] if result is None else [result]
    if not (tracer.ops or operands or isinstance(result, Tensor)):
        return Instead.CALL_IT
    if not tracer.ops and (not tensors or call.function.__name__.endswith("_")):  # a hook, a flag or the like is set
        return Instead.GO_EAGER
    if not (_is_pytorchs(call.function) and all(isinstance(x, Traced) and not x.requires_grad for x in tensors)):
        return Instead.GO_EAGER
    places = {id(x): n for n, x in enumerate(operands)}
    results = tuple(places.get(id(x), Input(tuple(x.shape), x.stride(), x.dtype)) for x in tensors)
    computes = any(each.op not in _IN_A_VIEW for each in walk(x.node for x in tensors))
    is_view = not (computes or any(x.writable for x in tensors))
    return Outcome(results, type(result) if is_sequence else None, is_view, tracer.draws > 0)

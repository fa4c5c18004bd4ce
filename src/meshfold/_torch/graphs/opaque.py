"""A node of a compiled graph that runs meshfold's eager code when the graph does.

A plan needs numbers, and differs between ranks. A graph that held it would serve one length, and the compiler could
rearrange each rank's collectives in another way. So a graph holds only this op, with the shapes of its results.

Graphs are cached on disk, and then not traced again. So the op names its runner, and carries the rest as JSON.
"""

import importlib
import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from meshfold._torch import dispatch
from meshfold._torch.patches import Patch, wrapping

# Each gets its JSON, the tensors and the numbers, and gives tensors of the promised shapes.
Runner = Callable[[Any, list[Tensor], list[int]], Sequence[Tensor]]
RUNNERS: dict[str, Runner] = {}

_library = torch.library.Library("meshfold_graph", "DEF")
_library.define(
    "call(str runner, str details, Tensor[] tensors, SymInt[] numbers, str results, SymInt[] sizes, int place)"
    " -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)
OP = torch.ops.meshfold_graph.call.default
PLACE = 6  # The argument by which the compiler's pass keeps equal calls from being merged.

_parsed: Callable[[str], Any] = lru_cache(maxsize=1024)(json.loads)


class Promise(NamedTuple):
    """A result. It has no gaps, and its dims lie in memory in `order`, from the outermost."""

    shape: Sequence[Any]
    order: Sequence[int] | None
    dtype: torch.dtype
    device: torch.device


def call(
    runner: str, details: Any, tensors: Sequence[Tensor], numbers: Sequence[Any], results: Sequence[Promise]
) -> list[Tensor]:
    described = [
        [[*(each.order or range(len(each.shape)))], str(each.dtype).removeprefix("torch."), str(each.device)]
        for each in results
    ]
    sizes, tensors = [size for each in results for size in each.shape], [x.detach() for x in tensors]
    found: list[Tensor] = OP(runner, json.dumps(details), tensors, [*numbers], json.dumps(described), sizes, 0)
    return found


def _promises(results: str, sizes: Sequence[Any]) -> list[Promise]:
    remaining = iter(sizes)
    return [
        Promise([*islice(remaining, len(order))], order, getattr(torch, dtype), device)
        for order, dtype, device in _parsed(results)
    ]


def _empty(promise: Promise) -> Tensor:
    strides, step = [0] * len(promise.shape), 1
    for dim in reversed(promise.order or ()):
        strides[dim], step = step, step * torch.sym_max(promise.shape[dim], 1)
    return torch.empty_strided(promise.shape, strides, dtype=promise.dtype, device=promise.device)


def _traced(runner: str, details: str, tensors: Any, numbers: Any, results: str, sizes: Any, place: int) -> Any:
    return [*map(_empty, _promises(results, sizes))]


def as_promised(x: Tensor, order: Sequence[int] | None, others: Sequence[Tensor]) -> Tensor:
    """`x` as the compiler takes a result to be: with memory of its own, and dense in this order."""
    order = [*(order or range(x.ndim))]
    is_fit = x.permute(order).is_contiguous() and not (x.storage_offset() or x.is_conj() or x.is_neg())
    if is_fit and not (x.numel() and any(dispatch.share_memory(x, other) for other in others)):
        return x
    return _empty(Promise(x.shape, order, x.dtype, x.device)).copy_(x)


def _run(runner: str, details: str, tensors: Any, numbers: Any, results: str, sizes: Any, place: int) -> Any:
    found: list[Tensor] = []
    for x, promise in zip(RUNNERS[runner](_parsed(details), tensors, numbers), _promises(results, sizes), strict=True):
        if [*x.shape] != promise.shape or x.dtype != promise.dtype:
            raise RuntimeError(f"a compiled graph expects {promise} from {details}, but got {x.dtype}{[*x.shape]}")
        found.append(as_promised(x, promise.order, [*tensors, *found]))
    return found


def _above_modes(*args: Any) -> Any:
    """A dispatch mode, such as `traffic`, should see the ops inside this one. A tracer must not."""
    if not (dispatch.is_recording() or any(map(is_fake, args[2]))):
        return _run(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return OP(*args)


_library.impl("call", _above_modes, "Autograd")
_library.impl("call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("meshfold_graph::call", _traced, lib=_library)


def keeping_order() -> Patch:
    """Inductor keeps collectives in their order, and while it does so is told that this op is one."""
    comms = importlib.import_module("torch._inductor.comms")

    def is_collective(stock: Callable[..., bool], node: Any, *args: Any, **kwargs: Any) -> bool:
        return getattr(getattr(node, "node", None), "op_overload", None) is OP or stock(node, *args, **kwargs)

    def decide(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with wrapping(comms, "contains_collective", is_collective):
            return stock(*args, **kwargs)

    return wrapping(comms, "decide_global_ordering_of_comms", decide)


def keeping_calls() -> Patch:
    """On a rank whose shard is empty, nothing reads a call's results. Inductor must still make it, for the others."""

    def has_side_effects(stock: Callable[..., bool], kernel: Any) -> bool:
        return kernel.op_overload is OP or stock(kernel)

    return wrapping(importlib.import_module("torch._inductor.ir").FallbackKernel, "has_side_effects", has_side_effects)

"""Pass 1: run a function on tensors without data, and record what it does as a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch, hook
from meshfold.kernel.frontend.aten.decompose import DECOMPOSITIONS
from meshfold.kernel.frontend.aten.lookups import LOOKUPS
from meshfold.kernel.frontend.aten.philox import SAMPLERS
from meshfold.kernel.frontend.aten.primitives import PRIMITIVES
from meshfold.kernel.frontend.graph import Graph, Input, Refusal
from meshfold.kernel.frontend.sinking import with_views_on_factors
from meshfold.kernel.frontend.traced import (
    Traced,
    UnsupportedDtypeError,
    pointwise,
    rounded,
    stand_in,
    traced,
    viewed,
    widened,
)
from meshfold.kernel.ir.kinds import Kind, Primitive
from meshfold.kernel.ir.nodes import Node, UnsupportedOpError, node

Describe = Callable[[Tensor], Input | None]

SEED = torch.empty((), dtype=torch.int64, device="meta")  # among the captured tensors, it stands for each call's own

_TAKES_SHAPE_AT = {"full": 0, "zeros": 0, "ones": 0, "new_full": 1, "new_zeros": 1, "new_ones": 1}
_BETTER_IN_PYTORCH = ("mm", "bmm", "addmm", "mv", "dot", "topk", "gather")


def _mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """An op's arguments, with `function` applied to each tensor. A pytree would take longer than the op."""
    if isinstance(given, dict):
        return {name: _mapped(function, each) for name, each in given.items()}
    if isinstance(given, list | tuple):
        return [_mapped(function, each) for each in given]
    return function(given) if isinstance(given, Tensor) else given


def _refuse_complex(x: Tensor) -> None:
    if x.is_complex():
        raise UnsupportedDtypeError("kernels read complex numbers only through view_as_real")


def _rehearse(op: dispatch.Overload, args: Any, kwargs: Any) -> Any:
    """Run `op` on one-element tensors, for PyTorch's own dtypes and errors."""
    name = dispatch.op_name(op)
    if name in LOOKUPS:  # whose indices would not fit those
        metas, meta_kwargs = _mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs))
        return op(*metas, **meta_kwargs)
    small, small_kwargs = _mapped(stand_in, (args, kwargs))
    if name in _TAKES_SHAPE_AT:
        small[_TAKES_SHAPE_AT[name]] = [1]
    elif name == "arange":
        small = [type(bound)(1) for bound in args]
    elif name == "native_layer_norm":
        small[1] = [1] * len(args[1])
    elif name in ("var", "std", "var_mean", "std_mean"):
        small_kwargs["correction"] = 0
    return op(*small, **small_kwargs)


class Tracer(dispatch.EagerMode):
    """Without a graph, numbers go into the code; otherwise they are passed at run time, so sizes may be among them.

    With `recorded`, the graph is to be differentiated.
    """

    def __init__(self, graph: Graph | None, describe: Describe = lambda _: None, recorded: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self._describe, self.recorded = graph, describe, recorded
        self._adopted: dict[int, Traced] = {}
        self.captured: list[Tensor] = []
        self.refusals: list[tuple[Node, Refusal]] = []
        self.draws = self.largest = self.ops = 0

    def number(self, value: float, dtype: torch.dtype) -> Node:
        if isinstance(value, complex):
            raise UnsupportedDtypeError("there are no kernels for complex numbers")
        return self.graph.add_number(value, dtype) if self.graph else node(Kind.CONST, dtype, attr=value)

    def seed(self) -> Node:
        return self.adopt(SEED).node

    def refuse(self, condition: Node, message: str, error: type[Exception] = RuntimeError) -> None:
        self.refusals.append((condition, (error, message)))

    def add_input(self, x: Tensor) -> Traced:
        layout = Input((), (), x.dtype) if x is SEED else self._describe(x)
        if not layout or (x.is_complex() and x.requires_grad and self.recorded):
            raise UnsupportedDtypeError(
                f"this target has no kernels for a {type(x).__name__} of {x.dtype} on {x.device}"
            )
        return self.input_like(layout)

    def input_like(self, layout: Input) -> Traced:
        if not self.graph:
            raise UnsupportedDtypeError("the code of a fold reads no tensors but its arguments")
        if layout.dtype.is_complex:  # its node is the pairs of real numbers, for `view_as_real` to hand out
            pairs = Input((*layout.shape, 2), (*(2 * stride for stride in layout.strides), 1), layout.dtype.to_real())
            result = Traced.make(layout.shape, layout.strides, layout.dtype)
            result.node = traced(self.graph.add_input(pairs), pairs.dtype).node
        else:
            result = traced(self.graph.add_input(layout), layout.dtype)
        result.writable = False
        return result

    def adopt(self, x: Tensor) -> Traced:
        if isinstance(x, Traced):
            return x
        if id(x) not in self._adopted:
            self._adopted[id(x)] = self.add_input(x)
            self.captured.append(x)
        return self._adopted[id(x)]

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops += 1
        args, kwargs = _mapped(self.adopt, (args, kwargs or {}))
        name = dispatch.op_name(func)
        if kwargs.get("device") is not None and kwargs["device"].type != "cpu":
            if not self._describe(torch.empty(0, device=kwargs["device"])):
                raise UnsupportedDtypeError(f"this target has no kernels for {kwargs['device']}")
            kwargs["device"] = torch.device("cpu")
        if dispatch.has_composite_body(func):
            with self:
                return func.decompose(*args, **kwargs)
        if name == "view_as_real" and args[0].is_complex():
            return _read_only(traced(args[0].node, args[0].dtype.to_real()))
        _mapped(_refuse_complex, (args, kwargs))
        if name == "detach" and self.recorded:
            return _read_only(traced(pointwise(Primitive.DETACH, args[0].node.dtype, args[0].node), args[0].dtype))
        if (func.is_view or name == "_unsafe_view") and name != "as_strided":
            return self._view(func, args, kwargs)
        in_place = dispatch.mutates(func)
        if name in SAMPLERS and not dispatch.out_names(func):
            with self:
                result = SAMPLERS[name](self, *args, **kwargs)
        else:
            result = self._apply(func, name.removesuffix("_") if in_place else name, args, kwargs)
        return self._overwrite(func, args[0], result) if in_place else result

    def _apply(self, func: dispatch.Overload, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "div" and kwargs.get("rounding_mode") == "floor":
            name = "floor_divide"
        if name == "_local_scalar_dense":
            raise UnsupportedOpError("fuse cannot trace .item(), or control flow that depends on a tensor's values")
        if dispatch.out_names(func) or not (name in PRIMITIVES or name in DECOMPOSITIONS or name in LOOKUPS):
            known = "pointwise ops, views, casts, reductions, products and losses"
            raise UnsupportedOpError(f"fuse cannot trace {func}: it handles {known}")
        result = self._compute(name, _rehearse(func, args, kwargs), args, kwargs)
        self.largest = max(self.largest, result.numel() if isinstance(result, Tensor) else 0)
        return result

    def _compute(self, name: str, rehearsed: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in PRIMITIVES:
            return _typed(PRIMITIVES[name](self, rehearsed.dtype, *args, **kwargs), rehearsed.dtype)
        with self:
            steps = partial(LOOKUPS[name], self) if name in LOOKUPS else DECOMPOSITIONS[name]
            result = steps(*args, **({} if name == "floor_divide" else kwargs))
        if isinstance(rehearsed, Tensor):
            return _typed(result.node, rehearsed.dtype)
        return tuple(
            r if each is None else _typed(each.node, r.dtype) for each, r in zip(result, rehearsed, strict=True)
        )

    def _view(self, op: dispatch.Overload, args: Any, kwargs: Any) -> Any:
        x: Traced = args[0]
        before = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

        def follow(after: Tensor) -> Traced:
            if after.dtype != x.dtype:
                raise UnsupportedOpError(f"fuse cannot trace {op}: it reinterprets bits")
            view = traced(viewed(x.node, before, after), x.dtype)
            view.writable = x.writable = False
            return view

        return dispatch.tree_map_only(Tensor, follow, op(before, *args[1:], **kwargs))

    def _overwrite(self, op: dispatch.Overload, target: Traced, result: Traced) -> Traced:
        if not target.writable:
            raise UnsupportedOpError(
                f"fuse cannot trace {op} on an input or a tensor that has views; write it out of place"
            )
        if result.shape != target.shape:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(result.shape)}"
            )
        target.node = result.node
        return target


class FaithfulTracer(Tracer):
    """Refuses what a kernel would do otherwise than PyTorch, or more slowly, and rounds where PyTorch does."""

    _is_inside_op = False

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_inside_op:
            return super().__torch_dispatch__(func, types, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags or dispatch.op_name(func) in _BETTER_IN_PYTORCH:
            raise UnsupportedDtypeError(f"{func} is left to PyTorch")
        self._is_inside_op = True
        try:
            result = super().__torch_dispatch__(func, types, args, kwargs)
        finally:
            self._is_inside_op = False
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, Traced) and not func.is_view and x.node.op is not Kind.WINDOW:
                x.node = rounded(x.node, x.dtype)  # PyTorch stores 16-bit floats after each op
        return result


def _typed(value: Node, dtype: torch.dtype) -> Traced:
    """Narrow integers wrap after every op. Narrow floats stay in float32 until they are cast or stored."""
    return traced(widened(value, dtype) if dtype.is_floating_point else rounded(value, dtype), dtype)


def _read_only(x: Traced) -> Traced:
    x.writable = False
    return x


@contextmanager
def tracing(tracer: Tracer) -> Iterator[None]:
    plainly = dispatch.without_dispatch_modes, dispatch.without_saved_tensor_hooks, hook.unhooked
    with ExitStack() as stack:
        for context in (
            *plainly,
            partial(torch.inference_mode, False),
            partial(torch.set_grad_enabled, tracer.recorded),
        ):
            stack.enter_context(context())
        with tracer:
            yield


def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], tracer: Tracer) -> Graph:
    """The graph's inputs are `inputs`, and then `tracer.captured`."""
    graph = tracer.graph
    assert graph
    with dispatch.without_dispatch_modes(), torch.inference_mode(False):
        arguments = [tracer.add_input(x) for x in inputs]
        with tracing(tracer):
            outputs = list(function(*arguments))
            outputs += [traced(condition).any() for condition, _ in tracer.refusals]
        values = with_views_on_factors([traced(tracer.adopt(x).node, x.dtype).node for x in outputs])
    graph.outputs = [(value, x.dtype) for value, x in zip(values, outputs, strict=True)]
    graph.errors = [error for _, error in tracer.refusals]
    return graph

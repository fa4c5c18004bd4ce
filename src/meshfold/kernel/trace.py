"""Pass 1: run a function on tensors without data, and record what it does as a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshfold._torch import dispatch
from meshfold.kernel.decompose import DECOMPOSITIONS
from meshfold.kernel.ir import Node, UnsupportedOpError, node, register_dtype
from meshfold.kernel.primitives import PRIMITIVES
from meshfold.kernel.traced import Traced, UnsupportedDtypeError, rounded, stand_in, traced, viewed, widened, window

_TAKES_SHAPE_AT = {"full": 0, "zeros": 0, "ones": 0, "new_full": 1, "new_zeros": 1, "new_ones": 1}


@dataclass
class Graph:
    """Inputs are the function's tensor arguments, then the tensors that it captured."""

    input_dtypes: list[torch.dtype] = field(default_factory=list)
    captured: list[Tensor] = field(default_factory=list)
    numbers: list[float] = field(default_factory=list)
    outputs: list[tuple[Node, torch.dtype]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # each is raised if its flag, at the end of `outputs`, is set


def is_plain(x: Tensor) -> bool:
    """Whether a kernel may read `x` through its data pointer."""
    ordinary = type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and x.layout == torch.strided
    return ordinary and not (x.is_neg() or x.is_nested or dispatch.is_transformed(x))


def _rehearse(op: dispatch.Overload, args: Any, kwargs: Any) -> Any:
    """Run `op` on one-element tensors, for PyTorch's own dtypes and errors."""
    name = dispatch.op_name(op)
    small, small_kwargs = dispatch.tree_map_only(Tensor, stand_in, (list(args), kwargs))
    if name in _TAKES_SHAPE_AT:
        small[_TAKES_SHAPE_AT[name]] = [1]
    elif name == "arange":
        small = [type(bound)(1) for bound in args]
    elif name == "native_layer_norm":
        small[1] = [1] * len(args[1])
    elif name in ("var", "std", "var_mean", "std_mean"):
        small_kwargs["correction"] = 0
    result = op(*small, **small_kwargs)
    if any(not each.is_cpu for each in (result if isinstance(result, tuple) else (result,))):
        raise UnsupportedDtypeError("there are kernels only for the CPU")
    return result


class Tracer(dispatch.TorchDispatchMode):
    """With `literal`, numbers go into the code; otherwise they are passed at run time, so sizes may be among them."""

    def __init__(self, literal: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self._literal = literal
        self._captured: dict[int, Traced] = {}
        self.refusals: list[tuple[Node, str]] = []

    def number(self, value: float, dtype: torch.dtype) -> Node:
        if isinstance(value, complex):
            raise UnsupportedDtypeError("there are no kernels for complex numbers")
        if self._literal:
            return node("const", dtype, attr=value)
        self.graph.numbers.append(value)
        passed_as = torch.float64 if isinstance(value, float) else torch.int64
        return widened(node("scalar", passed_as, attr=len(self.graph.numbers) - 1), dtype)

    def refuse(self, condition: Node, message: str) -> None:
        self.refusals.append((condition, message))

    def add_input(self, x: Tensor) -> Traced:
        if not is_plain(x):
            raise UnsupportedDtypeError(
                f"there are kernels only for dense CPU tensors, not {type(x).__name__} on {x.device}"
            )
        memory = node("input", register_dtype(x.dtype), attr=len(self.graph.input_dtypes))
        self.graph.input_dtypes.append(x.dtype)
        result = traced(window(memory, x.shape, x.stride()), x.dtype)
        result.writable = False
        return result

    def adopt(self, x: Tensor) -> Traced:
        if isinstance(x, Traced):
            return x
        if id(x) not in self._captured:
            self._captured[id(x)] = self.add_input(x)
            self.graph.captured.append(x)
        return self._captured[id(x)]

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = dispatch.tree_map_only(Tensor, self.adopt, (args, kwargs or {}))
        name = dispatch.op_name(func)
        if dispatch.is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if (func.is_view or name == "_unsafe_view") and name != "as_strided":
            return self._view(func, args, kwargs)
        in_place = dispatch.mutates(func)
        name = name.removesuffix("_") if in_place else name
        if name == "div" and kwargs.get("rounding_mode") == "floor":
            name = "floor_divide"
        if name == "_local_scalar_dense":
            raise UnsupportedOpError("fuse cannot trace .item(), or control flow that depends on a tensor's values")
        if dispatch.out_names(func) or not (name in PRIMITIVES or name in DECOMPOSITIONS):
            raise UnsupportedOpError(f"fuse cannot trace {func}: it handles pointwise ops, views, casts and reductions")
        result = self._compute(name, _rehearse(func, args, kwargs), args, kwargs)
        return self._overwrite(func, args[0], result) if in_place else result

    def _compute(self, name: str, rehearsed: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in PRIMITIVES:
            return _typed(PRIMITIVES[name](self, rehearsed.dtype, *args, **kwargs), rehearsed.dtype)
        with self:
            result = DECOMPOSITIONS[name](*args, **({} if name == "floor_divide" else kwargs))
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


def _typed(value: Node, dtype: torch.dtype) -> Traced:
    """Narrow integers wrap after every op. Narrow floats stay in float32 until they are cast or stored."""
    return traced(widened(value, dtype) if dtype.is_floating_point else rounded(value, dtype), dtype)


def trace(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Graph:
    tracer = Tracer()
    graph = tracer.graph
    with dispatch.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
        arguments = [tracer.add_input(x) for x in inputs]
        with tracer:
            outputs = list(function(*arguments))
            outputs += [traced(condition).any() for condition, _ in tracer.refusals]
        graph.outputs = [(tracer.adopt(x).node, x.dtype) for x in outputs]
    graph.errors = [message for _, message in tracer.refusals]
    return graph

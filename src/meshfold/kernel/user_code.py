"""Kernels for a user's function that promises nothing, such as the `lift` of a fold."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.kernel import fused
from meshfold.kernel.backend import Backend, Run
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.frontend.trace import Tracer, trace
from meshfold.kernel.frontend.traced import Traced, rounded
from meshfold.kernel.fused import Arguments, Returned
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import UnsupportedOpError
from meshfold.kernel.targets.base import CompilerError

SMALLEST_TO_TRACE = 1 << 22  # elements; on fewer, a trace takes longer than the few ops that it would save

_BETTER_IN_PYTORCH = ("mm", "bmm", "addmm", "mv", "dot", "topk", "gather")
_PLACEHOLDER = torch.empty(0, device="meta")

_compiled: BoundedCache[Run | None] = BoundedCache(256)


def _tensors(tree: Any) -> list[Tensor]:
    if type(tree) in (list, tuple):
        return [x for each in tree for x in _tensors(each)]
    return [tree] if isinstance(tree, Tensor) else []


def _mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Not a pytree, whose reference cycles would keep tensors alive as if the function had kept them."""
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(function, each) for each in tree)
    return function(tree) if isinstance(tree, Tensor) else tree


class _FaithfulTracer(Tracer):
    """Refuses whatever a kernel would do otherwise than PyTorch, before it has had any effect."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(Graph(), backend.describe)
        self._grad_enabled, self._inside_op = torch.is_grad_enabled(), False
        self.failed = False  # even if the function caught the error
        self.handed_out: list[weakref.ref[Tensor]] = []

    def adopt(self, x: Tensor) -> Traced:
        self._refuse_gradient(x)
        return super().adopt(x)

    def _refuse_gradient(self, *tensors: Tensor) -> None:
        if self._grad_enabled and any(x.requires_grad for x in tensors):
            raise UnsupportedOpError("autograd must follow the function")

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._inside_op:
            return super().__torch_dispatch__(func, types, args, kwargs)
        self._inside_op = True
        try:
            return self._whole_op(func, types, args, kwargs or {})
        except Exception:
            self.failed = True
            raise
        finally:
            self._inside_op = False

    def _whole_op(self, func: dispatch.Overload, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors([*args, *kwargs.values()])
        self._refuse_gradient(*tensors)
        if torch.is_grad_enabled():
            raise UnsupportedOpError("the function uses autograd itself")
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            raise UnsupportedOpError(f"{func} may depend on more than its arguments")
        if not (dispatch.mutates(func) or any(isinstance(x, Traced) for x in tensors)):
            return func(*args, **kwargs)  # a real tensor, which the function may keep for later calls
        if dispatch.op_name(func) in _BETTER_IN_PYTORCH:
            raise UnsupportedOpError(f"{func} is faster in PyTorch")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for x in _tensors(result):
            self.handed_out.append(weakref.ref(x))
            if isinstance(x, Traced) and not func.is_view and x.node.op is not Kind.WINDOW:
                x.node = rounded(x.node, x.dtype)  # PyTorch stores 16-bit floats after each op
        return result


def _kernels(graph: Graph, backend: Backend) -> Run | None:
    key = (backend, *graph.inputs, *graph.outputs, repr(graph.numbers), *graph.errors)  # nodes are interned
    if (found := _compiled.get(key, False)) is False:
        try:
            found = backend.compile(graph)
        except CompilerError as error:
            fused.go_without_compiler(backend.target, error)
            found = None
        _compiled.store(key, found)
    return cast(Run | None, found)


def _traced_call(function: Callable[..., Any], args: Any, kwargs: Any, backend: Backend) -> Any:
    """NotImplemented unless kernels can do all that the function does."""
    tracer, inputs = _FaithfulTracer(backend), _tensors([*args, *kwargs.values()])
    form: Any = None  # of the result

    def flat_function(*tensors: Tensor) -> list[Tensor]:
        nonlocal form
        tracer.handed_out += map(weakref.ref, tensors)
        remaining = iter(tensors)
        given, named = _mapped(lambda _: next(remaining), (args, [*kwargs.values()]))
        result = function(*given, **dict(zip(kwargs, named, strict=True)))
        form = _mapped(lambda _: _PLACEHOLDER, result)
        return _tensors(result)

    try:
        graph = trace(flat_function, inputs, tracer)
    except Exception:  # if the fault is the function's own, running it as it is raises that again
        return NotImplemented
    kept = any(x() is not None for x in tracer.handed_out)  # in Python state, or in a result of another type
    if tracer.failed or kept or not (kernels := _kernels(graph, backend)):
        return NotImplemented
    outputs = iter(kernels([*inputs, *tracer.captured]))
    return _mapped(lambda _: next(outputs), form)


def _backend(arguments: list[Any]) -> Backend | None:
    if torch.compiler.is_compiling() or dispatch.is_recording() or dispatch.autocast_dtypes():
        return None
    if not (target := fused.target_for(tensors := _tensors(arguments), SMALLEST_TO_TRACE)):
        return None
    device = max(tensors, key=Tensor.numel).device if target == "cuda" else torch.device("cpu")
    backend = Backend(fused.TARGETS[target], device)
    return backend if all(map(backend.describe, tensors)) else None


def user_kernel(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Like `local_kernel`, but traced on each call, so that it may read any state.

    From the first trace that fails on, the function runs as it is. In that one call its Python code runs twice.
    """
    traceable = True

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        nonlocal traceable
        if traceable and (backend := _backend([*args, *kwargs.values()])):
            if (result := _traced_call(function, args, kwargs, backend)) is not NotImplemented:
                return cast(Returned, result)
            traceable = False
        return function(*args, **kwargs)

    return run

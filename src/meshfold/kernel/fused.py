"""A function that is traced and compiled once for each layout of its arguments."""

import functools
import os
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.folds import TypedFold, is_accelerator
from meshfold.kernel import listing
from meshfold.kernel.backend import Backend, Differentiable
from meshfold.kernel.frontend.gradient import is_differentiable
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.frontend.module_state import ModuleState, modules_used
from meshfold.kernel.frontend.products import worth_keeping
from meshfold.kernel.frontend.trace import SEED, Tracer, trace
from meshfold.kernel.frontend.traced import UnsupportedDtypeError
from meshfold.kernel.pipeline import Pipeline, Scheduler
from meshfold.kernel.targets.base import CompilerError, Target
from meshfold.kernel.targets.cpu.launch import Cpu
from meshfold.kernel.targets.cuda.driver import Cuda
from meshfold.kernel.targets.cuda.emulator import Emulator

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

TARGETS: dict[str, Target] = {"cpu": Cpu(), "cuda": Cuda(), "cuda-emulator": Emulator()}
SMALLEST_FOR_KERNEL = 1 << 14  # elements; below this, a compile never pays for itself

_LEAVES = (Tensor, int, float, str, type(None), torch.dtype, TypedFold)

_warned_of_compiler = False


def _signature(leaf: object) -> tuple[object, ...]:
    return (Tensor,) if isinstance(leaf, Tensor) else (type(leaf), leaf.hex() if isinstance(leaf, float) else leaf)


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _flattened(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dispatch.TreeSpec | None]:
    """No tree if the arguments are leaves or tuples of dims, as they mostly are: a tree costs more than a launch."""
    for each in args:
        if not (isinstance(each, _LEAVES) or (type(each) is tuple and all(type(n) is int for n in each))):
            break
    else:
        if not kwargs:
            return args, None
    return dispatch.tree_flatten((args, kwargs))


def _with_tensors(leaves: Sequence[Any], tensors: Sequence[Tensor], tree: dispatch.TreeSpec | None) -> Any:
    """Rebuild `tree`, with `tensors` where `leaves` has the class `Tensor`."""
    remaining = iter(tensors)
    filled = [next(remaining) if leaf is Tensor else leaf for leaf in leaves]
    return (filled, {}) if tree is None else dispatch.tree_unflatten(filled, tree)


def _without_tensors(leaves: Sequence[Any]) -> list[Any]:
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _needs_gradient(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


class _Trace:
    """A function's graph for one layout of its arguments, and how its results are put together."""

    def __init__(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        tree: dispatch.TreeSpec | None,
        backend: Backend,
        recorded: bool,
    ) -> None:
        def flat_function(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = _with_tensors(_without_tensors(leaves), tensors, tree)
            results, self._tree = dispatch.tree_flatten(function(*args, **kwargs))
            distinct = {id(x): x for x in _tensors(results)}  # a tensor returned twice is written once
            self._leaves, self._places = (
                _without_tensors(results),
                [[*distinct].index(id(x)) for x in _tensors(results)],
            )
            return list(distinct.values())

        tracer = Tracer(Graph(), backend.describe, recorded)
        with modules_used(function, leaves) as modules:
            self.graph, self.captured = trace(flat_function, _tensors(leaves), tracer), tracer.captured
        self.captured_layouts = list(map(backend.describe, self.captured))
        self._modules = ModuleState(modules) if modules else None

    def is_stale(self, backend: Backend) -> bool:
        if self._modules and self._modules.has_changed():
            return True
        return list(map(backend.describe, self.captured)) != self.captured_layouts

    def result(self, outputs: Sequence[Tensor]) -> Any:
        if self._places and self._tree.is_leaf():
            return outputs[0]
        return _with_tensors(self._leaves, [outputs[n] for n in self._places], self._tree)


_Compiled = tuple[_Trace, Differentiable]


class Fused(Generic[Arguments, Returned]):
    """A function that runs as generated kernels where it can, and as PyTorch ops where it cannot."""

    _kind_of_backend = Backend

    def __init__(
        self, function: Callable[Arguments, Returned], target: str = "cpu", scheduler: Scheduler | None = None
    ) -> None:
        if not callable(function) or not (scheduler is None or callable(scheduler)):
            raise TypeError(
                f"fuse needs a function, got {type(scheduler if callable(function) else function).__name__}"
            )
        if target not in TARGETS:
            raise ValueError(f"fuse needs target to be one of {', '.join(map(repr, TARGETS))}; got {target!r}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._target, self._scheduler = function, TARGETS[target], scheduler
        self._on_cpu = self._kind_of_backend(self._target, torch.device("cpu"))
        self._compiled: BoundedCache[_Compiled | None] = BoundedCache(256)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if not (torch.compiler.is_compiling() or dispatch.is_recording()):
            leaves, tree = _flattened(args, kwargs)
            if (backend := self._backend(_tensors(leaves))) and (result := self._run(leaves, tree, backend)):
                returned: Returned = result[0]
                return returned
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def source(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        """The C++ or CUDA for these arguments: a complete file for each kernel, in the order in which they run."""
        pipelines, _ = self._pipelines(self._graph(args, kwargs))
        return "\n".join(kernel.source for each in pipelines for kernel in each.kernels)

    def passes(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> dict[str, str]:
        """The IR for these arguments after each pass, as text. Its format may change between releases."""
        graph = self._graph(args, kwargs)
        return listing.passes(graph, *self._pipelines(graph))

    def _graph(self, args: Any, kwargs: Any) -> Graph:
        return _Trace(self._function, *dispatch.tree_flatten((args, kwargs)), Backend(self._target, None), False).graph

    def _pipelines(self, graph: Graph) -> tuple[Sequence[Pipeline], str]:
        """Also tells what becomes of large products."""
        return [Pipeline(graph, self._target, self._scheduler)], ""

    def _backend(self, tensors: Sequence[Tensor]) -> Backend | None:
        if (kind := self._target.device_type) == "cpu":
            return self._on_cpu
        device = next((x.device for x in tensors if x.device.type == kind), None)
        if device is None and (tensors or not torch.cuda.is_available()):
            raise ValueError(
                f"a function fused for 'cuda' needs CUDA tensors, got {[str(x.device) for x in tensors]}; "
                "the target 'cuda-emulator' runs the same code on CPU tensors"
            )
        # The tracer's tensors claim to be on the CPU, and so would miss this device's autocast.
        if torch.is_autocast_enabled(kind):
            return None
        return self._kind_of_backend(self._target, device or torch.empty(0, device=kind).device)

    def _run(self, leaves: Sequence[Any], tree: dispatch.TreeSpec | None, backend: Backend) -> tuple[Any] | None:
        inputs = _tensors(leaves)
        if None in (layouts := tuple(map(backend.describe, inputs))):
            return None
        if recorded := _needs_gradient(inputs):
            inputs = [backend.admitted(x, x.requires_grad) for x in inputs]
            layouts = tuple(map(backend.describe, inputs))
        else:
            inputs = [backend.admitted(x, False) for x in inputs]
        key = (tree, backend, torch.get_default_dtype(), dispatch.autocast_dtypes(), layouts, *map(_signature, leaves))

        def find(recorded: bool) -> _Compiled | None:
            compiled = self._compiled.get((recorded, key), False)
            if compiled is False or (isinstance(compiled, tuple) and compiled[0].is_stale(backend)):
                remaining = iter(inputs)
                given = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                compiled = self._compiled.store((recorded, key), self._compile(given, tree, backend, recorded))
            return cast(_Compiled | None, compiled)

        compiled = find(recorded)
        if compiled and not recorded and _needs_gradient(compiled[0].captured):
            compiled = find(True)
        if compiled is None:
            return None
        found, function = compiled
        captured = [x if x is SEED else backend.admitted(x, _needs_gradient([x])) for x in found.captured]
        if list(map(backend.describe, captured)) != found.captured_layouts:
            return None
        return (found.result(function([*inputs, *(backend.seed() if x is SEED else x for x in captured)])),)

    def _compile(
        self, leaves: Sequence[Any], tree: dispatch.TreeSpec | None, backend: Backend, recorded: bool
    ) -> _Compiled | None:
        try:
            found = _Trace(self._function, leaves, tree, backend, recorded)
            if recorded and not is_differentiable(found.graph):
                return None
            kept = worth_keeping(found.graph) if recorded and not self._scheduler else ()
            return found, Differentiable(found.graph, backend, self._scheduler, kept)
        except UnsupportedDtypeError:
            return None
        except CompilerError as error:
            go_without_compiler(self._target, error)
            return None


def go_without_compiler(target: Target, error: CompilerError) -> None:
    """On the CPU, PyTorch's ops stand in after one warning. Any other target was asked for, so its error is raised."""
    global _warned_of_compiler
    if target is not TARGETS["cpu"]:
        raise error
    if not _warned_of_compiler:
        _warned_of_compiler = True
        advice = "Results are the same, but slower. Install g++ or clang++, or set CXX."
        warnings.warn(f"meshfold runs PyTorch ops instead of its kernels: {error}. {advice}", stacklevel=6)


def _local_target(x: Tensor) -> str | None:
    if x.is_cuda:
        return "cuda" if os.environ.get("MESHFOLD_CUDA_KERNELS") == "1" else None
    return None if is_accelerator(x.device.type) else "cpu"


def target_for(tensors: Sequence[Tensor], smallest: int) -> str | None:
    large = next((x for x in tensors if x.numel() >= smallest), None)
    return None if large is None or _needs_gradient(tensors) else _local_target(large)


def local_kernel(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For the local stage of an op. Tiny tensors skip the compiler, and so do those that autograd has to follow."""
    fused = functools.cache(functools.partial(Fused, function))

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        target = None if dispatch.is_recording() else target_for(_tensors(args), SMALLEST_FOR_KERNEL)
        return (fused(target) if target else function)(*args, **kwargs)

    return run

"""`fuse`: run all the passes for a function, once for each layout of its arguments."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.kernel.cpu.launch import Launch, allocate, stage_source
from meshfold.kernel.cpu.toolchain import CompilerError, find_compiler
from meshfold.kernel.segment import segment
from meshfold.kernel.stage import make_stage
from meshfold.kernel.trace import is_plain, trace
from meshfold.kernel.traced import UnsupportedDtypeError

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

SMALLEST_FOR_KERNEL = 1 << 14  # elements; below this, a compile never pays for itself

_warned_of_compiler = False


def _signature(leaf: object) -> tuple[object, ...]:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype
    return type(leaf), leaf.hex() if isinstance(leaf, float) else leaf


def _tensors(leaves: Sequence[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _with_tensors(leaves: Sequence[Any], tensors: Sequence[Tensor], tree: dispatch.TreeSpec) -> Any:
    """Rebuild `tree`, with `tensors` where `leaves` has the class `Tensor`."""
    remaining = iter(tensors)
    return dispatch.tree_unflatten([next(remaining) if leaf is Tensor else leaf for leaf in leaves], tree)


def _without_tensors(leaves: Sequence[Any]) -> list[Any]:
    return [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]


def _kernel_may_read(tensors: Sequence[Tensor]) -> bool:
    recording = torch.is_grad_enabled()
    return all(is_plain(x) and not (recording and x.requires_grad) for x in tensors)


class Pipeline:
    """A function's stages for one layout of its arguments."""

    def __init__(self, function: Callable[..., Any], leaves: Sequence[Any], tree: dispatch.TreeSpec) -> None:
        def flat_function(*tensors: Tensor) -> list[Tensor]:
            args, kwargs = _with_tensors(_without_tensors(leaves), tensors, tree)
            results, self._result_tree = dispatch.tree_flatten(function(*args, **kwargs))
            self._result_leaves = _without_tensors(results)
            distinct = {id(x): x for x in _tensors(results)}  # a tensor returned twice is written once
            self._returned = [list(distinct).index(id(x)) for x in _tensors(results)]
            return list(distinct.values())

        graph = trace(flat_function, _tensors(leaves))
        cut = segment(graph)
        self.stages = [make_stage(*each, cut.buffers, graph.input_dtypes, graph.numbers) for each in cut.segments]
        self.captured = graph.captured
        self.launches: list[Launch] = []
        self._captured_layouts = list(map(_signature, graph.captured))
        self._buffers, self._outputs, self._errors = list(cut.buffers.values()), cut.outputs, graph.errors

    def is_stale(self) -> bool:
        return list(map(_signature, self.captured)) != self._captured_layouts

    def compile(self) -> None:
        compiler = find_compiler()
        self.launches = [Launch(stage_source(stage), stage, binding, compiler) for stage, binding in self.stages]

    def run(self, inputs: Sequence[Tensor]) -> Any:
        tensors = [*inputs, *self.captured, *map(allocate, self._buffers)]
        for launch in self.launches:
            launch(tensors)
        outputs = [tensors[buffer] for buffer in self._outputs]
        for message, flag in zip(reversed(self._errors), reversed(outputs), strict=False):
            if flag:
                raise RuntimeError(message)
        return _with_tensors(self._result_leaves, [outputs[n] for n in self._returned], self._result_tree)


class Fused(Generic[Arguments, Returned]):
    """A function that runs as generated kernels where it can, and as PyTorch ops where it cannot."""

    def __init__(self, function: Callable[Arguments, Returned]) -> None:
        if not callable(function):
            raise TypeError(f"fuse needs a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._pipelines: BoundedCache[Pipeline | None] = BoundedCache(256)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if not torch.compiler.is_compiling():
            leaves, tree = dispatch.tree_flatten((args, kwargs))
            inputs = _tensors(leaves)
            pipeline = (
                self._pipeline(leaves, tree) if _kernel_may_read(inputs) and not dispatch.is_recording() else None
            )
            if pipeline and _kernel_may_read(pipeline.captured):
                result: Returned = pipeline.run(inputs)
                return result
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def source(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        """The C++ for these arguments: a complete file for each kernel, in the order in which they run."""
        pipeline = Pipeline(self._function, *dispatch.tree_flatten((args, kwargs)))
        return "\n".join(stage_source(stage) for stage, _ in pipeline.stages)

    def _pipeline(self, leaves: Sequence[Any], tree: dispatch.TreeSpec) -> Pipeline | None:
        key = (tree, *map(_signature, leaves), torch.get_default_dtype(), dispatch.autocast_dtypes())
        pipeline = self._pipelines.get(key)
        if key not in self._pipelines or (pipeline and pipeline.is_stale()):
            pipeline = self._pipelines.store(key, self._compile(leaves, tree))
        return pipeline

    def _compile(self, leaves: Sequence[Any], tree: dispatch.TreeSpec) -> Pipeline | None:
        global _warned_of_compiler
        try:
            pipeline = Pipeline(self._function, leaves, tree)
            pipeline.compile()
        except UnsupportedDtypeError:
            return None
        except CompilerError as error:
            if not _warned_of_compiler:
                _warned_of_compiler = True
                advice = "Results are the same, but slower. Install g++ or clang++, or set CXX."
                warnings.warn(f"meshfold runs PyTorch ops instead of its kernels: {error}. {advice}", stacklevel=4)
            return None
        return pipeline


def fuse(fn: Callable[Arguments, Returned]) -> Fused[Arguments, Returned]:
    """Compile a function of pointwise ops, views, casts and reductions into fused CPU kernels.

    `fn` is traced once for each layout of its arguments, so it should depend on nothing else. Calls that
    need gradients, or whose tensors are empty, complex, not on the CPU or subclasses, run `fn` itself.
    """
    return Fused(fn)


def local_kernel(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """`fuse` for the local stage of an op, which skips the compiler when its tensors are tiny."""
    fused = Fused(function)

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        large = not dispatch.is_recording() and any(
            isinstance(x, Tensor) and x.numel() >= SMALLEST_FOR_KERNEL for x in args
        )
        return (fused if large else function)(*args, **kwargs)

    return run

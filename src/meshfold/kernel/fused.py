"""Kernels for meshfold's own functions. They read no state, so one trace serves each layout of their arguments."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch
from meshfold.folds import TypedFold, is_accelerator
from meshfold.kernel.backend import Backend
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.frontend.trace import SEED, Tracer, trace
from meshfold.kernel.frontend.traced import UnsupportedDtypeError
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


class _Compiled:
    """A function's kernels for one layout of its arguments, and how its results are put together."""

    def __init__(
        self, function: Callable[..., Any], leaves: Sequence[Any], tree: dispatch.TreeSpec | None, backend: Backend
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

        tracer = Tracer(Graph(), backend.describe)
        self._run = backend.compile(trace(flat_function, _tensors(leaves), tracer))
        self._backend, self._captured = backend, tracer.captured

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        outputs = self._run([*inputs, *(self._backend.seed() if x is SEED else x for x in self._captured)])
        if self._places and self._tree.is_leaf():
            return outputs[0]
        return _with_tensors(self._leaves, [outputs[n] for n in self._places], self._tree)


def _compile(
    function: Callable[..., Any], leaves: Sequence[Any], tree: dispatch.TreeSpec | None, backend: Backend
) -> _Compiled | None:
    try:
        return _Compiled(function, leaves, tree, backend)
    except UnsupportedDtypeError:
        return None
    except CompilerError as error:
        go_without_compiler(backend.target, error)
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


def local_backend(tensors: Sequence[Tensor], smallest: int) -> Backend | None:
    """None if all tensors are small, if autograd or a tracer has to follow them, or if their device has no kernels."""
    if torch.compiler.is_compiling() or dispatch.is_recording():
        return None
    large = next((x for x in tensors if x.numel() >= smallest), None)
    if large is None or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return None
    # The tracer's tensors claim to be on the CPU, and so would miss another device's autocast.
    if not (target := _local_target(large)) or (target == "cuda" and torch.is_autocast_enabled("cuda")):
        return None
    return Backend(TARGETS[target], large.device if target == "cuda" else torch.device("cpu"))


def local_kernel(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """For the local stage of an op. Tiny tensors skip the compiler, and so do those that autograd has to follow."""
    known: BoundedCache[_Compiled | None] = BoundedCache(256)

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if backend := local_backend(_tensors(args), SMALLEST_FOR_KERNEL):
            leaves, tree = _flattened(args, kwargs)
            layouts = tuple(map(backend.describe, inputs := _tensors(leaves)))
            is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            if not (is_recorded or None in layouts):
                switches = torch.get_default_dtype(), dispatch.autocast_dtypes()
                key = (tree, backend, switches, layouts, *map(_signature, leaves))
                if (compiled := known.get(key, False)) is False:
                    compiled = known.store(key, _compile(function, leaves, tree, backend))
                if isinstance(compiled, _Compiled):
                    return cast(Returned, compiled(inputs))
        return function(*args, **kwargs)

    return run


def runs_local_kernel(frame: FrameType) -> bool:
    return frame.f_code.co_qualname == "local_kernel.<locals>.run"

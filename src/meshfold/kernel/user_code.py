"""Kernels for a user's function, which may read any Python state: each call is taped, and kernels are kept by tape."""

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, cast

import torch
from torch import Tensor

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, stand_ins
from meshfold._torch.saved import selective
from meshfold._torch.stand_ins import STAND_INS, StandIn, Switches
from meshfold.kernel import fused, listing
from meshfold.kernel.backend import Backend, Differentiable, Variant
from meshfold.kernel.frontend.gradient import is_differentiable
from meshfold.kernel.frontend.graph import Graph
from meshfold.kernel.frontend.products import worth_keeping
from meshfold.kernel.frontend.steps import Number, Step, replay
from meshfold.kernel.frontend.tape import MOST_VARIANTS, Abandoned, KnownSteps, Tape, is_taping
from meshfold.kernel.frontend.trace import SEED, FaithfulTracer, Tracer, trace
from meshfold.kernel.frontend.traced import UnsupportedDtypeError
from meshfold.kernel.fused import TARGETS, Arguments, Returned
from meshfold.kernel.ir.nodes import UnsupportedOpError
from meshfold.kernel.pipeline import Pipeline, Scheduler
from meshfold.kernel.targets.base import CompilerError

SMALLEST_TO_TRACE = 1 << 22  # elements; on fewer, a compile that nobody asked for is slow to pay for itself

_CPU = torch.device("cpu")


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """A pytree would cost more than a launch. Tensors in other objects join the tape when they are used."""
    found: list[Tensor] = []
    for each in values:
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, tuple | list | dict):
            found += _tensors(each.values() if isinstance(each, dict) else each)
    return found


def _with_values(result: Any, values: dict[int, Tensor]) -> Any:
    """Stand-ins in other containers are left to `Tape.fill`, which is slower and makes views of them."""
    if isinstance(result, STAND_INS):
        return values.get(result.slot, result)
    if type(result) is tuple or type(result).__module__ == "torch.return_types":
        return type(result)([_with_values(each, values) for each in result])
    if type(result) in (list, dict):  # in place, since the function may have kept it
        for key in result if type(result) is dict else range(len(result)):
            result[key] = _with_values(result[key], values)
    return result


def _replayed(
    steps: Sequence[Step],
    numbers: Sequence[Sequence[Number]],
    outputs: Sequence[int],
    is_traced: bool,
    inputs: Sequence[Tensor],
) -> list[Tensor]:
    return list(replay(steps, numbers, inputs, outputs, is_traced).values())


class _Kernels(NamedTuple):
    """All that is needed to run one tape with one set of numbers."""

    function: Differentiable
    variant: Variant
    constants: list[Tensor]  # further inputs, which the tracer made


class Fused(Generic[Arguments, Returned]):
    """A function that runs as generated kernels where it can, and as PyTorch ops where it cannot."""

    _kind_of_backend = Backend
    _kind_of_tracer = Tracer
    _is_lenient = False  # whether an op that no kernel has goes to PyTorch, or is an error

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
        self._on_cpu = self._kind_of_backend(self._target, _CPU)
        self._known: KnownSteps = BoundedCache(4096)
        self._by_tape: BoundedCache[BoundedCache[_Kernels | None]] = BoundedCache(256)  # and then by its numbers
        self._compiled: BoundedCache[Differentiable | None] = BoundedCache(256)  # by graph
        self._runs_as_it_is = self._has_drawn = False

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if torch.compiler.is_compiling():
            return self._function(*args, **kwargs)
        return self._call(args, kwargs)

    @stand_ins.never_compiled
    def _call(self, args: Any, kwargs: Any) -> Returned:
        if selective.count_modes() and selective.is_watching():
            with selective.shielded():
                return self._call(args, kwargs)
        if not (started := self._start(args, kwargs)):
            return self._function(*args, **kwargs)
        tape, backend = started
        with backend.running():
            with suppress(Abandoned):
                return cast(Returned, self._finish(tape, tape.run(self._function, args, kwargs), backend))
            tape.abandon()
            # If kernels have drawn numbers, a checkpoint may need them to draw the same again.
            self._runs_as_it_is = not self._has_drawn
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
        backend, tensors = Backend(self._target, None), _tensors([*args, *kwargs.values()])
        with torch.no_grad(), suppress(Abandoned):
            if tape := self._tape(tensors, backend):
                result = tape.run(self._function, args, kwargs)
                if not tape.is_eager:
                    graph, _ = self._trace(tape, tape.inputs, [*tape.outputs(_tensors([result]))], backend, False)
                    del result
                    if tape.outputs(()):
                        tape.go_eager()  # the function has kept these
                    return graph
        raise UnsupportedOpError("with these arguments the function runs as PyTorch ops, and has no kernels")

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

    def _start(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tape, Backend] | None:
        """None if the function itself must run. Inside another fused function, it then joins that one's tape."""
        if self._runs_as_it_is or dispatch.is_recording() or stand_ins.is_transforming() or is_taping():
            return None
        backend = self._backend(tensors := _tensors([*args, *kwargs.values()]))
        return (tape, backend) if backend and (tape := self._tape(tensors, backend)) else None

    def _tape(self, tensors: Sequence[Tensor], backend: Backend) -> Tape | None:
        device = backend.device or (tensors[0].device if tensors else _CPU)
        tracer = functools.partial(self._tracer, backend, False)
        tape = Tape(backend.describe, device, tracer, self._known, self._is_lenient)
        return None if None in map(tape.slot_of, tensors) else tape

    def _tracer(self, backend: Backend, is_recorded: bool) -> Tracer:
        return self._kind_of_tracer(Graph(), backend.describe, is_recorded)

    def _finish(self, tape: Tape, result: Any, backend: Backend) -> Any:
        if not tape.is_eager:
            values = self._compute(tape, tape.outputs(_tensors([result])), backend)
            result = _with_values(result, values)
            tape.fill(values)
        return result

    def _compute(self, tape: Tape, wanted: dict[int, type], backend: Backend) -> dict[int, Tensor]:
        """The tensors of these slots, from kernels if they give what PyTorch's ops would."""
        is_enabled = torch.is_grad_enabled()
        modes = {Switches(*step.call.switches).grad for step in tape.steps} if tape.bends_autograd else {is_enabled}
        is_recorded = True in modes and any(x.requires_grad for x in tape.inputs)
        # Kernels draw other numbers than PyTorch, and a checkpoint runs a function without autograd and then with it.
        # So for a function that draws, the choice between the two must not depend on grad mode.
        if (is_recorded and modes != {is_enabled}) or (tape.draws and tape.bends_autograd):
            return tape.replay()
        if not backend.is_distributed:
            values = {} if tape.views.isdisjoint(wanted) else tape.replay_views()
        elif StandIn not in wanted.values():
            values = {}
        else:  # a result that no DTensor affects must stay plain, since it may differ between ranks
            values = tape.replay() if tape.draws else tape.replay_plain()
        if outputs := tuple(slot for slot in wanted if slot not in values):
            with torch.no_grad() if is_enabled and True not in modes else nullcontext():
                inputs = [backend.admitted(x, is_recorded and x.requires_grad) for x in tape.inputs]
                if kernels := self._kernels(tape, inputs, outputs, backend, is_recorded):
                    inputs += [backend.seed() if x is SEED else backend.admitted(x, False) for x in kernels.constants]
                    self._has_drawn |= tape.draws
                    work = partial(kernels.function, inputs, kernels.variant)
                    values.update(zip(outputs, backend.around(self, tape.inputs, work), strict=True))
                    return values
            return tape.replay()
        return values

    def _kernels(
        self, tape: Tape, inputs: Sequence[Tensor], outputs: tuple[int, ...], backend: Backend, is_recorded: bool
    ) -> _Kernels | None:
        # The history has each input's layout, and that settles how it is admitted if it needs a gradient.
        needs = tuple(x.requires_grad for x in inputs) if is_recorded else None
        key, numbers = (tape.history, backend, needs, outputs), tuple(tape.numbers)
        if (variants := self._by_tape.get(key)) is None:
            variants = self._by_tape.store(key, BoundedCache(MOST_VARIANTS))
        if (found := variants.get(numbers, False)) is False:
            found = variants.store(numbers, self._build(tape, inputs, outputs, backend, is_recorded))
        return cast(_Kernels | None, found)

    def _trace(
        self, tape: Tape, inputs: Sequence[Tensor], outputs: Sequence[int], backend: Backend, is_recorded: bool
    ) -> tuple[Graph, list[Tensor]]:
        tracer = self._tracer(backend, is_recorded)
        graph = trace(lambda *traced: _replayed(tape.steps, tape.numbers, outputs, True, traced), inputs, tracer)
        return graph, tracer.captured

    def _build(
        self, tape: Tape, inputs: Sequence[Tensor], outputs: Sequence[int], backend: Backend, is_recorded: bool
    ) -> _Kernels | None:
        """Tapes that differ only in their numbers mostly have the same graph, which is then compiled once."""
        try:
            graph, constants = self._trace(tape, inputs, outputs, backend, is_recorded or tape.draws)
        except UnsupportedOpError as error:
            if self._is_lenient or isinstance(error, UnsupportedDtypeError):
                return None
            raise
        if (is_recorded or tape.draws) and not is_differentiable(graph):
            return None
        key = (backend, is_recorded, len(graph.numbers), *graph.inputs, *graph.outputs, *graph.errors)  # interned
        if (function := self._compiled.get(key, False)) is False:
            function = self._compiled.store(key, self._compile(graph, backend, is_recorded))
        if not isinstance(function, Differentiable):
            return None
        by_pytorch = None if tape.draws else functools.partial(_replayed, tape.steps, tape.numbers, outputs, False)
        return _Kernels(function, Variant(tuple(graph.numbers), by_pytorch), constants)

    def _compile(self, graph: Graph, backend: Backend, is_recorded: bool) -> Differentiable | None:
        kept = worth_keeping(graph) if is_recorded and not self._scheduler else ()
        try:
            return Differentiable(graph, backend, self._scheduler, kept)
        except UnsupportedDtypeError:
            return None
        except CompilerError as error:
            fused.go_without_compiler(backend.target, error)
            return None


class _Unasked(Fused[Arguments, Returned]):
    """A function whose author did not ask for kernels, so that it must behave as if it had none."""

    _kind_of_tracer = FaithfulTracer
    _is_lenient = True

    def _backend(self, tensors: Sequence[Tensor]) -> Backend | None:
        return None if dispatch.autocast_dtypes() else fused.local_backend(tensors, SMALLEST_TO_TRACE)

    def _compile(self, graph: Graph, backend: Backend, is_recorded: bool) -> Differentiable | None:
        return None if is_recorded else super()._compile(graph, backend, False)


def user_kernel(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Like `local_kernel`, for a function that promises nothing, such as the `lift` of a fold."""
    return _Unasked(function)

"""Run a user's Python code, but write its calls into PyTorch on a tape instead of making them.

The code runs on every call of a fused function, so it reads globals, attributes and all other state for itself, and
nothing has to guess what it depends on. Each call into PyTorch is answered at once with a stand-in, a tensor without
data. For `(x / options.temperature).softmax(1)` the tape is

    slot 0 = div(input 0, float)        numbers: 0.5
    slot 1 = softmax(slot 0, int)       numbers: 1

and equal tapes share their kernels. If the code does something that needs real tensors, the tape *goes eager*: it is
replayed as PyTorch ops, each stand-in that is still alive turns into its result, and the code goes on as if unfused.
"""

import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshfold._cache import BoundedCache
from meshfold._torch import dispatch, stand_ins
from meshfold._torch.saved import checkpoints
from meshfold._torch.stand_ins import STAND_INS, DTensorStandIn, StandIn
from meshfold.kernel.frontend.graph import Input
from meshfold.kernel.frontend.outcomes import Instead, Outcome, outcome_of
from meshfold.kernel.frontend.steps import Call, Number, OpaqueArgumentError, Step, pattern_of, replay
from meshfold.kernel.frontend.trace import Describe, Tracer
from meshfold.kernel.ir.nodes import UnsupportedOpError


@dataclass(frozen=True, eq=False)
class _Known:
    """A step that has been seen. There is one for each history that leads to it, so it also names that history."""

    step: Step
    outcome: Outcome


KnownSteps = BoundedCache[BoundedCache[_Known | Instead]]  # by the history and the call, and then by its numbers

MOST_VARIANTS = 64  # sets of numbers that are remembered for one call, or one tape


def _members(names: str) -> set[Any]:
    """The members of `Tensor` with these names, as a function mode sees them."""
    return {each if callable(each := getattr(Tensor, name)) else each.__get__ for name in names.split()}


# A stand-in answers these as its result would.
_ABOUT_LAYOUT = _members(
    "shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype is_floating_point is_complex "
    "element_size itemsize device is_cpu is_cuda is_meta layout is_sparse is_nested new_tensor"
) | {torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type}

# These bring data from Python or hand it over, which is right at once unless a stand-in takes part.
_ABOUT_DATA = _members("requires_grad item tolist __bool__ __float__ __int__ __index__") | {
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
}
_PRINTING = _members("__repr__ __format__")


class Abandoned(BaseException):
    """The tape can neither go on nor go eager. Not an `Exception`, which the user's code might catch."""


def is_taping() -> bool:
    return any(isinstance(mode, Tape) for mode in stand_ins.function_modes())


def _has_stand_in(values: Iterable[Any]) -> bool:
    return any(isinstance(x, STAND_INS) or (isinstance(x, tuple | list) and _has_stand_in(x)) for x in values)


def _printed(x: Tensor) -> str:
    return f"tensor(not yet computed, size={tuple(x.shape)}, dtype={x.dtype})"


class Tape(TorchFunctionMode):
    """The calls that one run of a function has made. With `is_lenient`, an op that no kernel has is no error."""

    def __init__(
        self,
        describe: Describe,
        device: torch.device,
        tracer: Callable[[], Tracer],
        known: KnownSteps,
        is_lenient: bool,
    ) -> None:
        self._describe, self._device, self._tracer = describe, device, tracer
        self._known, self._is_lenient = known, is_lenient
        self.history: Hashable = device  # equal for tapes that differ at most in their numbers
        self.steps: list[Step] = []
        self.numbers: list[tuple[Number, ...]] = []  # of each step
        self.inputs: list[Tensor] = []  # the arguments, and then the tensors that the function captures
        self.layouts: dict[int, Input] = {}  # by slot
        self.views: set[int] = set()  # the slots that share the memory of an input
        self.bends_autograd = False  # whether the function switches grad mode, or applies an autograd function
        self.is_eager = self.draws = self._is_running = self._is_on_mesh = False
        self._grad_modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._may_record = torch.is_grad_enabled()
        self._slots: dict[int, int] = {}  # of the inputs, by their identity
        self._stand_ins: list[weakref.ref[Tensor]] = []

    def slot_of(self, x: Tensor) -> int | None:
        """None if no kernel may read `x`."""
        if type(x) is StandIn or type(x) is DTensorStandIn:
            return x.slot if x.owner is self else None
        if (slot := self._slots.get(id(x))) is None and (layout := self._describe(x)):
            slot = self._slots[id(x)] = ~len(self.inputs)
            self.layouts[slot], self.history = layout, (self.history, layout)
            self.inputs.append(x)
            self._is_on_mesh |= stand_ins.is_distributed(x)
        return slot

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # The caller may be in the forward of an autograd function, which would hide those that `function` applies.
        was_enabled, arguments = stand_ins.is_forward_grad_enabled(), len(self.inputs)
        stand_ins.set_forward_grad_enabled(True)
        self._is_running = True
        try:
            with self:
                return function(*args, **kwargs)
        except Exception:
            # What depends on no argument may be a table that is now in a cache. The first error is the one to report.
            if not self.is_eager:
                with suppress(Exception):
                    self.fill(self.replay_plain(arguments))
            raise
        finally:
            self._is_running = False
            stand_ins.set_forward_grad_enabled(was_enabled)

    @stand_ins.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            raise Abandoned  # so that Dynamo gives up on a compiled function that is called here, and it gets taped
        kwargs = kwargs or {}
        if func is stand_ins.set_grad_enabled:
            self.bends_autograd = self._may_record = True
        elif not (self.is_eager or func in _ABOUT_LAYOUT):
            if not (stand_ins.is_forward_grad_enabled() or torch.is_inference_mode_enabled()):
                self._meet_autograd_function()
            if func in _PRINTING:
                if self._is_on_mesh:  # a rank that prints alone must not take another way than the rest
                    return _printed(args[0]) if isinstance(args[0], STAND_INS) else func(*args, **kwargs)
                self.go_eager()
            elif not self.is_eager and (func not in _ABOUT_DATA or _has_stand_in(args)):
                if type(result := self._write(func, args, kwargs)) is not Instead:
                    return result
                if result is Instead.GO_EAGER:
                    self.go_eager()
        return func(*args, **kwargs)

    def _meet_autograd_function(self) -> None:
        """Its backward is not on the tape. Autograd has already looked at its arguments, stand-ins or not."""
        self.bends_autograd = True
        if self._may_record:
            if self.alive():
                raise Abandoned
            self.go_eager()

    def reached_dispatcher(self, op: dispatch.Overload) -> Any:
        if self._is_running:
            raise Abandoned
        raise UnsupportedOpError(f"{op} was called on a tensor that a fused function kept from a call that failed")

    def _write(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Add a step, and give what stands in for its result. This runs for every op of every call."""
        operands: list[Tensor] = []
        found: list[Number] = []
        try:
            pattern = pattern_of((*args, *kwargs.values()) if kwargs else args, operands, found)
        except OpaqueArgumentError:
            return Instead.GO_EAGER
        slots: Any = tuple(map(self.slot_of, operands))
        if None in slots or stand_ins.is_transforming():
            return Instead.GO_EAGER
        switches, numbers = stand_ins.switches(), tuple(found)
        call = function, pattern, tuple(kwargs), switches
        if (variants := self._known.get(key := (self.history, call, slots))) is None:
            variants = self._known.store(key, BoundedCache(MOST_VARIANTS))
        known = variants.get(numbers) or variants.store(numbers, self._learn(Call(*call), numbers, slots, variants))
        if type(known) is not _Known:
            return known
        self.history, (layouts, container, is_view, draws) = known, known.outcome
        self.steps.append(known.step)
        self.numbers.append(numbers)
        kind = DTensorStandIn if self._is_on_mesh and any(map(stand_ins.is_distributed, operands)) else StandIn
        results = [operands[each] if isinstance(each, int) else self._stand_in(kind, each) for each in layouts]
        if is_view and all(slot < 0 or slot in self.views for slot in slots):
            self.views.update(slot for slot in known.step.results if slot >= 0)
        self.draws |= draws
        self.bends_autograd |= switches[:2] != self._grad_modes
        return container(results) if container else results[0] if results else None

    def _learn(
        self, call: Call, numbers: Sequence[Number], slots: tuple[int, ...], variants: BoundedCache[_Known | Instead]
    ) -> _Known | Instead:
        try:
            outcome = outcome_of(call, numbers, [self.layouts[slot] for slot in slots], slots, self._tracer())
        except Exception:
            if not self._is_lenient:
                raise
            return Instead.GO_EAGER
        if isinstance(outcome, Instead):
            return outcome
        fresh = itertools.count(len(self._stand_ins))
        results = tuple(slots[each] if isinstance(each, int) else next(fresh) for each in outcome.results)
        alike = (each for each in [*variants.values()] if isinstance(each, _Known) and each.outcome == outcome)
        return next(alike, _Known(Step(call, slots, results), outcome))

    def _stand_in(self, kind: type[StandIn | DTensorStandIn], layout: Input) -> Any:
        made: Any = stand_ins.make(kind, layout[0], layout[1], dtype=layout[2], device=self._device)
        made.owner = self
        made.slot = slot = len(self._stand_ins)
        self.layouts[slot] = layout
        self._stand_ins.append(weakref.ref(made))
        return made

    def alive(self) -> dict[int, Tensor]:
        """The stand-ins that someone still holds, by slot."""
        return {slot: x for slot, each in enumerate(self._stand_ins) if (x := each()) is not None}

    def outputs(self, returned: Iterable[Tensor]) -> dict[int, type]:
        """The slots that must be computed, with their stand-ins' classes: those returned, and those kept elsewhere."""
        found: dict[int, type] = {x.slot: type(x) for x in returned if isinstance(x, STAND_INS) and x.owner is self}
        if self._held().keys() != found.keys():
            gc.collect(1)  # or a dead cycle might count, on some ranks only
            found |= self._held()
        return found

    def _held(self) -> dict[int, type]:
        if not all(map(stand_ins.can_become, (alive := self.alive()).values())):
            raise Abandoned
        return {slot: type(x) for slot, x in alive.items()}

    def fill(self, values: dict[int, Tensor]) -> None:
        """Turn each stand-in that is still alive into its value."""
        alive, self._stand_ins = self.alive(), []  # a tensor with a weak reference cannot be swapped
        for slot, x in alive.items():
            if slot in values:
                stand_ins.become(x, values[slot])

    def replay(self) -> dict[int, Tensor]:
        return replay(self.steps, self.numbers, self.inputs, kept=self.alive())

    def replay_plain(self, start: int = 0) -> dict[int, Tensor]:
        """What depends on no DTensor, and on no input before `start`."""
        inputs = [None if n < start or stand_ins.is_distributed(x) else x for n, x in enumerate(self.inputs)]
        return replay(self.steps, self.numbers, inputs, kept=self.alive())

    def replay_views(self) -> dict[int, Tensor]:
        """The views of inputs. A kernel would give copies, and a write to those would be lost."""
        chosen = [n for n, step in enumerate(self.steps) if self.views.intersection(step.results)]
        return replay([self.steps[n] for n in chosen], [self.numbers[n] for n in chosen], self.inputs, self.views)

    def go_eager(self) -> None:
        if not self.is_eager:
            kept, self.is_eager = self._held(), True
            self.fill(replay(self.steps, self.numbers, self.inputs, kept))

    def abandon(self) -> None:
        """Fill in what the function has kept, and leave no trace in a checkpoint or a generator."""
        gc.collect(1)
        if self.alive():
            generators = torch.random.fork_rng([] if self._device.type == "cpu" else [self._device])
            with generators, checkpoints.unseen(), dispatch.without_saved_tensor_hooks():
                self.fill(self.replay())

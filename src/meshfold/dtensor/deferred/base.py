"""A deferred tensor is a DTensor with its final shape, dtype and placements, whose shards do not hold its values yet.

Each kind has a table of the calls that can use it as it is. Any other use computes it, once, and from then on it is an
ordinary DTensor. No use can be missed, because the tensor is watched: whatever reads its shard calls `before_read`.

    rows = x[index]  # deferred: nothing is sent
    hidden = rows @ w  # one of the kind's `uses`, so deferred too
    hidden.cumsum(0)  # computes `hidden`, and reports `cumsum` if that is costly

A kind subclasses `Deferred`, watches its tensors (`watched.watch`), and adds the calls that make them to `STARTS`.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _scope
from meshfold._options import NOTABLE_BYTES
from meshfold._torch import compiling, dispatch, dtensor, hook, patches, stack, watched
from meshfold.dtensor.views import copies
from meshfold.engine.arguments import Args, Kwargs, tensors_in
from meshfold.mesh.layout import Layout
from meshfold.mesh.plan import reports

# By the name of a declared op. Each also gets the op's usual handler, and may give NotImplemented to leave it the call.
STARTS: dict[str, Callable[[hook.Handler, hook.Function, Args, Kwargs], Any]] = {}

_may_start = ContextVar("may_start", default=True)
_running_call = ContextVar[hook.Function | None]("running_call", default=None)


def current_checkpoint() -> Callable[[], object]:
    """Gives the saved-tensor hook of this moment. It is held weakly if possible, since it has a checkpoint's inputs."""
    pack = dispatch.saving_hook()
    try:
        return type(None) if pack is None else weakref.ref(pack)
    except TypeError:
        return lambda: pack


class Deferred(ABC):
    """The watcher of a deferred tensor, and of its views."""

    # The calls that can use this kind as it is. A handler gives NotImplemented for those that it does not take.
    uses: ClassVar[list[hook.Handler]] = []  # These see whole calls, above autograd.
    dispatched_uses: ClassVar[list[hook.Handler]] = []  # These see ATen ops below it: views, writes and derivatives.
    # Its shards take no memory, and its uses change nothing that autograd or a transform would see.
    holds_no_data: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if Deferred in cls.__bases__:
            cls.uses, cls.dispatched_uses = [], []

    def __init__(self, layout: Layout) -> None:
        self.layout, self.is_computed, self._lease = layout, False, patches.lease()
        self._checkpoint = current_checkpoint()
        copies.alive.add(id(self))
        weakref.finalize(self, copies.alive.discard, id(self))

    @classmethod
    def of(cls, x: object) -> Self | None:
        """None unless `x` is of this kind, and still deferred."""
        found = watched.watcher(x)
        return found if isinstance(found, cls) and found.is_usable else None

    @property
    def is_usable(self) -> bool:
        return not self.is_computed

    @property
    def may_be_returned(self) -> bool:
        """Whether a model's caller may get it as it is. One rank alone may then compute it."""
        return False

    @abstractmethod
    def compute(self) -> None:
        """Give the shards their values. This runs below autograd, on all ranks."""

    def cost(self) -> str | None:
        """What computing it takes, to follow "which" in a report. None if there is nothing to report."""
        return f"stores {reports.format_bytes(self.layout.nbytes)}"

    def for_reading(self, x: DTensor) -> DTensor:
        """`x`, or a tensor with its values and derivative that costs less to compute."""
        return x

    def release(self, x: Tensor) -> None:
        """Make `x`, which is computed, an ordinary DTensor."""
        watched.release(x)

    def before_read(self, x: Tensor) -> None:
        if not self.is_computed:
            self._report()
            self.is_computed = True
            with copies.below_autograd():
                self.compute()
        self.release(x)

    def after_write(self, x: Tensor) -> None:  # noqa: B027
        """There is nothing to do, since a tensor is computed and released before it is written to."""

    def _report(self) -> None:
        """`to_local`, `redistribute` and their kin ask for the values, and a backward only mirrors its forward."""
        function = _running_call.get()
        is_forward = not stack.running_node() or (self.holds_no_data and _scope.running.get())  # or is recomputing one
        if function and self.layout.nbytes >= NOTABLE_BYTES and is_forward and (cost := self.cost()):
            reports.report(
                f"{stack.function_name(function)} needs the values of a deferred {self.layout}, which {cost}.",
                "Compute it yourself, and early, with x = x.redistribute(placements=x.placements)",
            )

    def _is_from_outside_checkpoint(self) -> bool:
        pack = dispatch.saving_hook()
        return pack is not None and pack is not self._checkpoint()


@contextmanager
def _set(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


def needed_by(function: hook.Function) -> AbstractContextManager[None]:
    """Inside, a report names `function` as the call that needs the values."""
    return _set(_running_call, function)


def at_once(function: hook.Function, *args: Any) -> Any:
    """Make a call that starts no deferred tensor."""
    with _set(_may_start, False):
        return function(*args)


def starting(name: str, usual: hook.Handler) -> hook.Handler:
    """The handler for the declared op `name`, whose result may be deferred."""
    if not (start := STARTS.get(name)):
        return usual

    def handler(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
        result = NotImplemented
        if _may_start.get() and not compiling.is_active():
            with _set(_may_start, False):
                result = start(usual, function, args, kwargs)
        return usual(function, args, kwargs) if result is NotImplemented else result

    return handler


def compute(tensors: Iterable[Any]) -> bool:
    """Make those of them that are deferred ordinary. False if there was none."""
    deferred = [x for x in tensors if isinstance(watched.watcher(x), Deferred)]
    for x in deferred:
        dtensor.local_of(x)
    return bool(deferred)


def kinds_among(tensors: Iterable[Tensor]) -> list[type[Deferred]]:
    """In a compiled function no call can use a tensor as it is, and in a transform only some kinds can be so used."""
    kinds: dict[type[Deferred], None] = {}
    for x in tensors:
        # A checkpoint must defer alike in both passes, and by the second one its input may have been computed.
        if (found := Deferred.of(x)) and found._is_from_outside_checkpoint():
            with _set(_running_call, None):
                found.before_read(x)
        elif found:
            kinds[type(found)] = None
    if not kinds or compiling.is_active():
        return []
    return [kind for kind in kinds if kind.holds_no_data or not dispatch.is_transforming()]


def _first_answer(handlers: Iterable[hook.Handler], function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    answers = (handler(function, args, kwargs) for handler in handlers)
    return next((each for each in answers if each is not NotImplemented), NotImplemented)


def before_tracing(tensors: Sequence[Tensor]) -> None:
    """A compiled graph would need all values of a tensor that holds none, such as a mask."""
    spread = [x for x in tensors if isinstance(x, DTensor)]
    compiling.keep_out_of_graph(spread, lambda x: getattr(Deferred.of(x), "holds_no_data", False), "it is deferred")


def watch(function: hook.Function, args: Args, kwargs: Kwargs, work: Callable[[], Any]) -> Any:
    """Make a call while watched tensors are alive: by one of the `uses`, or else by `work`."""
    is_attribute = (name := getattr(function, "__name__", "")) in ("__get__", "__set__")
    if compiling.is_active() and name not in ("size", "stride", "is_contiguous", "storage_offset"):
        with hook.unhooked():
            before_tracing(tensors_in(*args, *kwargs.values()))
    if is_attribute or not (kinds := kinds_among(tensors_in(*args, *kwargs.values()))):
        return copies.watch(function, args, kwargs, work)
    with _set(_running_call, _running_call.get() or function):
        result = _first_answer(dict.fromkeys(use for kind in kinds for use in kind.uses), function, args, kwargs)
        return copies.watch(function, args, kwargs, work) if result is NotImplemented else result


def _may_defer() -> bool:
    """Once meshfold is off, only a backward goes on deferring. What that leaves in `.grad` is computed."""
    node = stack.running_node()
    return stack.node_name(node) != "torch::autograd::AccumulateGrad" if node else hook.is_installed()


def below_autograd(op: dispatch.Overload, args: Args, kwargs: Kwargs, spread: list[DTensor]) -> Any:
    """Run an op that has reached the dispatcher with deferred tensors. NotImplemented if it has none."""
    # No kind can change the shape of a tensor that exists, as `unsqueeze_` does.
    if (kinds := kinds_among(spread)) and _may_defer() and torch.Tag.inplace_view not in op.tags:
        uses = dict.fromkeys(use for kind in kinds for use in kind.dispatched_uses)
        result = _first_answer(uses, op, args, kwargs)
        if result is not NotImplemented:
            return result
        if dispatch.is_composite(op):
            return dispatch.decomposed(op, args, kwargs)
    if not compute(spread) and any(map(watched.is_marked, spread)):
        return NotImplemented
    with copies.below_autograd():
        return op(*args, **kwargs)

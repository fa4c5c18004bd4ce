"""The second way in: the moment when DTensor's dispatcher asks for a sharding that it has not cached.

It sees the ops that C++ composites and autograd call. If the answer is DTensor's own proposal, that is cached in C++,
and such calls cost nothing more. Any other answer is taken as the op's result.
"""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch
from meshfold._torch.dtensor import Spec

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_METHOD = "_propagate_op_sharding_dispatch_slow_path"
_MOST_TO_SEARCH = 128  # placements; more take seconds

unchecked: set[int] = set()  # threads whose cache may hold proposals that nobody has checked
_stock_handlers: dict[dispatch.Overload, Any] = {}
_own_handlers: set[dispatch.Overload] = set()
_stock_backward = torch.autograd.graph._engine_run_backward


def _specs(tree: Any) -> list[Spec]:
    return [each for each in dispatch.tree_flatten(tree)[0] if hasattr(each, "placements")]


@dataclass
class Proposal:
    """How DTensor would run a call."""

    op: dispatch.Overload
    args: Args
    kwargs: Kwargs
    _call: Any
    _try_cache: bool

    def accept(self) -> Any:
        """The answer that leaves the call to DTensor."""
        if handler := _stock_handlers.get(self.op):
            return handler(self.op, self.args, self.kwargs)
        if self.__dict__.get("_sharding"):
            return self._sharding
        stock = getattr(type(DTensor._op_dispatcher), _METHOD)
        return stock(DTensor._op_dispatcher, self.op, self.args, self.kwargs, self._call, self._try_cache)

    def accept_unchecked(self) -> Any:
        unchecked.add(threading.get_ident())
        return self.accept()

    @cached_property
    def _sharding(self) -> Any:
        try:
            return None if self.op in _stock_handlers or dispatch.is_composite(self.op) else self.accept()
        except Exception:  # it fails in many ways, but before it communicates, and alike on all ranks
            return None

    @property
    def needs_long_search(self) -> bool:
        """Without a rule, DTensor runs the op's decomposition for each placement of each operand."""
        rules = DTensor._op_dispatcher.sharding_propagator
        if self.op in rules.op_strategy_funcs or self.op in rules.op_single_dim_strategy_funcs:
            return False
        return math.prod(each.ndim + 2 for each in _specs(self._call.schema.args_schema)) > _MOST_TO_SEARCH

    @property
    def exists(self) -> bool:
        return self._sharding is not None

    @property
    def inputs(self) -> list[Spec]:
        """How it wants each tensor of the call."""
        given, changed = self._call.schema, self._sharding.needs_redistribute and self._sharding.redistribute_schema
        return _specs([(changed or given).args_schema, given.kwargs_schema])

    @property
    def outputs(self) -> list[Spec]:
        return _specs(self._sharding.output_spec)

    @property
    def rewrites_arguments(self) -> bool:
        """Whether it gives the op other sizes or dims on each rank."""
        return bool(self._sharding.use_val_from_redistribute_schema)


def check_again() -> None:
    """Not for the middle of an answer, after which the dispatcher still uses its cache."""
    if (thread := threading.get_ident()) in unchecked:
        unchecked.discard(thread)
        torch._C._clear_DTensor_sharding_propagator_cache()


def listen(answer: Callable[[Proposal], Any], allows_plain: Callable[[], bool]) -> None:
    """Derivative formulas make plain tensors, such as zeros for an unused output. `allows_plain` lets those pass."""
    if _METHOD in vars(DTensor._op_dispatcher):
        return
    setattr(DTensor._op_dispatcher, _METHOD, lambda *call: answer(Proposal(*call)))

    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        check_again()
        return (plain_as_replicated()(_stock_backward) if allows_plain() else _stock_backward)(*args, **kwargs)

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = _engine_run_backward


def stop_listening() -> None:
    vars(DTensor._op_dispatcher).pop(_METHOD, None)
    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = _stock_backward


def take_over(names: Collection[str]) -> None:
    """DTensor has handlers of its own for a few ops, which would never ask."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    for op, handler in list(handlers.items()):
        if dispatch.op_name(op) in names and not handler.__module__.endswith("parallel.loss"):
            _stock_handlers[op] = handlers.pop(op)
    unchecked.update(thread.ident or 0 for thread in threading.enumerate())
    check_again()


def hand_back(keeps_stock_out: bool = False) -> None:
    """DTensor's own handlers may stay behind the net, which calls them for whatever it leaves to DTensor."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    while _own_handlers:
        handlers.pop(_own_handlers.pop(), None)
    if not keeps_stock_out:
        handlers.update(_stock_handlers)
        _stock_handlers.clear()


def always_decompose(op: dispatch.Overload) -> None:
    """A short way for a composite op, which in inference mode reaches DTensor whole."""
    _own_handlers.add(op)
    DTensor._op_dispatcher._custom_op_handlers[op] = cast(Any, dispatch.decomposed)


def draws_apart(op: dispatch.Overload, device: torch.device) -> bool:
    """Whether DTensor gives each shard a part of the generator's stream."""
    return device.type != "cpu" and op in DTensor._op_dispatcher._random_ops


def is_view_in_inference_mode(error: Exception) -> bool:
    """DTensor makes an inference tensor even of the view of an ordinary one, and then fails."""
    return "Cannot set version_counter for inference tensor" in str(error) and torch.is_inference_mode_enabled()


def is_mixing(error: Exception) -> bool:
    return "got mixed torch.Tensor and DTensor" in str(error)


@contextmanager
def plain_as_replicated() -> Iterator[None]:
    before = torch._C._get_dtensor_allow_implicit_replication()
    torch._C._set_dtensor_allow_implicit_replication(True)
    try:
        yield
    finally:
        torch._C._set_dtensor_allow_implicit_replication(before)

"""DTensor's caches of shardings, and its handlers for single ops."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, _redistribute

from meshfold._torch import dispatch
from meshfold._torch.dtensor import Spec
from meshfold._torch.patches import Patch, replacing
from meshfold._torch.short import ops

unchecked: set[int] = set()  # threads whose cache may hold proposals that nobody has checked
stock_handlers: dict[dispatch.Overload, Any] = {}
_own_handlers: set[dispatch.Overload] = set()
_checked_devices: set[torch.device] = set()


def doubt_own_caches() -> None:
    unchecked.add(threading.get_ident())
    _checked_devices.clear()


def check_again() -> None:
    """Empty this thread's caches if they are in doubt. Not for the middle of an answer, which still uses them."""
    if (thread := threading.get_ident()) in unchecked:
        unchecked.discard(thread)
        torch._C._clear_DTensor_sharding_propagator_cache()


def doubt_all_caches() -> None:
    """Each thread has its own. Autograd's threads are not Python's, and are reached by `check_device_threads`."""
    unchecked.update(thread.ident or 0 for thread in threading.enumerate())
    _checked_devices.clear()
    check_again()


def check_device_threads(devices: Collection[torch.device], run_backward: Callable[..., Any]) -> None:
    """Empty the caches of the threads on which autograd runs these devices' nodes, by a small backward on each."""
    for device in [each for each in devices if each.type not in ("cpu", "meta") and each not in _checked_devices]:
        _checked_devices.add(device)
        with dispatch.without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad():
            leaf = torch.empty(0, device=device).requires_grad_()
            leaf.register_hook(lambda _: torch._C._clear_DTensor_sharding_propagator_cache())
            with torch.autograd.set_multithreading_enabled(True):
                run_backward((leaf,), (leaf.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True)


def forget_shapes() -> None:
    """DTensor keeps what it has learnt of each shape for ever, which adds up where lengths keep changing."""
    rules = DTensor._op_dispatcher.sharding_propagator
    rules.propagate_op_sharding.cache_clear()
    rules._propagate_tensor_meta_cached.cache_clear()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute._planner_cache.clear()
    FakeTensorMode.cache_clear()
    ops.forget_steps()
    doubt_own_caches()


@contextmanager
def taking_over(names: Collection[str]) -> Iterator[None]:
    """DTensor has handlers of its own for a few ops, which would never ask. `Proposal.accept` still calls them."""
    handlers = DTensor._op_dispatcher._custom_op_handlers
    for op, handler in list(handlers.items()):
        if dispatch.op_name(op) in names and not handler.__module__.endswith("parallel.loss"):
            stock_handlers[op] = handlers.pop(op)
    try:
        yield
    finally:
        ops.forget()
        while _own_handlers:
            handlers.pop(_own_handlers.pop(), None)
        handlers.update(stock_handlers)
        stock_handlers.clear()


def _in_order_of(spec: Spec, local: Tensor) -> Tensor:
    """A moved shard arrives row-major, but DTensor gives a pointwise result the order of its operands."""
    if not spec.tensor_meta or 0 in (strides := spec.tensor_meta.stride):
        return local
    order = sorted(range(local.ndim), key=lambda dim: -strides[dim])
    return local.permute(order).contiguous().permute(sorted(range(local.ndim), key=order.__getitem__))


def _read_like(source: Any, target: Any) -> Any:
    """PyTorch 2.11 tries to move a strided shard that is only read in another way, and fails."""
    is_in_place = hasattr(source, "placements") and source.placements == target.placements
    is_misread = is_in_place and source.use_strided_shard_as_shard_order != target.use_strided_shard_as_shard_order
    return target if is_misread else source


def before_redistributing(check: Callable[[str, Spec, Spec, Tensor], None], wrap: Callable[[Any], Any]) -> Patch:
    """Call `check(op, source, target, local)` for each operand that one of DTensor's own ops is about to move.

    `wrap` decorates the moving.
    """
    stock = wrap(type(DTensor._op_dispatcher).redistribute_local_args)

    def redistribute(call: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
        targets = wanted.args_schema if call.args_tree_spec is None else dispatch.tree_flatten(wanted.args_schema)[0]
        for source, target, local in zip(call.flat_args_schema, targets, call.local_args, strict=False):
            if hasattr(source, "placements") and source.placements != target.placements:
                check(dispatch.op_name(wanted.op), source, target, local)
        before, call.flat_args_schema = call.local_args, [*map(_read_like, call.flat_args_schema, targets)]
        stock(call, wanted, *args, **kwargs)
        if dispatch.is_pointwise(wanted.op):
            moves = zip(call.flat_args_schema, before, call.local_args, strict=True)
            call.local_args = tuple(new if new is old else _in_order_of(spec, new) for spec, old, new in moves)

    return replacing(DTensor._op_dispatcher, "redistribute_local_args", redistribute)


def always_decompose(op: dispatch.Overload) -> None:
    """A short way for a composite op, which in inference mode reaches DTensor whole."""
    _own_handlers.add(op)
    DTensor._op_dispatcher._custom_op_handlers[op] = cast(Any, dispatch.decomposed)


# While this is set in a thread, DTensor takes plain tensors for replicated ones.
takes_plain: Callable[[], bool] = torch._C._get_dtensor_allow_implicit_replication
set_takes_plain: Callable[[bool], None] = torch._C._set_dtensor_allow_implicit_replication


@contextmanager
def plain_as_replicated(is_allowed: bool = True) -> Iterator[None]:
    before = takes_plain()
    set_takes_plain(is_allowed or before)
    try:
        yield
    finally:
        set_takes_plain(before)

"""Every patch that meshfold makes to PyTorch, and when each is installed. docs/architecture.md lists them.

The patches above autograd are there while meshfold is on. Those below it stay for as long as something that meshfold
has made may still need them: a copy that stands in for a view, or a backward that has yet to run.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
import torch.utils.dlpack
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold import _options, _scope
from meshfold._options import Options
from meshfold._torch import autograd, compat, compiling, dtensor, hook, patches, propagation, proposal, spellings, stack
from meshfold._torch.attention import flex
from meshfold._torch.patches import Lease, Patch, Stack, replacing, wrapping
from meshfold._torch.saved import hooks
from meshfold._torch.short import ops
from meshfold.dtensor import backward, handlers, keys, memory, methods, partials, sharded_tensor
from meshfold.dtensor.deferred import observers
from meshfold.dtensor.deferred.placeholders.base import settle
from meshfold.dtensor.dispatch import noise, stock, table
from meshfold.dtensor.files import checkpoints
from meshfold.dtensor.plain import averages, gradients, scripts
from meshfold.dtensor.torch_function import torch_function
from meshfold.engine.registry import REGISTRY
from meshfold.mesh.comm.agreement import ledger
from meshfold.mesh.comm.communicator import mechanism


def _above_autograd() -> Iterator[Patch]:
    compiling.hide(torch_function)
    yield replacing(DTensor, "__torch_function__", classmethod(torch_function))
    yield from (wrapping(DTensor, name, method) for name, method in methods.METHODS.items())
    yield from autograd.around_checkpoints(_as_now, table.bypassed)
    yield replacing(hook, "installed", [None])


def _settling(stock: Callable[..., Tensor], x: Tensor, *args: object) -> Tensor:
    return stock(settle(x), *args)


def _observing(stock: hook.Function, x: Tensor, *args: object, **kwargs: object) -> object:
    observers.before_observing(stock, (x, *args), kwargs)
    result = stock(x, *args, **kwargs)
    averages.note_hook(x)
    return result


def _while_enabled() -> Iterator[Patch]:
    """`across` does without these, since changing `Tensor` at each call would slow every tensor down."""
    yield compiling.constructing_quickly()
    yield compiling.ignoring_eager_modes()
    yield wrapping(DTensor, "__tensor_flatten__", methods.flatten)
    yield replacing(DTensor, "__setstate__", methods.set_state)
    yield from (wrapping(DTensor, name, method) for name, method in checkpoints.METHODS.items())
    yield replacing(Tensor, "data", property(dtensor.get_data, memory.set_data))
    compiling.hide(_observing)
    yield from (patches.wrapping_overridable(Tensor, each.__name__, _observing) for each in observers.OBSERVERS)
    yield from (wrapping(module, "to_dlpack", memory.to_dlpack) for module in (torch, torch.utils.dlpack))
    yield from autograd.around_transforms(gradients.in_transform)
    yield from (wrapping(*place, _settling) for place in autograd.WRAPPERS)
    compiling.hide(scripts.call)
    yield replacing(torch.jit.ScriptFunction, "__call__", scripts.call)
    yield from (wrapping(*place, partials.total_norm) for place in spellings.TOTAL_NORM)
    yield from (wrapping(*place, noise.sample) for place in spellings.samplers())
    yield hooks.around_hooks(memory.on_shards)
    yield sharded_tensor.chunking()
    yield flex.intercepting()


def _below_autograd() -> Iterator[Patch]:
    compat.require()
    handlers.add_all()
    yield proposal.listening(table.answer)
    yield propagation.taking_over({*REGISTRY, "as_strided"})
    yield propagation.before_redistributing(stock.before_moving, mechanism("DTensor's own, with a redistribution"))
    yield from autograd.around_backward(backward.run)
    propagation.doubt_all_caches()


_STACKS = _below, _above, _enabled = Stack(_below_autograd), Stack(_above_autograd), Stack(_while_enabled)
_in_other_libraries: dict[object, Stack] = {}
_switching = threading.Lock()
_chosen: Options | None = None  # by `enable`, while that holds
_serves_models = False  # The results of a model from `shard_input` must work with plain tensors, whatever was chosen.
_borrowed: list[Options] = []
_own_lease: Lease | None = None  # Installing is slow, so once meshfold has been on, the next `across` finds all ready.


def _update() -> None:
    is_enabled = _chosen is not None or _serves_models
    is_on = is_enabled or bool(_borrowed)
    wanted = is_on or patches.is_leased(), is_on, is_enabled
    for each, is_wanted in zip(_STACKS, wanted, strict=True):
        each.install() if is_wanted else each.remove()
    for each in _in_other_libraries.values():
        each.install() if is_on else each.remove()
    options = _borrowed[-1] if _borrowed else _chosen or Options()
    _options.current = replace(options, replicate_plain=True) if _serves_models else options


def _when_leases_end() -> None:
    """The garbage collector calls this at any moment. Whoever holds the lock is about to update anyway."""
    if _switching.acquire(blocking=False):
        try:
            _update()
        finally:
            _switching.release()


Lease.on_end = _when_leases_end


def keep_while_on(key: object, make: Callable[[], Iterable[Patch]]) -> None:
    """Install what `make` gives whenever meshfold is on, from now on, and in place of earlier patches with this key."""
    with _switching:
        if earlier := _in_other_libraries.get(key):
            earlier.remove()
        _in_other_libraries[key] = Stack(make)
        _update()


def chosen() -> Options | None:
    """The options of `enable`, or None while meshfold is off."""
    return _chosen


def serves_models() -> bool:
    return _serves_models


def serve_models() -> None:
    """Turn meshfold on with `replicate_plain`, until `disable()`."""
    if not _serves_models:
        switch(_chosen, serves_models=True)


def switch(options: Options | None, serves_models: bool, is_failing: bool = False) -> None:
    """Turn meshfold on with these options, or off. `is_failing` says that an exception is on its way."""
    global _chosen, _own_lease, _serves_models
    is_on = options is not None or serves_models
    with _switching:
        was_on = _chosen is not None or _serves_models
        if is_on and not was_on:
            compat.require()
            handlers.add_all()
            propagation.doubt_all_caches()
        if is_on != was_on:
            compiling.forget_graphs()
        if not is_on:
            keys.clear_caches()
            ops.forget()
            stack.forget_specs()
        _chosen, _serves_models, _own_lease = options, serves_models, None
        _update()
    if not is_on:
        ledger.close_all(compares=not is_failing)


@contextmanager
def _on_with(options: Options) -> Iterator[None]:
    try:
        with _switching:
            _borrowed.append(options)
            _update()
        yield
    finally:
        with _switching:
            _borrowed.remove(options)
            _update()


def borrowed() -> AbstractContextManager[None]:
    """As if enabled with `replicate_plain`. Unlike `enabled`, it is quick, keeps all plans, and suits threads."""
    global _own_lease
    _own_lease = patches.lease()
    return _on_with(replace(_options.current, replicate_plain=True))


def _as_now() -> Callable[[], AbstractContextManager[None]]:
    """Gives a way to bring the present options and scope back, even after `disable()`."""
    options, scope, lease = _options.current, _scope.running.get(), patches.lease()

    @contextmanager
    def again() -> Iterator[None]:
        assert lease  # The backward of what is recomputed needs it.
        with (
            nullcontext() if hook.is_installed() and _options.current == options else _on_with(options),
            scope.entered() if scope else nullcontext(),
        ):
            yield

    return again

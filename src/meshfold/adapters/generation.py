"""`generate` for a model from `shard_input`.

The loop runs as it is on every rank, on plain tokens and scores, and with the first rank's random numbers. Only the
model's calls are sharded. What keeps their cache sharded is in `ops/cache`, and knows nothing of transformers.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from meshfold import _scope
from meshfold.model import outputs, trees
from meshfold.model.inputs import Dims, Inputs
from meshfold.model.wrap import PREPARATIONS, ShardedForward


class _PlainIfWhole(TorchFunctionMode):
    """Between a model's calls, tokens and beam indices are plain, as they go on to meet a rank's own cache."""

    depth = 0  # of the models' calls

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result if self.depth or DTensor not in types else trees.mapped(outputs.plain_if_whole, result)

    def count(self, step: int, *_: object) -> None:
        self.depth += step


@contextmanager
def plain_between_calls(*models: nn.Module) -> Iterator[None]:
    """Outside `models`, a call whose result has no sharded dim gives a plain tensor."""
    with ExitStack() as stack, _PlainIfWhole() as mode:
        for model in models:
            stack.enter_context(model.register_forward_pre_hook(partial(mode.count, 1)))
            stack.enter_context(model.register_forward_hook(partial(mode.count, -1)))
        yield


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


@contextmanager
def _sharding(module: nn.Module, like: ShardedForward, dims: Dims | None) -> Iterator[None]:
    """For a module that `generate` calls by itself. A `dims` of None leaves a wrapped module's own choice."""
    if forward := ShardedForward.of(module):
        inputs = forward.inputs if dims is None else Inputs(inspect.signature(forward.forward), dims, like.mesh)
        with _replaced(forward, "inputs", inputs):
            yield
    else:
        forward = ShardedForward(module, module.forward)
        forward.configure(like.mesh, Inputs(inspect.signature(forward.forward), dims, like.mesh), like.low_memory, ())
        with _replaced(module, "forward", forward):
            yield


def _with_whole_logits(model: nn.Module, args: Any, output: Any) -> None:
    if isinstance(getattr(output, "logits", None), DTensor):
        output.logits = output.logits.full_tensor()


def _on_any_rank(mesh: DeviceMesh, criterion: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    is_done = criterion(*args, **kwargs).byte()
    for group in mesh.get_all_groups():
        dist.all_reduce(is_done, dist.ReduceOp.MAX, group)
    return is_done.bool()


def _stopping_criteria(mesh: DeviceMesh, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The ranks' clocks differ, and all must stop at the same token."""
    from transformers import MaxTimeCriteria

    found = stock(*args, **kwargs)
    return type(found)(partial(_on_any_rank, mesh, x) if isinstance(x, MaxTimeCriteria) else x for x in found)


@contextmanager
def _in_transformers(model: Any, forward: ShardedForward, kwargs: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        called = [model]
        dims: Dims | None = {"inputs_embeds": 1} if kwargs.get("inputs_embeds") is not None else None
        if model.config.is_encoder_decoder:  # The long input is the encoder's.
            stack.enter_context(_sharding(encoder := model.get_encoder(), forward, dims))
            called, dims = [model, encoder], {}
        stack.enter_context(_sharding(model, forward, dims))
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            # The loop asks only for the rows that it reads. No mode then has to see its every call.
            stack.enter_context(model.register_forward_hook(_with_whole_logits))
        else:
            stack.enter_context(plain_between_calls(*called))
        criteria = partial(_stopping_criteria, forward.mesh, model._get_stopping_criteria)
        stack.enter_context(_replaced(model, "_get_stopping_criteria", criteria))
        # With a static cache it would record a CUDA graph of each step, in which ranks could not compare their calls.
        stack.enter_context(_replaced(model, "_valid_auto_compile_criteria", lambda *_: False))
        # For such graphs it would also make the cache before the first forward, and so whole on every rank.
        stack.enter_context(_replaced(model, "_get_static_cache_init_shape", lambda: None))
        yield


class _Generate:
    """It stands in for `module.generate`. A deep copy of the module has one of its own, and a pickled one has none."""

    def __init__(self, module: nn.Module, generate: Callable[..., Any]) -> None:
        self._module, self._generate = module, generate
        update_wrapper(self, generate, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module
        forward = ShardedForward.of(module)
        if forward is None or forward.is_paused or forward.mesh.size() == 1 or _scope.running.get():
            return self._generate(*args, **kwargs)
        model = module.get_base_model() if hasattr(module, "get_base_model") else module  # PEFT leaves the loop to it.
        is_of_transformers = hasattr(model, "_get_stopping_criteria")
        alike = {name: value for name, value in kwargs.items() if name != "streamer"}  # One rank may print alone.
        with (
            forward.noise.shared(self._generate, args, alike),
            _in_transformers(model, forward, kwargs) if is_of_transformers else plain_between_calls(module),
        ):
            return self._generate(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Generate":
        return _Generate(copy.deepcopy(self._module, memo), copy.deepcopy(self._generate, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return partial, (self._generate,)


def _prepare(module: nn.Module, mesh: DeviceMesh, low_memory: bool) -> None:
    generate: Any = getattr(module, "generate", None)
    if not callable(generate) or isinstance(generate, nn.Module):
        return
    if not isinstance(inspect.unwrap(generate, stop=lambda each: isinstance(each, _Generate)), _Generate):
        vars(module)["generate"] = _Generate(module, generate)


PREPARATIONS.append(_prepare)

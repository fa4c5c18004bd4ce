"""`shard_input`, and the forward that it gives a model."""

import copy
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial, update_wrapper
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from meshfold import _scope
from meshfold._scope import Scope
from meshfold._torch import compiling
from meshfold._torch.comm import data_parallel
from meshfold.dtensor import patches
from meshfold.engine.arguments import Args, Kwargs
from meshfold.model import constants, outputs, replicas, trees
from meshfold.model.gradients import Gradients
from meshfold.model.inputs import Dims, Inputs
from meshfold.model.scope import Listening
from meshfold.model.together import Noise
from meshfold.ops.cache import decoding

Model = TypeVar("Model", bound=nn.Module)

# Each is called with the module, the mesh and `low_memory`, whenever a module is wrapped.
PREPARATIONS: list[Callable[[nn.Module, DeviceMesh, bool], None]] = []

_forwards: "WeakKeyDictionary[nn.Module, ref[ShardedForward]]" = WeakKeyDictionary()


class ShardedForward:
    """It stands in for `module.forward`. A deep copy of the module has one of its own, and a pickled one has none."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.forward = module, forward
        update_wrapper(self, forward, updated=())
        _forwards[module] = ref(self)

    @staticmethod
    def of(module: nn.Module) -> "ShardedForward | None":
        """It is found even if another library has since wrapped it in turn."""
        found = _forwards.get(module)
        return found() if found else None

    def configure(self, mesh: DeviceMesh, inputs: Inputs, low_memory: bool, weights: Iterable[Tensor]) -> None:
        if earlier := vars(self).get("gradients"):
            earlier.release()
        for name in ("noise", "_buffers"):
            vars(self).pop(name, None)
        self.mesh, self.inputs, self.low_memory, self.gradients = mesh, inputs, low_memory, Gradients(mesh, weights)
        self.is_paused = False  # A paused model is an ordinary one, which one rank may call alone.

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.mesh, self.gradients.data_parallel_ranks)

    @cached_property
    def _buffers(self) -> replicas.Buffers:
        return replicas.Buffers(self.module, self.mesh)

    def _new_scope(self, args: Args, kwargs: Kwargs) -> Scope:
        if torch.is_grad_enabled() or any(isinstance(x, DTensor) for x in trees.tensors((args, kwargs))):
            return Scope(self.mesh, self.low_memory, Listening)
        # In a step of decoding only a cache can be sharded. To listen to every other call would double its time.
        return Scope(self.mesh, self.low_memory, nullcontext, handlers=decoding.CALLS)

    @compiling.outside_graphs
    def __call__(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_paused:
            return compiled(self.forward, *args, **kwargs)
        patches.serve_models()
        if (outer := _scope.running.get()) and outer.mesh == self.mesh:  # A larger model has done all the rest.
            with self.inputs.sharded(args, kwargs) as (args, kwargs):
                return compiled(self.forward, *args, **kwargs)
        is_recorded, versions = torch.is_grad_enabled(), self._buffers.versions()
        with (
            self.noise.shared(self.forward, args, kwargs, self.module.training and self.gradients.has_replicas_here()),
            self.inputs.sharded(args, kwargs) as (args, kwargs),
        ):
            with self._new_scope(args, kwargs).entered():
                result = compiled(self.forward, *args, **kwargs)
            constants.after_forward(self.module)
            result, tensors, has_sharded = outputs.for_caller(self.forward, result, self.mesh)
        self._buffers.after_forward(versions)
        if is_recorded:
            self.gradients.after_forward(has_sharded, tensors)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        module = copy.deepcopy(self.module, memo)
        if id(self) not in memo:  # Otherwise the copy of the module has come here again.
            memo[id(self)] = made = ShardedForward(module, copy.deepcopy(self.forward, memo))
            made.configure(self.mesh, self.inputs, self.low_memory, copy.deepcopy(self.gradients.weights, memo))
            made.is_paused = self.is_paused
        found: ShardedForward = memo[id(self)]
        return found

    def __reduce_ex__(self, protocol: Any) -> Any:
        return partial, (self.forward,)


class _NoSync:
    """`model.no_sync`."""

    def __init__(self, forward: ShardedForward) -> None:
        self._forward = forward

    def __call__(self) -> AbstractContextManager[None]:
        return self._forward.gradients.deferred()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_NoSync":
        return _NoSync(copy.deepcopy(self._forward, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return partial, (nullcontext,)


def shard_input(model: Model, mesh: DeviceMesh, dims: Dims | None = None, *, low_memory: bool = False) -> Model:
    """Make `model` divide each input among the ranks of `mesh`, and return it. Call this after `fully_shard` or DDP.

    All ranks of the mesh then pass the same batch of plain tensors. Results with no sharded dim come back plain, and
    the others as DTensors. After `backward()`, each `.grad` is one process's gradient. Weights, buffers and the
    forward's random numbers are the first rank's. `model.no_sync()` puts the sum of the gradients off.

    dims: for arguments of the forward, by name or position, the dim to shard. By default that is the first tensor
        that is given, along its longest dim after the batch. A dim that is shorter than the number of ranks stays
        whole, and a DTensor is taken as it is.
    low_memory: spend a little time to hold less memory.
    """
    if not (isinstance(model, nn.Module) and isinstance(mesh, DeviceMesh)):
        raise TypeError(f"shard_input needs a module and a DeviceMesh; got {type(model)} and {type(mesh)}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"shard_input was called on a rank that is not in its mesh, {mesh}")
    module = model.module if isinstance(model, DistributedDataParallel) else model
    forward = ShardedForward.of(module)
    inputs = Inputs(inspect.signature(forward.forward if forward else module.forward), dims, mesh)
    others = data_parallel.weights_of_older_wrappers(module)
    weights = {name: weight for name, weight in module.named_parameters() if id(weight) not in others}
    replicas.take_from_first_rank([*weights.items(), *module.named_buffers()], mesh)
    if forward is None:
        module.forward = forward = ShardedForward(module, module.forward)
    forward.configure(mesh, inputs, bool(low_memory), weights.values())
    forward.gradients.share_with_fsdp(module)
    if isinstance(model, DistributedDataParallel):
        forward.gradients.share_with_ddp(model)
    if not hasattr(module, "no_sync"):
        vars(module)["no_sync"] = _NoSync(forward)
    patches.serve_models()
    for prepare in PREPARATIONS:
        prepare(module, mesh, bool(low_memory))
    return model

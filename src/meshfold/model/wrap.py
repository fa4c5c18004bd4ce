"""`shard_input`, and the forward that it gives a model."""

from functools import update_wrapper
from typing import Any, TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from meshfold._scope import Scope
from meshfold.dtensor import patches
from meshfold.model import outputs
from meshfold.model.inputs import Dims, Inputs
from meshfold.model.scope import Listening

Model = TypeVar("Model", bound=nn.Module)


class ShardedForward:
    def __init__(self, module: nn.Module, mesh: DeviceMesh, dims: Dims | None, low_memory: bool) -> None:
        self.forward, self.mesh, self.low_memory = module.forward, mesh, low_memory
        self.inputs = Inputs(self.forward, dims, mesh)
        update_wrapper(self, self.forward, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        patches.serve_models()
        args, kwargs = self.inputs.sharded(args, kwargs)
        with Scope(self.mesh, self.low_memory, Listening).entered():
            result = self.forward(*args, **kwargs)
        return outputs.for_caller(result)


def shard_input(model: Model, mesh: DeviceMesh, dims: Dims | None = None, *, low_memory: bool = False) -> Model:
    """Make `model` share each input among the ranks of `mesh`."""
    module = model.module if isinstance(model, DistributedDataParallel) else model
    module.forward = ShardedForward(module, mesh, dims, bool(low_memory))
    patches.serve_models()
    return model

"""Choose which arguments of a model to shard, and cut each rank's part out of them."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from meshfold._torch import hook
from meshfold.dtensor.boundary import layout_on, on_mesh, relayout
from meshfold.engine.arguments import Args, Kwargs
from meshfold.model import trees

Key = int | str  # an argument's position or name
Dims = Mapping[Key, int]

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Inputs:
    def __init__(self, signature: inspect.Signature, dims: Dims | None, mesh: DeviceMesh) -> None:
        parameters = signature.parameters
        kinds = {each.kind for each in parameters.values()}
        self._mesh, self._names = mesh, [*parameters]
        self._positional = [name for name, each in parameters.items() if each.kind in _BY_POSITION]
        if not isinstance(dims, Mapping | None):
            raise TypeError(f"shard_input needs dims to map arguments to dims, as in {{'x': 1}}; got {dims!r}")
        for key, dim in (dims or {}).items():
            if type(key) not in (int, str) or type(dim) is not int:
                raise TypeError(f"shard_input needs a name or a position, and then a dim; got {key!r}: {dim!r}")
            if isinstance(key, str):
                exists = key in parameters or inspect.Parameter.VAR_KEYWORD in kinds
            else:
                exists = key >= 0 and (key < len(self._positional) or inspect.Parameter.VAR_POSITIONAL in kinds)
            if not exists:
                raise ValueError(f"dims names the argument {key!r}, but the model's forward takes {self._names}")
        self._dims = None if dims is None else {self._key(key): dim for key, dim in dims.items()}

    def _key(self, key: Key) -> Key:
        """A name, unless the argument has none."""
        return self._positional[key] if isinstance(key, int) and key < len(self._positional) else key

    def _first_tensor(self, given: Mapping[Key, Any]) -> dict[Key, int]:
        """A model that passes `**kwargs` on has only the order of the call to go by."""
        by_position = [key for key in given if isinstance(key, int)]
        in_order = [key for key in (*self._positional, *by_position, *self._names, *given) if key in given]
        key = next((key for key in in_order if isinstance(given[key], Tensor) and given[key].ndim), None)
        if key is None:
            return {}
        shape = given[key].shape
        return {key: max(range(1, len(shape)), key=shape.__getitem__, default=0)}

    def _cut(self, key: Key, dim: int, x: Tensor) -> Tensor:
        mesh = self._mesh
        if not -x.ndim <= dim < x.ndim:
            raise IndexError(f"dims asks for dim {dim} of the argument {key!r}, which has the shape {list(x.shape)}")
        if isinstance(x, DTensor) or x.shape[dim] < mesh.size():
            return x
        return relayout(on_mesh(x, mesh), layout_on(mesh, x.shape, x.dtype, [Shard(dim % x.ndim)] * mesh.ndim))

    def sharded(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        given: dict[Key, Any] = {self._key(n): x for n, x in enumerate(args)} | kwargs
        with hook.unhooked():
            for key, dim in (self._first_tensor(given) if self._dims is None else self._dims).items():
                given[key] = trees.mapped(partial(self._cut, key, dim), given.get(key))
        return tuple(given[self._key(n)] for n in range(len(args))), {name: given[name] for name in kwargs}

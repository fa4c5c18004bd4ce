"""Choose which arguments of a model to shard, and cut each rank's part out of them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from meshfold._options import NOTABLE_BYTES
from meshfold._torch import autograd, dtensor, hook, watched
from meshfold._torch.lazy.identity import without_transforms
from meshfold.dtensor.boundary import communicator, layout_of, layout_on, on_mesh, relayout, whole
from meshfold.engine.arguments import Args, Kwargs
from meshfold.mesh.plan import reports
from meshfold.model import trees

Key = int | str  # an argument's position or name
Dims = Mapping[Key, int]

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class _Cut(NamedTuple):
    key: Key
    plain: Tensor
    shard: DTensor
    version: int  # of the shard, before the model has seen it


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

    def _cut(self, made: list[_Cut], key: Key, dim: int, x: Tensor) -> Tensor:
        mesh = self._mesh
        if not -x.ndim <= dim < x.ndim:
            raise IndexError(f"dims asks for dim {dim} of the argument {key!r}, which has the shape {list(x.shape)}")
        if isinstance(x, DTensor) or x.shape[dim] < mesh.size():
            return x
        if (inner := autograd.unwrapped(x)) is not x:
            if x.numel() * x.itemsize >= NOTABLE_BYTES and not isinstance(inner, DTensor):
                reports.report(
                    f"The model's argument {key!r} comes from a transform of torch.func, so it stays whole.",
                    "Give the transform a DTensor",
                )
            return x
        with without_transforms():
            shard = relayout(on_mesh(x, mesh), layout_on(mesh, x.shape, x.dtype, [Shard(dim % x.ndim)] * mesh.ndim))
        if shard.is_inference():  # It would not count writes.
            with torch.inference_mode(False):
                shard = dtensor.wrap(dtensor.counting_writes(dtensor.local_of(shard)), watched.plain_spec(shard))
        made.append(_Cut(key, x, shard, dtensor.version(shard)))
        return shard

    @contextmanager
    def sharded(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[Args, Kwargs]]:
        """What the model writes to a shard reaches the caller's tensor afterwards, as it would in one process."""
        given: dict[Key, Any] = {self._key(n): x for n, x in enumerate(args)} | kwargs
        made: list[_Cut] = []
        with hook.unhooked():
            for key, dim in (self._first_tensor(given) if self._dims is None else self._dims).items():
                given[key] = trees.mapped(partial(self._cut, made, key, dim), given.get(key))
        yield tuple(given[self._key(n)] for n in range(len(args))), {name: given[name] for name in kwargs}
        for key, plain, shard, version in made:
            if dtensor.version(shard) != version:
                with hook.unhooked():
                    layout, what = layout_of(shard), f"a write to the model's argument {key!r}"
                    reports.report_move(what, layout, layout.replicated(), communicator(self._mesh))
                    plain.copy_(whole(shard, self._mesh))

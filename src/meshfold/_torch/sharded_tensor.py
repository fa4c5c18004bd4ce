"""The inside of the legacy `ShardedTensor`."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshfold._torch import hook, spellings


@cache
def _api() -> ModuleType:
    with warnings.catch_warnings(action="ignore"):
        from torch.distributed._shard.sharded_tensor import api

    return api


@contextmanager
def handling(handlers: Mapping[hook.Function, hook.Handler]) -> Iterator[None]:
    """A handler that the user has registered stays."""
    known = _api()._SHARDED_OPS
    added = [function for function in handlers if function not in known]
    for function in added:
        known[function] = lambda types, args, kwargs, group, f=function: handlers[f](f, args, kwargs or {})
    try:
        yield
    finally:
        for function in added:
            known.pop(function, None)


@cache
def _read_only() -> Any:
    class ShardedTensor(_api().ShardedTensor):  # type: ignore[misc]
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            targets = spellings.written(func, args, kwargs or {})
            if getattr(func, "__module__", "") == "torch.nn.init":
                targets = [*args[:1], (kwargs or {}).get("tensor")]
            if any(isinstance(each, cls) for each in targets):
                raise RuntimeError(
                    "a chunk along the sharded dim of a ShardedTensor is a copy, so this write would not reach "
                    "its base; clone() it first"
                )
            return super().__torch_function__(func, types, args, kwargs)

    return ShardedTensor


@dataclass(frozen=True)
class Chunked:
    """A ShardedTensor with a ChunkShardingSpec. A rank may hold any number of its shards."""

    tensor: Any
    shape: tuple[int, ...]
    dim: int
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    group: dist.ProcessGroup
    owners: Sequence[int]  # of each shard, as ranks in `group`
    local: Sequence[Tensor]

    @staticmethod
    def of(x: Any) -> "Chunked":
        spec, metadata = x.sharding_spec(), x.metadata()
        if not isinstance(spec, _api().shard_spec.ChunkShardingSpec):
            raise NotImplementedError(f"chunk of a ShardedTensor needs a ChunkShardingSpec, got {type(spec).__name__}")
        group, properties, shape = x._process_group, metadata.tensor_properties, tuple(metadata.size)
        places = [_api()._parse_and_validate_remote_device(group, each) for each in spec.placements]
        local = [each.tensor for each in sorted(x.local_shards(), key=lambda each: each.metadata.shard_offsets)]
        device = local[0].device if local else torch.device(places[0][1].type)
        owners = [dist.get_group_rank(group, rank) for rank, _ in places]
        dim = spec.dim % len(shape)
        for _ in range(len(local), owners.count(group.rank())):  # some constructors leave out empty shards
            local.append(torch.empty((*shape[:dim], 0, *shape[dim + 1 :]), dtype=properties.dtype, device=device))
        return Chunked(x, shape, dim, properties.dtype, device, properties.requires_grad, group, owners, local)

    def runs(self, length: int, rank: int) -> list[range]:
        """The shards that `rank` would hold if the sharded dim had this length."""
        each = -(-length // len(self.owners))
        return [range(length)[n * each : (n + 1) * each] for n, owner in enumerate(self.owners) if owner == rank]

    def like(self, shape: Sequence[int], local: Sequence[Tensor], is_copy: bool) -> Tensor:
        """Built by hand, as PyTorch's constructors refuse shards that are views."""
        api = _api()
        kind = _read_only() if is_copy or isinstance(self.tensor, _read_only()) else api.ShardedTensor
        options = {
            "dtype": self.dtype,
            "layout": torch.strided,
            "pin_memory": False,
            "requires_grad": self.requires_grad,
        }
        made = api.ShardedTensorBase.__new__(kind, self.tensor.sharding_spec(), shape, **options)
        made._prepare_init(self.group)
        pairs = zip(made.metadata().shards_metadata, self.owners, strict=True)
        own = [metadata for metadata, owner in pairs if owner == self.group.rank()]
        made._local_shards = [api.Shard(*each) for each in zip(local, own, strict=True)]
        result: Tensor = made
        return result

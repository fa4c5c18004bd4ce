"""`chunk` of the legacy `ShardedTensor`."""

from typing import Any

import torch
from torch import Tensor

from meshfold._torch import hook, sharded_tensor
from meshfold._torch.patches import Patch
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import Communicator, Coordinate
from meshfold.mesh.comm.exchange import Exchange
from meshfold.mesh.index_set import IndexSet


def _chunk(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    given = dict(zip(("input", "chunks", "dim"), args, strict=False)) | arguments.canonical(kwargs)
    x = sharded_tensor.Chunked.of(given["input"])
    args, kwargs = arguments.replaced(
        args, kwargs, [torch.empty(x.shape, device="meta"), *arguments.tensors_in(*args, *kwargs.values())[1:]]
    )
    found = function(*args, **kwargs)
    dim = int(given.get("dim", 0)) % len(x.shape)
    lengths = [each.shape[dim] for each in found]
    if dim != x.dim or len(found) == 1:
        views = [shard.split_with_sizes(lengths, dim) if dim != x.dim else [shard] for shard in x.local]
        return type(found)(x.like(each.shape, [own[n] for own in views], False) for n, each in enumerate(found))

    group = Group(Communicator((x.group.size(),), (x.group.rank(),), (x.group.group_name,), x.device.type), (0,))

    def held(lengths: list[int], coordinate: Coordinate) -> list[IndexSet]:
        starts = [sum(lengths[:n]) for n in range(len(lengths))]
        runs = zip(starts, lengths, strict=True)
        own = [IndexSet.of([run]).shifted(start) for start, length in runs for run in x.runs(length, coordinate[0])]
        return [IndexSet(()), *own]  # a rank may have no shard, and still takes part

    exchange = Exchange(group, dim, lambda c: held([x.shape[dim]], c), lambda c: held(lengths, c))
    nothing: Tensor = torch.empty((*x.shape[:dim], 0, *x.shape[dim + 1 :]), dtype=x.dtype, device=x.device)
    _, *shards = exchange(group, nothing.requires_grad_(x.requires_grad), *x.local)
    count = len(x.local)
    return type(found)(x.like(each.shape, shards[n * count : (n + 1) * count], True) for n, each in enumerate(found))


def chunking() -> Patch:
    spellings = torch.chunk, Tensor.chunk, torch.ops.aten.chunk, torch.ops.aten.chunk.default
    return sharded_tensor.handling(dict.fromkeys(spellings, _chunk))

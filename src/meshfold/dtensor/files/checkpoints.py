"""The three methods by which `torch.distributed.checkpoint` finds the shards of a DTensor.

DTensor's own describe each shard as one box, which a strided shard is not, and they refuse a `Partial` tensor. Each
function here gets the method that it replaces. PyTorch's checkpoint package is slow to import, so it is imported late.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from meshfold._torch import dtensor, hook
from meshfold.dtensor.boundary import communicator, is_here, layout_of
from meshfold.dtensor.files.boxes import Box, boxes_of, layout_for_writing, ready_for_writing

Method = Callable[..., Any]

_saved_instead = WeakIdKeyDictionary()  # for a tensor that is being saved, the same values in a better layout


def _boxes(x: DTensor) -> list[Box]:
    with hook.unhooked():
        return [*boxes_of(layout_of(x), communicator(x.device_mesh).coordinate)]


def _has_several_boxes(x: DTensor) -> bool:
    with hook.unhooked():
        layout = layout_of(x)
    is_strided = any(cut.split_factor > 1 for cuts in layout.cuts for cut in cuts)
    return is_strided and not (layout.is_pending or layout.strided_means_order) and is_here(x)


def _chunk(box: Box) -> Any:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    return ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))


def _write_items(stock: Method, x: DTensor, name: str, value: object) -> Any:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    _saved_instead.pop(x, None)
    # The thread of `async_save` must not communicate on a mesh that the program goes on using.
    may_communicate = is_here(x) and threading.current_thread() is threading.main_thread()
    if may_communicate and not dtensor.strided_means_order(x) and layout_for_writing(layout_of(x)) != layout_of(x):
        _saved_instead[x] = ready_for_writing(x)
        x = _saved_instead[x]
    if not _has_several_boxes(x):
        return stock(x, name, x)
    properties = TensorProperties.create_from_tensor(x.to_local())
    return [
        WriteItem(
            MetadataIndex(name, box.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(_chunk(box), properties, x.shape),
        )
        for box in _boxes(x)
    ]


def _chunk_list(stock: Method, x: DTensor) -> Any:
    _saved_instead.pop(x, None)
    return [*map(_chunk, _boxes(x))] if _has_several_boxes(x) else stock(x)


def _shard(stock: Method, x: DTensor, index: Any) -> Any:
    if x in _saved_instead:
        x = _saved_instead[x] if _has_several_boxes(_saved_instead[x]) else _saved_instead.pop(x)
    if not _has_several_boxes(x):
        return stock(x, index)
    layout, coordinate = layout_of(x), communicator(x.device_mesh).coordinate
    local: Tensor = x.to_local()
    for dim, offset in enumerate(index.offset):
        local = local.narrow(dim, *layout.held(dim, coordinate).place_of_run(offset))
    return local


METHODS: dict[str, Method] = {
    "__create_write_items__": _write_items,
    "__create_chunk_list__": _chunk_list,
    "__get_tensor_shard__": _shard,
}

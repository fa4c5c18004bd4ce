"""Make PyTorch run a whole training step on the meta device, as it would on one rank of a real mesh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources

from meshfold._torch.comm import groups
from meshfold._torch.patches import Patch, replacing, wrapping

_aten = torch.ops.aten


@contextmanager
def meta_mesh(shape: Sequence[int], names: Sequence[str] | None, devices_on_a_host: int) -> Iterator[DeviceMesh]:
    """The first rank of a mesh of meta devices, on which FSDP2 works too."""
    # This import registers ops.
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group, _fully_shard

    with ExitStack() as stack:
        for patch in (
            replacing(torch, "meta", torch.cpu),  # FSDP2 looks there for streams, which on the CPU do nothing.
            replacing(torch.cpu.Stream, "record_event", lambda stream: torch.cpu.Event()),
            replacing(_mesh_resources, "num_devices_per_host", lambda device_type: devices_on_a_host),
            replacing(_fully_shard, "_get_device_from_mesh", lambda mesh: torch.device("meta")),
            replacing(_fsdp_param_group.FSDPParamGroup, "_validate_no_meta_params", lambda group: None),
            replacing(_fsdp_collectives, "record_grad_output_stream", lambda *args: None),  # It needs a real stream.
        ):
            stack.enter_context(patch)
        yield stack.enter_context(groups.imagined_mesh(shape, names, "meta"))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if query.ndim != 4 or not query.numel() or query.shape[3] != value.shape[3] or query.shape[2] == 1:
        return _aten._scaled_dot_product_attention_math(query, key, value, attn_mask, enable_gqa=enable_gqa)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.empty_like(attn_mask, dtype=query.dtype)
    return _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=attn_mask)[0]


@contextmanager
def fused_attention() -> Iterator[None]:
    """On meta tensors PyTorch would make all the scores. Inside, it takes the memory of a fused kernel."""
    name = "aten::scaled_dot_product_attention"
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutogradMeta"):
            library.impl(name, _attention, "AutogradMeta")
        yield


def hearing_resizes(listener: Callable[[torch.UntypedStorage], None]) -> Patch:
    """FSDP2 frees and allocates weights by resizing their storage, which no dispatch mode sees."""

    def resize(stock: Callable[..., Any], storage: torch.UntypedStorage, size: int) -> Any:
        result = stock(storage, size)
        listener(storage)
        return result

    return wrapping(torch.UntypedStorage, "resize_", resize)

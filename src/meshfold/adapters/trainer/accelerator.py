"""The methods of an `Accelerator` that deal out data and collect results, for replicas rather than processes.

Each function takes the replica and the stock method, and then that method's arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshfold.adapters.trainer.replica import RelayedLoader, Replica, StateOfReplica, whole

Method = Callable[..., Any]


def each_tensor(function: Callable[[Tensor], Any], data: Any, *, allows_others: bool = False) -> Any:
    from accelerate.utils import recursively_apply

    return recursively_apply(function, data, error_on_other_type=not allows_others)


def relayed(replica: Replica, stock: Method, *args: Any, **kwargs: Any) -> Any:
    """`stock` gives a loader that accelerate has prepared."""
    from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher

    loader = stock(*args, **kwargs)
    if isinstance(loader, DataLoaderAdapter) and type(loader.base_dataloader) is not RelayedLoader:
        loader.base_dataloader = RelayedLoader(loader.base_dataloader, replica)
        if isinstance(loader, DataLoaderDispatcher):  # It asks for its rank while it runs.
            loader.state = StateOfReplica(loader.state, replica, takes_index=True)
    return loader


def gather(replica: Replica, stock: Method, tensor: Any) -> Any:
    return each_tensor(replica.gather, tensor)


def gather_for_metrics(replica: Replica, stock: Method, input_data: Any, use_gather_object: bool = False) -> Any:
    """Tensors go on to `gather`. Lists of objects are joined over all ranks, so only one of each replica gives any."""
    try:
        each_tensor(lambda x: x, input_data)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        input_data = each_tensor(whole, input_data, allows_others=True)
        input_data = input_data if replica.is_first_rank else []
    return stock(input_data, use_gather_object=use_gather_object)


def reduce(replica: Replica, stock: Method, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
    tensor = each_tensor(whole, tensor)
    if reduction not in ("mean", "max") and not replica.is_first_rank:
        tensor = each_tensor(torch.zeros_like, tensor)
    return stock(tensor, reduction, scale)


def pad_across_processes(
    replica: Replica, stock: Method, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
) -> Any:
    """Logits stay sharded, so that `preprocess_logits_for_metrics` can shrink them before they are gathered."""

    def padded(x: Tensor) -> Tensor:
        if x.is_nested or not -x.ndim <= dim < x.ndim:
            return x
        missing = int(replica.gather(torch.tensor(x.shape[dim], device=replica.device)).max()) - x.shape[dim]
        ends = [missing, 0] if pad_first else [0, missing]
        x = x.long() if missing and x.dtype == torch.bool else x  # as in accelerate, so that the mark survives
        return F.pad(x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + ends, value=pad_index) if missing else x

    return each_tensor(padded, tensor)

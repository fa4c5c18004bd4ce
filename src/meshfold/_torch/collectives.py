"""Collectives that tracers can follow, on process groups given by name."""

import torch
import torch.distributed as dist
from torch import Tensor


def _run(name: str, *args: object) -> Tensor:
    functional = torch.ops._c10d_functional
    result: Tensor = functional.wait_tensor(getattr(functional, name).default(*args))
    return result


def all_reduce(data: Tensor, reduction: str, group: str) -> Tensor:
    return _run("all_reduce", data, reduction, group)


def all_gather(data: Tensor, ranks: int, group: str) -> Tensor:
    return _run("all_gather_into_tensor", data, ranks, group)


def all_to_all(data: Tensor, received: list[int], sent: list[int], group: str | None) -> Tensor:
    name = group or dist.distributed_c10d._get_default_group().group_name
    return _run("all_to_all_single", data, received, sent, name)

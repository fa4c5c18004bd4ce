"""Caches of plans, and their keys."""

from collections.abc import Hashable, Iterable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._cache import BoundedCache
from meshfold._torch import dtensor
from meshfold.engine.arguments import Args, Kwargs, replaced

_plan_caches: list[BoundedCache[Any]] = []
_SCALARS = frozenset({bool, float, str, type(None), torch.dtype})


def _scan(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> None:
    """Types count, as 1 == 1.0 == True. Those of the commonest values are tested first."""
    for value in values:
        kind = type(value)
        if kind is int:
            key.append(value)
        elif kind is DTensor or (kind not in _SCALARS and isinstance(value, DTensor)):
            tensors.append(value)
            key.append(dtensor.cache_key(value))
        elif kind in _SCALARS:
            key += (kind, value)
        elif isinstance(value, (list, tuple)):
            key += (list, len(value))
            _scan(value, key, tensors)
        elif isinstance(value, Tensor):
            tensors.append(value)
            key.append((value.shape, value.dtype, value.device, value.requires_grad))
        else:
            key += (kind, value)


def described(head: Hashable, args: Args, kwargs: Kwargs) -> tuple[tuple[Any, ...], list[Tensor]]:
    """A key for all that decides a call's plan, and the call's tensors."""
    key: list[Any] = [head, *kwargs]
    tensors: list[Tensor] = []
    _scan((*args, *kwargs.values()) if kwargs else args, key, tensors)
    return tuple(key), tensors


def without_tensors(head: Hashable, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """A key for the places of a call's tensors, and for its other arguments."""
    return described(head, *replaced(args, kwargs, repeat(Tensor)))[0]


def plan_cache(capacity: int) -> BoundedCache[Any]:
    """A cache that `disable()` clears, because plans and their keys keep meshes alive."""
    _plan_caches.append(BoundedCache(capacity))
    return _plan_caches[-1]


def clear_caches() -> None:
    for cache in _plan_caches:
        cache.clear()

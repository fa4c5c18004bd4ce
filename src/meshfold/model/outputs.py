"""What a model's caller gets: a plain tensor for each result that has no sharded dim."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch


def _for_caller(x: DTensor) -> Tensor:
    return x.full_tensor() if all(each.is_replicate() or each.is_partial() for each in x.placements) else x


def for_caller(result: Any) -> Any:
    return dispatch.tree_map_only(DTensor, _for_caller, result)

"""Look at the arguments of a whole call once, for all that the hook needs to know of them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec

from meshfold._torch.stack import HISTORY

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_INERT = frozenset({type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, torch.Size})


def sort_out(
    values: Iterable[Any], spread: list[DTensor], plain: list[Tensor], integers: list[int], floats: list[float]
) -> bool:
    """Add each value to its list, and the history of each DTensor to `integers`.

    Gives False if one of them needs care: a watched DTensor, one on another mesh, or an object of an unusual type.
    """
    is_usual = True
    for each in values:
        kind = type(each)
        if kind is DTensor:
            spec = each._spec
            if type(spec) is not DTensorSpec or (spread and spread[0]._spec.mesh is not spec.mesh):
                is_usual = False
            spread.append(each)
            integers.append(getattr(each, HISTORY, 0))
        elif kind is int or kind is bool:
            integers.append(each)
        elif kind in _INERT:
            pass
        elif kind in _PLAIN:
            plain.append(each)
        elif kind is float:
            if each == each:  # Each NaN has a hash of its own.
                floats.append(each)
        elif kind is tuple or kind is list:
            is_usual &= sort_out(each, spread, plain, integers, floats)
        elif kind is slice:
            count = len(spread) + len(plain)
            is_usual &= sort_out((each.start, each.stop, each.step), spread, plain, integers, floats)
            is_usual &= count == len(spread) + len(plain)
        else:
            is_usual = False
    return is_usual

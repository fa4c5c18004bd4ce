"""Find in each row the key above which a given weight lies, digit by digit, with no sort and no wait for the host."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from meshfold.folds import is_accelerator
from meshfold.mesh.comm.collective import Group
from meshfold.mesh.comm.communicator import mechanism

_DIGIT_BITS = 6
_BINS = 1 << _DIGIT_BITS


@mechanism("threshold")
def lowest_kept(keys: Tensor, weights: Tensor, bits: int, target: Callable[[Tensor], Tensor], group: Group) -> Tensor:
    """For each row, the lowest key such that the greater ones weigh less than `target(the row's whole weight)`.

    Keys have `bits` bits and no sign. Weights are integers, so all ranks get the same sums in any order.
    """
    count = len(keys)
    rows = torch.arange(count, device=keys.device)[:, None]
    found, left = torch.zeros_like(rows), None
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        digits = keys >> shift & _BINS - 1
        bins = keys.new_zeros(count * _BINS).scatter_add_(0, (digits + rows * _BINS).flatten(), weights.flatten())
        for mesh_dim in group.mesh_dims:
            bins = group.comm.reduce(Partial(), bins, mesh_dim)
        below = bins.view(count, _BINS).cumsum(1)
        above = below[:, -1:] - below
        left = target(below[:, -1:]).clamp(min=1) if left is None else left
        chosen = (above >= left).sum(1, keepdim=True)
        found, left = found << _DIGIT_BITS | chosen, left - above.gather(1, chosen)
        weights = weights * (digits == chosen.flatten()[rows])
        if not is_accelerator(keys.device.type):  # few stay in the race, and the host may look which
            stay = weights.nonzero(as_tuple=True)
            keys, weights, rows = keys[stay], weights[stay], rows.expand(keys.shape)[stay]
    return found

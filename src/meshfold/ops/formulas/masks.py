"""Hand a formula to attention, which reads it a tile at a time."""

import math
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from meshfold import _scope
from meshfold._torch import hook
from meshfold.dtensor.deferred.formulas import bounds
from meshfold.dtensor.deferred.formulas.expressions import Expression, Leaf, Step, Table
from meshfold.ops.sdpa.masks.base import Kind, Mask, Tile, hiding_bound

_ORDERS = frozenset({"lt", "le", "gt", "ge"})


def part_of(leaf: Leaf, tile: Tile) -> Tensor:
    return leaf.values if isinstance(leaf, Table) or not leaf.values.ndim else tile.cut(leaf.values)


class FormulaMask(Mask):
    def __init__(self, expression: Expression, shape: Sequence[int], device: torch.device) -> None:
        """Both have four dims."""
        leading = [shape[dim] if expression.varies_along(dim) else 1 for dim in (0, 1)]
        super().__init__((*leading, *shape[2:]), expression.dtype, device)
        self._expression = expression

    def read(self, tile: Tile) -> Tensor:
        return self._expression.evaluate(lambda leaf: part_of(leaf, tile))

    def classify(self, size: int) -> Tensor:
        shape = (self.shape[0], *(math.ceil(length / size) for length in self.shape[2:]))
        if self.device.type == "meta":
            return torch.full(shape, self._likely_kind(), device="cpu")
        low, high = (x[:, 0] for x in bounds.of_squares(self._expression, size))
        if self.dtype == torch.bool:
            is_empty, is_full, is_in_sight = ~high, low, low
        else:
            bound = hiding_bound(self.dtype)
            is_empty, is_full, is_in_sight = high < bound, (low == 0) & (high == 0), low > bound / 2
        kinds = torch.where(is_full, Kind.FULL, torch.where(is_in_sight, Kind.BIASED, Kind.MIXED))
        return kinds.masked_fill(is_empty, Kind.EMPTY).expand(shape)

    def _likely_kind(self) -> Kind:
        """Meta tensors have no values. A mask that orders queries against keys counts as causal, any other as full."""
        orders = (x for x in self._expression.nodes() if isinstance(x, Step) and x.name in _ORDERS)
        return Kind.CAUSAL if any(x.varies_along(2) and x.varies_along(3) for x in orders) else Kind.FULL


# Attention keeps what it has learnt on the mask. So all layers, and both passes of a checkpoint, must get the same one.
_known: WeakKeyDictionary[_scope.Scope, dict[Hashable, FormulaMask]] = WeakKeyDictionary()


def mask_of(expression: Expression, shape: Sequence[int], device: torch.device) -> FormulaMask:
    scope, expression = _scope.running.get(), expression.detached()
    known, key = _known.setdefault(scope, {}) if scope else {}, (expression.key(), *shape)
    if key not in known:
        with hook.unheard():
            known[key] = FormulaMask(expression, shape, device)
    return known[key]

"""Choose how to go through a product one block at a time. This sees only global shapes, so all ranks choose alike."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from meshfold.kernel.frontend.products import factors, is_dot, is_top, size, spread_from
from meshfold.kernel.ir.kinds import Kind
from meshfold.kernel.ir.nodes import Node, walk
from meshfold.local.matmul import block_length, fewest_elements

Leaf = tuple[Node, int | None]  # a value from outside a sweep, and its dim that the blocks divide

_IN_MEMORY = (Kind.WINDOW, Kind.CAT, Kind.SCATTER)


def core(value: Node) -> Node:
    """What it permutes or broadcasts."""
    return core(value.args[0]) if value.op is Kind.REARRANGE else value


def along(value: Node, axis: int) -> Iterator[Leaf]:
    """The arguments of `value`, each with its dim that `axis` runs along."""
    for arg in value.args:
        dim = value.sources.dims[axis] if value.op is Kind.REARRANGE else axis - len(value.shape) + len(arg.shape)
        has_it = dim is not None and dim >= 0 and (arg.shape[dim] != 1 or value.op is Kind.FOLD)
        yield arg, dim if has_it else None


@dataclass
class Sweep:
    """One pass over some products, and the folds that it completes."""

    folds: list[Node] = field(default_factory=list)
    axes: dict[Node, int] = field(default_factory=dict)  # of each value that is made in blocks
    leaves: dict[Leaf, None] = field(default_factory=dict)
    length: int = 0  # of a block


class Planner:
    """`by_library` tells the folds whose operands must be in memory; `share` how many ranks divide a dim."""

    def __init__(self, by_library: Callable[[Node], bool], share: Callable[[Node, int], int], device_type: str) -> None:
        self._by_library, self._share, self._device_type = by_library, share, device_type
        self.held: list[Node] = []  # large values that have to be whole after all

    def _lengths(self, value: Node) -> list[int]:
        return [-(-length // self._share(value, dim)) for dim, length in enumerate(value.shape)]

    def _size(self, value: Node, without: int | None = None) -> int:
        return math.prod(length for dim, length in enumerate(self._lengths(value)) if dim != without)

    def _seeds(self, nodes: Sequence[Node], known: Collection[Node]) -> list[Node]:
        """The largest tensor of each library call, unless that is in memory anyway."""
        calls = (each for each in nodes if each.op is Kind.FOLD and self._by_library(each))
        largest = (max(*map(core, factors(x) if is_dot(x) else x.args), x, key=size) for x in calls)
        fewest = fewest_elements(self._device_type)
        large = (each for each in largest if each.op not in _IN_MEMORY and self._size(each) > fewest)
        return [each for each in dict.fromkeys(large) if each not in known and each not in self.held]

    def next_sweep(self, roots: Sequence[Node], known: Collection[Node]) -> Sweep | None:
        nodes = list(walk(roots, lambda each: each not in known))
        seeds = self._seeds(nodes, known)
        returned = set(walk(roots, lambda each: each.op is not Kind.FOLD and each not in known))
        self.held += [each for each in seeds if each in returned]
        while seeds := [each for each in seeds if each not in self.held]:
            if sweep := self._best(nodes, seeds, known):
                ready = set(sweep.folds)
                needed = set(walk(roots, lambda each: each not in known and each not in ready))  # noqa: B023
                sweep.folds = [each for each in sweep.folds if each in needed]
                return sweep
            self.held.append(seeds[0])
        return None

    def _best(self, nodes: Sequence[Node], seeds: Sequence[Node], known: Collection[Node]) -> Sweep | None:
        unknown = [each for each in nodes if each not in known]
        wide, derived, large = spread_from(seeds, unknown), set(seeds), min(map(size, seeds))
        for each in unknown:
            if not derived.isdisjoint(each.args):
                derived.add(each)
        folds = [x for x in unknown[::-1] if x.op is Kind.FOLD and x not in wide and not wide.isdisjoint(x.args)]

        def join(sweep: Sweep, fold: Node, axis: int) -> bool:
            """Add a fold, if all that it needs can be had block by block along the same axis as the others."""
            axes: dict[Node, int] = {}
            leaves: dict[Leaf, None] = {}
            pending: list[Leaf] = [(fold, axis)]
            is_connected = not sweep.folds
            while pending:
                value, dim = pending.pop()
                is_large = dim is not None and size(value) >= large and value.op not in _IN_MEMORY
                if value in known or not (value in derived or is_large):
                    leaves[value, dim] = None
                    continue
                is_listed = value.op is Kind.PART and is_top(value.args[0]) and dim in value.args[0].over.dims
                if (
                    dim is None
                    or value.op in _IN_MEMORY
                    or is_listed
                    or sweep.axes.get(value, axes.get(value, dim)) != dim
                ):
                    return False
                is_connected |= value in sweep.axes
                if value not in axes and value not in sweep.axes:
                    axes[value] = dim
                    pending += along(value, dim)
            if is_connected:
                sweep.folds.append(fold)
                sweep.axes |= axes
                sweep.leaves |= leaves
            return is_connected

        choices = [(fold, axis) for fold in folds for axis, length in enumerate(fold.args[0].shape) if length > 1]
        found: list[Sweep] = []
        for first, axis in choices:
            if all(each.axes.get(first) != axis for each in found) and join(sweep := Sweep(), first, axis):
                for fold, dim in 2 * choices:  # a later fold may connect an earlier one
                    if fold not in sweep.folds:
                        join(sweep, fold, dim)
                found.append(sweep)
        return max(found, key=lambda sweep: self._measured(sweep, seeds), default=None)

    def _measured(self, sweep: Sweep, seeds: Sequence[Node]) -> tuple[int, ...]:
        """Sets the length of its blocks. Best is one that fits, completes most, and divides the longest dim."""
        cut = [(each, sweep.axes[each]) for each in seeds if each in sweep.axes]
        row = max(self._size(*each) for each in cut)
        reread = max((self._size(core(leaf)) for leaf, axis in sweep.leaves if axis is None), default=0)
        sweep.length = block_length(row, reread, self._device_type)
        fits = row <= max(reread, fewest_elements(self._device_type))
        return fits, len(sweep.folds), self._lengths(cut[0][0])[cut[0][1]]

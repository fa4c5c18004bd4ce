"""Choose where a formula is stored, so that a product is neither held whole nor made over and over.

Each value is in one of three states. In a decoder layer they are

    normed = norm(h)                 CHEAP: no product has led to it
    hidden = act(up(normed))         OPEN: it comes from a wide product, and is what we do not want to store
    result = h + down(hidden)        CLOSED: it is narrow again, but costs products to compute

A closed value stays deferred until something needs it. The recomputation of a checkpoint often never does, and so the
products are made twice, as they would be anyway: in the forward, and block by block in the backward.
"""

from collections.abc import Sequence
from enum import Enum, auto

from meshfold.model.rows.graph import VERY_WIDE, Node, Role, in_order

_MOST_NODES = 128  # in a formula
_SMALL = 8  # A product whose matrix is this many times smaller than another's, as an adapter's is, may be repeated.


class State(Enum):
    CHEAP = auto()
    OPEN = auto()
    CLOSED = auto()


class Survey:
    """Of the formula that leads to `root`."""

    def __init__(self, root: Node) -> None:
        self.root, self.nodes = root, in_order([root])
        self._products = [each for each in self.nodes if each.has_role(Role.PRODUCT)]
        self._narrow = max((each.width for each in self.nodes if each.leaf and each.is_dense), default=0)
        self.states: dict[Node, State] = {}
        for node in self.nodes:
            self.states[node] = self._state(node)

    def _adds_in(self, node: Node, *states: State) -> bool:
        """Whether it has an operand in one of these states that is as large as itself, as a residual sum has."""
        return any(x.is_dense and x.width >= node.width and self.states[x] in states for x in node.args)

    def _state(self, node: Node) -> State:
        if node.widening > 1:
            return State.OPEN
        if not (opened := [x for x in node.args if self.states[x] is State.OPEN]):
            is_costly = node.has_role(Role.PRODUCT) or any(self.states[x] is State.CLOSED for x in node.args)
            return State.CLOSED if is_costly else State.CHEAP
        # The other slices of a moderate product, such as keys beside queries, will be wanted too.
        is_slice = node.has_role(Role.VIEW) and all(each.widening <= VERY_WIDE for each in self._products)
        shrinks = node.width < max(x.width for x in opened) and node.width <= self._narrow and not is_slice
        return State.CLOSED if shrinks or self._adds_in(node, State.CHEAP, State.CLOSED) else State.OPEN

    def _is_residual(self, node: Node) -> bool:
        return self.states[node] is State.CLOSED and self._adds_in(node, State.CHEAP)

    @property
    def residuals(self) -> list[Node]:
        return [each for each in self.nodes if self._is_residual(each)]

    def to_store_first(self) -> list[Node]:
        """What is to be stored before the root is, since other uses will probably want it as well."""
        if self.states[self.root] is not State.CLOSED:
            return self._products
        passes: dict[Node, set[Node]] = {}  # the nodes on every path from the products to each node
        for node in self.nodes:
            if self.states[node] is not State.CHEAP:
                earlier = [passes[x] for x in node.args if x in passes]
                passes[node] = {node} | (set.intersection(*earlier) if earlier else set())
        closed = [x for x in self.nodes if x in passes[self.root] and self.states[x] is State.CLOSED]
        narrowest = [x for x in closed if x.width == min(each.width for each in closed)]
        return [next(filter(self._is_residual, reversed(narrowest)), narrowest[0])]

    def operands_to_store(self) -> Sequence[Node]:
        """For a root that has just been written down: the values that should be stored before it is accepted."""
        root, earlier = self.root, [x for x in self.root.args if not x.leaf]
        if len(self.nodes) > _MOST_NODES:
            return earlier
        if root.has_role(Role.PRODUCT) and earlier:
            state = self.states[earlier[0]]
            if state is State.CLOSED:
                largest = max(map(_matrix_size, self._products))
                return earlier if self.residuals or _SMALL * _matrix_size(root) > largest else []
            return earlier if state is State.CHEAP and root.widening <= 1 else []
        if self.states[root] is State.CHEAP:  # To defer a sum of two tensors would be to hold both.
            inputs = {x.leaf.key for x in self.nodes if x.leaf and x.is_dense and x.width >= root.width}
            return earlier if len(inputs) > 1 else []
        return self.residuals[-2:-1] if self._is_residual(root) else []


def _matrix_size(product: Node) -> int:
    return max(x.width for x in product.args if not x.rows)

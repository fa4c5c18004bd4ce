"""Let the ranks average a weight's gradient once, instead of summing it after each use.

Where a plain weight meets sharded data, each rank finds a share of its gradient. Usually those are summed on the spot.
But if the weight has an `Averager`, each rank instead passes on N times its share, and sends nothing. A part of the
gradient that all ranks have whole is passed on as it is. Either way the mean over the ranks is right, so the two may
be mixed freely, also across backward passes, and FSDP2 and DDP, which take means, need no further factor.

That factor costs a pass over each gradient. An averager that can apply it more cheaply afterwards has a `divisor` of N,
and then shares are passed on as they are.

A share may only pass through PyTorch's own derivatives, which are linear, and only where no hook could see it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from meshfold._torch import autograd, hook
from meshfold._torch.autograd import Node
from meshfold.dtensor import partials


class Averager:
    """Whoever averages some weights' gradients over `mesh`. This base class stands for DDP."""

    watches_weights = False  # whether it wants to hear of each one
    may_divide = False
    gathers_weights = False  # from all ranks of the mesh, so that they cannot differ

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.divisor = mesh, 1

    @property
    def owes_a_mean(self) -> bool:
        """Whether an earlier backward has left shares, which even one that meets no mesh must average."""
        return False

    def before_backward(self) -> None:
        """A backward on this mesh has reached one of the weights."""

    def before_accumulating(self, weight: Tensor) -> None:
        """Autograd is about to add to `weight.grad`."""

    def after_accumulating(self, weight: Tensor) -> None:
        """Autograd has added to `weight.grad`."""

    def after_backward(self, has_failed: bool) -> None:
        """The outermost backward is over."""


averagers: Any = WeakIdKeyDictionary()  # by the weight

_OBSERVED = "meshfold: a hook may see this gradient"
_DIVIDING = "meshfold: for each running backward, whose divisor applies here"
_at_work: dict[int, dict[Averager, None]] = {}  # for each mesh of an outermost backward that is running


def note_hook(x: Tensor) -> None:
    """A hook on `x`, or its `retain_grad`, must see the whole gradient."""
    with hook.unhooked():
        node: Node = None if isinstance(x, DTensor) else x.grad_fn
    if node is not None:
        node.metadata[_OBSERVED] = True


def is_on_device(weight: Tensor, mesh: DeviceMesh) -> bool:
    """The mesh's backend could not average a gradient that lies elsewhere."""
    return (weight.is_cpu if mesh.device_type == "cpu" else weight.device.type == mesh.device_type) or weight.is_meta


class Weight(NamedTuple):
    """A leaf of a backward that has an averager."""

    tensor: Tensor
    averager: Averager
    is_on_device: bool

    def is_averaged_over(self, mesh: DeviceMesh) -> bool:
        return self.is_on_device and (self.averager.mesh is mesh or self.averager.mesh == mesh)


def weights_among(leaves: Mapping[Node, Tensor]) -> dict[Node, Weight]:
    found = ((node, leaf, averagers.get(leaf)) for node, leaf in leaves.items())
    return {node: Weight(leaf, own, is_on_device(leaf, own.mesh)) for node, leaf, own in found if own}


def _may_keep_share(entrance: Node, weights: Mapping[Node, Weight]) -> bool:
    """For the node through which a plain tensor came onto the mesh."""
    if (x := entrance.plain()) is not None and (x.retains_grad or autograd.has_hooks(x)):
        return False
    for node in autograd.users_below([entrance.next_functions[0][0]]):
        if weight := weights.get(node):
            if autograd.has_hooks(weight.tensor) or not weight.is_averaged_over(entrance.mesh):
                return False
        elif autograd.leaf_of(node) is not None or autograd.is_written_in_python(node) or _OBSERVED in node.metadata:
            return False
    return True


def _leading_to(entrances: Sequence[Node], users: Mapping[Node, Sequence[Node]]) -> set[Node]:
    """The nodes that find these gradients, and the views and casts in between."""
    found, waiting = set[Node](), list(entrances)
    while waiting:
        for node in users.get(waiting.pop(), ()):
            if node not in found and len(node.next_functions) == 1 and not autograd.is_written_in_python(node):
                waiting.append(node)
            found.add(node)
    return found


def _only_ways_to(leaf: Node, users: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The entrances that all of a leaf's gradient comes through, if they keep shares and lead nowhere else."""
    found, waiting = [], [leaf]
    while waiting:
        if not (own := users[waiting.pop()]):
            return []
        for node in own:
            if autograd.is_written_in_python(node) and getattr(node, "keeps_share", False) and hasattr(node, "plain"):
                found.append(node)
            elif len(node.next_functions) == 1 and not autograd.is_written_in_python(node):
                waiting.append(node)
            else:
                return []
    return found


@contextmanager
def _dividing_at(leaf: Node, averager: Averager | None) -> Iterator[None]:
    """A backward that runs inside this one may reach the same node, or change the divisor. The innermost decides."""
    running = leaf.metadata.setdefault(_DIVIDING, [])

    def divide(gradients: tuple[Tensor | None]) -> tuple[Tensor] | None:
        divisor = running[-1].divisor if running[-1] else 1
        return None if gradients[0] is None or divisor == 1 else (gradients[0] / divisor,)

    with leaf.register_prehook(divide) if averager and not any(running) else nullcontext():
        running.append(averager)
        try:
            yield
        finally:
            running.pop()


@contextmanager
def dividing(weights: Mapping[Node, Weight], users: Mapping[Node, Sequence[Node]]) -> Iterator[None]:
    """Inside `keeping_shares`. Each gradient is divided by its averager's `divisor` on the way to its leaf."""
    with ExitStack() as undo:
        for node, (_, averager, _) in weights.items():
            if averager.may_divide:
                entrances = _only_ways_to(node, users)
                undo.enter_context(_dividing_at(node, None if entrances else averager))
                for entrance in entrances:
                    entrance.divisor = averager.divisor
                    undo.callback(setattr, entrance, "divisor", 1)
        yield


@contextmanager
def keeping_shares(
    entrances: Sequence[Node], weights: Mapping[Node, Weight], users: Mapping[Node, Sequence[Node]]
) -> Iterator[None]:
    """Around a backward that accumulates into `.grad`. `users` has the nodes that pass a gradient to each node."""
    entrances = [each for each in entrances if id(each.mesh) in _at_work and _may_keep_share(each, weights)]
    finders = _leading_to(entrances, users)
    own = [*entrances, *(node for node in finders if hasattr(node, "keeps_share"))]
    for node in own:
        node.keeps_share = True
    partials.finding_shares.update(finders)
    try:
        yield
    finally:
        partials.finding_shares.difference_update(finders)
        for node in own:
            node.keeps_share = False


def _is_ours(function: Callable[..., Any]) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith("meshfold.")


def _watch(node: Node, weight: Tensor, averager: Averager, handles: list[Any]) -> bool:
    """False if another library has a hook there too, since its reducer may be at work on this gradient."""
    before = node.register_prehook(lambda _: averager.before_accumulating(weight))
    after = node.register_hook(lambda *_: averager.after_accumulating(weight))
    if all(map(_is_ours, autograd.hooks_beside(before) + autograd.hooks_beside(after))):
        handles += before, after
        return True
    before.remove()
    after.remove()
    return False


def meshes_owed(weights: Mapping[Node, Weight]) -> list[DeviceMesh]:
    found = dict.fromkeys(each.averager for each in weights.values())
    return [*{id(each.mesh): each.mesh for each in found if each.owes_a_mean}.values()]


@contextmanager
def averaging(meshes: Sequence[DeviceMesh], weights: dict[Node, Weight]) -> Iterator[None]:
    """Around any backward that accumulates into these weights. One that runs inside another leaves the end to that.

    A weight that loses its averager is taken out of `weights`.
    """
    outermost = {id(mesh): dict[Averager, None]() for mesh in meshes if id(mesh) not in _at_work}
    _at_work.update(outermost)
    has_failed, handles = True, list[Any]()
    try:
        for node, weight in [*weights.items()]:
            if (mesh := next(filter(weight.is_averaged_over, meshes), None)) is None:
                continue
            if (averager := weight.averager).watches_weights and not _watch(node, weight.tensor, averager, handles):
                del averagers[weight.tensor], weights[node]
            elif averager not in _at_work[id(mesh)]:
                _at_work[id(mesh)][averager] = None
                averager.before_backward()
        yield
        has_failed = False
    finally:
        for each in handles:
            each.remove()
        for found in [_at_work.pop(key) for key in outermost]:
            for averager in found:
                averager.after_backward(has_failed)

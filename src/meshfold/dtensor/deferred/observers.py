"""Hooks, `retain_grad` and `autograd.grad` on a tensor that is or was deferred.

A call that uses such a tensor as it is leads the gradient round it, straight to what it was made from. An observer that
comes first makes the tensor ordinary. One that comes later would miss that gradient, and is refused. The mark for this
lies on the tensor's autograd node, so it holds even after the tensor has been computed.

A result that is itself deferred may be made again, from the stored tensor. It notes a *detour*, so that a backward can
tell whether the first form has been used after all.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from meshfold._torch import autograd, hook, stack
from meshfold._torch.comm import data_parallel
from meshfold.engine.arguments import Args, Kwargs

OBSERVERS = Tensor.register_hook, Tensor.retain_grad
_MARKS = "meshfold: for each output, whether a gradient goes round it"
_DETOURS = "meshfold: the marks of the tensors that this node's gradient goes round"


@dataclass(eq=False)
class Mark:
    """Whether a gradient goes round a tensor. Unlike the tensor and its node, it keeps nothing alive."""

    is_bypassed: bool = False


_observed: "WeakKeyDictionary[Mark, str]" = WeakKeyDictionary()  # with the call that observes each


def _mark_at(node: autograd.Node, output: int) -> Mark:
    found: Mark = node.metadata.setdefault(_MARKS, {}).setdefault(output, Mark())
    return found


def mark_of(x: Tensor) -> Mark:
    with hook.unhooked():
        return Mark() if x.grad_fn is None else _mark_at(x.grad_fn, x.output_nr)


def hook_of_fsdp(function: hook.Function, args: Args, kwargs: Kwargs) -> hook.Function | None:
    """FSDP's hook does not read the gradient. It only has to run before the weights are read."""
    given: hook.Function = [*args, *kwargs.values()][-1]
    return given if function == Tensor.register_hook and data_parallel.is_fsdp_hook(given) else None


def note_bypass(x: Tensor, sources: Sequence[Tensor]) -> None:
    """A call has passed its gradient for `x` to `sources` instead, and so round all that lies between them."""
    with hook.unhooked():
        ends = {each.grad_fn for each in sources}
        users = autograd.users_below([x.grad_fn], lambda node: node not in ends)
        ends |= {node for node, leaf in autograd.leaves_among(users).items() if any(leaf is each for each in sources)}
        # A formula may have dropped an operand, whose own history is not bypassed.
        waiting = [node for node in users if any(each is not None and each in ends for each, _ in node.next_functions)]
        between = set(waiting)
        while waiting:
            waiting += (new := {*users[waiting.pop()]} - between)
            between |= new
        for following, output in (edge for node in between for edge in node.next_functions if edge[0] in between):
            _mark_at(following, output).is_bypassed = True
        mark_of(x).is_bypassed |= x.grad_fn in between


def note_detour(x: Tensor, marks: Sequence[Mark]) -> None:
    """If `x` takes part in a backward, its gradient goes round these tensors."""
    with hook.unhooked():
        if (node := autograd.node_of(x)) is not None:
            node.metadata.setdefault(_DETOURS, []).extend(marks)
            for mark in marks:
                mark.is_bypassed = True


def _known_mark(x: Any) -> Mark | None:
    """`x` is a tensor or a `GradientEdge`."""
    with hook.unhooked():
        return None if (node := autograd.node_of(x)) is None else node.metadata.get(_MARKS, {}).get(x.output_nr)


def _refusal(observer: str) -> RuntimeError:
    return RuntimeError(
        f"{observer} must come before other uses of this deferred tensor: those have not stored it, and their gradient "
        "does not pass through it"
    )


def before_observing(function: hook.Function, args: Args, kwargs: Kwargs) -> None:
    """`function` is one of the `OBSERVERS`."""
    if (mark := _known_mark(args[0])) and not hook_of_fsdp(function, args, kwargs):
        if mark.is_bypassed:
            raise _refusal(function.__name__)
        _observed[mark] = f"{function.__name__} at {stack.user_line()}"


def before_backward(nodes: Iterable[autograd.Node], inputs: Iterable[Any]) -> None:
    observed = dict(_observed)
    for mark in filter(None, map(_known_mark, inputs)):
        if mark.is_bypassed:
            raise _refusal("retain_grad")
        observed[mark] = "retain_grad"
    for node in nodes if observed else ():
        for mark in observed.keys() & node.metadata.get(_DETOURS, ()):
            raise _refusal(observed[mark])

"""Autograd's engine and graph, and the transforms of `torch.func`."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms, vmap
from torch.utils import checkpoint

from meshfold._torch import dispatch
from meshfold._torch.patches import Patch, replacing, wrapping

Node = Any


@contextmanager
def autograd_of_its_own(device_type: str) -> Iterator[None]:
    """Record ops, whatever the caller has turned off. The caller's autocast and saved-tensor hooks do not apply."""
    with (
        torch.inference_mode(False),  # this also brings back the dispatch keys that a kernel under autograd lacks
        torch.enable_grad(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.autocast(device_type, enabled=False),
        dispatch.without_saved_tensor_hooks(),
    ):
        yield


class WithGradientOf(dispatch.AutogradFunction):
    """The memory of one tensor, whose gradient goes to another."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, other: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def around_backward(wrapper: Callable[..., Any]) -> Iterator[Patch]:
    """Every backward goes to `wrapper(run, roots, gradients, keeps_graph, creates_graph, inputs, **options)`."""
    stock = torch.autograd.graph._engine_run_backward

    def _engine_run_backward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    for module in (torch.autograd, torch.autograd.graph):
        yield replacing(module, "_engine_run_backward", _engine_run_backward)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def will_run(node: Node) -> bool:
    """Whether the running backward needs a gradient for this node, which is no leaf's."""
    return not is_in_backward() or bool(torch._C._will_engine_execute_node(node))


def unrecorded(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """A call under `no_grad`, for a caller in grad mode. That context takes as long as a small op."""
    torch._C._set_grad_enabled(False)
    try:
        return function(*args)
    finally:
        torch._C._set_grad_enabled(True)


def keeps_graph() -> bool:
    """Whether the running backward was called with `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


@contextmanager
def saving_by(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Iterator[None]:
    """Saved-tensor hooks of meshfold's own, which get each tensor as it is."""
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)
    try:
        yield
    finally:
        torch._C._autograd._pop_saved_tensors_default_hooks()


def is_on_engine_thread() -> bool:
    """Autograd runs each accelerator's nodes on a thread that Python did not start."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def node_of(root: Any) -> Node:
    """Of a tensor, or of a `GradientEdge`. None for a leaf."""
    return root.grad_fn if isinstance(root, Tensor) else root.node


def is_written_in_python(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def users_below(roots: Iterable[Node], is_wanted: Callable[[Node], bool] = bool) -> dict[Node, list[Node]]:
    """Each node of the graph, with those that pass it a gradient. The walk stops before a node that is not wanted."""
    users: dict[Node, list[Node]] = {each: [] for each in roots if each is not None and is_wanted(each)}
    waiting = [*users]
    while waiting:
        node = waiting.pop()
        for following, _ in node.next_functions:
            if following in users:
                users[following].append(node)
            elif following is not None and is_wanted(following):
                users[following] = [node]
                waiting.append(following)
    return users


def leaves_among(nodes: Iterable[Node]) -> dict[Node, Tensor]:
    kind = torch._C._functions.AccumulateGrad
    return {node: node.variable for node in nodes if type(node) is kind}


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None


def has_hooks(x: Tensor) -> bool:
    """Whether a function of the program's sees the gradient of `x`."""
    return bool(x._backward_hooks or x._post_accumulate_grad_hooks)


def hooks_beside(handle: Any) -> list[Callable[..., Any]]:
    """The other Python functions that run where the hook with this handle does."""
    return [each for number, each in handle.hooks_dict_ref().items() if number != handle.id]


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def unwrapped(x: Tensor) -> Tensor:
    """The tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def around_transforms(context: Callable[[], AbstractContextManager[Any]]) -> Iterator[Patch]:
    """Enter a context inside each `vmap`, `grad`, `vjp` and `jvp`, and so in all transforms that are made of those."""
    own = threading.local()

    def begin(stock: Callable[..., int], *args: Any) -> int:
        level, entered = stock(*args), ExitStack()
        entered.enter_context(context())
        vars(own)[str(level)] = entered
        return level

    def end(stock: Callable[..., int]) -> int:
        vars(own).pop(str(level := stock()), ExitStack()).close()
        return level

    for module, name in ((vmap, "vmap"), (eager_transforms, "grad"), (eager_transforms, "jvp")):
        yield wrapping(module, f"_{name}_increment_nesting", begin)
        yield wrapping(module, f"_{name}_decrement_nesting", end)


# A transform puts its arguments into wrappers with these, which tell no subclass.
WRAPPERS = (vmap, "_add_batch_dim"), (eager_transforms, "_wrap_for_grad")


def around_checkpoints(
    capture: Callable[[], Callable[[], AbstractContextManager[Any]]],
    otherwise: Callable[[], AbstractContextManager[Any]],
) -> Iterator[Patch]:
    """Recompute each checkpointed region inside a context that `capture` gave when the region first ran.

    A region that first ran before these patches is recomputed inside `otherwise`.
    """

    def bound(function: Callable[..., Any], context: Callable[[], AbstractContextManager[Any]]) -> Callable[..., Any]:
        return function if isinstance(function, _InContext) else _InContext(function, context)

    def start_frame(stock: Callable[..., None], frame: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        stock(frame, bound(recompute, capture()), *args, **kwargs)

    def start_again(stock: Callable[..., None], hooks: Any, frame: Any, *args: Any) -> None:
        frame().recompute_fn = bound(frame().recompute_fn, otherwise)
        stock(hooks, frame, *args)

    def forward(stock: Callable[..., Any], ctx: Any, *args: Any) -> Any:
        result = stock(ctx, *args)
        ctx.run_function = bound(ctx.run_function, capture())
        return result

    def backward(stock: Callable[..., Any], ctx: Any, *args: Any) -> Any:
        ctx.run_function = bound(ctx.run_function, otherwise)
        return stock(ctx, *args)

    yield wrapping(checkpoint._CheckpointFrame, "__init__", start_frame)
    yield wrapping(checkpoint._recomputation_hook, "__init__", start_again)
    yield wrapping(checkpoint.CheckpointFunction, "forward", forward)
    yield wrapping(checkpoint.CheckpointFunction, "backward", backward)


@dataclass(frozen=True)
class _InContext:
    function: Callable[..., Any]
    context: Callable[[], AbstractContextManager[Any]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.context():
            return self.function(*args, **kwargs)

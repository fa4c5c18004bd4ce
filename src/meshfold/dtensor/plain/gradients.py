"""A plain tensor gets a plain gradient, even where meshfold did not see it meet a DTensor.

That happens inside a custom `autograd.Function`, inside the transforms of `torch.func`, and in forward mode.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold import _options
from meshfold._torch import autograd, compiling, dispatch, hook, propagation
from meshfold.dtensor.boundary import on_mesh, whole
from meshfold.dtensor.plain import equality
from meshfold.engine.arguments import tensors_in


class _Whole(dispatch.AutogradFunction):
    """`boundary.whole` for a tensor that a transform has wrapped."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return whole(x, x.device_mesh).clone() if isinstance(x, DTensor) else x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        inner = autograd.unwrapped(inputs[0])
        ctx.mesh = inner.device_mesh if isinstance(inner, DTensor) else None

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        is_wrapped = autograd.unwrapped(gradient) is not gradient
        return gradient if is_wrapped or ctx.mesh is None else on_mesh(gradient, ctx.mesh)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Any:
        return _Whole.apply(tangent)

    @staticmethod
    def vmap(info: Any, dims: tuple[int], x: Tensor) -> tuple[Any, int]:
        return _Whole.apply(x), dims[0]


def like(x: object, gradient: Tensor | None) -> Tensor | None:
    """The gradient of `x`, made plain if `x` is."""
    if gradient is None or not isinstance(x, Tensor) or isinstance(autograd.unwrapped(x), DTensor):
        return gradient
    with hook.unhooked():
        if isinstance(gradient, DTensor) and not dispatch.is_transforming():
            return whole(gradient, gradient.device_mesh)
        return _Whole.apply(gradient) if isinstance(autograd.unwrapped(gradient), DTensor) else gradient


@contextmanager
def kept_plain(nodes: Sequence[autograd.Node]) -> Iterator[None]:
    """Around a backward in which these nodes accumulate the gradients of plain leaves."""

    def made_plain(leaf: Tensor | None, found: tuple[Tensor | None]) -> tuple[Tensor | None] | None:
        return (like(leaf, found[0]),) if isinstance(found[0], DTensor) else None

    hooks = [node.register_prehook(partial(made_plain, autograd.leaf_of(node))) for node in nodes]
    try:
        yield
    finally:
        for each in hooks:
            each.remove()


def meshes_of(tensors: Sequence[object]) -> list[DeviceMesh]:
    inner = (autograd.unwrapped(x) for x in tensors if isinstance(x, Tensor))
    return [x.device_mesh for x in inner if isinstance(x, DTensor)]


class _NotingPlain(dispatch.EagerMode):
    """A transform's wrappers hide DTensors from the hook. Below them, this sees which plain tensors they meet."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            equality.before_call(func, args, kwargs or {}, tensors_in(*args, *(kwargs or {}).values()))
        with hook.unhooked():
            return func(*args, **kwargs or {})


@contextmanager
def in_transform() -> Iterator[None]:
    is_on = _options.current.replicate_plain and not (compiling.is_active() or propagation.takes_plain())
    with propagation.plain_as_replicated(is_on), _NotingPlain() if is_on else nullcontext():  # type: ignore[no-untyped-call]
        yield

"""What happens to a whole call that has a formula among its operands, above autograd.

Most calls go on to the dispatcher, where `recording` sees their ops. An op that meshfold declares would read the shard
instead. So it is either sent on to the dispatcher too, or given the values in a tensor of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, hook, propagation, spellings
from meshfold.dtensor import memory
from meshfold.dtensor.boundary import layout_on
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.deferred import observers
from meshfold.dtensor.deferred.formulas.expressions import Factor
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.handlers import HANDLERS
from meshfold.dtensor.plain import operands as plain
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.ops.formulas import operands


def spelled(*names: str) -> frozenset[hook.Function]:
    methods = (getattr(Tensor, name) for name in names if hasattr(Tensor, name))
    return frozenset({*methods, *(function for name in names for function in spellings.spellings(name))})


_VIEWS = spelled("__getitem__", "flatten", "unflatten", "reshape", "narrow", "chunk") | spelled(
    *("split", "split_with_sizes", "unbind", "tensor_split", "hsplit", "vsplit", "dsplit")
)
_RECORDED = spelled(
    *("__setitem__", "where", "tril", "triu", "tril_", "triu_", "flip", "pad", "constant_pad_nd", "embedding", "index"),
    *("cat", "concat", "concatenate", "softmax", "_softmax", "max", "min", "amax", "amin", "argmax", "argmin"),
    *("all", "any", "sum", "mean", "count_nonzero", "logsumexp", "new_empty_strided", "repeat_interleave"),
)
_EQUAL = spelled("equal")
# These need the tensor's own memory.
_MAKE_ORDINARY = {*memory.HANDLERS, *spelled("numpy", "__array__")}


class _Values(dispatch.AutogradFunction):
    @staticmethod
    def forward(ctx: Any, x: DTensor, found: Formula) -> DTensor:
        ctx.set_materialize_grads(False)
        return found.stored()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def with_values(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    deferred.compute(x for x in tensors_in(*spellings.written(function, args, kwargs)) if Formula.of(x))
    given = [_Values.apply(x, found) if (found := Formula.of(x)) else x for x in tensors_in(*args, *kwargs.values())]
    args, kwargs = replaced(args, kwargs, given)
    return function(*args, **kwargs)


def _to_dispatcher(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    with propagation.plain_as_replicated(True):
        return hook.pass_on(function, (DTensor,), args, kwargs)


def _on_widest_mesh(given: list[Tensor]) -> list[Tensor]:
    """A mask is made on the input's mesh, and may meet scores on one that also has the ranks of tensor parallelism."""
    mesh = max((x.device_mesh for x in given if isinstance(x, DTensor)), key=lambda each: each.ndim)

    def moved(x: Tensor, found: Formula | None) -> Tensor:
        if not found or found.memory.mesh.ndim == mesh.ndim or found.expression.has_product or x.requires_grad:
            return x
        if isinstance(found.expression, Factor):
            return x
        return Formula.tensor(found.expression, mesh, layout_on(mesh, x.shape, x.dtype), found.memory.device)

    return [moved(x, Formula.of(x)) for x in given]


def _stacked(tensors: Sequence[Tensor], dim: int = 0, **others: Any) -> Any:
    if others or len({x.shape for x in tensors}) > 1:
        return NotImplemented
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


def _with_diagonal(x: DTensor, fill_value: Any, wrap: bool = False) -> Any:
    if x.ndim != 2 or wrap:
        return NotImplemented
    return x.masked_fill_(operands.diagonal(x.shape, x.device_mesh, x.device), fill_value)


# These are made of calls that can be recorded.
_RESPELLED: dict[hook.Function, Callable[..., Any]] = {torch.stack: _stacked, Tensor.fill_diagonal_: _with_diagonal}


def _observe(function: hook.Function, args: Args, kwargs: Kwargs) -> None:
    if not (found := Formula.of(x := args[0])):
        return
    leaves, of_fsdp = found.expression.leaves(), observers.hook_of_fsdp(function, args, kwargs)
    if of_fsdp and found.expression.has_product:
        # Attention may enter a layer's backward at the leaves of the weights that the layer returns.
        with hook.unhooked():
            for source in (leaf.source for leaf in leaves if leaf.source is not None and leaf.source.grad_fn):
                source.register_hook(of_fsdp)
        return
    for leaf in () if of_fsdp else leaves:
        leaf.is_watched.set()
    deferred.compute([x])


def use(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    if function in observers.OBSERVERS:
        _observe(function, args, kwargs)
        return NotImplemented
    if function in _MAKE_ORDINARY:
        deferred.compute(args[:1])
        return NotImplemented
    if function in _RESPELLED and (result := _RESPELLED[function](*args, **kwargs)) is not NotImplemented:
        return result
    given, written = tensors_in(*args, *kwargs.values()), tensors_in(*spellings.written(function, args, kwargs))
    if len(given) > 1 and not any(map(Formula.of, written)):
        moved = _on_widest_mesh(given)
        if any(new is not old for new, old in zip(moved, given, strict=True)):
            args, kwargs = replaced(args, kwargs, moved)
            return function(*args, **kwargs)
    if function not in HANDLERS or dispatch.is_transforming():
        return NotImplemented
    if function in _EQUAL and len(given) == 2 and given[0].shape == given[1].shape:
        return bool((given[0] == given[1]).all())
    if function in _VIEWS or function in _RECORDED:
        return plain.on_one_mesh(function, args, kwargs, given, _to_dispatcher)
    return with_values(function, args, kwargs)

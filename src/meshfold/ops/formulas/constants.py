"""A large constant that a model has made becomes part of a formula when it is used as a mask is.

    torch.ones(length, length).tril()
    torch.full((length, length), -inf).masked_fill_(columns <= rows, 0)

Until then it may as well be a buffer for sharded data, so any other call is left to the constant itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from meshfold import _scope
from meshfold._torch import dispatch, dtensor, hook, spellings, watched
from meshfold.dtensor.boundary import layout_on
from meshfold.dtensor.deferred.formulas.expressions import Leaf
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.formulas.views import has_two_long_dims, is_large
from meshfold.dtensor.deferred.placeholders import constant
from meshfold.dtensor.deferred.placeholders.base import Placeholder, root_of, source_of
from meshfold.dtensor.deferred.placeholders.constant import Constant
from meshfold.engine.arguments import Args, Kwargs, replaced, tensors_in
from meshfold.ops.formulas import attention, operands
from meshfold.ops.formulas.calls import spelled

_TRIANGLES = spelled("tril", "triu", "tril_", "triu_", "fill_diagonal_")
_WRITES = spelled(
    *("masked_fill_", "add_", "sub_", "mul_", "copy_", "logical_and_", "logical_or_", "bitwise_and_", "bitwise_or_"),
    *("__setitem__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__"),
)
FUNCTIONS = _TRIANGLES | _WRITES | attention.FUSED | spelled("cat", "concat")


def _may_be_mask(x: Tensor, mesh: DeviceMesh) -> bool:
    source = source_of(x)
    if not isinstance(source, Constant) or any(source.shifts) or any(each.ndim for each in source.inputs):
        return False
    is_here = source.device.type in (mesh.device_type, "meta") and not source.dtype.is_complex
    return is_here and source.dtype == x.dtype and has_two_long_dims(source.shape[-2:])


def _is_used_as_mask(function: hook.Function, x: Tensor, others: Sequence[Tensor]) -> bool:
    if function in attention.FUSED:
        return len(others) == 3
    if function in _TRIANGLES or any(map(Formula.of, others)):
        return True
    source = source_of(x)
    assert isinstance(source, Constant)
    if source.shape[-1] != source.shape[-2] or any(map(is_large, others)):
        return False
    if function is Tensor.__setitem__:  # A constant keeps only a few boxes itself.
        return len(source.writes) == constant.MOST_WRITES and not any(each.ndim for each in others)
    is_data = any(each.requires_grad or (operands.is_sharded(each) and each.is_floating_point()) for each in others)
    return any(each.ndim for each in others) and not is_data


def _become_formula(x: Tensor, mesh: DeviceMesh) -> None:
    root, source = root_of(x), source_of(x)
    assert isinstance(source, Constant)
    with dispatch.inference_like(root):
        value = Leaf.of(source.value.expand([1] * len(source.shape)))
        made = Formula.tensor(value, mesh, layout_on(mesh, source.shape, source.dtype), source.device)
        with torch.no_grad():
            for subscript, number in source.writes:
                made[subscript] = number
        constant.become(root, dtensor.alias(made))
    watched.watch(root, watched.watcher(made))  # type: ignore[arg-type]


def are_among(args: Args, kwargs: Kwargs) -> bool:
    given = (*args, *kwargs.values()) if kwargs else args
    return Placeholder in map(type, given[0] if given and type(given[0]) in (list, tuple) else given)


def adopt(function: hook.Function, args: Args, kwargs: Kwargs) -> Any:
    scope, given = _scope.running.get(), tensors_in(*args, *kwargs.values())
    if not scope or dispatch.is_transforming():
        return NotImplemented
    with hook.unhooked():
        others = [x for x in given if not (isinstance(x, Placeholder) and _may_be_mask(x, scope.mesh))]
        masks = [x for x in given if not any(x is each for each in others)]
        if not (masks and all(_is_used_as_mask(function, x, others) for x in masks)):
            return NotImplemented
    written = tensors_in(*spellings.written(function, args, kwargs))
    for x in masks:
        if source_of(x) and (constant.leaf(x) is None or any(x is each for each in written)):
            _become_formula(x, scope.mesh)
    given = [x if (values := constant.leaf(x)) is None else values for x in given]
    args, kwargs = replaced(args, kwargs, given)
    with scope.listening():
        return function(*args, **kwargs)

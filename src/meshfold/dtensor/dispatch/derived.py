"""Ways for ops that have no rule: from their being pointwise, or from PyTorch's decompositions."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch, propagation
from meshfold._torch.proposal import Proposal
from meshfold.dtensor import calls
from meshfold.dtensor.boundary import as_meta, replicated
from meshfold.engine import arguments
from meshfold.engine.arguments import Args, Kwargs
from meshfold.engine.dry_run import on_miniatures
from meshfold.engine.op import Op, Operand, Saves
from meshfold.engine.registry import Declaration
from meshfold.mesh.plan.rule import Rule


class Pointwise(Op):
    def __init__(self, outputs: int, /, *args: Operand | Any, **kwargs: Operand | Any) -> None:
        self.operands = tuple(x for x in (*args, *kwargs.values()) if isinstance(x, Operand))
        self.outputs, self.saves = outputs, Saves(inputs=range(len(self.operands)))

    def rule(self, dtype: torch.dtype) -> Rule:
        return Rule([["..."]] * len(self.operands), [["..."]] * self.outputs)


def _on_ones(op: dispatch.Overload, /, *args: Any, **kwargs: Any) -> Any:
    """Zeros would not do as divisors."""
    args, kwargs = dispatch.tree_map_only(Tensor, torch.ones_like, (args, kwargs))
    return op(*args, **kwargs)


@cache
def _pointwise(op: dispatch.Overload) -> Declaration:
    decide = partial(Pointwise, dispatch.fresh_tensors_returned(op) or 1)
    return Declaration(dispatch.op_name(op), decide, on_miniatures(partial(_on_ones, op)))


def pointwise(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    return calls.call(_pointwise(op), op, args, kwargs)


class _Steps(dispatch.EagerMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []

    def __torch_dispatch__(self, func: dispatch.Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(dispatch.op_name(func))
        return func(*args, **kwargs or {})


def has_decomposition(call: Proposal) -> bool:
    """One that follows no values, and stays among ops that know nothing of memory."""
    op, args, kwargs = call.op, call.args, call.kwargs
    if (steps := dispatch.decompositions().get(op)) is None:
        return False
    with dispatch.without_dispatch_modes():
        args, kwargs = arguments.replaced(args, kwargs, map(as_meta, arguments.tensors_in(*args, *kwargs.values())))
        try:
            with _Steps() as seen:
                found = steps(*args, **kwargs)
            shapes = [[(x.shape, x.dtype) for x in arguments.tensors_in(each)] for each in (found, op(*args, **kwargs))]
        except Exception:
            return False
    is_low_level = any("::" in name or "as_strided" in name or name == dispatch.op_name(op) for name in seen.names)
    return found is not NotImplemented and not is_low_level and shapes[0] == shapes[1]


def decomposed(op: dispatch.Overload, args: Args, kwargs: Kwargs) -> Any:
    given = arguments.tensors_in(*args, *kwargs.values())
    mesh = next(x.device_mesh for x in given if isinstance(x, DTensor))

    def own(x: Tensor) -> Tensor:
        """The op promises new tensors, where its steps may give views."""
        if not isinstance(x, DTensor):
            return replicated(x, mesh)
        return x.clone() if any(x.untyped_storage() is each.untyped_storage() for each in given) else x

    with propagation.plain_as_replicated():
        return dispatch.tree_map_only(Tensor, own, dispatch.decompositions()[op](*args, **kwargs))

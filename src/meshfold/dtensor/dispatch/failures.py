"""Ops whose CPU kernels refuse some values. If one rank holds such a value, all ranks must raise."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch.distributed.tensor import DTensor

from meshfold._torch import dispatch
from meshfold._torch.proposal import Proposal
from meshfold.dtensor.boundary import communicator, layout_of
from meshfold.engine.registry import REGISTRY
from meshfold.mesh.comm.errors import fail_together

_DIVISIONS = frozenset({"div", "floor_divide", "fmod", "remainder"})  # of integers, by zero
_CHECKING = frozenset(
    {"_assert_async", "bernoulli", "binary_cross_entropy", "normal", "poisson", "repeat_interleave"}
    | {"_ctc_loss", "multi_margin_loss", "multilabel_margin_loss_forward", "nll_loss_forward", "nll_loss2d_forward"}
)
_INDICES = ("index", "indices", "lengths", "offsets", "sorter")  # as ATen names such arguments


def _sharded(call: Proposal) -> list[DTensor]:
    return [x for x in call.tensors if isinstance(x, DTensor) and layout_of(x).sharding_mesh_dims]


def _name(op: dispatch.Overload) -> str:
    return dispatch.op_name(op).removesuffix("_").removeprefix("_foreach_")


def _has_indices(op: dispatch.Overload) -> bool:
    has_any = any(each.name in _INDICES and each.holds_tensors for each in dispatch.parameters(op))
    return has_any and "backward" not in _name(op)


@cache
def _is_suspect(op: dispatch.Overload) -> bool:
    return (_name(op) in _DIVISIONS | _CHECKING or _has_indices(op)) and not dispatch.is_composite(op)


def may_fail(call: Proposal) -> bool:
    """An accelerator's kernels raise nothing on the host, and a declared op checks its values itself."""
    if not _is_suspect(call.op):
        return False
    name, given = _name(call.op), call.tensors
    if not _sharded(call) or not given[0].is_cpu or name in REGISTRY:
        return False
    if name in _DIVISIONS:
        is_true_division = name == "div" and not call.kwargs.get("rounding_mode")
        return not (is_true_division or any(x.is_floating_point() for x in given))
    draws_by_numbers = name in ("bernoulli", "normal") and dispatch.mutates(call.op) and len(given) == 1
    return (name in _CHECKING and not draws_by_numbers) or _has_indices(call.op)


def together(call: Proposal, work: Callable[[], Any]) -> Any:
    if dispatch.is_recording():
        return work()
    sharded = _sharded(call)
    mesh_dims = sorted({m for x in sharded for m in layout_of(x).sharding_mesh_dims})
    return fail_together(work, communicator(sharded[0].device_mesh), mesh_dims)

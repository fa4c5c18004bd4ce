"""What a model's caller gets: a plain tensor for each result that has no sharded dim."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import hook, stack
from meshfold.dtensor import history
from meshfold.dtensor.boundary import communicator, is_here, whole
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.plain import equality
from meshfold.dtensor.views import copies
from meshfold.model import constants, trees


def _compare_gradient(mesh: DeviceMesh, gradients: tuple[Tensor | None, ...]) -> None:
    """What the caller did with a plain result was out of sight, and may have differed among the ranks."""
    if (gradient := gradients[0]) is not None and gradient.numel() and not gradient.is_meta:
        equality.enter(equality.notes_of("the backward of a model's result", [gradient], mesh), [mesh])


def plain_if_whole(x: Tensor) -> Tensor:
    """All ranks must call this."""
    with hook.unhooked():
        if not (isinstance(x, DTensor) and is_here(x)):
            return x
        is_sharded = not all(each.is_replicate() or each.is_partial() for each in x.placements)
        if not (is_sharded and (found := deferred.Deferred.of(x)) and found.may_be_returned):
            deferred.compute([x])
        if is_sharded:
            return x
        equality.enter(history.doubts_of([x]), [x.device_mesh])
        plain = copies.lend(x, whole(x, x.device_mesh))
        if plain.grad_fn:
            plain.grad_fn.register_prehook(partial(_compare_gradient, x.device_mesh))
        return plain


@stack.entrance
def _compare(func: Any, mesh: DeviceMesh, args: Any = (), kwargs: Any = None) -> None:
    comm = communicator(mesh)
    if any(comm.ledger(mesh_dim).is_open(calls_count=False) for mesh_dim in range(mesh.ndim)):
        comm.compare()


def for_caller(forward: Any, result: Any, mesh: DeviceMesh) -> tuple[Any, list[Tensor], bool]:
    """Gives the result, its tensors, and whether autograd has recorded a DTensor among them."""
    given = trees.tensors(result)
    kept = {key: constants.for_keeping(x) for key, x in {id(x): x for x in given}.items()}
    with hook.unhooked():
        found = {key: plain_if_whole(x) for key, x in kept.items()}
        if not all(isinstance(x, DTensor) for x in found.values()):  # A plain result is out of sight from here on.
            _compare(forward, mesh)
        is_recorded = any(isinstance(x, DTensor) and x.requires_grad for x in given)
        return trees.mapped(lambda x: found[id(x)], result), [*found.values()], is_recorded

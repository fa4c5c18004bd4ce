"""What meshfold does before and after each run of autograd's engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from meshfold._torch import autograd, compiling, dispatch, dtensor, hook, propagation, stack
from meshfold.dtensor import history
from meshfold.dtensor.boundary import communicator
from meshfold.dtensor.deferred import base as deferred
from meshfold.dtensor.deferred import observers
from meshfold.dtensor.deferred.formulas.formula import Formula
from meshfold.dtensor.deferred.placeholders.base import settle
from meshfold.dtensor.dispatch import table
from meshfold.dtensor.plain import averages, equality, gradients
from meshfold.dtensor.views import bases
from meshfold.mesh.comm.agreement.sketch import forget_sketches

_ENGINE_PARAMETERS = ("grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad")


class _Survey(NamedTuple):
    meshes: list[DeviceMesh]
    leaves: dict[autograd.Node, Tensor]
    exposed: list[autograd.Node]  # of the plain leaves that might get a DTensor for their gradient
    entrances: list[autograd.Node]  # through which plain tensors came onto a mesh
    users: dict[autograd.Node, list[autograd.Node]]  # the nodes that pass a gradient to each


def _surveyed(roots: Sequence[Any]) -> _Survey:
    meshes, tops = gradients.meshes_of(roots), [*map(autograd.node_of, roots)]
    users = autograd.users_below(tops)
    own = [*filter(autograd.is_written_in_python, users)]
    meshes += [mesh for node in own if isinstance(mesh := getattr(node, "mesh", None), DeviceMesh)]
    distinct = [mesh for mesh in {id(mesh): mesh for mesh in meshes}.values() if mesh.get_coordinate() is not None]
    leaves = autograd.leaves_among(users)
    plain = {node for node in own if getattr(node, "gives_plain_gradient", False)}
    exposed = [
        node
        for node, leaf in leaves.items()
        if not isinstance(leaf, DTensor) and (node in tops or not plain.issuperset(users[node]))
    ]
    return _Survey(distinct, leaves, exposed, [node for node in own if hasattr(node, "plain")], users)


@contextmanager
def _averaged(survey: _Survey, creates_graph: bool, inputs: Sequence[Any]) -> Iterator[None]:
    """Around a backward that accumulates into `.grad`."""
    are_leaves = all(isinstance(x, Tensor) and x.is_leaf for x in inputs)
    weights = averages.weights_among(survey.leaves)
    with (
        averages.averaging(survey.meshes or averages.meshes_owed(weights), weights),
        averages.keeping_shares(survey.entrances if are_leaves and not creates_graph else (), weights, survey.users),
        averages.dividing(weights, survey.users),
    ):
        yield


@contextmanager
def _compared(roots: Sequence[DTensor], survey: _Survey) -> Iterator[None]:
    """Whatever the gradients depend on is compared among the ranks before the backward returns."""
    comms, call, doubts = (
        [*map(communicator, survey.meshes)],
        stack.described("backward", roots, {}),
        history.doubts_of(roots),
    )
    ledgers = {ledger: ledger.collectives for comm in comms for ledger in map(comm.ledger, range(len(comm.shape)))}
    for ledger in ledgers:
        ledger.backward, ledger.if_it_communicates = call, doubts
    try:
        try:
            yield
        except RuntimeError as error:
            # PyTorch looks for NaN in each rank's own tensors, and the other ranks would wait for this one.
            for comm in comms if torch.is_anomaly_enabled() else ():
                comm.compare(error)
            raise
        # Otherwise this rank may be alone, as when it trains a probe on a replicated result.
        is_everywhere = any(ledger.collectives != count for ledger, count in ledgers.items())
        if is_everywhere or torch.is_anomaly_enabled() or not all(map(dtensor.is_replicated, roots)):
            for note in doubts:
                note.is_settled = True
            # A DTensor's gradient is checked when it is read, but a plain one is out of sight from here on.
            escapes = not all(isinstance(x, DTensor) for x in survey.leaves.values())
            for comm in comms:
                if any(comm.ledger(m).is_open(escapes) for m in range(len(comm.shape))) or torch.is_anomaly_enabled():
                    comm.compare()
        for root in roots:
            equality.before_read(root, is_on_host=dtensor.is_on_cpu(root), with_entries=True)
    finally:
        for ledger in ledgers:
            ledger.backward, ledger.if_it_communicates = None, ()
        forget_sketches()


def run(engine: Callable[..., Any], roots: Sequence[Any], *args: Any, **options: Any) -> Any:
    """Derivative formulas make plain tensors, such as zeros for an unused output. Those count as replicated."""
    propagation.check_again()
    if table.is_bypassed():
        return engine(roots, *args, **options)
    with hook.unhooked():
        survey, spread = _surveyed(roots), [x for x in roots if isinstance(x, DTensor)]
        is_outermost = not (autograd.is_in_backward() or compiling.is_active() or dispatch.is_recording())
        if is_outermost and survey.meshes:
            propagation.check_device_threads({x.device for x in (*spread, *survey.leaves.values())}, engine)
    given = dict(zip(_ENGINE_PARAMETERS, args, strict=False)) | options
    creates_graph, inputs = given.get("create_graph", False), given.get("inputs") or ()
    for each in given.get("grad_tensors") or ():
        settle(each)
    observers.before_backward(survey.users, inputs)
    deferred.compute(filter(Formula.of, inputs))  # Otherwise attention would lead the gradient round them.
    is_averaged = averages.averagers and given.get("accumulate_grad")
    with _compared(spread, survey) if is_outermost else nullcontext():
        with (
            _averaged(survey, creates_graph, inputs) if is_averaged else nullcontext(),
            propagation.plain_as_replicated(),
            gradients.kept_plain(survey.exposed),
        ):
            found = engine(roots, *args, **options)
        if found:
            found = tuple(map(gradients.like, inputs, found))
    if bases.unattached:
        with hook.unhooked():
            bases.attach(found or [x.grad for x in survey.leaves.values()], ends_backward=is_outermost)
    return found

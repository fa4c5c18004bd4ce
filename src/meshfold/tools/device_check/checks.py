"""Compare an op on ranks with one process, forward and backward."""

import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Placement, Shard

from meshfold.tools import samples
from meshfold.tools.device_check import hot_ops
from meshfold.tools.device_check.paths import KERNELS, PYTORCH_OPS, launches_on, never_resharding, taking
from meshfold.tools.device_check.ranks import SIMULATED_MESHES, ranks_at
from meshfold.tools.device_check.workers import Record, Seat
from meshfold.tools.placements import choices
from meshfold.tools.shards import Mismatch, assemble
from meshfold.tools.simulation import MeshShape, Ranks
from meshfold.tools.trial import Observation, Trial

Case = tuple[MeshShape, Sequence[Sequence[Placement]]]

_SWEPT_ON_EACH_MESH = 6
_NEARLY_ZERO = 1e-6  # a norm below this is the rounding of terms that cancel
_LARGEST_ERROR = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def relative_error(got: Tensor, want: Tensor) -> float:
    """Relative to the whole tensor. That NaNs and infinities agree is known by now."""
    got, want = (x.to(want.device, torch.complex128 if x.is_complex() else torch.float64) for x in (got, want))
    distance, size = (float(torch.linalg.vector_norm(x.where(want.isfinite(), 0))) for x in (got - want, want))
    return distance / size if size > _NEARLY_ZERO else distance


def _checked(trial: Trial, ranks: Ranks, case: Case) -> float:
    """The largest error among results and gradients."""
    if not isinstance(trial.expected, Observation):
        raise Mismatch("one process raises") from trial.expected
    try:
        seen = trial.check(ranks, *case)
    except Mismatch as mismatch:
        mismatch.add_note(f"on mesh {case[0]} with placements {case[1]}")
        raise
    return max(
        relative_error(assemble([each.values[name] for each in seen]), want)
        for name, want in trial.expected.values.items()
        if isinstance(want, Tensor) and seen[0].values.get(name) is not None
    )


def _along_each_dim(tensors: Sequence[Tensor], mesh: MeshShape) -> Iterator[Case]:
    for dim in range(max(x.ndim for x in tensors)):
        yield mesh, [[Shard(min(dim, x.ndim - 1))] for x in tensors]


def _swept(tensors: Sequence[Tensor]) -> Iterator[Case]:
    """These meshes give empty shards, and the placements include strided shards and `Partial` sums."""
    chance = random.Random(0)
    for mesh in SIMULATED_MESHES[1:]:
        layouts = list(choices(tensors, len(mesh), 64, chance))
        yield from ((mesh, each) for each in chance.sample(layouts, min(_SWEPT_ON_EACH_MESH, len(layouts))))


def sample(device: str, op: str, path: str, dtype: torch.dtype, is_sweep: bool, seat: Seat) -> Record:
    """The op's sample call.

    Where ties or signs leave a choice, PyTorch chooses differently on each device, and meshfold may follow either.
    """
    ranks, launches = ranks_at(seat, device), launches_on(device)
    with taking(PYTORCH_OPS):
        on_cpu = samples.sample(op)[0].with_gradients().to("cpu", dtype)
        on_device = on_cpu.to(device)  # this also loads CUDA's linear algebra, which threads cannot do at once
    cases = list(_swept(on_cpu.tensors) if is_sweep else _along_each_dim(on_cpu.tensors, (max(seat.size, 2),)))
    errors, like_the_cpu, before = [], 0, len(launches)
    with taking(path), nullcontext() if is_sweep else never_resharding():
        for case in cases:
            try:
                errors.append(_checked(on_device, ranks, case))
            except Mismatch:
                if device == "cpu":
                    raise
                errors.append(_checked(on_cpu, ranks, case))
                like_the_cpu += 1
    return {
        "cases": len(cases),
        "cases_only_like_the_cpu": like_the_cpu,
        "error": max(errors),
        "launches": len(launches) - before,
    }


def large(
    device: str, op: str, path: str, dtype: torch.dtype, shape: tuple[int, int], shrink: int, seat: Seat
) -> Record:
    """A hot op, against its formula in float64."""
    ranks, launches, hot = ranks_at(seat, device), launches_on(device), hot_ops.LARGE[op]

    def exactly(*args: Tensor) -> Any:
        result = hot.formula(*(x.double() if x.is_floating_point() else x for x in args))
        return result.to(dtype) if result.is_floating_point() else result

    trial = Trial(exactly, hot.arguments(*shape, dtype, device))
    trial.function, before = hot.function, len(launches)
    with taking(path, shrink), never_resharding():
        error = _checked(trial, ranks, ((max(seat.size, 2),), hot.placements()))
    record = {"cases": 1, "error": error, "launches": len(launches) - before}
    if not error <= _LARGEST_ERROR[dtype]:  # a trial alone would let small values, such as a softmax's, be anything
        return record | {"verdict": "failed", "message": f"the error {error:.2g} is above {_LARGEST_ERROR[dtype]}"}
    if path == KERNELS and op in hot_ops.TIMED and not record["launches"]:
        return record | {"verdict": "failed", "message": "no generated kernel ran"}
    return record

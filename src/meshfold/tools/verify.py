"""Check a function on simulated meshes against one process, and boil a failure down to a few lines."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from meshfold._switch import enabled
from meshfold._torch import dispatch, dtensor
from meshfold.mesh.plan.reports import GatherWarning
from meshfold.tools.placements import choices
from meshfold.tools.shards import Mismatch
from meshfold.tools.simulation import MeshShape, Ranks, simulated_ranks
from meshfold.tools.trial import Trial

MESHES: tuple[MeshShape, ...] = ((2,), (3,), (4,), (2, 2), (2, 3))

_MOST_LAYOUTS = 64  # on one mesh; beyond that, a sample that has each placement of each argument
_LONGEST_TRIED = 12  # when shrinking a size


class VerificationError(AssertionError):
    """The function does something else on a mesh than on one process. `code` reproduces that."""

    __module__ = "meshfold"

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(f"{message}\n\n{code}" if code else message)
        self.code = code


@dataclass(frozen=True)
class _Case:
    trial: Trial
    mesh: MeshShape
    placements: Sequence[Sequence[Placement]]

    def mismatch(self, ranks: Ranks) -> Mismatch | None:
        try:
            self.trial.check(ranks, self.mesh, self.placements)
        except Mismatch as found:
            return found
        return None


def _with_tensors(trial: Trial, tensors: Sequence[Tensor]) -> Trial | None:
    """None if one process rejects the new tensors."""
    changed = Trial(trial.function, *trial.arguments(tensors))
    return None if isinstance(changed.expected, Exception) else changed


def _sizes(trial: Trial) -> list[int]:
    return sorted({size for x in trial.tensors for size in x.shape}, reverse=True)


def _shortened(trial: Trial, old: int, new: int) -> Trial | None:
    """All dims of one size cut to another. If integers then fail as indices, they are wrapped into range."""
    cut = [x.detach()[tuple(slice(new if size == old else None) for size in x.shape)] for x in trial.tensors]
    cut = [x.clone().requires_grad_(before.requires_grad) for x, before in zip(cut, trial.tensors, strict=True)]
    wrapped = [torch.where(x >= new, x % new, x) if x.dtype == torch.int64 else x for x in cut]
    return _with_tensors(trial, cut) or _with_tensors(trial, wrapped)


def _variants(trial: Trial) -> Iterator[Trial]:
    """The example; with gradients, if it asks for none; and cut down so that shards come out even, and empty."""
    if isinstance(trial.expected, Exception):
        yield trial
        return
    trial = trial if any(x.requires_grad for x in trial.tensors) else trial.with_gradients()
    yield trial
    for longest in (4, 3):
        before = trial
        for size in _sizes(trial):
            trial = (size > longest and _shortened(trial, size, longest)) or trial
        if trial is not before:
            yield trial


def _simpler(case: _Case) -> Iterator[_Case]:
    for mesh_dim in range(len(case.mesh)):
        for mesh in [(ranks,) for ranks in (2, 3, 4) if len(case.mesh) > 1 or ranks < case.mesh[0]]:
            yield _Case(case.trial, mesh, [[each[mesh_dim]] for each in case.placements])
    for size in _sizes(case.trial):
        shorter = (_shortened(case.trial, size, new) for new in range(1, min(size, _LONGEST_TRIED)))
        yield from (replace(case, trial=trial) for trial in shorter if trial)
    replicated = [Replicate()] * len(case.mesh)
    for n, own in enumerate(case.placements):
        if list(own) != replicated:
            yield replace(case, placements=[*case.placements[:n], replicated, *case.placements[n + 1 :]])


def _smallest(case: _Case, mismatch: Mismatch, ranks: Ranks) -> tuple[_Case, Mismatch]:
    while failing := next(((each, found) for each in _simpler(case) if (found := each.mismatch(ranks))), None):
        case, mismatch = failing
    return case, mismatch


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _placement_code(placement: Placement) -> _Name:
    if sharding := dtensor.sharding(placement):
        dim, factor = sharding
        return _Name(f"Shard({dim})" if factor == 1 else f"_StridedShard({dim}, split_factor={factor})")
    return _Name(f"Partial({placement.reduce_op!r})" if isinstance(placement, Partial) else "Replicate()")


def _code(case: _Case, function: str) -> str:
    placements = repr([[_placement_code(each) for each in own] for own in case.placements])
    kinds = [
        kind
        for kind in ("Partial", "Replicate", "Shard", "_StridedShard")
        if f"[{kind}(" in placements or f" {kind}(" in placements
    ]
    lines = ["from math import inf, nan", "import torch, meshfold"]
    lines += ["import torch.nn.functional as F"] * ("F." in function)
    lines.append(f"from torch.distributed.tensor.placement_types import {', '.join(kinds)}")
    for n, x in enumerate(case.trial.tensors):
        made = (
            f"torch.tensor({x.tolist()}, dtype={x.dtype})"
            if x.numel()
            else f"torch.empty({list(x.shape)}, dtype={x.dtype})"
        )
        lines.append(f"x{n} = {made}{'.requires_grad_()' * x.requires_grad}")
    args, _ = case.trial.arguments([_Name(f"x{n}") for n in range(len(case.trial.tensors))])
    lines.append(
        f"meshfold.verify({', '.join([function, *map(repr, args)])}, mesh={case.mesh}, placements={placements})"
    )
    return "\n".join(lines)


@contextmanager
def verifying(meshes: Sequence[MeshShape] = MESHES) -> Iterator[Ranks]:
    with enabled(), simulated_ranks(meshes) as ranks, warnings.catch_warnings(action="ignore", category=GatherWarning):
        yield ranks


def _every_case(trial: Trial, meshes: Sequence[MeshShape]) -> Iterator[_Case]:
    chance = random.Random(0)
    for variant in _variants(trial):
        for mesh in meshes:
            yield from (
                _Case(variant, mesh, each) for each in choices(variant.tensors, len(mesh), _MOST_LAYOUTS, chance)
            )


def check(ranks: Ranks, trial: Trial, function: str, meshes: Sequence[MeshShape] = MESHES) -> int:
    """Try every case. `function` is the code for the trial's function."""
    count = 0
    for count, case in enumerate(_every_case(trial, meshes), 1):
        if mismatch := case.mismatch(ranks):
            case, mismatch = _smallest(case, mismatch, ranks)
            message = f"case {count} fails. At its smallest, {mismatch}:"
            raise VerificationError(message, _code(case, function)) from mismatch.__cause__
    return count


def verify(
    fn: Callable[..., Any],
    *example_args: Any,
    mesh: Sequence[int] | None = None,
    placements: Sequence[Sequence[Placement]] | None = None,
) -> int:
    """Check that `fn` on DTensors does what it does on these plain tensors, and give the number of cases tried.

    Ranks are threads, so no cluster is needed. Raises `VerificationError` with the smallest failing case.
    `mesh` limits the check to one mesh shape, and `placements`, a list for each tensor, to one layout on it.
    """
    leaves = dispatch.tree_flatten(example_args)[0]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not tensors or any(isinstance(x, DTensor) or not x.is_cpu for x in tensors):
        raise TypeError("verify needs at least one tensor among the arguments, and only plain CPU tensors")
    if mesh is not None and not (mesh and all(size >= 1 for size in mesh)):
        raise ValueError(f"verify needs a mesh of positive sizes, got {mesh}")
    if placements is not None and [len(own) for own in placements] != [len(mesh or ())] * len(tensors):
        raise ValueError(f"verify needs a mesh, and {len(tensors)} lists with a placement for each of its dims")
    trial, meshes = Trial(fn, example_args), MESHES if mesh is None else (tuple(mesh),)
    if isinstance(trial.expected, Exception):
        raise trial.expected
    with verifying(list(dict.fromkeys([*MESHES[:3], *meshes]))) as ranks:
        if placements is None:
            return check(ranks, trial, _function_code(fn), meshes)
        if mismatch := _Case(trial, meshes[0], placements).mismatch(ranks):
            raise VerificationError(str(mismatch)) from mismatch.__cause__
    return 1


def _function_code(fn: Callable[..., Any]) -> str:
    name = getattr(fn, "__name__", "")
    for prefix, namespace in (("torch.", torch), ("torch.Tensor.", Tensor), ("F.", torch.nn.functional)):
        if getattr(namespace, name, None) is fn:
            return prefix + name
    return name if name.isidentifier() else "fn"

"""Time a hot op on each of meshfold's paths, against eager PyTorch and torch.compile."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.bench.race import Contender, Settings, race, require_agreement
from meshfold.tools.device_check.hot_ops import TIMED, Function, HotOp
from meshfold.tools.device_check.paths import KERNELS, PYTORCH_OPS, launches_on, taking
from meshfold.tools.device_check.ranks import ranks_at
from meshfold.tools.device_check.workers import Record, Seat, described
from meshfold.tools.shards import distribute
from meshfold.tools.simulation import Ranks

_MESH = (2,)
_CALLS_IN_A_ROW = {"cuda": 5, "cpu": 1}  # a GPU then works while the next call is being launched
_PEERS = ("eager", "compile", "copy")

Calls = Callable[[int], Sequence[Tensor]]  # makes that many calls, and gives the results of the last


class _Entrant(NamedTuple):
    calls: Calls
    path: str = PYTORCH_OPS


def _steps(function: Function, args: Sequence[Tensor], count: int) -> Sequence[Tensor]:
    """With the backward if an argument requires grad. The result serves as its own gradient."""
    leaves = [x for x in args if x.requires_grad]
    for _ in range(count):
        result = function(*args)
        gradients = torch.autograd.grad(result, leaves, result.detach()) if leaves else ()
    return [result.detach(), *gradients]


class _OnRanks:
    """Both ranks share the device, so together they do the work of one process."""

    def __init__(self, ranks: Ranks, hot: HotOp, args: Sequence[Tensor]) -> None:
        def cut(mesh: DeviceMesh) -> list[DTensor]:
            pairs = zip(args, hot.placements(), strict=True)
            return [distribute(x, mesh, placed).requires_grad_(x.requires_grad) for x, placed in pairs]  # type: ignore[misc]

        self._ranks, self._function = ranks, hot.function
        self._shards = self._on_each(cut)

    def _on_each(self, job: Callable[[DeviceMesh], Any]) -> list[Any]:
        outcomes = self._ranks.run(_MESH, job)
        if errors := [each for each in outcomes if isinstance(each, BaseException)]:
            raise BaseExceptionGroup("a rank failed", errors)
        return outcomes

    def __call__(self, count: int) -> Sequence[Tensor]:
        self._results = self._on_each(lambda mesh: _steps(self._function, self._shards[mesh.get_rank()], count))
        return []

    def whole_results(self) -> list[Tensor]:
        first: list[Tensor] = self._on_each(lambda mesh: [x.full_tensor() for x in self._results[mesh.get_rank()]])[0]
        return first


def _entrants(hot: HotOp, args: Sequence[Tensor], ranks: Ranks, paths: Sequence[str]) -> dict[str, _Entrant]:
    def alone(function: Function) -> Calls:
        return partial(_steps, function, args)

    on_ranks = _OnRanks(ranks, hot, args)
    entrants = {
        "eager": _Entrant(alone(hot.formula)),
        "compile": _Entrant(alone(lambda *args: _compiled(hot.formula)(*args))),
        "copy": _Entrant(partial(_steps, torch.clone, [args[0].detach()])),
        **{f"{path}, 2 ranks": _Entrant(on_ranks, path) for path in paths},
    }
    if hot.fused_op:
        return entrants | {f"{path}, alone": _Entrant(alone(hot.fused_op), path) for path in paths}
    if KERNELS in paths and "labels" not in hot.operands:  # `fuse` does not index by a tensor
        entrants[f"{KERNELS}, alone"] = _Entrant(alone(meshfold.fuse(hot.formula, target=args[0].device.type)), KERNELS)
    return entrants


@cache
def _compiled(formula: Function) -> Function:
    """Made at the first call, so that a PyTorch that cannot compile loses only this contender."""
    return torch.compile(formula, dynamic=False)


def _raced(entrants: dict[str, _Entrant], expected: Sequence[Tensor], settings: Settings) -> dict[str, Record]:
    """Each has its `seconds`, or a `message` that says why not."""
    launches, in_a_row = launches_on(settings.device), _CALLS_IN_A_ROW[settings.device]
    found: dict[str, Record] = {}
    contenders = {}
    for who, (calls, path) in entrants.items():
        context, before = partial(taking, path, settings.shrink), len(launches)
        try:
            with context():
                results = calls(1)
            found[who] = {"launches": len(launches) - before}
            if who not in _PEERS:
                require_agreement(who, calls.whole_results() if isinstance(calls, _OnRanks) else results, expected)
            if path == KERNELS and not found[who]["launches"]:
                raise AssertionError("no generated kernel ran")
            contenders[who] = Contender(partial(calls, in_a_row), context)
        except Exception as error:
            found[who] = {"message": described(error)}
    try:
        seconds = race(contenders, settings.rounds, settings.wait)
    except Exception as error:
        return found | {who: {"message": described(error)} for who in contenders}
    return found | {who: found[who] | {"seconds": each / in_a_row} for who, each in seconds.items()}


def timing(
    settings: Settings, op: str, paths: Sequence[str], dtype: torch.dtype, shape: tuple[int, int], seat: Seat
) -> Record:
    """Losses and fused ops are timed with their backward."""
    ranks, hot = ranks_at(seat, settings.device), TIMED[op]
    with_backward = hot.fused_op is not None or "labels" in hot.operands
    args = [x if with_backward else x.detach() for x in hot.arguments(*shape, dtype, settings.device)]
    expected, entrants = _steps(hot.formula, args, 1), _entrants(hot, args, ranks, paths)
    least_bytes, found = sum(x.nbytes for x in (*args, *expected)), dict[str, Record]()
    for path in paths:  # kernels come last and apart: if one poisons the context, the other times are kept
        found |= _raced({who: each for who, each in entrants.items() if each.path == path}, expected, settings)
    for who, each in found.items():
        if "seconds" in each:
            each["bytes_per_second"] = (2 * args[0].nbytes if who == "copy" else least_bytes) / each["seconds"]
    record = {"with_backward": with_backward, "least_bytes": least_bytes, "contenders": found}
    if failed := [who for who, each in found.items() if "message" in each and who not in _PEERS]:
        return record | {"verdict": "failed", "message": f"{failed[0]}: {found[failed[0]]['message']}"}
    return record

"""Compare a model's training step through `shard_input` with one process: gradients, peak memory and time."""

import copy
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import meshfold
from meshfold.tools.bench.race import peak_bytes
from meshfold.tools.device_check.checks import relative_error
from meshfold.tools.device_check.workers import Record

Loss = Callable[[nn.Module, Tensor], Tensor]  # of a model and its tokens

_ROUNDS = {"cuda": 3, "cpu": 1}
_LARGEST_ERROR = 2e-4  # in float32. In 16 bits, one process's own error is the measure
_TIMES_ONE_PROCESS = 2


class _Step(NamedTuple):
    results: dict[str, Tensor]  # the loss and the gradients
    peak_bytes: int  # beyond the weights
    seconds: float


def padded_batch(words: int, length: int, device: str) -> tuple[Tensor, Tensor]:
    """Two rows of tokens, and which are real. The second row's padding fills more than a rank's share."""
    tokens = torch.randint(words, (2, length), device=device)
    return tokens, torch.arange(length, device=device) < torch.tensor([[length], [length * 3 // 5]], device=device)


def _results(model: nn.Module, loss_of: Loss, tokens: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    (loss := loss_of(model, tokens)).backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss.detach(), **gradients}


def _measured(model: nn.Module, loss_of: Loss, tokens: Tensor) -> _Step:
    step, device, seconds = partial(_results, model, loss_of, tokens), tokens.device.type, []
    first = step()
    model.zero_grad()
    peak = peak_bytes(step, device)
    for _ in range(_ROUNDS[device]):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        last = step()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    # The first step makes the plans, and later ones find them cached.
    return _Step(first | {f"{name} again": x for name, x in last.items()}, peak, statistics.median(seconds))


def _errors(step: _Step, exact: dict[str, Tensor]) -> dict[str, float]:
    assert {name.removesuffix(" again") for name in step.results} == exact.keys(), "other weights have gradients"
    return {name: relative_error(x, exact[name.removesuffix(" again")]) for name, x in step.results.items()}


def _distance_from_first_rank(x: Tensor, mesh: DeviceMesh) -> float:
    dist.broadcast(first := x.contiguous().clone(), group=mesh.get_group(), group_src=0)
    return relative_error(x, first) if x.isfinite().all() else math.inf


def compare(
    mesh: DeviceMesh, model: nn.Module, loss_of: Loss, tokens: Tensor, dtype: torch.dtype, low_memory: bool = False
) -> Record:
    """Every rank brings the same model and tokens. `shard_input` shards the tokens by position."""
    model = model.to(dtype)
    with meshfold.enabled():  # Afterwards meshfold is off again.
        ours = _measured(meshfold.shard_input(copy.deepcopy(model), mesh, low_memory=low_memory), loss_of, tokens)
    drift = max(_distance_from_first_rank(x, mesh) for x in ours.results.values())
    largest = torch.tensor([ours.peak_bytes, drift], dtype=torch.float64, device=mesh.device_type)
    dist.all_reduce(largest, dist.ReduceOp.MAX, mesh.get_group())
    peak, drift = largest.tolist()
    if mesh.get_local_rank():
        return {}  # the first rank has the device to itself from here on

    alone = _measured(model, loss_of, tokens)
    exact = _results(copy.deepcopy(model).float(), loss_of, tokens)
    errors, of_one_process = _errors(ours, exact), _errors(alone, exact)
    record = {
        "size": list(tokens.shape),
        "error": max(errors.values()),
        "error_of_one_process": max(of_one_process.values()),
        "between_ranks": drift,
        "peak_bytes": {"a rank": int(peak), "one process": alone.peak_bytes},
        "step_seconds": {"the ranks": ours.seconds, "one process": alone.seconds},
    }
    rounding = torch.finfo(dtype).eps
    if drift > max(_LARGEST_ERROR, rounding):  # not 0, since some CUDA kernels add in no fixed order
        return record | {"verdict": "failed", "message": f"the ranks' results differ by {drift:.2g}, or are not finite"}
    for name, error in errors.items():
        if not error <= max(_LARGEST_ERROR, rounding + _TIMES_ONE_PROCESS * of_one_process[name]):
            message = f"{name} is off by {error:.2g}, and in one process by {of_one_process[name]:.2g}"
            return record | {"verdict": "failed", "message": message}
    return record

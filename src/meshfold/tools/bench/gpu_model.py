"""What calls would take on H100s, without generated kernels. This is a model: nothing is run or timed.

Each call runs on meta tensors as the first of 8 ranks. An op costs its bytes at the memory's bandwidth, but at least
a launch. A collective costs a latency, and its bytes at NVLink's bandwidth.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import loss_parallel

from meshfold._switch import enabled
from meshfold._torch import dispatch
from meshfold._torch.comm import groups
from meshfold.mesh.comm import prices
from meshfold.mesh.plan.reports import GatherWarning
from meshfold.tools.bench.race import Row, Settings, tensors_of
from meshfold.tools.meter import Listener

RANKS, ROWS, COLUMNS = 8, 8192, 131072

_NO_KERNEL = ("empty", "wait_tensor", "_wrap_tensor_autograd")
_READS_NO_DATA_OF_FIRST = ("gather", "index", "index_select", "nll_loss_forward", "new_zeros", "new_full", "zeros_like")
_TOUCHES_LITTLE_OF_FIRST = ("scatter_", "scatter_add_", "index_put_", "index_add_")


def _bytes(values: Any) -> int:
    """A broadcast element is read once."""
    return sum(math.prod(compress(x.shape, x.stride())) * x.itemsize for x in tensors_of(values))


class Estimate(Listener):
    seconds, launches, memory_bytes = 0.0, 0, 0

    def run(self, func: dispatch.Overload, args: Any, kwargs: Any) -> Any:
        result, name = func(*args, **kwargs), dispatch.op_name(func)
        on_device = any(type(x) is Tensor and x.is_meta for x in tensors_of((result, args)))
        if dispatch.is_view(func) or any(word in name for word in _NO_KERNEL) or not on_device:
            return result
        self.launches += 1
        if transfer := groups.transfer(func, args):
            self.seconds += prices.NVLINK_SECONDS + transfer.sent / prices.NVLINK_BYTES_A_SECOND
            return result
        if name in _TOUCHES_LITTLE_OF_FIRST:
            touched = _bytes(args[1:])
        else:
            touched = _bytes((args[name in _READS_NO_DATA_OF_FIRST :], result))
        self.memory_bytes += touched
        self.seconds += max(prices.LAUNCH_SECONDS, touched / prices.MEMORY_BYTES_A_SECOND)
        return result


def without_data(mesh: DeviceMesh, placement: Placement, *shape: int, dtype: torch.dtype = torch.bfloat16) -> DTensor:
    local = [size // mesh.size() if placement.is_shard(dim) else size for dim, size in enumerate(shape)]
    return DTensor.from_local(torch.empty(local, dtype=dtype, device="meta"), mesh, [placement])


def estimate(call: Callable[..., Any], args: list[Any], context: Callable[[], AbstractContextManager[Any]]) -> Estimate:
    """Forward and backward, once plans are cached. What has the shape of a sharded input ends up in its layout."""
    x = args[0]

    def step() -> None:
        y: Any = tensors_of(call(*args))[0]
        is_like_input = isinstance(x, DTensor) and y.shape == x.shape and x.placements[0].is_shard()
        y = y.redistribute(placements=x.placements if is_like_input else [Replicate()])
        if y.requires_grad:
            gradient: Any = torch.autograd.grad(y, x, torch.empty_like(y))[0]
            gradient.redistribute(placements=x.placements)

    with context():
        step()
        with (found := Estimate()):
            step()
    return found


def _jobs(mesh: DeviceMesh) -> Iterator[tuple[str, Callable[..., Any], list[Any]]]:
    def logits(rows: int = ROWS) -> DTensor:
        return without_data(mesh, Shard(1), rows, COLUMNS)

    for rows in (ROWS, 32):
        labels = without_data(mesh, Replicate(), rows, dtype=torch.int64)
        yield f"cross entropy + backward, {rows} rows", F.cross_entropy, [logits(rows).requires_grad_(), labels]
    yield "softmax + backward", lambda x: x.softmax(1), [logits().requires_grad_()]
    yield "var + backward", lambda x: x.var(1), [logits().requires_grad_()]
    yield "layer norm + backward", lambda x: F.layer_norm(x, x.shape[1:]), [logits().requires_grad_()]
    yield "layer norm of a Partial sum", lambda x: F.layer_norm(x, (ROWS,)), [without_data(mesh, Partial(), ROWS, ROWS)]
    yield "topk", lambda x: x.topk(50, 1), [logits()]
    for name in ("argmax", "mean", "amax"):
        yield name, lambda x, name=name: getattr(x, name)(1), [logits()]
    yield "vector norm", lambda x: torch.linalg.vector_norm(x, dim=1), [logits()]
    gradients = [without_data(mesh, Shard(0), 4096, 4096, dtype=torch.float32) for _ in range(300)]
    yield "norm of 300 gradients", lambda each: torch.stack(torch.ops.aten._foreach_norm(each)).norm(), [gradients]


def modelled(settings: Settings) -> Iterator[Row]:
    rows = []
    with groups.imagined_mesh([RANKS], None) as mesh, warnings.catch_warnings(action="ignore", category=GatherWarning):
        for name, call, args in _jobs(mesh):
            against, peer = ("loss_parallel", loss_parallel) if call is F.cross_entropy else ("stock", nullcontext)
            theirs, ours = estimate(call, args, peer), estimate(call, args, enabled)
            times = {"peer seconds": theirs.seconds, "meshfold seconds": ours.seconds}
            launches = {"peer launches": theirs.launches, "meshfold launches": ours.launches}
            rows.append({"work (modelled)": name, "against": against, **times, "ratio": theirs.seconds / ours.seconds})
            rows[-1].update(launches)
    yield from rows


SUITES = {"gpu-model": modelled}

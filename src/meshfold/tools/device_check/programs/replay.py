"""Capture the hot ops on sharded tensors in a CUDA graph, with their collectives, and replay them on other values."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

import meshfold
from meshfold.tools.device_check.hot_ops import LARGE, HotOp
from meshfold.tools.device_check.paths import never_resharding
from meshfold.tools.device_check.workers import Record
from meshfold.tools.shards import distribute

_OPS = ("softmax", "var", "cross_entropy", "logsumexp", "argmax", "layer_norm", "rms_norm", "cumsum", "topk")
_SHAPE = 16, 20_002


def _step(hot: HotOp, args: Sequence[Tensor]) -> list[Tensor]:
    result = hot.function(*args)
    gradients = torch.autograd.grad(result, args[0], result.detach()) if result.requires_grad else ()
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in (result.detach(), *gradients)]


def _replayed(hot: HotOp, mesh: DeviceMesh) -> None:
    args, graph = hot.arguments(*_SHAPE, torch.float64, "cuda"), torch.cuda.CUDAGraph()
    shards = [distribute(x, mesh, placed) for x, placed in zip(args, hot.placements(), strict=True)]
    shards[0].requires_grad_()
    _step(hot, shards)  # which makes the plans and their constants
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's own threads go on working
        results = _step(hot, shards)
    with torch.no_grad():
        shards[0].to_local().sin_()
        args[0].sin_()
    graph.replay()
    torch.testing.assert_close(results, _step(hot, args))


def check_cuda_graphs(mesh: DeviceMesh) -> Record:
    if mesh.device_type != "cuda":
        return {"verdict": "skipped", "message": "it needs a GPU"}
    meshfold.enable()
    with never_resharding():
        for op in _OPS:
            _replayed(LARGE[op], mesh)
    return {"captured": list(_OPS)}

"""Folds over a matmul with its vocabulary sharded, forward and backward: against the bare matmuls that they need."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from meshfold import ops
from meshfold._torch import dtensor
from meshfold.extend.fusing import fuse
from meshfold.tools.bench.race import Contender, Row, peak_bytes, race, require_agreement
from meshfold.tools.bench.sharded import Arena
from meshfold.tools.shards import distribute

_TOKENS, _FEATURES, _WORDS = 4096, 256, 32768


def _loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(x @ weight.T, labels)


def _policy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    log_p = (x @ weight.T / 0.7).log_softmax(-1)
    return log_p.gather(-1, labels[:, None])[:, 0] - (log_p.exp() * log_p).sum(-1)


def _spread(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    scores = F.softplus(x @ weight.T)
    return (scores.softmax(-1) * scores).sum(-1) + scores.var(-1)


def _step(function: Callable[..., Tensor], x: Tensor, weight: Tensor, labels: Tensor) -> list[Any]:
    leaves = [each.detach().requires_grad_() for each in (x, weight)]
    result = function(*leaves, labels)
    of_x, of_weight = torch.autograd.grad(result, leaves, torch.ones_like(result))
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in (result, of_x)] + [of_weight]


def _products(count: int, x: Tensor, weight: Tensor, logits: Tensor) -> list[Tensor]:
    return [*(torch.mm(x, weight.T, out=logits) for _ in range(count - 2)), logits @ weight, logits.T @ x]


def measured(arena: Arena) -> Iterator[Row]:
    """Eager PyTorch and torch.compile get one rank's share of the vocabulary, and so need no other rank."""
    device, tokens = arena.settings.device, max(_TOKENS // arena.settings.shrink, 2)
    weight = arena.settings.randn(_WORDS, _FEATURES) / 16
    own = dtensor.local_of(sharded := distribute(weight, arena.mesh, [Shard(0)]))

    def batch(rows: int) -> tuple[Tensor, Tensor]:
        return torch.randn(rows, weight.shape[1], device=device), torch.randint(len(weight), (rows,), device=device)

    def on_mesh(function: Callable[..., Tensor], *given: Tensor) -> Callable[[], list[Any]]:
        x, labels = (distribute(each, arena.mesh, [Replicate()]) for each in given)
        return partial(_step, function, x, sharded, labels)

    jobs = (
        ("linear cross entropy", _loss, ops.linear_cross_entropy, 3),
        ("log-probs and entropy", _policy, fuse(_policy, target=device), 4),
        ("softplus, weighted sum and variance", _spread, fuse(_spread, target=device), 4),
    )
    for name, plain, ours, count in jobs:
        (x, labels), logits = batch(tokens), own.new_zeros((tokens, len(own)))
        few = x[:64], labels[:64]
        require_agreement(name, on_mesh(ours, *few)()[:2], _step(plain, few[0], weight, few[1])[:2])
        calls: dict[str, Callable[[], Any]] = {
            "matmuls": partial(_products, count, x, own, logits),
            "eager": partial(_step, plain, x, own, labels % len(own)),
            "torch.compile": partial(_step, torch.compile(plain), x, own, labels % len(own)),
            "meshfold": on_mesh(ours, x, labels),
        }
        seconds = race({key: Contender(call) for key, call in calls.items()}, arena.settings.rounds, arena.wait)
        row: Row = {"work": name, **{f"{key} seconds": each for key, each in seconds.items()}}
        row["of the matmuls' speed ratio"] = seconds["matmuls"] / seconds["meshfold"]
        calls["10x the tokens"] = on_mesh(ours, *batch(10 * tokens))
        yield row | {f"{key}, peak bytes": peak_bytes(calls[key], device) for key in [*calls][1:]}
